"""What lies at an input's place, and what the job says about reading it."""

import posixpath
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from raybatch import storage
from raybatch.inputs.files import InputFile, describe_file


@dataclass(frozen=True)
class Reading:
    """The job's fields of these names."""

    input_format: str | None = None
    header: list[str] | None = None
    sheet: str | None = None
    split: str | None = None
    quoting: str | None = None
    begun_with: Callable[[], list[InputFile]] = list  # the files of the run that the job goes on with

    @classmethod
    def of(cls, job: Any, begun_with: Callable[[], list[InputFile]] = list) -> "Reading":
        return cls(job.input_format, job.header, job.sheet, job.split, job.quoting, begun_with)

    def pin(self) -> tuple[str, str]:
        """Which table or dataset that run began on, and at which version. Both are empty for any other input."""
        identity, version = next((file.dialect.get("pin") for file in self.begun_with()), None) or ("", "")
        return identity, version


@dataclass
class Listing:
    source: str
    fs: storage.FileSystem
    path: str
    root: str  # the folder within which the files have their names
    entries: dict[str, storage.Details]
    is_one_file: bool = False
    companions: list[str] = field(default_factory=list)  # files and folders in `root` that hold no rows, and are read
    of_other_splits: list[str] = field(default_factory=list)  # files whose names say what the chosen ones' mean

    @classmethod
    def at(cls, source: str) -> "Listing":
        """Of a file, a folder or a glob. A name that exists is never a pattern, so "rows [1].csv" is just a file."""
        fs, path = storage.locate(source)
        if storage.is_file(fs, path):
            root, name = posixpath.split(path)
            return cls(source, fs, path, root, {name: storage.info(fs, path)}, is_one_file=True)
        magic = re.search(r"[*?\[]", path)
        if not magic or storage.look(fs, path):
            return cls(source, fs, path, path, storage.list_files(fs, path, hidden=False))
        root = posixpath.dirname(path[: magic.start()])
        return cls(source, fs, path, root, storage.glob(fs, root, posixpath.relpath(path, root)))

    def url(self, name: str = "") -> str:
        return storage.url_of(self.fs, posixpath.join(self.root, name) if name else self.root)

    def files(self, names: Iterable[str] | None = None) -> list[InputFile]:
        """In the order in which their rows are numbered."""
        chosen = sorted(self.entries if names is None else names, key=natural)
        return [describe_file(self.url(name), name, self.entries[name]) for name in chosen]

    def read_companion(self, name: str) -> bytes:
        self.companions.append(name)
        return storage.read(self.fs, posixpath.join(self.root, name))


def natural(name: str) -> tuple[list[int | str], str]:
    """Sorts shard-2 before shard-10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))], name
