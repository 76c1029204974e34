"""Converts Arrow rows to the Python values that a person sees in them, and that the same table as JSON lines gives."""

import json
from collections.abc import Collection, Iterator
from contextlib import suppress

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raybatch.column_types import contains_type, is_json, json_within, with_types
from raybatch.datatypes import Item, Row, estimate_bytes
from raybatch.errors import describe
from raybatch.exact_times import NANOSECONDS, time_of

_UNREADABLE = (OverflowError, ValueError, KeyError, TypeError)
_ROWS_AT_ONCE = 64  # that are turned into Python objects


def without_dictionaries(kind: pa.DataType) -> pa.DataType:
    """Return the type with each dictionary in it replaced by the type of its values."""
    return with_types(kind, lambda each: each.value_type if pa.types.is_dictionary(each) else each)


def items_of(rows: pa.Table) -> list[Item]:
    """Return a table's rows as items, numbered from 0."""
    return RowConverter(rows.schema)(rows, 0)


def is_valid(rows: pa.RecordBatch | pa.Table) -> bool:
    """Return whether every value passes Arrow's full validation. Text that is not UTF-8 does not."""
    try:
        rows.validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def is_always_readable(kind: pa.DataType) -> bool:
    """Return whether every value of this type converts to Python, whatever its bytes are."""
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        return is_always_readable(kind.value_type)
    is_a_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)
    return bool(is_a_number or pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def unreadable_rows(rows: pa.Table) -> NDArray[np.bool_]:
    """Return a mask of the rows with a value that cannot be read. Only a table that has one passes through Python."""
    if is_valid(rows):
        return np.zeros(len(rows), bool)
    return np.array([bool(item.error) for item in RowConverter(rows.schema).items(rows)], bool)


class RowConverter:
    """Converts batches of one schema to Python rows. A value that cannot be read becomes its row's error.

    `json_columns` hold JSON text; by default they are those that the schema marks so. `location` begins each error.
    """

    def __init__(self, schema: pa.Schema, json_columns: Collection[str] | None = None, location: str = "") -> None:
        self._location = location
        self._names = schema.names
        self._structs = frozenset(field.name for field in schema if contains_type(field.type, pa.types.is_struct))
        self._json = [field.name for field in schema if is_json(field)] if json_columns is None else json_columns
        self._json_within = [(field.name, key) for field in schema for key in json_within(field)]
        self._has_maps = [contains_type(field.type, pa.types.is_map) for field in schema]
        self._has_nanoseconds = [contains_type(field.type, NANOSECONDS.equals) for field in schema]
        self._has_short_floats = [contains_type(field.type, pa.types.is_float32) for field in schema]

    def __call__(self, batch: pa.RecordBatch | pa.Table, position: int) -> list[Item]:
        """Return a batch's rows as items, numbered from `position`."""
        rows = self.rows(batch, errors := dict[int, str]())
        return [
            Item(position + index, row, error=errors.get(index), size=estimate_bytes(row), struct_columns=self._structs)
            for index, row in enumerate(rows)
        ]

    def items(self, rows: pa.Table) -> Iterator[Item]:
        """Yield a table's rows as items, numbered from 0, and convert only a few at a time."""
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            yield from self(rows.slice(start, _ROWS_AT_ONCE), start)

    def rows(self, batch: pa.RecordBatch | pa.Table, errors: dict[int, str] | None = None) -> list[Row]:
        """Return a batch's rows as dicts, and add the unreadable values to `errors`, by their row's index."""
        errors = {} if errors is None else errors
        columns = [self._values(index, column, errors) for index, column in enumerate(batch.columns)]
        rows = [dict(zip(self._names, values, strict=True)) for values in zip(*columns, strict=True)]
        for name in self._json:
            for row in rows:
                with suppress(TypeError, ValueError, RecursionError):  # a null, or text that another tool put there
                    row[name] = json.loads(row[name])
        for name, key in self._json_within:
            for row in rows:
                with suppress(TypeError, ValueError, RecursionError):
                    row[name][key] = json.loads(row[name][key])
        return rows

    def _values(self, index: int, column: pa.Array, errors: dict[int, str]) -> list[object]:
        if self._has_short_floats[index]:
            column = _as_printed(column)
        options = {"maps_as_pydicts": "strict"} if self._has_maps[index] else {}
        if not self._has_nanoseconds[index]:
            with suppress(*_UNREADABLE):
                return list(column.to_pylist(**options))
        values = []
        for row, cell in enumerate(column):
            try:
                values.append(_cell(cell))
            except _UNREADABLE as error:
                errors[row] = f"{self._location}this row's '{self._names[index]}' cannot be read: {describe(error)}."
                values.append(None)
        return values


def _cell(cell: pa.Scalar) -> object:
    """Return one value, also where it holds a date or a time that Python's own types cannot."""
    if not cell.is_valid:
        return None
    if isinstance(cell, pa.DictionaryScalar):
        return _cell(cell.value)
    if isinstance(cell, pa.StructScalar):
        return {name: _cell(inner) for name, inner in cell.items()}
    if isinstance(cell, pa.MapScalar):
        pairs = [(_cell(pair[0]), _cell(pair[1])) for pair in cell.values]
        with suppress(TypeError):
            if len(mapping := dict(pairs)) == len(pairs):
                return mapping
        return pairs  # for a map that has a key twice
    if isinstance(cell, pa.ListScalar):
        return list(map(_cell, cell.values))
    return time_of(cell) if pa.types.is_temporal(cell.type) else cell.as_py()


def _as_printed(column: pa.Array) -> pa.Array:
    """Return the column with each float32 widened by way of its shortest text, which narrows back to the same value.

    Widened bit by bit, the float32 0.1 would read 0.10000000149011612.
    """

    def having(other: pa.DataType) -> pa.DataType:
        return with_types(column.type, lambda each: other if pa.types.is_float32(each) else each)

    try:
        return column.cast(having(pa.string())).cast(having(pa.float64()))
    except pa.ArrowException:
        return column
