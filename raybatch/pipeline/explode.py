"""Explodes a list into one row for each of its elements, on Arrow tables. This is a job's `for_each`."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raybatch.column_types import is_json, json_field, table
from raybatch.datatypes import Row
from raybatch.errors import Refused, RowError, suggest
from raybatch.inputs.row_filter import EXPLODE_ERRORS, SKIPPED, Mask
from raybatch.job.fields import ITEM
from raybatch.request.template import find_column

MAX_ELEMENTS = 10_000
_CHUNK_BYTES = 16 << 20
_NO_FIELDS = object()

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Exploded:
    """Some of the rows that for_each makes of a table."""

    parents: Indices  # for each row, the index of the row that it was made from
    indices: Indices  # the index of its element in that row's list, or -1 if it has none
    elements: pa.Array
    errors: pa.Array


class ForEach:
    """A job's `for_each`: the path to a list in each row, checked against `columns` when it is made."""

    def __init__(self, text: str, columns: pa.Schema) -> None:
        self._text = text = text.strip().removeprefix("{{").removesuffix("}}").strip()
        first, *self._path = [text] if find_column(text, columns.names) else text.split(".")
        if not (column := find_column(first, columns.names)):
            known = f"{', '.join(columns.names[:20])}.{suggest(first, columns.names)}"
            raise Refused(f"for_each uses '{first}', and the input's columns are {known}")
        self.column = column
        found = field_at(columns.field(column), self._path, "for_each")
        if found is not None and not _is_list(found.type):
            advice = (
                " For a list in an answer, give json_schema and use parsed." if self._path[-1:] == ["response"] else ""
            )
            raise Refused(f"for_each needs a list, and {text} is a {found.type!s:.80}.{advice}")
        self.item = json_field(ITEM) if found is None else pa.field(ITEM, found.type.value_type)

    def list_in(self, row: Row) -> Sequence[object]:
        """Return the list in one row. Raises RowError if it holds something else, or the list is too long."""
        found = row.get(self.column)
        for key in self._path:
            found = _value_at(found, key)
        if not isinstance(found, list | None):
            raise RowError(self._not_a_list)
        if found and len(found) > MAX_ELEMENTS:
            raise RowError(self._too_long(len(found)))
        return found or ()

    @property
    def _not_a_list(self) -> str:
        return f"for_each needs a list, and this row's {self._text} is none."

    def _too_long(self, length: int) -> str:
        return f"{self._text} has {length:,} elements, and the limit of for_each is {MAX_ELEMENTS:,}."

    def _lists_in(self, rows: pa.Table) -> tuple[pa.LargeListArray, Mask]:
        """Return each row's list, and a mask of the rows that hold something other than a list."""
        field = rows.schema.field(self.column)
        values = rows[self.column].combine_chunks()
        path = list(self._path)
        while path and pa.types.is_struct(field.type):
            field = field.type.field(path[0])
            values = pc.struct_field(values, [path.pop(0)])
        if _is_list(field.type) and not path:
            return values.cast(pa.large_list(field.type.value_type)), np.zeros(len(rows), bool)
        found = values.to_pylist(maps_as_pydicts="lossy")
        found = [each and json.loads(each) for each in found] if is_json(field) else found
        for key in path:
            found = [_value_at(each, key) for each in found]
        lists = [each if isinstance(each, list) else [] for each in found]
        elements = table([{ITEM: element} for each in lists for element in each], pa.schema([json_field(ITEM)]))
        result = pa.LargeListArray.from_arrays(np.cumsum([0, *map(len, lists)]), elements[0].combine_chunks())
        return result, np.array([not isinstance(each, list | None) for each in found], bool)

    def explode(self, rows: pa.Table) -> Iterator[Exploded]:
        """Yield one row for each element, in chunks that are small enough to copy.

        A row that has no element stays one row.
        """
        lists, is_other = self._lists_in(rows)
        lengths = lists.value_lengths().fill_null(0).to_numpy().copy()
        errors = np.full(len(rows), None, object)
        errors[is_other] = self._not_a_list
        for index in np.flatnonzero(lengths > MAX_ELEMENTS):
            errors[index] = self._too_long(lengths[index])
            lengths[index] = 0
        for parents, indices in _index_chunks(rows, lengths, 0):
            elements = _elements_of(lists, parents, indices)
            yield Exploded(parents, indices, elements, pa.array(errors[parents], pa.string()))


