"""Reads Arrow IPC files, also known as Feather, and Arrow streams, in which Hugging Face keeps a dataset."""

import itertools
from collections.abc import Collection, Iterator
from typing import IO

import pyarrow as pa

from raybatch.column_types import contains_type
from raybatch.datatypes import Item
from raybatch.inputs import columnar
from raybatch.inputs.columnar import BATCH_BYTES, BATCH_ROWS
from raybatch.inputs.files import InputFile
from raybatch.inputs.formats import SPLIT_BYTES, SPLIT_ROWS, FileStats, InputFormat, Split
from raybatch.inputs.huggingface import FeatureDecoder
from raybatch.inputs.passthrough import Projection

_StoredBatches = Iterator[tuple[int | None, pa.RecordBatch]]  # each with the `start` of a split that begins there


def _open_batches(stream: IO[bytes], start: int = 0) -> tuple[pa.Schema, _StoredBatches]:
    """Return the schema, and the stored batches from `start` on: a batch's index in a file, or a byte of a stream."""
    is_a_file = stream.read(6) == b"ARROW1"
    stream.seek(0)
    options = pa.ipc.IpcReadOptions(use_threads=False)
    if is_a_file:
        file = pa.ipc.open_file(stream, options=options)
        return file.schema, ((index, file.get_batch(index)) for index in range(start, file.num_record_batches))
    reader = pa.ipc.open_stream(stream, options=options)
    # A batch needs the dictionaries that came before it, so such a stream cannot be entered in the middle.
    is_seekable = not any(contains_type(field.type, pa.types.is_dictionary) for field in reader.schema)
    if start:
        stream.seek(start)
    starts = iter(stream.tell, None) if is_seekable else itertools.repeat(None)
    return reader.schema, zip(starts, reader, strict=False)


def _scan(file: InputFile, wanted: Collection[str], start: int) -> FileStats:
    splits = [Split(0)]
    rows = 0
    with file.open() as stream:
        schema, batches = _open_batches(stream)
        for start_of_split, batch in batches:
            if start_of_split and (splits[-1].rows >= SPLIT_ROWS or splits[-1].size >= SPLIT_BYTES):
                splits.append(Split(start_of_split))
            splits[-1].rows += len(batch)
            splits[-1].size += batch.nbytes
            if file.max_rows and (rows := rows + len(batch)) >= file.max_rows:
                break
    decode = FeatureDecoder.of(file, schema)
    return columnar.stats_of(file, decode.schema, splits, images=decode.images)


def _first_batches(batches: _StoredBatches, rows: int) -> Iterator[pa.RecordBatch]:
    """Yield the stored batches that hold the first `rows` rows."""
    for _, batch in batches:
        batch.validate()  # its offsets come from the file as they are
        yield batch
        if (rows := rows - len(batch)) <= 0:
            return


def _small_batches(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Cut large batches into small ones."""
    for batch in batches:
        step = max(1, min(BATCH_ROWS, BATCH_BYTES * len(batch) // max(1, batch.nbytes)))
        for start in range(0, len(batch), step):
            # A copy, since a slice keeps all that it was cut from alive.
            yield batch if len(batch) <= step else pa.concat_batches([batch[start : start + step]])


def _read(file: InputFile, split: Split, projection: Projection | None = None) -> Iterator[Item]:
    with file.open() as stream:
        schema, stored = _open_batches(stream, split.start)
        decode = FeatureDecoder.of(file, schema)
        batches = _small_batches(_first_batches(stored, int(split.offsets[-1]) + 1))
        batches = columnar.coalesced(columnar.selected_rows(batches, split), schema)
        yield from columnar.split_items(file, split, map(decode, batches), decode.schema, projection)


def _read_columns(file: InputFile, splits: list[Split], names: Collection[str]) -> Iterator[pa.RecordBatch]:
    with file.open() as stream:
        schema, stored = _open_batches(stream, splits[0].start)
        wanted = columnar.only_columns(schema, names)
        decode = FeatureDecoder.of(file, wanted)
        for batch in _first_batches(stored, sum(split.rows for split in splits)):
            if not wanted:
                yield columnar.placeholder(len(batch))
            elif len(batch):
                # A copy, since a column keeps the whole stored batch alive.
                yield decode(pa.concat_batches([batch.select(wanted.names)]))


_SUFFIXES = (".arrow", ".arrows", ".feather", ".ipc")
FORMAT = InputFormat(
    _SUFFIXES,
    _scan,
    _read,
    read_projected=_read,
    read_columns=_read_columns,
    is_slow_to_scan=False,
    may_be_compressed=False,
    rank=2,
)
