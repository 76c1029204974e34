"""The scheduler and the replicas' actors, in one process and on one event loop, with Ray's calls stood in for."""

import asyncio
import math
import pickle
import queue
from collections import Counter
from contextlib import ExitStack, closing
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ray.exceptions import RayError

from raybatch.datatypes import Item, Request
from raybatch.errors import JobFailed
from raybatch.output.finished_rows import FinishedRows
from raybatch.output.positions import Bitmap
from raybatch.pipeline.batch import encode_batch
from raybatch.pipeline.replica import GpuLocation
from raybatch.runner.batch_stream import Batch
from raybatch.runner.replica_actor import ReplicaActor, ReplicaConfig
from raybatch.runner.scheduler import Scheduler
from raybatch.runner.worker_reports import Report
from tests.support.helpers import numbered
from tests.support.stand_in import StandIn
from tests.test_commit_protocol import Session


class LocalActor:
    """A ReplicaActor behind calls that return futures, as its handle's do. Like Ray's, it restarts when it dies."""

    def __init__(self, loop, start_engine):
        self._loop, self._actor, self._calls = loop, ReplicaActor(), []
        working_replica = self._actor._working_replica
        self._actor._working_replica = lambda _: working_replica(start_engine)  # each has an engine of its own

    def __getattr__(self, method):
        def remote(*arguments):
            self._calls.append(call := self._loop.create_task(getattr(self._actor, method)(*arguments)))
            return call

        return SimpleNamespace(remote=remote)

    def die(self):
        for job in self._actor._jobs.values():
            job.cancel()
        for call in self._calls:
            if call.get_coro().__name__ != "join":  # which Ray retries
                call.cancel()
        self._actor._jobs.clear()


class Cluster:
    """A job of so many rows on these engines. `asked` counts the requests that any engine has begun."""

    def __init__(self, rows, engines, batch_rows=10, max_batches=16, text="", is_shared=True):
        self.loop, self.asked, self.stack = asyncio.new_event_loop(), Counter(), ExitStack()
        for name, stand_in in {
            "ray.wait": self._wait,
            "ray.get": self._get,
            "raybatch.runner.replica_actor.set_up_worker": lambda _: None,
            "raybatch.runner.replica_actor.forward_notices": lambda _: None,
            "raybatch.runner.replica_actor.FINISH_INTERVAL_SECONDS": 0.001,
            "raybatch.runner.replica_actor._QUIET_SECONDS": 0.005,
            "raybatch.pipeline.replica.GpuLocation.here": lambda: GpuLocation("node", ("0",)),
            "raybatch.pipeline.replica.GpuLocation.__str__": lambda _: "GPU 0",
        }.items():
            self.stack.enter_context(mock.patch(name, stand_in))
        self.actors = [LocalActor(self.loop, partial(self._counting, each)) for each in engines]
        self.pool = mock.Mock(is_shared=is_shared, expects_more_rounds=False, **{"actors.return_value": self.actors})
        self.pool.replace_failed_engine.return_value, self.pool.give_up = None, JobFailed
        self.admitted, self._have_all_started = [], False
        self.checkpoint = mock.Mock(rows=rows, rows_done=0, done=Bitmap(rows), add=self._admit)
        self.waiting = [
            self._batch(range(start, min(rows, start + batch_rows))) for start in range(0, rows, batch_rows)
        ]

        def to_output(items):
            return FinishedRows.of(items, pa.table({"text": [text] * len(items)})), []

        finisher = mock.Mock(has_postprocess=False, to_output=to_output)
        self.config = ReplicaConfig(None, finisher, len(engines), max_batches, "")
        self.scheduler = Scheduler(self, self.pool, self.config, self.checkpoint, lambda report: None)

    # What the scheduler needs of a BatchStream.
    is_finished = property(lambda self: not self.waiting)
    wait_until_sorted = staticmethod(lambda timeout: True)
    raise_if_failed = staticmethod(lambda: None)

    def next_ready(self):
        self._have_all_started |= len(self.scheduler.ready_replicas) == len(self.actors)
        return self.waiting.pop(0) if self.waiting and self._have_all_started else None

    def _batch(self, positions):
        block = self.loop.create_future()
        block.set_result(
            encode_batch([Item(each, {}, request=Request([{"content": str(each)}])) for each in positions])
        )
        return Batch(0, block, np.array(positions))

    def _counting(self, start_engine):
        engine = start_engine()
        answer = engine.answer

        def counted(request, on_text=None):
            self.asked[int(request.messages[0]["content"])] += 1
            return answer(request)

        engine.answer = counted
        return engine

    def _admit(self, results, size):
        for each in results:
            self.admitted.append(each.positions.tolist())
            self.checkpoint.done.add(each.positions)
        self.checkpoint.rows_done = self.checkpoint.rows - self.checkpoint.done.missing

    def _wait(self, calls, timeout, num_returns=1):
        if timeout:
            self.loop.run_until_complete(asyncio.wait(calls, timeout=timeout, return_when=asyncio.FIRST_COMPLETED))
        return [call for call in calls if call.done()], []

    def _get(self, call):
        if not asyncio.isfuture(call):
            return call
        if call.cancelled():
            raise RayError
        return pickle.loads(pickle.dumps(call.result()))

    def run_until(self, condition=None):
        while not (condition() if condition else self.scheduler.is_finished):
            self.scheduler.step()

    def run_replicas_until(self, condition):
        """Without the driver."""
        while not condition():
            self.loop.run_until_complete(asyncio.sleep(0.001))

    @property
    def done(self):
        return sorted(position for each in self.admitted for position in each)

    def close(self):
        for task in (tasks := asyncio.all_tasks(self.loop)):
            task.cancel()
        self.loop.run_until_complete(asyncio.wait([*tasks, self.loop.create_task(asyncio.sleep(0))]))
        self.loop.close()
        self.stack.close()


