"""A batch: rows with their requests, and their passthrough columns as an Arrow table.

It crosses processes pickled in one cell of a Ray Data block, where Arrow cannot reshape its values.
"""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from operator import attrgetter
from typing import Any

import numpy as np
import pyarrow as pa
import ray.cloudpickle

from raybatch.datatypes import Item, Request
from raybatch.inputs.passthrough import PassthroughColumns, move_to_passthrough, trim_passthrough

_PAYLOAD = "payload"
_ITEM_FIELDS = [each.name for each in fields(Item)]
_fields_of_a_prepared_item = attrgetter(*_ITEM_FIELDS[: _ITEM_FIELDS.index("request")])
_fields_of_a_request = attrgetter(*(each.name for each in fields(Request)))


@dataclass
class RowStream:
    """The rows of one input block, as a worker streams through them."""

    items: Iterable[Item]
    rows_left: int  # these and all later ones
    window_rows: int = 0  # in the place of the job's order_window
    table: pa.Table | None = None  # a dataset's block, whose columns all pass through with their types
    kept: pa.Schema | None = None  # the columns of a file that pass through, if only the output needs them
    keeps_values: bool = False  # True if a program has yet to read the rows

    def batch_of(self, items: list[Item]) -> pa.Table:
        """Return some of these rows, once they have their requests, as a batch."""
        all_items = with_duplicates(items)
        if self.table is not None:
            positions = np.array([item.position for item in all_items], np.int64)
            passthrough = PassthroughColumns(self.table.take(positions), positions)
            for item in all_items:
                item.passthrough = passthrough
        elif self.keeps_values:
            trim_passthrough(all_items)
        elif self.kept is not None:
            move_to_passthrough(all_items, self.kept)
        return encode_batch(items)


def encode_batch(items: list[Item]) -> pa.Table:
    """Return prepared rows as a block. A list for each field pickles several times as fast as the items would."""
    requests = [item.request or Request() for item in items]
    of_items = list(zip(*map(_fields_of_a_prepared_item, items), strict=True))
    of_requests = list(zip(*map(_fields_of_a_request, requests), strict=True))
    failed = [index for index, item in enumerate(items) if item.request is None]
    return pack((of_items, of_requests, failed))


def decode_batch(block: pa.Table) -> list[Item]:
    of_items, of_requests, failed = unpack(block)
    items = list(map(Item, *of_items, map(Request, *of_requests)))
    for index in failed:
        items[index].request = None
    return items


def encode_item(item: Item) -> bytes:
    """Return one prepared row as bytes. They hold no names of classes or fields, which each row would repeat."""
    of_request = item.request and _fields_of_a_request(item.request)
    data: bytes = ray.cloudpickle.dumps((_fields_of_a_prepared_item(item), of_request))
    return data


def decode_item(data: bytes) -> Item:
    of_item, of_request = ray.cloudpickle.loads(data)
    item = Item(*of_item)
    item.request = of_request and Request(*of_request)
    return item


def with_duplicates(items: list[Item]) -> list[Item]:
    """Return the rows, each followed by those that were merged into it."""
    if not any(map(attrgetter("duplicates"), items)):
        return items
    return [each for item in items for each in (item, *item.duplicates)]


def pack(contents: object) -> pa.Table:
    """Return any object as a block of one row."""
    return pa.table({_PAYLOAD: pa.array([ray.cloudpickle.dumps(contents)], pa.large_binary())})


def unpack(block: pa.Table) -> Any:
    [cell] = block[_PAYLOAD]
    return ray.cloudpickle.loads(cell.as_py())
