"""`where`: a DuckDB expression over a row, which can reach no file and no network."""

import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

import duckdb
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raybatch.column_types import as_text, is_json, table
from raybatch.errors import Refused, refusing, suggest
from raybatch.inputs.json_columns import Columns, TypedValues
from raybatch.records import Row

_SEALED = {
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


def parsed(text: str, field: str = "where", steps: Collection[str] = ()) -> duckdb.Expression:
    """A step may well be named check or order, which are words of SQL."""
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
        self._text, self._field, self._all_names = text, field, schema.names
        parsed(text, field, steps)  # so that a refusal quotes the user's own text
        named = [each for each in schema if each.name.casefold().replace('"', '""') in text.casefold()]
        self._texts = [each.name for each in named if each.name in texts]
        self.columns = pa.schema(each.with_type(pa.string()) if each.name in texts else each for each in named)
        self._values = TypedValues(text, self.columns)
        self._expression = parsed(self._values.condition, field, steps)
        self._database = duckdb.connect(config=_SEALED)  # type: ignore[arg-type]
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
            arrow, dicts = self._named_columns(rows, among), None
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

    def _matching(self, forms: Iterable[Columns], indexes: NDArray[np.intp]) -> NDArray[np.intp]:
        """Returns the indexes of the rows that match, in the first of their forms that the expression can take."""
        errors = []
        for columns in forms:
            try:
                matching = self._relation(columns, indexes).filter(self._expression).select(_INDEX)
                return np.asarray(matching.fetchnumpy()[_INDEX])
            except duckdb.Error as error:
                errors.append(error)
        raise errors[0]

    def _relation(self, columns: Columns, indexes: NDArray[np.intp]) -> duckdb.DuckDBPyRelation:
        return self._database.from_arrow(pa.table(columns | {_INDEX: indexes}))

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except duckdb.Error as error:
            if unknown := re.search(r'Referenced (?:column|table) "+(.+?)"+ (?:was )?not found', str(error)):
                name, listed = unknown[1], ", ".join(self._all_names[:20])
                quotes = " A text takes single quotes." if f'"{name}"' in self._text else ""
                advice = suggest(name, self._all_names) or quotes
                raise Refused(f"{self._field} uses '{name}', and the input's columns are {listed}.{advice}") from None
            raise _refusal(self._field, self._text, error) from None
