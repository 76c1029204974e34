"""Completes a job's pod templates with what a locked-down project requires, and CodeFlare leaves out."""

import copy
import json
import math
import re
from pathlib import PurePosixPath

from kubernetes.utils import parse_quantity

from raybatch.errors import refusing
from raybatch.records import Row
from raybatch.remote.kube import pod_template
from raybatch.runtime.trust import BUNDLES_VARIABLE

GPU = "nvidia.com/gpu"
LABEL = "raybatch/job"
# OpenShift AI makes the first for a project's workbenches, with the cluster's service CA, and the second everywhere.
CA_CONFIG_MAPS = ("workbench-trusted-ca-bundle", "odh-trusted-ca-bundle")
_RESTRICTED_CONTAINER = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
_RESTRICTED_POD = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}  # OpenShift picks the user id
_SMALL = {"cpu": "500m", "memory": "1Gi"}
_CA_FOLDER = "/etc/raybatch"
CA_FOLDERS = ":".join(f"{_CA_FOLDER}/{name}" for name in CA_CONFIG_MAPS)
_TOLERATION = {"key": GPU, "operator": "Exists", "effect": "NoSchedule"}
_OF_A_GPU_NODE = re.compile("nvidia|gpu|accelerator", re.IGNORECASE)
_SMALLEST_OBJECT_STORE = 80 << 20  # Ray starts with no less than 75 MiB


def templates_of(rayjob: Row) -> dict[str, Row]:
    """Return a RayJob's pod templates by role: head, worker and submitter."""
    return {
        "head": rayjob["spec"]["rayClusterSpec"]["headGroupSpec"]["template"],
        "worker": workers_of(rayjob)["template"],
        "submitter": rayjob["spec"]["submitterPodTemplate"],
    }


def workers_of(rayjob: Row) -> Row:
    """Return a RayJob's one worker group."""
    group: Row = rayjob["spec"]["rayClusterSpec"]["workerGroupSpecs"][0]
    return group


def head_of(rayjob: Row) -> Row:
    """Return the spec of the pod in which the driver runs."""
    spec: Row = templates_of(rayjob)["head"]["spec"]
    return spec


def containers_of(pod: Row) -> list[Row]:
    return [each for kind in pod_template.CONTAINER_LISTS for each in pod["spec"].get(kind) or ()]


def outlasts_its_pod(rayjob: Row, path: str, role: str = "head") -> bool:
    """Return whether a path is on a persistent volume of that pod. The head is where the driver writes."""
    spec = templates_of(rayjob)[role]["spec"]
    lasting = {each["name"] for each in spec["volumes"] if not each.keys() & {"emptyDir", "ephemeral"}}
    mounts = (each["mountPath"] for each in spec["containers"][0]["volumeMounts"] if each["name"] in lasting)
    return any(PurePosixPath(path).is_relative_to(mount) for mount in mounts)


def complete(rayjob: Row, template: Row, secrets: list[str]) -> None:
    """Add security settings, CA bundles, Secrets and the user's template to each of a RayJob's pods.

    The user's template may change a default, but takes away neither the job's Secrets nor its way to a GPU node.
    """
    for role, pod in templates_of(rayjob).items():
        own = {each["name"] for each in containers_of(pod)}
        _restrict(containers_of(pod))
        pod["spec"]["securityContext"] = copy.deepcopy(_RESTRICTED_POD)
        if role != "submitter":
            _mount_ca_bundles(pod["spec"])
        requests = dict(pod["spec"]["containers"][0]["resources"]["requests"])
        with refusing("Cannot use the pod template", LookupError, TypeError, ValueError, AttributeError):
            pod.update(pod_template.merged_into(pod, template))
            _restrict([each for each in containers_of(pod) if each["name"] not in own])
            _add_job_settings(pod, rayjob["metadata"]["name"], [] if role == "submitter" else secrets)
        with refusing("Cannot size the job's pods", LookupError, TypeError, ValueError):
            _keep_within_limits(pod["spec"]["containers"][0].get("resources", {}), requests)
    cluster = rayjob["spec"]["rayClusterSpec"]
    _restrict([cluster.setdefault("autoscalerOptions", {})])
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        with refusing("Cannot size the job's pods", LookupError, TypeError, ValueError):
            _size_ray(group["rayStartParams"], group["template"]["spec"])


