"""The process of a user's program, and its channel to the replica. This module must not import Ray.

The process runs many rows at once in one event loop. It marks in shared memory whose code is running, so that the
replica can tell which row has crashed it or is blocking it.
"""

import asyncio
import gc
import inspect
import itertools
import mmap
import os
import pickle
import socket
import struct
import sys
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from functools import partial
from typing import Any

from raybatch.column_types import to_plain_value
from raybatch.datatypes import Answer, Item, Request, Result, Row
from raybatch.errors import CallFailed, RowError, describe, first_error, user_code_location
from raybatch.pipeline.programs.llm import Llm, LlmSettings
from raybatch.runtime.isolation import WARNING_SECONDS
from raybatch.user_code.pickling import UserCode

# The kinds of message. Each is a tuple that begins with its kind and the number of its row or call.
OPEN, ANSWER, CALL, CANCEL, WAITING, HUNG, DONE = range(7)
MARK_BYTES = 16  # two numbers: the row whose code is running, or 0, and a count of all the turns that rows have had
_LENGTH = struct.Struct("<Q")
_MAX_MESSAGES = 128  # in one write, so that the other side can begin while this one goes on

Message = tuple[Any, ...]
_row_number: ContextVar[int] = ContextVar("row_number", default=0)


class Channel(asyncio.Protocol):
    """Sends and receives messages on a socket. Those of one turn of the event loop travel together."""

    def __init__(self, on_message: Callable[[Message], None]) -> None:
        self._on_message = on_message
        self._loop = asyncio.get_running_loop()
        self._unsent: list[Message] = []
        self._received = bytearray()
        self.closed = self._loop.create_future()

    async def connect(self, descriptor: int) -> None:
        """Use a copy of this socket."""
        own = socket.socket(fileno=os.dup(descriptor))
        self.transport, _ = await self._loop.create_unix_connection(lambda: self, sock=own)

    def send(self, *message: Any) -> None:
        if not self._unsent:
            self._loop.call_soon(self._flush)
        self._unsent.append(message)
        if len(self._unsent) >= _MAX_MESSAGES:
            self._flush()

    def _flush(self) -> None:
        messages, self._unsent = self._unsent, []
        if messages and not self.transport.is_closing():
            data = pickle.dumps(messages, pickle.HIGHEST_PROTOCOL)
            self.transport.write(_LENGTH.pack(len(data)) + data)

    def data_received(self, data: bytes) -> None:
        received = self._received
        received += data
        while len(received) >= _LENGTH.size and len(received) >= (
            end := _LENGTH.size + _LENGTH.unpack_from(received)[0]
        ):
            messages = pickle.loads(received[_LENGTH.size : end])
            del received[:end]
            for message in messages:
                self._on_message(message)

    def connection_lost(self, error: Exception | None) -> None:
        if not self.closed.done():
            self.closed.set_result(None)


def pack_request(request: Request) -> Message:
    """Return a request as a tuple, which pickles several times as fast."""
    return request.messages, None, request.sampling, request.template_kwargs, None, request.adapter, request.values


def pack_result(result: Result) -> Message:
    """Return what a reply needs of a result, as a tuple."""
    answers = [
        (one.text, one.finish_reason, None, one.logprobs, one.tool_calls, one.reasoning) for one in result.answers
    ]
    return answers, result.prompt_tokens, result.completion_tokens, 0, None, result.prediction, result.truncated


def load(code: UserCode, settings: LlmSettings | None, mark_file: str, max_rows: int) -> Callable[[object], None]:
    """Load the program, and return the function that serves rows until the replica has gone."""
    function = code.load()
    gc.freeze()  # so that the collections which the rows cause pass over the imported modules
    gc.set_threshold(10_000)
    with open(mark_file, "r+b") as file:
        mark = memoryview(mmap.mmap(file.fileno(), MARK_BYTES)).cast("q")
    return lambda _: asyncio.run(_Server(function, settings, code.timeout, mark, max_rows).serve())


class _Marking(Coroutine[Any, Any, Any]):
    """Wraps a task's coroutine, and marks its row for as long as its code runs."""

    def __init__(self, inner: Coroutine[Any, Any, Any], mark: memoryview) -> None:
        self._inner = inner
        self._mark = mark

    def send(self, value: Any) -> Any:
        mark = self._mark
        mark[0] = _row_number.get()
        mark[1] += 1
        try:
            return self._inner.send(value)
        finally:
            mark[0] = 0

    def throw(self, *error: Any) -> Any:
        mark = self._mark
        mark[0] = _row_number.get()
        mark[1] += 1
        try:
            return self._inner.throw(*error)
        finally:
            mark[0] = 0

    def close(self) -> None:
        self._inner.close()

    def __await__(self) -> Generator[Any, Any, Any]:
        return self._inner.__await__()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)


class _Row:
    """A row that the program is working on."""

    __slots__ = ("calls", "idle_since", "number", "task", "threads", "timed_out_in", "warning_at")

    def __init__(self, number: int, now: float) -> None:
        self.number = number
        self.calls: set[int] = set()  # that wait for an answer
        self.threads: set[Future[Any]] = set()  # its unfinished work in other threads
        self.idle_since = now  # when its last call was answered
        self.warning_at = WARNING_SECONDS
        self.timed_out_in = ""
        self.task: asyncio.Task[None]


class _Threads(ThreadPoolExecutor):
    """The executor of `asyncio.to_thread`, which notes each row's work."""

    def __init__(self, rows: dict[int, _Row]) -> None:
        super().__init__()
        self._rows = rows

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Future[Any]:
        work = super().submit(function, *arguments, **named)
        if row := self._rows.get(_row_number.get()):
            row.threads.add(work)
            work.add_done_callback(row.threads.discard)
        return work


