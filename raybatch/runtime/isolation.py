"""Runs the user's code, or a parser, in a process of its own, so that a crash or a hang costs one row, and names it.

The worker that starts the process keeps its engine, its rows and their answers.
"""

import copy
import faulthandler
import logging
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

from raybatch.errors import JobFailed, RowError, describe

log = logging.getLogger(__name__)

WARNING_SECONDS = 60
_NAMESPACE = "RAYBATCH_RAY_NAMESPACE"
_EXIT_CAUSE_MARK = b"Ended by: "
_FIRST_FRAME = "line 1 in <module>"
_CHILD = "import sys; sys.path[:] = sys.argv[3:]; from raybatch.runtime.isolation import serve; serve()"

Start = Callable[[], Callable[[Any], Any]]  # called in the process, and gives the function to call for each value


class CallLost(RowError):
    """A call crashed its process, or was stopped for taking too long."""

    is_crash = True


class SubprocessCaller:
    """Calls a function in a child process, for one thread at a time. `timeout` is for each call.

    If the first `max_crashes` values all crash, the fault is the code's and not theirs, and the job fails.
    """

    def __init__(self, name: str, timeout: float | None, max_crashes: float) -> None:
        self._name = name
        self._timeout = timeout
        self._max_crashes = self._crashes_left = max_crashes
        self._process: ChildProcess | None = None
        self._started: Start | None = None
        self._is_aborted = False

    def map(self, start: Start, values: Sequence[Any], label: Callable[[Any], str]) -> Iterator[Any]:
        """Yield each value's result, or a CallLost. A crash may be chance, so that value gets a second try."""
        index = 0
        crashed_at = None
        while index < len(values):
            try:
                for result in self.attempt(start, values[index:], label):
                    index += 1
                    yield result
            except CallLost as loss:
                if loss.is_crash and crashed_at != index:
                    crashed_at = index
                    continue
                self._crashes_left -= loss.is_crash
                if not self._crashes_left:
                    raise JobFailed(
                        f"A process kept dying, at each of the first {self._max_crashes} rows; "
                        f"--max-error-rate 1 goes on regardless. At {label(values[index])}, {loss}"
                    ) from None
                index += 1
                yield loss

    def attempt(self, start: Start, values: Sequence[Any], label: Callable[[Any], str]) -> Iterator[Any]:
        """Yield each value's result, in one try. Raise CallLost for the first value that has none."""
        process = self.ready(start)
        left = len(values)
        try:
            process.send(list(values))
            for value in values:
                result = self._receive(process, value, label)
                left = left - 1
                self._crashes_left = float("inf")
                yield result
        finally:
            if left:  # its later results must not be taken for those of other values
                self.close()

    def ready(self, start: Start) -> "ChildProcess":
        """Return a live process that has loaded this function."""
        if self._is_aborted:
            raise JobFailed(f"{self._name} has been stopped.")
        if self._process is None or not self._process.is_alive:
            self._process = ChildProcess()
            self._started = None
        if self._started is not start:
            self._process.send(start)
            try:
                problem = self._process.receive()
            except EOFError:
                problem = RuntimeError(
                    f"{self._name} crashed its process as it was loaded ({self._process.exit_cause()})"
                )
            if problem:
                self.close()
                raise problem
            self._started = start
        return self._process

    def _receive(self, process: "ChildProcess", value: Any, label: Callable[[Any], str]) -> Any:
        """Wait for one value's result, with a warning from time to time. Raise CallLost at a crash or a timeout."""
        begun = time.monotonic()
        warning_at = WARNING_SECONDS
        limit = self._timeout or float("inf")
        while not process.poll(min(warning_at, limit) - (time.monotonic() - begun)):
            if limit <= warning_at:
                loss = CallLost(f"{self._name} timed out after {limit:g} s (--row-timeout), {process.stack()}.")
                loss.is_crash = False
                raise loss
            advice = "" if self._timeout else " --row-timeout makes such a row an error."
            location = f"{label(value)} for {warning_at} s, {process.stack()}"
            log.warning("%s has been at %s.%s", self._name, location, advice)
            warning_at *= 2
        try:
            return process.receive()
        except EOFError:
            raise CallLost(f"{self._name} crashed its process ({process.exit_cause()}).") from None

    def close(self) -> None:
        if self._process:
            self._process.end()
        self._process = None

    def abort(self) -> None:
        """End the process for good, from any thread. A `map` that is under way raises."""
        self._is_aborted = True
        self.close()


class InProcessCaller(SubprocessCaller):
    """Calls the function in this process, for code that asks Ray about the worker that it runs in."""

    def ready(self, start: Start) -> Any:
        if self._started is not start:
            self._function = start()
            self._started = start
        return self._function

    def attempt(self, start: Start, values: Sequence[Any], label: Callable[[Any], str]) -> Iterator[Any]:
        return map(self.ready(start), map(copy.deepcopy, values))


