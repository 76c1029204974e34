"""A model in actors of its own, which may outlast an execution. visiting.py has the ways to them."""

import asyncio
import dataclasses
import uuid
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa
import ray
from ray.actor import ActorHandle
from ray.exceptions import RayError

from raybatch import storage
from raybatch.engines.adapters import NamedAdapters
from raybatch.engines.contract import EngineSpec, Settings
from raybatch.errors import JobFailed, RowError, describe
from raybatch.pipeline.placement import options_with_a_keeper
from raybatch.pipeline.replica import MAX_WORKER_LOSSES, Launch, Replica
from raybatch.records import Fields, OnText, Request, Result
from raybatch.runtime.console import notice, past_notices
from raybatch.runtime.credentials import Credentials

_CALLS_AT_ONCE = 10_000
_STRAGGLER_SECONDS = 0.2


@dataclass(frozen=True)
class Guest:
    """How a resident makes the replica of one execution."""

    name: str
    settings: Settings
    credentials: Credentials
    kind: Callable[..., Any]
    arguments: tuple[object, ...]


@dataclass(frozen=True)
class Loaded:
    """What a resident tells of its started engine."""

    capacity: int
    notices: list[str]  # for the caller to pass on, since nobody sees a resident's own log


class Resident:
    """A `use` names one job that asks it. Errors travel as values, or Ray would wrap them."""

    def __init__(self, launch: Launch) -> None:
        self._launch, self._replica = launch, Replica(launch)
        self._failed_use: str | None = None
        self._claims: dict[str, set[str]] = defaultdict(set)
        self._guests: dict[str, tuple[str, Any]] = {}
        self._packets: dict[tuple[str, int], asyncio.Future[Any]] = {}
        self._asking: dict[str, set[asyncio.Future[Any]]] = defaultdict(set)
        self._ended: set[str] = set()
        self._adapters: dict[str, str] = {}  # the identity that each had when it was first asked for

    async def load(self, use: str) -> Loaded | JobFailed:
        """An engine that has failed one use gets a new start for the next."""
        if self._replica.fatal and self._failed_use not in (None, use):
            failed, self._failed_use = self._replica, None
            self._replica = Replica(dataclasses.replace(self._launch, is_lazy=True))
            await failed.close()
        engine = await self._replica.engine()
        if self._replica.fatal or not engine:
            self._failed_use = use
            return JobFailed(str(self._replica.fatal))
        return Loaded(engine.capacity, past_notices())

    async def claim(self, use: str, others: int, claimant: str) -> bool:
        """Granted if no more than so many others have claimed it."""
        if is_granted := len(self._claims[use] - {claimant}) <= others:
            self._claims[use].add(claimant)
        return is_granted

    async def answer(self, use: str, request: Request, adapter_identity: str) -> Result | RowError | JobFailed:
        outcome: Result | RowError | JobFailed = await self._for(use, partial(self._ask, request, adapter_identity))
        return outcome

    async def work(self, use: str, guest: Guest, is_sent_again: bool, packet: pa.Table) -> pa.Table | JobFailed:
        """A whole packet, for a replica that lives here. A call for each request would cost more than all else."""
        if isinstance(loaded := await self.load(use), JobFailed):
            return loaded
        if use in self._ended:
            return JobFailed("The job has ended.")
        name, replica = self._guests.get(use, ("", None))
        if not replica or name != guest.name:  # of an execution that has been given up
            self._dismiss(use)
            launch = Launch(partial(_Local, self, loaded.capacity, guest.settings), credentials=guest.credentials)
            replica = guest.kind(launch, *guest.arguments)
            self._guests[use] = guest.name, replica
        replica.is_successor |= is_sent_again
        # A relay that was lost leaves its packets at work here, and its successor sends them again.
        if (key := (guest.name, hash(packet[0][0].as_py()))) not in self._packets:
            self._packets[key] = asyncio.ensure_future(self._for(use, partial(replica, packet)))
            self._packets[key].add_done_callback(lambda _: self._packets.pop(key))
        return await asyncio.shield(self._packets[key])

    async def _for(self, use: str, work: Callable[[], Awaitable[Any]]) -> Any:
        if use in self._ended:
            return JobFailed("The job has ended.")
        asking = asyncio.ensure_future(work())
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

    async def _ask(self, request: Request, adapter_identity: str) -> Result:
        await asyncio.shield(self._replica.engine())  # a load that was given up would go on, beside the next
        with storage.outlasting_outages():  # for images
            return await self.ask(request, adapter_identity)

    def ask(self, request: Request, adapter_identity: str) -> Awaitable[Result]:
        if request.adapter and self._adapters.setdefault(request.adapter, adapter_identity) != adapter_identity:
            raise JobFailed(f"The adapter {request.adapter} has changed since it was loaded. Start another session.")
        return self._replica.ask(request)

    async def end(self, use: str) -> None:
        """Ray lets a call run on when its caller has gone, and the next job would wait behind it."""
        self._ended.add(use)
        self._claims.pop(use, None)
        self._dismiss(use)

    def _dismiss(self, use: str) -> None:
        for asking in self._asking.pop(use, ()):
            asking.cancel()
        if use in self._guests:
            self._guests.pop(use)[1].leave()


class Visitor:
    """An engine that asks a resident."""

    def __init__(self, capacity: int, settings: Settings) -> None:
        self.capacity, self._adapters = capacity, None if settings.job.endpoint else NamedAdapters(settings)

    async def _with_its_adapter(self, request: Request) -> tuple[Request, str]:
        """And that one's identity. It is found anew for each job, while an engine keeps what it has loaded."""
        if not (request.adapter and self._adapters):
            return request, ""
        adapter = await asyncio.to_thread(self._adapters.find, request.adapter)
        return dataclasses.replace(request, adapter=adapter.source), adapter.identity

    async def close(self) -> None:
        pass


class _Local(Visitor):
    def __init__(self, resident: Resident, capacity: int, settings: Settings) -> None:
        super().__init__(capacity, settings)
        self._resident = resident

    async def answer(self, request: Request, on_text: OnText | None = None) -> Result:
        return await self._resident.ask(*await self._with_its_adapter(request))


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
    while loading := loading | {each.load.remote(use): each for each in residents() if each not in asked}:
        asked.update(loading.values())
        done, _ = ray.wait(list(loading), timeout=_STRAGGLER_SECONDS)
        if has_one and not (done or waits_for_all):
            return
        for reply in done:
            resident = loading.pop(reply)
            try:
                outcome = ray.get(reply)
            except RayError as error:
                outcome = loss_of(error)
            if isinstance(outcome, JobFailed):
                failure = outcome
            else:
                has_one = True
                for line in outcome.notices:
                    notice.warning("%s", line)
                yield resident, outcome.capacity
    if failure and not has_one:
        raise failure


def loss_of(error: RayError) -> JobFailed:
    return JobFailed(f"The model's process kept dying or could not start ({describe(error, 400)}).")
