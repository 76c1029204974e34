"""Evaluates `where` and `when` as DuckDB expressions, which can reach no file and no network.

In a JSON column each row's value has its own type, as it has in a template. DuckDB would read such a column as text
with quotes, and round its 1.4 to compare it with 1. So each value that the expression names becomes a column of its
own, and rows are tested in groups whose values have the same types.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raybatch.column_types import as_text, field_of, is_json, shape_of, table, to_json
from raybatch.datatypes import Row
from raybatch.errors import Refused, refusing, suggest
from raybatch.inputs.arrow_rows import RowConverter

_Columns = dict[str, pa.Array]

_MAX_FORMS = 64
_WORD_TOKENS = (duckdb.token_type.identifier, duckdb.token_type.keyword)
_NAME = r""""(?:[^"]|"")+"|[^\W\d]\w*+(?!\s*\()"""
_SUBSCRIPT = r"'(?:[^']|'')*'|-?\d+"
_PATH = re.compile(rf"(?<!\.)(?:{_NAME})(?:\.(?:{_NAME})|\[(?:{_SUBSCRIPT})\])*")
_JSON_FUNCTION_BEFORE = re.compile(r"json\w*\s*\(\s*$", re.IGNORECASE)
_JSON_OPERATOR_AFTER = re.compile(r"\)?\s*(->|::\s*json)|\s+as\s+json|\s+is\s+(not\s+)?null", re.IGNORECASE)
_WHOLE_VALUE_AFTER = re.compile(r"\s*->>?\s*'\$'")

_SANDBOX = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "memory_limit": "512MB",
    "threads": 1,
}
_INDEX = "__raybatch_index"
_WORD = re.compile(rb'(\w+)(\.["a-zA-Z_])?')
_HINTS = {
    "Malformed JSON": "Compare a part of JSON text with ->>, as in (meta ->> 'lang') = 'de'.",
    "VARCHAR": "Text, such as any CSV cell or a formatted number, needs a cast: try_cast(score as double).",
    "Conversion Error": "try_cast gives null for such a value.",
}


class _Reference(NamedTuple):
    """A value that a condition names, such as `step.parsed.tags[1]`."""

    fields: tuple[str, ...]  # the column, and the fields of its structs
    keys: tuple[str | int, ...]  # from there on, within the JSON
    is_json: bool  # whether the last of `fields` holds JSON text
    is_wanted_as_json: bool


class _TypedValues:
    """The values that a condition names. `condition` is its text, with a column in the place of each of them."""

    def __init__(self, condition: str, schema: pa.Schema) -> None:
        self._references: dict[str, _Reference] = {}
        self.condition = ""
        end = 0
        for offset in (offset for offset, kind in duckdb.tokenize(condition) if kind in _WORD_TOKENS):
            start = len(condition.encode(errors="replace")[:offset].decode())  # DuckDB counts bytes
            if start >= end and (path := _PATH.match(condition, start)) and (reference := _reference_at(path, schema)):
                # A bare name keeps its text, since it may be a word of SQL instead, as in `cast(id as text)`.
                is_bare = len(reference.fields) == 1 and not (reference.keys or reference.is_wanted_as_json)
                name = reference.fields[0] if is_bare else f"__raybatch_{len(self._references)}"
                self._references[name] = reference
                self.condition += condition[end:start] + (path[0] if is_bare else name)
                end = path.end()
        self.condition += condition[end:]

    def groups(
        self, arrow: pa.Table, count: int, rows: Sequence[Row] | None = None
    ) -> Iterator[tuple[NDArray[np.intp], Iterator[_Columns]]]:
        """Yield the indexes of rows whose values have the same types, with their columns in each form to try.

        Given the same `rows` in Python, `arrow` needs no JSON columns.
        """
        found = dict(zip(arrow.column_names, arrow.columns, strict=True))
        found |= {name: _column_of(reference, arrow, rows) for name, reference in self._references.items()}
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


