"""A file of a Delta table: Parquet, less its deleted rows, with the table's columns. delta_log.py notes those."""

import base64
import itertools
import zlib
from collections.abc import Collection, Iterator

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raybatch.column_types import schema_from_text
from raybatch.inputs import columnar, parquet
from raybatch.inputs.carried import Carrying
from raybatch.inputs.files import InputFile
from raybatch.inputs.formats import FileStats, Format, Piece
from raybatch.records import Item


def packed(data: bytes) -> str:
    return base64.b64encode(zlib.compress(data)).decode()


def _unpacked(text: str) -> bytes:
    return zlib.decompress(base64.b64decode(text))


def _kept_rows(file: InputFile, count: int) -> NDArray[np.bool_]:
    return ~np.unpackbits(np.frombuffer(_unpacked(file.dialect["deleted"]), np.uint8), count=count).astype(bool)


def _scan(file: InputFile, wanted: Collection[str], start: int) -> FileStats:
    with parquet.reopened(file) as source:
        pieces = parquet.row_groups(source)
    if "deleted" in file.dialect:
        starts = [0, *itertools.accumulate(piece.rows for piece in pieces)]
        kept = _kept_rows(file, starts[-1])
        for piece, (first, end) in zip(pieces, itertools.pairwise(starts), strict=True):
            piece.line, piece.rows = first, int(kept[first:end].sum())
    return columnar.stats_of(file, schema_from_text(file.dialect["schema"]), pieces)


def _read(file: InputFile, piece: Piece, carrying: Carrying | None = None) -> Iterator[Item]:
    schema = schema_from_text(file.dialect["schema"])
    with parquet.reopened(file) as source:
        batches = parquet.batches_of(file, source, piece)
        if not piece.chosen:
            batches = columnar.gathered(batches, source.schema_arrow)
        if "deleted" in file.dialect:
            batches = _only(batches, _kept_rows(file, source.metadata.num_rows)[piece.line :])
        if piece.chosen:
            batches = columnar.gathered(columnar.selected_rows(batches, piece), source.schema_arrow)
        yield from columnar.items_of(file, piece, _as_in_the_table(batches, file, schema.names), schema, carrying)


def _read_columns(file: InputFile, splits: list[Piece], names: Collection[str]) -> Iterator[pa.Table]:
    stored_names = [stored.name for _, stored in _fields(file, names)]
    with parquet.reopened(file) as source:
        # The row groups between two splits have only deleted rows.
        batches = parquet.large_batches(file, source, list(range(splits[0].start, splits[-1].start + 1)), stored_names)
        if "deleted" in file.dialect:
            batches = _only(batches, _kept_rows(file, source.metadata.num_rows)[splits[0].line :])
        yield from _as_in_the_table(batches, file, names) if names else batches


def _fields(file: InputFile, names: Collection[str]) -> list[tuple[pa.Field, pa.Field]]:
    """Return each of these columns as the table has it, and as its files store it."""
    schema = schema_from_text(file.dialect["schema"])
    stored = schema_from_text(file.dialect["stored"]) if "stored" in file.dialect else schema
    wanted = set(names)
    return [(field, as_stored) for field, as_stored in zip(schema, stored, strict=True) if field.name in wanted]


def _only(batches: Iterator[pa.RecordBatch], kept: NDArray[np.bool_]) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        if len(rest := batch.filter(kept[: len(batch)])):
            yield rest
        kept = kept[len(batch) :]


def _as_in_the_table(batches: Iterator[pa.RecordBatch], file: InputFile, names: Collection[str]) -> Iterator[pa.Table]:
    """Yield these columns of a file's batches with the table's names and types.

    A file lacks its partition's columns, and has the others as they were when it was written.
    """
    fields = _fields(file, names)
    schema = pa.schema(field for field, _ in fields)
    constants = {}
    if "partition" in file.dialect:
        keys, row = file.dialect["partition"]
        whole = schema_from_text(file.dialect["schema"])
        values = pa.ipc.read_record_batch(pa.py_buffer(_unpacked(row)), pa.schema(map(whole.field, keys)))
        constants = {key: values[key][0] for key in keys}

    def column(rows: pa.Table, field: pa.Field, as_stored: pa.Field) -> pa.Array:
        if field.name in constants:
            return pa.repeat(constants[field.name], len(rows))
        if as_stored.name not in rows.schema.names:
            return pa.nulls(len(rows), field.type)
        chunks = rows[as_stored.name].cast(as_stored.type).chunks
        return pa.chunked_array([chunk.view(field.type) for chunk in chunks], field.type)

    for rows in map(pa.table, batches):
        if rows.schema == schema and "stored" not in file.dialect and not constants:
            yield rows
        else:
            yield pa.table([column(rows, *each) for each in fields], schema=schema)


FORMAT = Format((), _scan, _read, read_carrying=_read, read_columns=_read_columns, is_slow_to_scan=False)
