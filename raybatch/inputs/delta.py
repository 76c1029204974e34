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
        batches = columnar.gathered(parquet.small_batches(source, piece.start), source.schema_arrow)
        if "deleted" in file.dialect:
            batches = _only(batches, _kept_rows(file, source.metadata.num_rows)[piece.line :])
        yield from columnar.items_of(file, piece, _as_in_the_table(batches, file, schema), schema, carrying)


def _only(batches: Iterator[pa.RecordBatch], kept: NDArray[np.bool_]) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        if len(rest := batch.filter(kept[: len(batch)])):
            yield rest
        kept = kept[len(batch) :]


def _as_in_the_table(batches: Iterator[pa.RecordBatch], file: InputFile, schema: pa.Schema) -> Iterator[pa.Table]:
    """A file lacks its partition's columns, and has the others as they were when it was written."""
    stored = schema_from_text(file.dialect["stored"]) if "stored" in file.dialect else schema
    constants = {}
    if "partition" in file.dialect:
        names, row = file.dialect["partition"]
        values = pa.ipc.read_record_batch(pa.py_buffer(_unpacked(row)), pa.schema(map(schema.field, names)))
        constants = {name: values[name][0] for name in names}

    def column(rows: pa.Table, field: pa.Field, as_stored: pa.Field) -> pa.Array:
        if field.name in constants:
            return pa.repeat(constants[field.name], len(rows))
        if as_stored.name not in rows.schema.names:
            return pa.nulls(len(rows), field.type)
        chunks = rows[as_stored.name].cast(as_stored.type).chunks
        return pa.chunked_array([chunk.view(field.type) for chunk in chunks], field.type)

    for rows in map(pa.table, batches):
        is_as_it_should_be = rows.schema == schema and stored is schema and not constants
        yield (
            rows
            if is_as_it_should_be
            else pa.table([column(rows, *each) for each in zip(schema, stored, strict=True)], schema=schema)
        )


FORMAT = Format((), _scan, _read, read_carrying=_read, is_slow_to_scan=False)
