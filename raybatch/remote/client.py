"""`Client`, which submits jobs to a remote cluster and finds them again by id."""

import logging
import os
import re
from pathlib import Path

import yaml

from raybatch.datatypes import Fields, Location, without_nulls
from raybatch.errors import Refused
from raybatch.job.fields import pop_fields, validate_fields
from raybatch.job.files import CLUSTER_KEYS, is_job_file, read_job_file
from raybatch.remote.dashboard import DashboardBackend, DashboardConnection
from raybatch.remote.handle import JobHandle, JobStatus
from raybatch.remote.kube import manifest, pods, project
from raybatch.remote.kube.check import ProjectReport, check_project
from raybatch.remote.kube.rayjobs import RayJobBackend
from raybatch.remote.options import ClusterSpec
from raybatch.remote.submission import Package, pack, placeholder_package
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
        self._backend: DashboardBackend | RayJobBackend
        self._target = namespace or address or os.environ.get("RAYBATCH_ADDRESS")
        if not self._target or (namespace and (address or token or ca_cert or insecure)):
            raise Refused("Give either --address, a Ray dashboard's URL, or --namespace, for a cluster for each job.")
        if namespace:
            self._backend = RayJobBackend(namespace)
            return
        ca_cert = ca_cert or os.environ.get("RAYBATCH_CA_CERT")
        verify = False if insecure else os.path.expanduser(ca_cert) if ca_cert else True
        with messages(verbose=False):
            self._backend = DashboardBackend(
                DashboardConnection(self._target, token or os.environ.get("RAYBATCH_TOKEN"), verify)
            )

    def __repr__(self) -> str:
        return f"Client({self._target!r})"

    def submit(self, source: Location | None = None, /, **fields: object) -> JobHandle:
        """Submit a job file, an input or a .py script.

        `fields` are the flags of `raybatch submit`. `preprocess` and `postprocess` may be functions.
        """
        with messages(verbose=False):
            package, cluster = self._pack(source, fields)
            if isinstance(self._backend, DashboardBackend):
                self._backend.submit(package)
            elif cluster:
                self._backend.submit(package, cluster)
        return JobHandle(self._backend, package.submission.id)

    def serve(self, *, timeout: float = 1800, **fields: object) -> JobHandle:
        """Start `raybatch serve` on the cluster's head, and return once it answers. `delete` stops it.

        `fields` are its flags, with those of `submit` that say what travels. The cluster must have RAYBATCH_API_KEY.
        """
        if not isinstance(self._backend, DashboardBackend):
            raise Refused("A server needs a running cluster. Give its dashboard's address in place of a namespace.")
        with messages(verbose=False):
            package = pack(None, without_nulls(fields), is_server=True)
            self._backend.submit(package)
            server = JobHandle(self._backend, package.submission.id)
            log.info("%s", server._wait_for_line(READY, timeout))
        return server

    def manifest(self, source: Location | None = None, /, **fields: object) -> str:
        """Return the YAML that `submit` would apply in the namespace. This contacts no cluster."""
        with messages(verbose=False):
            package, cluster = self._pack(source, fields)
            if cluster is None:
                raise Refused("A manifest describes a cluster for one job. Give --namespace in place of --address.")
            if package.submission.env:
                raise Refused("A manifest holds no environment variable's value. Name a Secret with --secrets.")
            if cluster.queue and manifest.would_grow(package, cluster):
                log.warning("%s, as only the cluster knows whether its queue allows that.", project.FIXED_SIZE)
            needs = project.worker_needs(package, cluster)
            sized = project.with_worker_size(cluster, needs, api=None)
            rayjob = manifest.rayjob_of(package, sized, str(self._target), may_grow=not cluster.queue)
            for line in project.worker_size_warnings(rayjob, cluster, needs):
                log.warning("%s", line)
            return str(yaml.safe_dump_all([*manifest.secrets_of(package, str(self._target)), rayjob], sort_keys=False))

    def check(self, source: Location | None = None, /, **fields: object) -> ProjectReport:
        """Try what `submit` would need in the namespace, without taking a GPU. With no job, it tries one of one GPU."""
        if not isinstance(self._backend, RayJobBackend):
            raise Refused("A check is of a Kubernetes project. Give --namespace in place of --address.")
        with messages(verbose=False):
            given = without_nulls(fields)
            cluster = validate_fields(ClusterSpec, {"image": "raybatch"} | _cluster_fields(source, given))
            package = (
                pack(None if source is None else os.fspath(source), given)
                if source or "input" in given
                else placeholder_package(given)
            )
            return check_project(self._backend.api, package, cluster)

    def _pack(self, source: Location | None, fields: Fields) -> tuple[Package, ClusterSpec | None]:
        """Return the job's package and, in a namespace, the spec of its own cluster."""
        fields = without_nulls(fields)
        if isinstance(self._backend, DashboardBackend) and (cluster_fields := pop_fields(ClusterSpec, fields)):
            raise Refused(
                f"{min(cluster_fields)} describes a cluster for one job. Give --namespace in place of --address."
            )
        cluster_fields = _cluster_fields(source, fields)
        cluster = validate_fields(ClusterSpec, cluster_fields) if isinstance(self._backend, RayJobBackend) else None
        if cluster_fields and not cluster:
            log.warning("A running cluster has no use for these keys of the job file: %s.", ", ".join(cluster_fields))
        package = pack(None if source is None else os.fspath(source), fields)
        output = package.submission.output
        if "://" not in output and not (cluster and self._is_mounted(package, cluster)):
            log.warning(
                "The output %s is a path on the cluster. Unless shared storage is mounted there, "
                "it is stranded on a pod and lost with it. Prefer s3://.",
                output,
            )
        return package, cluster

    def _is_mounted(self, package: Package, cluster: ClusterSpec) -> bool:
        """Return whether the job's output is on a persistent volume of its head pod."""
        rayjob = manifest.rayjob_of(package, cluster, str(self._target), may_grow=False)
        return pods.is_on_persistent_volume(rayjob, package.submission.output)

    def job(self, job_id: str) -> JobHandle:
        """Return a handle to a job that was submitted earlier."""
        if not re.fullmatch(r"raybatch-[0-9a-f]{10}", job_id):
            raise Refused(f"'{job_id}' is not a job's id, which looks like raybatch-0123456789.")
        self._backend.get_state(job_id)
        return JobHandle(self._backend, job_id)

    def jobs(self) -> list[JobStatus]:
        """Return the status of every raybatch job on the cluster or in the namespace."""
        return [JobHandle(self._backend, state.submission.id)._status(state) for state in self._backend.list_states()]

    def gpu_count(self) -> int | None:
        """Return how many GPUs the cluster has now, or None where each job gets its own cluster."""
        return self._backend.gpu_count() if isinstance(self._backend, DashboardBackend) else None


def _cluster_fields(source: Location | None, fields: Fields) -> Fields:
    """Remove the ClusterSpec's fields from `fields`, and return them merged over those of the job file."""
    file = source or fields.get("input")
    written = read_job_file(Path(str(file)).expanduser()) if is_job_file(file) else {}
    return {name: written[name] for name in CLUSTER_KEYS if name in written} | pop_fields(ClusterSpec, fields)
