"""Fits a job's RayJob to its project: the default queue, an S3 connection, the workers' size and the quotas."""

import base64
import logging
import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any

from kubernetes.utils import parse_quantity

from raybatch import storage
from raybatch.datatypes import Row
from raybatch.errors import Refused
from raybatch.remote.kube import manifest, pods
from raybatch.remote.kube.api import KUEUE, KubeApi, name_of
from raybatch.remote.options import ClusterSpec
from raybatch.remote.submission import Package
from raybatch.sizing import hardware
from raybatch.sizing.hardware import CPU, DISK, GIB, RESOURCE_FIELDS, Resources, WorkerNeeds, format_quantity

log = logging.getLogger(__name__)

KEY_VARIABLE = "AWS_ACCESS_KEY_ID"
FIXED_SIZE = "The cluster will not grow to max_concurrency"


def fitted_rayjob(api: KubeApi, package: Package, cluster: ClusterSpec, needs: WorkerNeeds) -> Row:
    """Return the job's RayJob, with the defaults and limits of its project applied."""
    cluster = cluster.model_copy(update={"queue": cluster.queue or _default_queue(api)})
    cluster = with_worker_size(cluster, needs, api)
    rayjob = manifest.rayjob_of(package, cluster, api.namespace, may_grow=True)
    if s3_urls(package) and (connection := _connection_for(api, package, rayjob)):
        log.info("The job gets its S3 keys from the connection %s, which has those of this workbench.", connection)
        cluster = cluster.model_copy(update={"secrets": [connection, *cluster.secrets]})
        rayjob = manifest.rayjob_of(package, cluster, api.namespace, may_grow=True)
    if manifest.would_grow(package, cluster) and not _may_grow(api, rayjob):
        log.warning("%s, as its queue admits only jobs of a fixed size. Give --workers for a larger one.", FIXED_SIZE)
        rayjob = manifest.rayjob_of(package, cluster, api.namespace, may_grow=False)
    _keep_the_heads_pull_secrets(api, rayjob)
    raise_the_disk_limit(rayjob, api)
    return rayjob


def s3_urls(package: Package) -> list[tuple[str, str]]:
    """Return the field's name and the URL of everything that the job has on S3."""
    urls = [
        (name, getattr(step, name))
        for step in package.steps
        for name in ("input", "model", "lora", "proxy_model", "cache")
    ]
    if any(step.allow_empty for step in package.steps):
        urls = [("input, which may be empty" if name == "input" else name, url) for name, url in urls]
    return [each for each in dict.fromkeys([("output", package.submission.output), *urls]) if _is_on_s3(each[1])]


def _is_on_s3(url: str | None) -> bool:
    return bool(url and url.startswith("s3://"))


def may_have_keys(api: KubeApi, package: Package, rayjob: Row) -> bool:
    ray = pods.head_of(rayjob)["containers"][0]
    return _has_keys_by_name(package, rayjob) or "envFrom" in ray or has_iam_role(api, rayjob)


def has_iam_role(api: KubeApi, rayjob: Row) -> bool:
    """Return whether the head's service account has an IAM role, which takes the place of keys."""
    return any("role-arn" in name for name in _account_of(api, rayjob).get("metadata", {}).get("annotations", ()))


def _account_of(api: KubeApi, rayjob: Row) -> Row:
    return api.get_if_allowed("serviceaccounts", pods.head_of(rayjob).get("serviceAccountName", "default"))


def _keep_the_heads_pull_secrets(api: KubeApi, rayjob: Row) -> None:
    """Name the service account's pull secrets in the head pod.

    OpenShift AI and Ray's autoscaler each give the head another service account, which has none linked to it.
    """
    linked = _account_of(api, rayjob).get("imagePullSecrets", ())
    if present := [each for each in linked if api.get_if_allowed("secrets", each["name"])]:
        pods.head_of(rayjob).setdefault("imagePullSecrets", present)


def _has_keys_by_name(package: Package, rayjob: Row) -> bool:
    ray = pods.head_of(rayjob)["containers"][0]
    return KEY_VARIABLE in (*package.submission.env, *(each["name"] for each in ray.get("env", ())))


def secret_values(secret: Row) -> dict[str, str]:
    """Return a Secret's decoded values."""
    return {name: base64.b64decode(value).decode(errors="replace") for name, value in secret.get("data", {}).items()}


def _default_queue(api: KubeApi) -> str | None:
    """Return the default LocalQueue: the one with CodeFlare's annotation, or else the one named default."""
    queues = {name_of(each): each["metadata"].get("annotations", {}) for each in api.all_if_allowed("localqueues")}
    marked = (name for name, notes in queues.items() if notes.get(f"{KUEUE}/default-queue", "").lower() == "true")
    return next(marked, "default" if "default" in queues else None)


