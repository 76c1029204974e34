"""A user's pod template, and its merge into a pod by the rules of Kubernetes' strategic merge patch."""

import copy
import json
from pathlib import Path
from typing import Any

import yaml
from kubernetes import client

from raybatch.errors import Refused, refusing, suggest
from raybatch.job.files import read_yaml
from raybatch.records import Row
from raybatch.runtime.credentials import is_secret_variable

CONTAINER_LISTS = ("containers", "initContainers")
# These lists are merged item by item. Any other, such as tolerations, is replaced whole.
_MERGE_KEYS = dict.fromkeys((*CONTAINER_LISTS, "env", "volumes", "imagePullSecrets"), "name")
_MERGE_KEYS |= dict.fromkeys(("schedulingGates", "resourceClaims"), "name")
_MERGE_KEYS |= {"volumeMounts": "mountPath", "volumeDevices": "devicePath", "ports": "containerPort"}
_MERGE_KEYS |= {"hostAliases": "ip", "topologySpreadConstraints": "topologyKey"}
_DIRECTIVE = "$patch"
_WORKER_NAMES = {"machine-learning", "ray-worker"}  # by the version of CodeFlare
_OWN_NAMES = {"ray-head", "ray-job-submitter", "unzip-working-dir", "unzip-more-files", *_WORKER_NAMES}


def load(given: Path | Row | None) -> Row:
    """Read and check a pod template, and return its `metadata` and `spec`.

    It may also be given as a whole Pod or PodTemplate, or as a bare spec.
    """
    what = f"Cannot use the pod template {given}" if isinstance(given, Path) else "Cannot use the pod template"
    with refusing(what, OSError, ValueError, TypeError, yaml.YAMLError, RecursionError):
        written = read_yaml(given.expanduser()) if isinstance(given, Path) else given
        try:
            return _checked(json.loads(json.dumps(written or {}, default=str)))
        except Refused as error:
            raise Refused(f"{what}: {error}") from None


def _checked(written: Any) -> Row:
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


def merged_into(pod: Row, template: Row) -> Row:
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
