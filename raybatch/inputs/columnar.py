"""Turns the record batches of a columnar file into items. Parquet, Arrow and Delta share this."""

from collections.abc import Collection, Iterable, Iterator

import numpy as np
import pyarrow as pa

from raybatch.column_types import contains_type, is_json, json_field
from raybatch.datatypes import Item, chunked
from raybatch.errors import Refused
from raybatch.inputs.arrow_rows import RowConverter, is_valid
from raybatch.inputs.files import InputFile
from raybatch.inputs.formats import MAX_COLUMNS, FileStats, Offsets, Split, too_many_columns
from raybatch.inputs.passthrough import PassthroughColumns, Projection

BATCH_ROWS = 1024
BATCH_BYTES = 2 << 20


def stats_of(file: InputFile, schema: pa.Schema, splits: list[Split], **column_lists: list[str]) -> FileStats:
    """Check a file's schema, and return its scan's result. `column_lists` go into the file's dialect."""
    if len(schema) > MAX_COLUMNS:
        raise too_many_columns()
    if len(set(schema.names)) < len(schema):
        raise Refused(f"{file.url} has two columns with the same name.")
    # A failed row or another file may leave any column null.
    fields = (json_field(each.name) if is_json(each) else each.with_nullable(True).remove_metadata() for each in schema)
    column_lists["json"] = [field.name for field in schema if is_json(field)]
    return FileStats(
        splits, schema=pa.schema(fields), dialect={kind: names for kind, names in column_lists.items() if names}
    )


def split_items(
    file: InputFile, split: Split, batches: Iterable[pa.RecordBatch], schema: pa.Schema, projection: Projection | None
) -> Iterator[Item]:
    """Yield a split's batches as items. With a `projection`, the columns that the job does not read stay in Arrow."""
    position = split.position
    json_columns = file.dialect.get("json", ())
    location = f"In {file.name}, "
    converted, passthrough_names = projection.converted_and_passthrough(schema) if projection else (schema.names, [])
    convert_all = RowConverter(schema, json_columns, location)
    convert_some = RowConverter(pa.schema(map(schema.field, converted)), {*json_columns} & {*converted}, location)
    for batch in batches:
        # Text that is not UTF-8 fails its row, and must not pass through to the output.
        if converted and is_valid(rest := batch.select(passthrough_names)):
            items = convert_some(batch.select(converted), position)
            _attach_passthrough(rest, items)
        else:
            items = convert_all(batch, position)
        yield from items
        position += len(batch)


def coalesced(batches: Iterator[pa.RecordBatch], schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    """Join small batches into larger ones, since each batch costs Python the same, whatever its rows."""
    if any(
        contains_type(field.type, pa.types.is_dictionary) for field in schema
    ):  # whose buffers say nothing of its size
        return batches

    def size_of(batch: pa.RecordBatch) -> int:
        return max(batch.get_total_buffer_size(), len(batch) * BATCH_BYTES // BATCH_ROWS)

    groups = chunked(batches, size_of, BATCH_BYTES)
    return (each[0] if len(each) == 1 else pa.Table.from_batches(each).combine_chunks() for each in groups)


def selected_rows(batches: Iterator[pa.RecordBatch], split: Split) -> Iterator[pa.RecordBatch]:
    """Yield only a split's selected rows, in small batches, and read no further than the last of them."""
    if not split.selected:
        yield from batches
        return
    offsets = split.offsets
    start = 0
    for batch in batches:
        own, offsets = np.split(offsets, [offsets.searchsorted(start + len(batch))])
        if len(own):
            step = max(1, min(BATCH_ROWS, BATCH_BYTES * len(batch) // max(1, batch.nbytes)))
            for first in range(0, len(own), step):
                yield _take(batch, own[first : first + step] - start)
        if not len(offsets):
            return
        start += len(batch)


def _take(batch: pa.RecordBatch, indices: Offsets) -> pa.RecordBatch:
    """Return a copy of these rows, also of the types that Arrow cannot reorder, such as string views."""
    try:
        return batch.take(indices)
    except pa.ArrowNotImplementedError:
        return pa.concat_batches([batch.slice(index, 1) for index in indices.tolist()])


def only_columns(schema: pa.Schema, names: Collection[str]) -> pa.Schema:
    """Return the schema with only those of these columns that it has, and with its metadata."""
    return pa.schema([field for field in schema if field.name in names], schema.metadata)


def placeholder(rows: int) -> pa.RecordBatch:
    """Return a batch that has only a length, for a file that holds none of the columns that are asked for."""
    return pa.record_batch({"_raybatch/placeholder": pa.nulls(rows)})


def _attach_passthrough(rest: pa.RecordBatch, items: list[Item]) -> None:
    if rest.num_columns and items:
        passthrough = PassthroughColumns(pa.table(rest), items[0].position + np.arange(len(items)))
        size = rest.nbytes // len(items)
        for item in items:
            item.passthrough = passthrough
            item.size = item.size + size
