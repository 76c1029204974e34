"""Which rows of a dataset a processor asks: `for_each`, then `where`, then `when`, as in a job's step."""

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raybatch.errors import Refused
from raybatch.job.fields import ITEM, Job
from raybatch.pipeline.fanning import ForEach
from raybatch.pipeline.nesting import check_free
from raybatch.pipeline.recipe import kept_columns
from raybatch.records import Item

if TYPE_CHECKING:
    from raybatch.inputs.condition import Condition

PASSED = "\0passed"  # in the place of an error, which keeps a row from the hooks and the engine
_VERDICT = "_raybatch/verdict"  # of for_each, on its way to the next stage


class Choice:
    def __init__(self, job: Job) -> None:
        self._for_each, self._where, self._when = job.for_each, job.where, job.when
        self._name, self._kept = job.name, job.columns

    def check(self, columns: pa.Schema) -> None:
        for rows in self.fanned_out(columns.empty_table()) if self._for_each else [columns.empty_table()]:
            self.among(rows)

    def fanned_out(self, rows: pa.Table) -> Iterator[pa.Table]:
        if not rows.column_names:  # an empty block has none at all
            return
        if ITEM in map(str.casefold, rows.column_names):
            raise Refused(f"for_each needs the column '{ITEM}' for its elements, and that name is taken.")
        for_each = ForEach(str(self._for_each), rows.schema)
        for lot, elements in for_each.lots(rows, rows, np.ones(len(rows), bool)):
            verdicts = pc.coalesce(
                lot.errors, pa.array(np.full(len(elements), PASSED, object), pa.string(), lot.indices >= 0)
            )
            yield rows.take(lot.parents).append_column(for_each.item, elements).append_column(_VERDICT, verdicts)

    def among(self, rows: pa.Table) -> tuple[pa.Table, Callable[[Iterable[Item]], Iterator[Item]]]:
        """A block's own columns, and what leaves out or marks the items that are made of them."""
        if not rows.column_names:
            return rows, iter
        verdicts = rows[_VERDICT].to_pylist() if self._for_each else None
        rows = rows.drop_columns(_VERDICT) if self._for_each else rows
        kept = kept_columns(self._kept, rows.column_names)
        if self._name:
            check_free(self._name, rows.column_names if kept is None else kept)
        where, when = _condition(self._where, rows, "where"), _condition(self._when, rows, "when")

        def chosen(items: Iterable[Item]) -> Iterator[Item]:
            for item, stays in where.tested(items) if where else ((item, True) for item in items):
                item.error = item.error or (verdicts[item.position] if verdicts else None)
                if stays or item.error not in (None, PASSED):
                    yield item

        def asked(items: Iterable[Item]) -> Iterator[Item]:
            assert when
            for item, holds in when.tested(chosen(items)):
                item.error = item.error or (None if holds else PASSED)
                yield item

        return rows, asked if when else chosen if where or verdicts else iter


def _condition(text: str | None, rows: pa.Table, field: str) -> "Condition | None":
    if not text:
        return None
    from raybatch.inputs.condition import Condition  # DuckDB is needed only for this

    return Condition(text, rows.schema, field=field)
