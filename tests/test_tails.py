"""Rows do not wait behind a slow or lost replica, long ones start early, and none is computed twice."""

import asyncio
import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import pytest

import raybatch
from raybatch.datatypes import Item, Request
from raybatch.engines.contract import EngineSpec
from raybatch.job.resources import GpuDemand
from raybatch.pipeline.ordering import BatchBuilder
from tests.support.helpers import by_id, numbered, read_rows, wait_for, write_jsonl
from tests.support.stand_in import JOB, StandIn


def test_long_requests_start_first_and_take_their_group_along():
    def request(index):
        text = {5: "x" * 100_000, 2: "a" * 200 + "?", 8: "a" * 200 + "!"}.get(index, f"q{index}")
        return Request(prompt=text, sampling={"max_tokens": 4000 if index == 8 else 100 + index})

    [batch] = BatchBuilder().batches([Item(index, {}, request=request(index)) for index in range(10)], 10)
    assert [item.position for item in batch] == [8, 2, 5, 0, 1, 3, 4, 6, 7, 9]


@pytest.mark.slow
@pytest.mark.usefixtures("local_ray")
@pytest.mark.parametrize("order", ["window", "global"])
def test_a_stuck_replica_keeps_only_the_rows_in_its_engine(tmp_path, monkeypatch, order):
    journal, stuck, go = tmp_path / "journal", tmp_path / "stuck", tmp_path / "go"

    class OneIsStuck(StandIn):
        async def answer(self, request, on_text=None):
            with suppress(FileExistsError):
                os.symlink(str(os.getpid()), stuck)
            while os.readlink(stuck) == str(os.getpid()) and not go.exists():
                await asyncio.sleep(0.05)
            return await super().answer(request)

    def answered():
        return Counter(line for line in journal.read_text().splitlines() if line != "start") if journal.exists() else {}

    spec = EngineSpec("stand-in", partial(OneIsStuck, capacity=4, journal=journal), GpuDemand(2, 0))
    monkeypatch.setattr("raybatch.runner.pool.choose", lambda *_: spec)
    source = write_jsonl(tmp_path / "in.jsonl", ({"id": index, "text": f"q{index}"} for index in range(600)))
    with ThreadPoolExecutor() as pool:
        job = pool.submit(raybatch.run, source, tmp_path / "out", concurrency=2, order=order, **JOB)
        try:
            wait_for(lambda: len(answered()) == 600 - 4)
        finally:
            go.touch()
        job.result()
    assert set(answered().values()) == {1}
    assert all(row["response"].startswith(f"q{key}|") for key, row in by_id(read_rows(tmp_path / "out")).items())


def test_max_concurrency_below_concurrency_is_refused(tmp_path):
    with pytest.raises(raybatch.Refused, match=r"max.concurrency.*at least concurrency, which is 4"):
        raybatch.run(numbered(tmp_path / "in.jsonl", 1), tmp_path / "out", concurrency=4, max_concurrency=2, **JOB)
