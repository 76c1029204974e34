"""Reads and lists files. Only a store's own "no such file" means absent, and any other failure is raised."""

import fnmatch
import io
import os
import posixpath
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import PurePosixPath
from typing import Any

from fsspec.utils import glob_translate

from raybatch.errors import describe
from raybatch.storage.filesystems import FileSystem, is_local, is_s3, url_of, with_retries

FileInfo = dict[str, Any]
ABSENT = (FileNotFoundError, NotADirectoryError)

_DOWNLOAD_BYTES = 64 << 20


def info(fs: FileSystem, path: str) -> FileInfo:
    """Return a file's details or, for a link, those of its target."""
    return dict(with_retries(fs, lambda: fs.info(os.path.realpath(path) if is_local(fs) else path)))


def stat(fs: FileSystem, path: str) -> FileInfo | None:
    """Return a file's details, or None if it is absent.

    fsspec's exists, isfile and isdir would answer False when they fail.
    """
    try:
        return info(fs, path)
    except ABSENT:
        return None


def is_file(fs: FileSystem, path: str) -> bool:
    try:
        return (stat(fs, path) or {}).get("type") == "file"
    except PermissionError:  # rights to data/* give none to the key data
        with suppress(OSError):
            if with_retries(fs, lambda: fs.ls(path)) not in ([], [path]):
                return False
        raise


def etag_of(details: FileInfo) -> str:
    """Return a text that changes with every write to a file, or "" if its store offers nothing of the kind."""
    marks = [details.get(key) for key in ("ETag", "etag", "blob_id", "mtime", "created", "ino")]
    return ":".join(str(mark) for mark in marks if mark is not None) if any(marks[:4]) else ""


def read(fs: FileSystem, path: str, start: int | None = None, end: int | None = None) -> bytes:
    """Return a file's bytes, or a range of them."""
    # Given no start, s3fs would fetch a large file in ranges, which may be of different versions.
    whole = {"max_concurrency": 1} if hasattr(fs, "max_concurrency") else {}
    return bytes(with_retries(fs, lambda: fs.cat_file(path, start=start, end=end, **whole)))


class RangeReader(io.RawIOBase):
    """A file object that makes one range request for each read."""

    def __init__(self, fs: FileSystem, path: str, size: int) -> None:
        self._fs = fs
        self._path = path
        self._size = size
        self._offset = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._offset = max(0, offset + (0, self._offset, self._size)[whence])
        return self._offset

    def read(self, count: int = -1) -> bytes:
        end = self._size if count < 0 else min(self._size, self._offset + count)
        data = self._range(self._offset, end) if self._offset < end else b""
        self._offset += len(data)
        return data

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _range(self, start: int, end: int) -> bytes:
        return read(self._fs, self._path, start, end)


def download(fs: FileSystem, path: str, size: int, local: str) -> None:
    """Copy a file to a local path range by range, so that an outage costs one range and not all before it."""
    with open(local, "wb") as file:
        for start in range(0, size, _DOWNLOAD_BYTES):
            file.write(read(fs, path, start, min(size, start + _DOWNLOAD_BYTES)))


_Found = Iterator[tuple[str, FileInfo]]


def is_hidden(relative_path: str) -> bool:
    """Return whether a path is no part of a table, such as `_SUCCESS`, `.cache/x` or a desktop's own files."""
    return any(
        name.startswith((".", "_")) or name.lower() in ("thumbs.db", "desktop.ini", "lost+found")
        for name in relative_path.split("/")
    )


def list_files(
    fs: FileSystem, folder: str, recursive: bool = True, hidden: bool = True, skipped: dict[str, FileInfo] | None = None
) -> dict[str, FileInfo]:
    """Return every file below a folder, by its path within the folder.

    Without `hidden`, it returns a table's files. Then links to folders are followed, and a broken link has the type
    "lost". `skipped` is filled with the hidden files and folders that were met, by their full paths.

    fsspec's find, walk and glob skip a folder that they cannot list. This raises instead.
    """
    if not recursive:
        found: _Found = (entry for entry in _entries(fs, folder) if entry[1]["type"] != "directory")
    elif is_s3(fs):  # where one flat listing does it
        bucket, _, key = folder.partition("/")
        find = partial(fs.find, bucket, prefix=key and f"{key}/", detail=True)  # which needs no right to the key itself
        found = _within(folder, _listed(fs, folder, lambda: list(find().values())))
    else:
        found = _walk(fs, folder, None if hidden else [os.path.realpath(folder)])
    if hidden:
        return {name: each for name, each in found if each["type"] == "file"}
    files = {}
    for name, details in found:
        if not is_hidden(name):
            files[name] = details
        elif skipped is not None:
            skipped[posixpath.join(folder, name)] = details
    return files


