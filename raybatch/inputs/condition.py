"""`where`: a DuckDB expression over a row, which can reach no file and no network."""

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

import duckdb
import numpy as np
import pyarrow as pa

from raybatch.column_types import as_text, is_json, table
from raybatch.errors import Refused, suggest
from raybatch.records import Item, in_lots, size_of_item

_SEALED = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "memory_limit": "512MB",
    "threads": 1,
}
_INDEX = "__raybatch_index"
_ROWS_AT_ONCE, _BYTES_AT_ONCE = 10_000, 32 << 20
_HINTS = {
    "Malformed JSON": "A column whose rows differ in their keys or types is JSON: write (meta ->> 'lang') = 'de'.",
    "VARCHAR": "Text, as every cell of a CSV is, needs a cast to count as a number: try_cast(score as double).",
    "Conversion Error": "try_cast gives null for such a value.",
}


def parsed(text: str) -> duckdb.Expression:
    try:
        return duckdb.SQLExpression(text)
    except duckdb.Error as error:
        raise _refusal(text, error) from None


def _refusal(text: str, error: Exception) -> Refused:
    cause = str(error).partition("\n")[0][:300].rstrip(".!")
    hint = next((f" {hint}" for sign, hint in _HINTS.items() if sign in cause), "")
    return Refused(f"Cannot use where ({text:.200}): {cause}.{hint}")


def _of_json(column: pa.ChunkedArray, values: list[object]) -> pa.Array:
    """As JSON, so that an expression can reach into it. DuckDB would round such numbers to compare them with 1."""
    if all(value is None for value in values):
        return pa.nulls(len(values))
    if all(value is None or type(value) is float or (type(value) is int and abs(value) <= 2**53) for value in values):
        return pa.array(values, pa.float64())
    return column.cast(pa.json_())


class Condition:
    """It is checked against the columns at once. `texts` are binary columns that hold text."""

    def __init__(self, text: str, schema: pa.Schema, texts: Collection[str] = ()) -> None:
        self._text, self._expression, self._columns = text, parsed(text), schema.names
        named = [field for field in schema if field.name.casefold().replace('"', '""') in text.casefold()]
        self._texts = [field.name for field in named if field.name in texts]
        self._schema = pa.schema(field.with_type(pa.string()) if field.name in texts else field for field in named)
        self._database = duckdb.connect(config=_SEALED)  # type: ignore[arg-type]
        with self._blamed():
            rows = self._relation([])
            rows.filter(self._expression).fetchall()
            if kinds := {str(each) for each in rows.select(self._expression).types} - {"BOOLEAN", '"NULL"'}:
                raise Refused(f"Cannot use where ({text:.200}): it must be true or false, and is a {min(kinds)}.")

    def kept(self, items: Iterable[Item]) -> Iterator[Item]:
        """A row that cannot be read is kept, with its error, since nobody can say that it is not wanted."""
        for some in in_lots(items, size_of_item, _BYTES_AT_ONCE, _ROWS_AT_ONCE):
            with self._blamed():
                matching = set(self._relation(some).filter(self._expression).select(_INDEX).fetchnumpy()[_INDEX])
            yield from (item for index, item in enumerate(some) if item.error or index in matching)

    def _relation(self, items: list[Item]) -> duckdb.DuckDBPyRelation:
        rows = [item.row for item in items]
        if self._texts:
            rows = [row | {name: as_text(row.get(name)) for name in self._texts} for row in rows]
        made = table(rows, self._schema, {})
        columns = {
            field.name: _of_json(column, [row.get(field.name) for row in rows]) if is_json(field) else column
            for field, column in zip(self._schema, made.columns, strict=True)
        }
        return self._database.from_arrow(pa.table(columns | {_INDEX: np.arange(len(items))}))

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except duckdb.Error as error:
            if unknown := re.search(r'Referenced (?:column|table) "+(.+?)"+ (?:was )?not found', str(error)):
                name, listed = unknown[1], ", ".join(self._columns[:20])
                quotes = " A text takes single quotes." if f'"{name}"' in self._text else ""
                advice = suggest(name, self._columns) or quotes
                raise Refused(f"where uses '{name}', and the input's columns are {listed}.{advice}") from None
            raise _refusal(self._text, error) from None
