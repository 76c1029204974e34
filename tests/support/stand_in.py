"""An engine without a model, for faults and for scale. As a program, it is `raybatch` on that engine.

STAND_IN holds its options as JSON.
"""

import asyncio
import json
import os
import random
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import ray.cloudpickle

from raybatch.cli import main
from raybatch.datatypes import Answer, Result
from raybatch.engines.contract import EngineSpec
from raybatch.errors import RowError
from raybatch.job.resources import GpuDemand
from raybatch.runtime.console import notice

ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])

LABELS = ["billing", "bug", "account", "other"]
_TABLES = {}  # functools.cache cannot be pickled by value


def _new_tables(dimensions):
    """Two tables whose lengths have no common factor, so that their sums differ for 16 million numbers."""
    generator = np.random.default_rng(0)
    near, noise = (generator.normal(size=(rows, dimensions)).astype(np.float32) for rows in (4099, 4093))
    near[np.arange(len(near)), np.arange(len(near)) % len(LABELS)] += 4
    return near, noise


def vector_of(number, dimensions=16):
    """An embedding for a number, from which most of `label_of` can be learned."""
    if dimensions not in _TABLES:
        _TABLES[dimensions] = _new_tables(dimensions)
    near, noise = _TABLES[dimensions]
    return near[number % len(near)] + noise[number % len(noise)]


def label_of(number):
    return LABELS[number % 4099 % len(LABELS)]


class StandIn:
    """Answers with the prompt, the process id and a random tag, so that no two computations give the same text.

    With `dimensions`, it labels and embeds a text by the number that ends it.
    """

    def __init__(
        self,
        capacity=32,
        seconds=0,
        held=None,
        journal=None,
        fail_at=None,
        how="raise",
        refuses=0,
        says="",
        dimensions=0,
    ):
        self._dimensions = dimensions
        if says:
            notice.warning(says)
        self.capacity, self._seconds, self._held = capacity, seconds, held or {}
        self._fail_at, self._how, self._count = fail_at, how, 0
        self._refuses = refuses  # a share of the rows, by chance
        self._pid = os.getpid()
        self._journal = journal and Path(journal).open("a", buffering=1)  # noqa: SIM115
        self._note("start")
        self._fail_if_due()

    def _note(self, line):
        if self._journal:
            self._journal.write(f"{line}\n")

    def _fail_if_due(self):
        if self._fail_at is not None and self._count >= self._fail_at:
            if self._how == "exit":
                os._exit(1)
            raise RuntimeError("CUDA error: device-side assert triggered")

    async def answer(self, request, on_text=None):
        if request.inputs:
            return Result([], 3, None, embeddings=[vector_of(_number_in(request.inputs[0]), self._dimensions)])
        text = request.messages[-1]["content"]
        if self._seconds:
            await asyncio.sleep(self._seconds)
        while text in self._held and not os.path.exists(self._held[text]):  # held until that file is there
            await asyncio.sleep(0.05)
        if self._fail_at is not None:
            self._fail_if_due()
        if self._refuses and random.random() < self._refuses:
            raise RowError(f"Refused by chance, {random.getrandbits(32)}.")
        self._count += 1
        if self._journal:
            self._note(text)
        if self._dimensions:
            return Result([Answer(label_of(_number_in(text)), "stop")], 3, 2)
        return Result([Answer(f"{text}|{self._pid}|{random.getrandbits(32)}", "stop")], 3, 2)

    async def close(self):
        pass


def _number_in(text):
    return int(text.rpartition(" ")[2])


def standing_in(module="raybatch.runner.pool", /, **options):
    """A context in which jobs run on the stand-in. They name an endpoint, so that no model is looked up."""

    def choose(settings, checks_room=True):
        if __name__ == "__main__":
            ray.init(ignore_reinit_error=True)  # as a library may, which replaces the handler of SIGTERM
        return EngineSpec("stand-in", partial(StandIn, **options), GpuDemand(settings.job.concurrency, 0))

    return mock.patch(f"{module}.choose", choose)


JOB = {"model": "stand-in", "endpoint": "http://127.0.0.1:9/v1"}


def stand_in_command(*arguments):
    flags = [word for name, value in JOB.items() for word in (f"--{name}", value)]
    return [sys.executable, __file__, "run", *map(str, arguments), *flags]


if __name__ == "__main__":
    options = json.loads(os.environ.get("STAND_IN", "{}"))
    with (
        standing_in(**options),
        standing_in("raybatch.steps.driver"),
    ):
        sys.exit(main())
