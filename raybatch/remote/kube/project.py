"""A job's RayJob, fitted to what its project has: a default queue, an S3 connection, and leave to grow."""

import base64
import logging
import os

from raybatch import storage
from raybatch.errors import Refused
from raybatch.records import Row
from raybatch.remote.kube import manifest, pods
from raybatch.remote.kube.api import KUEUE, Api, name_of
from raybatch.remote.options import ClusterSpec
from raybatch.remote.submission import Package

log = logging.getLogger(__name__)

KEY_VARIABLE = "AWS_ACCESS_KEY_ID"
FIXED_SIZE = "The cluster will not grow to max_concurrency"


def fitted(api: Api, package: Package, cluster: ClusterSpec) -> Row:
    cluster = cluster.model_copy(update={"queue": cluster.queue or _default_queue(api)})
    rayjob = manifest.rayjob_of(package, cluster, api.namespace, may_grow=True)
    if uses_s3(package) and (connection := _connection_for(api, package, rayjob)):
        log.info("The job gets its S3 keys from the connection %s, which has those of this workbench.", connection)
        cluster = cluster.model_copy(update={"secrets": [connection, *cluster.secrets]})
        rayjob = manifest.rayjob_of(package, cluster, api.namespace, may_grow=True)
    if manifest.would_grow(package, cluster) and not _may_grow(api, rayjob):
        log.warning("%s, as its queue admits only jobs of a fixed size. Give --workers for a larger one.", FIXED_SIZE)
        rayjob = manifest.rayjob_of(package, cluster, api.namespace, may_grow=False)
    return rayjob


def uses_s3(package: Package) -> bool:
    places = [getattr(step, name) for step in package.steps for name in ("input", "model", "lora", "cache")]
    return any(str(place).startswith("s3://") for place in (package.submission.output, *places))


def may_have_keys(package: Package, rayjob: Row) -> bool:
    head = pods.templates_of(rayjob)["head"]["spec"]
    return _has_keys_by_name(package, rayjob) or "envFrom" in head["containers"][0] or "serviceAccountName" in head


def _has_keys_by_name(package: Package, rayjob: Row) -> bool:
    ray = pods.templates_of(rayjob)["head"]["spec"]["containers"][0]
    return KEY_VARIABLE in (*package.submission.env, *(each["name"] for each in ray.get("env", ())))


def values_of(secret: Row) -> dict[str, str]:
    return {name: base64.b64decode(value).decode(errors="replace") for name, value in secret.get("data", {}).items()}


def _default_queue(api: Api) -> str | None:
    """CodeFlare's is the one with its annotation, and Kueue's the one with this name."""
    queues = {name_of(each): each["metadata"].get("annotations", {}) for each in api.all_if_allowed("localqueues")}
    marked = (name for name, notes in queues.items() if notes.get(f"{KUEUE}/default-queue", "").lower() == "true")
    return next(marked, "default" if "default" in queues else None)


def _connection_for(api: Api, package: Package, rayjob: Row) -> str | None:
    """Nothing in a workbench names its connection, so that is known by its values. Keys that the user gives win."""
    if KEY_VARIABLE not in os.environ or _has_keys_by_name(package, rayjob):
        return None
    ray = pods.templates_of(rayjob)["head"]["spec"]["containers"][0]
    connections = api.all_if_allowed("secrets", labelSelector="opendatahub.io/dashboard=true")
    same = next((name_of(each) for each in connections if _is_in_use_here(values_of(each))), None)
    named = (each["secretRef"]["name"] for each in ray.get("envFrom", ()) if "secretRef" in each)
    given = (found for name in named for found in api.all_if_allowed("secrets", fieldSelector=f"metadata.name={name}"))
    return None if not same or any(KEY_VARIABLE in values_of(each) for each in given) else same


def _is_in_use_here(values: dict[str, str]) -> bool:
    has_the_keys = all(values.get(name) == os.environ.get(name) for name in (KEY_VARIABLE, "AWS_SECRET_ACCESS_KEY"))
    return has_the_keys and storage.s3_endpoint(values) == storage.s3_endpoint(os.environ)


def _may_grow(api: Api, rayjob: Row) -> bool:
    """That depends on Kueue's version and feature gates, which a user cannot see. Its webhook knows."""
    try:
        api.create("rayjobs", rayjob, is_trial=True)
    except Refused as error:
        return not any(sign in str(error).lower() for sign in ("autoscaling", "elastic"))
    return True
