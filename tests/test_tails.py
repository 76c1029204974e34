"""Rows do not wait behind a slow or lost replica, long ones start early, and none is computed twice."""

import asyncio
import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import raybatch
from raybatch.engines.contract import EngineSpec
from raybatch.job.resources import Demand
from raybatch.output.positions import Bitmap
from raybatch.pipeline.ordering import Packer
from raybatch.pipeline.queueing import RankedLock
from raybatch.records import Item, Request
from raybatch.runner.claims import LOST_SECONDS, Claims, Report
from tests.support.helpers import by_id, numbered, read_rows, wait_for, write_jsonl
from tests.support.stand_in import JOB, StandIn


class Desk:
    """Claims on 100 rows, all of which have reached a replica in one packet, with a clock that the test moves."""

    def __init__(self):
        self.now, self.delivered = 0.0, Bitmap(100)
        self.claims = Claims(Bitmap(100), self.delivered, lambda: self.now)
        self.claims.note_sent(np.arange(100))
        self.claims.hear(Report("holder", "holder", packets=1))

    def claim(self, name, rows, actor=None, **facts):
        granted = self.claims.claim(Report(name, actor or name, **facts), rows := np.array(rows), may_refuse=True)
        return None if granted is None else rows[granted].tolist()

    def overdue_after(self, seconds, is_hungry=True):
        for step in (0, seconds):
            self.now += step
            self.claims.hear(Report("idle", "idle", is_hungry=is_hungry))
        _, rows = self.claims.review(can_resend=True)
        return None if rows is None else rows.tolist()


@given(st.lists(st.tuples(st.sampled_from("abc"), st.sets(st.integers(0, 99), min_size=1))))
def test_a_row_is_granted_once(asked):
    desk = Desk()
    granted = [row for name, rows in asked for row in desk.claim(name, sorted(rows))]
    assert sorted(granted) == sorted({row for _, rows in asked for row in rows})


def test_rows_are_sent_again_only_for_a_replica_with_nothing_to_do_and_once():
    desk = Desk()
    desk.claim("slow", range(90))
    assert desk.overdue_after(0.3) is None  # they may still be on their way
    assert desk.overdue_after(1, is_hungry=False) is None
    assert desk.overdue_after(0.3) is None  # as after a start, when Ray Data has yet to send it any
    assert desk.overdue_after(1) == list(range(90, 100)) and desk.overdue_after(1) is None
    assert desk.claim("idle", range(90, 100)) and not desk.claim("slow", range(90, 100))


def test_no_row_is_sent_again_while_packets_are_on_their_way_unless_none_arrives_for_long():
    desk = Desk()
    desk.delivered.add(np.array(desk.claim("quick", range(90))))
    for rows in np.arange(90, 100).reshape(5, 2):
        desk.claims.note_sent(rows)
    for arrivals in range(2, 5):
        desk.claims.hear(Report("holder", "holder", packets=arrivals))
        assert desk.overdue_after(2) is None
    assert desk.overdue_after(3) == list(range(90, 100))


def test_packets_that_were_on_their_way_when_a_replica_was_lost_are_not_waited_for():
    desk = Desk()
    desk.claim("lost", range(90))
    desk.claims.note_sent(np.arange(90, 100))
    assert desk.overdue_after(LOST_SECONDS + 1, is_hungry=False) is None
    assert desk.overdue_after(1) == list(range(100))


def test_a_lost_replicas_rows_go_to_its_successor_or_after_a_silence_to_the_others():
    desk = Desk()
    desk.claim("first", range(50), actor="one")
    desk.claim("other", range(50, 100))
    desk.delivered.add(np.arange(40, 95))
    assert desk.claims.are_all_begun
    assert desk.claim("second", range(50), actor="one") == list(range(40))
    desk.delivered.add(np.arange(40))
    assert desk.overdue_after(LOST_SECONDS / 2) is None and not desk.claims.are_all_begun
    assert desk.overdue_after(LOST_SECONDS) == list(range(95, 100))


def test_after_the_loss_of_all_that_spoke_the_rows_are_sent_again_once():
    desk = Desk()
    desk.claim("only", range(10))
    desk.now = 2 * LOST_SECONDS
    assert desk.claims.review(can_resend=True)[1].tolist() == list(range(100))
    desk.now = 10 * LOST_SECONDS
    assert desk.claims.review(can_resend=True) == (0, None)


def test_near_the_end_a_slow_replica_begins_nothing_that_would_be_last():
    desk = Desk()
    desk.delivered.add(np.array(desk.claim("fast", range(10), pace=10, depth=4)))
    assert desk.claim("slow", [10], pace=1, depth=4) == [10]
    desk.delivered.add(np.array(desk.claim("fast", range(11, 80), pace=10, depth=4)))
    assert desk.claim("slow", [80], pace=1, depth=4) is None
    assert desk.claim("new", [80]) == [80] and desk.claim("fast", [81], pace=10, depth=400) == [81]


def test_long_requests_start_first_and_take_their_group_along():
    def request(index):
        text = {5: "x" * 100_000, 2: "a" * 200 + "?", 8: "a" * 200 + "!"}.get(index, f"q{index}")
        return Request(prompt=text, sampling={"max_tokens": 4000 if index == 8 else 100 + index})

    [packet] = Packer().packets([Item(index, {}, request=request(index)) for index in range(10)], 10)
    assert [item.position for item in packet] == [8, 2, 5, 0, 1, 3, 4, 6, 7, 9]


def test_the_earliest_packet_that_waits_goes_next_also_after_one_is_cancelled():
    async def work(rank):
        async with lock.at(rank):
            await asyncio.sleep(0)
            order.append(rank)

    async def scenario():
        tasks = [asyncio.create_task(work(rank)) for rank in (5, 4, 1, 3, 2)]
        await asyncio.sleep(0)
        tasks[2].cancel()
        await asyncio.wait(tasks)
        await work(9)

    lock, order = RankedLock(), []
    asyncio.run(scenario())
    assert order == [5, 2, 3, 4, 9]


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

    spec = EngineSpec("stand-in", partial(OneIsStuck, capacity=4, journal=journal), Demand(2, 0))
    monkeypatch.setattr("raybatch.runner.run.choose", lambda *_: spec)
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
