"""Reads Parquet. A file's footer gives its counts and types, and each row group is one split."""

import itertools
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from raybatch.datatypes import Item
from raybatch.inputs import columnar
from raybatch.inputs.columnar import BATCH_ROWS
from raybatch.inputs.files import InputFile
from raybatch.inputs.formats import FileStats, InputFormat, Split
from raybatch.inputs.huggingface import FeatureDecoder
from raybatch.inputs.passthrough import Projection

_MAX_DECODED_BYTES = 64 << 20
_FEW_ROWS = 8
_LARGE_BATCH_ROWS = 1 << 15
_BATCHES_PER_DICTIONARY_READ = 100  # so many small batches cost as much as reading a row group's dictionaries once more
_SAMPLE_ROWS = 1000

_last_footer: dict[str, pq.FileMetaData] = {}  # by the file's hash; to parse it for each row group would be quadratic


def open_parquet(
    stream: IO[bytes], footer: pq.FileMetaData | None = None, read_dictionary: list[str] | None = None
) -> pq.ParquetFile:
    """Open a Parquet file so that it is read a little at a time. A known `footer` is not parsed again."""
    # In nanoseconds, the default, Spark's and Impala's INT96 dates wrap around after the year 2262.
    options = {"buffer_size": 1 << 20, "pre_buffer": False, "coerce_int96_timestamp_unit": "us"}
    return pq.ParquetFile(stream, metadata=footer, read_dictionary=read_dictionary, **options)


def scan(file: InputFile, wanted: Collection[str], start: int) -> FileStats:
    """Return a file's row groups and schema, from its footer."""
    with file.open() as stream:
        source = open_parquet(stream)
        decode = FeatureDecoder.of(file, source.schema_arrow)
        found = columnar.stats_of(file, decode.schema, row_groups(source), images=decode.images)
        found.dialect |= {"texts": texts} if (texts := _unmarked_texts(source)) else {}
    return found


def row_groups(source: pq.ParquetFile) -> list[Split]:
    groups = map(source.metadata.row_group, range(source.num_row_groups))
    return [Split(index, group.num_rows, group.total_byte_size) for index, group in enumerate(groups)]


def _unmarked_texts(source: pq.ParquetFile) -> list[str]:
    """Return the binary columns that hold text, as Impala and older Spark store strings.

    A file that Arrow wrote has none, since it says what it means.
    """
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
    """Yield a row group in batches that are small once decoded, whatever it holds."""
    stored = source.metadata.row_group(group)
    rows = _safe_batch_rows(stored.num_rows, stored.total_byte_size)
    # A column of Arrow's dictionary type stays encoded, and each batch gets a copy of its whole dictionary.
    encoded = {field.name for field in source.schema_arrow if pa.types.is_dictionary(field.type)}
    chunks = (stored.column(index) for index in range(stored.num_columns if encoded else 0))
    copied = sum(chunk.total_uncompressed_size for chunk in chunks if chunk.path_in_schema in encoded)
    at_once = max(rows, min(BATCH_ROWS, copied >> 17))
    for batch in source.iter_batches(at_once, row_groups=[group], use_threads=False):
        yield from (batch[start : start + rows] for start in range(0, len(batch), rows))