class Gated(StandIn):
    """Answers only while its gate is open."""

    def __init__(self, gate, **options):
        super().__init__(**options)
        self._gate = gate

    async def answer(self, request, on_text=None):
        await self._gate.wait()
        return await super().answer(request)


@settings(max_examples=25)
@given(
    rows=st.integers(1, 150),
    engines=st.lists(st.tuples(st.integers(1, 40), st.sampled_from([0, 0.0005, 0.003])), min_size=1, max_size=4),
    batch_rows=st.integers(1, 60),
    deaths=st.dictionaries(st.integers(1, 12), st.integers(0, 3), max_size=3),
)
def test_each_row_is_done_once_and_only_a_lost_replicas_rows_are_asked_again(rows, engines, batch_rows, deaths):
    with closing(Cluster(rows, [partial(StandIn, *each) for each in engines], batch_rows)) as cluster:
        lost, step, on_loss = set(), 0, cluster.scheduler._on_replica_lost

        def noting_the_rows(replica):
            lost.update(position for batch in replica.batches for position in batch.positions.tolist())
            on_loss(replica)

        cluster.scheduler._on_replica_lost = noting_the_rows
        while not cluster.scheduler.is_finished:
            cluster.scheduler.step()
            if (victim := deaths.get(step := step + 1)) is not None:
                cluster.actors[victim % len(engines)].die()
        assert cluster.done == list(range(rows))
        assert {row for row, count in cluster.asked.items() if count > 1} <= lost


def test_a_stuck_replica_hands_back_all_but_the_rows_in_its_engine_and_its_death_frees_those():
    gate = asyncio.Event()
    with closing(Cluster(100, [partial(Gated, gate, capacity=4), StandIn])) as cluster:
        cluster.run_until(lambda: cluster.asked.total() == 100 and len(cluster.done) == 96)
        assert set(cluster.asked.values()) == {1}
        stuck = set(range(100)) - set(cluster.done)
        cluster.actors[0].die()
        cluster.run_until()
        assert cluster.done == list(range(100)) and {row for row, count in cluster.asked.items() if count > 1} == stuck


def test_no_row_is_taken_back_while_every_engine_is_full():
    gate = asyncio.Event()
    with closing(Cluster(100, [partial(Gated, gate, capacity=4)] * 2, max_batches=4)) as cluster:
        cluster.run_until(lambda: len(cluster.asked) == 8)
        for _ in range(5):
            cluster.scheduler.step()
        assert [replica.rows for replica in cluster.scheduler.ready_replicas] == [40, 40] and len(cluster.waiting) == 2


