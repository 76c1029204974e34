"""One copy of the model, as a Ray Data actor, and the pool of them."""

import asyncio
import gc
import logging
import time
import uuid
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import pyarrow as pa
import ray
import ray.cloudpickle
from ray.data import ActorPoolStrategy, Dataset, TaskPoolStrategy

from raybatch import storage, upstream
from raybatch.engines.contract import Engine, EngineSpec
from raybatch.errors import EngineFailed, JobFailed, RowError, describe
from raybatch.pipeline.placement import options_with_a_keeper
from raybatch.pipeline.queueing import RankedLock
from raybatch.pipeline.roster import Place, Presence
from raybatch.records import Item, OnText, Request, Result
from raybatch.runtime.console import notice
from raybatch.runtime.credentials import Credentials, scrub

log = logging.getLogger(__name__)

MAX_ENGINE_FAILURES = 3  # of one replica; each but the last gets the engine restarted
HEALTHY_SECONDS = 300  # for which an engine must answer, for the failures before it to be forgotten
MAX_WORKER_LOSSES = 5  # during one packet or task, which Ray would otherwise retry for ever
# Ray also counts its calls to a node that it has not yet found dead. These outlast that, or all replicas would reload.
_TRIES_AMONG_SEVERAL = 20
_BRIEF_TASKS = 2


def collect_garbage_less_often() -> None:
    """For raybatch's own workers. At Python's default, scanning rows for cycles takes nearly half of their time."""
    gc.set_threshold(100_000)


@dataclass(frozen=True, eq=False)
class Launch:
    start: Callable[[], Engine]
    replicas: int = 1  # that may do the job in each other's place
    bad_gpus: frozenset[Place] = frozenset()
    is_lazy: bool = False  # whether the engine starts only for the first request
    name: str = field(default_factory=lambda: f"raybatch-{uuid.uuid4().hex}")
    credentials: Credentials = field(default_factory=Credentials)


class Replica:
    """Keeps its engine fed with single requests, so that a slow row holds up no other."""

    def __init__(self, launch: Launch) -> None:
        launch.credentials.apply()
        collect_garbage_less_often()
        self._start = launch.start
        self._failures = 0
        self._started_at = self._answered_at = 0.0
        # Raised by the first call: Ray would bury an exception of a constructor in the actor's death.
        self.fatal: JobFailed | None = None
        # Ray restarts an actor without limit, but retries a call only so often. So a successor starts within a call.
        context = ray.get_runtime_context()
        self.is_successor = bool(context.get_actor_id()) and context.was_current_actor_reconstructed
        self._restarting, self._feeding = asyncio.Lock(), RankedLock()
        self._has_given_up = False
        presence = Presence(launch.name, launch.replicas) if launch.replicas > 1 and not launch.is_lazy else None
        if launch.bad_gpus and Place.here() in launch.bad_gpus:
            self._give_up("The engine has failed on this GPU before.")
        self._engine = None if self.is_successor or launch.is_lazy else self._started()
        if presence and self._has_given_up and not self.is_successor:
            notice.warning("The replica on %s is out, and any others go on. %s", Place.here(), self.fatal)
            presence.stand_aside()

    @cached_property
    def _capacity(self) -> int:
        return self._engine.capacity if self._engine else 1

    @cached_property
    def _slots(self) -> asyncio.Semaphore:
        return asyncio.Semaphore(self._capacity)

    async def engine(self) -> Engine | None:
        """Started, if it was not. None once it has failed for good."""
        async with self._restarting:
            self._engine = self._engine or await asyncio.to_thread(self._started)
        return self._engine

    async def close(self) -> None:
        if self._engine:
            await self._engine.close()

    async def answer(
        self, items: Iterable[Item], done: Callable[[Item], None] = lambda item: None, rank: int = 0
    ) -> None:
        """`items` is read only when its turn has come."""
        await self.engine()
        waiting: deque[Item] = deque()

        async def work() -> None:
            while waiting:
                if (item := waiting.popleft()).request:
                    try:
                        item.result = await self.ask(item.request)
                    except RowError as error:
                        item.error = scrub(describe(error, 2000))
                        item.prompt_tokens, item.completion_tokens, item.cached_tokens = error.wasted or (0, 0, 0)
                pass_on(item, done) if item.duplicates else done(item)

        try:
            # One packet after the other, so that rows with one prefix reach the engine together.
            with storage.outlasting_outages():  # for images
                async with asyncio.TaskGroup() as group, self._feeding.at(rank):
                    async for lot in self._lots_of(items):
                        waiting += lot
                        while waiting:
                            await self._slots.acquire()
                            group.create_task(work()).add_done_callback(self._free_slot)
                            await asyncio.sleep(0)  # so that the next worker starts only if this one has to wait
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _lots_of(self, items: Iterable[Item]) -> AsyncIterator[Iterable[Item]]:
        """The next is asked for once the engine has all of the last."""
        yield items

    def _free_slot(self, task: object) -> None:
        self._slots.release()

    async def ask(self, request: Request, on_text: OnText | None = None) -> Result:
        """Raises RowError, or JobFailed once the engine has failed too often."""
        while True:
            engine = self._engine
            if engine is None:
                async with self._restarting:
                    engine = self._engine
            if self.fatal or not engine:
                raise JobFailed(str(self.fatal))
            try:
                result = await engine.answer(request, on_text)
                self._answered_at = time.monotonic()
                return result
            except RowError:
                raise
            except JobFailed as error:
                self.fatal = error
            except Exception as error:
                await asyncio.shield(self._restart(engine, error))
                if on_text:  # which has had part of an answer that cannot be continued
                    raise JobFailed(f"The engine failed: {scrub(describe(error))}") from None

    async def _restart(self, broken: Engine, error: Exception) -> None:
        async with self._restarting:
            if self._engine is broken:  # all of its requests fail together, and count once
                self._engine = None
                if self._answered_at - self._started_at > HEALTHY_SECONDS:
                    self._failures = 0
                self._count_failure("failed", error)
                await broken.close()
                self._engine = await asyncio.to_thread(self._started)

    def _started(self) -> Engine | None:
        while not self.fatal:
            try:
                with storage.outlasting_outages():
                    engine = self._start()
                self._started_at = time.monotonic()
                return engine
            except JobFailed as error:
                self.fatal = error
            except Exception as error:
                self._count_failure("failed to start", error)
        return None

    def _count_failure(self, what: str, error: Exception) -> None:
        log.warning("The engine %s.", what, exc_info=error)
        self._failures += 1
        if isinstance(error, EngineFailed) and error.is_final:
            self._give_up(scrub(describe(error)))
        elif self._failures >= MAX_ENGINE_FAILURES:
            self._give_up(f"The engine {what}, after {self._failures} tries: {scrub(describe(error))}")

    def _give_up(self, cause: str) -> None:
        """On this place. Another may do better."""
        self.fatal, self._has_given_up = JobFailed(cause), True


