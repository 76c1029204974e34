"""The one retry policy for stores: which failures are transient, and for how long they are retried."""

import errno
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import tenacity

from raybatch.errors import Refused, describe
from raybatch.storage.locations import FileSystem, is_local, is_s3

log = logging.getLogger(__name__)

PATIENCE_VARIABLE = "RAYBATCH_STORE_PATIENCE"
_JOB_SECONDS = 900
_FIRST_CONTACT_SECONDS = 75  # the address may be wrong, and no GPU is held yet
_BRIEF_SECONDS = 8  # for commands that only look, and after a signal
_SHARE_FOR_CREDENTIALS = 0.1  # of those times, since a machine's role may falter, but there may also be none
_QUIET_SECONDS = 2
_LINE_SECONDS = 30
_TRANSIENT_STATUSES = (408, 409, 429)
_TRANSIENT_CODES = ("RequestTimeout", "IncompleteBody", "BadDigest", "XAmzContentSHA256Mismatch", "InternalError")
_TRANSIENT_ERRNOS = (errno.EIO, errno.EBUSY, errno.EAGAIN, errno.ENETUNREACH, errno.EHOSTUNREACH)

_Result = TypeVar("_Result")
_patience: dict[object, float] = {}  # the retry time of each open block in this process; the longest applies
_last_line = -float("inf")


class Outage(OSError):
    """A store kept failing until the retries ran out."""


def _job_seconds() -> float:
    try:
        return float(os.environ.get(PATIENCE_VARIABLE) or _JOB_SECONDS)
    except ValueError:
        raise Refused(f"{PATIENCE_VARIABLE} must be a number of seconds.") from None


@contextmanager
def _retrying_for(seconds: float) -> Iterator[None]:
    _patience[key := object()] = seconds
    try:
        yield
    finally:
        del _patience[key]


def at_first_contact() -> AbstractContextManager[None]:
    """Retry briefly within the block, as suits a job's start, when the store's address may be wrong."""
    return _retrying_for(min(_FIRST_CONTACT_SECONDS, _job_seconds()))


def outlasting_outages() -> AbstractContextManager[None]:
    """Retry within the block for as long as a running job waits for a store."""
    return _retrying_for(_job_seconds())


def hurry() -> None:
    """Cut all retries short, since a process that was told to stop has only seconds left."""
    _patience.update({key: min(seconds, _BRIEF_SECONDS) for key, seconds in _patience.copy().items()})


def _seconds() -> float:
    return max(_patience.copy().values(), default=_BRIEF_SECONDS)


def patiently(fs: FileSystem, call: Callable[[], _Result]) -> _Result:
    """Return the result of `call`, retrying transient errors. It must be safe to repeat, also if it took effect."""
    if is_local(fs):
        return call()
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(may_pass),
        wait=tenacity.wait_random_exponential(0.2, max=8),
        stop=_is_out_of_time,
        before_sleep=_log_retry,
        retry_error_callback=_give_up,
    )
    return retrying(lambda: _renewing_credentials(fs, call))


def _renewing_credentials(fs: FileSystem, call: Callable[[], _Result]) -> _Result:
    """Make the call. An S3 client that began without credentials never asks again, so the next try gets a new one."""
    try:
        return call()
    except Exception as error:
        if is_s3(fs) and _lacks_credentials(error):
            fs.connect(refresh=True)
        raise


def _lacks_credentials(error: BaseException | None) -> bool:
    from botocore import exceptions

    return isinstance(error, exceptions.NoCredentialsError | exceptions.CredentialRetrievalError)


def _seconds_for(state: tenacity.RetryCallState) -> float:
    """Return how long the last error is waited out."""
    error = state.outcome.exception() if state.outcome else None
    return _seconds() * (_SHARE_FOR_CREDENTIALS if _lacks_credentials(error) else 1)


def _is_out_of_time(state: tenacity.RetryCallState) -> bool:
    return state.attempt_number > 1 and (state.seconds_since_start or 0) >= _seconds_for(state)


def _cause(state: tenacity.RetryCallState) -> str:
    error: Any = state.outcome and state.outcome.exception()
    status = status_of(error)
    return (f"HTTP {status}, " if status else "") + describe(error, 200)


def _log_retry(state: tenacity.RetryCallState) -> None:
    global _last_line
    waited = state.seconds_since_start or 0
    now = time.monotonic()
    if waited >= _QUIET_SECONDS and now - _last_line >= _LINE_SECONDS and _seconds() > _BRIEF_SECONDS:
        _last_line = now
        left = _seconds_for(state) - waited
        log.warning("The store is not answering (%s). Waiting, and trying again for up to %.0f s.", _cause(state), left)


def _give_up(state: tenacity.RetryCallState) -> None:
    if state.outcome and _lacks_credentials(state.outcome.exception()):
        raise Outage(f"no credentials were found in {state.seconds_since_start:.0f} s ({_cause(state)})")
    raise Outage(f"the store has failed for {state.seconds_since_start:.0f} s ({_cause(state)})")


def _s3_status_and_code(error: BaseException) -> tuple[int | None, str | None]:
    """Return S3's status and code. s3fs raises an OSError of its own, with botocore's behind it."""
    for each in (error, error.__cause__ or error.__context__):
        if isinstance(reply := getattr(each, "response", None), dict) and "Error" in reply:
            return reply.get("ResponseMetadata", {}).get("HTTPStatusCode"), reply["Error"].get("Code")
    return None, None


def status_of(error: BaseException) -> int | None:
    """Return the HTTP status behind an error from S3, if there is one."""
    return _s3_status_and_code(error)[0]


def may_pass(error: BaseException) -> bool:
    """Return whether an error from a store is worth a retry."""
    import aiohttp
    from botocore import exceptions, parsers

    if isinstance(error, Outage | FileExistsError | FileNotFoundError) or "CERTIFICATE_VERIFY_FAILED" in str(error):
        return False
    if _lacks_credentials(error):
        return bool(_patience)  # only a job waits, since the machine that submits one often has no keys
    status, code = _s3_status_and_code(error)
    hub_status = getattr(getattr(error, "response", None), "status_code", None)
    if status := status or getattr(error, "status", None) or hub_status:
        return (status >= 500 and status != 501) or status in _TRANSIENT_STATUSES or code in _TRANSIENT_CODES
    botocore_errors = (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError)
    network_errors = (ConnectionError, TimeoutError, aiohttp.ClientError, parsers.ResponseParserError, *botocore_errors)
    is_httpx_error = any(kind.__name__ == "TransportError" for kind in type(error).__mro__)  # under either of its names
    return is_httpx_error or isinstance(error, network_errors) or getattr(error, "errno", None) in _TRANSIENT_ERRNOS
