"""The bytes of a part. In memory both formats are tables; that of JSONL has one column, the line."""

import io
import json
from collections.abc import Iterable
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from raybatch.column_types import is_json, to_json


def lines_table(lines: list[bytes]) -> pa.Table:
    return pa.table({"line": pa.array(lines, pa.large_binary())})


def write(kind: str, tables: Iterable[pa.Table], file: IO[bytes], salt: int = 0) -> None:
    """`salt` changes the bytes and not the rows."""
    writer = None
    for table in tables:
        if kind == "jsonl":
            file.write(b"\n".join(table["line"].to_pylist()) + b" " * salt + b"\n")
        else:
            writer = writer or pq.ParquetWriter(file, table.schema)
            writer.write_table(table)
    if writer:
        if salt:
            writer.add_key_value_metadata({"raybatch.salt": str(salt)})
        writer.close()


def read(kind: str, data: bytes) -> pa.Table:
    if kind == "jsonl":
        return lines_table(data.rstrip().split(b"\n"))
    return pq.ParquetFile(pa.BufferReader(data)).read()


def export(kind: str, rows: pa.Table) -> bytes:
    """Any table as the bytes of one file."""
    if kind == "jsonl":
        texts = [field.name for field in rows.schema if is_json(field)]
        decoded = (row | {name: json.loads(row[name] or "null") for name in texts} for row in rows.to_pylist())
        rows = lines_table([to_json(row) for row in decoded])
    buffer = io.BytesIO()
    write(kind, [rows], buffer)
    return buffer.getvalue()