def pass_on(item: Item, done: Callable[[Item], None] = lambda item: None) -> None:
    """An answered row, and its duplicates with the same outcome."""
    duplicates, item.duplicates = item.duplicates, ()
    done(item)
    for duplicate in duplicates:
        duplicate.request, duplicate.result, duplicate.error = item.request, item.result, item.error
        duplicate.is_duplicate = True
        done(duplicate)


@dataclass(frozen=True)
class ReplicaPool:
    engine: EngineSpec
    size: int  # Ray Data sends rows to those that have started, so any that wait for GPUs hold up nothing
    packets_each: int  # on which a replica works at a time
    kind: type[Replica]  # whose __call__ takes a packet
    arguments: tuple[object, ...] = ()  # of its constructor, after the launch
    bad_gpus: frozenset[Place] = frozenset()
    is_lazy: bool = False
    is_brief: bool = False  # for a few rows and a warm engine, which an actor's start would hold up for seconds
    grows_to: int | None = None  # by Ray Data's own scaling, which shares the GPUs with a dataset's other pools

    def answer(self, packets: Dataset) -> Dataset:
        if self.is_brief and self.engine.start_warm:
            in_a_task = partial(_answer_briefly, self.kind, (Launch(self.engine.start_warm), *self.arguments))
            options = {"compute": TaskPoolStrategy(size=_BRIEF_TASKS), "num_cpus": 0, "max_retries": MAX_WORKER_LOSSES}
            return packets.map_batches(in_a_task, batch_size=None, batch_format="pyarrow", **options)
        options = self.engine.actor_options
        if make_options := options.get("ray_remote_args_fn"):
            options["ray_remote_args_fn"] = partial(options_with_a_keeper, make_options)
            upstream.without_memory_detector(packets.context)
        packets.context.execution_no_progress_timeout_s = -1  # a queue for GPUs may take any time
        launch, relay = Launch(self.engine.start, self.size, self.bad_gpus, self.is_lazy), self.engine.relay
        most = self.grows_to or self.size
        in_flight = self.packets_each * (2 if most > self.size else 1)  # it adds a replica only while calls wait
        return packets.map_batches(
            relay or self.kind,
            fn_constructor_args=(launch, *([self.kind] if relay else []), *self.arguments),
            batch_size=1,
            batch_format="pyarrow",
            compute=ActorPoolStrategy(min_size=self.size, max_size=most, max_tasks_in_flight_per_actor=in_flight),
            max_concurrency=self.packets_each,
            max_task_retries=MAX_WORKER_LOSSES if most == 1 else _TRIES_AMONG_SEVERAL,
            **options,
        )


def _answer_briefly(kind: Any, arguments: tuple[object, ...], packet: pa.Table) -> pa.Table:
    return asyncio.run(kind(*arguments)(packet))
