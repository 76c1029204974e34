"""Files on a disk or an object store, with writes that appear whole or not at all."""

import errno
import os
import posixpath
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from raybatch.errors import Refused, describe

TEMPORARY_PREFIX = ".raybatch-tmp-"
_S3_KEYS = {"key": "AWS_ACCESS_KEY_ID", "secret": "AWS_SECRET_ACCESS_KEY", "token": "AWS_SESSION_TOKEN"}
_NO_HARD_LINKS = (errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP)


def locate(url: str) -> tuple[fsspec.AbstractFileSystem, str]:
    """The file system of a path or URL, and the absolute path within it."""
    if "://" not in url:
        return LocalFileSystem(), os.path.abspath(url)
    options: dict[str, Any] = {}
    if url.startswith(("s3://", "s3a://")):
        # Another driver may write at any time, so a listing is never reused.
        options = {"use_listings_cache": False, "default_block_size": 8 << 20}
        # fsspec reuses a client whose options are the same, and it would keep keys that have since changed.
        options |= {name: os.environ[variable] for name, variable in _S3_KEYS.items() if os.environ.get(variable)}
        if endpoint := _s3_endpoint():
            options["endpoint_url"] = endpoint
    try:
        fs, path = fsspec.url_to_fs(url, **options)
    except (ImportError, ValueError) as error:
        raise Refused(f"Cannot open {url}: {describe(error)}") from None
    return fs, path.rstrip("/")


def _s3_endpoint() -> str | None:
    # The last name is the one that OpenShift AI's connections set, at times without a scheme.
    for name in ("FSSPEC_S3_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_S3_ENDPOINT"):
        if value := os.environ.get(name):
            return value if "://" in value else f"https://{value}"
    return None


def is_local(fs: fsspec.AbstractFileSystem) -> bool:
    return isinstance(fs, LocalFileSystem)


def url_of(fs: fsspec.AbstractFileSystem, path: str) -> str:
    return path if is_local(fs) else str(fs.unstrip_protocol(path))


def info(fs: fsspec.AbstractFileSystem, path: str) -> dict[str, Any]:
    """A file's details; for a link, those of its target."""
    return dict(fs.info(os.path.realpath(path) if is_local(fs) else path))


def list_files(fs: fsspec.AbstractFileSystem, folder: str, recursive: bool = True) -> dict[str, dict[str, Any]]:
    """Every file below a folder, by its path within the folder. Links to files count as files."""
    found = {}
    for path, listed in fs.find(folder, maxdepth=None if recursive else 1, detail=True).items():
        if path.startswith(folder.rstrip("/") + "/") and not path.endswith("/"):
            with suppress(FileNotFoundError):
                details = info(fs, path) if listed.get("islink") else listed
                if details["type"] == "file":
                    found[posixpath.relpath(path, folder)] = details
    return found


def is_hidden(relative_path: str) -> bool:
    """Whether table readers pass over this path, as they do `_SUCCESS` and `.cache/x`."""
    return any(name.startswith((".", "_")) for name in relative_path.split("/"))


def create(fs: fsspec.AbstractFileSystem, path: str, data: bytes) -> None:
    """Publish `data` unless the path is taken by other bytes, which raises FileExistsError."""
    try:
        if is_local(fs):
            with _staged(path) as (file, temporary):
                file.write(data)
                _sync(file)
                _link(temporary, path)
        else:
            fs.pipe_file(path, data, mode="create")
    except Exception as error:
        # A refusal, a lost reply and a real failure can look alike, so see what is there.
        try:
            present = fs.cat_file(path)
        except Exception:
            raise error from None
        if present != data:
            raise FileExistsError(path) from None


def replace(fs: fsspec.AbstractFileSystem, path: str, data: bytes) -> None:
    if is_local(fs):
        with replacing(fs, path) as file:
            file.write(data)
    else:
        fs.pipe_file(path, data)


@contextmanager
def replacing(fs: fsspec.AbstractFileSystem, path: str, staging: str | None = None) -> Iterator[IO[bytes]]:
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
            fs.put_file(spool.name, path)


def upload(fs: fsspec.AbstractFileSystem, local: str, path: str) -> None:
    if is_local(fs):
        with open(local, "rb") as source:
            copy_in(source, fs, path)
    else:
        fs.put_file(local, path)


def copy_in(source: IO[bytes], fs: fsspec.AbstractFileSystem, path: str) -> None:
    with replacing(fs, path) as file:
        shutil.copyfileobj(source, file)


def remove(fs: fsspec.AbstractFileSystem, path: str) -> None:
    with suppress(FileNotFoundError):
        fs.rm_file(path)


@contextmanager
def _staged(path: str, staging: str | None = None) -> Iterator[tuple[IO[bytes], str]]:
    folder = os.path.dirname(path)
    os.makedirs(folder, exist_ok=True)
    temporary = os.path.join(staging or folder, TEMPORARY_PREFIX + uuid.uuid4().hex)
    try:
        with open(temporary, "xb") as file:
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
    try:
        os.link(temporary, path)
    except OSError as error:
        if error.errno not in _NO_HARD_LINKS:
            raise
        # Atomic but not exclusive, which the probe at the start of a run reports.
        os.replace(temporary, path)
