"""A batch file through `raybatch serve` and through `raybatch run`, on a simulated engine with a large GPU's slots.

As `python -m benchmarks.server_batches JOURNAL COMMAND...`, it is `raybatch` on that engine.
"""

import asyncio
import json
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path
from unittest import mock

import ray

from raybatch import cli
from raybatch.datatypes import Answer, Result
from raybatch.engines.contract import EngineSpec
from raybatch.job.resources import GpuDemand
from tests.support.helpers import CHAT_MODEL, batch_line, wait_for, write_jsonl
from tests.support.served import Served

SLOTS, LINES, RUNS = 1024, 8192, 3
SECONDS = (4, 12)  # for an answer, so about 128 end each second


class SimulatedEngine:
    slots, capacity = SLOTS, int(1.1 * SLOTS)  # as on vLLM

    def __init__(self, journal: Path) -> None:
        self._journal, self._slots = journal.open("w", buffering=1), asyncio.Semaphore(SLOTS)

    async def answer(self, request, on_text=None):
        async with self._slots:
            begun, number = time.time(), int(request.messages[-1]["content"])
            await asyncio.sleep(SECONDS[0] + (SECONDS[1] - SECONDS[0]) * (number * 0.618 % 1))
        self._journal.write(f"{begun} {time.time()}\n")
        return Result([Answer("word " * 200, "stop")], 20, 200)

    async def close(self):
        pass


def as_raybatch(journal: str, *arguments: str) -> int:
    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
    spec = EngineSpec("simulated", partial(SimulatedEngine, Path(journal)), GpuDemand(1, 0), max_running=SLOTS)
    module = "raybatch.server.app" if arguments[0] == "serve" else "raybatch.runner.pool"
    with mock.patch(f"{module}.choose", return_value=spec):
        return cli.main(list(arguments))


def seconds_in(journal: Path) -> float:
    """From the engine's first request to its last answer."""
    begins, ends = zip(*(map(float, line.split()) for line in journal.read_text().splitlines()), strict=True)
    assert len(ends) == LINES
    return max(ends) - min(begins)


def both(folder: Path) -> tuple[float, float]:
    source = write_jsonl(folder / "in.jsonl", (batch_line(number, str(number)) for number in range(LINES)))
    program = [sys.executable, "-m", "benchmarks.server_batches", journal := folder / "journal"]
    subprocess.run([*program, "run", source, "-o", folder / "out", "--model", CHAT_MODEL], check=True)
    by_run = seconds_in(journal)
    with (
        mock.patch("tests.support.served.command", lambda *words: list(map(str, [*program, *words]))),
        closing(Served(folder, "--model", CHAT_MODEL)) as served,
    ):
        upload = served.client.files.create(file=source, purpose="batch")
        asked = {"endpoint": "/v1/chat/completions", "completion_window": "24h"}
        batch = served.client.batches.create(input_file_id=upload.id, **asked)
        wait_for(lambda: time.sleep(1) or served.client.batches.retrieve(batch.id).status == "completed")
    return by_run, seconds_in(journal)


def main() -> int:
    runs = []
    for _ in range(RUNS):
        with tempfile.TemporaryDirectory() as name:
            runs.append(both(Path(name)))
        print(runs[-1], file=sys.stderr)
    by_run, by_server = map(statistics.median, zip(*runs, strict=True))
    print(json.dumps({"seconds": {"run": by_run, "serve": by_server}, "ratio": by_run / by_server}, indent=2))
    return int(by_run / by_server < 0.9)


if __name__ == "__main__":
    sys.exit(as_raybatch(*sys.argv[1:]) if sys.argv[1:] else main())
