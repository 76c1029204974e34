"""Parquet, whose footer gives the counts and the types."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from raybatch.errors import Refused, describe
from raybatch.inputs.files import InputFile
from raybatch.inputs.pieces import Piece, Survey
from raybatch.records import Item

_BATCH_BYTES = 8 << 20


def survey(file: InputFile) -> Survey:
    with file.open() as stream:
        source = pq.ParquetFile(stream)
        groups = [source.metadata.row_group(index) for index in range(source.num_row_groups)]
        schema = source.schema_arrow
    if len(set(schema.names)) < len(schema):
        raise Refused(f"{file.url} has two columns with the same name.")
    return Survey(
        pieces=[Piece(index, group.num_rows, group.total_byte_size) for index, group in enumerate(groups)],
        # A failed row or another file may leave any column null.
        schema=pa.schema(field.with_nullable(True).remove_metadata() for field in schema),
    )


def read(file: InputFile, piece: Piece) -> Iterator[Item]:
    position = piece.position
    batch_rows = max(1, min(1024, _BATCH_BYTES * piece.rows // max(1, piece.size)))
    with file.open() as stream:
        source = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        for batch in source.iter_batches(batch_rows, row_groups=[piece.start], use_threads=False):
            try:
                yield from [Item(position + index, row) for index, row in enumerate(batch.to_pylist())]
            except (OverflowError, ValueError):
                yield from (_cell_by_cell(file, batch, index, position + index) for index in range(len(batch)))
            position += len(batch)


def _cell_by_cell(file: InputFile, batch: pa.RecordBatch, index: int, position: int) -> Item:
    """Arrow holds values that Python cannot, such as a date after the year 9999."""
    item = Item(position, dict.fromkeys(batch.column_names))
    for name in item.row:
        try:
            item.row[name] = batch[name][index].as_py()
        except (OverflowError, ValueError) as error:
            item.error = f"In {file.name}, this row's '{name}' cannot be read: {describe(error)}."
    return item