def _safe_batch_rows(rows: int, stored_bytes: int) -> int:
    """Return how many rows of a row group may be decoded at once, judged by the footer alone.

    A footer has no decoded size. Through a dictionary, each row may be as large as its whole row group is stored.
    """
    worst_case_allows = max(_FEW_ROWS, _MAX_DECODED_BYTES // max(1, stored_bytes))
    return min(BATCH_ROWS, worst_case_allows, _rows_by_average(rows, stored_bytes))


def _rows_by_average(rows: int, stored_bytes: int) -> int:
    """Return how many rows fit in a batch if they are several times as large as the average one is stored."""
    return max(1, _MAX_DECODED_BYTES * rows // (_FEW_ROWS * max(1, stored_bytes)))


def large_batches(
    file: InputFile, source: pq.ParquetFile, groups: list[int], names: Collection[str] | None = None
) -> Iterator[pa.RecordBatch]:
    """Yield these columns of these row groups in few batches, for a caller that leaves most of the rows in Arrow."""
    columns = [name for name in source.schema_arrow.names if names is None or name in names]
    if not columns:
        yield from (columnar.placeholder(source.metadata.row_group(group).num_rows) for group in groups)
        return
    leaves = [
        (index, leaf)
        for index, leaf in enumerate(map(source.schema.column, range(source.metadata.num_columns)))
        if names is None or any(f"{leaf.path}.".startswith(f"{name}.") for name in columns)
    ]
    for rows, run in itertools.groupby(groups, partial(_large_batch_rows, file, source.metadata, leaves)):
        for batch in source.iter_batches(rows, list(run), None if names is None else columns, use_threads=False):
            yield batch if names is None else batch.select(columns)  # a name with a dot also selects a struct's field


def _large_batch_rows(
    file: InputFile, footer: pq.FileMetaData, leaves: list[tuple[int, pq.ColumnSchema]], group: int
) -> int:
    """Return how many rows of these columns may be decoded at once. It looks into dictionaries where that pays."""
    stored = footer.row_group(group)
    chunks = [(leaf, stored.column(index)) for index, leaf in leaves]
    size = sum(chunk.total_uncompressed_size for _, chunk in chunks)
    safe_rows = _safe_batch_rows(stored.num_rows, size)
    # The most that a row takes, beyond what is stored for it alone.
    row_bytes = 1
    dictionaries = []
    for leaf, chunk in chunks:
        if leaf.max_repetition_level or "DELTA_BYTE_ARRAY" in chunk.encodings:  # of any length, from few bytes
            row_bytes += chunk.total_uncompressed_size
        elif leaf.physical_type == "BYTE_ARRAY" and any("DICTIONARY" in each for each in chunk.encodings):
            dictionaries.append(chunk)
        else:
            row_bytes += max(16, leaf.length or 0)
    reads_dictionaries = stored.num_rows > safe_rows * _BATCHES_PER_DICTIONARY_READ
    for chunk in dictionaries:
        longest = _longest_in_dictionary(file, footer, group, chunk.path_in_schema) if reads_dictionaries else None
        row_bytes += chunk.total_uncompressed_size if longest is None else longest
    return max(
        safe_rows, min(_LARGE_BATCH_ROWS, _MAX_DECODED_BYTES // row_bytes, _rows_by_average(stored.num_rows, size))
    )


def _longest_in_dictionary(file: InputFile, footer: pq.FileMetaData, group: int, path: str) -> int | None:
    """Return the length of the longest value in a column's dictionary page, or None if Arrow does not show it."""
    with file.open() as stream:
        source = open_parquet(stream, footer, read_dictionary=[path])
        column = next(source.iter_batches(1, [group], [path], use_threads=False)).column(0)
    while pa.types.is_struct(column.type) and column.type.num_fields == 1:
        column = column.field(0)
    return pc.max(pc.binary_length(column.dictionary)).as_py() if pa.types.is_dictionary(column.type) else None


def batches_of(file: InputFile, source: pq.ParquetFile, split: Split) -> Iterator[pa.RecordBatch]:
    """Yield all the stored rows of a split: in large batches if only some are selected, and in small ones otherwise."""
    return large_batches(file, source, [split.start]) if split.selected else small_batches(source, split.start)


@contextmanager
def open_input_file(file: InputFile) -> Iterator[pq.ParquetFile]:
    """Open an input file, with the footer that was parsed last if that is this file's."""
    global _last_footer
    with file.open() as stream:
        source = open_parquet(stream, _last_footer.get(file.digest))
        _last_footer = {file.digest: source.metadata} if file.digest else {}
        yield source


def read(file: InputFile, split: Split, projection: Projection | None = None) -> Iterator[Item]:
    """Yield a row group's selected rows. The others never leave Arrow."""
    with open_input_file(file) as source:
        decode = FeatureDecoder.of(file, source.schema_arrow)
        batches = columnar.coalesced(
            columnar.selected_rows(batches_of(file, source, split), split), source.schema_arrow
        )
        yield from columnar.split_items(file, split, map(decode, batches), decode.schema, projection)


def _read_columns(file: InputFile, splits: list[Split], names: Collection[str]) -> Iterator[pa.RecordBatch]:
    with open_input_file(file) as source:
        decode = FeatureDecoder.of(file, columnar.only_columns(source.schema_arrow, names))
        yield from map(decode, large_batches(file, source, [split.start for split in splits], names))


FORMAT = InputFormat(
    (".parquet", ".pq"), scan, read, read_projected=read, read_columns=_read_columns, is_slow_to_scan=False
)
