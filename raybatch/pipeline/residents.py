"""A model in actors of its own, and the engine that asks them. A session's outlast its executions."""

import asyncio
import dataclasses
import logging
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial

import ray
from ray.actor import ActorHandle
from ray.exceptions import RayError

from raybatch import storage
from raybatch.engines.adapters import NamedAdapters
from raybatch.engines.choose import check_room
from raybatch.engines.contract import Engine, EngineSpec, Settings
from raybatch.errors import JobFailed, Refused, RowError, describe
from raybatch.pipeline.placement import options_with_a_keeper
from raybatch.pipeline.replica import MAX_WORKER_LOSSES, Launch, Replica
from raybatch.records import Fields, OnText, Request, Result

log = logging.getLogger(__name__)

_CALLS_AT_ONCE = 10_000
_STRAGGLER_SECONDS = 0.2


class Resident:
    """A `use` names one job that asks it. Errors travel as values, or Ray would wrap them."""

    def __init__(self, launch: Launch) -> None:
        self._launch, self._replica = launch, Replica(launch)
        self._failed_use: str | None = None
        self._claims: Counter[str] = Counter()
        self._asking: dict[str, set[asyncio.Future[Result]]] = defaultdict(set)
        self._ended: set[str] = set()
        self._adapters: dict[str, str] = {}  # the identity that each had when it was first asked for

    async def capacity(self, use: str) -> int | JobFailed:
        """An engine that has failed one use gets a new start for the next."""
        if self._replica.fatal and self._failed_use not in (None, use):
            failed, self._failed_use = self._replica, None
            self._replica = Replica(dataclasses.replace(self._launch, is_lazy=True))
            await failed.close()
        engine = await self._replica.engine()
        if self._replica.fatal or not engine:
            self._failed_use = use
            return JobFailed(str(self._replica.fatal))
        return engine.capacity

    async def claim(self, use: str, others: int) -> bool:
        """Granted if no more than so many have claimed it before."""
        if is_granted := self._claims[use] <= others:
            self._claims[use] += 1
        return is_granted

    async def answer(self, use: str, request: Request, adapter_identity: str) -> Result | RowError | JobFailed:
        if use in self._ended:
            return JobFailed("The job has ended.")
        if request.adapter and self._adapters.setdefault(request.adapter, adapter_identity) != adapter_identity:
            return JobFailed(f"The adapter {request.adapter} has changed since it was loaded. Start another session.")
        asking = asyncio.ensure_future(self._ask(request))
        self._asking[use].add(asking)
        try:
            return await asking
        except (RowError, JobFailed) as error:
            self._failed_use = use if self._replica.fatal else self._failed_use
            return error
        except asyncio.CancelledError:
            return JobFailed("The job has ended.")
        finally:
            self._asking.get(use, set()).discard(asking)

    async def _ask(self, request: Request) -> Result:
        await asyncio.shield(self._replica.engine())  # a load that was given up would go on, beside the next
        with storage.outlasting_outages():  # for images
            return await self._replica.ask(request)

    async def end(self, use: str) -> None:
        """Ray lets a call run on when its caller has gone, and the next job would wait behind it."""
        self._ended.add(use)
        for asking in self._asking.pop(use, ()):
            asking.cancel()


def start_resident(engine: EngineSpec, group: str = "raybatch") -> ActorHandle:
    """It ends with the process that calls this, and with the last handle."""
    options: Fields = engine.actor_options | {"name": f"{group}-{uuid.uuid4().hex}"}
    if make_options := options.pop("ray_remote_args_fn", None):
        options |= options_with_a_keeper(make_options)
    limits = {"max_restarts": -1, "max_task_retries": MAX_WORKER_LOSSES, "max_concurrency": _CALLS_AT_ONCE}
    return ray.remote(**limits)(Resident).options(**options).remote(Launch(engine.start))


def as_they_load(
    residents: Callable[[], list[ActorHandle]], use: str, waits_for_all: bool = False
) -> Iterator[tuple[ActorHandle, int]]:
    """The sound ones, each with its capacity. Raises JobFailed if there is none."""
    asked: set[ActorHandle] = set()
    loading: dict[ray.ObjectRef, ActorHandle] = {}
    failure, has_one = None, False
    while loading := loading | {each.capacity.remote(use): each for each in residents() if each not in asked}:
        asked.update(loading.values())
        done, _ = ray.wait(list(loading), timeout=_STRAGGLER_SECONDS)
        if has_one and not (done or waits_for_all):
            return
        for reply in done:
            resident = loading.pop(reply)
            try:
                outcome = ray.get(reply)
            except RayError as error:
                outcome = _loss(error)
            if isinstance(outcome, JobFailed):
                failure = outcome
            else:
                has_one = True
                yield resident, outcome
    if failure and not has_one:
        raise failure