def test_the_only_replica_gets_its_unfinished_rows_again_but_is_not_restarted_for_ever():
    with closing(Cluster(30, [partial(Gated, asyncio.Event(), capacity=2)])) as cluster:
        with pytest.raises(JobFailed, match="kept dying"):
            for lives in range(1, 100):
                cluster.run_until(lambda lives=lives: cluster.asked.total() == 2 * lives)
                cluster.actors[0].die()
        assert lives == 7 and set(cluster.asked.values()) == {6}


def test_a_row_that_kills_each_replica_ends_the_job_although_other_rows_get_done(monkeypatch):
    monkeypatch.setattr("raybatch.runner.scheduler._MAX_LOSSES_PER_REPLICA", 1000)
    with closing(Cluster(3, [partial(Gated, asyncio.Event())])) as cluster:
        with pytest.raises(JobFailed, match="kept dying on the same rows"):
            for lives in range(1, 100):
                cluster.run_until(lambda lives=lives: cluster.asked[0] == lives)
                cluster.actors[0].die()
        assert lives == 22


def test_the_rows_of_a_silent_replica_go_to_one_that_is_free():
    with closing(Cluster(20, [partial(Gated, asyncio.Event(), capacity=10), StandIn])) as cluster:
        cluster.run_until(lambda: len(cluster.done) == 10)
        silent = cluster.scheduler.ready_replicas[0]
        silent.pending_call, silent._heard_at = cluster.loop.create_future(), -math.inf
        cluster.actors[0]._actor.join = lambda *_: asyncio.sleep(math.inf)
        cluster.run_until()
        assert cluster.done == list(range(20))


def test_a_job_ends_with_the_engines_failure_if_its_replacement_gets_no_gpu(monkeypatch):
    monkeypatch.setattr("raybatch.runner.scheduler.PLACEMENT_SECONDS", 0)
    with closing(Cluster(10, [partial(StandIn, fail_at=2)])) as cluster:
        cluster.pool.replace_failed_engine.return_value = mock.Mock(
            **{"join.remote.return_value": cluster.loop.create_future()}
        )
        with pytest.raises(JobFailed, match="after 3 tries: RuntimeError: CUDA error"):
            cluster.run_until()


def test_a_second_job_on_a_replica_does_not_wait_behind_the_first_ones_queue(tmp_path):
    held = {str(row): str(tmp_path / "never") for row in range(1, 50)}
    with closing(Cluster(50, [partial(StandIn, capacity=2, held=held)])) as cluster:
        first, cluster.waiting[0] = cluster.waiting[0].where(np.arange(10) == 0), cluster._batch(range(1, 10))
        cluster.run_until(lambda: len(cluster.asked) == 2)
        cluster.scheduler = Scheduler(cluster, cluster.pool, cluster.config, cluster.checkpoint, lambda report: None)
        cluster.waiting = [first]
        cluster.run_until()
        assert cluster.done == [0]


def test_near_the_end_a_slow_replica_begins_nothing_that_would_be_last():
    def stragglers(rows_left, is_making_progress=True):
        fast = mock.Mock(throughput=10, latency=0.4, is_making_progress=is_making_progress)
        slow, new = mock.Mock(throughput=1, latency=4), mock.Mock(throughput=0)
        scheduler = Scheduler(None, None, None, mock.Mock(rows=100, rows_done=100 - rows_left), None)
        scheduler._replicas = [fast, slow, new]
        return [each is slow for each in scheduler._stragglers()]

    assert stragglers(90) == [] and stragglers(20) == [True]
    assert stragglers(20, is_making_progress=False) == []  # then the slow one is all that there is


def test_a_failed_engines_answers_are_kept_and_its_other_rows_go_to_the_rest():
    gate = asyncio.Event()
    with closing(Cluster(100, [partial(StandIn, 1, fail_at=2), partial(Gated, gate, capacity=1)])) as cluster:
        cluster.run_until(lambda: cluster.pool.replace_failed_engine.called)
        assert len(cluster.done) == 3 * 2
        gate.set()
        cluster.run_until()
        assert cluster.done == list(range(100)) and not cluster.pool.release.called


