"""One rate limiter for all of a job's replicas."""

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

_POLL_SECONDS = 0.25
# A burst is the requests that were sent so recently that their 429 could still be on its way. Its size is limited,
# so that few are refused before a limit is known.
_REPLY_SECONDS = 0.015
_INITIAL_BURST = 2
_REQUESTS_PER_BURST_INCREASE = 100
_MAX_ACTOR_LOSSES = 5


@dataclass(frozen=True)
class Limits:
    """The rate limits that a job was given, and the name of the actor that enforces them."""

    requests_per_minute: float | None = None
    tokens_per_minute: float | None = None
    is_shared: bool = False  # among replicas
    name: str = field(default_factory=lambda: f"rate-limiter-{uuid.uuid4().hex}")


class _SharedRateLimiter:
    """Grants permits in the order in which they are asked for. With several replicas, it runs as an actor."""

    def __init__(self, limits: Limits) -> None:
        self._limiter = Pace(time.monotonic(), limits.requests_per_minute, limits.tokens_per_minute)
        self._queue = asyncio.Lock()
        self._reported = asyncio.Event()

    async def acquire(self, size: Size) -> Turn:
        """Wait until a request of this size may be sent, and return its permit."""
        async with self._queue:
            while (wait := self._limiter.wait(time.monotonic(), size)) > 0:
                self._reported.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(min(wait, _POLL_SECONDS)):
                        await self._reported.wait()
            return self._limiter.take(time.monotonic(), size)

    async def report(self, outcome: "Outcome") -> None:
        """Learn from a request's outcome, and wake the request that waits."""
        now = time.monotonic()
        usage = outcome.usage
        self._limiter.adopt_limits(*outcome.limits)
        if outcome.is_refused:
            self._limiter.refused(now, outcome.permit, outcome.wait)
        elif not outcome.permit:
            sent_at = now - max(0, time.time() - outcome.sent_at)
            self._limiter.count_unpermitted(sent_at, usage.prompt_tokens + usage.completion_tokens, outcome.limits[0])
        elif usage.prompt_tokens:
            self._limiter.answered(outcome.permit, usage.prompt_tokens, usage.completion_tokens)
        self._reported.set()


@dataclass
class Outcome:
    """What became of one request. The engine fills it in, and the rate limiter learns from it."""

    permit: Turn | None
    usage: Usage = field(default_factory=Usage)
    is_refused: bool = False
    wait: float | None = None
    limits: tuple[float | None, float | None] = (None, None)
    sent_at: float = field(default_factory=time.time)  # by the clock that nodes share


class Pacer:
    """One replica's access to the job's rate limiter, whose actor the first replica that meets a limit starts.

    Until there is a sign of a limit it asks no one, which spares each request two calls.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._is_limited = bool(limits.requests_per_minute or limits.tokens_per_minute)
        self._shared: Any = None
        self._queue = asyncio.Lock()
        self._burst = asyncio.Semaphore(_INITIAL_BURST)
        self._requests = 0

    @asynccontextmanager
    async def acquire(self, size: Size) -> AsyncIterator[Outcome]:
        """Wait for a permit, and report the request's outcome when the block ends."""
        loop = asyncio.get_running_loop()
        is_in_burst = True

        def leave_burst() -> None:
            nonlocal is_in_burst
            if is_in_burst:
                is_in_burst = False
                self._burst.release()

        await self._burst.acquire()
        self._requests += 1
        if self._requests % _REQUESTS_PER_BURST_INCREASE == 0:
            self._burst.release()
        try:
            if self._is_limited:
                async with self._queue:  # so that a job which has ended leaves no queue behind
                    outcome = Outcome(await self._call("acquire", size))
            else:
                outcome = Outcome(None)
            timer = loop.call_later(_REPLY_SECONDS, leave_burst)
            try:
                yield outcome
            finally:
                timer.cancel()
                await self._report(outcome)
        finally:
            leave_burst()

    async def _report(self, outcome: Outcome) -> None:
        self._is_limited |= outcome.is_refused or any(outcome.limits)
        if self._is_limited:
            await self._call("report", outcome)

    async def _call(self, method: str, argument: object) -> Any:
        """Call the job's rate limiter, in this process or in its actor, which is started again if it has died."""
        if not self._limits.is_shared:
            self._shared = self._shared or _SharedRateLimiter(self._limits)
            return await getattr(self._shared, method)(argument)
        for losses in range(_MAX_ACTOR_LOSSES + 1):
            try:
                self._shared = shared = self._shared or self._get_or_start_actor()
                return await getattr(shared, method).remote(argument)
            except (RayError, ValueError):  # it went with the replica that started it
                self._shared = None
                if losses == _MAX_ACTOR_LOSSES:
                    raise
                await asyncio.sleep(2**losses * _POLL_SECONDS)

    def _get_or_start_actor(self) -> Any:
        kind = ray.remote(num_cpus=0, scheduling_strategy="DEFAULT", max_concurrency=100_000)(_SharedRateLimiter)
        return kind.options(name=self._limits.name, get_if_exists=True).remote(self._limits)
