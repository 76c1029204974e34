"""A processor's replicas: a stage of Ray Data actors, each of which answers whole batches with one Replica."""

import asyncio
import logging
import threading
import time
import uuid
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

import pyarrow as pa
import ray
from ray.actor import ActorHandle
from ray.data import ActorPoolStrategy, Dataset
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup

from raybatch import private_apis
from raybatch.cache.entries import entries_of, restore
from raybatch.datatypes import Fields, Item
from raybatch.engines.choose import check_room
from raybatch.engines.contract import Engine, EngineSpec
from raybatch.errors import JobFailed, Refused, describe
from raybatch.pipeline.batch import decode_batch, pack, with_duplicates
from raybatch.pipeline.dataset_cache import HAS_MISSES, CacheWriter, DatasetCache
from raybatch.pipeline.failure_limits import Canary
from raybatch.pipeline.programs.parts import ProgramParts
from raybatch.pipeline.programs.runner import ProgramRunner, ProgramSpec
from raybatch.pipeline.replica import Feeder, GpuLocation, Replica, copy_to_duplicates
from raybatch.request.repair import Ask
from raybatch.runtime import cluster
from raybatch.runtime.console import notice
from raybatch.runtime.credentials import Credentials

log = logging.getLogger(__name__)

# Ray also counts its calls to a node that it has not yet found dead. These outlast that, or all replicas would reload.
_RETRIES_AMONG_SEVERAL = 20
_CREATION_SECONDS = 20  # between the call for an actor's options and its being known to Ray
_HEARTBEAT_SECONDS = 2
_SILENCE_SECONDS = 60  # after which the other replicas count as gone, or as never coming


class CanaryHook(Protocol):
    """Runs postprocess on a replica's first rows. The stage that does so for the others gets only whole batches."""

    def finish(self, item: Item) -> Item: ...

    def share_outcome(self, has_passed: bool) -> Awaitable[bool]: ...


@dataclass(frozen=True)
class ReplicaStage:
    """Describes the stage. Each of its actors gets a copy."""

    engine: EngineSpec
    replicas: int  # Ray Data sends rows to those that have started, so any that wait for GPUs hold up nothing
    max_replicas: int  # reached by Ray Data's own scaling, which shares the GPUs with a dataset's other stages
    max_batches: int  # on which a replica works at a time
    cache: DatasetCache | None = None
    canary: CanaryHook | None = None
    repairing: Callable[[Ask], Ask] | None = None
    program: ProgramParts | None = None
    program_spec: ProgramSpec | None = None
    name: str = ""
    credentials: Credentials = field(default_factory=Credentials)

    def answer(self, batches: Dataset) -> Dataset:
        """Return a dataset in which each row is one batch's answered items."""
        stage = replace(self, name=f"raybatch-{uuid.uuid4().hex}", credentials=Credentials())
        if self.program:
            stage = replace(stage, program=None, program_spec=self.program.spec(has_positions=False))
        batches.context.execution_no_progress_timeout_s = -1  # a queue for GPUs may take any time
        options = self.engine.actor_options
        make_options = options.get("ray_remote_args_fn")
        if self.cache and self.engine.demand.gpus_each and not (make_options or self.program):
            return stage._map(batches, _OnDemandReplicas, 1, 1, self.max_batches * (self.max_replicas + 1), num_cpus=0)
        if make_options:
            options["ray_remote_args_fn"] = partial(_options_with_cleanup, make_options)
            private_apis.without_memory_detector(batches.context)
        return stage._map(batches, _DatasetReplica, self.replicas, self.max_replicas, self.max_batches, **options)

    def _map(self, batches: Dataset, actor: type, fewest: int, most: int, at_once: int, **options: object) -> Dataset:
        in_flight = at_once * (2 if most > fewest else 1)  # Ray Data adds an actor only while calls wait
        return batches.map_batches(
            actor,
            fn_constructor_args=[self],
            batch_size=1,
            batch_format="pyarrow",
            compute=ActorPoolStrategy(min_size=fewest, max_size=most, max_tasks_in_flight_per_actor=in_flight),
            max_concurrency=at_once,
            max_task_retries=cluster.MAX_TASK_RETRIES if most == 1 else _RETRIES_AMONG_SEVERAL,
            **options,
        )


def failing_without_room(engine: EngineSpec) -> EngineSpec:
    """Return the engine or, if the cluster cannot hold it, one that fails as it starts. A cache may have every row."""
    try:
        check_room(engine.demand)
    except Refused as shortage:
        log.warning("%s The first row that the cache lacks will fail the job.", shortage)
        demand = replace(engine.demand, gpus_each=0)
        return replace(engine, start=partial(_fail, str(shortage)), demand=demand, placement={})
    return engine


def _fail(cause: str) -> Engine:
    raise JobFailed(cause)


