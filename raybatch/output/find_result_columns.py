"""Tells which of an output's columns hold the job's results, and which come from its input.

A hook's process imports this module, so it imports neither Ray nor pydantic.
"""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from raybatch.datatypes import Row

if TYPE_CHECKING:
    from raybatch.output.metadata import RunRecord

PREFIX = "raybatch_"  # which a result's column takes where the input has its name

# A column's name, followed by the keys and list indices that lead to a value within it. Empty for "no such column".
ColumnPath = list[str]


class ResultColumns:
    """The columns of an output that hold its job's results.

    A named job or a step nests its results: if the column `struct_name` is a mapping with an error, they are its
    fields. Otherwise they are the columns that the input did not have. With no run record, any column may be one.
    """

    def __init__(self, sample_row: Row, plan: "RunRecord | None", struct_name: str | None = None) -> None:
        nested = sample_row.get(struct_name) if struct_name else None
        if struct_name and isinstance(nested, dict) and "error" in nested:
            self.struct_name: str | None = struct_name
            self._all = self.paths = {name: [struct_name, name] for name in nested}
        else:
            self.struct_name = None
            from_the_input = input_columns(plan) if plan else set()
            self._all = {name: [name] for name in sample_row}
            self.paths = {name: [name] for name in sample_row if name.casefold() not in from_the_input}

    def path(self, result: str, or_from_the_input: bool = False) -> ColumnPath:
        """Return the path of a result such as "response", under whichever prefix it took.

        With `or_from_the_input`, a column of the input stands in for a result that the job did not write.
        """
        column = _latest(self.paths, result)
        if column is None and or_from_the_input:
            column = _latest(self._all, result)
        return self._all[column] if column else []


def input_columns(plan: "RunRecord") -> set[str]:
    """Return the case-folded names of the input's columns that may be in the output."""
    kept = None if plan.has_postprocess else plan.fingerprint.get("columns")
    names = set(map(str.casefold, plan.input.arrow.names))
    return names if kept is None else names.intersection(map(str.casefold, kept))


def _latest(columns: Iterable[str], result: str) -> str | None:
    """Return the column in which the last of a chain of runs put this result."""
    generation, column = max(((generation_of(each, result), each) for each in columns), default=(0, ""))
    return column if generation else None


def generation_of(column: str, result: str) -> int:
    """Return which run of a chain, counted from 1, would put this result in this column. 0 if none would."""
    match = re.fullmatch(rf"((?:{PREFIX})*){result}|{PREFIX}{result}_(\d+)", column)
    if not match:
        return 0
    return 1 + (int(match[2]) if match[2] else match[1].count(PREFIX))


def value_at(value: object, path: ColumnPath) -> Any:
    """Return what lies at a path within a row or another value, or None if the path is empty or leads nowhere."""
    if not path:
        return None
    for key in path:
        if isinstance(value, list) and key.isdecimal() and int(key) < len(value):
            value = value[int(key)]
        else:
            value = value.get(key) if isinstance(value, dict) else None
    return value
