"""The names of an output's files, and the records among them. Nothing else knows these names."""

import json
import posixpath
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from raybatch import storage
from raybatch.column_types import to_json
from raybatch.errors import JobFailed, RaybatchError, Refused, describe

FORMAT_VERSION = 1
RECORDS = "_raybatch"
OVERWRITES = "overwrites"  # a record for each submitted job whose --overwrite has acted
_PART = re.compile(r"part-(\d{6,})\.(parquet|jsonl)")
_MISLEADING_SUFFIXES = (".csv", ".tsv", ".json", ".ndjson", ".xlsx", ".gz", ".zst")


class Folder:
    """Holds the parts: the output itself or, for a single file, a hidden folder beside it."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.fs, path = storage.locate(url)
        parent, name = posixpath.split(path)
        suffix = posixpath.splitext(name.lower())[1]
        if suffix in _MISLEADING_SUFFIXES:
            raise Refused(f"Cannot write {url}: the output is a .jsonl file, a .parquet file or a folder.")
        self.file_format = suffix[1:] if suffix in (".jsonl", ".parquet") else None
        self.file = path if self.file_format else None
        self.root = posixpath.join(parent, f".{name}.raybatch") if self.file else path

    def path(self, *names: str) -> str:
        return posixpath.join(self.root, *names)

    def part_path(self, number: int, kind: str) -> str:
        return self.path(f"part-{number:06d}.{kind}")

    def part_sizes(self) -> dict[int, int]:
        names = storage.list_files(self.fs, self.root, recursive=False)
        return {int(match[1]): info["size"] for name, info in names.items() if (match := _PART.fullmatch(name))}

    def read(self, name: str) -> dict[str, Any] | None:
        path = self.path(RECORDS, name)
        try:
            record: dict[str, Any] = json.loads(self.fs.cat_file(path))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except ValueError as error:
            raise Refused(f"The record {path} is damaged: {describe(error)}") from None
        return record

    def create(self, name: str, record: dict[str, Any]) -> None:
        storage.create(self.fs, self.path(RECORDS, name), to_json(record))

    def replace(self, name: str, record: dict[str, Any]) -> None:
        storage.replace(self.fs, self.path(RECORDS, name), to_json(record))

    def remove(self, name: str) -> None:
        storage.remove(self.fs, self.path(RECORDS, name))

    def record_names(self, group: str) -> list[str]:
        names = storage.list_files(self.fs, self.path(RECORDS, group))
        return sorted(f"{group}/{name}" for name in names if not storage.is_hidden(name))

    def plan(self) -> dict[str, Any] | None:
        plan = self.read("plan.json")
        if plan is not None and plan["format_version"] > FORMAT_VERSION:
            raise Refused(
                f"{self.url} was written in format version {plan['format_version']}, and this raybatch reads "
                f"up to version {FORMAT_VERSION}. Upgrade raybatch."
            )
        return plan

    def is_finished(self) -> bool:
        return bool(self.fs.exists(self.path("_SUCCESS")) and (not self.file or self.fs.exists(self.file)))

    def mark_finished(self) -> None:
        for name in storage.list_files(self.fs, self.root):
            if posixpath.basename(name).startswith(storage.TEMPORARY_PREFIX):  # left by a kill
                storage.remove(self.fs, self.path(name))
        storage.replace(self.fs, self.path("_SUCCESS"), b"")

    def mark_unfinished(self) -> None:
        storage.remove(self.fs, self.path("_SUCCESS"))

    def refuse_foreign_files(self) -> None:
        """For an output that has no plan, so that whatever is there belongs to someone else."""
        if self.file:
            if self.fs.isdir(self.file) or (self.fs.exists(self.file) and self.fs.size(self.file)):
                raise Refused(f"{self.url} exists, and raybatch has no record of writing it. Choose another output.")
        elif self.fs.isfile(self.root):
            raise Refused(f"The output {self.url} is a file. Name a folder, or a file ending in .jsonl or .parquet.")
        elif others := [name for name in storage.list_files(self.fs, self.root) if not storage.is_hidden(name)]:
            raise Refused(
                f"{self.url} holds files that raybatch did not write, such as {others[0]}. Choose another output."
            )

    def clear(self) -> None:
        """Remove what raybatch wrote, in an order that leaves a run that can be resumed at every step."""
        self.mark_unfinished()
        for name in self.record_names("attempts"):  # which stops any driver that is still running
            self.remove(name)
        if self.file:
            storage.remove(self.fs, self.file)
        names = sorted(storage.list_files(self.fs, self.root), reverse=True)
        parts = [name for name in names if _PART.fullmatch(name)]
        kept = (f"{RECORDS}/plan.json", f"{RECORDS}/{OVERWRITES}/")
        records = [name for name in names if name.startswith(f"{RECORDS}/") and not name.startswith(kept)]
        for name in (*parts, *records, f"{RECORDS}/plan.json"):
            storage.remove(self.fs, self.path(name))

    def probe(self) -> bool:
        """Write once, which raises if that is not allowed, and say whether the store refuses to write twice."""
        name = f"probe-{uuid.uuid4().hex}.json"
        self.create(name, {"write": 1})
        try:
            self.create(name, {"write": 2})
        except FileExistsError:
            return True
        finally:
            self.remove(name)
        return False

    @contextmanager
    def errors_as(self, kind: type[RaybatchError] = JobFailed) -> Iterator[None]:
        """Each store has its own exceptions. Turn them into one plain message."""
        try:
            yield
        except RaybatchError:
            raise
        except Exception as error:
            raise kind(f"Cannot use the output {self.url}: {describe(error)}") from error
