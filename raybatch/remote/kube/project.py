"""Fits a job's RayJob to its project: the default queue, an S3 connection, pull secrets and autoscaling."""

import base64
import logging
import os

from raybatch import storage
from raybatch.errors import Refused
from raybatch.records import Row
from raybatch.remote.kube import manifest, pods, worker_size
from raybatch.remote.kube.api import KUEUE, Api, name_of
from raybatch.remote.options import ClusterSpec
from raybatch.remote.submission import Package
from raybatch.sizing.workers import Needs

log = logging.getLogger(__name__)

KEY_VARIABLE = "AWS_ACCESS_KEY_ID"
FIXED_SIZE = "The cluster will not grow to max_concurrency"


def fitted(api: Api, package: Package, cluster: ClusterSpec, needs: Needs) -> Row:
    """Return the job's RayJob, with the defaults and limits of its project applied."""
    cluster = cluster.model_copy(update={"queue": cluster.queue or _default_queue(api)})
    cluster = worker_size.sized(cluster, needs, api)
    rayjob = manifest.rayjob_of(package, cluster, api.namespace, may_grow=True)
    if places_on_s3(package) and (connection := _connection_for(api, package, rayjob)):
        log.info("The job gets its S3 keys from the connection %s, which has those of this workbench.", connection)
        cluster = cluster.model_copy(update={"secrets": [connection, *cluster.secrets]})
        rayjob = manifest.rayjob_of(package, cluster, api.namespace, may_grow=True)
    if manifest.would_grow(package, cluster) and not _may_grow(api, rayjob):
        log.warning("%s, as its queue admits only jobs of a fixed size. Give --workers for a larger one.", FIXED_SIZE)
        rayjob = manifest.rayjob_of(package, cluster, api.namespace, may_grow=False)
    _keep_the_heads_pull_secrets(api, rayjob)
    worker_size.raise_the_disk_limit(rayjob, api)
    return rayjob


def places_on_s3(package: Package) -> list[tuple[str, str]]:
    """Return the field's name and the URL of everything that the job has on S3."""
    places = [(name, getattr(step, name)) for step in package.steps for name in ("input", "model", "lora", "cache")]
    if any(step.allow_empty for step in package.steps):
        places = [("input, which may be empty" if name == "input" else name, place) for name, place in places]
    return [each for each in dict.fromkeys([("output", package.submission.output), *places]) if _is_on_s3(each[1])]


def _is_on_s3(place: str | None) -> bool:
    return bool(place and place.startswith("s3://"))


def may_have_keys(api: Api, package: Package, rayjob: Row) -> bool:
    ray = pods.head_of(rayjob)["containers"][0]
    return _has_keys_by_name(package, rayjob) or "envFrom" in ray or has_a_clouds_role(api, rayjob)


def has_a_clouds_role(api: Api, rayjob: Row) -> bool:
    """Return whether the head's service account has an IAM role, which takes the place of keys."""
    return any("role-arn" in name for name in _account_of(api, rayjob).get("metadata", {}).get("annotations", ()))


def _account_of(api: Api, rayjob: Row) -> Row:
    return api.get_if_allowed("serviceaccounts", pods.head_of(rayjob).get("serviceAccountName", "default"))


def _keep_the_heads_pull_secrets(api: Api, rayjob: Row) -> None:
    """Name the service account's pull secrets in the head pod.

    OpenShift AI and Ray's autoscaler each give the head another service account, which has none linked to it.
    """
    linked = _account_of(api, rayjob).get("imagePullSecrets", ())
    if present := [each for each in linked if api.get_if_allowed("secrets", each["name"])]:
        pods.head_of(rayjob).setdefault("imagePullSecrets", present)


def _has_keys_by_name(package: Package, rayjob: Row) -> bool:
    ray = pods.head_of(rayjob)["containers"][0]
    return KEY_VARIABLE in (*package.submission.env, *(each["name"] for each in ray.get("env", ())))


def values_of(secret: Row) -> dict[str, str]:
    """Return a Secret's decoded values."""
    return {name: base64.b64decode(value).decode(errors="replace") for name, value in secret.get("data", {}).items()}


def _default_queue(api: Api) -> str | None:
    """Return the default LocalQueue: the one with CodeFlare's annotation, or else the one named default."""
    queues = {name_of(each): each["metadata"].get("annotations", {}) for each in api.all_if_allowed("localqueues")}
    marked = (name for name, notes in queues.items() if notes.get(f"{KUEUE}/default-queue", "").lower() == "true")
    return next(marked, "default" if "default" in queues else None)


def _connection_for(api: Api, package: Package, rayjob: Row) -> str | None:
    """Return the name of the S3 connection that this workbench uses, unless the user has given keys.

    Nothing in a workbench names its connection, so it is recognised by its values.
    """
    if KEY_VARIABLE not in os.environ or _has_keys_by_name(package, rayjob):
        return None
    ray = pods.head_of(rayjob)["containers"][0]
    connections = api.all_if_allowed("secrets", labelSelector="opendatahub.io/dashboard=true")
    same = next((name_of(each) for each in connections if _is_in_use_here(values_of(each))), None)
    named = (each["secretRef"]["name"] for each in ray.get("envFrom", ()) if "secretRef" in each)
    return None if any(KEY_VARIABLE in values_of(api.get_if_allowed("secrets", name)) for name in named) else same


def _is_in_use_here(values: dict[str, str]) -> bool:
    has_the_keys = all(values.get(name) == os.environ.get(name) for name in (KEY_VARIABLE, "AWS_SECRET_ACCESS_KEY"))
    return has_the_keys and storage.s3_endpoint(values) == storage.s3_endpoint(os.environ)


def _may_grow(api: Api, rayjob: Row) -> bool:
    """Return whether an autoscaling RayJob would be admitted.

    That depends on Kueue's version and feature gates, which a user cannot see, so a dry run asks its webhook.
    """
    try:
        api.create("rayjobs", rayjob, is_trial=True)
    except Refused as error:
        return not any(sign in str(error).lower() for sign in ("autoscaling", "elastic"))
    return True