class ChildProcess:
    """The child process, with its connection and the file to which it dumps its stack."""

    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        self._stacks = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        with theirs:
            descriptors = (theirs.fileno(), self._stacks.fileno())
            words = [sys.executable, "-c", _CHILD, *map(str, descriptors), *sys.path]
            self._child = subprocess.Popen(words, stdin=subprocess.PIPE, pass_fds=descriptors, env=_environment())
        self._connection = Connection(ours.detach())
        self._poll = select.poll()
        self._poll.register(self._connection, select.POLLIN)
        self.end = weakref.finalize(self, _end, self._child, self._stacks)

    @property
    def is_alive(self) -> bool:
        return self._child.poll() is None

    def fileno(self) -> int:
        """Return the descriptor of this side of its socket."""
        return self._connection.fileno()

    def send(self, value: Any) -> None:
        try:
            self._connection.send_bytes(pickle.dumps(value, pickle.HIGHEST_PROTOCOL))
        except OSError:  # it has died, which the next receive finds
            self._child.kill()

    def poll(self, seconds: float) -> bool:
        """True once it has a result or has died, within these seconds. A fork of it may keep the socket open."""
        deadline = time.monotonic() + seconds
        while not self._poll.poll(1000 * max(0, min(1, deadline - time.monotonic()))) and self.is_alive:
            if time.monotonic() >= deadline:
                return False
        return True

    def receive(self) -> Any:
        """Wait for the child's next message. Raise EOFError if it has died."""
        self.poll(float("inf"))
        try:
            if self._poll.poll(0):
                return pickle.loads(self._connection.recv_bytes())
        except OSError:
            pass
        raise EOFError

    def exit_cause(self) -> str:
        """Return why the process has ended."""
        try:
            status = self._child.wait(10)
        except subprocess.TimeoutExpired:
            return "it closed its connection"
        if status >= 0:
            return self._dump().partition(_EXIT_CAUSE_MARK)[2].decode(errors="replace") or f"exit status {status}"
        cause = {signal.SIGKILL: "SIGKILL, as when memory runs out"}.get(-status, signal.Signals(-status).name)  # type: ignore[call-overload]
        return f"{cause}, {frames}" if (frames := self._frames()) else str(cause)

    def stack(self) -> str:
        """Return where the process is now.

        That comes from a signal handler in C, and so also while a regular expression holds the interpreter.
        """
        self._stacks.truncate(0)
        self._child.send_signal(signal.SIGUSR1)
        deadline = time.monotonic() + 2
        while b" in serve" not in self._dump() and time.monotonic() < deadline:
            time.sleep(0.02)
        return self._frames() or "with no stack to show"

    def _dump(self) -> bytes:
        return os.pread(self._stacks.fileno(), 1 << 16, 0)

    def _frames(self) -> str:
        lines = [line.strip() for line in self._dump().decode(errors="replace").splitlines() if "  File " in line]
        own = os.path.dirname(os.path.dirname(__file__))
        hidden = (f'"{own}{os.sep}', f"{os.sep}asyncio{os.sep}")
        frames = [line for line in lines if not (any(map(line.__contains__, hidden)) or line.endswith(_FIRST_FRAME))]
        shown = frames if len(frames) <= 6 else [*frames[:3], "...", *frames[-3:]]
        return "in " + " < ".join(shown) if shown else ""


def _end(child: "subprocess.Popen[bytes]", stacks: Any) -> None:
    with child, stacks:
        child.kill()


def _environment() -> dict[str, str]:
    """Return the child's environment. Code that calls Ray must reach this cluster, and not start one."""
    ray = sys.modules.get("ray")
    if not (ray and ray.is_initialized()):
        return dict(os.environ)
    context = ray.get_runtime_context()
    inherited = {name: value for name, value in os.environ.items() if name not in ("RAY_JOB_ID", "RAY_RAYLET_PID")}
    return inherited | {"RAY_ADDRESS": context.gcs_address, _NAMESPACE: context.namespace}


def join_ray() -> None:
    """Connect to the worker's cluster, for code that uses Ray. Other code is spared the second that this takes."""
    if _NAMESPACE in os.environ:
        import ray

        options = {"ignore_reinit_error": True, "log_to_driver": False, "logging_level": logging.ERROR}
        ray.init(namespace=os.environ[_NAMESPACE], **options)


def serve() -> None:
    """Run the child's loop: load a function, or call it on each value of a list."""
    connection = Connection(int(sys.argv[1]))
    stacks = int(sys.argv[2])
    faulthandler.enable(stacks, all_threads=False)
    faulthandler.register(signal.SIGUSR1, stacks, all_threads=False)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the driver's
    _die_with_the_parent()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    function: Any = None
    while True:
        try:
            message = pickle.loads(connection.recv_bytes())
        except EOFError:
            return
        if isinstance(message, list):
            for value in message:
                try:
                    connection.send_bytes(pickle.dumps(function(value), pickle.HIGHEST_PROTOCOL))
                except BaseException as error:  # it cannot go on, and other threads must not keep it alive
                    traceback.print_exc()
                    os.write(stacks, _EXIT_CAUSE_MARK + describe(error, 200).encode())
                    os._exit(1)
            continue
        try:
            function = message()
            connection.send(None)
        except (Exception, SystemExit) as error:
            connection.send(error if type(error) is JobFailed else RuntimeError(describe(error)))


def _die_with_the_parent() -> None:
    """Have this process end when its parent does.

    The parent's death closes the pipe on our standard input. On Linux the SIGIO of that ends even a process that is
    stuck.
    """
    import fcntl  # here, because a job may be submitted from Windows

    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    threading.Thread(target=lambda: os.read(lifeline, 1) or os._exit(1), daemon=True).start()
