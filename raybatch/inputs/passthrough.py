"""Passthrough columns: input columns that the job does not read, and that reach the output without leaving Arrow.

As Python objects they would cost more than everything else that happens to a row.
"""

import pickle
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raybatch.column_types import contains_type, is_json, json_within, table
from raybatch.datatypes import Item

_SMALL_ROW_BYTES = 4096  # a larger row's text is better left where its request and its duplicates share it


@dataclass(frozen=True)
class Projection:
    """The input columns that a job reads, and those that it keeps in its output."""

    read: frozenset[str] | None  # casefolded names. None where it may read any
    kept: pa.Schema

    def converted_and_passthrough(self, stored: pa.Schema) -> tuple[list[str], list[str]]:
        """Return the names of a file's columns that must become Python objects, and of those that can stay in Arrow."""
        kept = {each.name: each for each in self.kept}
        converted = list[str]()
        passthrough = list[str]()
        for each in stored:
            if self.read is None or each.name.casefold() in self.read:
                converted.append(each.name)
            elif wanted := kept.get(each.name):
                is_plain = not (
                    is_json(wanted) or json_within(wanted) or contains_type(each.type, pa.types.is_dictionary)
                )
                (passthrough if is_plain and wanted.type == each.type else converted).append(each.name)
        return converted, passthrough


@dataclass(eq=False)
class PassthroughColumns:
    """The passthrough columns of several rows. Each of those rows refers to this object."""

    rows: pa.Table
    positions: NDArray[np.int64]
    misfits: dict[int, str] = field(default_factory=dict)  # by position: a value that its column could not hold

    def of(self, positions: NDArray[np.int64], as_a_copy: bool = False) -> pa.Table:
        """Return the rows at these positions. `as_a_copy` makes sure that they share no buffer with other rows."""
        if not as_a_copy and np.array_equal(positions, self.positions):
            return self.rows
        order = self.positions.argsort(kind="stable")
        return self.rows.take(order[self.positions.searchsorted(positions, sorter=order)])

    def __reduce__(self) -> tuple[object, ...]:
        # Ray's own serializer for Arrow tables supports fewer types than pickle does.
        return _unpickled, (pickle.dumps(self.rows), self.positions, self.misfits)


def _unpickled(rows: bytes, positions: NDArray[np.int64], misfits: dict[int, str]) -> PassthroughColumns:
    return PassthroughColumns(pickle.loads(rows), positions, misfits)


def _by_passthrough(items: Sequence[Item]) -> dict[PassthroughColumns | None, Sequence[int]]:
    """Group the items' indexes by the object that holds their passthrough columns."""
    passthroughs = [item.passthrough for item in items]
    if len(set(passthroughs)) == 1:
        return {passthroughs[0]: range(len(items))}
    found: dict[PassthroughColumns | None, list[int]] = defaultdict(list)
    for index, passthrough in enumerate(passthroughs):
        found[passthrough].append(index)
    return dict(found)


def _positions(items: Sequence[Item]) -> NDArray[np.int64]:
    return np.array([item.position for item in items], np.int64)


def kept_table(items: Sequence[Item], kept: pa.Schema, misfits: dict[int, str]) -> pa.Table:
    """Return the kept columns of these rows, whether their values are in Arrow or in Python.

    A value that its column cannot hold is left null, and is described in `misfits` by its row's index.
    """
    if not items:
        return kept.empty_table()
    tables = []
    groups = _by_passthrough(items)
    for passthrough, indexes in groups.items():
        own = items if len(groups) == 1 else [items[index] for index in indexes]
        rows = passthrough.of(_positions(own)) if passthrough else pa.table({})
        columns = dict(zip(rows.column_names, rows.columns, strict=True))
        unfit = dict[int, str]()
        if others := [each for each in kept if each.name not in columns]:
            rows = table([item.row for item in own], pa.schema(others), unfit)
            columns |= zip(rows.column_names, rows.columns, strict=True)
        if passthrough and (earlier := passthrough.misfits):
            unfit |= {index: earlier[item.position] for index, item in enumerate(own) if item.position in earlier}
        misfits |= {indexes[index]: cause for index, cause in unfit.items()}
        tables.append(pa.table([columns[name] for name in kept.names], schema=kept))
    if len(tables) < 2 or not kept:
        return tables[0]
    order = np.concatenate([np.asarray(each) for each in groups.values()]).argsort(kind="stable")
    return pa.concat_tables(tables).take(order)


def move_to_passthrough(items: Sequence[Item], kept: pa.Schema) -> None:
    """Move the kept columns of a batch of prepared rows into Arrow, so that it pickles quickly.

    Large rows keep their Python values. In either case the batch holds no values of other rows.
    """
    if sum([item.size for item in items]) <= _SMALL_ROW_BYTES * len(items):
        rows = kept_table(items, kept, misfits := dict[int, str]())
        positions = _positions(items)
        passthrough = PassthroughColumns(
            rows, positions, {items[index].position: cause for index, cause in misfits.items()}
        )
        nothing: dict[str, object] = {}
        for item in items:
            item.passthrough = passthrough if kept else None
            item.row = nothing
    else:
        trim_passthrough(items)


def trim_passthrough(items: Sequence[Item]) -> None:
    """Cut the items' passthrough columns down to these rows. A slice would be pickled with all that it was cut from."""
    for former, indexes in _by_passthrough(items).items():
        if former:
            positions = _positions(own := [items[index] for index in indexes])
            passthrough = PassthroughColumns(former.of(positions, as_a_copy=True), positions, former.misfits)
            for item in own:
                item.passthrough = passthrough
