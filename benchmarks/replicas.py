"""1, 8 and 64 replicas on a real Ray, each a simulated engine with a prefix cache. Needs 16 GB of memory."""

import argparse
import asyncio
import json
import os
import random
import sys
import tempfile
import time
from collections import OrderedDict
from functools import partial
from pathlib import Path
from unittest import mock

import ray

import raybatch
from raybatch.datatypes import Answer, Result
from raybatch.engines.contract import EngineSpec
from raybatch.job.resources import GpuDemand
from raybatch.runtime.cluster import connected
from tests.support.helpers import read_rows, write_jsonl
from tests.support.stand_in import JOB

QUESTIONS, DOCUMENT_TOKENS, QUESTION_TOKENS = 16, 1000, 20
ROWS_PER_REPLICA, CACHED_DOCUMENTS, TOKENS_PER_SECOND = 640, 8, 2000


class SimulatedEngine:
    """Works on one request at a time, and answers with when it did."""

    capacity = 256

    def __init__(self, folder: Path, replicas: int) -> None:
        self._cache: OrderedDict[str, None] = OrderedDict()
        self._free_at = 0.0
        # On a cluster the replicas load side by side. On two cores they would start minutes apart.
        (folder / str(os.getpid())).touch()
        while len(list(folder.iterdir())) < replicas:
            time.sleep(0.5)

    async def answer(self, request, on_text=None):
        document = request.messages[-1]["content"].split()[0]
        cached = DOCUMENT_TOKENS if self._cache.pop(document, 0) is None else 0
        self._cache[document] = None
        if len(self._cache) > CACHED_DOCUMENTS:
            self._cache.popitem(last=False)
        start = max(self._free_at, time.time())
        end = self._free_at = start + (DOCUMENT_TOKENS + QUESTION_TOKENS - cached) / TOKENS_PER_SECOND
        await asyncio.sleep(end - time.time())
        return Result([Answer(f"{start} {end}", "stop")], DOCUMENT_TOKENS + QUESTION_TOKENS, 1, cached)

    async def close(self):
        pass


def simulate(replicas: int) -> dict:
    rows = ROWS_PER_REPLICA * replicas
    texts = [f"{index // QUESTIONS:<300} question {index}" for index in range(rows)]
    # Shuffled within stretches of one window. Documents spread wider than that need --order global.
    for start in range(0, rows, 10_000):
        texts[start : start + 10_000] = random.Random(0).sample(some := texts[start : start + 10_000], len(some))
    with tempfile.TemporaryDirectory() as name, tempfile.TemporaryDirectory() as ready:
        source, output = write_jsonl(Path(name, "in.jsonl"), ({"text": text} for text in texts)), Path(name, "out")
        engine = partial(SimulatedEngine, Path(ready), replicas)
        spec = EngineSpec("simulated", engine, GpuDemand(replicas, 0))
        with mock.patch("raybatch.runner.pool.choose", return_value=spec):
            done = raybatch.run(source, output, concurrency=replicas, **JOB)
        spans = [tuple(map(float, row["response"].split())) for row in read_rows(output)]
    seconds = max(end for _, end in spans) - min(start for start, _ in spans)
    return {
        "rows": rows,
        "cache hit rate": round(done.cached_tokens / done.prompt_tokens, 3),
        "best possible": round((1 - 1 / QUESTIONS) * DOCUMENT_TOKENS / (DOCUMENT_TOKENS + QUESTION_TOKENS), 3),
        "idle share": round(1 - sum(end - start for start, end in spans) / (seconds * replicas), 3),
        "rows a second": round(rows / seconds),
    }


def drivers_limit(rows: int = 300_000) -> int:
    """Rows for each second of the driver's own CPU time, which one core bounds, with an engine that takes none."""
    from tests.support.stand_in import standing_in

    with tempfile.TemporaryDirectory() as name, standing_in(capacity=256):
        source = write_jsonl(Path(name, "in.jsonl"), ({"text": f"question {index}"} for index in range(rows)))
        begun = time.process_time()
        raybatch.run(source, Path(name, "out"), concurrency=2, **JOB)
        return round(rows / (time.process_time() - begun))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", type=int, nargs="+", default=[1, 8, 64])
    counts = parser.parse_args().replicas
    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
    os.environ["RAY_worker_register_timeout_seconds"] = "600"  # noqa: SIM112
    with connected(verbose=False):
        found = {f"{count} replicas": simulate(count) for count in counts}
        print(json.dumps(found | {"the driver's limit, rows a second": drivers_limit()}, indent=2))
