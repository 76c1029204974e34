"""Lays a run's rows out for a CSV or a workbook, in which each field of a nested result is a column of its own."""

import base64
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from raybatch.column_types import as_text, is_json, json_within, to_json
from raybatch.datatypes import Row
from raybatch.inputs.arrow_rows import RowConverter
from raybatch.output.find_result_columns import PREFIX, ColumnPath

MAX_KEYS = 100  # of JSON objects in one column. More are data, and not the names of fields
_ROWS_AT_ONCE = 1024
_Keys = dict[str, "_Keys"] | None  # the fields within a value, or None if it has to stay one cell


def lines_of(read: Callable[[], Iterable[pa.Table]], inputs: Collection[str]) -> Iterator[Sequence[Any]]:
    """Yield the header and then each row's values. `inputs` are the casefolded columns that stay as they are.

    `read` gives the tables. It is called twice if a result is JSON, whose keys only the rows can show.
    """
    paths: list[ColumnPath] = []
    for table in read():
        if not paths:
            paths = _paths(table.schema, read, inputs)
            yield _names_of(paths)
        for rows in _rows_in(table):
            yield from zip(*(_values_at(rows, path) for path in paths), strict=True)


def text_of(value: object) -> str:
    """Return a value as the text of a cell. A list or a mapping is JSON, and bytes that are no text are Base64."""
    value = as_text(value)
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return to_json(value).decode() if isinstance(value, dict | list | tuple) else str(value)


def _rows_in(table: pa.Table) -> Iterator[list[Row]]:
    return map(RowConverter(table.schema).rows, table.to_batches(_ROWS_AT_ONCE))


def _values_at(values: list[Any], path: ColumnPath) -> list[Any]:
    for key in path:
        values = [None if value is None else value.get(key) for value in values]
    return values


def _paths(schema: pa.Schema, read: Callable[[], Iterable[pa.Table]], inputs: Collection[str]) -> list[ColumnPath]:
    """Return the path of each plain column within a row."""
    results = [field for field in schema if field.name.casefold() not in inputs]
    keys: dict[str, _Keys] = {field.name: _keys_of(field) for field in results}
    if untyped := [field.name for field in results if is_json(field) or json_within(field)]:
        for rows in (rows for table in read() for rows in _rows_in(table.select(untyped))):
            for row in rows:
                keys |= {name: _with_keys_of(value, keys[name]) for name, value in row.items()}
    return [path for name in schema.names for path in _leaves([name], keys.get(name))]


def _keys_of(field: pa.Field) -> _Keys:
    if pa.types.is_struct(field.type):
        return {each.name: _keys_of(each) for each in field.type}
    return {} if is_json(field) else None


def _with_keys_of(value: object, keys: _Keys) -> _Keys:
    """Return the keys that cover both a value and those before it."""
    if value is None or keys is None:
        return keys
    if not isinstance(value, dict):
        return None
    known = len(keys)
    for key, inner in value.items():
        keys[key] = _with_keys_of(inner, keys.get(key, {}))
    return keys if len(keys) <= max(known, MAX_KEYS) else None


def _leaves(path: ColumnPath, keys: _Keys) -> list[ColumnPath]:
    return [leaf for key, inner in keys.items() for leaf in _leaves([*path, key], inner)] if keys else [path]


def _names_of(paths: list[ColumnPath]) -> list[str]:
    """Return the columns' names, such as parsed.city. One that is taken gets the prefix that any result would."""
    taken = {path[0].casefold() for path in paths if len(path) == 1}
    names = []
    for path in paths:
        name = ".".join(path)
        while len(path) > 1 and name.casefold() in taken:
            name = PREFIX + name
        taken.add(name.casefold())
        names.append(name)
    return names
