"""Lists the files at an input's path, and holds the job's options for reading them."""

import posixpath
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from fsspec.utils import glob_translate

from raybatch import storage
from raybatch.inputs.files import InputFile, describe_file

# In the dialect of a run's first file. The releases without it skipped more files, and their runs go on so.
SKIPS_NO_DATA = "skips_no_data"


@dataclass(frozen=True)
class ReadOptions:
    """The job's fields that say how its input is read."""

    input_format: str | None = None
    header: list[str] | None = None
    sheet: str | None = None
    split: str | None = None
    quoting: str | None = None
    image_column: str | None = None
    resumed_files: Callable[[], list[InputFile]] = list  # returns the files of the run that the job resumes

    @classmethod
    def of(cls, job: Any, resumed_files: Callable[[], list[InputFile]] = list) -> "ReadOptions":
        return cls(job.input_format, job.header, job.sheet, job.split, job.quoting, job.image_column, resumed_files)

    @property
    def is_of_an_earlier_release(self) -> bool:
        """Whether the job resumes a run that chose its files by the earlier rules."""
        return any(SKIPS_NO_DATA not in file.dialect for file in self.resumed_files()[:1])

    def pin(self) -> tuple[str, str]:
        """Return the table or dataset that the resumed run began on, and its version. Else both are empty."""
        identity, version = next((file.dialect.get("pin") for file in self.resumed_files()), None) or ("", "")
        return identity, version


@dataclass
class Listing:
    """The files that an input's file, folder or glob covers, by their names within `root`."""

    source: str
    fs: storage.FileSystem
    path: str
    root: str  # the folder within which the files have their names
    entries: dict[str, storage.FileInfo]
    is_one_file: bool = False
    companions: list[str] = field(default_factory=list)  # files and folders in `root` that hold no rows, and are read
    of_other_splits: list[str] = field(default_factory=list)  # files whose names say what the chosen ones' mean
    hidden: dict[str, storage.FileInfo] = field(default_factory=dict)  # files and folders that the listing passed over

    @classmethod
    def at(cls, source: str) -> "Listing":
        """List a file, a folder or a glob. A name that exists is never a pattern, so "rows [1].csv" is just a file."""
        fs, path = storage.locate(source)
        is_on_the_web = source.startswith(("http://", "https://"))
        bare = path.partition("?")[0] if is_on_the_web else path  # a query is no pattern, and may hold a key
        if storage.is_file(fs, path):
            root, name = posixpath.split(bare)
            return cls(source, fs, path, root, {name: storage.info(fs, path)}, is_one_file=True)
        magic = re.search(r"[*?\[]", bare)
        skipped: dict[str, storage.FileInfo] = {}
        if not magic or storage.stat(fs, path):
            root = path
            entries = storage.list_files(fs, path, hidden=False, skipped=skipped)
        else:
            root = posixpath.dirname(path[: magic.start()])
            entries = storage.glob(fs, root, posixpath.relpath(path, root), skipped)
        hidden = {name.removeprefix(root).lstrip("/"): details for name, details in skipped.items()}
        return cls(source, fs, path, root, entries, hidden=hidden)

    def covers(self, name: str) -> bool:
        """Return whether the input's folder or glob would take a file of this name."""
        if self.path == self.root:
            return True
        pattern = glob_translate(self.path.removeprefix(self.root).lstrip("/"))
        return any(re.match(pattern, str(each)) for each in (name, *PurePosixPath(name).parents[:-1]))

    def add_underscored(self, is_wanted: Callable[[str], object]) -> None:
        """Add the wanted ones of the files that only a leading underscore hides, as it does those in `_posts/`."""
        found = {}
        for name, details in self.hidden.items():
            if details["type"] != "directory":
                found[name] = details
            elif _is_only_underscored(name):
                inner = storage.list_files(self.fs, self.path_of(name))
                found |= {f"{name}/{path}": each for path, each in inner.items()}
        for name, details in found.items():
            if _is_only_underscored(name) and is_wanted(name) and self.covers(name):
                self.entries[name] = details

    def path_of(self, name: str) -> str:
        if not name:
            return self.root
        return self.path if self.is_one_file else posixpath.join(self.root, name)

    def url(self, name: str = "") -> str:
        return storage.url_of(self.fs, self.path_of(name))

    def files(self, names: Iterable[str] | None = None) -> list[InputFile]:
        """Return these files, or all, in the order in which their rows are numbered."""
        ordered = sorted(self.entries if names is None else names, key=natural_sort_key)
        return [describe_file(self.url(name), name, self.entries[name]) for name in ordered]

    def read_companion(self, name: str) -> bytes:
        """Read a file that holds no rows, and note that the input needs it."""
        self.companions.append(name)
        return storage.read(self.fs, self.path_of(name))


def _is_only_underscored(name: str) -> bool:
    parts = name.split("/")
    return "_raybatch" not in parts and not storage.is_hidden("/".join(part.removeprefix("_") for part in parts))


def natural_sort_key(name: str) -> tuple[list[int | str], str]:
    """Return a key that sorts shard-2 before shard-10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))], name