def _loss(error: RayError) -> JobFailed:
    return JobFailed(f"The model's process kept dying or could not start ({describe(error, 400)}).")


class RemoteEngine:
    def __init__(self, residents: Iterable[tuple[ActorHandle, int]], use: str, settings: Settings) -> None:
        capacities = dict(residents)
        self._open, self.capacity, self._use = dict.fromkeys(capacities, 0), sum(capacities.values()), use
        self._adapters = None if settings.job.endpoint else NamedAdapters(settings)

    async def answer(self, request: Request, on_text: OnText | None = None) -> Result:
        identity = ""
        if request.adapter and self._adapters:  # found anew for each job, while an engine keeps what it has loaded
            adapter = await asyncio.to_thread(self._adapters.found, request.adapter)
            request, identity = dataclasses.replace(request, adapter=adapter.source), adapter.identity
        is_open = self._open
        resident = min(is_open, key=is_open.__getitem__)
        is_open[resident] += 1
        try:
            outcome: Result | Exception = await resident.answer.remote(self._use, request, identity)
        except RayError as error:
            return await self._after_a_loss(resident, _loss(error), request)
        finally:
            is_open[resident] -= 1
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    async def _after_a_loss(self, resident: ActorHandle, loss: JobFailed, request: Request) -> Result:
        raise loss

    async def close(self) -> None:
        pass


def _on_one(residents: list[ActorHandle], use: str, settings: Settings) -> RemoteEngine:
    """Each replica has a resident to itself where it can, so that a packet's rows share one prefix cache."""
    others = 0
    while True:
        for resident, capacity in as_they_load(residents.copy, use, waits_for_all=True):
            if ray.get(resident.claim.remote(use, others)):
                return RemoteEngine([(resident, capacity)], use, settings)
        others += 1


def _on_all(residents: list[ActorHandle], use: str, settings: Settings) -> RemoteEngine:
    return RemoteEngine(as_they_load(residents.copy, use), use, settings)


def through(residents: list[ActorHandle], engine: EngineSpec, use: str, settings: Settings) -> EngineSpec:
    """The engine as a job sees it whose model is in these residents. Its own replicas need no GPU."""
    start, warm = (partial(each, residents, use, settings) for each in (_on_one, _on_all))
    return dataclasses.replace(engine, start=start, start_warm=warm, placement={"num_gpus": 0})


def on_demand(engine: EngineSpec, settings: Settings) -> EngineSpec:
    """For a replica that takes its GPUs only as it starts its engine. A placement group would outlast it."""
    start: Callable[[], Engine] = partial(_OnDemand, engine, f"raybatch-{uuid.uuid4().hex}", settings)
    try:
        check_room(engine.demand)
    except Refused as shortage:
        log.warning("%s The first row that the cache lacks will fail the job.", shortage)
        start = partial(_fail, str(shortage))
    else:
        if not engine.demand.gpus_each or "ray_remote_args_fn" in engine.placement:
            return engine
    return dataclasses.replace(engine, start=start, placement={"num_gpus": 0})


def _fail(cause: str) -> Engine:
    raise JobFailed(cause)


class _OnDemand(RemoteEngine):
    """Its replica holds rows already. So while its own resident has no GPU, or a bad one, it asks another replica's."""

    def __init__(self, engine: EngineSpec, group: str, settings: Settings) -> None:
        self._group, self._own = group, start_resident(engine, group)
        self._loading = self._own.capacity.remote(group).future()
        super().__init__([next(as_they_load(self._of_the_group, group))], group, settings)

    def _of_the_group(self) -> list[ActorHandle]:
        found = [self._own]
        for name in ray.util.list_named_actors():
            with suppress(ValueError):  # it has just gone
                found += [ray.get_actor(name)] if name.startswith(self._group) else []
        return found

    async def answer(self, request: Request, on_text: OnText | None = None) -> Result:
        loading = self._loading
        if self._own not in self._open and loading.done() and not loading.exception():
            self._open = {self._own: 0} if isinstance(loading.result(), int) else self._open
        return await super().answer(request)

    async def _after_a_loss(self, resident: ActorHandle, loss: JobFailed, request: Request) -> Result:
        if resident == self._own:
            raise loss
        if resident in self._open:  # whose replica has ended
            found, _ = await asyncio.to_thread(next, as_they_load(self._of_the_group, self._group))
            self._open = {found: 0}
        return await self.answer(request)