def _reference_at(path: re.Match[str], schema: pa.Schema) -> _Reference | None:
    """Return what a path refers to, or None if it is no column, or one that DuckDB reads well as it is."""
    keys = list(map(_unquoted, re.findall(f"{_NAME}|{_SUBSCRIPT}", path[0])))
    fields = []
    field = pa.field("", pa.struct(schema))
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
        return _Reference(tuple(fields), tuple(keys), True, bool(as_json))
    as_json = _WHOLE_VALUE_AFTER.match(text, path.end())
    is_needed = not keys and (as_json or field.type in (pa.float32(), pa.float64()))
    return _Reference(tuple(fields), (), False, bool(as_json)) if is_needed else None


def _unquoted(key: str) -> str | int:
    quote = key[0]
    if quote in "'\"":
        return key[1:-1].replace(2 * quote, quote)
    return int(key) if quote in "-0123456789" else key


def _column_of(reference: _Reference, arrow: pa.Table, rows: Sequence[Row] | None) -> pa.Array | list[Any]:
    """Return a reference's values, as a list where their types may differ. A NaN is null, as in a template."""
    if rows is not None and (reference.is_json or reference.is_wanted_as_json):
        values = list[Any](rows)
        keys = (*reference.fields, *reference.keys)
    else:
        column = arrow[reference.fields[0]].combine_chunks()
        column = pc.struct_field(column, list(reference.fields[1:])) if reference.fields[1:] else column
        if not (reference.is_json or reference.is_wanted_as_json):
            return pc.if_else(pc.is_nan(column), None, column)
        leaf = pa.table({"value": column})
        values = RowConverter(leaf.schema, ["value"] if reference.is_json else []).rows(leaf)
        keys = ("value", *reference.keys)
    for key in keys:
        values = [value.get(key) if isinstance(value, dict) else _element(value, key) for value in values]
    values = [value if value == value else None for value in values]
    return _array(values, "json") if reference.is_wanted_as_json else values


def _element(value: object, key: str | int) -> object:
    """Return an element of a list or a text, or None. It counts from 1, as DuckDB does."""
    if isinstance(value, list | str) and isinstance(key, int) and 0 < abs(key) <= len(value):
        return value[key - 1 if key > 0 else key]
    return None


def _kind_of(value: object) -> Hashable:
    """Return the key by which values of one type are grouped."""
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


def _forms(typed: _Columns, mixed: dict[str, list[Any]], kinds: tuple[Hashable, ...]) -> Iterator[_Columns]:
    """Yield each value in its own type first. As text, 7 can also be compared with 'A1'."""
    for chosen in itertools.islice(itertools.product(*((kind, "string") for kind in kinds)), _MAX_FORMS):
        yield typed | {
            name: _array(values if kind == own else list(map(_as_text, values)), kind)
            for (name, values), own, kind in zip(mixed.items(), kinds, chosen, strict=True)
        }


def parse_expression(text: str, field: str = "where", steps: Collection[str] = ()) -> duckdb.Expression:
    """Parse an expression, or refuse it. A step's name is quoted where it is an SQL keyword, such as check or order."""
    try:
        with suppress(duckdb.Error):
            return duckdb.SQLExpression(text)
        return duckdb.SQLExpression(_with_names_quoted(text, {name.casefold() for name in steps}))
    except duckdb.Error as error:
        raise _refusal(field, text, error) from None


def _with_names_quoted(text: str, names: Collection[str]) -> str:
    data = text.encode(errors="replace")
    for start, kind in reversed(duckdb.tokenize(text)):
        if kind == duckdb.token_type.keyword and (word := _WORD.match(data, start)):
            is_a_name = word[2] or word[1].decode().casefold() in names
            data = b'%s"%s"%s' % (data[:start], word[1], data[word.end(1) :]) if is_a_name else data
    return data.decode()


def _refusal(field: str, text: str, error: Exception) -> Refused:
    """Return DuckDB's error as a short refusal, with a hint where one is known."""
    cause = str(error).partition("\n")[0][:300].rstrip(".!")
    hint = next((f" {hint}" for sign, hint in _HINTS.items() if sign in cause), "")
    return Refused(f"Cannot use {field} ({text:.200}): {cause}.{hint}")


