"""Kill the drivers, workers and nodes of a Ray cluster on this machine, and check every row after each kill.

With --store s3, the faults are those of a store and of several drivers instead. With --cache, two jobs on the same rows
share a cache, and files of that cache are cut short or deleted at each kill.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path

import psutil
from ray.cluster_utils import Cluster

import raybatch
from tests.support.helpers import is_alive, kill_tree, wait_for, write_jsonl
from tests.support.s3_server import S3Server
from tests.support.stand_in import stand_in_command
from tests.support.store_chaos import StoreChaos

ROWS = 6000
VICTIMS = {"driver": 3, "replica": 4, "reader or inbox": 1, "node": 2}  # by weight


class Job:
    """One output, from its first driver to its last."""

    def __init__(self, folder: Path, cluster: Cluster, rng: random.Random, cache: Path | None, seed: int) -> None:
        self.folder, self._cluster, self._rng, self._cache = folder, cluster, rng, cache
        self.committed: dict[int, str] = {}
        self.doubled = self.changed = self.lost = 0
        # Shuffled questions on shared documents, so that ordering moves the rows.
        documents = random.Random(seed).choices(range(300), k=ROWS)
        rows = [{"id": index, "text": f"document {each:<150} question {index}"} for index, each in enumerate(documents)]
        self._texts = [row["text"] for row in rows]
        write_jsonl(folder / "in.jsonl", rng.sample(rows, ROWS))
        (folder / "journal").touch()
        self.start()

    def start(self, seconds: float = 0.25) -> None:
        flags = ["--format=jsonl", "--part-rows=20", f"--concurrency={self._rng.randint(1, 3)}"]
        flags.append(f"--cache={self._cache or ''}")
        options = {"seconds": seconds, "capacity": 8, "journal": str(self.folder / "journal")}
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
        self.doubled = max(self.doubled, len(rows) - len(now))
        self.lost += len(self.committed.keys() - now.keys())
        self.changed += sum(now.get(key, answer) != answer for key, answer in self.committed.items())
        self.committed = now

    def wait_for_a_commit(self) -> None:
        before = len(self.parts)
        wait_for(lambda: len(self.parts) > before or self.driver.poll() is not None, 180)

    def computed(self) -> int:
        return (self.folder / "journal").read_text().count("question")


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
        replicas = workers("ray::MapWorker")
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
        found = workers("ray::MapWorker") if victim == "replica" else workers("ray::Inbox", "ray::MapBatches")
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


def on_s3(faults: int, seed: int) -> int:
    head = {"num_cpus": 2, "include_dashboard": False, "object_store_memory": 200 << 20}
    with tempfile.TemporaryDirectory() as folder, closing(S3Server(Path(folder))) as server:
        cluster = Cluster(initialize_head=True, head_node_args=head)
        try:
            found = StoreChaos(server, Path(folder), cluster.address, seed).run(faults)
        finally:
            cluster.shutdown()
    print(json.dumps(found, indent=2))
    return int(any(found["harm"].values()))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--store", choices=["disk", "s3"], default="disk")
    parser.add_argument("--faults", type=int, default=600, help="With --store s3, at least this many.")
    parser.add_argument("--cache", action="store_true")
    arguments = parser.parse_args()
    if arguments.store == "s3":
        return on_s3(arguments.faults, arguments.seed)
    rng, kills, totals, started = random.Random(arguments.seed), Counter(), Counter(), time.monotonic()
    # Ray would take half a minute to believe that a node is dead.
    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500, "health_check_failure_threshold": 6}
    head = {"num_cpus": 0, "include_dashboard": False, "object_store_memory": 200 << 20, "_system_config": quick}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    jobs = []
    try:
        for _ in range(2):
            cluster.add_node(num_cpus=2, object_store_memory=200 << 20)
        while kills.total() < arguments.kills:
            cache, seed = Path(tempfile.mkdtemp(prefix="chaos")) if arguments.cache else None, rng.getrandbits(32)
            jobs = [
                Job(Path(tempfile.mkdtemp(prefix="chaos")), cluster, rng, cache, seed) for _ in range(1 + bool(cache))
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
                from_cache = raybatch.status(job.folder / "out").rows_from_cache
                totals.update(jobs=1, rows=ROWS, doubled=job.doubled, changed=job.changed)
                totals.update({"lost": job.lost + ROWS - len(job.committed), "from the cache": from_cache})
                totals.update({"computed again": job.computed() + from_cache - ROWS})
    finally:
        for job in jobs:
            kill_tree(job.driver)
        cluster.shutdown()
    print(json.dumps({"kills": kills, **totals, "seconds": round(time.monotonic() - started)}, indent=2))
    return int(bool(totals["lost"] or totals["doubled"] or totals["changed"]))


if __name__ == "__main__":
    sys.exit(main())
