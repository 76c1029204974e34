"""Explodes a list into one row for each of its elements, on Arrow tables. This is a job's `for_each`."""

import json
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raybatch.column_types import is_json, json_field, table
from raybatch.datatypes import Row
from raybatch.errors import Refused, RowError, suggest
from raybatch.inputs.row_filter import EXPLODE_ERRORS, SKIPPED, Mask
from raybatch.job.fields import ITEM, ITEM_INDEX, Job
from raybatch.request.template import find_column

MAX_ELEMENTS = 10_000
_CHUNK_BYTES = 16 << 20
_NO_FIELDS = object()

Indices = NDArray[np.int64]


def _path_text(given: str) -> str:
    """Return a path without the braces that it would have in a template."""
    return given.strip().removeprefix("{{").removesuffix("}}").strip()


def chunked_columns(jobs: Iterable[Job], columns: Collection[str]) -> list[str]:
    """Return those of the columns that these jobs chunk. No result takes such a name, also where it is left out."""
    return list(filter(None, (find_column(_path_text(job.chunk), columns) for job in jobs if job.chunk)))


class ValuePath:
    """The path to a value in each row, as in quiz.parsed.questions, which the field `user` names."""

    def __init__(self, text: str, columns: pa.Schema, user: str) -> None:
        self.text = text = _path_text(text)
        first, *self.keys = [text] if find_column(text, columns.names) else text.split(".")
        if not (column := find_column(first, columns.names)):
            known = f"{', '.join(columns.names[:20])}.{suggest(first, columns.names)}"
            raise Refused(f"{user} uses '{first}', and the input's columns are {known}")
        self.column = column
        self.field = field_at(columns.field(column), self.keys, user)

    def value_in(self, row: Row) -> object:
        found = row.get(self.column)
        for key in self.keys:
            found = _value_at(found, key)
        return found


class ForEach(ValuePath):
    """A job's `for_each`: the path to a list in each row, checked against `columns` when it is made."""

    def __init__(self, text: str, columns: pa.Schema) -> None:
        super().__init__(text, columns, "for_each")
        found = self.field
        if found is not None and not _is_list(found.type):
            advice = (
                " For a list in an answer, give json_schema and use parsed." if self.keys[-1:] == ["response"] else ""
            )
            raise Refused(f"for_each needs a list, and {self.text} is a {found.type!s:.80}.{advice}")
        self.item = json_field(ITEM) if found is None else pa.field(ITEM, found.type.value_type)

    def list_in(self, row: Row) -> Sequence[object]:
        """Return the list in one row. Raises RowError if it holds something else, or the list is too long."""
        found = self.value_in(row)
        if not isinstance(found, list | None):
            raise RowError(self._not_a_list)
        if found and len(found) > MAX_ELEMENTS:
            raise RowError(self._too_long(len(found)))
        return found or ()

    @property
    def _not_a_list(self) -> str:
        return f"for_each needs a list, and this row's {self.text} is none."

    def _too_long(self, length: int) -> str:
        return f"{self.text} has {length:,} elements, and the limit of for_each is {MAX_ELEMENTS:,}."

    def _lists_in(self, rows: pa.Table) -> tuple[pa.LargeListArray, Mask]:
        """Return each row's list, and a mask of the rows that hold something other than a list."""
        field = rows.schema.field(self.column)
        values = rows[self.column].combine_chunks()
        path = list(self.keys)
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

    def explode(self, rows: pa.Table) -> Iterator[pa.Table]:
        """Yield the rows, once for each element of their lists."""
        lists, is_other = self._lists_in(rows)
        lengths = lists.value_lengths().fill_null(0).to_numpy()
        errors = np.full(len(rows), None, object)
        errors[is_other] = self._not_a_list
        for index in np.flatnonzero(lengths > MAX_ELEMENTS):
            errors[index] = self._too_long(lengths[index])
        elements = pa.StructArray.from_arrays([lists.values], fields=[self.item])
        return with_elements(rows, pa.LargeListArray.from_arrays(lists.offsets, elements), errors.tolist(), "for_each")


def explode_block(block: pa.Table, for_each: str) -> Iterator[pa.Table]:
    """Yield a dataset's block with one row for each element, as `filter_block` takes it."""
    if block.column_names:  # Ray Data's empty block has no columns at all
        yield from ForEach(for_each, block.schema).explode(block)


def with_elements(rows: pa.Table, lists: pa.LargeListArray, errors: list[str | None], user: str) -> Iterator[pa.Table]:
    """Yield one row for each element, in tables that are small enough to copy. An element's fields become columns.

    A row that has no element, or has an error, stays one row.
    """
    taken = set(map(str.casefold, rows.column_names))
    if ITEM in taken:
        raise Refused(f"{user} needs the column '{ITEM}' for its elements, and that name is taken.")
    failures = pa.array(errors, pa.string())
    lengths = lists.value_lengths().fill_null(0).to_numpy() * failures.is_null().to_numpy(zero_copy_only=False)
    for parents, indices in _index_chunks(rows, lengths, 0):
        elements = _elements_of(lists, parents, indices)
        added = list(zip(elements.type, elements.flatten(), strict=True))
        added.insert(1, (pa.field(ITEM_INDEX, pa.int64()), pa.array(indices, mask=indices < 0)))
        exploded = rows.take(parents)
        for field, values in added:
            if field.name not in taken:
                exploded = exploded.append_column(field, values)
        skipped = pa.array(np.full(len(indices), SKIPPED, object), pa.string(), indices >= 0)
        yield exploded.append_column(EXPLODE_ERRORS, pc.coalesce(failures.take(parents), skipped))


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
