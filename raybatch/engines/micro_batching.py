"""Gathers single requests into micro-batches for a model or a tokenizer that runs in a thread."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from raybatch.errors import RowError, describe

_ARRIVAL_SECONDS = 0.01
_MAX_ARRIVAL_WAITS = 10  # in multiples of _ARRIVAL_SECONDS


@dataclass(eq=False)
class QueuedRequest:
    """A request that waits for the model's thread. `length` is in tokens, and `outcome` gets its result or error."""

    length: int
    outcome: "Future[Any]" = field(default_factory=Future, kw_only=True)

    def resolve(self, result: Any) -> None:
        """Hand the result, or an exception, to the coroutine that waits for it."""
        with suppress(InvalidStateError):  # whoever asked has gone
            (self.outcome.set_exception if isinstance(result, Exception) else self.outcome.set_result)(result)


_Queued = TypeVar("_Queued", bound=QueuedRequest)


class RequestQueue(Generic[_Queued]):
    """A thread-safe queue of requests, which coroutines fill and the model's thread takes from."""

    def __init__(self) -> None:
        self.requests: list[_Queued] = []
        self.is_closed = False
        self._changed = threading.Condition()

    async def submit(self, requests: list[_Queued]) -> list[Any]:
        """Queue the requests, and return their results."""
        with self._changed:
            self.requests += requests
            self._changed.notify()
        return await asyncio.gather(*(asyncio.wrap_future(each.outcome) for each in requests))

    def close(self) -> None:
        with self._changed:
            self.is_closed = True
            self._changed.notify()

    def wait(self, enough: int) -> None:
        """Block until there is a first request, and then briefly for those that arrive with it."""
        with self._changed:
            self._changed.wait_for(lambda: self.requests or self.is_closed)
            for _ in range(_MAX_ARRIVAL_WAITS):
                before = len(self.requests)
                self._changed.wait_for(lambda: len(self.requests) >= enough, _ARRIVAL_SECONDS)
                if len(self.requests) == before:
                    break

    def take(self, count: int) -> list[_Queued]:
        """Remove and return up to `count` requests, shortest first.

        They are the oldest, so that none starves, and those nearest to it in length.
        """
        with self._changed:
            length = self.requests[0].length if self.requests else 0
            taken = sorted(self.requests, key=lambda each: abs(each.length - length))[:count]
            chosen = set(taken)
            self.requests = [each for each in self.requests if each not in chosen]
        return sorted((each for each in taken if not each.outcome.cancelled()), key=lambda each: each.length)


def group_by_length(requests: list[_Queued], max_tokens: int) -> list[list[_Queued]]:
    """Split requests, given shortest first, into groups that need little padding."""
    groups: list[list[_Queued]] = []
    tokens = 0
    for request in requests:
        padded = request.length * (len(groups[-1]) + 1) if groups else 0
        tokens += request.length
        if not groups or padded > min(max_tokens, 1.1 * tokens + 64):
            groups.append([])
            tokens = request.length
        groups[-1].append(request)
    return groups


@dataclass(eq=False)
class _Input(QueuedRequest):
    """A queued value for `predict`."""

    value: Any


class DynamicBatcher:
    """Gathers single values into batches for `predict`, which runs in a thread of its own.

    A batch that raises is halved until the bad value stands alone.
    """

    def __init__(self, predict: Callable[[list[Any]], list[Any]], batch_size: int, capacity: int) -> None:
        self._predict = predict
        self._batch_size = batch_size
        self._capacity = capacity
        self._waiting: RequestQueue[_Input] = RequestQueue()
        threading.Thread(target=self._run_loop, daemon=True).start()

    async def __call__(self, values: list[Any], length: Callable[[Any], int] = lambda value: 0) -> list[Any]:
        return await self._waiting.submit([_Input(length(value), value) for value in values])

    def close(self) -> None:
        self._waiting.close()

    def _run_loop(self) -> None:
        while not self._waiting.is_closed:
            if len(self._waiting.requests) < self._batch_size:
                self._waiting.wait(self._capacity)
            for group in group_by_length(self._waiting.take(self._batch_size), max_tokens=1 << 16):
                self._predict_batch(group)

    def _predict_batch(self, batch: list[_Input]) -> None:
        """Predict a batch, halving it if it raises, and resolve each of its requests."""
        try:
            outcomes = self._predict([each.value for each in batch])
        except (Exception, SystemExit) as error:
            if "CUDA error" in str(error):  # after which the device fails every row, until a restart
                outcomes = [error] * len(batch)
            elif len(batch) == 1:
                outcomes = [error if isinstance(error, RowError) else RowError(f"The model raised {describe(error)}")]
            else:
                outcomes = None
        if outcomes is None:  # outside the handler, whose traceback would keep the batch's memory
            self._predict_batch(batch[: len(batch) // 2])
            self._predict_batch(batch[len(batch) // 2 :])
        else:
            for each, outcome in zip(batch, outcomes, strict=True):
                each.resolve(outcome)


_Argument = TypeVar("_Argument")
_Result = TypeVar("_Result")
_MAX_VALUES = 256
_MAX_CHARACTERS = 1 << 20


class MicroBatcher(Generic[_Argument, _Result]):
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
        """Run the waiting values in micro-batches, until none is left."""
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


def result_or_exception(work: Callable[..., _Result], *arguments: object) -> _Result | Exception:
    """Call `work`, and return its result or the exception that it raises."""
    try:
        return work(*arguments)
    except Exception as error:
        return error
