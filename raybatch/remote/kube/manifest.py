"""Builds the RayJob for a submission, starting from the one that CodeFlare makes."""

import json
import re
import tempfile
from pathlib import Path

from kubernetes import client

from raybatch import upstream
from raybatch.errors import Refused, refusing
from raybatch.records import Row
from raybatch.remote.kube import job_secrets, pod_template, pods
from raybatch.remote.kube.api import KUEUE
from raybatch.remote.launch import ENTRYPOINT
from raybatch.remote.options import ClusterSpec
from raybatch.remote.submission import Package
from raybatch.sizing import workers as sizing
from raybatch.sizing.worker_spec import bytes_in

ANNOTATION = "raybatch/submission"
PAUSED = "raybatch/paused"
QUEUE_LABEL = f"{KUEUE}/queue-name"
_HEAD_CPUS, _HEAD_MEMORY = 2, "12Gi"  # the driver imports vLLM


def rayjob_of(package: Package, spec: ClusterSpec, namespace: str, may_grow: bool) -> Row:
    """Return the RayJob that runs a package. With `may_grow`, its cluster autoscales up to max_concurrency."""
    submission = package.submission
    layout = layout_of(package, spec)
    rayjob = _codeflare_rayjob(package, spec, namespace, layout.workers, layout.gpus)
    if spec.worker_disk and bytes_in(spec.worker_disk):  # with no limit, which would evict a pod beside free space
        worker = pods.workers_of(rayjob)["template"]["spec"]["containers"][0]
        worker["resources"]["requests"][sizing.DISK] = spec.worker_disk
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
    if may_grow and would_grow(package, spec):
        rayjob["spec"]["rayClusterSpec"]["enableInTreeAutoscaling"] = True
        pods.workers_of(rayjob)["maxReplicas"] = layout.most_workers
        if spec.queue:
            metadata["annotations"][f"{KUEUE}/elastic-job"] = "true"
    job_secrets.unpack_all(rayjob, package)
    secrets = [*spec.secrets, *([f"{submission.id}-{job_secrets.ENV}"] if submission.env else [])]
    pods.complete(rayjob, pod_template.load(spec.pod_template), secrets)
    return rayjob


def would_grow(package: Package, spec: ClusterSpec) -> bool:
    """Return whether max_concurrency needs more workers than the job starts with."""
    layout = layout_of(package, spec)
    return layout.most_workers > layout.workers


def layout_of(package: Package, spec: ClusterSpec) -> sizing.Layout:
    return sizing.layout_of(package.steps, spec, package.submission.resources["num_gpus"] or 0)


def _codeflare_rayjob(package: Package, spec: ClusterSpec, namespace: str, workers: int, gpus: int) -> Row:
    """Return the RayJob as CodeFlare makes it."""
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
