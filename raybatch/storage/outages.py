"""The one retry policy for stores: which failures pass, and how long they are waited out."""

import errno
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import tenacity

from raybatch.errors import Refused, describe
from raybatch.storage.locations import FileSystem, is_local

log = logging.getLogger(__name__)

PATIENCE_VARIABLE = "RAYBATCH_STORE_PATIENCE"
_JOB_SECONDS = 900
_FIRST_CONTACT_SECONDS = 75  # the address may be wrong, and no GPU is held yet
_BRIEF_SECONDS = 8  # for commands that only look, and after a signal
_QUIET_SECONDS, _LINE_SECONDS = 2, 30
_PASSING_STATUSES = (408, 409, 429)
_PASSING_CODES = ("RequestTimeout", "IncompleteBody", "BadDigest", "XAmzContentSHA256Mismatch", "InternalError")
_PASSING_ERRNOS = (errno.EIO, errno.EBUSY, errno.EAGAIN, errno.ENETUNREACH, errno.EHOSTUNREACH)

_Result = TypeVar("_Result")
_patience: dict[object, float] = {}  # of all that is under way in this process, of which the longest holds
_last_line = -float("inf")


class Outage(OSError):
    """A store failed for longer than it is waited for."""


def _job_seconds() -> float:
    try:
        return float(os.environ.get(PATIENCE_VARIABLE) or _JOB_SECONDS)
    except ValueError:
        raise Refused(f"{PATIENCE_VARIABLE} must be a number of seconds.") from None


@contextmanager
def _waiting(seconds: float) -> Iterator[None]:
    _patience[key := object()] = seconds
    try:
        yield
    finally:
        del _patience[key]


def at_first_contact() -> AbstractContextManager[None]:
    return _waiting(min(_FIRST_CONTACT_SECONDS, _job_seconds()))


def outlasting_outages() -> AbstractContextManager[None]:
    return _waiting(_job_seconds())


def hurry() -> None:
    """A process that was told to stop has only seconds left."""
    _patience.update({key: min(seconds, _BRIEF_SECONDS) for key, seconds in _patience.copy().items()})


def _seconds() -> float:
    return max(_patience.copy().values(), default=_BRIEF_SECONDS)


def patiently(fs: FileSystem, call: Callable[[], _Result]) -> _Result:
    """Call again while the store falters. `call` must be safe to repeat, also if it took effect."""
    if is_local(fs):
        return call()
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(may_pass),
        wait=tenacity.wait_random_exponential(0.2, max=8),
        stop=lambda state: state.attempt_number > 1 and (state.seconds_since_start or 0) >= _seconds(),
        before_sleep=_announce,
        retry_error_callback=_give_up,
    )
    return retrying(call)


def _cause(state: tenacity.RetryCallState) -> str:
    error: Any = state.outcome and state.outcome.exception()
    status = status_of(error)
    return (f"HTTP {status}, " if status else "") + describe(error, 200)


def _announce(state: tenacity.RetryCallState) -> None:
    global _last_line
    waited, now = state.seconds_since_start or 0, time.monotonic()
    if waited >= _QUIET_SECONDS and now - _last_line >= _LINE_SECONDS and _seconds() > _BRIEF_SECONDS:
        _last_line = now
        left = _seconds() - waited
        log.warning("The store is not answering (%s). Waiting, and trying again for up to %.0f s.", _cause(state), left)


def _give_up(state: tenacity.RetryCallState) -> None:
    raise Outage(f"the store has failed for {state.seconds_since_start:.0f} s ({_cause(state)})")


def _reply_in(error: BaseException) -> tuple[int | None, str | None]:
    """S3's status and code. s3fs raises an OSError of its own, with botocore's behind it."""
    for each in (error, error.__cause__ or error.__context__):
        if isinstance(reply := getattr(each, "response", None), dict) and "Error" in reply:
            return reply.get("ResponseMetadata", {}).get("HTTPStatusCode"), reply["Error"].get("Code")
    return None, None


def status_of(error: BaseException) -> int | None:
    return _reply_in(error)[0]


def may_pass(error: BaseException) -> bool:
    import aiohttp
    from botocore import exceptions, parsers

    if isinstance(error, Outage | FileExistsError | FileNotFoundError) or "CERTIFICATE_VERIFY_FAILED" in str(error):
        return False
    status, code = _reply_in(error)
    of_the_hub = getattr(getattr(error, "response", None), "status_code", None)
    if status := status or getattr(error, "status", None) or of_the_hub:
        return (status >= 500 and status != 501) or status in _PASSING_STATUSES or code in _PASSING_CODES
    of_botocore = (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError)
    of_the_network = (ConnectionError, TimeoutError, aiohttp.ClientError, parsers.ResponseParserError, *of_botocore)
    is_of_httpx = any(kind.__name__ == "TransportError" for kind in type(error).__mro__)  # under either of its names
    return is_of_httpx or isinstance(error, of_the_network) or getattr(error, "errno", None) in _PASSING_ERRNOS
