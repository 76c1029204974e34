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
from raybatch.remote.kube.pods import FILES_SECRETS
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
    add_unpack_containers(rayjob, package)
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


ENV_SECRET = "env"
_MAX_ARCHIVE_BYTES = (1 << 20) * 3 // 4 - 64  # so that with its last record, and as base64, it fits into a Secret
_HEADER_BYTES = 76


def secret_names(job_id: str) -> list[str]:
    """Return the names of all Secrets that a job may own."""
    return [f"{job_id}-{kind}" for kind in (*FILES_SECRETS, ENV_SECRET)]


def secrets_of(package: Package, namespace: str) -> list[Row]:
    """Return the Secrets that hold a job's files and the variables of --env."""
    submission = package.submission
    archives = enumerate(_archives(package.archive))
    values = {FILES_SECRETS[number]: {"working_dir.zip": base64.b64encode(each).decode()} for number, each in archives}
    values |= {ENV_SECRET: environment_values(submission.env)} if submission.env else {}
    named = {kind: {"name": f"{submission.id}-{kind}", "namespace": namespace} for kind in values}
    return [
        {"apiVersion": "v1", "kind": "Secret", "metadata": named[kind], "stringData": values[kind]} for kind in values
    ]


def add_unpack_containers(rayjob: Row, package: Package) -> None:
    """Add an init container for each Secret of files but the first, which CodeFlare's submitter unpacks."""
    pod = rayjob["spec"]["submitterPodTemplate"]["spec"]
    for kind in FILES_SECRETS[1 : len(_archives(package.archive))]:
        volume = copy.deepcopy(next(each for each in pod["volumes"] if "secret" in each))
        container = copy.deepcopy(pod["initContainers"][0]) | {"name": f"unzip-{kind}"}
        next(each for each in container["volumeMounts"] if each["name"] == volume["name"])["name"] = kind
        volume["name"] = kind
        volume["secret"]["secretName"] = f"{package.submission.id}-{kind}"
        pod["volumes"].append(volume)
        pod["initContainers"].append(container)


def _archives(archive: bytes) -> list[bytes]:
    """Return the archive as several, each of which fits into a Secret. raybatch's own source takes more than one."""
    if len(archive) <= _MAX_ARCHIVE_BYTES:
        return [archive]
    with zipfile.ZipFile(io.BytesIO(archive)) as whole:
        theirs = [entry for entry in whole.infolist() if not entry.filename.startswith("raybatch/")]
        if (size := sum(map(_bytes_of, theirs))) > _MAX_ARCHIVE_BYTES:
            raise Refused(
                f"A RayJob carries its files in a Secret of at most 1 MiB, and these take {size * 4 / 3 / 2**20:.2f}. "
                "Put the input on S3, and use --exclude or a smaller --working-dir."
            )
        groups: list[list[zipfile.ZipInfo]] = [[]]
        size = 0
        for entry in whole.infolist():  # which has the user's files first
            if (size := size + _bytes_of(entry)) > _MAX_ARCHIVE_BYTES:
                groups.append([])
                size = _bytes_of(entry)
            groups[-1].append(entry)
        return [_sub_archive(whole, entries) for entries in groups]


def _bytes_of(entry: zipfile.ZipInfo) -> int:
    """Return what a file takes in an archive, with its two headers."""
    return entry.compress_size + 2 * len(entry.filename.encode()) + _HEADER_BYTES


def _sub_archive(whole: zipfile.ZipFile, entries: list[zipfile.ZipInfo]) -> bytes:
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as part:
        for entry in entries:
            part.writestr(entry, whole.read(entry))
    return buffer.getvalue()
