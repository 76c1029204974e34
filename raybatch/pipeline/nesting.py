"""`name`: a job's results as the fields of one struct column."""

from collections.abc import Collection

import pyarrow as pa
import pyarrow.compute as pc

from raybatch.errors import Refused
from raybatch.records import Row

ERROR = "error"


def check_free(name: str, columns: Collection[str]) -> None:
    if taken := next((each for each in columns if each.casefold() == name.casefold()), None):
        raise Refused(f"The input already has a column '{taken}', so the results cannot be named {name}.")


def blaming(name: str, errors: pa.ChunkedArray) -> pa.ChunkedArray:
    """For the output's own error column."""
    return pc.binary_join_element_wise(f"Step {name}: ", errors, "")


def struct_of(results: pa.Table, error: str = ERROR) -> pa.StructArray:
    """`error` is that column's name among the results, where an input column had taken the usual one."""
    if error != ERROR:
        results = results.drop_columns([ERROR] * (ERROR in results.column_names)).rename_columns({error: ERROR})
    return pa.StructArray.from_arrays([each.combine_chunks() for each in results.columns], fields=list(results.schema))


class Nest:
    """The output keeps an error column of its own, unless the input has one."""

    def __init__(self, name: str, error: str, kept: Collection[str]) -> None:
        check_free(name, kept)
        self.name, self._error = name, error
        self.has_own_error = ERROR not in map(str.casefold, kept)

    def table(self, results: pa.Table, is_skipped: list[bool] | None = None) -> pa.Table:
        struct = struct_of(results, self._error)
        columns = {self.name: pc.if_else(is_skipped, pa.scalar(None, struct.type), struct) if is_skipped else struct}
        return pa.table(columns | ({ERROR: blaming(self.name, results[self._error])} if self.has_own_error else {}))

    def row(self, results: Row) -> Row:
        error = results[self._error]
        inner = {name: value for name, value in results.items() if name != self._error} | {ERROR: error}
        return {self.name: inner} | ({ERROR: error and f"Step {self.name}: {error}"} if self.has_own_error else {})
