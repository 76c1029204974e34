"""Arrow's files, also known as Feather, and its streams, in which Hugging Face keeps a dataset."""

import itertools
from collections.abc import Collection, Iterator
from typing import IO

import pyarrow as pa

from raybatch.column_types import holds
from raybatch.inputs import columnar
from raybatch.inputs.carried import Carrying
from raybatch.inputs.columnar import GATHERED_BYTES, MANY_ROWS
from raybatch.inputs.features import Meanings
from raybatch.inputs.files import InputFile
from raybatch.inputs.formats import FileStats, Format, Piece
from raybatch.inputs.jsonl import PIECE_BYTES, PIECE_ROWS
from raybatch.records import Item

_Placed = Iterator[tuple[int | None, pa.RecordBatch]]  # each batch with the start of a piece that begins with it


def _opened(stream: IO[bytes], start: int = 0) -> tuple[pa.Schema, _Placed]:
    is_a_file = stream.read(6) == b"ARROW1"
    stream.seek(0)
    options = pa.ipc.IpcReadOptions(use_threads=False)
    if is_a_file:
        file = pa.ipc.open_file(stream, options=options)
        return file.schema, ((index, file.get_batch(index)) for index in range(start, file.num_record_batches))
    reader = pa.ipc.open_stream(stream, options=options)
    # A batch needs the dictionaries that came before it, so such a stream cannot be entered in the middle.
    may_be_entered = not any(holds(field.type, pa.types.is_dictionary) for field in reader.schema)
    if start:
        stream.seek(start)
    places = iter(stream.tell, None) if may_be_entered else itertools.repeat(None)
    return reader.schema, zip(places, reader, strict=False)


def _scan(file: InputFile, wanted: Collection[str], start: int) -> FileStats:
    pieces, rows = [Piece(0)], 0
    with file.open() as stream:
        schema, batches = _opened(stream)
        for place, batch in batches:
            if place and (pieces[-1].rows >= PIECE_ROWS or pieces[-1].size >= PIECE_BYTES):
                pieces.append(Piece(place))
            pieces[-1].rows += len(batch)
            pieces[-1].size += batch.nbytes
            if file.most_rows and (rows := rows + len(batch)) >= file.most_rows:
                break
    meanings = Meanings.of(file, schema)
    return columnar.stats_of(file, meanings.schema, pieces, images=meanings.images)


def _first_batches(batches: _Placed, rows: int) -> Iterator[pa.RecordBatch]:
    """Yield the stored batches that hold the first `rows` rows."""
    for _, batch in batches:
        batch.validate()  # its offsets come from the file as they are
        yield batch
        if (rows := rows - len(batch)) <= 0:
            return


def _small_batches(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        step = max(1, min(MANY_ROWS, GATHERED_BYTES * len(batch) // max(1, batch.nbytes)))
        for start in range(0, len(batch), step):
            # A copy, since a slice keeps all that it was cut from alive.
            yield batch if len(batch) <= step else pa.concat_batches([batch[start : start + step]])


def _read(file: InputFile, piece: Piece, carrying: Carrying | None = None) -> Iterator[Item]:
    with file.open() as stream:
        schema, stored = _opened(stream, piece.start)
        meanings = Meanings.of(file, schema)
        batches = _small_batches(_first_batches(stored, int(piece.offsets[-1]) + 1))
        batches = columnar.gathered(columnar.selected_rows(batches, piece), schema)
        yield from columnar.items_of(file, piece, map(meanings, batches), meanings.schema, carrying)


def _read_columns(file: InputFile, splits: list[Piece], names: Collection[str]) -> Iterator[pa.RecordBatch]:
    with file.open() as stream:
        schema, stored = _opened(stream, splits[0].start)
        wanted = columnar.only_columns(schema, names)
        meanings = Meanings.of(file, wanted)
        for batch in _first_batches(stored, sum(split.rows for split in splits)):
            if not wanted:
                yield columnar.placeholder(len(batch))
            elif len(batch):
                # A copy, since a column keeps the whole stored batch alive.
                yield meanings(pa.concat_batches([batch.select(wanted.names)]))


_SUFFIXES = (".arrow", ".arrows", ".feather", ".ipc")
FORMAT = Format(
    _SUFFIXES,
    _scan,
    _read,
    read_carrying=_read,
    read_columns=_read_columns,
    is_slow_to_scan=False,
    may_be_packed=False,
    rank=2,
)
