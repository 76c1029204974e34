"""What a run shows: raybatch's own messages and one progress bar, in place of Ray's and vLLM's logs."""

import io
import logging
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

from tqdm import tqdm

from raybatch.errors import RaybatchError
from raybatch.runtime.credentials import scrub

_NOISY_LOGGERS = (
    "ray",
    "vllm",
    "transformers",
    "huggingface_hub",
    "torch",
    "s3fs",
    "fsspec",
    "codeflare_sdk",
    "asyncio",
)


class _OnceFilter(logging.Filter):
    """Lets each distinct message through once."""

    def __init__(self) -> None:
        self.seen: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        is_new = record.getMessage() not in self.seen
        self.seen.add(record.getMessage())
        return is_new


notice = logging.getLogger("raybatch.notice")  # for what any replica may find out, and the user needs to hear once
notice.addFilter(_ONCE := _OnceFilter())


def past_notices() -> list[str]:
    """Return the notices that this process has given."""
    return sorted(_ONCE.seen)


class _ProgressBarHandler(logging.Handler):
    """Prints messages above the progress bar, without their secrets."""

    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(scrub(record.getMessage()), file=sys.stderr)


class SharedContext:
    """Wraps a process-wide context manager: the first thread to need it enters it, and the last one exits."""

    def __init__(self, change: Callable[..., AbstractContextManager[None]]) -> None:
        self._change = change
        self._lock = threading.Lock()
        self._users = 0
        self._stack = ExitStack()

    @contextmanager
    def __call__(self, *arguments: object, **options: object) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._stack.enter_context(self._change(*arguments, **options))
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._stack.close()


@contextmanager
def messages(verbose: bool) -> Iterator[None]:
    """Show raybatch's messages in this block, and those of other libraries only if `verbose`."""
    with _own_messages(), nullcontext() if verbose else _quiet_libraries():
        yield


@SharedContext
@contextmanager
def _own_messages() -> Iterator[None]:
    logger = logging.getLogger("raybatch")
    handler = _ProgressBarHandler()
    level = logger.level
    propagate = logger.propagate
    _ONCE.seen.clear()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


@SharedContext
@contextmanager
def _quiet_libraries() -> Iterator[None]:
    make_record = logging.getLogRecordFactory()

    def demoted(name: str, *arguments: object, **keywords: object) -> logging.LogRecord:
        # These libraries set their own levels as they are imported, so a level set here would not last.
        record = make_record(name, *arguments, **keywords)
        if name and name.partition(".")[0] in _NOISY_LOGGERS:
            record.levelno = -1
        return record

    logging.setLogRecordFactory(demoted)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.setLogRecordFactory(make_record)


def exit_status(command: Callable[[], int | None]) -> int:
    """Run a command, print its error if it has one, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a user's text may not suit the terminal's encoding
    try:
        return command() or 0
    except RaybatchError as error:
        print(scrub(str(error)), file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        return 130
