"""Parquet, whose footer gives the counts and the types."""

from collections.abc import Collection, Iterator
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raybatch.column_types import is_json, json_field
from raybatch.errors import Refused
from raybatch.inputs.arrow_rows import Converter, holds
from raybatch.inputs.carried import Carried, Carrying
from raybatch.inputs.files import InputFile
from raybatch.inputs.formats import MAX_COLUMNS, FileStats, Format, Piece, too_many_columns
from raybatch.records import Item, in_lots

_BATCH_BYTES, _GATHERED_BYTES = 64 << 20, 2 << 20
_FEW_ROWS, _MANY_ROWS = 8, 1024
_SAMPLE_ROWS = 1000

_last_footer: dict[str, pq.FileMetaData] = {}  # by the file's hash; to parse it for each row group would be quadratic


def _opened(stream: IO[bytes], footer: pq.FileMetaData | None = None) -> pq.ParquetFile:
    # In nanoseconds, the default, Spark's and Impala's INT96 dates wrap around after the year 2262.
    options = {"buffer_size": 1 << 20, "pre_buffer": False, "coerce_int96_timestamp_unit": "us"}
    return pq.ParquetFile(stream, metadata=footer, **options)


def scan(file: InputFile, wanted: Collection[str], start: int) -> FileStats:
    with file.open() as stream:
        source = _opened(stream)
        groups = [source.metadata.row_group(index) for index in range(source.num_row_groups)]
        schema = source.schema_arrow
        if len(schema) > MAX_COLUMNS:
            raise too_many_columns()
        if len(set(schema.names)) < len(schema):
            raise Refused(f"{file.url} has two columns with the same name.")
        noted = {"json": [field.name for field in schema if is_json(field)], "texts": _unmarked_texts(source)}
    return FileStats(
        pieces=[Piece(index, group.num_rows, group.total_byte_size) for index, group in enumerate(groups)],
        # A failed row or another file may leave any column null.
        schema=pa.schema(
            json_field(field.name) if is_json(field) else field.with_nullable(True).remove_metadata()
            for field in schema
        ),
        dialect={kind: names for kind, names in noted.items() if names},
    )


def _unmarked_texts(source: pq.ParquetFile) -> list[str]:
    """Impala and older Spark store strings as plain binary. A file that Arrow wrote says what it means."""
    if b"ARROW:schema" in (source.metadata.metadata or {}):
        return []

    def is_text(name: str) -> bool:
        try:
            batches = source.iter_batches(_FEW_ROWS, columns=[name], use_threads=False)
            for _, batch in zip(range(_SAMPLE_ROWS // _FEW_ROWS), batches, strict=False):
                batch[0].cast(pa.string())
        except pa.ArrowInvalid:
            return False
        return True

    return [field.name for field in source.schema_arrow if pa.types.is_binary(field.type) and is_text(field.name)]


def small_batches(source: pq.ParquetFile, group: int) -> Iterator[pa.RecordBatch]:
    """A footer has no decoded size. Through a dictionary, each row may be as large as its whole row group is stored."""
    stored = source.metadata.row_group(group)
    size = max(1, stored.total_byte_size)
    average_allows = max(1, _BATCH_BYTES * stored.num_rows // (_FEW_ROWS * size))
    rows = min(_MANY_ROWS, max(_FEW_ROWS, _BATCH_BYTES // size), average_allows)
    # A column of Arrow's dictionary type stays encoded, and each batch gets a copy of its whole dictionary.
    encoded = {field.name for field in source.schema_arrow if pa.types.is_dictionary(field.type)}
    chunks = (stored.column(index) for index in range(stored.num_columns if encoded else 0))
    copied = sum(chunk.total_uncompressed_size for chunk in chunks if chunk.path_in_schema in encoded)
    at_once = max(rows, min(_MANY_ROWS, copied >> 17))
    for batch in source.iter_batches(at_once, row_groups=[group], use_threads=False):
        yield from (batch[start : start + rows] for start in range(0, len(batch), rows))


def read(file: InputFile, piece: Piece, carrying: Carrying | None = None) -> Iterator[Item]:
    global _last_footer
    position = piece.position
    with file.open() as stream:
        source = _opened(stream, _last_footer.get(file.digest))
        _last_footer = {file.digest: source.metadata} if file.digest else {}
        schema, json_columns, place = source.schema_arrow, file.dialect.get("json", ()), f"In {file.name}, "
        converted, carried = carrying.sorted_out(schema) if carrying else (schema.names, [])
        whole = Converter(schema, json_columns, place)
        some = Converter(pa.schema(map(schema.field, converted)), {*json_columns} & {*converted}, place)
        for batch in _gathered(small_batches(source, piece.start), schema):
            if converted and _is_sound(rest := batch.select(carried)):
                items = some(batch.select(converted), position)
                _attach(rest, items)
            else:
                items = whole(batch, position)
            yield from items
            position += len(batch)


def _gathered(batches: Iterator[pa.RecordBatch], schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    """Each batch costs Python the same, whatever its rows."""
    if any(holds(field.type, pa.types.is_dictionary) for field in schema):  # whose buffers say nothing of its size
        return batches

    def size_of(batch: pa.RecordBatch) -> int:
        return max(batch.get_total_buffer_size(), len(batch) * _GATHERED_BYTES // _MANY_ROWS)

    lots = in_lots(batches, size_of, _GATHERED_BYTES)
    return (each[0] if len(each) == 1 else pa.Table.from_batches(each).combine_chunks() for each in lots)


def _is_sound(batch: pa.RecordBatch) -> bool:
    """Text that is not UTF-8 fails its row, and must not reach the output."""
    try:
        batch.validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def _attach(rest: pa.RecordBatch, items: list[Item]) -> None:
    if rest.num_columns and items:
        carrier, size = Carried(pa.table(rest), items[0].position + np.arange(len(items))), rest.nbytes // len(items)
        for item in items:
            item.carried, item.size = carrier, item.size + size


FORMAT = Format((".parquet", ".pq"), scan, read, read_carrying=read, is_slow_to_scan=False)
