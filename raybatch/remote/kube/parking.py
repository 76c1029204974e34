"""Saves a RayJob in a ConfigMap and deletes it, so that it can be recreated later.

Under Kueue, nothing else lets an ordinary user free its GPUs. Meanwhile the ConfigMap owns the job's Secrets. They have
an owner at every step, so a client may die at any.
"""

import copy
import json
from contextlib import suppress

import tenacity

from raybatch.errors import JobFailed
from raybatch.records import Row
from raybatch.remote.kube import job_secrets, kueue, manifest, pods
from raybatch.remote.kube.api import KUEUE, Absent, Api, Taken, is_going, name_of

RIGHTS = [("create", "configmaps"), ("get", "configmaps"), ("list", "configmaps"), ("delete", "configmaps")]
RIGHTS += [("patch", "secrets"), ("delete", "secrets")]  # OpenShift asks for the second of whoever changes an owner
_SAVED_RAYJOB_KEY = "rayjob.json"
_ADDED_AT_ADMISSION = ("workload", "podset", "local-queue-name", "cluster-queue-name", "workload-slice-name")
_ADDED_TO_THE_JOB = ("raycluster-podset-replica-sizes", "raycluster-generation")
_DELETION_SECONDS = 300


def owner(thing: Row) -> Row:
    """Return an owner reference to an object."""
    kind = {key: thing[key] for key in ("apiVersion", "kind")}
    return kind | {"name": name_of(thing), "uid": thing["metadata"]["uid"]}


def remove(api: Api, rayjob: Row) -> None:
    """Delete a RayJob with its pods.

    In the foreground the pods go at once, even while an operator that is down keeps its finalizer on the RayJob.
    """
    policy = "Foreground" if rayjob["metadata"].get("finalizers") else "Background"
    api.delete("rayjobs", name_of(rayjob), propagationPolicy=policy)


def park(api: Api, rayjob: Row) -> None:
    """Save a RayJob in a ConfigMap, hand its Secrets to that, and delete the RayJob."""
    name = name_of(rayjob)
    workloads = kueue.all_workloads_of(api, rayjob)
    record = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name, "labels": {pods.LABEL: name}}}
    with suppress(Taken):  # by a try that was cut off
        api.create("configmaps", record | {"data": {_SAVED_RAYJOB_KEY: json.dumps(_as_submitted(rayjob, workloads))}})
    if config_map := api.get("configmaps", name):
        _set_secrets_owner(api, config_map)
        remove(api, rayjob)


def parked(api: Api, job_id: str) -> Row | None:
    """Return a job's saved RayJob, or None."""
    config_map = api.get_if_allowed("configmaps", job_id)  # a user who may not read one has parked none
    return json.loads(config_map["data"][_SAVED_RAYJOB_KEY]) if config_map else None


def all_parked(api: Api) -> list[Row]:
    return [
        json.loads(each["data"][_SAVED_RAYJOB_KEY])
        for each in api.all_if_allowed("configmaps", labelSelector=pods.LABEL)
    ]


def unpark(api: Api, name: str) -> bool:
    """Create a saved RayJob again. Returns False if the job has been deleted, also meanwhile."""
    until_gone = tenacity.Retrying(
        retry=tenacity.retry_if_result(lambda found: bool(found and is_going(found))),
        wait=tenacity.wait_fixed(0.5),
        stop=tenacity.stop_after_delay(_DELETION_SECONDS),
    )
    try:
        until_gone(api.get, "rayjobs", name)
    except tenacity.RetryError:
        raise JobFailed(f"The earlier cluster of {name} is still being deleted. Resume it once that is gone.") from None
    if rayjob := parked(api, name):
        with suppress(Taken):  # by another handle
            api.create("rayjobs", rayjob)
    if not (made := api.get("rayjobs", name)):
        return False
    if not _set_secrets_owner(api, made) and not parked(
        api, name
    ):  # it would hold GPUs, and wait for its files for ever
        remove(api, made)
        return False
    forget(api, name)
    return True


def forget(api: Api, job_id: str) -> bool:
    """Delete a job's ConfigMap, and return whether there was one."""
    if was_parked := bool(parked(api, job_id)):
        api.delete("configmaps", job_id)
    return was_parked


def _set_secrets_owner(api: Api, thing: Row) -> bool:
    """Make an object the owner of its job's Secrets, and return whether there are any."""
    found = False
    for name in job_secrets.names_for(name_of(thing)):
        with suppress(Absent):
            api.patch("secrets", name, {"metadata": {"ownerReferences": [owner(thing)]}})
            found = True
    return found


def _as_submitted(rayjob: Row, workloads: list[Row]) -> Row:
    """Return a RayJob without what Kueue has added to it.

    Kueue has written the nodes that it chose into the pods' templates. Its first Workload has them as they were.
    """
    metadata = {key: rayjob["metadata"][key] for key in ("name", "namespace", "labels", "annotations")}
    fresh = copy.deepcopy({"apiVersion": "ray.io/v1", "kind": "RayJob", "metadata": metadata, "spec": rayjob["spec"]})
    fresh["spec"].pop("suspend", None)
    fresh["metadata"]["annotations"].pop(manifest.PAUSED, None)
    _remove_kueue_metadata(fresh["metadata"], _ADDED_TO_THE_JOB)
    pod_sets = workloads[0]["spec"].get("podSets", ()) if workloads else ()
    before = {each["name"]: each["template"] for each in pod_sets}
    group = pods.workers_of(fresh)["groupName"]
    for role, pod in pods.templates_of(fresh).items():
        _remove_kueue_metadata(pod.get("metadata", {}), _ADDED_AT_ADMISSION)
        if original := before.get(group.lower() if role == "worker" else role):
            for field in ("nodeSelector", "tolerations", "schedulingGates"):
                pod["spec"].pop(field, None)
                pod["spec"].update({field: original["spec"][field]} if field in original["spec"] else {})
    return dict(fresh)


def _remove_kueue_metadata(metadata: Row, names: tuple[str, ...]) -> None:
    for notes in (metadata.get("labels", {}), metadata.get("annotations", {})):
        for name in names:
            notes.pop(f"{KUEUE}/{name}", None)
