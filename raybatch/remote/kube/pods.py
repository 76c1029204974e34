"""Completes a job's pod templates with what a locked-down project requires, and merges the user's own into them."""

import copy
import json
import math
import re
from pathlib import Path, PurePosixPath
from typing import Any

import yaml
from kubernetes import client
from kubernetes.utils import parse_quantity

from raybatch.datatypes import Row
from raybatch.errors import Refused, refusing, suggest
from raybatch.job.files import read_yaml
from raybatch.runtime.ca_bundle import BUNDLES_VARIABLE
from raybatch.runtime.credentials import is_secret_variable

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
    return [each for kind in CONTAINER_LISTS for each in pod["spec"].get(kind) or ()]


def is_on_persistent_volume(rayjob: Row, path: str, role: str = "head") -> bool:
    """Return whether a path is on a persistent volume of that pod. The head is where the driver writes."""
    spec = templates_of(rayjob)[role]["spec"]
    lasting = {each["name"] for each in spec["volumes"] if not each.keys() & {"emptyDir", "ephemeral"}}
    mounts = (each["mountPath"] for each in spec["containers"][0]["volumeMounts"] if each["name"] in lasting)
    return any(PurePosixPath(path).is_relative_to(mount) for mount in mounts)


def complete_templates(rayjob: Row, template: Row, secrets: list[str]) -> None:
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
            pod.update(merge_template(pod, template))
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


CONTAINER_LISTS = ("containers", "initContainers")
# These lists are merged item by item. Any other, such as tolerations, is replaced whole.
_MERGE_KEYS = dict.fromkeys((*CONTAINER_LISTS, "env", "volumes", "imagePullSecrets"), "name")
_MERGE_KEYS |= dict.fromkeys(("schedulingGates", "resourceClaims"), "name")
_MERGE_KEYS |= {"volumeMounts": "mountPath", "volumeDevices": "devicePath", "ports": "containerPort"}
_MERGE_KEYS |= {"hostAliases": "ip", "topologySpreadConstraints": "topologyKey"}
_DIRECTIVE = "$patch"
_WORKER_NAMES = {"machine-learning", "ray-worker"}  # by the version of CodeFlare
FILES_SECRETS = ("files", "more-files", "more-files-2", "more-files-3")  # which follow a job's id in their names
_UNZIP_NAMES = ("unzip-working-dir", *(f"unzip-{kind}" for kind in FILES_SECRETS[1:]))
_OWN_NAMES = {"ray-head", "ray-job-submitter", *_UNZIP_NAMES, *_WORKER_NAMES}


def load_template(given: Path | Row | None) -> Row:
    """Read and check a pod template, and return its `metadata` and `spec`.

    It may also be given as a whole Pod or PodTemplate, or as a bare spec.
    """
    what = f"Cannot use the pod template {given}" if isinstance(given, Path) else "Cannot use the pod template"
    with refusing(what, OSError, ValueError, TypeError, yaml.YAMLError, RecursionError):
        written = read_yaml(given.expanduser()) if isinstance(given, Path) else given
        try:
            return _checked_template(json.loads(json.dumps(written or {}, default=str)))
        except Refused as error:
            raise Refused(f"{what}: {error}") from None


def _checked_template(written: Any) -> Row:
    template = _mapping(_mapping(written, "it").get("template", written), "template")
    rest = {key: value for key, value in template.items() if key not in ("apiVersion", "kind", "metadata", "spec")}
    spec = _mapping(template.get("spec"), "spec") | rest
    metadata = _mapping(template.get("metadata"), "metadata")
    _only_fields_of(client.V1PodSpec, spec, "a pod's spec")
    _check_lists(spec)
    for kind in CONTAINER_LISTS:
        for container in spec.get(kind) or ():
            _check_container(container)
    return {"metadata": {key: metadata[key] for key in ("labels", "annotations") if key in metadata}, "spec": spec}


def _mapping(value: Any, name: str) -> Row:
    if not isinstance(value, dict | None):
        raise Refused(f"{name} must hold 'name: value' lines.")
    return value or {}


def _only_fields_of(kind: Any, given: Row, name: str) -> None:
    known = list(kind.attribute_map.values())
    for key in given.keys() - {*known, _DIRECTIVE}:
        raise Refused(f"{name} has no field '{key}'.{suggest(key, known)}")


def _check_lists(owner: Row) -> None:
    for field in owner.keys() & {*_MERGE_KEYS, "tolerations", "envFrom"}:
        items = owner[field] or []
        key = None if field == "containers" else _MERGE_KEYS.get(field)
        is_whole = isinstance(items, list) and all(isinstance(each, dict) for each in items)
        if not is_whole or any(key and key not in each and _DIRECTIVE not in each for each in items):
            raise Refused(f"{field} must be a list, whose items begin as in '- {key or 'field'}: value'.")


def _check_container(container: Row) -> None:
    _only_fields_of(client.V1Container, container, "a container")
    _check_lists(container)
    if (name := container.get("name")) and name not in _OWN_NAMES and "image" not in container:
        raise Refused(
            f"the container '{name}' is new, and has no image. To change Ray's containers, leave the name out, "
            "or name one of ray-head, ray-worker and ray-job-submitter."
        )
    if not name and "nvidia.com/" in json.dumps(container.get("resources")):
        raise Refused("it would give GPUs to every pod. Name that container ray-worker, or use --worker-gpus.")
    for variable in container.get("env") or ():
        if variable.get("value") and is_secret_variable(variable["name"]):
            raise Refused(f"it holds the value of {variable['name']}. Name a Secret with --secrets, or use valueFrom.")


def merge_template(pod: Row, template: Row) -> Row:
    """Return a pod with the template merged in, by the rules of Kubernetes' strategic merge patch.

    A container without a name stands for the pod's first. One that belongs to another of the job's pods is left out.
    """
    patch = copy.deepcopy(template)
    main = pod["spec"]["containers"][0]["name"]
    for kind in CONTAINER_LISTS:
        containers = patch["spec"].pop(kind, None) or []
        for each in containers:
            if "name" not in each or {each["name"], main} <= _WORKER_NAMES:
                each["name"] = main
        elsewhere = _OWN_NAMES - {each["name"] for each in pod["spec"].get(kind, ())}
        if for_this_pod := [each for each in containers if each["name"] not in elsewhere]:
            patch["spec"][kind] = for_this_pod
    return dict(_merged(pod, patch))


def _merged(base: Any, patch: Any, field: str = "") -> Any:
    if isinstance(patch, list) and field in _MERGE_KEYS:
        return _merged_list(base or [], patch, _MERGE_KEYS[field])
    if not isinstance(patch, dict):
        return patch
    if patch.get(_DIRECTIVE) == "delete":
        return None
    kept = base if isinstance(base, dict) and patch.get(_DIRECTIVE) != "replace" else {}
    changed = {key: _merged(kept.get(key), value, key) for key, value in patch.items() if key != _DIRECTIVE}
    return {key: value for key, value in (kept | changed).items() if value is not None}


def _merged_list(base: list[Row], patch: list[Row], key: str) -> list[Row]:
    """Merge two lists by a key. New items go last, since KubeRay takes the first container for Ray's."""
    items = {} if {_DIRECTIVE: "replace"} in patch else {each[key]: each for each in base}
    for each in patch:
        if key in each:
            items[each[key]] = _merged(items.get(each[key]), each)
    return [each for each in items.values() if each is not None]
