"""Parquet, whose footer gives the counts and the types."""

from collections.abc import Collection, Iterator
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from raybatch.column_types import is_json, json_field
from raybatch.errors import Refused
from raybatch.inputs.arrow_rows import Converter
from raybatch.inputs.files import InputFile
from raybatch.inputs.formats import MAX_COLUMNS, FileStats, Format, Piece, too_many_columns
from raybatch.records import Item

_BATCH_BYTES = 64 << 20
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


def read(file: InputFile, piece: Piece) -> Iterator[Item]:
    global _last_footer
    position = piece.position
    with file.open() as stream:
        source = _opened(stream, _last_footer.get(file.digest))
        _last_footer = {file.digest: source.metadata} if file.digest else {}
        convert = Converter(source.schema_arrow, file.dialect.get("json", ()), f"In {file.name}, ")
        for batch in small_batches(source, piece.start):
            yield from convert(batch, position)
            position += len(batch)


FORMAT = Format((".parquet", ".pq"), scan, read, is_slow_to_scan=False)
