"""Reads and changes the Workloads by which Kueue queues a RayJob."""

from raybatch.datatypes import Row
from raybatch.remote.kube.api import KUEUE, Forbidden, KubeApi, condition_of, is_terminating
from raybatch.remote.kube.manifest import QUEUE_LABEL


def all_workloads_of(api: KubeApi, rayjob: Row) -> list[Row]:
    """Return a RayJob's Workloads, oldest first. A user who may not see them gets an empty list."""
    found = api.all_if_allowed("workloads", labelSelector=f"{KUEUE}/job-uid={rayjob['metadata']['uid']}")
    return sorted(found, key=lambda each: each["metadata"]["creationTimestamp"])


def workloads_of(api: KubeApi, rayjob: Row) -> list[Row]:
    """Return the Workloads that are in force. A job that has grown leaves finished ones behind."""
    return [
        each
        for each in all_workloads_of(api, rayjob)
        if not is_terminating(each) and not condition_of(each, "Finished")
    ]


def manages(api: KubeApi, rayjob: Row, workloads: list[Row]) -> bool:
    """Return whether Kueue manages the RayJob. If so, it owns the suspend field and would undo a change to it."""
    return bool(workloads) or (QUEUE_LABEL in rayjob["metadata"]["labels"] and api.has(KUEUE))


def are_inactive(workloads: list[Row]) -> bool:
    return bool(workloads) and all(each["spec"].get("active") is False for each in workloads)


def set_active(api: KubeApi, workloads: list[Row], active: bool) -> bool:
    """Activate or deactivate Workloads, and return whether that was possible. Kueue's role for users forbids it."""
    try:
        for each in workloads:
            api.patch("workloads", each["metadata"]["name"], {"spec": {"active": active}})
    except Forbidden:
        return False
    return bool(workloads)


def why_inactive(workloads: list[Row]) -> str:
    causes = (condition_of(each, kind) for each in workloads for kind in ("DeactivationTarget", "Evicted"))
    return "Its Kueue Workload has been deactivated" + next(
        (f": {_describe_condition(each)}" for each in causes if each), "."
    )


def why_queued(workloads: list[Row]) -> list[str]:
    """Return a line for each reason that the Workloads have not been admitted."""
    lines = []
    for workload in workloads:
        if evicted := condition_of(workload, "Evicted") or condition_of(workload, "Preempted"):
            is_preempted = condition_of(workload, "Preempted") or evicted.get("reason") == "Preempted"
            lines.append(f"Kueue has {'preempted' if is_preempted else 'evicted'} it: {_describe_condition(evicted)}")
        if quota := condition_of(workload, "QuotaReserved", False):
            lines.append(f"Kueue has no quota for it: {_describe_condition(quota)}")
        for check in workload.get("status", {}).get("admissionChecks", ()):
            if check["state"] != "Ready":
                lines.append(f"Its admission check {check['name']} is {check['state']}. {check.get('message', '')}")
    return lines


def _describe_condition(condition: Row) -> str:
    return f"{(condition.get('message') or '').rstrip('.')} ({condition.get('reason')})."
