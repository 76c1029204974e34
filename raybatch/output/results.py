"""Reads a run's committed rows back: as one table, as files to stream, or one part at a time."""

import json
import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raybatch import storage
from raybatch.column_types import table
from raybatch.errors import Refused
from raybatch.inputs import source
from raybatch.inputs.arrow_rows import Converter
from raybatch.inputs.files import InputFile, describe_file
from raybatch.output import formats, positions
from raybatch.output.assembly import in_input_order
from raybatch.output.columns import ColumnPath, ResultColumns
from raybatch.output.folder import Damaged, Folder
from raybatch.output.parts import PartLog
from raybatch.output.records import Part, RunRecord, SchemaRecord
from raybatch.records import Fields, Location, Row

log = logging.getLogger(__name__)

_READ_BATCH_ROWS = 256


@dataclass
class OutputReader:
    """Reads the committed rows of one run, finished or not, and nothing that is stray, damaged or of an older run.

    Only `table` holds more than one part in memory. Without `verify_at_once`, a part is hashed only when it is read.
    """

    folder: Folder
    plan: RunRecord
    verify_at_once: bool = True

    @classmethod
    def open(cls, folder: Folder) -> "OutputReader | None":
        """Return a reader of the run at an output, or None if there is no run record."""
        with folder.errors_as(Refused):
            folder = folder.with_all_parts()
            plan = folder.plan()
        return cls(folder, plan) if plan else None

    @cached_property
    def _log(self) -> PartLog:
        return PartLog(self.folder, self.plan.id, self.plan.format).load(self.verify_at_once)

    @property
    def parts(self) -> list[Part]:
        return list(self._log.parts.values())

    @cached_property
    def totals(self) -> Counter[str]:
        return self._log.totals()

    def table(self) -> pa.Table:
        """Return all committed rows in input order, with a warning if the run is not finished."""
        if not self.plan.rows:
            stored = self.folder.read(self.plan.schema_name, SchemaRecord)
            return (stored.arrow if stored else self.plan.input.arrow).empty_table()
        self._refuse_if_empty()
        done, total = self.totals["rows_done"], self.plan.rows
        if done < total:
            counts = f"{done:,} of {total:,}"
            log.warning("The run at %s is not finished: these are %s rows.", self.folder.url, counts)
        if self._has_single_file:
            return _read_files(self.files())
        if self.plan.format == "parquet":
            return pa.concat_tables(in_input_order(self._log, total))
        held = np.concatenate([positions.decode(part.positions) for part in self.parts])
        return _read_files(self.files(), held.argsort().tolist())

    def files(self) -> list[InputFile]:
        """Return the files that hold the rows, to be streamed as an input is: the single file, or else the parts."""
        fs = self.folder.fs
        with self.folder.errors_as(Refused):
            self._refuse_if_empty()
            paths = [str(self.folder.file)] if self._has_single_file else map(self._log.path, self._log.parts)
            return [
                describe_file(storage.url_of(fs, path), path.rpartition("/")[2], storage.info(fs, path))
                for path in paths
            ]

    @cached_property
    def _has_single_file(self) -> bool:
        """True if the single output file is written. A CSV does not count: only its parts still have the types."""
        return bool(self.folder.file) and self.folder.file_format == self.plan.format and self.folder.is_finished()

    def _refuse_if_empty(self) -> None:
        url = self.folder.url
        if not self.plan.rows:
            raise Refused(f"The job at {url} had no rows.")
        if not self.parts and self.plan.steps:
            raise Refused(f"The job at {url} has no rows yet: a job of steps writes them after its last step.")
        if not self.parts:
            raise _no_results(self.folder)

    def read_part(self, number: int) -> bytes:
        """Return a part's bytes as they are now, since --retry-failed may replace it again and again."""
        while True:
            known = self._log.parts[number]
            try:
                return self._log.read(number)
            except Damaged:
                if self._log.load().parts.get(number, known).digest == known.digest:
                    raise

    def rows_in_part(self, number: int, paths: Iterable[ColumnPath]) -> Iterator[tuple[int, bool, Row]]:
        """Yield each row's position, whether it failed, and at least its values at these paths."""
        data = self.read_part(number)
        part = self._log.parts[number]  # after the read, which may have found a newer one
        if self.plan.format == "jsonl":
            rows: Iterable[Row] = map(json.loads, data.rstrip().split(b"\n"))
        else:
            columns = [".".join(path) for path in paths if path]
            batches = pq.ParquetFile(pa.BufferReader(data)).iter_batches(_READ_BATCH_ROWS, columns=columns)
            rows = (row for batch in batches for row in batch.to_pylist())
        held = positions.decode(part.positions)
        return zip(held.tolist(), np.isin(held, positions.decode(part.failed)).tolist(), rows, strict=True)

    def rows_at(self, wanted: Iterable[int]) -> dict[int, Row]:
        """Return the whole rows at these positions, as far as they are committed."""
        found = {}
        wanted_positions = np.fromiter(wanted, np.int64)
        for part in self.parts:
            held = positions.decode(part.positions)
            indices = np.flatnonzero(np.isin(held, wanted_positions))
            if not len(indices):
                continue
            start = 0
            for rows in formats.read_in_slices(self.plan.format, self.read_part(part.number)):
                for index in indices[(start <= indices) & (indices < start + len(rows))]:
                    [row] = Converter(rows.schema).rows(rows.slice(index - start, 1))
                    found[int(held[index])] = json.loads(row["line"]) if self.plan.format == "jsonl" else row
                if (start := start + len(rows)) > indices[-1]:
                    break
        return found

    @cached_property
    def sample_row(self) -> Row:
        """A row that has not failed, if there is one. A failed row has the same columns, without their values."""
        part = max(self.parts, key=lambda part: part.counts["rows_done"] > part.counts["rows_failed"])
        held = positions.decode(part.positions)
        position = int(held[np.isin(held, positions.decode(part.failed)).argmin()])
        return self.rows_at([position])[position]

    @cached_property
    def result_columns(self) -> ResultColumns:
        """The columns that hold the job's results."""
        return ResultColumns(self.sample_row, self.plan, self.plan.fingerprint.get("name"))


