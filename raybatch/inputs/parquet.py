"""Parquet, whose footer gives the counts and the types."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from raybatch.errors import Refused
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
            for row in batch.to_pylist():
                yield Item(position, row)
                position += 1
