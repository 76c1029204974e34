"""Programs on stand-in engines: one call beside a template, long lists, and rows of very different lengths."""

import argparse
import asyncio
import json
import os
import random
import shutil
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest import mock

import ray

import raybatch
from benchmarks.scale import measure, write_input
from raybatch.datatypes import Answer, Result
from raybatch.engines.contract import EngineSpec
from raybatch.job.resources import GpuDemand
from raybatch.runtime.cluster import connected
from tests.support.environment import stay_local
from tests.support.helpers import read_rows, write_jsonl
from tests.support.stand_in import JOB, stand_in_command

LEAST_SPEED = 0.7
MOST_IDLE = 0.1
MOST_GROWTH = 1.25  # of time, disk and memory, beside the growth of what is asked and written
REPLICAS, SLOTS, CALL_SECONDS = 4, 32, 0.2
ONE_CALL = """
async def program(row, llm):
    reply = await llm.chat("1 " + row["text"])
    return row | vars(reply)
"""


def one_call(folder: Path, rows: int, runs: int) -> dict:
    """Time whole processes that write the same columns."""
    source = write_input(folder / "in", rows)
    (folder / "program.py").write_text(ONE_CALL)
    seconds = {"template": [], "program": []}
    for _ in range(runs):
        for name, flag in {"template": "--prompt=1 {{ text }}", "program": f"--hooks={folder / 'program.py'}"}.items():
            shutil.rmtree(folder / "out", ignore_errors=True)
            seconds[name].append(measure(stand_in_command(source, "-o", folder / "out", flag))["seconds"])
            done = raybatch.status(folder / "out")
            assert (done.rows_done, done.rows_failed) == (rows, 0)
    found = {name: statistics.median(each) for name, each in seconds.items()}
    speed = found["template"] / found["program"]
    return found | {"program's speed": round(speed, 2), "passes": speed >= LEAST_SPEED}


def long_lists(folder: Path) -> dict:
    """Run one row with for_each at a size and at a quarter of it, and compare how the costs grow."""
    words = random.Random(0).choices([f"word{number}" for number in range(5000)], k=40_000)
    found = {}
    for name, elements, characters, flags in (
        ("10,000 elements, columns id", 10_000, 10, ["--columns=id"]),
        ("10,000 elements, each with the whole list", 10_000, 10, []),
        ("300 kB text, 400 elements", 400, 300_000, []),
    ):
        sizes = []
        written = []  # which grows with the square where each output row has the whole list
        for count in (elements // 4, elements):
            row = {"id": 0, "text": " ".join(words)[:characters], "parts": [f"part {n}" for n in range(count)]}
            output = folder / "lists"
            shutil.rmtree(output, ignore_errors=True)
            steps = [{"name": "each", "for_each": "parts", "prompt": "{{ item }}", "system": "{{ text }}"}]
            steps += [{"name": "check", "follows": "each", "prompt": "Why?"}]
            command = stand_in_command(write_jsonl(folder / "list.jsonl", [row]), "-o", output, *flags)
            measured = measure([*command, f"--steps={json.dumps(steps)}"])
            assert raybatch.status(output).rows_done == count
            parts = sum(path.stat().st_size for path in output.glob("part-*"))
            disk = sum(path.stat().st_size for path in output.rglob("*") if path.is_file()) - parts
            largest = max(measured["driver"], measured["worker"])
            sizes.append(
                {"seconds": measured["seconds"], "other files, MB": round(disk / 1e6, 2), "memory, MB": largest}
            )
            written.append(round(parts / 1e6, 2))
        quarter, whole = sizes
        passes = all(whole[cost] <= MOST_GROWTH * 4 * quarter[cost] for cost in whole)
        found[name] = {"a quarter": quarter, "whole": whole, "output, MB": written, "passes": passes}
    return found | {"passes": all(each["passes"] for each in found.values())}


class SimulatedEngine:
    """Takes the same time for each request, and answers with when it began."""

    capacity = SLOTS

    def __init__(self, folder: Path) -> None:
        # On a cluster the replicas load side by side. On two cores they would start far apart.
        (folder / str(os.getpid())).touch()
        while len(list(folder.iterdir())) < REPLICAS:
            time.sleep(0.1)

    async def answer(self, request, on_text=None):
        begun = time.time()
        await asyncio.sleep(CALL_SECONDS)
        return Result([Answer(f"{begun} {time.time()}", "stop")], 3, 2)

    async def close(self):
        pass


async def uneven_program(row, llm):
    """Make the row's calls in waves of the row's width."""
    spans = []
    for start in range(0, row["calls"], row["width"]):
        wave = range(start, min(row["calls"], start + row["width"]))
        spans += [reply.response for reply in await asyncio.gather(*(llm.chat(f"{row['id']} {n}") for n in wave))]
    return {"spans": spans}


def uneven_rows(folder: Path, rows: int) -> dict:
    """Return the share of the engines' slots that is idle, from the first call to the last answer."""
    found = {}
    for name, widths in {"one after the other": [1], "all at once": [50], "mixed": [1, 2, 5, 50]}.items():
        rng = random.Random(0)
        table = [{"id": n, "calls": rng.randint(1, 50), "width": rng.choice(widths)} for n in range(rows)]
        (ready := folder / f"ready {name}").mkdir()
        spec = EngineSpec("simulated", partial(SimulatedEngine, ready), GpuDemand(REPLICAS, 0))
        with mock.patch("raybatch.runner.pool.choose", return_value=spec):
            raybatch.run(table, folder / name, concurrency=REPLICAS, program=uneven_program, **JOB)
        spans = [tuple(map(float, span.split())) for row in read_rows(folder / name) for span in row["spans"]]
        assert len(spans) == sum(row["calls"] for row in table)
        seconds = max(end for _, end in spans) - min(start for start, _ in spans)
        busy = sum(end - start for start, end in spans)
        found[name] = {"seconds": round(seconds, 1), "idle": round(1 - busy / (seconds * REPLICAS * SLOTS), 3)}
    return found | {"passes": all(each["idle"] <= MOST_IDLE for each in found.values())}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["speed", "lists", "idle"])
    parser.add_argument("--rows", type=int, default=1_000_000, help="For the speed.")
    parser.add_argument("--uneven-rows", type=int, default=3000)
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    stay_local()
    found = {}
    with tempfile.TemporaryDirectory() as name:
        if arguments.only in (None, "speed"):
            found["one call"] = one_call(Path(name), arguments.rows, arguments.runs)
        if arguments.only in (None, "lists"):
            found["long lists"] = long_lists(Path(name))
        if arguments.only in (None, "idle"):
            ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
            with connected(verbose=False):
                found["1 to 50 calls"] = uneven_rows(Path(name), arguments.uneven_rows)
    print(json.dumps(found, indent=2))
    return int(not all(each["passes"] for each in found.values()))


if __name__ == "__main__":
    sys.exit(main())