def _keep_within_limits(resources: Row, own_requests: Row) -> None:
    """Lower each of raybatch's own requests to a smaller limit that the user's template has set."""
    for name, amount in own_requests.items():
        if resources.get("requests", {}).get(name) == amount and name in resources.get("limits", {}):
            resources["requests"][name] = min(amount, resources["limits"][name], key=parse_quantity)


def _restrict(containers: list[Row]) -> None:
    """Give containers default resources, and the security context of the restricted Pod Security level."""
    for container in containers:
        container.setdefault("resources", {"requests": dict(_SMALL), "limits": dict(_SMALL)})
        container["securityContext"] = copy.deepcopy(_RESTRICTED_CONTAINER) | container.get("securityContext", {})


def _mount_ca_bundles(spec: Row) -> None:
    ray = spec["containers"][0]
    for name in CA_CONFIG_MAPS:
        spec["volumes"].append({"name": name, "configMap": {"name": name, "optional": True}})
        ray["volumeMounts"].append({"name": name, "mountPath": f"{_CA_FOLDER}/{name}", "readOnly": True})
    ray.setdefault("env", []).append({"name": BUNDLES_VARIABLE, "value": CA_FOLDERS})


def _add_job_settings(pod: Row, job_id: str, secrets: list[str]) -> None:
    """Give a pod the job's label and Secrets, and a toleration for GPU nodes if it needs one."""
    spec = pod["spec"]
    main = pod["spec"]["containers"][0]
    pod.setdefault("metadata", {}).setdefault("labels", {})[LABEL] = job_id
    if secrets:
        main["envFrom"] = [*main.get("envFrom", ()), *({"secretRef": {"name": name}} for name in secrets)]
    # A selector for a kind of GPU takes the head and the submitter to those nodes too.
    chosen_nodes = json.dumps([spec.get("nodeSelector"), spec.get("affinity", {}).get("nodeAffinity")])
    needs_gpu_node = _gpus_of(main) or _OF_A_GPU_NODE.search(chosen_nodes)
    if needs_gpu_node and _TOLERATION not in spec.setdefault("tolerations", []):
        spec["tolerations"].append(dict(_TOLERATION))


def _gpus_of(container: Row) -> int:
    """Count a container's GPUs, including slices such as nvidia.com/mig-1g.10gb."""
    limits = container.get("resources", {}).get("limits", {})
    return sum(int(count) for name, count in limits.items() if name.startswith("nvidia.com/"))


def _size_ray(start: Row, spec: Row) -> None:
    """Set Ray's CPUs, GPUs and object store from the container's limits.

    An object store of Ray's default size can exceed /dev/shm, and then goes to disk. NCCL and vLLM need room there too.
    """
    ray = spec["containers"][0]
    limits = ray["resources"]["limits"]
    memory = int(parse_quantity(limits["memory"]))
    mounted = next((each["name"] for each in ray["volumeMounts"] if each["mountPath"] == "/dev/shm"), None)
    volume: Row = next((each.get("emptyDir", {}) for each in spec["volumes"] if each["name"] == mounted), {})
    shared = int(parse_quantity(volume.get("sizeLimit", memory)))
    if shared > memory:
        volume["sizeLimit"] = limits["memory"]
        shared = memory
    start["object-store-memory"] = str(max(_SMALLEST_OBJECT_STORE, min(shared // 2, memory * 3 // 10)))
    start |= {"num-gpus": str(gpus)} if (gpus := _gpus_of(ray)) else {}
    start["num-cpus"] = str(math.ceil(parse_quantity(limits["cpu"])))
