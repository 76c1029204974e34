"""From a notebook to a cluster in one call."""

import logging
import os
import re

import yaml

from raybatch.errors import Refused
from raybatch.job.fields import taken, validated
from raybatch.records import Fields, Location, without_nulls
from raybatch.remote import manifest
from raybatch.remote.connection import Connection
from raybatch.remote.dashboard import Dashboard
from raybatch.remote.handle import JobHandle, JobStatus
from raybatch.remote.options import ClusterSpec
from raybatch.remote.rayjobs import RayJobs
from raybatch.remote.submission import Package, pack
from raybatch.runtime.console import messages
from raybatch.server.options import READY

log = logging.getLogger(__name__)


class Client:
    """Submits to the Ray dashboard at `address`, or makes a cluster for each job in a Kubernetes `namespace`.

    The defaults of `address`, `token` and `ca_cert` are RAYBATCH_ADDRESS, RAYBATCH_TOKEN and RAYBATCH_CA_CERT.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        token: str | None = None,
        ca_cert: Location | None = None,
        insecure: bool = False,
        namespace: str | None = None,
    ) -> None:
        self._backend: Dashboard | RayJobs
        self._place = namespace or address or os.environ.get("RAYBATCH_ADDRESS")
        if not self._place or (namespace and (address or token or ca_cert or insecure)):
            raise Refused("Give either --address, a Ray dashboard's URL, or --namespace, for a cluster for each job.")
        if namespace:
            self._backend = RayJobs(namespace)
            return
        ca_cert = ca_cert or os.environ.get("RAYBATCH_CA_CERT")
        verify = False if insecure else os.path.expanduser(ca_cert) if ca_cert else True
        with messages(verbose=False):
            self._backend = Dashboard(Connection(self._place, token or os.environ.get("RAYBATCH_TOKEN"), verify))

    def __repr__(self) -> str:
        return f"Client({self._place!r})"

    def submit(self, source: Location | None = None, /, **fields: object) -> JobHandle:
        """Submit a job file, an input or a .py script.

        `fields` are the flags of `python -m raybatch.submit`. `preprocess` and `postprocess` may be functions.
        """
        with messages(verbose=False):
            package, cluster = self._pack(source, fields)
            if isinstance(self._backend, Dashboard):
                self._backend.submit(package)
            elif cluster:
                self._backend.submit(package, cluster)
        return JobHandle(self._backend, package.submission.id)

    def serve(self, *, timeout: float = 1800, **fields: object) -> JobHandle:
        """Start `raybatch serve` on the cluster's head, and return once it answers. `delete` stops it.

        `fields` are its flags, with those of `submit` that say what travels. The cluster must have RAYBATCH_API_KEY.
        """
        if not isinstance(self._backend, Dashboard):
            raise Refused("A server needs a running cluster. Give its dashboard's address in place of a namespace.")
        with messages(verbose=False):
            package = pack(None, without_nulls(fields), is_server=True)
            self._backend.submit(package)
            server = JobHandle(self._backend, package.submission.id)
            log.info("%s", server._wait_for_line(READY, timeout))
        return server

    def manifest(self, source: Location | None = None, /, **fields: object) -> str:
        """The YAML that `submit` would apply in the namespace. This contacts no cluster."""
        with messages(verbose=False):
            package, cluster = self._pack(source, fields)
            if cluster is None:
                raise Refused("A manifest describes a cluster for one job. Give --namespace in place of --address.")
            if package.submission.env:
                raise Refused("A manifest holds no environment variable's value. Name a Secret with --secrets.")
            return str(yaml.safe_dump_all(manifest.build(package, cluster, str(self._place)), sort_keys=False))

    def _pack(self, source: Location | None, fields: Fields) -> tuple[Package, ClusterSpec | None]:
        fields = without_nulls(fields)
        shape = taken(ClusterSpec, fields)
        if shape and isinstance(self._backend, Dashboard):
            raise Refused(f"{min(shape)} describes a cluster for one job. Give --namespace in place of --address.")
        cluster = validated(ClusterSpec, shape) if isinstance(self._backend, RayJobs) else None
        package = pack(None if source is None else os.fspath(source), fields)
        output = package.submission.output
        is_mounted = cluster and any(f"{output}/".startswith(f"{path.rstrip('/')}/") for path in cluster.volumes)
        if "://" not in output and not is_mounted:
            log.warning(
                "The output %s is a path on the cluster. Unless shared storage is mounted there, "
                "it is stranded on a pod and lost with it. Prefer s3://.",
                output,
            )
        return package, cluster

    def job(self, job_id: str) -> JobHandle:
        if not re.fullmatch(r"raybatch-[0-9a-f]{10}", job_id):
            raise Refused(f"'{job_id}' is not a job's id, which looks like raybatch-0123456789.")
        self._backend.look(job_id)
        return JobHandle(self._backend, job_id)

    def jobs(self) -> list[JobStatus]:
        return [JobHandle(self._backend, seen.submission.id)._status(seen) for seen in self._backend.look_at_all()]

    def gpu_count(self) -> int | None:
        """The GPUs that the cluster has now; None where each job gets its own."""
        return self._backend.gpu_count() if isinstance(self._backend, Dashboard) else None