class _DatasetReplica:
    """The actor. With a cache, its engine starts only for the first row that the cache lacks."""

    def __init__(self, stage: ReplicaStage) -> None:
        cluster.set_up_worker(stage.credentials)
        self._replica = Replica(stage.engine.start)
        self._feeder = Feeder(self._replica, ask=stage.repairing(self._replica.ask) if stage.repairing else None)
        self._program = stage.program_spec and ProgramRunner(stage.program_spec, self._replica)
        self._cache_writer = CacheWriter(stage.cache) if stage.cache else None
        self._reply_models: set[str] = set()
        self._hook = stage.canary
        self._hook_lock = asyncio.Lock()
        self._canary = Canary(partial(stage.canary.share_outcome, False)) if stage.canary else None
        if stage.cache:
            return
        standby = _Standby(stage.name, stage.replicas) if stage.replicas > 1 else None
        # Ray restarts an actor without limit, but retries a call only so often. So a restarted one loads in a call.
        if not ray.get_runtime_context().was_current_actor_reconstructed:
            self._replica.start()  # whose failure the first call raises, since Ray would bury it in the actor's death
            if standby and self._replica.may_be_on_a_bad_gpu:
                here = GpuLocation.here()
                notice.warning("%s\nGoing on without %s.", self._replica.fatal, here)
                standby.wait_for_the_others()

    async def load(self) -> str | None:
        """Start the engine, and return the cause if that fails."""
        await self._replica.engine()
        return str(self._replica.fatal) if self._replica.fatal else None

    async def __call__(self, batch: pa.Table) -> pa.Table:
        return await self.answer(batch)

    async def answer(self, batch: pa.Table) -> pa.Table:
        """Return a block with the batch's answered rows, after writing the new answers to any cache."""
        items = decode_batch(batch)
        if self._program:
            await self._run_the_program(self._program, items)
            return pack(items)
        all_items = with_duplicates(items)
        hits = [item for item in items if item.stored]
        for item in hits:
            restore(item)
        finished: dict[int, Item] = {}  # by position, so that postprocess is called once for each row
        try:
            await self._ask_for_the_rest(items, finished)
            if outdated := [item for item in hits if self._is_of_another_model(item)]:
                for item in outdated:
                    item.result = None
                    item.is_from_cache = False
                await self._ask_for_the_rest(outdated, finished)
        finally:
            if self._cache_writer and (entries := entries_of(items)) is not None:
                await self._cache_writer.write(entries)
        for item in hits:
            copy_to_duplicates(item)
        return pack([finished.get(item.position, item) for item in all_items] if finished else all_items)

    async def _run_the_program(self, program: ProgramRunner, items: list[Item]) -> None:
        canary, hook = self._canary, self._hook

        async def run(some: Iterable[Item]) -> None:
            await program.answer(some := list(some))
            if canary and hook and not canary.has_passed:
                canary.observe(item.error for item in some)
                if canary.has_passed:
                    hook.share_outcome(True)

        try:
            await (canary.answer(items, run) if canary else run(items))
        finally:
            news = program.take_news()
            if self._cache_writer and news and (entries := news.cache_entries[0]) is not None:
                await self._cache_writer.write(entries)

    async def _ask_for_the_rest(self, items: list[Item], finished: dict[int, Item]) -> None:
        if not (asked := [item for item in items if item.request and not item.result]):
            return
        if self._canary:
            await self._canary.answer(asked, partial(self._answer_with_canary, finished))
        else:
            await self._feeder.answer(asked)
        if self._cache_writer:
            self._reply_models.update(item.result.model for item in asked if item.result and item.result.model)

    def _is_of_another_model(self, hit: Item) -> bool:
        """True if the endpoint's replies have named models, and none of them that of this cached answer."""
        name = hit.result and hit.result.model
        return bool(name and self._reply_models) and name not in self._reply_models

    async def _answer_with_canary(self, finished: dict[int, Item], items: Iterable[Item]) -> None:
        canary, hook = self._canary, self._hook
        assert canary and hook

        async def try_one(item: Item) -> None:
            await self._feeder.answer([item])
            async with self._hook_lock:
                if item.result and not canary.has_passed:
                    finished[item.position] = await asyncio.to_thread(hook.finish, item)
                    canary.observe([finished[item.position].error])
                    if canary.has_passed:
                        hook.share_outcome(True)

        await (self._feeder.answer(items) if canary.has_passed else asyncio.gather(*map(try_one, items)))


