"""Reads one file's details and bytes. Only a store's own "no such file" means absent; any other failure is raised."""

import os
from contextlib import suppress
from typing import Any

from raybatch.storage.locations import FileSystem, is_local
from raybatch.storage.outages import patiently

Details = dict[str, Any]
ABSENT = (FileNotFoundError, NotADirectoryError)

_DOWNLOAD_BYTES = 64 << 20


def info(fs: FileSystem, path: str) -> Details:
    """Return a file's details or, for a link, those of its target."""
    return dict(patiently(fs, lambda: fs.info(os.path.realpath(path) if is_local(fs) else path)))


def look(fs: FileSystem, path: str) -> Details | None:
    """Return a file's details, or None if it is absent.

    fsspec's exists, isfile and isdir would answer False when they fail.
    """
    try:
        return info(fs, path)
    except ABSENT:
        return None


def is_file(fs: FileSystem, path: str) -> bool:
    try:
        return (look(fs, path) or {}).get("type") == "file"
    except PermissionError:  # rights to data/* give none to the key data
        with suppress(OSError):
            if patiently(fs, lambda: fs.ls(path)) not in ([], [path]):
                return False
        raise


def stamp_of(details: Details) -> str:
    """Return a text that changes with every write to a file, or "" if its store offers nothing of the kind."""
    marks = [details.get(key) for key in ("ETag", "etag", "blob_id", "mtime", "created", "ino")]
    return ":".join(str(mark) for mark in marks if mark is not None) if any(marks[:4]) else ""


def read(fs: FileSystem, path: str, start: int | None = None, end: int | None = None) -> bytes:
    """Return a file's bytes, or a range of them."""
    # Given no start, s3fs would fetch a large file in ranges, which may be of different versions.
    whole = {"max_concurrency": 1} if hasattr(fs, "max_concurrency") else {}
    return bytes(patiently(fs, lambda: fs.cat_file(path, start=start, end=end, **whole)))


def download(fs: FileSystem, path: str, size: int, local: str) -> None:
    """Copy a file to a local path range by range, so that an outage costs one range and not all before it."""
    with open(local, "wb") as file:
        for start in range(0, size, _DOWNLOAD_BYTES):
            file.write(read(fs, path, start, min(size, start + _DOWNLOAD_BYTES)))
