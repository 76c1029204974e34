"""Stores the answers of a program's rows until those rows are committed, so that none is paid for twice.

An entry is an input row's position, a key and a value. What the last two mean is the program's business.
"""

import io
import re
import sqlite3
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import pyarrow as pa
import pyarrow.parquet as pq

from raybatch import storage
from raybatch.datatypes import chunked
from raybatch.errors import JobFailed, describe
from raybatch.output.folder import RECORDS_FOLDER, OutputFolder
from raybatch.output.metadata import RunRecord

JOURNAL_FOLDER = "journal"
NO_POSITION = -1  # of an entry that is about the whole run
MAX_FILE_BYTES = 32 << 20
_SCHEMA = pa.schema({"position": pa.int64(), "key": pa.string(), "value": pa.large_binary()})
_FILE_NAME = re.compile(r"(\d+)_(-?\d+)_(-?\d+)_[0-9a-f]{8}\.parquet")
_ROW_GROUP_ROWS = 4096

Entry = tuple[int, str, bytes]


class JournalFile(NamedTuple):
    """One file of a journal, and the lowest and highest position in it."""

    number: int  # of two entries with one position and key, the one in the later file holds
    first: int
    last: int
    url: str

    def read(self, start: int = NO_POSITION, stop: int = 2**62) -> list[Entry]:
        """Return the entries whose positions lie from `start` up to `stop`."""
        try:
            data = pa.BufferReader(storage.read(*storage.locate(self.url)))
            filters = [("position", ">=", start), ("position", "<", stop)]
            rows = pq.read_table(data, filters=filters, use_threads=False, page_checksum_verification=True)
        except FileNotFoundError:  # another driver has finished the job
            return []
        except storage.Outage:
            raise
        except (pa.ArrowException, OSError) as error:
            advice = "Restore it, or delete it to have its answers asked again."
            raise JobFailed(f"Cannot read {self.url} ({describe(error, 120)}). {advice}") from None
        return list(zip(*(column.to_pylist() for column in rows.columns), strict=True))


class EntriesByRow:
    """The entries of the rows from `start` up to `stop`. They may be far larger than the rows, and spill to disk."""

    def __init__(self, files: Iterable[JournalFile], start: int, stop: int) -> None:
        self._entries = sqlite3.connect("", check_same_thread=False)
        self._entries.execute("create table entries (position, key, value)")
        for file in overlapping(files, start, stop):
            self._entries.executemany("insert into entries values (?, ?, ?)", file.read(start, stop))
        self._entries.execute("create index positions on entries (position)")

    def of(self, position: int) -> dict[str, bytes]:
        """Return one row's values, by key."""
        query = "select key, value from entries where position = ? order by rowid"
        return dict(self._entries.execute(query, (position,)))


def overlapping(files: Iterable[JournalFile], start: int, stop: int) -> list[JournalFile]:
    """Return the files that may hold a position from `start` up to `stop`."""
    return [file for file in files if file.first < stop and file.last >= start]


@dataclass
class Journal:
    """The journal of one run, or of all the runs of a job of steps. Each file is written once, under a new name."""

    folder: OutputFolder
    id: str
    _next_number: int | None = None

    @classmethod
    def of(cls, folder: OutputFolder, plan: RunRecord) -> Self:
        return cls(folder, plan.job_id)

    def _path(self, *names: str) -> str:
        return self.folder.path(RECORDS_FOLDER, JOURNAL_FOLDER, self.id, *names)

    def files(self) -> list[JournalFile]:
        """Return the journal's files, oldest first."""
        fs = self.folder.fs
        names = filter(None, map(_FILE_NAME.fullmatch, storage.list_files(fs, self._path(), recursive=False)))
        return sorted(
            JournalFile(int(name[1]), int(name[2]), int(name[3]), storage.url_of(fs, self._path(name[0])))
            for name in names
        )

    def write(self, entries: Iterable[Entry]) -> None:
        """Store these entries. Of two with one position and key, the later holds."""
        for some in chunked(entries, lambda entry: len(entry[2]) + 100, MAX_FILE_BYTES):
            if self._next_number is None:
                self._next_number = 1 + max((file.number for file in self.files()), default=0)
            # Those about the whole run would make every reader open the file.
            for is_of_a_row in (True, False):
                if own := [entry for entry in some if (entry[0] != NO_POSITION) == is_of_a_row]:
                    self._write_file(self._next_number, own)
            self._next_number += 1

    def _write_file(self, number: int, entries: list[Entry]) -> None:
        rows = pa.table(list(map(list, zip(*entries, strict=True))), schema=_SCHEMA).sort_by("position")
        options = {"compression": "zstd", "use_dictionary": False, "write_statistics": ["position"]}
        pq.write_table(rows, data := io.BytesIO(), _ROW_GROUP_ROWS, write_page_checksum=True, **options)
        name = f"{number:06d}_{rows[0][0]}_{rows[0][-1]}_{uuid.uuid4().hex[:8]}.parquet"
        storage.replace(self.folder.fs, self._path(name), data.getvalue())

    def entries(self, start: int = NO_POSITION, stop: int = 2**62) -> Iterator[Entry]:
        """Yield the entries whose positions lie from `start` up to `stop`, oldest first."""
        return (entry for file in overlapping(self.files(), start, stop) for entry in file.read(start, stop))

    def prune(self, is_kept: Callable[[Entry], bool] | None) -> None:
        """Remove the entries that are not kept, or with None all of them."""
        for file in self.files():
            entries = file.read() if is_kept else []
            kept = [entry for entry in entries if is_kept and is_kept(entry)]
            if 0 < len(kept) < len(entries):
                self._write_file(file.number, kept)
            if not kept or len(kept) < len(entries):
                storage.remove(*storage.locate(file.url))
