"""Reads a run's committed rows back: as one table, as files to stream, part by part, or into the single output file."""

import hashlib
import itertools
import json
import logging
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from operator import attrgetter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raybatch import storage
from raybatch.column_types import table
from raybatch.datatypes import Fields, Location, Row, chunked
from raybatch.errors import Refused
from raybatch.inputs import source
from raybatch.inputs.arrow_rows import RowConverter
from raybatch.inputs.files import InputFile, describe_file
from raybatch.output import formats, positions
from raybatch.output.find_result_columns import ColumnPath, ResultColumns, input_columns
from raybatch.output.finished_rows import OUTPUT_ROWS
from raybatch.output.folder import Damaged, OutputFolder
from raybatch.output.metadata import PartRecord, RunRecord, SchemaRecord
from raybatch.output.part_log import PartLog
from raybatch.output.positions import Positions

log = logging.getLogger(__name__)

_READ_BATCH_ROWS = 256


@dataclass
class OutputReader:
    """Reads the committed rows of one run, finished or not, and nothing that is stray, damaged or of an older run.

    Only `table` holds more than one part in memory. Without `verify_at_once`, a part is hashed only when it is read.
    """

    folder: OutputFolder
    plan: RunRecord
    verify_at_once: bool = True
    step: str | None = None  # the name of the step whose results are meant

    @classmethod
    def open(cls, folder: OutputFolder) -> "OutputReader | None":
        """Return a reader of the run at an output, or None if there is no run record."""
        with folder.errors_as(Refused):
            folder = folder.with_all_parts()
            plan = folder.plan()
        return cls(folder, plan) if plan else None

    @cached_property
    def _log(self) -> PartLog:
        return PartLog(self.folder, self.plan.id, self.plan.format).load(self.verify_at_once)

    @property
    def parts(self) -> list[PartRecord]:
        return list(self._log.parts.values())

    @property
    def parts_with_rows(self) -> list[PartRecord]:
        """The parts, without those in which a program has dropped every row."""
        return [part for part in self.parts if part.counts.get(OUTPUT_ROWS, 1)]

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
        if self.plan.format == "jsonl" and not self.parts_with_rows:
            return pa.table({"error": pa.array([], pa.string())})
        if self._has_single_file:
            return _read_files(self.files())
        if self.plan.format == "parquet":
            return pa.concat_tables(in_input_order(self._log))
        return _read_files(self.files(), self.row_positions().argsort(kind="stable").tolist())

    def row_positions(self) -> Positions:
        """Return the input position of each output row, part by part."""
        return np.concatenate([part.row_positions for part in self.parts])

    def files(self) -> list[InputFile]:
        """Return the files that hold the rows, to be streamed as an input is: the single file, or else the parts."""
        fs = self.folder.fs
        with self.folder.errors_as(Refused):
            self._refuse_if_empty()
            if not (numbers := [part.number for part in self.parts_with_rows]) and not self._has_single_file:
                raise Refused(f"The job at {self.folder.url} has no output rows.")
            paths = [str(self.folder.file)] if self._has_single_file else map(self._log.path, numbers)
            return [
                describe_file(storage.url_of(fs, path), path.rpartition("/")[2], storage.info(fs, path))
                for path in paths
            ]

    @cached_property
    def _has_single_file(self) -> bool:
        """True if the single output file is written. Of a CSV or a workbook, only the parts still have the types."""
        return bool(self.folder.file) and self.folder.file_format == self.plan.format and self.folder.is_finished()

    def _refuse_if_empty(self) -> None:
        url = self.folder.url
        if not self.plan.rows:
            raise Refused(f"The job at {url} had no rows.")
        if not self.parts and self.plan.steps:
            raise Refused(f"The job at {url} has no rows yet: none has passed its last step.")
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
        """Yield each row's input position, whether that has failed, and at least its values at these paths."""
        data = self.read_part(number)
        part = self._log.parts[number]  # after the read, which may have found a newer one
        if self.plan.format == "jsonl":
            rows: Iterable[Row] = map(json.loads, data.rstrip().split(b"\n"))
        else:
            columns = [".".join(path[:1] if self._has_gathered_steps else path) for path in paths if path]
            batches = pq.ParquetFile(pa.BufferReader(data)).iter_batches(_READ_BATCH_ROWS, columns=columns)
            rows = (row for batch in batches for row in batch.to_pylist())
        held = part.row_positions
        found = zip(held.tolist(), np.isin(held, positions.decode(part.failed)).tolist(), rows, strict=True)
        if not self._has_gathered_steps:
            return found
        return ((position, has_failed, each) for position, has_failed, row in found for each in self._ungathered(row))

    @cached_property
    def _has_gathered_steps(self) -> bool:
        steps = self.plan.steps.steps if self.plan.steps and self.step else []
        return any(step.fingerprint.get("gather") for step in steps)

    def _ungathered(self, row: Row) -> list[Row]:
        """Return a row once for each result of the reader's step, where a later step has gathered those."""
        if not (self.step and isinstance(results := row.get(self.step), list)):
            return [row]
        return [inner for each in results or [None] for inner in self._ungathered(row | {self.step: each})]

    def rows_at(self, wanted: Iterable[int], is_preferred: Callable[[Row], object] = bool) -> dict[int, Row]:
        """Return a whole output row for each of these positions that has any: the first that is preferred."""
        found = dict[int, Row]()
        wanted_positions = np.fromiter(wanted, np.int64)
        for part in self.parts:
            held = part.row_positions
            indices = np.flatnonzero(np.isin(held, wanted_positions))
            if not len(indices):
                continue
            start = 0
            for rows in formats.read_in_slices(self.plan.format, self.read_part(part.number)):
                for index in indices[(start <= indices) & (indices < start + len(rows))]:
                    if (position := int(held[index])) not in found or not is_preferred(found[position]):
                        [row] = RowConverter(rows.schema).rows(rows.slice(index - start, 1))
                        several = self._ungathered(json.loads(row["line"]) if self.plan.format == "jsonl" else row)
                        found[position] = next(filter(is_preferred, several), several[0])
                if (start := start + len(rows)) > indices[-1]:
                    break
        return found

    @cached_property
    def sample_row(self) -> Row:
        """A row that has not failed, if there is one. A failed row has the same columns, without their values."""
        parts = sorted(self.parts_with_rows, key=lambda part: part.counts["rows_done"] == part.counts["rows_failed"])
        if self.step is None:
            held = parts[0].row_positions
            position = int(held[np.isin(held, positions.decode(parts[0].failed)).argmin()])
            return self.rows_at([position])[position]
        rows = (each for part in parts for each in self.rows_in_part(part.number, [[self.step]]))
        position = next((position for position, _, row in rows if self.has_answer(row)), parts[0].row_positions[0])
        return self.rows_at([position], self.has_answer)[position]

    def has_answer(self, row: Row) -> bool:
        """True if the reader's step has answered this row. Without a step, any row counts."""
        return not self.step or bool((results := row.get(self.step)) and not results["error"])

    @property
    def fingerprint(self) -> Fields:
        """The fingerprint of the run, or of the reader's step."""
        steps = self.plan.steps.steps if self.plan.steps else []
        return next((each.fingerprint for each in steps if each.name == (self.step or "")), self.plan.fingerprint)

    @cached_property
    def result_columns(self) -> ResultColumns:
        """The columns that hold the job's results."""
        return ResultColumns(self.sample_row, self.plan, self.fingerprint.get("name"))


