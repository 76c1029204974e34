"""Names a job's result columns: apart from the input's by a prefix, or as the fields of one struct column."""

import logging
from collections.abc import Collection, Iterable

import pyarrow as pa
import pyarrow.compute as pc

from raybatch.datatypes import Row
from raybatch.errors import Refused
from raybatch.output.find_result_columns import PREFIX

log = logging.getLogger(__name__)


class ResultNames(dict[str, str]):
    """Maps each result to its column. Letter case does not count, because it does not in Spark or DuckDB."""

    def __init__(self, input_columns: Collection[str] = (), repeats_prefix: bool = False) -> None:
        """Take the input's columns. `repeats_prefix` is for a run of the first release (migrations.py)."""
        self._repeats_prefix = repeats_prefix
        self._taken = {name.casefold() for name in input_columns}
        self._unchanged: set[str] = set()

    def __missing__(self, name: str) -> str:
        column = name
        number = 0
        while column.casefold() in self._taken:
            number += 1
            column = PREFIX + column if number == 1 or self._repeats_prefix else f"{PREFIX}{name}_{number}"
        self[name] = column
        if column == name:
            self._unchanged.add(name)
        return column

    def applied_to(self, values: Row) -> Row:
        """Return a row's results under their columns' names."""
        return values if self._unchanged.issuperset(values) else {self[name]: value for name, value in values.items()}

    def announce(self, used: Iterable[str]) -> None:
        """Warn of each of these results whose name the input has taken."""
        for name in used:
            if self[name] != name:
                log.warning("The input already has a column '%s', so that result is in '%s'.", name, self[name])


ERROR = "error"


def check_free(name: str, columns: Collection[str]) -> None:
    """Refuse a name for the results that one of these columns has, in any letter case."""
    if taken := next((each for each in columns if each.casefold() == name.casefold()), None):
        raise Refused(f"The input already has a column '{taken}', so the results cannot be named {name}.")


def with_step_name(name: str, errors: pa.ChunkedArray) -> pa.ChunkedArray:
    """Prefix each error with its step's name, for the output's own error column."""
    return pc.binary_join_element_wise(f"Step {name}: ", errors, "")


def struct_of(results: pa.Table, error: str = ERROR) -> pa.StructArray:
    """Return the results as one struct array.

    `error` is that column's name among the results, where an input column had taken the usual one.
    """
    if error != ERROR:
        results = results.drop_columns([ERROR] * (ERROR in results.column_names)).rename_columns({error: ERROR})
    return pa.StructArray.from_arrays([each.combine_chunks() for each in results.columns], fields=list(results.schema))


class ResultStruct:
    """Puts a named job's results into one struct column.

    The output keeps an error column of its own, unless the input has one.
    """

    def __init__(self, name: str, error: str, kept: Collection[str]) -> None:
        check_free(name, kept)
        self.name = name
        self._error = error
        self.has_own_error = ERROR not in map(str.casefold, kept)

    def table(self, results: pa.Table, is_skipped: list[bool] | None = None) -> pa.Table:
        """Return the struct column, null for skipped rows, and the output's own error column."""
        struct = struct_of(results, self._error)
        columns = {self.name: pc.if_else(is_skipped, pa.scalar(None, struct.type), struct) if is_skipped else struct}
        return pa.table(
            columns | ({ERROR: with_step_name(self.name, results[self._error])} if self.has_own_error else {})
        )

    def row(self, results: Row) -> Row:
        """Return one row's results as `table` would."""
        error = results[self._error]
        inner = {name: value for name, value in results.items() if name != self._error} | {ERROR: error}
        return {self.name: inner} | ({ERROR: error and f"Step {self.name}: {error}"} if self.has_own_error else {})
