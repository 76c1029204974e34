"""Opens the file system behind a path or a URL, and holds the one retry policy for its calls."""

import errno
import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeAlias, TypeVar

import fsspec
import tenacity
from fsspec.asyn import sync
from fsspec.implementations.local import LocalFileSystem

from raybatch.datatypes import Fields
from raybatch.errors import Refused, describe, refusing

log = logging.getLogger(__name__)

FileSystem: TypeAlias = fsspec.AbstractFileSystem

_S3_KEYS = {"key": "AWS_ACCESS_KEY_ID", "secret": "AWS_SECRET_ACCESS_KEY", "token": "AWS_SESSION_TOKEN"}
# Google's and Azure's file systems keep a listing for ever, and so would miss what another process writes.
_CACHING_LISTINGS = ("gs://", "gcs://", "az://", "abfs://", "abfss://")
_CHECKSUM_SETTINGS = ("request_checksum_calculation", "response_checksum_validation")


def locate(url: str) -> tuple[FileSystem, str]:
    """Return the file system of a path or URL, and the absolute path within it."""
    if "://" not in url:
        return LocalFileSystem(), os.path.abspath(url)
    with refusing(f"Cannot open {url}", ImportError, ValueError):
        fs, path = fsspec.url_to_fs(url, **_options(url))
    if is_s3(fs):
        fs.retries = 1  # s3fs's own tries, like botocore's, would multiply with ours and hide an outage for minutes
    return fs, path.rstrip("/")


def _options(url: str) -> Fields:
    if url.startswith("hf://"):  # its library reads the variable only as it is imported
        return {"endpoint": os.environ.get("HF_ENDPOINT", "").rstrip("/") or None}
    if url.startswith(_CACHING_LISTINGS):
        return {"use_listings_cache": False}
    return _s3_options() if url.startswith(("s3://", "s3a://")) else {}


def _s3_options() -> Fields:
    # Older Ceph, NooBaa and MinIO reject the checksums that botocore adds unasked.
    config: Fields = {
        name: os.environ.get(f"AWS_{name.upper()}", "when_required").lower() for name in _CHECKSUM_SETTINGS
    }
    config["retries"] = {"total_max_attempts": 1}
    config |= fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
    # Another driver may write at any time, so a listing is never reused.
    options = {"use_listings_cache": False, "default_block_size": 8 << 20, "config_kwargs": config}
    # fsspec reuses a client whose options are the same, and it would keep keys that have since changed.
    options |= {name: os.environ[variable] for name, variable in _S3_KEYS.items() if os.environ.get(variable)}
    return options | ({"endpoint_url": endpoint} if (endpoint := s3_endpoint(os.environ)) else {})


def s3_endpoint(variables: Mapping[str, str]) -> str | None:
    """Return the S3 endpoint that these environment variables name, if any."""
    # The last name is the one that OpenShift AI's connections set, at times without a scheme.
    for name in ("FSSPEC_S3_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_S3_ENDPOINT"):
        if value := variables.get(name, "").strip().rstrip("/"):
            return value if "://" in value else f"https://{value}"
    return None


def is_local(fs: FileSystem) -> bool:
    return isinstance(fs, LocalFileSystem)


def is_s3(fs: FileSystem) -> bool:
    return bool(fs.protocol == ("s3", "s3a"))


def url_of(fs: FileSystem, path: str) -> str:
    return path if is_local(fs) else str(fs.unstrip_protocol(path))


RETRY_SECONDS_VARIABLE = "RAYBATCH_STORE_PATIENCE"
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
_retry_seconds: dict[object, float] = {}  # the retry time of each open block in this process; the longest applies
_last_line = -float("inf")


class Outage(OSError):
    """A store kept failing until the retries ran out."""


def _job_seconds() -> float:
    try:
        return float(os.environ.get(RETRY_SECONDS_VARIABLE) or _JOB_SECONDS)
    except ValueError:
        raise Refused(f"{RETRY_SECONDS_VARIABLE} must be a number of seconds.") from None


@contextmanager
def _retrying_for(seconds: float) -> Iterator[None]:
    _retry_seconds[key := object()] = seconds
    try:
        yield
    finally:
        del _retry_seconds[key]


