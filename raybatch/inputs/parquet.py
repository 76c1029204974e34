"""Parquet, whose footer gives the counts and the types."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from raybatch.inputs import columnar
from raybatch.inputs.carried import Carrying
from raybatch.inputs.columnar import MANY_ROWS
from raybatch.inputs.features import Meanings
from raybatch.inputs.files import InputFile
from raybatch.inputs.formats import FileStats, Format, Piece
from raybatch.records import Item

_BATCH_BYTES, _FEW_ROWS = 64 << 20, 8
_SAMPLE_ROWS = 1000

_last_footer: dict[str, pq.FileMetaData] = {}  # by the file's hash; to parse it for each row group would be quadratic


def opened(stream: IO[bytes], footer: pq.FileMetaData | None = None) -> pq.ParquetFile:
    # In nanoseconds, the default, Spark's and Impala's INT96 dates wrap around after the year 2262.
    options = {"buffer_size": 1 << 20, "pre_buffer": False, "coerce_int96_timestamp_unit": "us"}
    return pq.ParquetFile(stream, metadata=footer, **options)


def scan(file: InputFile, wanted: Collection[str], start: int) -> FileStats:
    with file.open() as stream:
        source = opened(stream)
        meanings = Meanings.of(file, source.schema_arrow)
        found = columnar.stats_of(file, meanings.schema, row_groups(source), images=meanings.images)
        found.dialect |= {"texts": texts} if (texts := _unmarked_texts(source)) else {}
    return found


def row_groups(source: pq.ParquetFile) -> list[Piece]:
    groups = map(source.metadata.row_group, range(source.num_row_groups))
    return [Piece(index, group.num_rows, group.total_byte_size) for index, group in enumerate(groups)]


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
    rows = min(MANY_ROWS, max(_FEW_ROWS, _BATCH_BYTES // size), average_allows)
    # A column of Arrow's dictionary type stays encoded, and each batch gets a copy of its whole dictionary.
    encoded = {field.name for field in source.schema_arrow if pa.types.is_dictionary(field.type)}
    chunks = (stored.column(index) for index in range(stored.num_columns if encoded else 0))
    copied = sum(chunk.total_uncompressed_size for chunk in chunks if chunk.path_in_schema in encoded)
    at_once = max(rows, min(MANY_ROWS, copied >> 17))
    for batch in source.iter_batches(at_once, row_groups=[group], use_threads=False):
        yield from (batch[start : start + rows] for start in range(0, len(batch), rows))


@contextmanager
def reopened(file: InputFile) -> Iterator[pq.ParquetFile]:
    global _last_footer
    with file.open() as stream:
        source = opened(stream, _last_footer.get(file.digest))
        _last_footer = {file.digest: source.metadata} if file.digest else {}
        yield source


def read(file: InputFile, piece: Piece, carrying: Carrying | None = None) -> Iterator[Item]:
    with reopened(file) as source:
        meanings = Meanings.of(file, source.schema_arrow)
        batches = columnar.gathered(small_batches(source, piece.start), source.schema_arrow)
        yield from columnar.items_of(file, piece, map(meanings, batches), meanings.schema, carrying)


FORMAT = Format((".parquet", ".pq"), scan, read, read_carrying=read, is_slow_to_scan=False)
