"""Micro-batches of work for one thread."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Generic, TypeVar

_Argument = TypeVar("_Argument")
_Result = TypeVar("_Result")
_MAX_VALUES = 256
_MAX_CHARACTERS = 1 << 20


class Lots(Generic[_Argument, _Result]):
    """Hands one thread the values that came while it was busy, in their order and in a single call.

    `work` returns a result or an exception for each. A call for each request would cost more than tokenising a short
    one.
    """

    def __init__(self, work: Callable[[list[_Argument]], list[_Result | Exception]], thread: Executor) -> None:
        self._work = work
        self._thread = thread
        self._waiting: deque[tuple[_Argument, int, asyncio.Future[_Result]]] = deque()
        self._draining: asyncio.Task[None] | None = None

    def __call__(self, value: _Argument, characters: int) -> asyncio.Future[_Result]:
        self._waiting.append((value, characters, outcome := asyncio.get_running_loop().create_future()))
        if not self._draining or self._draining.done():
            self._draining = asyncio.create_task(self._drain())
        return outcome

    async def _drain(self) -> None:
        while self._waiting:
            values = list[_Argument]()
            futures = list[asyncio.Future[_Result]]()
            size = 0
            while self._waiting and len(values) < _MAX_VALUES and size < _MAX_CHARACTERS:
                value, characters, future = self._waiting.popleft()
                values.append(value)
                futures.append(future)
                size += characters
            try:
                outcomes = await asyncio.wrap_future(self._thread.submit(self._work, values))
            except Exception as error:
                outcomes = [error] * len(values)
            for future, outcome in zip(futures, outcomes, strict=True):
                if future.done():  # its caller has been cancelled
                    continue
                if isinstance(outcome, Exception):
                    future.set_exception(outcome)
                else:
                    future.set_result(outcome)


def outcome_of(work: Callable[..., _Result], *arguments: object) -> _Result | Exception:
    """Call `work`, and return its result or the exception that it raises."""
    try:
        return work(*arguments)
    except Exception as error:
        return error
