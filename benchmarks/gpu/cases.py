"""The benchmark's cases, and how the runs of one are judged."""

import statistics
from collections import Counter
from dataclasses import dataclass

import numpy as np

from benchmarks.contenders import Row
from benchmarks.gpu.runs import KILLED, ON_A_CLUSTER
from benchmarks.gpu.sizes import AGREEMENT

MOST_TIMES_COMPUTED = 1.15  # for a document that three steps read
_SAME_VECTOR = 0.9999  # a cosine
_MEDIANS = (
    "steady",
    "start_up",
    "gpu_percent",
    "replica_cores",
    "computed_prompt_tokens",
    "times_computed",
    "rows_kept",
    "rows_from_proxy",
    "late_compilations",
)


@dataclass(frozen=True)
class Case:
    workload: str
    contender: str
    peers: dict[str, float | None]  # each with the target for the ratio of steady speeds
    counts_the_start: bool = False  # and so the whole process


# The most important come first.
CASES = {
    "nothing-shared": Case("distinct", "raybatch", {"vllm": 0.97}),
    "documents": Case("documents", "raybatch", {"vllm": 4}),
    "steps": Case("logs", "raybatch.steps", {"vllm.passes": 2}),
    "kill": Case("distinct", KILLED, {"vllm": None}),
    "embeddings": Case("texts", "raybatch.embed", {"vllm.embed": 0.97}),
    "repeats": Case("repeats", "raybatch", {"vllm": 1.9}),
    "small-model": Case("distinct-small", "raybatch", {"vllm": 0.97}),
    "processor": Case("distinct", "raybatch.processor", {"ray-data-llm": 1, "vllm": 0.97}),
    "cluster": Case("distinct", ON_A_CLUSTER, {"raybatch": 0.97}),
    "answers": Case("questions", "raybatch", {"vllm": None}),
    "labels": Case("labels", "raybatch", {"vllm": 2}, counts_the_start=True),
}


def summary_of(case: Case, runs: dict[str, list[Row]]) -> Row:
    """Return each contender's medians, and how ours compares with each peer."""
    medians = {name: _medians(each) for name, each in runs.items()}
    ours = runs[case.contender]
    seconds = {name: each["steady"] + each["start_up"] * case.counts_the_start for name, each in medians.items()}
    peers = {
        peer: {
            "speed_up": round(seconds[peer] / seconds[case.contender], 3),
            "target": target,
            "equal_answers": min(_equal_share(run["answers"], runs[peer][0]["answers"]) for run in ours),
        }
        for peer, target in case.peers.items()
    }
    labels = {"labels": Counter(runs["vllm"][0]["answers"])} if case.workload == "labels" else {}
    return labels | {"rows": ours[0]["rows"], "contenders": medians, "beside": peers, "busiest": ours[0]["busiest"]}


def _medians(runs: list[Row]) -> Row:
    known = [name for name in _MEDIANS if all(run.get(name) is not None for run in runs)]
    medians = {name: round(statistics.median(run[name] for run in runs), 2) for name in known}
    return medians | {"steady_each_run": [round(run["steady"], 2) for run in runs]}


def _equal_share(ours: list, theirs: list) -> float:
    if isinstance(ours[0], str):
        return round(statistics.mean(map(str.__eq__, ours, theirs)), 4)
    cosines = (np.array(ours) * np.array(theirs)).sum(axis=1)
    return round(float((cosines > _SAME_VECTOR).mean()), 4)


def least_equal_share(case: Case, on_cpu: bool) -> float:
    """Return the share of answers that must equal a peer's.

    In half precision the batch changes the rounding. That changes some of a real model's greedy answers, and may
    change all of a random one's, whose likeliest tokens are nearly tied.
    """
    if case.workload == "labels":
        return AGREEMENT
    if on_cpu or case.workload == "texts":
        return 0.98
    return 0.75 if case.workload == "questions" else 0
