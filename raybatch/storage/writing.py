"""Atomic writes to a disk or an object store: a file appears whole or not at all."""

import base64
import errno
import hashlib
import io
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import IO

from raybatch.storage.filesystems import FileSystem, Outage, http_status_of, is_local, is_s3, is_transient, with_retries
from raybatch.storage.reading import ABSENT, etag_of, info, list_files, stat

TEMPORARY_PREFIX = ".raybatch-tmp-"
_NO_HARD_LINKS = (errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP)
_ONE_REQUEST = {"chunksize": 1 << 31}  # an upload in parts would lose its condition
_MULTIPART_BYTES = 100 << 20  # from which s3fs uploads in parts, and nothing appears before the last

_without_conditions: set[FileSystem] = set()


def rejects_conditions(fs: FileSystem) -> bool:
    """Return whether a store has answered a conditional write with 501, so that `create` is not exclusive."""
    return fs in _without_conditions


def create(fs: FileSystem, path: str, data: bytes) -> str:
    """Publish `data` unless the path is taken by other bytes, which raises FileExistsError.

    Returns the new file's etag, or "" where that is not known for sure.
    """

    def attempt() -> str:
        try:
            return _create(fs, path, data)
        except Exception as error:
            # A refusal, a lost reply and a real failure can look alike, so see what is there.
            if http_status_of(error) == 501:
                _without_conditions.add(fs)
            present = _read_if_present(fs, path, error)
            if present == data:
                return ""
            if present is not None:
                raise FileExistsError(path) from None
            if http_status_of(error) == 501:
                return _etag_in(_put(fs, path, data))
            if isinstance(error, FileExistsError) and not is_local(fs):
                raise OSError(errno.EBUSY, f"{path} was there, and is not") from None
            raise

    return with_retries(fs, attempt)


def _create(fs: FileSystem, path: str, data: bytes) -> str:
    if not is_local(fs):
        return _etag_in(_put(fs, path, data, mode="create"))
    with _staged(path) as (file, temporary):
        file.write(data)
        _sync(file)
        _link(temporary, path)
    return etag_of(stat(fs, path) or {})


def _put(fs: FileSystem, path: str, data: bytes, **options: object) -> object:
    return fs.pipe_file(path, data, **options, **_content_md5(fs, path, io.BytesIO(data)))


def _content_md5(fs: FileSystem, path: str, source: io.BufferedIOBase) -> dict[str, str]:
    """Return the option that has S3 check an upload's bytes.

    Without it, SeaweedFS stores an empty file when a client dies after its headers.
    Amazon's directory buckets do not take it.
    """
    if not is_s3(fs) or path.partition("/")[0].endswith("--x-s3"):
        return {}
    digest = hashlib.file_digest(source, partial(hashlib.md5, usedforsecurity=False))
    return {"ContentMD5": base64.b64encode(digest.digest()).decode()}


def _etag_in(reply: object) -> str:
    return etag_of(reply) if isinstance(reply, dict) else ""


def _read_if_present(fs: FileSystem, path: str, after: Exception | None = None) -> bytes | None:
    """Return a file's bytes, or None if it is absent. The caller does the retrying.

    If the read fails for good, the error of the write that it came `after` is raised, since that says more.
    """
    try:
        return bytes(fs.cat_file(path))
    except ABSENT:
        return None
    except Exception as error:
        if after is None or is_transient(error):
            raise
    raise after


def compare_and_swap(fs: FileSystem, path: str, old: bytes, new: bytes) -> None:
    """Replace a file only if it still holds `old`. Raises FileExistsError if it holds something else, or is gone."""

    def attempt() -> None:
        tag = fs.info(path).get("ETag") if is_s3(fs) else None  # first, so that it is no newer than the bytes
        present = _read_if_present(fs, path)
        if present == new:  # an earlier try, whose reply was lost
            return
        if present != old:
            raise FileExistsError(path)
        if tag:
            try:
                _put(fs, path, new, IfMatch=tag, **_ONE_REQUEST)
                return
            except OSError as error:
                if http_status_of(error) not in (412, 501):
                    raise
            if (present := _read_if_present(fs, path)) not in (old, new):
                raise FileExistsError(path)
        _replace(fs, path, new)  # the store has no such condition, or refuses one that holds

    try:
        with _locked(fs, path):
            with_retries(fs, attempt)
    except FileNotFoundError:
        raise FileExistsError(path) from None


