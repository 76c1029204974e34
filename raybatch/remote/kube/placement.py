"""Whether a node would take a pod, asked of the scheduler itself, since an ordinary user may not list the nodes."""

import copy
import re
import uuid

import tenacity

from raybatch.records import Row
from raybatch.remote.kube.api import Api, conditions_of, name_of
from raybatch.remote.kube.causes import without_preemption

_SCHEDULER_SECONDS = 30
# The scheduler tests affinity to other pods last, so the nodes that fail at that have passed everything else.
_PASSED_ALL_ELSE = re.compile(r"(\d+) node\(s\) didn't match pod affinity rules")


class NotAsked(Exception):
    pass


def pod_of(template: Row) -> Row:
    """Without the job's labels, so that nothing takes it for one of the job's pods."""
    metadata = {"generateName": "raybatch-check-"}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": copy.deepcopy(template["spec"])}


def nodes_for(api: Api, template: Row, tolerates_all: bool = False) -> tuple[int, str]:
    """How many have room, and the scheduler's words. The pod asks to be beside one that is nowhere, so never runs."""
    pod = pod_of(template)
    nobody = {
        "labelSelector": {"matchLabels": {"raybatch/nobody": uuid.uuid4().hex}},
        "topologyKey": "raybatch/nowhere",
    }
    pod["spec"].setdefault("affinity", {})["podAffinity"] = {"requiredDuringSchedulingIgnoredDuringExecution": [nobody]}
    if tolerates_all:
        pod["spec"]["tolerations"] = [{"operator": "Exists"}]
    admitted = api.create("pods", pod, is_trial=True)["spec"]
    if admitted.get("schedulingGates") or admitted.get("nodeName"):  # Kueue would reserve quota for it
        raise NotAsked("A single pod does not go straight to the scheduler here.")
    name = name_of(api.create("pods", pod))
    patiently = tenacity.Retrying(
        retry=tenacity.retry_if_result(lambda words: not words),
        wait=tenacity.wait_fixed(0.2),
        stop=tenacity.stop_after_delay(_SCHEDULER_SECONDS),
    )
    try:
        words = without_preemption(patiently(_verdict_on, api, name))
    except tenacity.RetryError:
        raise NotAsked(f"The scheduler said nothing in {_SCHEDULER_SECONDS} s.") from None
    finally:
        api.delete("pods", name, gracePeriodSeconds=0)
    return int(passed[1]) if (passed := _PASSED_ALL_ELSE.search(words)) else 0, words


def _verdict_on(api: Api, name: str) -> str:
    status = (api.get("pods", name) or {}).get("status")
    return str(conditions_of(status).get("PodScheduled", {}).get("message", ""))
