"""Whether a replica keeps up with a large GPU. All of vLLM's front end is real, and only its core is simulated.

Run it by the Python of .venv-vllm.
"""

import argparse
import asyncio
import dataclasses
import json
import random
import statistics
import sys
import tempfile
import time
from collections import deque
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import ray

import raybatch
from benchmarks.workloads import event
from raybatch.engines.choose import choose
from raybatch.runtime.cluster import connected
from tests.support.helpers import CHAT_MODEL, EMBEDDING_MODEL, write_jsonl

STEP_SECONDS, SLOTS, FLOATS = 0.01, 1024, 1024


class SimulatedCore:
    """Gets through so many requests a second, on a clock of its own, as a process beside the replica would."""

    def __init__(self, rate: int, rows: int, report: Path) -> None:
        import torch

        self.resources, self.engine_ranks_managed = SimpleNamespace(engine_dead=False), [0]
        self._rate, self._left, self._report, self._vectors = rate, rows, report, torch.randn(4099, FLOATS)
        self._running, self._first, self._free_at = deque(), None, 0.0

    async def get_supported_tasks_async(self):
        return "generate", "embed"

    async def add_request_async(self, request):
        self._first = self._first or time.monotonic()
        self._free_at = max(self._free_at, time.monotonic()) + 1 / self._rate
        self._running.append((self._free_at, request))

    async def get_output_async(self):
        from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason

        outputs = []
        while not outputs:
            await asyncio.sleep(STEP_SECONDS)
            while self._running and self._running[0][0] <= time.monotonic():
                request, self._left = self._running.popleft()[1], self._left - 1
                vector = self._vectors[self._left % len(self._vectors)] + self._left if request.pooling_params else None
                made = {"new_token_ids": [] if request.pooling_params else [504, 2], "pooling_output": vector}
                outputs.append(EngineCoreOutput(request.request_id, **made, finish_reason=FinishReason.STOP))
        if not self._left:
            self._report.write_text(str(self._free_at - self._first))
        return EngineCoreOutputs(outputs=outputs)

    def shutdown(self, timeout=None):
        pass


def start_with(core, start):
    with (
        mock.patch("raybatch.engines.vllm.startup.fork_server.start"),
        mock.patch("vllm.v1.engine.core_client.EngineCoreClient.make_async_mp_client", return_value=core()),
    ):
        return start()


def run(texts: list[str], rate: int, **job: object) -> dict:
    with tempfile.TemporaryDirectory() as name:
        source, report = write_jsonl(Path(name, "in.jsonl"), ({"text": text} for text in texts)), Path(name, "span")

        def simulated(settings):
            spec = choose(settings)
            core = partial(SimulatedCore, rate, len(texts), report)
            return dataclasses.replace(spec, start=partial(start_with, core, spec.start))

        with mock.patch("raybatch.runner.pool.choose", simulated):
            engine = {"max_num_seqs": SLOTS, "max_num_batched_tokens": 8192}
            done = raybatch.run(source, Path(name, "out"), engine="vllm", engine_kwargs=engine, **job)
        assert (done.rows_done, done.rows_failed, done.rows_merged) == (len(texts), 0, 0)
        seconds = float(report.read_text())
    return {
        "tokens a row": done.prompt_tokens / len(texts),
        "rows a second": len(texts) / seconds,
        "idle": 1 - len(texts) / rate / seconds,
    }


def embeddings() -> dict:
    rng = random.Random(0)
    return run([f"Ticket {n}: {event(rng)}." for n in range(90_000)], 3000, model=EMBEDDING_MODEL, task="embed")


def documents() -> dict:
    from transformers import AutoTokenizer

    rng, tokenizer = random.Random(0), AutoTokenizer.from_pretrained(CHAT_MODEL)
    logs = [f"Log {number}: " + "; ".join(event(rng) for _ in range(420)) for number in range(150)]
    texts = [f"{log}.\n\nQuestion {n}: say whether {event(rng)}." for log in logs for n in range(40)]
    rng.shuffle(texts)
    found, begun = run(texts, 1000, model=CHAT_MODEL, max_tokens=2), time.monotonic()
    for start in range(0, len(texts), 250):
        tokenizer(texts[start : start + 250])
    alone = len(texts) / (time.monotonic() - begun)
    return found | {"the tokenizer alone": alone, "ratio": found["rows a second"] / alone}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    runs, found = parser.parse_args().runs, {}
    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
    with connected(verbose=False):
        for case in (embeddings, documents):
            each = [case() for _ in range(runs)]
            print(each, file=sys.stderr)
            found[case.__name__] = {key: round(statistics.median(run[key] for run in each), 3) for key in each[0]}
    print(json.dumps(found, indent=2))
    return int(any(each["idle"] > 0.05 and each.get("ratio", 0) < 0.9 for each in found.values()))


if __name__ == "__main__":
    sys.exit(main())
