"""Compares what a RayJob requests at its start with a namespace's ResourceQuotas and a queue's limits."""

from collections import Counter
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any

from kubernetes.utils import parse_quantity

from raybatch.records import Row
from raybatch.remote.kube import pods
from raybatch.remote.kube.api import name_of
from raybatch.sizing.workers import shown

_SCOPES_OF_EVERY_JOB = {"NotTerminating", "NotBestEffort"}


def demand_of(rayjob: Row) -> Counter[str]:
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


def shortfalls(rayjob: Row, quotas: list[Row]) -> Iterator[str]:
    """Yield a line for each ResourceQuota that has no room for a job, which must have no pod yet."""
    demand = demand_of(rayjob)
    for quota in (each for each in quotas if _applies(each["spec"], rayjob)):
        used = quota.get("status", {}).get("used", {})
        for name, most in quota["spec"].get("hard", {}).items():
            needed = demand[name.removeprefix("count/")] or demand[f"requests.{name}"]
            if needed and needed + parse_quantity(used.get(name, 0)) > parse_quantity(most):
                in_use = f", of which {used[name]} are in use" if needed <= parse_quantity(most) else ""
                allowed = f"the quota {name_of(quota)} allows {most}{in_use}"
                yield f"The job needs {shown(name, needed)} {name}, and {allowed}."


def _applies(quota: Row, rayjob: Row) -> bool:
    priority = pods.templates_of(rayjob)["worker"]["spec"].get("priorityClassName")
    terms = quota.get("scopeSelector", {}).get("matchExpressions", [])
    return set(quota.get("scopes", ())) <= _SCOPES_OF_EVERY_JOB and all(
        term["scopeName"] in _SCOPES_OF_EVERY_JOB or (term["operator"] == "In" and priority in term["values"])
        for term in terms
    )


def shortfalls_in_a_queue(rayjob: Row, queue: Row) -> Iterator[str]:
    """Yield a line for each resource that a ClusterQueue could never grant, even by borrowing."""
    spec = queue["spec"]
    may_borrow = spec.get("cohortName") or spec.get("cohort")
    most: dict[str, Decimal] = {}
    for group in spec.get("resourceGroups", ()):
        for each in (resource for flavor in group["flavors"] for resource in flavor["resources"]):
            borrowed = parse_quantity(each.get("borrowingLimit", "Infinity")) if may_borrow else 0
            most[each["name"]] = most.get(each["name"], Decimal(0)) + parse_quantity(each["nominalQuota"]) + borrowed
    for name, needed in _requests(demand_of(rayjob)).items():
        if needed > (allowed := most.get(name, Decimal(0))):
            limit = f"{name_of(queue)} allows {shown(name, allowed)}"
            yield f"The job needs {shown(name, needed)} {name}, and {limit}."


def _requests(demand: Mapping[str, Any]) -> dict[str, Any]:
    return {name.partition(".")[2]: amount for name, amount in demand.items() if name.startswith("requests.")}


def summary(rayjob: Row) -> str:
    """Return a RayJob's total requests, in words."""
    demand = demand_of(rayjob)
    amounts = ", ".join(f"{shown(name, amount)} {name}" for name, amount in _requests(demand).items())
    return f"{amounts}, in {demand['pods']} pods"
