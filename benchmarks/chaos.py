"""Kill the drivers, workers and nodes of a Ray cluster on this machine, and check every row after each kill.

With --store s3, the faults are those of a store and of several drivers instead. With --cache, two jobs on the same rows
share a cache, and files of that cache are cut short or deleted at each kill. With --steps, a job has three steps
on one model, the second with for_each, and with --program a program makes the same calls. With --overwrite, on either
store, jobs are killed and fail as they replace a finished output. With --agreement, a job must end with the rounds and
the labels of one that nothing has disturbed.
"""

import argparse
import itertools
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import fsspec
import numpy as np
import psutil
import pyarrow.parquet as pq
from ray.cluster_utils import Cluster

import raybatch
from benchmarks.overwrite_chaos import OverwriteChaos
from benchmarks.steps import on_one_model
from tests.support.cascade import simulate
from tests.support.helpers import EMBEDDING_MODEL, is_alive, kill_tree, wait_for, write_jsonl
from tests.support.s3_server import S3Server
from tests.support.stand_in import LABELS, label_of, stand_in_command, vector_of
from tests.support.store_chaos import StoreChaos

ROWS = 6000
VICTIMS = {"driver": 3, "replica": 4, "reader": 1, "node": 2}  # by weight
REPLICAS = "ray::ReplicaActor"
STEPS = [
    {"name": "first", "prompt": "first question {{ id }}"},
    {"name": "each", "for_each": "parts", "prompt": "each question {{ item }}"},
    {"name": "last", "follows": "each", "prompt": "last question {{ item }}"},
]
PROGRAM = """
import asyncio

async def program(row, llm):
    async def about(item):
        each = await llm.chat(f"each question {item}")
        last = await llm.chat(f"last question {item}")
        return {"id": row["id"], "item": item, "first": first.response, "each": each.response, "last": last.response}

    first = await llm.chat(f"first question {row['id']}")
    return await asyncio.gather(*map(about, row["parts"]))
"""


class Job:
    """One output, from its first driver to its last."""

    flags: Sequence[str] = ()
    dimensions = 0  # with which the stand-in gives labels
    requests, run_again = ROWS, 0

    def __init__(self, folder: Path, cluster: Cluster, rng: random.Random, cache: Path | None, seed: int) -> None:
        self.folder, self._cluster, self._rng, self._cache = folder, cluster, rng, cache
        self.committed: dict = {}
        self.doubled = self.changed = self.lost = 0
        write_jsonl(folder / "in.jsonl", self._input_rows(seed))
        (folder / "journal").touch()
        self.start()

    def _input_rows(self, seed: int) -> list[dict]:
        # Shuffled questions on shared documents, so that ordering moves the rows.
        documents = random.Random(seed).choices(range(300), k=ROWS)
        rows = [{"id": index, "text": f"document {each:<150} question {index}"} for index, each in enumerate(documents)]
        self._texts = [row["text"] for row in rows]
        return self._rng.sample(rows, ROWS)

    def start(self, seconds: float = 0.25) -> None:
        flags = ["--format=jsonl", "--part-rows=20", f"--concurrency={self._rng.randint(1, 3)}"]
        flags += [f"--cache={self._cache or ''}", *self.flags]
        options = {"seconds": seconds, "capacity": 8, "journal": str(self.folder / "journal")}
        options["dimensions"] = self.dimensions
        self.driver = psutil.Popen(
            stand_in_command(self.folder / "in.jsonl", "-o", self.folder / "out", *flags),
            env=os.environ | {"RAY_ADDRESS": self._cluster.address, "STAND_IN": json.dumps(options)},
            stderr=(self.folder / "log").open("a"),
            stdout=subprocess.DEVNULL,
        )

    @property
    def parts(self) -> list[Path]:
        return list(self.folder.glob("out/part-*"))

    def check(self) -> None:
        rows = [json.loads(line) for part in self.parts for line in part.read_text().splitlines()]
        now = {row["id"]: row["response"] for row in rows if row["response"].startswith(self._texts[row["id"]] + "|")}
        self._compare(len(rows), now)

    def _compare(self, count: int, now: dict) -> None:
        """Compare the committed answers, of which there are `count`, with those at the last check."""
        self.doubled = max(self.doubled, count - len(now))
        self.lost += len(self.committed.keys() - now.keys())
        self.changed += sum(now.get(key, answer) != answer for key, answer in self.committed.items())
        self.committed = now

    def check_output(self) -> None:
        """Check the finished output for what `check` cannot tell of an unfinished one."""
        self.lost += ROWS - len(self.committed)

    def wait_for_a_commit(self) -> None:
        before = len(self.parts)
        wait_for(lambda: len(self.parts) > before or self.driver.poll() is not None, 180)

    def computed(self) -> int:
        return (self.folder / "journal").read_text().count("question")


