"""Listings that are whole, or raise. fsspec's find, walk and glob pass over a folder that they cannot list."""

import fnmatch
import os
import posixpath
import re
from collections.abc import Callable, Iterator
from pathlib import PurePosixPath

from fsspec.utils import glob_translate

from raybatch.errors import describe
from raybatch.storage.locations import FileSystem, is_local, is_s3, url_of
from raybatch.storage.outages import patiently
from raybatch.storage.reading import ABSENT, Details, look

_Found = Iterator[tuple[str, Details]]


def is_hidden(relative_path: str) -> bool:
    """Whether this path is no part of a table, as `_SUCCESS`, `.cache/x` and what a desktop leaves are not."""
    return any(
        name.startswith((".", "_")) or name.lower() in ("thumbs.db", "desktop.ini", "lost+found")
        for name in relative_path.split("/")
    )


def list_files(fs: FileSystem, folder: str, recursive: bool = True, hidden: bool = True) -> dict[str, Details]:
    """Every file below a folder, by its path within the folder. A link that leads nowhere has the type "lost"."""
    if not recursive:
        found: _Found = (entry for entry in _entries(fs, folder) if entry[1]["type"] != "directory")
    elif is_s3(fs):  # where one flat listing does it
        found = _within(folder, _listed(fs, folder, lambda: list(fs.find(folder, detail=True).values())))
    else:
        found = _walk(fs, folder, hidden, {os.path.realpath(folder)})
    return {name: details for name, details in found if hidden or not is_hidden(name)}


def glob(fs: FileSystem, root: str, pattern: str) -> dict[str, Details]:
    """The files below `root` that match, and those in the folders that do. Hidden ones are left out."""
    first, _, rest = pattern.partition("/")
    if "**" in first:
        matches = re.compile(glob_translate(pattern)).match
        return {
            name: details
            for name, details in list_files(fs, root, hidden=False).items()
            if any(matches(str(each)) for each in (name, *PurePosixPath(name).parents[:-1]))
        }
    found: dict[str, Details] = {}
    for name, details in _entries(fs, root):
        if is_hidden(name) or not fnmatch.fnmatchcase(name, first):
            continue
        if details["type"] == "directory":
            folder = posixpath.join(root, name)
            inner = glob(fs, folder, rest) if rest else list_files(fs, folder, hidden=False)
            found |= {f"{name}/{path}": each for path, each in inner.items()}
        elif not rest or details["type"] == "lost":
            found[name] = details
    return found


def _walk(fs: FileSystem, folder: str, hidden: bool, covered: set[str]) -> _Found:
    """`covered` holds the folders that are listed anyway. A link into one, such as `latest`, would double its files."""
    for name, details in _entries(fs, folder):
        path = posixpath.join(folder, name)
        if details["type"] != "directory":
            yield name, details
        elif hidden or not is_hidden(name):
            if is_local(fs) and os.path.islink(path):
                real = PurePosixPath(os.path.realpath(path))
                if any(real.is_relative_to(each) or PurePosixPath(each).is_relative_to(real) for each in covered):
                    continue
                covered.add(str(real))
            yield from ((f"{name}/{inner}", each) for inner, each in _walk(fs, path, hidden, covered))


def _entries(fs: FileSystem, folder: str) -> _Found:
    for name, details in _within(folder, _listed(fs, folder, lambda: fs.ls(folder, detail=True))):
        if details.get("islink"):
            details = look(fs, posixpath.join(folder, name)) or details | {"type": "lost"}
        if details["type"] in ("file", "directory", "lost"):
            yield name, details


def _listed(fs: FileSystem, folder: str, call: Callable[[], list[Details]]) -> list[Details]:
    try:
        return patiently(fs, call)
    except ABSENT:
        return []
    except Exception as error:
        raise OSError(f"the folder {url_of(fs, folder)} cannot be listed: {describe(error)}") from None


def _within(folder: str, listed: list[Details]) -> _Found:
    prefix = folder.rstrip("/") + "/"
    for details in listed:
        path = details["name"].rstrip("/") if details["type"] == "directory" else details["name"]
        if path.startswith(prefix) and not path.endswith("/"):
            yield path.removeprefix(prefix), details
