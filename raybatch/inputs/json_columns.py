"""JSON columns as a condition sees them: each row's value has its own type, as it has in a template.

DuckDB would read such a column as text with quotes, and round its 1.4 to compare it with 1. So each value that the
condition names becomes a column of its own, and rows are tested in groups whose values have the same types.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import islice, product
from typing import Any, NamedTuple

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raybatch.column_types import field_of, is_json, shape_of, table, to_json
from raybatch.inputs.arrow_rows import Converter
from raybatch.records import Row

Columns = dict[str, pa.Array]

_MOST_FORMS = 64
_WORDS = (duckdb.token_type.identifier, duckdb.token_type.keyword)
_NAME = r""""(?:[^"]|"")+"|[^\W\d]\w*+(?!\s*\()"""
_SUBSCRIPT = r"'(?:[^']|'')*'|-?\d+"
_PATH = re.compile(rf"(?<!\.)(?:{_NAME})(?:\.(?:{_NAME})|\[(?:{_SUBSCRIPT})\])*")
_JSON_FUNCTION_BEFORE = re.compile(r"json\w*\s*\(\s*$", re.IGNORECASE)
_JSON_OPERATOR_AFTER = re.compile(r"\)?\s*(->|::\s*json)|\s+as\s+json|\s+is\s+(not\s+)?null", re.IGNORECASE)
_WHOLE_VALUE_AFTER = re.compile(r"\s*->>?\s*'\$'")


class _Use(NamedTuple):
    """A value that a condition names, such as `step.parsed.tags[1]`."""

    fields: tuple[str, ...]  # the column, and the fields of its structs
    keys: tuple[str | int, ...]  # from there on, within the JSON
    is_json: bool  # whether the last of `fields` holds JSON text
    is_wanted_as_json: bool


class TypedValues:
    """The values that a condition names. `condition` is its text, with a column in the place of each of them."""

    def __init__(self, condition: str, schema: pa.Schema) -> None:
        self._uses: dict[str, _Use] = {}
        self.condition, end = "", 0
        for offset in (offset for offset, kind in duckdb.tokenize(condition) if kind in _WORDS):
            start = len(condition.encode(errors="replace")[:offset].decode())  # DuckDB counts bytes
            if start >= end and (path := _PATH.match(condition, start)) and (use := _use_at(path, schema)):
                # A bare name keeps its text, since it may be a word of SQL instead, as in `cast(id as text)`.
                is_bare = len(use.fields) == 1 and not (use.keys or use.is_wanted_as_json)
                name = use.fields[0] if is_bare else f"__raybatch_{len(self._uses)}"
                self._uses[name] = use
                self.condition += condition[end:start] + (path[0] if is_bare else name)
                end = path.end()
        self.condition += condition[end:]

    def groups(
        self, arrow: pa.Table, count: int, rows: Sequence[Row] | None = None
    ) -> Iterator[tuple[NDArray[np.intp], Iterator[Columns]]]:
        """Yields the indexes of rows whose values have the same types, with their columns in each form to try.

        Given the same `rows` in Python, `arrow` needs no JSON columns.
        """
        found = dict(zip(arrow.column_names, arrow.columns, strict=True))
        found |= {name: _column_of(use, arrow, rows) for name, use in self._uses.items()}
        mixed = {name: values for name, values in found.items() if isinstance(values, list)}
        typed = {name: column for name, column in found.items() if name not in mixed}
        groups: dict[tuple[Hashable, ...], list[int]] = defaultdict(list)
        for index, kinds in enumerate(zip(*(map(_kind_of, values) for values in mixed.values()), strict=True)):
            groups[kinds].append(index)
        if not groups:
            yield np.arange(count), iter([typed | dict.fromkeys(mixed, pa.nulls(0))])
        for kinds, members in groups.items():
            some = {name: [values[index] for index in members] for name, values in mixed.items()}
            indexes = np.array(members)
            yield indexes, _forms({name: column.take(indexes) for name, column in typed.items()}, some, kinds)