def startup_retries() -> AbstractContextManager[None]:
    """Retry briefly within the block, as suits a job's start, when the store's address may be wrong."""
    return _retrying_for(min(_FIRST_CONTACT_SECONDS, _job_seconds()))


def job_retries() -> AbstractContextManager[None]:
    """Retry within the block for as long as a running job waits for a store."""
    return _retrying_for(_job_seconds())


def shorten_retries() -> None:
    """Cut all retries short, since a process that was told to stop has only seconds left."""
    _retry_seconds.update({key: min(seconds, _BRIEF_SECONDS) for key, seconds in _retry_seconds.copy().items()})


def _current_retry_seconds() -> float:
    return max(_retry_seconds.copy().values(), default=_BRIEF_SECONDS)


def with_retries(fs: FileSystem, call: Callable[[], _Result]) -> _Result:
    """Return the result of `call`, retrying transient errors. It must be safe to repeat, also if it took effect."""
    if is_local(fs):
        return call()
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_transient),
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
    return _current_retry_seconds() * (_SHARE_FOR_CREDENTIALS if _lacks_credentials(error) else 1)


def _is_out_of_time(state: tenacity.RetryCallState) -> bool:
    return state.attempt_number > 1 and (state.seconds_since_start or 0) >= _seconds_for(state)


def _cause(state: tenacity.RetryCallState) -> str:
    error: Any = state.outcome and state.outcome.exception()
    status = http_status_of(error)
    return (f"HTTP {status}, " if status else "") + describe(error, 200)


def _log_retry(state: tenacity.RetryCallState) -> None:
    global _last_line
    waited = state.seconds_since_start or 0
    now = time.monotonic()
    if waited >= _QUIET_SECONDS and now - _last_line >= _LINE_SECONDS and _current_retry_seconds() > _BRIEF_SECONDS:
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


def http_status_of(error: BaseException) -> int | None:
    """Return the HTTP status behind an error from S3, if there is one."""
    return _s3_status_and_code(error)[0]


def is_transient(error: BaseException) -> bool:
    """Return whether an error from a store is worth a retry."""
    import aiohttp
    from botocore import exceptions, parsers

    if isinstance(error, Outage | FileExistsError | FileNotFoundError) or "CERTIFICATE_VERIFY_FAILED" in str(error):
        return False
    if _lacks_credentials(error):
        return bool(_retry_seconds)  # only a job waits, since the machine that submits one often has no keys
    status, code = _s3_status_and_code(error)
    hub_status = getattr(getattr(error, "response", None), "status_code", None)
    if status := status or getattr(error, "status", None) or hub_status:
        return (status >= 500 and status != 501) or status in _TRANSIENT_STATUSES or code in _TRANSIENT_CODES
    botocore_errors = (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError)
    network_errors = (ConnectionError, TimeoutError, aiohttp.ClientError, parsers.ResponseParserError, *botocore_errors)
    is_httpx_error = any(kind.__name__ == "TransportError" for kind in type(error).__mro__)  # under either of its names
    return is_httpx_error or isinstance(error, network_errors) or getattr(error, "errno", None) in _TRANSIENT_ERRNOS


def bucket_region(fs: FileSystem, path: str) -> str | None:
    """Return the region of the path's bucket, or None if the store names none."""
    if not is_s3(fs):
        return None
    try:
        reply = with_retries(fs, lambda: fs.call_s3("head_bucket", Bucket=path.partition("/")[0]))
    except Outage:
        raise
    except OSError as error:  # S3 names the region also to those whose rights cover only a prefix
        reply = getattr(error.__cause__, "response", {})
    region: str | None = reply.get("ResponseMetadata", {}).get("HTTPHeaders", {}).get("x-amz-bucket-region")
    return region


def s3_credentials(fs: FileSystem) -> Any:
    """Return the access key, secret key and token that a file system has used, or None if it signs nothing."""

    from botocore.credentials import ReadOnlyCredentials

    async def current() -> Any:
        found = await fs.session.get_credentials()
        return await found.get_frozen_credentials()

    if fs.anon:
        return None
    if fs.key:
        return ReadOnlyCredentials(fs.key, fs.secret, fs.token)
    return with_retries(fs, lambda: sync(fs.loop, current))
