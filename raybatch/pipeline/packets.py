"""How rows cross from one process to the next: pickled, in one cell of a table, which Arrow cannot reshape."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from operator import attrgetter
from typing import Any

import pyarrow as pa
import ray.cloudpickle

from raybatch.inputs.carried import pack_up
from raybatch.records import Item, Request

RANK = "rank"  # a column that a packet may have. The lowest goes first
_ITEM_FIELDS = [each.name for each in fields(Item)]
_OF_A_PREPARED_ITEM = attrgetter(*_ITEM_FIELDS[: _ITEM_FIELDS.index("request")])
_OF_A_REQUEST = attrgetter(*(each.name for each in fields(Request)))


@dataclass
class BlockRows:
    """The rows of one block, as a worker streams through them."""

    items: Iterable[Item]
    rows_left: int  # these and all later ones
    window_rows: int = 0  # in the place of the job's order_window
    table: pa.Table | None = None  # a dataset's own rows, by position. They travel along, which keeps their types
    kept: pa.Schema | None = None  # where nothing but the output needs a file's rows any more: the columns that it has

    def packet(self, items: list[Item]) -> pa.Table:
        if self.kept is not None:
            pack_up(with_duplicates(items), self.kept)
        rows = None if self.table is None else self.table.take([item.position for item in with_duplicates(items)])
        return packet_of(items, rows)


def packet_of(items: list[Item], rows: pa.Table | None) -> pa.Table:
    """A list for each field pickles several times as fast as the items would."""
    requests = [item.request or Request() for item in items]
    of_items = list(zip(*map(_OF_A_PREPARED_ITEM, items), strict=True))
    of_requests = list(zip(*map(_OF_A_REQUEST, requests), strict=True))
    failed = [index for index, item in enumerate(items) if item.request is None]
    return pack((of_items, of_requests, failed, rows))


def opened(packet: pa.Table) -> tuple[list[Item], pa.Table | None]:
    of_items, of_requests, failed, rows = unpack(packet)
    items = list(map(Item, *of_items, map(Request, *of_requests)))
    for index in failed:
        items[index].request = None
    return items, rows


def with_duplicates(items: list[Item]) -> list[Item]:
    if not any(map(attrgetter("duplicates"), items)):
        return items
    return [each for item in items for each in (item, *item.duplicates)]


def pack(contents: object) -> pa.Table:
    return pa.table({"packet": pa.array([ray.cloudpickle.dumps(contents)], pa.large_binary())})


def unpack(table: pa.Table) -> Any:
    [cell] = table["packet"]
    return ray.cloudpickle.loads(cell.as_py())
