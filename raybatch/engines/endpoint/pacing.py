"""One Pace for all of a job's replicas. It lives in an actor, which the first replica that meets a limit starts."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import RayError

from raybatch.engines.endpoint.pace import Pace, Size, Turn
from raybatch.records import Usage

_LOOK_AGAIN_SECONDS = 0.25
# While no limit is known, only so many requests may be so new that their 429 could still be on its way.
_NEW_SECONDS, _FEWEST_NEW, _REQUESTS_FOR_ONE_MORE = 0.015, 2, 100
_MOST_LOSSES = 5


@dataclass(frozen=True)
class Limits:
    requests_per_minute: float | None = None
    tokens_per_minute: float | None = None
    is_shared: bool = False  # among replicas
    name: str = field(default_factory=lambda: f"pace-{uuid.uuid4().hex}")


class _Keeper:
    """Hands the turns out in the order in which they are asked for."""

    def __init__(self, limits: Limits) -> None:
        self._pace = Pace(time.monotonic(), limits.requests_per_minute, limits.tokens_per_minute)
        self._queue, self._news = asyncio.Lock(), asyncio.Event()

    async def turn(self, size: Size) -> Turn:
        async with self._queue:
            while (wait := self._pace.wait(time.monotonic(), size)) > 0:
                self._news.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(min(wait, _LOOK_AGAIN_SECONDS)):
                        await self._news.wait()
            return self._pace.take(time.monotonic(), size)

    async def report(self, outcome: "Outcome") -> None:
        now, usage = time.monotonic(), outcome.usage
        self._pace.hear(*outcome.limits)
        if outcome.is_refused:
            self._pace.refused(now, outcome.turn, outcome.wait)
        elif not outcome.turn:
            sent_at = now - max(0, time.time() - outcome.sent_at)
            self._pace.went_unasked(sent_at, usage.prompt_tokens + usage.completion_tokens, outcome.limits[0])
        elif usage.prompt_tokens:
            self._pace.answered(outcome.turn, usage.prompt_tokens, usage.completion_tokens)
        self._news.set()


@dataclass
class Outcome:
    """Of one request. The engine fills it in."""

    turn: Turn | None
    usage: Usage = field(default_factory=Usage)
    is_refused: bool = False
    wait: float | None = None
    limits: tuple[float | None, float | None] = (None, None)
    sent_at: float = field(default_factory=time.time)  # by the clock that nodes share


class Pacer:
    """One replica's. Until there is a sign of a limit it asks no one, which spares each request two calls."""

    def __init__(self, limits: Limits) -> None:
        self._limits, self._is_paced = limits, bool(limits.requests_per_minute or limits.tokens_per_minute)
        self._keeper: Any = None
        self._queue, self._new, self._requests = asyncio.Lock(), asyncio.Semaphore(_FEWEST_NEW), 0

    @asynccontextmanager
    async def turn(self, size: Size) -> AsyncIterator[Outcome]:
        loop, is_new = asyncio.get_running_loop(), True

        def grow_old() -> None:
            nonlocal is_new
            if is_new:
                is_new = False
                self._new.release()

        await self._new.acquire()
        self._requests += 1
        if self._requests % _REQUESTS_FOR_ONE_MORE == 0:
            self._new.release()
        try:
            if self._is_paced:
                async with self._queue:  # so that a job which has ended leaves no line of turns behind
                    outcome = Outcome(await self._call("turn", size))
            else:
                outcome = Outcome(None)
            timer = loop.call_later(_NEW_SECONDS, grow_old)
            try:
                yield outcome
            finally:
                timer.cancel()
                await self._report(outcome)
        finally:
            grow_old()

    async def _report(self, outcome: Outcome) -> None:
        self._is_paced |= outcome.is_refused or any(outcome.limits)
        if self._is_paced:
            await self._call("report", outcome)

    async def _call(self, method: str, argument: object) -> Any:
        if not self._limits.is_shared:
            self._keeper = self._keeper or _Keeper(self._limits)
            return await getattr(self._keeper, method)(argument)
        for losses in range(_MOST_LOSSES + 1):
            try:
                self._keeper = keeper = self._keeper or self._found_or_started()
                return await getattr(keeper, method).remote(argument)
            except (RayError, ValueError):  # it went with the replica that started it
                self._keeper = None
                if losses == _MOST_LOSSES:
                    raise
                await asyncio.sleep(2**losses * _LOOK_AGAIN_SECONDS)

    def _found_or_started(self) -> Any:
        kind = ray.remote(num_cpus=0, scheduling_strategy="DEFAULT", max_concurrency=100_000)(_Keeper)
        return kind.options(name=self._limits.name, get_if_exists=True).remote(self._limits)