def results(output: Location) -> pa.Table:
    """Return any output as an Arrow table, in input order. Of an unfinished run, these are the rows that are done."""
    return _read_output(OutputFolder(os.path.expanduser(output)))


def latest_results(output: str) -> pa.Table:
    """Return the rows that the latest job has done: those of the replacement, if one is under way."""
    folder = OutputFolder(output)
    with folder.errors_as(Refused):
        replacement = folder.replacement_of(folder.plan())
        return _read_output(replacement if replacement.plan() else folder)


def first_input_digest(fields: Fields) -> str | None:
    """Return the hash of the first input file of the stored run with which this job would go on."""
    if isinstance(output := fields.get("output"), str | os.PathLike) and not fields.get("overwrite"):
        with suppress(Refused), storage.startup_retries():  # the job's own checks say what is wrong
            with (folder := OutputFolder(os.path.expanduser(output))).errors_as(Refused):
                plan = folder.unfinished_plan() or folder.plan()
            return plan.input.files[0].digest if plan and plan.input.files else None
    return None


def _read_output(folder: OutputFolder) -> pa.Table:
    """Return the rows of a run, or of a single output file that has no records."""
    with folder.errors_as(Refused):
        if reader := OutputReader.open(folder):
            return reader.table()
        if folder.file and storage.is_file(folder.fs, folder.file):  # one that was copied without its records
            return _read_files(source.files_of(folder.url))
        raise _no_results(folder)


def _no_results(folder: OutputFolder) -> Refused:
    return Refused(f"No results can be seen at {folder.url} from here. Is it on storage that both sides share?")


def _read_files(files: list[InputFile], order: list[int] | None = None) -> pa.Table:
    """Return the rows of these files as one table. `order` lists the indices of text files' rows as they are wanted."""
    if files[0].format == "parquet":
        return pa.concat_tables(formats.read("parquet", storage.read(*storage.locate(each.url))) for each in files)
    # Arrow's own JSON reader would turn text into dates, and fail on a column of mixed types.
    scanned = source.scan(files, ())
    rows = [item.row for item in source.rows_of(scanned)]
    return table([rows[index] for index in order] if order else rows, scanned.schema)


SORT_MEMORY_BYTES = 64 << 20  # of decoded rows
_SPILL_FILES = 64
_POSITION = -1  # the index of the column that holds the rows' positions while they are sorted

# Rows, and a position that no later rows lie below.
_Chunk = tuple[pa.Table, int]


def write_single_file(parts: PartLog) -> None:
    """Write the single output file from all parts, and remember its hash."""
    folder = parts.folder
    assert folder.file
    spill_folder = folder.root if storage.is_local(folder.fs) else None
    plan = folder.plan() if folder.file_format != parts.kind else None
    inputs = input_columns(plan) if plan else ()
    with storage.replacing(folder.fs, folder.file, staging=folder.root) as file:
        formats.write_file(str(folder.file_format), partial(in_input_order, parts, spill_folder), file, inputs)
        file.seek(0)
        digest = hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
        folder.check_owned_by(parts.run_id)
    parts.record_single_file(digest)