@pytest.mark.parametrize(("is_shared", "expects_more_rounds"), [(False, False), (True, False), (False, True)])
def test_idle_replicas_are_released_at_the_end_unless_more_work_may_come(is_shared, expects_more_rounds):
    engines = [partial(Gated, asyncio.Event(), capacity=4), StandIn, StandIn]
    with closing(Cluster(100, engines, is_shared=is_shared)) as cluster:
        cluster.pool.expects_more_rounds = expects_more_rounds
        cluster.run_until(lambda: cluster.asked.total() == 100 and len(cluster.done) == 96)
        cluster.scheduler.step()
        released = {call.args[0] for call in cluster.pool.release.mock_calls}
        assert released == set(() if is_shared or expects_more_rounds else cluster.actors[1:])


def test_the_rows_of_a_lost_batch_are_left_for_the_driver_to_read_again():
    with closing(Cluster(30, [StandIn])) as cluster:
        (lost := cluster.loop.create_future()).set_exception(RayError())
        cluster.waiting[1] = Batch(0, lost, np.arange(10, 20))
        cluster.waiting[2] = Batch(0, cluster._batch(range(20, 25)).block, np.arange(20, 30))  # made again, otherwise
        cluster.run_until()
        assert cluster.done == [*range(10), *range(20, 25)]


def test_the_earliest_batch_that_is_ready_goes_first():
    ready = queue.PriorityQueue()
    for rank in (5, 4, 1, 4, 2):
        ready.put(Batch(rank, object(), np.arange(3)))
    assert [ready.get().rank for _ in range(5)] == [1, 2, 4, 4, 5]


def test_a_replica_gathers_its_rows_while_the_driver_is_behind_and_the_driver_catches_up(monkeypatch):
    monkeypatch.setattr("raybatch.runner.worker_reports._FULL_REPORT_BYTES", 1)
    with closing(Cluster(50, [partial(StandIn, capacity=1, seconds=0.002)], batch_rows=50)) as cluster:
        cluster.run_until(lambda: cluster.asked)
        [job] = cluster.actors[0]._actor._jobs.values()
        cluster.run_replicas_until(lambda: cluster.asked.total() == 50 and len(job._answered) > 25)
        assert len(job._next_report.pickled_results) == 1
        cluster.run_replicas_until(lambda: len(job._tasks) == 1)  # the answered batch has let go of its block
        cluster.run_until()
        assert cluster.done == list(range(50)) and max(map(len, cluster.admitted)) > 25


def test_the_driver_catches_up_with_64_replicas_whose_reports_are_all_full(monkeypatch):
    monkeypatch.setattr("raybatch.runner.worker_reports._FULL_REPORT_BYTES", 1)
    with closing(Cluster(64 * 17, [StandIn] * 64, batch_rows=1)) as cluster:
        cluster.run_until()
        assert cluster.done == list(range(64 * 17))


def test_rows_that_share_a_value_count_in_full_while_their_columns_are_unknown(tmp_path):
    text = "x" * (1 << 20)
    report = Report()
    report.add_results(FinishedRows.of([Item(position, {"text": text}, size=len(text)) for position in range(40)]))
    assert len(report.pickled_results[0]) < 2 << 20 and report.is_full
    checkpoint = Session(numbered(tmp_path / "in.jsonl", 50), tmp_path / "out").checkpoint
    with mock.patch("raybatch.runner.checkpoint.COMMIT_SECONDS", math.inf):
        checkpoint.add(report.results, report.result_bytes)
        assert checkpoint.is_time_to_commit


def test_a_shared_replica_closes_an_engine_that_has_failed_and_refuses_an_adapter_that_has_changed():
    broken = mock.AsyncMock(capacity=1, **{"answer.side_effect": JobFailed("no store")})
    with closing(Cluster(1, [iter([broken, StandIn()]).__next__])) as cluster:
        actor, request = cluster.actors[0]._actor, Request([{"content": "0"}], adapter="name")

        async def ask(identity):
            await actor.join(identity, cluster.config, None)
            assert (await actor.report(identity)) is not None
            job = actor._jobs[identity]
            await job._replica.engine()
            job._adapters = mock.Mock(**{"find.return_value": mock.Mock(source="folder", identity=identity)})
            return await job._wrapped(0, job._replica.ask)(request)

        with pytest.raises(JobFailed, match="no store"):
            cluster.loop.run_until_complete(ask("a"))
        assert cluster.loop.run_until_complete(ask("a")).answers and broken.close.await_count == 1
        with pytest.raises(JobFailed, match="has changed"):
            cluster.loop.run_until_complete(ask("b"))
