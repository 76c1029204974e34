"""Builds the RayJob for a submission, starting from the one that CodeFlare makes, and the Secrets that it owns."""

import base64
import copy
import io
import json
import re
import tempfile
import zipfile
from pathlib import Path

from kubernetes import client

from raybatch import private_apis
from raybatch.datatypes import Row
from raybatch.errors import Refused, refusing
from raybatch.remote.kube import pods
from raybatch.remote.kube.api import KUEUE
from raybatch.remote.launch import ENTRYPOINT
from raybatch.remote.options import ClusterSpec
from raybatch.remote.submission import Package, environment_values
from raybatch.sizing import hardware as sizing
from raybatch.sizing.options import bytes_in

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
        pods.workers_of(rayjob)["maxReplicas"] = layout.max_workers
        if spec.queue:
            metadata["annotations"][f"{KUEUE}/elastic-job"] = "true"
    add_unpack_container(rayjob, package)
    secrets = [*spec.secrets, *([f"{submission.id}-{ENV_SECRET}"] if submission.env else [])]
    pods.complete_templates(rayjob, pods.load_template(spec.pod_template), secrets)
    return rayjob


def would_grow(package: Package, spec: ClusterSpec) -> bool:
    """Return whether max_concurrency needs more workers than the job starts with."""
    layout = layout_of(package, spec)
    return layout.max_workers > layout.workers


def layout_of(package: Package, spec: ClusterSpec) -> sizing.ClusterLayout:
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
            built = private_apis.rayjob_manifest(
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


MAX_SECRET_BYTES = 1 << 20
FILES_SECRET, MORE_FILES_SECRET, ENV_SECRET = "files", "more-files", "env"


def secret_names(job_id: str) -> list[str]:
    """Return the names of all Secrets that a job may own."""
    return [f"{job_id}-{kind}" for kind in (FILES_SECRET, MORE_FILES_SECRET, ENV_SECRET)]


def secrets_of(package: Package, namespace: str) -> list[Row]:
    """Return the Secrets that hold a job's files and the variables of --env."""
    submission = package.submission
    archives = zip((FILES_SECRET, MORE_FILES_SECRET), _archives(package.archive), strict=False)
    values = {kind: {"working_dir.zip": text} for kind, text in archives}
    values |= {ENV_SECRET: environment_values(submission.env)} if submission.env else {}
    named = {kind: {"name": f"{submission.id}-{kind}", "namespace": namespace} for kind in values}
    return [
        {"apiVersion": "v1", "kind": "Secret", "metadata": named[kind], "stringData": values[kind]} for kind in values
    ]


def add_unpack_container(rayjob: Row, package: Package) -> None:
    """Add an init container for a second Secret of files, if there is one. CodeFlare's submitter unpacks one."""
    if _fits_one_secret(package.archive):
        return
    pod = rayjob["spec"]["submitterPodTemplate"]["spec"]
    volume = copy.deepcopy(next(each for each in pod["volumes"] if "secret" in each))
    container = copy.deepcopy(pod["initContainers"][0]) | {"name": f"unzip-{MORE_FILES_SECRET}"}
    next(each for each in container["volumeMounts"] if each["name"] == volume["name"])["name"] = MORE_FILES_SECRET
    volume["name"] = MORE_FILES_SECRET
    volume["secret"]["secretName"] = f"{package.submission.id}-{MORE_FILES_SECRET}"
    pod["volumes"].append(volume)
    pod["initContainers"].append(container)


def _fits_one_secret(archive: bytes) -> bool:
    return len(archive) <= MAX_SECRET_BYTES * 3 // 4  # as base64


def _archives(archive: bytes) -> list[str]:
    """Return the archive in base64, split in two if it does not fit into one Secret.

    raybatch's own source fills most of a Secret, so the user's files may need one to themselves.
    """
    if _fits_one_secret(archive):
        return [base64.b64encode(archive).decode()]
    own, theirs = (base64.b64encode(_sub_archive(archive, is_own)).decode() for is_own in (True, False))
    if len(theirs) > MAX_SECRET_BYTES:
        raise Refused(
            f"A RayJob carries its files in a Secret of at most 1 MiB, and these take {len(theirs) / 2**20:.2f}. "
            "Put the input on S3, and use --exclude or a smaller --working-dir."
        )
    return [own, theirs]


def _sub_archive(archive: bytes, is_own: bool) -> bytes:
    """Return an archive of either raybatch's own source or all the other files."""
    with zipfile.ZipFile(io.BytesIO(archive)) as whole, zipfile.ZipFile(buffer := io.BytesIO(), "w") as part:
        for entry in whole.infolist():
            if entry.filename.startswith("raybatch/") == is_own:
                part.writestr(entry, whole.read(entry))
    return buffer.getvalue()
