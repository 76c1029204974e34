"""Asks the scheduler whether nodes would take a job's pods, since an ordinary user may not list nodes."""

import copy
import math
import re
import uuid
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import tenacity

from raybatch.errors import Refused
from raybatch.records import Row
from raybatch.remote.kube import pods
from raybatch.remote.kube.api import Api, condition_of, name_of
from raybatch.remote.kube.causes import remedy_for, without_preemption
from raybatch.remote.kube.report import Failed, Skipped, Warned

_SCHEDULER_SECONDS = 30
# The scheduler tests affinity to other pods last, so the nodes that fail at that have passed everything else.
_PASSED_ALL_ELSE = re.compile(r"(\d+) node\(s\) didn't match pod affinity rules")
_ONLY_BUSY = "No preemption victims found"  # said of a node that would hold the pod if it were empty
_INIT_CONTAINER_RESOURCES = {"cpu": "200m", "memory": "256Mi"}


class _Verdict(NamedTuple):
    """The scheduler's answer about a pod: how many nodes would take it, and its message."""

    nodes: int
    message: str
    has_busy_nodes: bool


def pod_of(role: str, template: Row) -> Row:
    """Return a pod as KubeRay would make it, but without the job's labels, so that nothing takes it for the job's."""
    spec = copy.deepcopy(template["spec"])
    if role == "worker":
        like_rays = {key: spec["containers"][0].get(key) for key in ("image", "securityContext")}
        resources = dict.fromkeys(("requests", "limits"), _INIT_CONTAINER_RESOURCES)
        spec.setdefault("initContainers", []).append(like_rays | {"name": "wait-gcs-ready", "resources": resources})
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"generateName": "raybatch-check-"}, "spec": spec}


def check_nodes(api: Api, rayjob: Row, is_queued: bool) -> str:
    """Check that some node has room for each kind of pod, and that all workers can be placed."""
    made = {role: pod_of(role, template) for role, template in pods.templates_of(rayjob).items()}
    counts = {role: _nodes_for(api, role, pod, is_queued) for role, pod in made.items()}
    workers = pods.workers_of(rayjob)["replicas"]
    if not _can_share(api, made["worker"], workers, counts["worker"]):
        raise Warned(
            f"{counts['worker']} node(s) have room for a worker, and may not have the GPUs for all {workers}.",
            "KubeRay starts a job once all its workers are placed. Lower concurrency, and give max_concurrency.",
        )
    return f"Nodes with room: {', '.join(f'{count} for a {role}' for role, count in counts.items())}."


def _nodes_for(api: Api, role: str, pod: Row, is_queued: bool) -> int:
    """Return how many nodes would take a pod. If none would, raise with the reason and a remedy."""
    verdict = _ask_scheduler(api, pod)
    if verdict.nodes:
        return verdict.nodes
    remedy = remedy_for(verdict.message.replace("untolerated taint", "")) or "Ask for a smaller pod, or wait."
    with suppress(Refused):  # a project may allow only some tolerations
        if _ask_scheduler(api, pod | {"spec": pod["spec"] | {"tolerations": [{"operator": "Exists"}]}}).nodes:
            unless = ", unless the queue's flavor adds one" if is_queued else ""
            remedy = "Only a node with an untolerated taint has room. If that node is meant for you, ask an "
            remedy += f"administrator for its taint, and add a toleration with --pod-template{unless}."
    if verdict.has_busy_nodes:
        raise Warned(f"The {role} pod would wait for a node that is busy: {verdict.message}", remedy)
    raise Failed(f"No node takes the {role} pod: {verdict.message}", remedy)


def _can_share(api: Api, worker: Row, workers: int, nodes: int) -> bool:
    """Return whether that many nodes have the GPUs for all the workers."""
    each = math.ceil(workers / nodes)
    pod = copy.deepcopy(worker)
    resources = pod["spec"]["containers"][0]["resources"]
    if each == 1 or pods.GPU not in resources["limits"]:
        return True
    gpus = {pods.GPU: each * int(resources["limits"][pods.GPU])}
    resources.update({side: resources.get(side, {}) | gpus for side in ("requests", "limits")})
    with suppress(Refused):  # by the quota, which has a step of its own
        return _ask_scheduler(api, pod).nodes * each >= workers
    return True


def _ask_scheduler(api: Api, wanted: Row) -> _Verdict:
    """Create a probe pod, read the scheduler's verdict on it, and delete it.

    The pod has an affinity to one that does not exist, so it is never bound.
    """
    pod = copy.deepcopy(wanted)
    nobody = {"matchLabels": {"raybatch/nobody": uuid.uuid4().hex}}
    beside = [{"labelSelector": nobody, "topologyKey": "raybatch/nowhere"}]
    pod["spec"].setdefault("affinity", {})["podAffinity"] = {"requiredDuringSchedulingIgnoredDuringExecution": beside}
    admitted = api.create("pods", pod, is_trial=True)["spec"]
    if admitted.get("schedulingGates") or admitted.get("nodeName"):  # Kueue would reserve quota for it
        raise Skipped("A single pod does not go straight to the scheduler here.")
    retrying = partial(
        tenacity.Retrying, wait=tenacity.wait_fixed(0.2), stop=tenacity.stop_after_delay(_SCHEDULER_SECONDS)
    )
    name = name_of(api.create("pods", pod))
    try:
        message = retrying(retry=tenacity.retry_if_result(lambda message: not message))(_scheduler_message, api, name)
    except tenacity.RetryError:
        raise Skipped(f"The scheduler said nothing in {_SCHEDULER_SECONDS} s.") from None
    finally:
        api.delete("pods", name, gracePeriodSeconds=0)
    with suppress(tenacity.RetryError):  # a quota counts a deleted pod for a moment longer
        retrying(retry=tenacity.retry_if_exception_type(Refused))(api.create, "pods", pod, is_trial=True)
    passed = _PASSED_ALL_ELSE.search(without_preemption(message))
    return _Verdict(int(passed[1]) if passed else 0, without_preemption(message), _ONLY_BUSY in message)


def _scheduler_message(api: Api, name: str) -> str:
    verdict = condition_of(api.get("pods", name) or {}, "PodScheduled", False) or {}
    return str(verdict.get("message", ""))
