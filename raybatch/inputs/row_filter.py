"""The row filter: which rows `where` keeps, and which of those `when` sends to the model.

A run's input, a job's steps and a processor's blocks all pass through `RowFilter.apply`.
"""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raybatch.datatypes import Row
from raybatch.inputs.arrow_rows import unreadable_rows

if TYPE_CHECKING:
    from raybatch.inputs.sql_condition import Condition

SKIPPED = "\0skipped"  # stands in for an error, to keep a row that is not asked from the hooks and the engine
EXPLODE_ERRORS = "_raybatch/explode error"  # a column that `explode_block` leaves for `filter_block`

Mask = NDArray[np.bool_]


class FilterResult(NamedTuple):
    """What a RowFilter has decided for each row of a table."""

    is_kept: Mask  # the row reaches the output
    is_asked: Mask  # the row also goes to the model


class RowFilter:
    """A job's `where` and `when`, checked against `schema` when it is made.

    `texts` names the binary columns that hold text, and `steps` the job's steps.
    """

    def __init__(
        self,
        schema: pa.Schema,
        where: str | None,
        when: str | None = None,
        texts: Collection[str] = (),
        steps: Collection[str] = (),
    ) -> None:
        def condition(text: str | None, field: str) -> "Condition | None":
            if not text:
                return None
            from raybatch.inputs.sql_condition import Condition  # DuckDB is needed only for this

            return Condition(text, schema, texts, field, steps)

        self._where = condition(where, "where")
        self._when = condition(when, "when")

    @property
    def columns(self) -> pa.Schema:
        """The columns that the conditions name, with the types in which they see them."""
        fields = {field.name: field for each in (self._where, self._when) if each for field in each.columns}
        return pa.schema(fields.values())

    def apply(self, rows: pa.Table | Sequence[Row], is_settled: Mask, is_empty: Mask | None = None) -> FilterResult:
        """Decide which rows stay, and which of those are asked.

        A settled row, such as one that has failed or cannot be read, stays and is not asked. No condition sees it,
        since nobody can say that it is not wanted. An empty row has nothing to ask about, so only `where` sees it.
        """
        is_asked = self._where.evaluate(rows, ~is_settled) if self._where else ~is_settled
        is_kept = is_asked | is_settled
        if is_empty is not None:
            is_asked = is_asked & ~is_empty
        if self._when:
            is_asked = self._when.evaluate(rows, is_asked)
        return FilterResult(is_kept, is_asked)


def filter_block(block: pa.Table, where: str | None, when: str | None) -> tuple[pa.Table, list[str | None]]:
    """Return the rows of a dataset's block that stay, and for each its error: None, SKIPPED or that of for_each."""
    errors = np.full(len(block), None, object)
    if EXPLODE_ERRORS in block.column_names:
        errors[:] = block[EXPLODE_ERRORS].to_pylist()
        block = block.drop_columns(EXPLODE_ERRORS)
    if not (block.column_names and (where or when)):
        return block, errors.tolist()
    is_empty = errors == SKIPPED
    has_failed = (errors.astype(bool) & ~is_empty) | unreadable_rows(block)
    is_kept, is_asked = RowFilter(block.schema, where, when).apply(block, has_failed, is_empty)
    errors[~is_asked & ~has_failed] = SKIPPED
    return block if is_kept.all() else block.filter(is_kept), errors[is_kept].tolist()
