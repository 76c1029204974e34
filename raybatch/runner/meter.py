"""Lets a request go only while the budget has room for it, beside those that are under way."""

import asyncio
import math
import time
import uuid
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

from ray.actor import ActorHandle

from raybatch.errors import RowError
from raybatch.records import Request, Result, Usage

BEAT_SECONDS = 1
_SILENT_SECONDS = 20  # after which a replica's requests count as lost
_ALONE_SECONDS = 30  # after which a first request that has no answer gets company
_UNRECORDED_SHARE = 0.01  # of the budget, which is the most that a kill can hide beside the requests in flight


@dataclass(frozen=True)
class Reading:
    usage: Usage
    is_stopping: bool  # no request will be let go any more, and one has been asked for
    is_at_rest: bool  # and none is under way
    is_delivering: bool  # whether a replica still holds answers
    lacks_usage: bool


class Meter:
    """The actor. `left` is the money for this attempt's tokens."""

    def __init__(self, prices: list[float], left: float, budget: float, needs_usage: bool) -> None:
        self._needs_usage = needs_usage
        self._prices, self._left, self._most_unrecorded = prices, left, _UNRECORDED_SHARE * budget
        self._usage, self._answers, self._spent, self._recorded = Usage(), 0, 0.0, 0.0
        self._open: dict[str, tuple[int, float]] = {}  # for each replica, its requests and when it was last heard
        self._lacks_usage = self._has_refused = self._is_closed = False
        self._delivering_at = self._first_at = -math.inf
        self._changed = asyncio.Condition()

    def _under_way(self) -> int:
        silent_since = time.monotonic() - _SILENT_SECONDS
        return sum(count for count, heard in self._open.values() if heard > silent_since)

    def _has_room(self) -> bool:
        """The first request goes alone, since nothing is known of what one costs."""
        if self._spent - self._recorded > self._most_unrecorded:
            return False
        under_way = self._under_way()
        if not self._answers:
            self._first_at = self._first_at if under_way else time.monotonic()
            return under_way <= (time.monotonic() - self._first_at) / _ALONE_SECONDS
        return self._spent * (1 + under_way / self._answers) < self._left

    def _is_used_up(self) -> bool:
        return self._is_closed or self._lacks_usage or self._spent >= self._left

    async def beat(self, replica: str, change: int = 0, holds_answers: bool = False) -> None:
        self._delivering_at = time.monotonic() if holds_answers else self._delivering_at
        self._open[replica] = self._open.get(replica, (0, 0))[0] + change, time.monotonic()

    async def enter(self, replica: str) -> bool:
        """False once the budget is used up."""
        async with self._changed:
            await self._changed.wait_for(lambda: self._is_used_up() or self._has_room())
            self._has_refused |= self._is_used_up()
            if self._has_refused:
                self._changed.notify_all()
            else:
                await self.beat(replica, 1)
            return not self._has_refused

    async def leave(self, replica: str, usage: Usage, is_answered: bool, has_usage: bool) -> None:
        async with self._changed:
            await self.beat(replica, -1)
            self._usage += usage
            self._spent, self._answers = self._usage.cost(self._prices), self._answers + (is_answered or any(usage))
            self._lacks_usage |= self._needs_usage and is_answered and not has_usage
            self._changed.notify_all()

    async def close(self) -> None:
        async with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def _is_worth_recording(self) -> bool:
        return self._is_closed or self._spent - self._recorded > self._most_unrecorded / 2

    async def read(self, left: float, recorded: Usage) -> Reading:
        """Returns when there is enough to record, or after a beat."""
        async with self._changed:
            self._left, self._recorded = left, recorded.cost(self._prices)
            self._changed.notify_all()
            with suppress(TimeoutError):
                async with asyncio.timeout(BEAT_SECONDS / (4 if self._has_refused else 1)):
                    await self._changed.wait_for(self._is_worth_recording)
            is_delivering = time.monotonic() - self._delivering_at < 3 * BEAT_SECONDS
            return Reading(self._usage, self._has_refused, not self._under_way(), is_delivering, self._lacks_usage)


class Metered:
    """One replica's way to the meter."""

    def __init__(self, meter: ActorHandle) -> None:
        self._meter, self._name, self._beat_at = meter, uuid.uuid4().hex, 0.0
        self._queue = asyncio.Lock()

    def beat(self, holds_answers: bool) -> None:
        if (now := time.monotonic()) - self._beat_at >= BEAT_SECONDS:
            self._beat_at = now
            self._meter.beat.remote(self._name, 0, holds_answers)

    async def ask(self, ask: Callable[[Request], Awaitable[Result]], request: Request) -> Result:
        async with self._queue:
            if not await self._meter.enter.remote(self._name):
                await asyncio.Event().wait()  # for the driver to end the execution
        usage, result = Usage(), None
        try:
            result = await ask(request)
            usage = result.usage
            return result
        except RowError as error:
            usage = error.wasted or usage
            raise
        finally:
            has_usage = bool(
                result and result.prompt_tokens and (result.completion_tokens is not None or not result.answers)
            )
            self._meter.leave.remote(self._name, usage, result is not None, has_usage)
