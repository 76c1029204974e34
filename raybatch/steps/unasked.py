"""Finds, in the driver, the rows that a step has yet to ask, as a table that an ordinary run can read."""

import asyncio
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa

from raybatch.column_types import contains_type, json_field, table
from raybatch.datatypes import Item, Row, chunked, size_of_item
from raybatch.inputs.source import Source
from raybatch.pipeline.programs.calls import OpenRow
from raybatch.steps.step import Step
from raybatch.steps.walk import StepWalker
from raybatch.tasks.step_context import CONVERSATION, FOLDER, SORT_KEY

_ROWS_AT_ONCE = 1000
_BYTES_AT_ONCE = 16 << 20


def walked(walker: StepWalker, steps: Sequence[Step], items: Iterable[Item]) -> Iterator[list[OpenRow]]:
    """Take the items through a walker that asks no engine, and yield them in chunks."""

    async def walk(rows: list[OpenRow]) -> None:
        await asyncio.gather(*map(walker.outputs_of, rows))

    with ThreadPoolExecutor(1) as thread:  # a notebook's own thread has an event loop already
        for some in chunked(items, size_of_item, _BYTES_AT_ONCE, _ROWS_AT_ONCE):
            rows = [OpenRow.of(item, len(steps)) for item in some]
            thread.submit(asyncio.run, walk(rows)).result()
            yield rows


def input_table(step: Step, source: Source, rows: list[Row]) -> pa.Table:
    """Return rows that have a step's values and hidden columns as a table of those that it may read."""
    read = step.resolved.columns_read()
    if read is not None:
        read |= frozenset(map(str.casefold, step.resolved.wanted_columns()))
    is_typed = all(file.kind.read_projected for file in source.files)
    fields = [
        # Among floats from JSON, 1 and 1.0 differ to a reader.
        json_field(field.name)
        if not is_typed and field.name in source.schema.names and contains_type(field.type, pa.types.is_floating)
        else field
        for field in step.visible
        if read is None or field.name.casefold() in read
    ]
    hidden = [SORT_KEY, FOLDER, *([CONVERSATION] if step.follows is not None else [])]
    return table(rows, pa.schema([*fields, *((name, pa.string()) for name in hidden)]), {})