def glob(fs: FileSystem, root: str, pattern: str, skipped: dict[str, FileInfo] | None = None) -> dict[str, FileInfo]:
    """Return the files below `root` that match, and those in the folders that do. Hidden ones go to `skipped`."""
    first, _, rest = pattern.partition("/")
    if "**" in first:
        matches = re.compile(glob_translate(pattern)).match
        return {
            name: details
            for name, details in list_files(fs, root, hidden=False, skipped=skipped).items()
            if any(matches(str(each)) for each in (name, *PurePosixPath(name).parents[:-1]))
        }
    found: dict[str, FileInfo] = {}
    for name, details in _entries(fs, root):
        if is_hidden(name) and skipped is not None:
            skipped[posixpath.join(root, name)] = details
        if is_hidden(name) or not fnmatch.fnmatchcase(name, first):
            continue
        if details["type"] == "directory":
            folder = posixpath.join(root, name)
            inner = glob(fs, folder, rest, skipped) if rest else list_files(fs, folder, hidden=False, skipped=skipped)
            found |= {f"{name}/{path}": each for path, each in inner.items()}
        elif not rest or details["type"] == "lost":
            found[name] = details
    return found


def _walk(fs: FileSystem, folder: str, covered: list[str] | None) -> _Found:
    """Yield the files below a folder.

    Links are followed only with `covered`, which lists the root and then the targets that have been entered.
    """
    for name, details in sorted(_entries(fs, folder), key=lambda entry: entry[0]):
        path = posixpath.join(folder, name)
        if details["type"] != "directory":
            yield name, details
        elif covered is None:
            if not (name.startswith(".") or name == "lost+found" or (is_local(fs) and os.path.islink(path))):
                yield from ((f"{name}/{inner}", each) for inner, each in _walk(fs, path, None))
        elif is_hidden(name):
            yield name, details
        elif not is_local(fs) or _is_new(path, covered):
            yield from ((f"{name}/{inner}", each) for inner, each in _walk(fs, path, covered))


def _is_new(path: str, covered: list[str]) -> bool:
    """Return whether a local folder has yet to be listed, and add a link's target to `covered`.

    A link such as `latest` leads to a folder that is listed anyway, and would double its files.
    """
    real = PurePosixPath(os.path.realpath(path))
    if not os.path.islink(path):
        return str(real) not in covered
    is_listed = any(
        real.is_relative_to(each) and not is_hidden("/".join(real.relative_to(each).parts)) for each in covered
    )
    if is_listed or PurePosixPath(covered[0]).is_relative_to(real):
        return False
    covered.append(str(real))
    return True


def _entries(fs: FileSystem, folder: str) -> _Found:
    """Yield a folder's files and subfolders. A link has the details of its target."""
    for name, details in _within(folder, _listed(fs, folder, lambda: fs.ls(folder, detail=True))):
        if details.get("islink"):
            details = stat(fs, posixpath.join(folder, name)) or details | {"type": "lost"}
        if details["type"] in ("file", "directory", "lost"):
            yield name, details


def _listed(fs: FileSystem, folder: str, call: Callable[[], list[FileInfo]]) -> list[FileInfo]:
    try:
        return with_retries(fs, call)
    except ABSENT:
        return []
    except Exception as error:
        raise OSError(f"the folder {url_of(fs, folder)} cannot be listed: {describe(error)}") from None


def _within(folder: str, listed: list[FileInfo]) -> _Found:
    """Yield the entries that are inside a folder, by their relative paths."""
    prefix = folder.rstrip("/") + "/"
    for details in listed:
        path = details["name"].rstrip("/") if details["type"] == "directory" else details["name"]
        if path.startswith(prefix) and not path.endswith("/"):
            yield path.removeprefix(prefix), details
