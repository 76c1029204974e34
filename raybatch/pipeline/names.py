"""The names of a job's result columns, beside input columns that may have taken them."""

import logging
from collections.abc import Collection, Iterable

from raybatch.output.columns import PREFIX
from raybatch.records import Row

log = logging.getLogger(__name__)


class Names(dict[str, str]):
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