class _OnDemandReplicas:
    """The stage's only actor when a GPU model has a cache. It starts the replicas at the first row that is missing.

    Ray Data would take the GPUs as the stage starts. The replicas end with this actor.
    """

    def __init__(self, stage: ReplicaStage) -> None:
        self._stage = stage
        self._without_engine = _DatasetReplica(stage)
        self._loading: set[asyncio.Task[None]] = set()
        self._actors: list[ActorHandle] = []  # also any that has failed, which keeps others off its GPU
        self._batches: dict[ActorHandle, int] = {}  # in flight, for each replica that has loaded its model
        self._failure = ""
        self._has_changed = asyncio.Event()

    async def __call__(self, batch: pa.Table) -> pa.Table:
        if not batch[HAS_MISSES][0].as_py():
            return await self._without_engine(batch)
        actor = await self._least_loaded()
        self._batches[actor] += 1
        try:
            return await actor.answer.remote(batch)
        finally:
            self._batches[actor] -= 1
            self._has_changed.set()

    async def _least_loaded(self) -> ActorHandle:
        """Wait until a replica is below its limit of batches, and return it."""
        stage = self._stage
        while len(self._actors) < stage.replicas:
            self._add_replica()
        while not (available := [actor for actor, count in self._batches.items() if count < stage.max_batches]):
            if not (self._loading or self._batches):
                raise JobFailed(self._failure)
            if not self._loading and len(self._actors) < stage.max_replicas:
                self._add_replica()
            self._has_changed.clear()
            await self._has_changed.wait()
        return min(available, key=self._batches.__getitem__)

    def _add_replica(self) -> None:
        limits = {"max_restarts": -1, "max_task_retries": cluster.MAX_TASK_RETRIES}
        actor = ray.remote(**limits)(_DatasetReplica).options(**self._stage.engine.actor_options).remote(self._stage)
        self._actors.append(actor)
        self._loading.add(loading := asyncio.create_task(self._load(actor)))
        loading.add_done_callback(self._loading.remove)
        loading.add_done_callback(lambda _: self._has_changed.set())

    async def _load(self, actor: ActorHandle) -> None:
        try:
            failure = await actor.load.remote()
        except RayError as error:
            failure = f"The model's process kept dying or could not start ({describe(error, 400)})."
        if failure:
            self._failure = failure
        else:
            self._batches[actor] = 0


class _StandbyRegistry:
    """An actor that knows which replicas have failed, and when it last heard of one that has not."""

    def __init__(self) -> None:
        self._failed: set[str] = set()
        self._heard_at = time.monotonic()

    def heartbeat(self) -> None:
        self._heard_at = time.monotonic()

    def are_others_alive(self, failed_replica: str, replicas: int) -> bool:
        self._failed.add(failed_replica)
        return len(self._failed) < replicas and time.monotonic() - self._heard_at < _SILENCE_SECONDS


class _Standby:
    """Keeps a replica whose engine cannot start out of the stage, for as long as another starts or works.

    It waits in its constructor, where Ray Data sends it no rows, and where it keeps any other replica off its GPU.
    The first such replica makes the registry, so a stage without failures has none.
    """

    def __init__(self, name: str, replicas: int) -> None:
        self._name = name
        self._replicas = replicas
        self._has_failed = threading.Event()
        threading.Thread(target=self._send_heartbeats, daemon=True).start()

    def _send_heartbeats(self) -> None:
        while not self._has_failed.wait(min(_SILENCE_SECONDS / 4, _HEARTBEAT_SECONDS + self._replicas / 100)):
            with suppress(ValueError, RayError):  # there is no registry
                ray.get_actor(self._name).heartbeat.remote()

    def wait_for_the_others(self) -> None:
        """Return once no other replica is left to do the job."""
        self._has_failed.set()
        registry_class = ray.remote(num_cpus=0, scheduling_strategy="DEFAULT")(_StandbyRegistry)
        actor_id = ray.get_runtime_context().get_actor_id()
        while True:
            with suppress(RayError, ValueError):  # it went with the replica that made it
                self._registry = registry_class.options(name=self._name, get_if_exists=True).remote()
                if not ray.get(self._registry.are_others_alive.remote(actor_id, self._replicas)):
                    return
            time.sleep(_HEARTBEAT_SECONDS / 4)


def _options_with_cleanup(make_options: Callable[[], Fields]) -> Fields:
    """Return an actor's options, and remove their placement group when it ends. Ray Data never removes one.

    A task does so, since a thread of the driver could outlast ray.shutdown.
    """
    options: Fields = make_options() | {"name": f"raybatch-{uuid.uuid4().hex}"}
    cleanup = ray.remote(num_cpus=0, **cluster.on_this_node())(_remove_group_after)
    cleanup.remote(options["name"], options["scheduling_strategy"].placement_group)
    return options


def _remove_group_after(actor_name: str, group: PlacementGroup) -> None:
    deadline = time.monotonic() + _CREATION_SECONDS
    while actor_name not in ray.util.list_named_actors() and time.monotonic() < deadline:
        time.sleep(0.1)
    while actor_name in ray.util.list_named_actors():  # also while Ray restarts it
        time.sleep(0.5)
    ray.util.remove_placement_group(group)
