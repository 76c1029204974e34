"""A model in actors of its own, and the engine that asks them. A session's outlast its executions."""

import asyncio
import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial

import ray
from ray.actor import ActorHandle
from ray.exceptions import RayError

from raybatch import storage
from raybatch.engines.contract import EngineSpec
from raybatch.errors import JobFailed, RowError, describe
from raybatch.pipeline.placement import options_with_a_keeper
from raybatch.pipeline.replica import MAX_WORKER_LOSSES, Launch, Replica
from raybatch.records import OnText, Request, Result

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

    async def capacity(self, use: str) -> int | JobFailed:
        """An engine that has failed one use gets a new start for the next."""
        if self._replica.fatal and self._failed_use not in (None, use):
            self._replica, self._failed_use = Replica(dataclasses.replace(self._launch, is_lazy=True)), None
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

    async def answer(self, use: str, request: Request) -> Result | RowError | JobFailed:
        if use in self._ended:
            return JobFailed("The job has ended.")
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
        await self._replica.engine()
        with storage.outlasting_outages():  # for images
            return await self._replica.ask(request)

    async def end(self, use: str) -> None:
        """Ray lets a call run on when its caller has gone, and the next job would wait behind it."""
        self._ended.add(use)
        for asking in self._asking.pop(use, ()):
            asking.cancel()


def start_resident(engine: EngineSpec) -> ActorHandle:
    """It ends with the process that calls this, and with the last handle."""
    options = engine.actor_options
    if make_options := options.pop("ray_remote_args_fn", None):
        options |= options_with_a_keeper(make_options)
    limits = {"max_restarts": -1, "max_task_retries": MAX_WORKER_LOSSES, "max_concurrency": _CALLS_AT_ONCE}
    return ray.remote(**limits)(Resident).options(**options).remote(Launch(engine.start))


def as_they_load(residents: list[ActorHandle], use: str, waits_for_all: bool) -> Iterator[tuple[ActorHandle, int]]:
    """The sound ones, each with its capacity. Raises JobFailed if there is none."""
    loading = {each.capacity.remote(use): each for each in residents}
    failure, has_one = None, False
    while loading:
        done, _ = ray.wait(list(loading), timeout=_STRAGGLER_SECONDS)
        if has_one and not (done or waits_for_all):
            return
        for reply in done:
            resident = loading.pop(reply)
            try:
                outcome = ray.get(reply)
            except RayError as error:
                outcome = _lost(error)
            if isinstance(outcome, JobFailed):
                failure = outcome
            else:
                has_one = True
                yield resident, outcome
    if failure and not has_one:
        raise failure


def _lost(error: RayError) -> JobFailed:
    return JobFailed(f"The model's process kept dying or could not start ({describe(error, 400)}).")


class RemoteEngine:
    """`adapters` says where those are that the rows name."""

    def __init__(self, residents: dict[ActorHandle, int], use: str, adapters: dict[str, str]) -> None:
        self._open, self._use, self._adapters = dict.fromkeys(residents, 0), use, adapters
        self.capacity = sum(residents.values())

    async def answer(self, request: Request, on_text: OnText | None = None) -> Result:
        if request.adapter in self._adapters:
            request = dataclasses.replace(request, adapter=self._adapters[request.adapter])
        resident = min(self._open, key=self._open.__getitem__)
        self._open[resident] += 1
        try:
            outcome: Result | Exception = await resident.answer.remote(self._use, request)
        except RayError as error:
            raise _lost(error) from None
        finally:
            self._open[resident] -= 1
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    async def close(self) -> None:
        pass


def _on_one(residents: list[ActorHandle], use: str, adapters: dict[str, str]) -> RemoteEngine:
    """Each replica has a resident to itself where it can, so that a packet's rows share one prefix cache."""
    others = 0
    while True:
        for resident, capacity in as_they_load(residents, use, waits_for_all=True):
            if ray.get(resident.claim.remote(use, others)):
                return RemoteEngine({resident: capacity}, use, adapters)
        others += 1


def _on_all(residents: list[ActorHandle], use: str, adapters: dict[str, str]) -> RemoteEngine:
    return RemoteEngine(dict(as_they_load(residents, use, waits_for_all=False)), use, adapters)


def through(residents: list[ActorHandle], engine: EngineSpec, use: str, adapters: dict[str, str]) -> EngineSpec:
    """The engine as a job sees it whose model is in these residents. Its own replicas need no GPU."""
    start, warm = (partial(each, residents, use, adapters) for each in (_on_one, _on_all))
    return dataclasses.replace(engine, start=start, start_warm=warm, placement={"num_gpus": 0})


def on_demand(engine: EngineSpec) -> EngineSpec:
    """For a replica that takes its GPUs only as it starts its engine. A placement group would outlast it."""
    if not engine.demand.gpus_each or "ray_remote_args_fn" in engine.placement:
        return engine
    return dataclasses.replace(engine, start=partial(_on_its_own, engine), placement={"num_gpus": 0})


def _on_its_own(engine: EngineSpec) -> RemoteEngine:
    return _on_all([start_resident(engine)], "", {})
