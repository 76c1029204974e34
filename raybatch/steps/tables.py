"""Reads and writes the tables between a job's steps, as streams of bounded size.

Every stream has at least one table, which may be empty, so that its columns are known.
"""

import hashlib
import io
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raybatch import storage
from raybatch.column_types import contains_type, json_field, table
from raybatch.datatypes import chunked, size_of_item
from raybatch.errors import JobFailed
from raybatch.inputs.source import Source
from raybatch.job.fields import WINDOW_ROWS
from raybatch.output.folder import INPUT_FOLDER, ROWS_FOLDER, StepsFolder
from raybatch.output.metadata import TableRecord
from raybatch.output.positions import Bitmap
from raybatch.runner.reading import items_of, read_tasks
from raybatch.steps import internal_columns
from raybatch.steps.internal_columns import ERROR, FAILED_AT, IS_ASKED, IS_EMPTY, LINE, RESUMES_AT, mask_of, with_column
from raybatch.steps.step import Step
from raybatch.tasks.step_context import FOLDER, SORT_KEY

Tables = Iterator[pa.Table]
_FILE_BYTES = 16 << 20
_FILE_ROWS = 10 * WINDOW_ROWS
_WRITE_OPTIONS = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)


def from_input(source: Source, keeps_lines: bool) -> Tables:
    """Yield the input's rows as tables, with the bookkeeping columns that the steps need."""
    is_typed = all(file.kind.read_projected for file in source.files)
    inexact = [
        field.name for field in source.schema if not is_typed and contains_type(field.type, pa.types.is_floating)
    ]
    has_subfolders = any("/" in file.name for file in source.files)
    tasks = read_tasks(source, Bitmap(source.rows), WINDOW_ROWS, 1)
    everything = (item for task in tasks for item in items_of(task, keeps_lines))
    for items in chunked(everything, size_of_item, _FILE_BYTES, WINDOW_ROWS):
        rows = [item.row for item in items]
        misfits = dict[int, str]()
        converted = table(rows, source.schema, misfits)
        for name in inexact:
            converted = converted.append_column(
                json_field(internal_columns.exact(name)), table(rows, pa.schema([json_field(name)]))[0]
            )
        bookkeeping = {
            SORT_KEY: internal_columns.digits(
                np.array([item.position for item in items]), internal_columns.POSITION_DIGITS
            ),
            ERROR: pa.array([item.error or misfits.get(index) for index, item in enumerate(items)], pa.string()),
            FAILED_AT: pa.nulls(len(items), pa.int8()),
            RESUMES_AT: np.full(len(items), -1, np.int8),
            IS_EMPTY: np.zeros(len(items), bool),
            LINE: pa.array([item.line if item.row else None for item in items], pa.binary()),
        }
        if has_subfolders:  # where a row's relative image paths start
            bookkeeping[FOLDER] = pa.array([item.folder for item in items], pa.string())
        for name, values in bookkeeping.items():
            converted = with_column(converted, name, values)
        yield converted


def to_retry(tables: Tables) -> Tables:
    """Yield the failed rows, cleared of their errors and set to resume at the step where they failed."""
    for rows in tables:
        rows = rows.filter(rows[FAILED_AT].is_valid())
        rows = with_column(rows, RESUMES_AT, rows[FAILED_AT])
        rows = with_column(rows, ERROR, pa.nulls(len(rows), pa.string()))
        yield with_column(rows, FAILED_AT, pa.nulls(len(rows), pa.int8()))


def paired_with_results(tables: Tables, results: Tables) -> Iterator[tuple[pa.Table, pa.Table]]:
    """Yield each table with the results of its asked rows.

    A table is split where the results are, since they may be far larger.
    """
    waiting = next(results)
    for rows in tables:
        while len(asked := np.flatnonzero(mask_of(rows[IS_ASKED]))) > len(waiting):
            if len(waiting):
                yield rows[: asked[len(waiting)]], waiting
                rows = rows[asked[len(waiting)] :]
            waiting = next(results)
        yield rows, waiting[: len(asked)]
        waiting = waiting[len(asked) :]


def rechunk(tables: Iterable[pa.Table], max_rows: int, max_bytes: int = _FILE_BYTES) -> Tables:
    """Yield the same rows in tables within these limits, with small ones joined and large ones split."""
    waiting: list[pa.Table] = []
    count = size = 0
    has_yielded = False
    for rows in tables:
        waiting.append(rows)
        count = count + len(rows)
        size = size + rows.nbytes
        if count >= max_rows or (count and size >= max_bytes):
            whole = pa.concat_tables(waiting)
            chunk_rows = max(1, min(max_rows, count * max_bytes // max(1, size)))
            for start in range(0, count - count % chunk_rows, chunk_rows):
                yield whole[start : start + chunk_rows].combine_chunks()
            waiting = [whole[count - count % chunk_rows :]]
            has_yielded = True
            count = len(waiting[0])
            size = waiting[0].nbytes
    if count or not has_yielded:
        yield pa.concat_tables(waiting).combine_chunks()


def write(folder: StepsFolder, name: str, tables: Tables, step: Step | None) -> TableRecord:
    """Write a table's files, and the rows that `step` asks as Parquet input for its run.

    Nothing counts until the returned record is committed.
    """
    digests = list[str]()
    counts = Counter[str]()
    for rows in rechunk(tables, _FILE_ROWS):
        with pa.ipc.new_stream(sink := io.BytesIO(), rows.schema, options=_WRITE_OPTIONS) as writer:
            writer.write_table(rows)
        storage.replace(
            folder.folder.fs, folder.path(name, ROWS_FOLDER, f"{len(digests)}.arrows"), data := sink.getvalue()
        )
        if step and len(asked := step.input_of(rows)):
            pq.write_table(asked, sink := io.BytesIO(), row_group_size=WINDOW_ROWS)
            storage.replace(
                folder.folder.fs, folder.path(name, INPUT_FOLDER, f"{len(digests)}.parquet"), sink.getvalue()
            )
            counts.update(asked=len(asked), retried=int((rows[RESUMES_AT].to_numpy() == step.index).sum()))
        digests.append(_digest(data))
        failed, may_be_retried = (len(rows) - rows[each].null_count for each in (ERROR, FAILED_AT))
        counts.update(rows=len(rows), failed=failed, may_be_retried=may_be_retried)
    step_fields = {"fingerprint": step.fingerprint, "model": step.model} if step else {}
    figures = {each: counts[each] for each in ("rows", "asked", "retried", "failed", "may_be_retried")}
    return TableRecord.model_validate(
        {"folder": name, "digests": digests, "arrow": rows.schema} | figures | step_fields
    )


def read(folder: StepsFolder, record: TableRecord) -> Tables:
    """Yield a stored table, file by file, and check each file's digest."""
    for number, digest in enumerate(record.digests):
        name = (record.folder, ROWS_FOLDER, f"{number}.arrows")
        try:
            data = storage.read(folder.folder.fs, folder.path(*name))
        except FileNotFoundError:
            data = b""
        if _digest(data) != digest:
            raise not_as_written(folder.url(*name))
        yield pa.ipc.open_stream(data).read_all()


def not_as_written(url: str) -> JobFailed:
    """Return the error for a file that is missing or changed."""
    return JobFailed(
        f"{url} is missing, or not as raybatch wrote it. If another driver is at work here, run again once it has "
        "ended. Otherwise restore it, or start again with --overwrite."
    )


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
