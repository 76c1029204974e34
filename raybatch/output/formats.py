"""Writes rows as Parquet, JSONL, CSV or a workbook, and reads parts back.

In memory a part is always a table. That of a JSONL part has one column, which holds each line.
"""

import codecs
import csv
import io
import logging
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from decimal import Decimal
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from raybatch.column_types import as_text, as_valid_json, to_json
from raybatch.datatypes import Row, chunked
from raybatch.inputs import arrow_rows, formula_guard, parquet
from raybatch.output import plain_columns, workbook

log = logging.getLogger(__name__)

_SLICE_BYTES = 8 << 20


def lines_table(lines: list[bytes]) -> pa.Table:
    """Return the table that stands for these JSON lines."""
    return pa.table({"line": pa.array(lines, pa.large_binary())})


def json_line(line: bytes | None, row: Row, results: Row, texts: Collection[str]) -> bytes:
    """Return an input row with its results as a JSON line. `texts` are its binary columns that hold text."""
    if line:  # the input's own text keeps what parsing would change, such as the digits of 0.10000000000000000001
        return as_valid_json(line)[:-1] + b", " + to_json(results)[1:]
    row = row | results
    return to_json(row | {name: as_text(row[name]) for name in texts if name in row})


def write_file(
    kind: str, read: Callable[[], Iterable[pa.Table]], file: IO[bytes], inputs: Collection[str] = ()
) -> None:
    """Write the tables that `read` gives as one file of any format. `inputs` are as for `lines_of`."""
    if kind == "csv":
        _write_csv(plain_columns.lines_of(read, inputs), file)
    elif kind == "xlsx":
        workbook.write(plain_columns.lines_of(read, inputs), file)
    else:
        write(kind, read(), file)


def write(kind: str, tables: Iterable[pa.Table], file: IO[bytes], salt: int = 0) -> None:
    """Write tables as one file of JSONL or Parquet. `salt` changes the bytes and not the rows."""
    writer = None
    for table in tables:
        if kind == "jsonl":
            file.write(b"\n".join(table["line"].to_pylist()) + b" " * salt + b"\n" * bool(len(table)))
        else:
            writer = writer or pq.ParquetWriter(file, table.schema)
            writer.write_table(table)
    if writer:
        if salt:
            writer.add_key_value_metadata({"raybatch.salt": str(salt)})
        writer.close()


def read(kind: str, data: bytes) -> pa.Table:
    """Return a part's bytes as a table."""
    if kind == "jsonl":
        return lines_table(data.rstrip().split(b"\n") if data.strip() else [])
    return pq.ParquetFile(pa.BufferReader(data)).read()


def schema_of(kind: str, data: bytes) -> pa.Schema:
    return lines_table([]).schema if kind == "jsonl" else pq.read_schema(pa.BufferReader(data))


def read_in_slices(kind: str, data: bytes) -> Iterator[pa.Table]:
    """Yield a part's rows as tables whose decoded size is bounded, and which therefore have no dictionary columns."""
    if kind == "jsonl":
        yield read(kind, data)
        return
    source = pq.ParquetFile(pa.BufferReader(data))
    dense = pa.schema(field.with_type(arrow_rows.without_dictionaries(field.type)) for field in source.schema_arrow)
    stored = (batch for group in range(source.num_row_groups) for batch in parquet.small_batches(source, group))
    batches = (batch if batch.schema == dense else batch.cast(dense) for batch in stored)
    for group in chunked(batches, lambda batch: batch.get_total_buffer_size(), _SLICE_BYTES):
        yield pa.Table.from_batches(group).combine_chunks()


def export(kind: str, rows: pa.Table) -> bytes:
    """Return any table as the bytes of one file of this format."""
    if kind == "jsonl":
        rows = lines_table([to_json(item.row) for item in arrow_rows.items_of(rows)])
    buffer = io.BytesIO()
    write_file(kind, lambda: [rows], buffer)
    return buffer.getvalue()


def _write_csv(lines: Iterator[Sequence[object]], file: IO[bytes]) -> None:
    """Write a CSV that a spreadsheet opens with its accents intact, and in which it runs no cell as a formula.

    Every text is quoted, since some spreadsheets also split at semicolons and tabs.
    """
    count = longest = 0
    file.write(codecs.BOM_UTF8)  # without which Excel assumes the system's own encoding
    writer = csv.writer(codecs.getwriter("utf-8")(file, "backslashreplace"), quoting=csv.QUOTE_NONNUMERIC)
    for values in lines:
        writer.writerow(cells := list(map(_csv_cell, values)))
        count += 1
        longest = max([longest, *(len(each) for each in cells if isinstance(each, str))])
    if count - 1 > workbook.MAX_ROWS or longest > workbook.MAX_CHARACTERS:
        limits = f"{workbook.MAX_ROWS + 1:,} rows, and {workbook.MAX_CHARACTERS:,} characters in a cell"
        log.warning("The CSV is whole, but Excel shows only %s.", limits)


def _csv_cell(value: object) -> object:
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        return ""
    return value if isinstance(value, int | float | Decimal) else formula_guard.add(plain_columns.text_of(value))