def _connection_for(api: KubeApi, package: Package, rayjob: Row) -> str | None:
    """Return the name of the S3 connection that this workbench uses, unless the user has given keys.

    Nothing in a workbench names its connection, so it is recognised by its values.
    """
    if KEY_VARIABLE not in os.environ or _has_keys_by_name(package, rayjob):
        return None
    ray = pods.head_of(rayjob)["containers"][0]
    connections = api.all_if_allowed("secrets", labelSelector="opendatahub.io/dashboard=true")
    same = next((name_of(each) for each in connections if _is_in_use_here(secret_values(each))), None)
    named = (each["secretRef"]["name"] for each in ray.get("envFrom", ()) if "secretRef" in each)
    return None if any(KEY_VARIABLE in secret_values(api.get_if_allowed("secrets", name)) for name in named) else same


def _is_in_use_here(values: dict[str, str]) -> bool:
    has_the_keys = all(values.get(name) == os.environ.get(name) for name in (KEY_VARIABLE, "AWS_SECRET_ACCESS_KEY"))
    return has_the_keys and storage.s3_endpoint(values) == storage.s3_endpoint(os.environ)


def _may_grow(api: KubeApi, rayjob: Row) -> bool:
    """Return whether an autoscaling RayJob would be admitted.

    That depends on Kueue's version and feature gates, which a user cannot see, so a dry run asks its webhook.
    """
    try:
        api.create("rayjobs", rayjob, is_dry_run=True)
    except Refused as error:
        return not any(sign in str(error).lower() for sign in ("autoscaling", "elastic"))
    return True


_USUAL_CACHE = "/home/ray/.cache"  # in raybatch's image and in Ray's


def worker_needs(package: Package, spec: ClusterSpec) -> WorkerNeeds:
    """Return what one worker of the job's cluster needs."""
    on_volumes = _caches_on_volumes(manifest.rayjob_of(package, spec, "any", may_grow=False))
    needs = hardware.needs_of(package.steps, spec, manifest.layout_of(package, spec), on_volumes)
    needs.resources[CPU] = max(needs.resources[CPU], math.ceil(package.submission.resources["num_cpus"] or 0))
    return needs


def _caches_on_volumes(rayjob: Row) -> list[str]:
    """Return the caches of models that a worker keeps on a volume, and so not on its own disk."""
    given = {each["name"]: each["value"] for each in _ray_container(rayjob).get("env", ()) if "value" in each}
    home = given.get("XDG_CACHE_HOME", _USUAL_CACHE)
    paths = {
        hardware.HUB_CACHE: given.get("HF_HUB_CACHE") or f"{given.get('HF_HOME', f'{home}/huggingface')}/hub",
        hardware.OWN_CACHE: f"{home}/raybatch",
    }
    return [name for name, path in paths.items() if pods.is_on_persistent_volume(rayjob, path, "worker")]


def _ray_container(rayjob: Row) -> Row:
    container: Row = pods.templates_of(rayjob)["worker"]["spec"]["containers"][0]
    return container


def with_worker_size(spec: ClusterSpec, needs: WorkerNeeds, api: KubeApi | None) -> ClusterSpec:
    """Return the spec with a value for each size that it leaves open. Without `api`, the project is not asked."""
    amounts = needs.defaults(spec)
    if api:
        least, most = _limit_range_amounts(api, "min"), _limit_range_amounts(api, "max")
        for name, amount in amounts.items():
            amounts[name] = min([max([amount, *least[name]]), *most[name]])
    if spec.queue and not (api and _covers_disk(api.get_if_allowed("localqueues", spec.queue))):
        amounts.pop(DISK, None)  # Kueue never admits a job that requests what its queue has no quota for
    return spec.model_copy(
        update={RESOURCE_FIELDS[name]: _as_a_field(name, amount) for name, amount in amounts.items()}
    )


def _as_a_field(name: str, amount: float) -> int | str:
    if name == CPU:
        return max(1, int(amount))
    return str(int(amount)) if amount % GIB else f"{int(amount // GIB)}Gi"


def _limit_range_amounts(api: KubeApi, kind: str) -> dict[str, list[float]]:
    """Return the amounts that the project's LimitRanges give for each resource as a min, a max or a default."""
    found = defaultdict(list)
    for limit_range in api.all_if_allowed("limitranges"):
        for limit in limit_range["spec"]["limits"]:
            for name, amount in limit.get(kind, {}).items():
                found[name].append(float(parse_quantity(amount)))
    return found


def raise_the_disk_limit(rayjob: Row, api: KubeApi) -> None:
    """Give a worker a limit on its disk, if the project's default one is below its request and so would forbid it."""
    resources = _ray_container(rayjob)["resources"]
    requested = resources.get("requests", {}).get(DISK)
    if requested and any(default < parse_quantity(requested) for default in _limit_range_amounts(api, "default")[DISK]):
        resources["limits"].setdefault(DISK, requested)


def _covers_disk(local_queue: Row) -> bool:
    """Return whether a queue has a quota for disk. Its status lists each resource that its ClusterQueue covers."""
    flavors = local_queue.get("status", {}).get("flavorsReservation", ())
    return any(each["name"] == DISK for flavor in flavors for each in flavor["resources"])


