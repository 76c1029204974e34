"""Simulated replicas on a real Ray: four of which one is slow, and two that grow to eight and lose three."""

import argparse
import asyncio
import json
import os
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest import mock

import ray
from ray.cluster_utils import Cluster

import raybatch
from raybatch.datatypes import Answer, Result
from raybatch.engines.contract import EngineSpec
from raybatch.job.resources import GpuDemand
from raybatch.runtime import cluster
from tests.support.helpers import by_id, numbered, read_rows, wait_for
from tests.support.stand_in import JOB

SLOTS, SECONDS, SLOWNESS = 32, 0.4, 10  # so a good replica answers 80 rows a second


class SimulatedEngine:
    """Runs its requests side by side, and notes in a journal when it was ready and when it worked."""

    capacity = SLOTS

    def __init__(self, folder: Path, together: int, has_a_slow_one: bool) -> None:
        self._seconds = SECONDS
        with suppress(FileExistsError):
            (folder / "first").mkdir()
            self._seconds *= SLOWNESS if has_a_slow_one else 1
        self._journal = (folder / f"{os.getpid()}.journal").open("w", buffering=1)
        # On a cluster the replicas load side by side. On two cores they would start seconds apart.
        while len(list(folder.glob("*.journal"))) < together:
            time.sleep(0.05)
        self._journal.write(f"{time.time()} {time.time()}\n")

    async def answer(self, request, on_text=None):
        begun = time.time()
        await asyncio.sleep(self._seconds)
        self._journal.write(f"{begun} {time.time()} {request.messages[-1]['content']}\n")
        return Result([Answer(ray.get_runtime_context().get_node_id(), "stop")], 1, 1)

    async def close(self):
        pass


def run(folder: Path, rows: int, demand: GpuDemand, has_a_slow_one: bool = False, **fields: object) -> None:
    spec = EngineSpec("simulated", partial(SimulatedEngine, folder, demand.replicas, has_a_slow_one), demand)
    with mock.patch("raybatch.runner.pool.choose", return_value=spec):
        source = numbered(folder / "in.jsonl", rows)
        done = raybatch.run(source, folder / "out", concurrency=demand.replicas, **JOB, **fields)
    assert sorted(by_id(read_rows(folder / "out"))) == list(range(rows)) and len(done.attempts) == 1


def journals(folder: Path) -> tuple[dict[str, list[tuple[float, float]]], int]:
    """Each engine's spans of work, the first of which is its start, and how many rows were computed again."""
    spans, asked = defaultdict(list), Counter[str]()
    for path in folder.glob("*.journal"):
        for line in path.read_text().splitlines():
            begun, ended, *text = line.split(" ", 2)
            spans[path.stem].append((float(begun), float(ended)))
            asked.update(text)
    return spans, asked.total() - len(asked)


def one_slow(folder: Path, rows: int = 6000) -> dict:
    run(folder, rows, GpuDemand(4, 0), has_a_slow_one=True)
    spans, again = journals(folder)
    everything = [span for each in spans.values() for span in each[1:]]
    seconds = max(ended for _, ended in everything) - min(begun for begun, _ in everything)
    best = rows / (SLOTS / SECONDS * (3 + 1 / SLOWNESS))
    return {"seconds": seconds, "best split": best, "ratio": seconds / best, "computed again": again}


def changing(folder: Path, nodes: Cluster, rows: int = 30_000) -> dict:
    """Idle is the share of the engines' slots that were empty, from each one's start to its loss or the job's end."""

    def add() -> object:
        return cluster.starting(nodes.add_node, num_cpus=1, num_gpus=3, object_store_memory=200 << 20)

    def started() -> set[str]:
        return {path.stem for path in folder.glob("*.journal") if path.stat().st_size}

    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(run, folder, rows, GpuDemand(2, 1), max_concurrency=8)
        wait_for(lambda: len(started()) == 2 or job.done())
        first = started()
        doomed = add()
        wait_for(lambda: len(started()) == 5 or job.done())
        lost = started() - first
        kept = add()
        wait_for(lambda: len(started()) == 8 or job.done())
        time.sleep(10)
        nodes.remove_node(doomed, allow_graceful=False)
        job.result()
    nodes.remove_node(kept)
    spans, again = journals(folder)
    ends = {name: max(ended for _, ended in each) for name, each in spans.items()}
    there = sum((ends[name] if name in lost else max(ends.values())) - each[0][0] for name, each in spans.items())
    busy = sum(ended - begun for each in spans.values() for begun, ended in each) / SLOTS
    return {"seconds": max(ends.values()) - min(each[0][0] for each in spans.values()), "idle": 1 - busy / there} | {
        "engines started": len(spans),
        "computed again": again,
    }


def medians(case, runs: int) -> dict:
    found = []
    for _ in range(runs):
        with tempfile.TemporaryDirectory() as name:
            found.append(case(Path(name)))
        print(found[-1], file=sys.stderr)
    return {key: round(statistics.median(each[key] for each in found), 3) for key in found[0]}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    runs = parser.parse_args().runs
    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
    head = {"include_dashboard": False, "num_cpus": 2, "num_gpus": 2}
    nodes = cluster.starting(Cluster, initialize_head=True, head_node_args=head)
    try:
        ray.init(address=nodes.address, log_to_driver=False)
        slow, changed = medians(one_slow, runs), medians(partial(changing, nodes=nodes), runs)
    finally:
        ray.shutdown()
        nodes.shutdown()
    print(json.dumps({"one slow replica of four": slow, "two, then eight, then five": changed}, indent=2))
    return int(slow["ratio"] > 1.15 or changed["idle"] > 0.1)


if __name__ == "__main__":
    sys.exit(main())
