"""A cluster for one job, as the objects that Kubernetes takes. CodeFlare's RayJob lays them out."""

import json
import math
import re
import tempfile
from pathlib import Path

from kubernetes import client

from raybatch import upstream
from raybatch.errors import Refused, refusing
from raybatch.job.fields import Job
from raybatch.job.resources import demand_of
from raybatch.records import Row
from raybatch.remote.kube import job_secrets, pod_template, pods
from raybatch.remote.kube.api import KUEUE
from raybatch.remote.launch import ENTRYPOINT
from raybatch.remote.options import ClusterSpec
from raybatch.remote.submission import Package

ANNOTATION, PAUSED, QUEUE_LABEL = "raybatch/submission", "raybatch/paused", f"{KUEUE}/queue-name"
_HEAD_CPUS, _HEAD_MEMORY = 2, "12Gi"  # the driver imports vLLM


def rayjob_of(package: Package, spec: ClusterSpec, namespace: str, may_grow: bool) -> Row:
    submission = package.submission
    workers, most, gpus = _size(package, spec)
    rayjob = _laid_out(package, spec, namespace, workers, gpus)
    metadata = rayjob["metadata"]
    metadata["labels"][pods.LABEL] = submission.id
    metadata["annotations"] = {ANNOTATION: json.dumps(vars(submission))}
    if not spec.queue:
        del metadata["labels"][QUEUE_LABEL]
    rayjob["spec"]["backoffLimit"] = submission.max_resubmissions
    for name, key in (("num_cpus", "entrypointNumCpus"), ("num_gpus", "entrypointNumGpus")):
        if submission.resources[name]:
            rayjob["spec"][key] = submission.resources[name]
    if submission.resources["memory"]:
        raise Refused("A RayJob cannot reserve memory for a script. Set worker_memory, and ask for its CPUs or GPUs.")
    if unsafe := next((each for each in submission.requirements if re.search("[$`]", each)), None):
        raise Refused(f"KubeRay passes requirements through a shell, which would change '{unsafe}'.")
    if may_grow and most > workers:
        rayjob["spec"]["rayClusterSpec"]["enableInTreeAutoscaling"] = True
        pods.workers_of(rayjob)["maxReplicas"] = most
        if spec.queue:
            metadata["annotations"][f"{KUEUE}/elastic-job"] = "true"
    job_secrets.unpack_all(rayjob, package)
    secrets = [*spec.secrets, *([f"{submission.id}-{job_secrets.ENV}"] if submission.env else [])]
    pods.complete(rayjob, pod_template.load(spec.pod_template), secrets)
    return rayjob


def would_grow(package: Package, spec: ClusterSpec) -> bool:
    workers, most, _ = _size(package, spec)
    return most > workers


def _laid_out(package: Package, spec: ClusterSpec, namespace: str, workers: int, gpus: int) -> Row:
    submission = package.submission
    memory = client.V1EmptyDirVolumeSource(medium="Memory", size_limit=spec.shared_memory)
    volumes = {"/dev/shm": client.V1Volume(name="shared-memory", empty_dir=memory)}
    for index, (path, claim) in enumerate(spec.volumes.items()):
        source = client.V1PersistentVolumeClaimVolumeSource(claim_name=claim)
        volumes[path] = client.V1Volume(name=f"claim-{index}", persistent_volume_claim=source)
    limits = {"head_cpu": _HEAD_CPUS, "head_memory": _HEAD_MEMORY}
    limits |= {"worker_cpu": spec.worker_cpus, "worker_memory": spec.worker_memory}
    cluster: Row = {f"{name}_{kind}": str(value) for name, value in limits.items() for kind in ("requests", "limits")}
    mounts = [client.V1VolumeMount(name=each.name, mount_path=at) for at, each in volumes.items()]
    cluster |= {"image": spec.image, "num_workers": workers, "volumes": list(volumes.values()), "volume_mounts": mounts}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "placeholder").touch()  # CodeFlare would leave .md files out, so the archive is our own
        with refusing("CodeFlare cannot make this cluster", ValueError, TypeError):
            built = upstream.rayjob_manifest(
                cluster,
                {pods.GPU: gpus} if gpus else {},
                job_name=submission.id,
                entrypoint=ENTRYPOINT,
                namespace=namespace,
                runtime_env={"working_dir": folder} | ({"pip": each} if (each := submission.requirements) else {}),
                local_queue=spec.queue or "none",  # or it would ask a cluster
                priority_class=spec.priority_class,
                api_client=client.ApiClient(),
            )
    return dict(client.ApiClient().sanitize_for_serialization(built))


def _size(package: Package, spec: ClusterSpec) -> tuple[int, int, int]:
    """Workers at first and at most, and GPUs for each. They must hold the job, or each of its steps in turn."""
    of_a_script = [(math.ceil(package.submission.resources["num_gpus"] or 0), 1)]
    needs = [_groups_of_gpus(step, step.concurrency) for step in package.steps] or of_a_script
    gpus = max(tensor for tensor, _ in needs) if spec.worker_gpus is None else spec.worker_gpus
    workers = spec.workers or _workers_for(needs, gpus)
    for tensor, groups in needs:
        if tensor and (gpus or tensor > 1 or not package.steps) and workers * (gpus // tensor) < groups:
            raise Refused(
                f"The job needs {groups * tensor} GPU(s), {groups} x {tensor} on one node, "
                f"and its cluster would have {workers} worker(s) with {gpus} each."
            )
    at_most = [_groups_of_gpus(step, step.most_replicas) for step in package.steps] or of_a_script
    return workers, spec.workers or _workers_for(at_most, gpus), gpus


def _workers_for(needs: list[tuple[int, int]], gpus: int) -> int:
    return max(math.ceil(groups / max(1, gpus // tensor if tensor else 1)) for tensor, groups in needs)


def _groups_of_gpus(job: Job, replicas: int) -> tuple[int, int]:
    """How many must share a node, and how many such groups there are."""
    demand = demand_of(job, job.engine_settings, has_gpus=True)
    on_a_node = demand.gpus_each / demand.nodes_each
    sharing_a_gpu = max(1, int(1 / on_a_node)) if on_a_node else replicas
    return math.ceil(on_a_node), math.ceil(replicas * demand.nodes_each / sharing_a_gpu)
