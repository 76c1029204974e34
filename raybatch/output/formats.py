"""Writes rows as Parquet, JSONL or CSV, and reads parts back.

In memory a part is always a table. That of a JSONL part has one column, which holds each line.
"""

import base64
import codecs
import csv
import io
import itertools
import logging
import math
from collections.abc import Collection, Iterable, Iterator
from decimal import Decimal
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from raybatch.column_types import as_text, as_valid_json, to_json
from raybatch.datatypes import Row, chunked
from raybatch.inputs import arrow_rows, formula_guard, parquet
from raybatch.inputs.arrow_rows import RowConverter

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


def write(kind: str, tables: Iterable[pa.Table], file: IO[bytes], salt: int = 0) -> None:
    """Write tables as one file of this format. `salt` changes the bytes and not the rows."""
    if kind == "csv":
        return write_csv(tables, file)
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
    write(kind, [rows], buffer)
    return buffer.getvalue()


_EXCEL_MAX_ROWS = 1 << 20
_EXCEL_MAX_CHARACTERS = 32_767


def write_csv(tables: Iterable[pa.Table], file: IO[bytes]) -> None:
    """Write a CSV that a spreadsheet opens with its accents intact, and in which it runs no cell as a formula.

    Every text is quoted, since some spreadsheets also split at semicolons and tabs.
    """
    count = longest = 0
    file.write(codecs.BOM_UTF8)  # without which Excel assumes the system's own encoding
    for table in tables:
        rows = (row.values() for batch in table.to_batches(1024) for row in RowConverter(table.schema).rows(batch))
        lines = csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC)
        for values in itertools.chain([] if count else [table.column_names], rows):
            lines.writerow(cells := list(map(_csv_cell, values)))
            count += 1
            longest = max([longest, *(len(each) for each in cells if isinstance(each, str))])
        file.write(text.getvalue().encode(errors="backslashreplace"))
    if count > _EXCEL_MAX_ROWS or longest > _EXCEL_MAX_CHARACTERS:
        limits = f"{_EXCEL_MAX_ROWS:,} rows, and {_EXCEL_MAX_CHARACTERS:,} characters in a cell"
        log.warning("The CSV is whole, but Excel shows only %s.", limits)


def _csv_cell(value: object) -> object:
    value = as_text(value)
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        return ""
    if isinstance(value, int | float | Decimal):
        return value
    if isinstance(value, bytes):
        value = base64.b64encode(value).decode()
    text = to_json(value).decode() if isinstance(value, dict | list | tuple) else str(value)
    return formula_guard.add(text)
