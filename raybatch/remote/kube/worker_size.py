"""Chooses a worker pod's CPUs, memory and disk: what the job needs, as far as the project allows it."""

import math
from collections import defaultdict

from kubernetes.utils import parse_quantity

from raybatch.records import Row
from raybatch.remote.kube import manifest, pods
from raybatch.remote.kube.api import Api
from raybatch.remote.options import ClusterSpec
from raybatch.remote.submission import Package
from raybatch.sizing import workers
from raybatch.sizing.memory import GIB
from raybatch.sizing.workers import CPU, DISK, FIELDS, Needs, Resources

_USUAL_CACHE = "/home/ray/.cache"  # in raybatch's image and in Ray's


def needs_of(package: Package, spec: ClusterSpec) -> Needs:
    """Return what one worker of the job's cluster needs."""
    on_volumes = _caches_on_volumes(manifest.rayjob_of(package, spec, "any", may_grow=False))
    needs = workers.needs_of(package.steps, spec, manifest.layout_of(package, spec), on_volumes)
    needs.resources[CPU] = max(needs.resources[CPU], math.ceil(package.submission.resources["num_cpus"] or 0))
    return needs


def _caches_on_volumes(rayjob: Row) -> list[str]:
    """Return the caches of models that a worker keeps on a volume, and so not on its own disk."""
    given = {each["name"]: each["value"] for each in _ray_container(rayjob).get("env", ()) if "value" in each}
    home = given.get("XDG_CACHE_HOME", _USUAL_CACHE)
    paths = {
        workers.HUB_CACHE: given.get("HF_HUB_CACHE") or f"{given.get('HF_HOME', f'{home}/huggingface')}/hub",
        workers.OWN_CACHE: f"{home}/raybatch",
    }
    return [name for name, path in paths.items() if pods.outlasts_its_pod(rayjob, path, "worker")]


def _ray_container(rayjob: Row) -> Row:
    container: Row = pods.templates_of(rayjob)["worker"]["spec"]["containers"][0]
    return container


def sized(spec: ClusterSpec, needs: Needs, api: Api | None) -> ClusterSpec:
    """Return the spec with a value for each size that it leaves open. Without `api`, the project is not asked."""
    amounts = needs.defaults(spec)
    if api:
        least, most = _limits(api, "min"), _limits(api, "max")
        for name, amount in amounts.items():
            amounts[name] = min([max([amount, *least[name]]), *most[name]])
    if spec.queue and not (api and _covers_disk(api.get_if_allowed("localqueues", spec.queue))):
        amounts.pop(DISK, None)  # Kueue never admits a job that requests what its queue has no quota for
    return spec.model_copy(update={FIELDS[name]: _as_a_field(name, amount) for name, amount in amounts.items()})


def _as_a_field(name: str, amount: float) -> int | str:
    if name == CPU:
        return max(1, int(amount))
    return str(int(amount)) if amount % GIB else f"{int(amount // GIB)}Gi"


def _limits(api: Api, kind: str) -> dict[str, list[float]]:
    """Return the amounts that the project's LimitRanges give for each resource as a min, a max or a default."""
    found = defaultdict(list)
    for limit_range in api.all_if_allowed("limitranges"):
        for limit in limit_range["spec"]["limits"]:
            for name, amount in limit.get(kind, {}).items():
                found[name].append(float(parse_quantity(amount)))
    return found


def raise_the_disk_limit(rayjob: Row, api: Api) -> None:
    """Give a worker a limit on its disk, if the project's default one is below its request and so would forbid it."""
    resources = _ray_container(rayjob)["resources"]
    requested = resources.get("requests", {}).get(DISK)
    if requested and any(default < parse_quantity(requested) for default in _limits(api, "default")[DISK]):
        resources["limits"].setdefault(DISK, requested)


def _covers_disk(local_queue: Row) -> bool:
    """Return whether a queue has a quota for disk. Its status lists each resource that its ClusterQueue covers."""
    flavors = local_queue.get("status", {}).get("flavorsReservation", ())
    return any(each["name"] == DISK for flavor in flavors for each in flavor["resources"])


def resources_of(rayjob: Row) -> Resources:
    """Return what a worker has in the end, after the user's pod template."""
    resources = _ray_container(rayjob)["resources"]
    amounts = resources.get("requests", {}) | resources["limits"]
    return {name: float(parse_quantity(amounts[name])) for name in FIELDS if name in amounts}


def warnings_about(rayjob: Row, spec: ClusterSpec, needs: Needs) -> list[str]:
    """Return a line for each way in which a worker may be too small. `spec` is as the user gave it."""
    resources = resources_of(rayjob)
    lines = needs.shortfalls(resources)
    if spec.worker_disk is None:
        lines += needs.unknown_models
        if DISK not in resources and needs.resources[DISK] > 2 * workers.SPARE_DISK:
            disk = workers.shown(DISK, needs.resources[DISK])
            lines.append(
                f"A worker needs about {disk} of disk, and requests none, since "
                f"its queue may have no quota for {DISK}. A node that fills up evicts it. Ask for such a quota, and "
                "give --worker-disk, or stream the model from S3."
            )
    return lines
