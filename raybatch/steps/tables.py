"""A job's tables as streams of bounded size: from the input, to and from their files, and beside a step's results.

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
from raybatch.output.positions import Bitmap
from raybatch.output.records import TableRecord
from raybatch.runner.reading import items_of, read_tasks
from raybatch.steps import columns
from raybatch.steps.columns import ERROR, FAILED_AT, IS_ASKED, IS_EMPTY, LINE, RESUMES_AT, mask_of, with_column
from raybatch.steps.step import Step
from raybatch.tasks.step_context import FOLDER, PLACE

Tables = Iterator[pa.Table]
_FILE_BYTES, _FILE_ROWS = 16 << 20, 10 * WINDOW_ROWS
_WRITING = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)


def of_the_input(source: Source, keeps_lines: bool) -> Tables:
    is_typed = all(file.kind.read_projected for file in source.files)
    inexact = [
        field.name for field in source.schema if not is_typed and contains_type(field.type, pa.types.is_floating)
    ]
    has_subfolders = any("/" in file.name for file in source.files)
    tasks = read_tasks(source, Bitmap(source.rows), WINDOW_ROWS, 1)
    everything = (item for task in tasks for item in items_of(task, keeps_lines))
    for items in chunked(everything, size_of_item, _FILE_BYTES, WINDOW_ROWS):
        rows, misfits = [item.row for item in items], dict[int, str]()
        made = table(rows, source.schema, misfits)
        for name in inexact:
            made = made.append_column(json_field(columns.exact(name)), table(rows, pa.schema([json_field(name)]))[0])
        own = {
            PLACE: columns.digits(np.array([item.position for item in items]), columns.POSITION_DIGITS),
            ERROR: pa.array([item.error or misfits.get(index) for index, item in enumerate(items)], pa.string()),
            FAILED_AT: pa.nulls(len(items), pa.int8()),
            RESUMES_AT: np.full(len(items), -1, np.int8),
            IS_EMPTY: np.zeros(len(items), bool),
            LINE: pa.array([item.line if item.row else None for item in items], pa.binary()),
        }
        if has_subfolders:  # where a row's relative image paths start
            own[FOLDER] = pa.array([item.folder for item in items], pa.string())
        for name, values in own.items():
            made = with_column(made, name, values)
        yield made


def to_retry(tables: Tables) -> Tables:
    for rows in tables:
        rows = rows.filter(rows[FAILED_AT].is_valid())
        rows = with_column(rows, RESUMES_AT, rows[FAILED_AT])
        yield with_column(
            with_column(rows, ERROR, pa.nulls(len(rows), pa.string())), FAILED_AT, pa.nulls(len(rows), pa.int8())
        )


def beside(tables: Tables, results: Tables) -> Iterator[tuple[pa.Table, pa.Table]]:
    """Each with the results of its asked rows. A table is cut where its results are, which may be far larger."""
    waiting = next(results)
    for rows in tables:
        while len(asked := np.flatnonzero(mask_of(rows[IS_ASKED]))) > len(waiting):
            if len(waiting):
                yield rows[: asked[len(waiting)]], waiting
                rows = rows[asked[len(waiting)] :]
            waiting = next(results)
        yield rows, waiting[: len(asked)]
        waiting = waiting[len(asked) :]


def recut(tables: Iterable[pa.Table], most_rows: int, most_bytes: int = _FILE_BYTES) -> Tables:
    """With small ones joined, and large ones split."""
    waiting: list[pa.Table] = []
    count = size = given = 0
    for rows in tables:
        waiting.append(rows)
        count, size = count + len(rows), size + rows.nbytes
        if count >= most_rows or (count and size >= most_bytes):
            whole, step = pa.concat_tables(waiting), max(1, min(most_rows, count * most_bytes // max(1, size)))
            for start in range(0, count - count % step, step):
                yield whole[start : start + step].combine_chunks()
            waiting, given = [whole[count - count % step :]], 1
            count, size = len(waiting[0]), waiting[0].nbytes
    if count or not given:
        yield pa.concat_tables(waiting).combine_chunks()


def write(folder: StepsFolder, name: str, tables: Tables, step: Step | None) -> TableRecord:
    """With what `step` asks of them as Parquet files, for its run. Nothing counts until the record is committed."""
    digests, counts = list[str](), Counter[str]()
    for rows in recut(tables, _FILE_ROWS):
        with pa.ipc.new_stream(sink := io.BytesIO(), rows.schema, options=_WRITING) as writer:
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
    of_the_step = {"fingerprint": step.fingerprint, "model": step.model} if step else {}
    figures = {each: counts[each] for each in ("rows", "asked", "retried", "failed", "may_be_retried")}
    return TableRecord.model_validate(
        {"folder": name, "digests": digests, "arrow": rows.schema} | figures | of_the_step
    )


def read(folder: StepsFolder, record: TableRecord) -> Tables:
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
    return JobFailed(
        f"{url} is missing, or not as raybatch wrote it. If another driver is at work here, run again once it has "
        "ended. Otherwise restore it, or start again with --overwrite."
    )


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