class JobOfAProgram(Job):
    """Each input row gives none to five output rows, which must be committed together. Each of those takes two calls.

    An answer that the journal has stored must reach the output, and so is never asked for again.
    """

    def _input_rows(self, seed: int) -> list[dict]:
        (self.folder / "program.py").write_text(PROGRAM)
        self.flags = [f"--hooks={self.folder / 'program.py'}"]
        return self._lists()

    def _lists(self) -> list[dict]:
        self._rows = [{"id": n, "parts": [f"{n}.{k}" for k in range(n % 6)]} for n in range(ROWS // 6)]
        self._stored: set[str] = set()
        self.requests = len(self._rows) + 2 * sum(len(row["parts"]) for row in self._rows)
        return self._rows

    def _items_of(self, row: dict) -> list:
        return row["parts"]

    def _answers_in(self, row: dict) -> list[str]:
        return [row[name] for name in ("first", "each", "last")]

    def check(self) -> None:
        rows = [json.loads(line) for part in self.parts for line in part.read_text().splitlines() if line.strip()]
        self._compare(len(rows), {(row["id"], row["item"]): self._answers_in(row) for row in rows})
        for number, items in itertools.groupby(sorted(self.committed, key=lambda key: key[0]), lambda key: key[0]):
            self.lost += len(self._items_of(self._rows[number])) - len(list(items))
        for path in self.folder.glob("out/_raybatch/journal/*/0*.parquet"):
            with suppress(FileNotFoundError):
                values = b"".join(pq.read_table(path)["value"].to_pylist()).decode(errors="replace")
                self._stored.update(re.findall(r"\w+ question [\d.]+\|\d+\|\d+", values))

    def check_output(self) -> None:
        expected = {(row["id"], item) for row in self._rows for item in self._items_of(row)}
        self.lost += len(expected - self.committed.keys())
        self.changed += len(self.committed.keys() - expected)
        final = {answer.partition("|")[0]: answer for answers in self.committed.values() for answer in answers}
        for (number, item), answers in self.committed.items():
            wanted = [f"first question {number}", f"each question {item}", f"last question {item}"]
            self.changed += [answer.partition("|")[0] for answer in answers] != wanted[: 3 if item else 1]
        self.run_again = sum(final.get(answer.partition("|")[0], answer) != answer for answer in self._stored)


class JobOfSteps(JobOfAProgram):
    """The same calls as three steps, in which an empty list keeps its row."""

    def _input_rows(self, seed: int) -> list[dict]:
        self.flags = [f"--steps={json.dumps(on_one_model(STEPS, self.folder))}"]
        return self._lists()

    def _items_of(self, row: dict) -> list:
        return row["parts"] or [None]

    def _answers_in(self, row: dict) -> list[str]:
        return [each["response"] for each in super()._answers_in(row) if each]


class JobWithAgreement(Job):
    """Its stand-in embeds and labels the rows. Their numbers are their positions."""

    dimensions = 16

    def _input_rows(self, seed: int) -> list[dict]:
        self.flags = [f"--choices={','.join(LABELS)}", "--agreement=0.98", f"--proxy-model={EMBEDDING_MODEL}"]
        self.flags += [f"--seed={seed}", "--part-rows=100"]
        vectors = np.array([vector_of(number, self.dimensions) for number in range(ROWS)])
        self._undisturbed = simulate(vectors, list(map(label_of, range(ROWS))), 0.98, seed)
        return [{"id": n, "text": f"question {n}"} for n in range(ROWS)]

    def check(self) -> None:
        rows = [json.loads(line) for part in self.parts for line in part.read_text().splitlines()]
        self._compare(len(rows), {row["id"]: (row["response"], row["answered_by"]) for row in rows})

    def check_output(self) -> None:
        super().check_output()
        expected = self._undisturbed
        sides = np.where(expected.is_asked, "model", "proxy")
        self.changed += sum(found != (expected.given[n], sides[n]) for n, found in self.committed.items())
        records = sorted(self.folder.glob("out/*/cascade/*/round-*.json"), key=lambda path: int(path.stem[6:]))
        self.changed += [json.loads(path.read_text())["asked"] for path in records] != [
            each.asked for each in expected.rounds
        ]

    def computed(self) -> int:
        return super().computed() + int((~self._undisturbed.is_asked).sum())


def workers(*titles: str) -> list[psutil.Process]:
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            found += [process] if "".join(process.cmdline()[:1]).startswith(titles) and is_alive(process) else []
    return found


def strike(victim: str, job: Job, cluster: Cluster, rng: random.Random) -> bool:
    if victim == "driver":
        job.driver.kill()
        job.driver.wait()
        job.start()
    elif victim == "node":
        replicas = workers(REPLICAS)
        raylets = {node: node.all_processes["raylet"][0].process.pid for node in cluster.worker_nodes}
        busy = [node for node, pid in raylets.items() if any(each.ppid() == pid for each in replicas)]
        if not busy:
            return False
        node = rng.choice(busy)
        for process in psutil.Process(raylets[node]).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        cluster.remove_node(node, allow_graceful=False)
        cluster.add_node(num_cpus=2, object_store_memory=200 << 20)
    else:
        found = workers(REPLICAS) if victim == "replica" else workers("ray::MapBatches")
        if not found:
            return False
        rng.choice(found).kill()
    return True


def damage(cache: Path, rng: random.Random) -> Counter:
    done = Counter()
    for harm in ("cut short", "deleted"):
        with suppress(FileNotFoundError, IndexError):  # a job has just merged it, or there is none yet
            path = rng.choice(sorted(cache.glob("*/*.parquet")))
            path.unlink() if harm == "deleted" else os.truncate(path, rng.randrange(1 + path.stat().st_size))
            done[f"cache files {harm}"] += 1
    return done


def with_faults(store: str, overwrite: bool, faults: int, seed: int) -> int:
    head = {"num_cpus": 2, "include_dashboard": False, "object_store_memory": 200 << 20}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server = stack.enter_context(closing(S3Server(folder))) if store == "s3" else None
        cluster = Cluster(initialize_head=True, head_node_args=head)
        stack.callback(cluster.shutdown)
        if overwrite:
            environment = {"RAY_ADDRESS": cluster.address} | (server.environment if server else {})
            fs, root = (server.fs, "s3://data/outputs") if server else (fsspec.filesystem("file"), str(folder))
            found = OverwriteChaos(fs, root, folder, environment, seed).run(faults)
        else:
            found = StoreChaos(server, folder, cluster.address, seed).run(faults)
        if is_harmed := any(found["harm"].values()):
            print((folder / "drivers.log").read_text(), file=sys.stderr)
    print(json.dumps(found, indent=2))
    return int(is_harmed)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--store", choices=["disk", "s3"], default="disk")
    parser.add_argument("--faults", type=int, help="At least this many: 600 on S3, and 300 with --overwrite.")
    parser.add_argument("--overwrite", action="store_true")
    parser.add_argument("--cache", action="store_true")
    parser.add_argument("--steps", action="store_true")
    parser.add_argument("--program", action="store_true")
    parser.add_argument("--agreement", action="store_true")
    arguments = parser.parse_args()
    if arguments.store == "s3" or arguments.overwrite:
        faults = arguments.faults or (300 if arguments.overwrite else 600)
        return with_faults(arguments.store, arguments.overwrite, faults, arguments.seed)
    rng, kills, totals, started = random.Random(arguments.seed), Counter(), Counter(), time.monotonic()
    # Ray would take half a minute to believe that a node is dead.
    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500, "health_check_failure_threshold": 6}
    head = {"num_cpus": 0, "include_dashboard": False, "object_store_memory": 200 << 20, "_system_config": quick}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    kinds = {"steps": JobOfSteps, "program": JobOfAProgram, "agreement": JobWithAgreement}
    jobs, kind = [], next((kind for name, kind in kinds.items() if getattr(arguments, name)), Job)
    try:
        for _ in range(2):
            cluster.add_node(num_cpus=2, object_store_memory=200 << 20)
        while kills.total() < arguments.kills:
            cache, seed = Path(tempfile.mkdtemp(prefix="chaos")) if arguments.cache else None, rng.getrandbits(32)
            jobs = [
                kind(Path(tempfile.mkdtemp(prefix="chaos")), cluster, rng, cache, seed) for _ in range(1 + bool(cache))
            ]
            while unfinished := [job for job in jobs if job.driver.poll() != 0]:
                for job in (each for each in unfinished if each.driver.poll()):
                    totals["reruns after a job gave up"] += 1
                    job.start()
                job = rng.choice(unfinished)
                # One kill in four does not wait, and so meets a start or a recovery.
                if rng.random() < 0.75:
                    job.wait_for_a_commit()
                time.sleep(rng.random())
                victim = rng.choices(list(VICTIMS), list(VICTIMS.values()))[0]
                if kills.total() < arguments.kills and job.driver.poll() is None:
                    with suppress(psutil.NoSuchProcess):
                        kills[victim] += strike(victim, job, cluster, rng)
                    totals.update(damage(cache, rng) if cache else {})
                    print(f"{kills.total()} kills, {len(job.committed):,} rows, last a {victim}", file=sys.stderr)
                job.check()
            for job in jobs:
                job.check()
                job.check_output()
                from_cache = raybatch.status(job.folder / "out").rows_from_cache
                totals.update(jobs=1, rows=job.requests, doubled=job.doubled, changed=job.changed)
                totals.update({"lost": job.lost, "from the cache": from_cache})
                totals.update({"computed again": job.computed() + from_cache - job.requests})
                totals.update({"stored and asked again": job.run_again} if issubclass(kind, JobOfAProgram) else {})
    finally:
        for job in jobs:
            kill_tree(job.driver)
        cluster.shutdown()
    print(json.dumps({"kills": kills, **totals, "seconds": round(time.monotonic() - started)}, indent=2))
    return int(bool(totals["lost"] or totals["doubled"] or totals["changed"] or totals["stored and asked again"]))


if __name__ == "__main__":
    sys.exit(main())