def explode_block(block: pa.Table, for_each: str) -> Iterator[pa.Table]:
    """Yield a dataset's block with one row for each element, as `filter_block` takes it."""
    if not block.column_names:  # Ray Data's empty block has no columns at all
        return
    if ITEM in map(str.casefold, block.column_names):
        raise Refused(f"for_each needs the column '{ITEM}' for its elements, and that name is taken.")
    lists = ForEach(for_each, block.schema)
    for chunk in lists.explode(block):
        skipped = pa.array(np.full(len(chunk.indices), SKIPPED, object), pa.string(), chunk.indices >= 0)
        rows = block.take(chunk.parents).append_column(lists.item, chunk.elements)
        yield rows.append_column(EXPLODE_ERRORS, pc.coalesce(chunk.errors, skipped))


def field_at(field: pa.Field, path: Sequence[str | int], user: str) -> pa.Field | None:
    """Return the field that a path leads to within a column, or None where only the rows can tell.

    `user` names what holds the path, for the message if it leads nowhere.
    """
    name = field.name
    for key in path:
        kind = field.type
        if pa.types.is_struct(kind) and key in kind.names:
            field = kind.field(key)
        elif _is_list(kind) and isinstance(key, int):
            field = kind.value_field
        elif pa.types.is_struct(kind):
            known = f"{', '.join(kind.names[:20])}.{suggest(str(key), kind.names)}"
            raise Refused(f"{user} uses '{name}.{key}', and the fields of {name} are {known}")
        elif isinstance(key, str) and (_is_list(kind) or (pa.types.is_string(kind) and not is_json(field))):
            raise Refused(f"{user} uses '{name}.{key}', and {name} is a {kind!s:.80}, which has no fields.")
        else:
            return None
        name = f"{name}.{key}"
    return None if is_json(field) or pa.types.is_null(field.type) else field


def _elements_of(lists: pa.LargeListArray, parents: Indices, indices: Indices) -> pa.Array:
    """Return `lists[parent][index]` for each pair, and null where the index is -1."""
    return lists.values.take(pa.array(lists.offsets.to_numpy()[parents] + indices, mask=indices < 0))


def _is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def _value_at(value: object, key: str) -> object:
    """Return a JSON object's field: None if it is missing, and something that is no list if the value has no fields."""
    return value.get(key) if isinstance(value, dict) else None if value is None else _NO_FIELDS


def _index_chunks(rows: pa.Table, lengths: Indices, start: int) -> Iterator[tuple[Indices, Indices]]:
    """Yield the parent and the element index of each exploded row, in chunks whose rows take about _CHUNK_BYTES."""
    counts = np.maximum(lengths, 1)
    size = rows.nbytes * int(counts.max(initial=1))
    if size > _CHUNK_BYTES and len(rows) > 1:
        half = len(rows) // 2
        yield from _index_chunks(rows[:half], lengths[:half], start)
        yield from _index_chunks(rows[half:], lengths[half:], start + half)
        return
    parents = np.repeat(np.arange(len(rows)), counts)
    indices = np.where(lengths[parents] > 0, np.arange(len(parents)) - (counts.cumsum() - counts)[parents], -1)
    chunks = min(1 + size // _CHUNK_BYTES, max(1, len(parents)))
    yield from zip(np.array_split(start + parents, chunks), np.array_split(indices, chunks), strict=True)