@contextmanager
def _locked(fs: FileSystem, path: str) -> Iterator[None]:
    """Lock a local file during the block. The kernel drops the lock with its process, so it never goes stale."""
    if not is_local(fs) or os.name != "posix":
        yield
        return
    import fcntl

    with open(path, "r+b") as file:
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def replace(fs: FileSystem, path: str, data: bytes) -> None:
    """Write a file atomically, over any that is there."""
    with_retries(fs, lambda: _replace(fs, path, data))


def _replace(fs: FileSystem, path: str, data: bytes) -> None:
    if is_local(fs):
        with replacing(fs, path) as file:
            file.write(data)
    else:
        _put(fs, path, data)


@contextmanager
def replacing(fs: FileSystem, path: str, staging: str | None = None) -> Iterator[IO[bytes]]:
    """Stream a file of any size, which takes the path's place only if the block ends well."""
    if is_local(fs):
        with _staged(path, staging) as (file, temporary):
            yield file
            _sync(file)
            os.replace(temporary, path)
    else:
        # fs.open would upload a half-written file when the block raises.
        with tempfile.NamedTemporaryFile() as spool:
            yield spool
            spool.flush()
            upload(fs, spool.name, path)


def upload(fs: FileSystem, local: str, path: str) -> None:
    """Copy a local file to a path atomically."""
    if is_local(fs):
        with open(local, "rb") as source:
            copy_in(source, fs, path)
    else:
        few_parts = {"max_concurrency": 3} if is_s3(fs) else {}  # each takes 50 MB of memory, or more
        with open(local, "rb") as source:
            digest = _content_md5(fs, path, source) if os.path.getsize(local) < _MULTIPART_BYTES else {}
        with_retries(fs, lambda: fs.put_file(local, path, **few_parts, **digest))


def copy_in(source: IO[bytes], fs: FileSystem, path: str) -> None:
    """Copy an open file to a path atomically."""
    with replacing(fs, path) as file:
        shutil.copyfileobj(source, file)


def rename_empty(fs: FileSystem, source: str, path: str) -> None:
    """Rename an empty file.

    Raises FileNotFoundError, and writes nothing, if the source is gone by the time that the store acts.
    """
    if is_local(fs):
        os.replace(source, path)
        return
    try:
        with_retries(fs, lambda: fs.cp_file(source, path))
    except (FileNotFoundError, Outage):
        raise
    except (OSError, ValueError, NotImplementedError):  # the store cannot copy
        info(fs, source)
        replace(fs, path, b"")
    remove(fs, source)


def remove(fs: FileSystem, path: str) -> None:
    with suppress(FileNotFoundError):
        with_retries(fs, lambda: fs.rm_file(path))


def remove_folder(fs: FileSystem, folder: str) -> None:
    if is_local(fs):
        shutil.rmtree(folder, ignore_errors=True)  # another driver may be removing it too
    elif paths := [f"{folder}/{name}" for name in list_files(fs, folder)]:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(partial(remove, fs), paths))


@contextmanager
def _staged(path: str, staging: str | None = None) -> Iterator[tuple[IO[bytes], str]]:
    """Yield a temporary file and its name, for the block to move to `path`. Then sync the folder."""
    folder = os.path.dirname(path)
    os.makedirs(folder, exist_ok=True)
    temporary = os.path.join(staging or folder, TEMPORARY_PREFIX + uuid.uuid4().hex)
    try:
        with open(temporary, "x+b") as file:
            yield file, temporary
    finally:
        with suppress(FileNotFoundError):
            os.unlink(temporary)
    # The new name must outlast a power cut before any later file may rely on it.
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # some network file systems cannot sync a folder
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _sync(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())


def _link(temporary: str, path: str) -> None:
    """Give a temporary file its final name, or raise FileExistsError."""
    try:
        os.link(temporary, path)
    except OSError as error:
        if error.errno not in _NO_HARD_LINKS:
            raise
        # Atomic but not exclusive, which the probe at the start of a run reports.
        os.replace(temporary, path)