def results(output: Location) -> pa.Table:
    """Return any output as an Arrow table, in input order. Of an unfinished run, these are the rows that are done."""
    return _read_output(Folder(os.path.expanduser(output)))


def latest_results(output: str) -> pa.Table:
    """Return the rows that the latest job has done: those of the replacement, if one is under way."""
    folder = Folder(output)
    with folder.errors_as(Refused):
        replacement = folder.replacement_of(folder.plan())
        return _read_output(replacement if replacement.plan() else folder)


def first_input_digest(fields: Fields) -> str | None:
    """Return the hash of the first input file of the stored run with which this job would go on."""
    if isinstance(output := fields.get("output"), str | os.PathLike) and not fields.get("overwrite"):
        with suppress(Refused), storage.at_first_contact():  # the job's own checks say what is wrong
            with (folder := Folder(os.path.expanduser(output))).errors_as(Refused):
                plan = folder.unfinished_plan() or folder.plan()
            return plan.input.files[0].digest if plan and plan.input.files else None
    return None


def _read_output(folder: Folder) -> pa.Table:
    """Return the rows of a run, or of a single output file that has no records."""
    with folder.errors_as(Refused):
        if reader := OutputReader.open(folder):
            return reader.table()
        if folder.file and storage.is_file(folder.fs, folder.file):  # one that was copied without its records
            return _read_files(source.files_of(folder.url))
        raise _no_results(folder)


def _no_results(folder: Folder) -> Refused:
    return Refused(f"No results can be seen at {folder.url} from here. Is it on storage that both sides share?")


def _read_files(files: list[InputFile], order: list[int] | None = None) -> pa.Table:
    """Return the rows of these files as one table. `order` lists the indices of text files' rows as they are wanted."""
    if files[0].format == "parquet":
        return pa.concat_tables(formats.read("parquet", storage.read(*storage.locate(each.url))) for each in files)
    # Arrow's own JSON reader would turn text into dates, and fail on a column of mixed types.
    scanned = source.scan(files, ())
    rows = [item.row for item in source.rows_of(scanned)]
    return table([rows[index] for index in order] if order else rows, scanned.schema)