def in_input_order(parts: PartLog, spill_folder: str | None = None) -> Iterator[pa.Table]:
    """Yield the committed rows in input order, in bounded memory."""
    widened = parts.widened_schema()
    schema = widened or formats.schema_of(parts.kind, parts.read(min(parts.parts)))
    places_of, count = _places_in_the_output(list(parts.parts.values()))
    if not count:
        yield schema.empty_table()
    for rows in _sort_chunks(_chunks(parts, widened, places_of), 0, count, spill_folder):
        yield pa.table(rows.columns[:_POSITION], schema=schema)


def _places_in_the_output(parts: list[PartRecord]) -> tuple[Callable[[PartRecord], Positions], int]:
    """Return a function that numbers a part's rows in the output's order, and a bound above all those numbers."""
    end = max(int(positions.decode(part.positions)[-1]) for part in parts) + 1
    if parts[0].sizes is None:
        return attrgetter("row_positions"), end
    sizes = np.zeros(end, np.int32)
    for part in parts:
        sizes[positions.decode(part.positions)] = positions.decode(str(part.sizes))
    ends = sizes.cumsum(dtype=np.int64)

    def places_of(part: PartRecord) -> Positions:
        held = part.row_positions
        return np.asarray(ends[held] - held.searchsorted(held, side="right") + np.arange(len(held)))

    return places_of, int(ends[-1])


def _chunks(
    parts: PartLog, widened: pa.Schema | None, places_of: Callable[[PartRecord], Positions]
) -> Iterator[_Chunk]:
    """Yield the parts' rows with their places, beginning with the part whose first place is lowest."""
    firsts = sorted((int(first), number) for number, part in parts.parts.items() for first in places_of(part)[:1])
    for (_, number), (next_first, _) in itertools.pairwise([*firsts, (sys.maxsize, 0)]):
        held = places_of(parts.parts[number])
        for rows in formats.read_in_slices(parts.kind, parts.read_as(number, widened)):
            yield rows.append_column("position", pa.array(held[: len(rows)])), min(int(held[0]), next_first)
            held = held[len(rows) :]


def _sort_by_position(tables: list[pa.Table]) -> pa.Table:
    whole = pa.concat_tables(tables)
    return whole.take(whole.column(_POSITION).to_numpy().argsort())


def _sort_chunks(chunks: Iterator[_Chunk], low: int, high: int, spill_folder: str | None) -> Iterator[pa.Table]:
    """Yield rows whose positions lie from `low` up to `high`, sorted.

    Rows usually come nearly in order, and then nothing goes to disk.
    """
    waiting: list[pa.Table] = []
    size = 0
    for rows, floor in chunks:
        waiting.append(rows)
        size += rows.nbytes
        if size >= SORT_MEMORY_BYTES and high - low > 1:
            rows = _sort_by_position(waiting)
            ready = int(np.searchsorted(rows.column(_POSITION).to_numpy(), floor))
            if ready:
                yield rows[:ready]
            waiting = [rows[ready:]]
            low += ready
            if (size := waiting[0].nbytes) >= SORT_MEMORY_BYTES // 2:
                rest = itertools.chain(_pop_all(waiting), (table for table, _ in chunks))
                del rows
                yield from _sort_on_disk(rest, low, high, spill_folder)
                return
    if size:
        yield _sort_by_position(waiting)


def _pop_all(tables: list[pa.Table]) -> Iterator[pa.Table]:
    while tables:
        yield tables.pop()


def _sort_on_disk(tables: Iterator[pa.Table], low: int, high: int, spill_folder: str | None) -> Iterator[pa.Table]:
    """Split the rows into temporary files by ranges of positions, and sort each range on its own."""
    edges = np.unique(np.linspace(low, high, _SPILL_FILES + 1).astype(np.int64))
    options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
    with ExitStack() as stack:
        files = [stack.enter_context(tempfile.TemporaryFile(dir=spill_folder)) for _ in edges[1:]]
        writers: list[pa.ipc.RecordBatchStreamWriter] = []
        for group in chunked(tables, attrgetter("nbytes"), SORT_MEMORY_BYTES // 4):  # each costs a write to every file
            rows = _sort_by_position(group)
            writers = writers or [pa.ipc.new_stream(file, rows.schema, options=options) for file in files]
            cuts = np.searchsorted(rows.column(_POSITION).to_numpy(), edges)
            for writer, (start, stop) in zip(writers, itertools.pairwise(cuts), strict=True):
                writer.write_table(rows[start:stop])
        for writer, file, (start, stop) in zip(writers, files, itertools.pairwise(edges), strict=True):
            writer.close()
            file.seek(0)
            spilled = ((pa.table(batch), int(start)) for batch in pa.ipc.open_stream(file))
            yield from _sort_chunks(spilled, int(start), int(stop), spill_folder)
            file.close()
