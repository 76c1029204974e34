"""Merges a run's parts into input order, and writes the single output file. Each part is read once."""

import hashlib
import itertools
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from operator import attrgetter

import numpy as np
import pyarrow as pa

from raybatch import storage
from raybatch.output import formats, positions
from raybatch.output.parts import PartLog
from raybatch.records import in_lots

MEMORY_BYTES = 64 << 20  # of decoded rows
_SPILL_FILES = 64
_POSITION = -1  # the index of the column that holds the rows' positions while they are sorted

# Rows, and a position that no later rows lie below.
_Chunk = tuple[pa.Table, int]


def assemble(parts: PartLog) -> None:
    """Write the single output file from all parts, and remember its hash."""
    folder = parts.folder
    assert folder.file
    spill_folder = folder.root if storage.is_local(folder.fs) else None
    with storage.replacing(folder.fs, folder.file, staging=folder.root) as file:
        formats.write(str(folder.file_format), in_input_order(parts, parts.totals()["rows_done"], spill_folder), file)
        file.seek(0)
        digest = hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
        folder.check_run(parts.run_id)
    parts.note_file(digest)


def in_input_order(parts: PartLog, input_rows: int, spill_folder: str | None = None) -> Iterator[pa.Table]:
    """Yield the committed rows in input order, in bounded memory."""
    widened = parts.widened_schema()
    schema = widened or formats.schema_of(parts.kind, parts.read(min(parts.parts)))
    for rows in _sort_chunks(_chunks(parts, widened), 0, input_rows, spill_folder):
        yield pa.table(rows.columns[:_POSITION], schema=schema)


def _chunks(parts: PartLog, widened: pa.Schema | None) -> Iterator[_Chunk]:
    """Yield the parts' rows with their positions, beginning with the part whose first position is lowest."""
    firsts = sorted((int(positions.decode(part.positions)[0]), number) for number, part in parts.parts.items())
    for first, number in firsts:
        held = positions.decode(parts.parts[number].positions)
        for rows in formats.read_in_slices(parts.kind, parts.read_as(number, widened)):
            yield rows.append_column("position", pa.array(held[: len(rows)])), first
            held = held[len(rows) :]


def _sort_by_position(tables: list[pa.Table]) -> pa.Table:
    whole = pa.concat_tables(tables)
    return whole.take(whole.column(_POSITION).to_numpy().argsort())


def _sort_chunks(chunks: Iterator[_Chunk], low: int, high: int, spill_folder: str | None) -> Iterator[pa.Table]:
    """Yield rows whose positions lie from `low` up to `high`, sorted.

    Rows usually come nearly in order, and then nothing goes to disk.
    """
    waiting: list[pa.Table] = []
    size = 0
    for rows, floor in chunks:
        waiting.append(rows)
        size += rows.nbytes
        if size >= MEMORY_BYTES and high - low > 1:
            rows = _sort_by_position(waiting)
            ready = int(np.searchsorted(rows.column(_POSITION).to_numpy(), floor))
            if ready:
                yield rows[:ready]
            waiting = [rows[ready:]]
            low += ready
            if (size := waiting[0].nbytes) >= MEMORY_BYTES // 2:
                rest = itertools.chain(_pop_all(waiting), (table for table, _ in chunks))
                del rows
                yield from _sort_on_disk(rest, low, high, spill_folder)
                return
    if size:
        yield _sort_by_position(waiting)


def _pop_all(tables: list[pa.Table]) -> Iterator[pa.Table]:
    while tables:
        yield tables.pop()


def _sort_on_disk(tables: Iterator[pa.Table], low: int, high: int, spill_folder: str | None) -> Iterator[pa.Table]:
    """Split the rows into temporary files by ranges of positions, and sort each range on its own."""
    edges = np.unique(np.linspace(low, high, _SPILL_FILES + 1).astype(np.int64))
    options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
    with ExitStack() as stack:
        files = [stack.enter_context(tempfile.TemporaryFile(dir=spill_folder)) for _ in edges[1:]]
        writers: list[pa.ipc.RecordBatchStreamWriter] = []
        for group in in_lots(tables, attrgetter("nbytes"), MEMORY_BYTES // 4):  # each costs a write to every file
            rows = _sort_by_position(group)
            writers = writers or [pa.ipc.new_stream(file, rows.schema, options=options) for file in files]
            cuts = np.searchsorted(rows.column(_POSITION).to_numpy(), edges)
            for writer, (start, stop) in zip(writers, itertools.pairwise(cuts), strict=True):
                writer.write_table(rows[start:stop])
        for writer, file, (start, stop) in zip(writers, files, itertools.pairwise(edges), strict=True):
            writer.close()
            file.seek(0)
            spilled = ((pa.table(batch), int(start)) for batch in pa.ipc.open_stream(file))
            yield from _sort_chunks(spilled, int(start), int(stop), spill_folder)
            file.close()