class _Server:
    """Runs the program on each row that the replica opens, and passes its calls on."""

    def __init__(
        self,
        function: Callable[..., Any],
        settings: LlmSettings | None,
        timeout: float | None,
        mark: memoryview,
        max_rows: int,
    ) -> None:
        self._function = function
        self._settings = settings
        self._timeout = timeout
        self._mark = mark
        self._max_rows = max_rows
        self._rows: dict[int, _Row] = {}
        self._calls: dict[int, asyncio.Future[Any]] = {}
        self._call_numbers = itertools.count()

    async def serve(self) -> None:
        self._loop = loop = asyncio.get_running_loop()
        self._channel = Channel(self._on_message)
        await self._channel.connect(int(sys.argv[1]))
        loop.set_task_factory(self._new_task)
        loop.set_default_executor(_Threads(self._rows))
        interval = min(1, (self._timeout or 4) / 4)
        while not self._channel.closed.done():
            await asyncio.wait([self._channel.closed], timeout=interval)
            self._check_idle_rows()
        os._exit(0)

    def _new_task(self, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
        return asyncio.Task(_Marking(coroutine, self._mark), loop=loop, **options)

    def _on_message(self, message: Message) -> None:
        kind, number, value = message
        if kind == OPEN:
            row = self._rows[number] = _Row(number, self._loop.time())
            row.task = self._loop.create_task(self._run(row, *value))
        elif kind == CANCEL:
            if given_up := self._rows.pop(number, None):
                given_up.task.cancel()
        elif (waiting := self._calls.pop(number, None)) and not waiting.done():
            waiting.set_result(value)

    async def _run(self, row: _Row, position: int, values: Row, folder: str) -> None:
        """Run the program on one row, and send its output rows or its error."""
        _row_number.set(row.number)
        self._mark[0] = row.number
        outcome: list[Row] | str
        try:
            if self._settings:
                item = Item(position, dict(values), folder=folder)
                returned = self._function(values, Llm(self._settings, item, partial(self._ask, row)))
            else:
                returned = self._function(values)
            outcome = self._as_rows(await returned if inspect.isawaitable(returned) else returned)
        except BaseException as error:
            outcome = _error_of(error)
        if row.timed_out_in:
            outcome = f"program timed out after {self._timeout:g} s (--row-timeout), {row.timed_out_in}."
        if self._rows.pop(row.number, None):
            if row.timed_out_in and row.threads:  # which only the end of the process can stop
                self._channel.send(HUNG, row.number)
            self._channel.send(DONE, row.number, outcome)
        for number in row.calls:  # as the others of a gather that has failed, which nothing will answer
            if waiting := self._calls.pop(number, None):
                waiting.cancel()

    def _as_rows(self, returned: object) -> list[Row] | str:
        """Return what the program has returned as plain rows, or else what is wrong with it."""
        rows = [] if returned is None else [returned] if isinstance(returned, dict) else returned
        if not isinstance(rows, list | tuple):
            return f"program must return a dict, a list of dicts or None, not {type(rows).__name__}."
        if len(rows) > self._max_rows:
            return f"program returned {len(rows):,} rows, and the limit is {self._max_rows:,}."
        for each in rows:
            if not isinstance(each, dict):
                return f"program must return a list of dicts, and its list holds a {type(each).__name__}."
        try:
            return list(map(to_plain_value, rows))
        except RowError as error:
            return f"In what program returned, {error}."

    async def _ask(self, row: _Row, request: Request) -> Result:
        number = next(self._call_numbers)
        answer = self._calls[number] = self._loop.create_future()
        self._channel.send(CALL, row.number, number, pack_request(request))
        row.calls.add(number)
        try:
            outcome = await answer
        except asyncio.CancelledError:
            self._calls.pop(number, None)
            self._channel.send(CANCEL, row.number, number)
            raise
        finally:
            row.calls.remove(number)
            row.idle_since = self._loop.time()
        if isinstance(outcome, str):
            raise RowError(outcome)
        answers, *others = outcome
        return Result([Answer(*each) for each in answers], *others)

    def _check_idle_rows(self) -> None:
        """Warn of the rows that have long awaited something other than a call, and end those past the timeout."""
        now = self._loop.time()
        for row in [row for row in self._rows.values() if not row.calls]:
            if (work := list(row.threads)) and not any(each.running() for each in work):
                row.idle_since = now  # it waits for other rows' threads
            idle = now - row.idle_since
            if idle > (self._timeout or float("inf")) and (location := _awaiting_in(row.task)):
                row.timed_out_in = location
                row.task.cancel()
            elif idle > row.warning_at and (location := _awaiting_in(row.task)):
                self._channel.send(WAITING, row.number, row.warning_at, location)
                row.warning_at *= 2


def _awaiting_in(task: asyncio.Task[None]) -> str:
    """Return where in the program a task is waiting, or nothing if it has not begun."""
    inner = getattr(task.get_coro(), "cr_await", None)
    if frame := getattr(inner, "cr_frame", None):
        return f'in File "{frame.f_code.co_filename}", line {frame.f_lineno} in {frame.f_code.co_name}'
    return ""


def _error_of(error: BaseException) -> str:
    """Return a row's error for an exception of its program. A failed call's is that of the call."""
    error = first_error(error)
    if isinstance(error, CallFailed):
        return error.as_row_error()
    return f"program raised {describe(error)}{user_code_location(error)}"