def worker_resources(rayjob: Row) -> Resources:
    """Return what a worker has in the end, after the user's pod template."""
    resources = _ray_container(rayjob)["resources"]
    amounts = resources.get("requests", {}) | resources["limits"]
    return {name: float(parse_quantity(amounts[name])) for name in RESOURCE_FIELDS if name in amounts}


def worker_size_warnings(rayjob: Row, spec: ClusterSpec, needs: WorkerNeeds) -> list[str]:
    """Return a line for each way in which a worker may be too small. `spec` is as the user gave it."""
    resources = worker_resources(rayjob)
    lines = needs.shortfalls(resources)
    if spec.worker_disk is None:
        lines += needs.unknown_models
        if DISK not in resources and needs.resources[DISK] > 2 * hardware.SPARE_DISK:
            disk = hardware.format_quantity(DISK, needs.resources[DISK])
            lines.append(
                f"A worker needs about {disk} of disk, and requests none, since "
                f"its queue may have no quota for {DISK}. A node that fills up evicts it. Ask for such a quota, and "
                "give --worker-disk, or stream the model from S3."
            )
    return lines


_SCOPES_OF_EVERY_JOB = {"NotTerminating", "NotBestEffort"}


def total_resources(rayjob: Row) -> Counter[str]:
    """Return a RayJob's total resources, by the names that a ResourceQuota has for them, such as requests.cpu."""
    cluster = rayjob["spec"]["rayClusterSpec"]
    total = Counter[str]()
    for role, pod in pods.templates_of(rayjob).items():
        beside = [cluster["autoscalerOptions"]] if role == "head" and cluster.get("enableInTreeAutoscaling") else []
        one = sum(map(_amounts, [*pod["spec"]["containers"], *beside]), Counter({"pods": 1}))
        for earlier in pod["spec"].get("initContainers", ()):
            one |= _amounts(earlier)
        count = pods.workers_of(rayjob)["replicas"] if role == "worker" else 1
        total.update({name: amount * count for name, amount in one.items()})
    return total


def _amounts(container: Row) -> Counter[str]:
    resources = container.get("resources", {})
    limits = resources.get("limits", {})
    sides = {"limits": limits, "requests": limits | resources.get("requests", {})}
    return Counter({f"{side}.{name}": parse_quantity(each) for side in sides for name, each in sides[side].items()})


def quota_shortfalls(rayjob: Row, quotas: list[Row]) -> Iterator[str]:
    """Yield a line for each ResourceQuota that has no room for a job, which must have no pod yet."""
    demand = total_resources(rayjob)
    for quota in (each for each in quotas if _quota_applies(each["spec"], rayjob)):
        used = quota.get("status", {}).get("used", {})
        for name, most in quota["spec"].get("hard", {}).items():
            needed = demand[name.removeprefix("count/")] or demand[f"requests.{name}"]
            if needed and needed + parse_quantity(used.get(name, 0)) > parse_quantity(most):
                in_use = f", of which {used[name]} are in use" if needed <= parse_quantity(most) else ""
                allowed = f"the quota {name_of(quota)} allows {most}{in_use}"
                yield f"The job needs {format_quantity(name, needed)} {name}, and {allowed}."


def _quota_applies(quota: Row, rayjob: Row) -> bool:
    priority = pods.templates_of(rayjob)["worker"]["spec"].get("priorityClassName")
    terms = quota.get("scopeSelector", {}).get("matchExpressions", [])
    return set(quota.get("scopes", ())) <= _SCOPES_OF_EVERY_JOB and all(
        term["scopeName"] in _SCOPES_OF_EVERY_JOB or (term["operator"] == "In" and priority in term["values"])
        for term in terms
    )


def queue_shortfalls(rayjob: Row, queue: Row) -> Iterator[str]:
    """Yield a line for each resource that a ClusterQueue could never grant, even by borrowing."""
    spec = queue["spec"]
    may_borrow = spec.get("cohortName") or spec.get("cohort")
    most: dict[str, Decimal] = {}
    for group in spec.get("resourceGroups", ()):
        for each in (resource for flavor in group["flavors"] for resource in flavor["resources"]):
            borrowed = parse_quantity(each.get("borrowingLimit", "Infinity")) if may_borrow else 0
            most[each["name"]] = most.get(each["name"], Decimal(0)) + parse_quantity(each["nominalQuota"]) + borrowed
    for name, needed in _requests(total_resources(rayjob)).items():
        if needed > (allowed := most.get(name, Decimal(0))):
            limit = f"{name_of(queue)} allows {format_quantity(name, allowed)}"
            yield f"The job needs {format_quantity(name, needed)} {name}, and {limit}."


def _requests(demand: Mapping[str, Any]) -> dict[str, Any]:
    return {name.partition(".")[2]: amount for name, amount in demand.items() if name.startswith("requests.")}


def requests_summary(rayjob: Row) -> str:
    """Return a RayJob's total requests, in words."""
    demand = total_resources(rayjob)
    amounts = ", ".join(f"{format_quantity(name, amount)} {name}" for name, amount in _requests(demand).items())
    return f"{amounts}, in {demand['pods']} pods"