def _use_at(path: re.Match[str], schema: pa.Schema) -> _Use | None:
    """Returns None for what is no column, or one that DuckDB reads well as it is."""
    keys = list(map(_unquoted, re.findall(f"{_NAME}|{_SUBSCRIPT}", path[0])))
    fields, field = [], pa.field("", pa.struct(schema))
    while keys and pa.types.is_struct(field.type):
        key = str(keys.pop(0))
        named = [each for each in field.type if each.name.casefold() == key.casefold()]
        if not named:
            return None
        field = next((each for each in named if each.name == key), named[0])
        fields.append(field.name)
    text = path.string
    if is_json(field):
        as_json = _JSON_FUNCTION_BEFORE.search(text, 0, path.start()) or _JSON_OPERATOR_AFTER.match(text, path.end())
        return _Use(tuple(fields), tuple(keys), True, bool(as_json))
    as_json = _WHOLE_VALUE_AFTER.match(text, path.end())
    is_needed = not keys and (as_json or field.type in (pa.float32(), pa.float64()))
    return _Use(tuple(fields), (), False, bool(as_json)) if is_needed else None


def _unquoted(key: str) -> str | int:
    quote = key[0]
    if quote in "'\"":
        return key[1:-1].replace(2 * quote, quote)
    return int(key) if quote in "-0123456789" else key


def _column_of(use: _Use, arrow: pa.Table, rows: Sequence[Row] | None) -> pa.Array | list[Any]:
    """Returns a list where the rows may differ in their types. A NaN is null, as it is for a template."""
    if rows is not None and (use.is_json or use.is_wanted_as_json):
        values, keys = list[Any](rows), (*use.fields, *use.keys)
    else:
        column = arrow[use.fields[0]].combine_chunks()
        column = pc.struct_field(column, list(use.fields[1:])) if use.fields[1:] else column
        if not (use.is_json or use.is_wanted_as_json):
            return pc.if_else(pc.is_nan(column), None, column)
        leaf = pa.table({"value": column})
        values = Converter(leaf.schema, ["value"] if use.is_json else []).rows(leaf)
        keys = ("value", *use.keys)
    for key in keys:
        values = [value.get(key) if isinstance(value, dict) else _element(value, key) for value in values]
    values = [value if value == value else None for value in values]
    return _array(values, "json") if use.is_wanted_as_json else values


def _element(value: object, key: str | int) -> object:
    """Counts from 1, as DuckDB does in a list."""
    if isinstance(value, list | str) and isinstance(key, int) and 0 < abs(key) <= len(value):
        return value[key - 1 if key > 0 else key]
    return None


def _kind_of(value: object) -> Hashable:
    if not isinstance(value, list):
        return "json" if isinstance(value, dict) else shape_of(value)
    shape = "json" if any(isinstance(each, list | dict) for each in value) else shape_of(value)
    return "mixed list" if shape == "json" else shape


def _array(values: list[Any], kind: Hashable) -> pa.Array:
    if kind == "mixed list":
        return pa.array([list(map(_as_text, value)) for value in values], pa.list_(pa.string()))
    column = table([{"": value} for value in values], pa.schema([field_of("", kind)]))[0]
    return column.cast(pa.json_()) if kind == "json" else column


def _as_text(value: Any) -> str | None:
    return value if value is None or shape_of(value) == "string" else to_json(value).decode()


def _forms(typed: Columns, mixed: dict[str, list[Any]], kinds: tuple[Hashable, ...]) -> Iterator[Columns]:
    """Yields each value in its own type first. As text, 7 can also be compared with 'A1'."""
    for chosen in islice(product(*((kind, "string") for kind in kinds)), _MOST_FORMS):
        yield typed | {
            name: _array(values if kind == own else list(map(_as_text, values)), kind)
            for (name, values), own, kind in zip(mixed.items(), kinds, chosen, strict=True)
        }
