"""A cluster for one job, as the objects that Kubernetes takes. CodeFlare's RayJob lays them out."""

import base64
import json
import math
import tempfile
from pathlib import Path

from kubernetes import client

from raybatch import upstream
from raybatch.errors import Refused, refusing
from raybatch.job.fields import Job
from raybatch.job.resources import demand_of
from raybatch.records import Row
from raybatch.remote.launch import ENTRYPOINT
from raybatch.remote.options import ClusterSpec
from raybatch.remote.submission import Package

MAX_SECRET_BYTES = 1 << 20
LABEL, ANNOTATION, QUEUE_LABEL = "raybatch/job", "raybatch/submission", "kueue.x-k8s.io/queue-name"
_HEAD_CPUS, _HEAD_MEMORY = 2, "12Gi"  # the driver imports vLLM


def build(package: Package, spec: ClusterSpec, namespace: str, api: client.ApiClient | None = None) -> list[Row]:
    """The Secret that holds the files, and the RayJob. Without `api`, no cluster is asked for its default queue."""
    submission = package.submission
    files = base64.b64encode(package.archive).decode()
    if len(files) > MAX_SECRET_BYTES:
        raise Refused(
            f"A RayJob carries its files in a Secret of at most 1 MiB, and these take {len(files) / 2**20:.1f}. "
            "Put the input on S3, and use --exclude or a smaller --working-dir."
        )
    workers, gpus = _size(package, spec)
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
                {"nvidia.com/gpu": gpus} if gpus else {},
                job_name=submission.id,
                entrypoint=ENTRYPOINT,
                namespace=namespace,
                runtime_env={"working_dir": folder} | ({"pip": each} if (each := submission.requirements) else {}),
                local_queue=spec.queue or (None if api else "none"),
                priority_class=spec.priority_class,
                api_client=api or client.ApiClient(),
            )
    rayjob = client.ApiClient().sanitize_for_serialization(built)
    _complete(rayjob, package, spec)
    if not (api or spec.queue):
        del rayjob["metadata"]["labels"][QUEUE_LABEL]
    return [secret(f"{submission.id}-files", namespace, {"working_dir.zip": files}), rayjob]


def secret(name: str, namespace: str, values: dict[str, str]) -> Row:
    metadata = {"name": name, "namespace": namespace}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": values}


def _size(package: Package, spec: ClusterSpec) -> tuple[int, int]:
    """Workers and GPUs for each, which must hold what the job, or each of its steps in turn, asks for."""
    needs = list(map(_groups_of_gpus, package.steps)) or [(math.ceil(package.submission.resources["num_gpus"] or 0), 1)]
    gpus = max(tensor for tensor, _ in needs) if spec.worker_gpus is None else spec.worker_gpus
    per_worker = [gpus // tensor if tensor and gpus else 1 for tensor, _ in needs]
    workers = spec.workers or max(
        -(-groups // max(1, each)) for (_, groups), each in zip(needs, per_worker, strict=True)
    )
    for tensor, groups in needs:
        if tensor and (gpus or tensor > 1 or not package.steps) and workers * (gpus // tensor) < groups:
            raise Refused(
                f"The job needs {groups * tensor} GPU(s), {groups} x {tensor} on one node, "
                f"and its cluster would have {workers} worker(s) with {gpus} each."
            )
    return workers, gpus


def _groups_of_gpus(job: Job) -> tuple[int, int]:
    """How many must share a node, and how many such groups there are."""
    demand = demand_of(job, job.engine_settings, has_gpus=True)
    on_a_node = demand.gpus_each / demand.nodes_each
    sharing_a_gpu = max(1, int(1 / on_a_node)) if on_a_node else demand.replicas
    return math.ceil(on_a_node), math.ceil(demand.replicas * demand.nodes_each / sharing_a_gpu)


def _complete(rayjob: Row, package: Package, cluster: ClusterSpec) -> None:
    """Add what CodeFlare has no argument for."""
    submission, metadata, spec = package.submission, rayjob["metadata"], rayjob["spec"]
    metadata.setdefault("labels", {})[LABEL] = submission.id
    metadata["annotations"] = {ANNOTATION: json.dumps(vars(submission))}
    spec["backoffLimit"] = submission.max_resubmissions
    resources = submission.resources
    for name, key in (("num_cpus", "entrypointNumCpus"), ("num_gpus", "entrypointNumGpus")):
        if resources[name]:
            spec[key] = resources[name]
    if resources["memory"]:
        raise Refused("A RayJob cannot reserve memory for a script. Set worker_memory, and ask for its CPUs or GPUs.")
    names = [*cluster.secrets, *([f"{submission.id}-env"] if submission.env else [])]
    groups = spec["rayClusterSpec"]
    for group in (groups["headGroupSpec"], *groups["workerGroupSpecs"]) if names else ():
        group["template"]["spec"]["containers"][0]["envFrom"] = [{"secretRef": {"name": name}} for name in names]