class Condition:
    """A `where` or `when` expression, checked against `schema` when it is made.

    `texts` names the binary columns that hold text, `field` the job's field, and `steps` the job's steps.
    """

    def __init__(
        self,
        text: str,
        schema: pa.Schema,
        texts: Collection[str] = (),
        field: str = "where",
        steps: Collection[str] = (),
    ) -> None:
        self._text = text
        self._field = field
        self._all_names = schema.names
        parse_expression(text, field, steps)  # so that a refusal quotes the user's own text
        named = [each for each in schema if each.name.casefold().replace('"', '""') in text.casefold()]
        self._texts = [each.name for each in named if each.name in texts]
        self.columns = pa.schema(each.with_type(pa.string()) if each.name in texts else each for each in named)
        self._values = _TypedValues(text, self.columns)
        self._expression = parse_expression(self._values.condition, field, steps)
        self._database = duckdb.connect(config=_SANDBOX)  # type: ignore[arg-type]
        with self._explaining_errors():
            indexes, forms = next(self._values.groups(table([], self.columns), 0))
            rows = self._relation(next(forms), indexes)
            rows.filter(self._expression).fetchall()
            if kinds := {str(each) for each in rows.select(self._expression).types} - {"BOOLEAN", '"NULL"'}:
                raise Refused(f"Cannot use {field} ({text:.200}): it must be true or false, and is a {min(kinds)}.")

    def evaluate(self, rows: pa.Table | Sequence[Row], among: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Return a mask of the rows for which the expression is true. It sees only those in `among`.

        Rows that a text format has parsed may come as dicts. Their named columns are put into Arrow here.
        """
        holds = np.zeros(len(among), bool)
        if not among.any():
            return holds
        if isinstance(rows, pa.Table):
            arrow = self._named_columns(rows, among)
            dicts = None
        else:
            dicts = list(itertools.compress(rows, among))
            if self._texts:
                dicts = [row | {name: as_text(row.get(name)) for name in self._texts} for row in dicts]
            arrow = table(dicts, pa.schema(each for each in self.columns if not is_json(each)), {})
        seen = np.flatnonzero(among)
        with self._explaining_errors():
            for indexes, forms in self._values.groups(arrow, len(seen), dicts):
                holds[seen[self._matching(forms, indexes)]] = True
        return holds

    def _named_columns(self, rows: pa.Table, among: NDArray[np.bool_]) -> pa.Table:
        if not self.columns:
            return pa.table({})
        with refusing(f"Cannot use {self._field} ({self._text:.200})", pa.ArrowException):
            named = rows.select(self.columns.names)
            return (named if among.all() else named.filter(among)).cast(self.columns)

    def _matching(self, forms: Iterable[_Columns], indexes: NDArray[np.intp]) -> NDArray[np.intp]:
        """Return the indexes of the rows that match, in the first of their forms that the expression can take."""
        errors = []
        for columns in forms:
            try:
                matching = self._relation(columns, indexes).filter(self._expression).select(_INDEX)
                return np.asarray(matching.fetchnumpy()[_INDEX])
            except duckdb.Error as error:
                errors.append(error)
        raise errors[0]

    def _relation(self, columns: _Columns, indexes: NDArray[np.intp]) -> duckdb.DuckDBPyRelation:
        return self._database.from_arrow(pa.table(columns | {_INDEX: indexes}))

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except duckdb.Error as error:
            if unknown := re.search(r'Referenced (?:column|table) "+(.+?)"+ (?:was )?not found', str(error)):
                name = unknown[1]
                listed = ", ".join(self._all_names[:20])
                quotes = " A text takes single quotes." if f'"{name}"' in self._text else ""
                advice = suggest(name, self._all_names) or quotes
                raise Refused(f"{self._field} uses '{name}', and the input's columns are {listed}.{advice}") from None
            raise _refusal(self._field, self._text, error) from None
