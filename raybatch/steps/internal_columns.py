"""Names and updates the columns of the tables that pass from step to step.

The input's columns keep their own names, and raybatch's have a prefix that none of those has.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raybatch.inputs.row_filter import Mask
from raybatch.job.fields import ITEM, Job
from raybatch.output.schema_widening import convert_column
from raybatch.tasks.step_context import SORT_KEY

RESERVED_PREFIX = "_raybatch/"
# SORT_KEY is a row's position in the input and then its element in each list, as a text by which the rows sort.
POSITION_DIGITS = 12
ELEMENT_DIGITS = 4
LINE = f"{RESERVED_PREFIX}line"  # a JSONL row's own text, for JSONL output
ERROR = f"{RESERVED_PREFIX}error"
FAILED_AT = f"{RESERVED_PREFIX}failed at"  # a step's index, unless no retry can help
RESUMES_AT = f"{RESERVED_PREFIX}resumes at"  # the step at which it failed in the round before, or -1
IS_EMPTY = f"{RESERVED_PREFIX}is empty"  # whether it stands for a list that had no element
IS_ASKED = f"{RESERVED_PREFIX}is asked"  # by the step that it has reached


def of_step(kind: str, index: int) -> str:
    """Return the name of one step's column of some kind."""
    return f"{RESERVED_PREFIX}{kind} {index}"


def results_of(index: int) -> str:
    return of_step("results", index)


def conversation_of(index: int) -> str:
    return of_step("conversation", index)


def exact(column: str) -> str:
    """Return the name of the JSON text beside a column of floats from JSON, in which 1 and 1.0 differ to a reader."""
    return f"{RESERVED_PREFIX}exact {column}"


def mask_of(values: pa.ChunkedArray) -> Mask:
    return np.asarray(values.to_numpy(), bool)


def positions_of(rows: pa.Table) -> NDArray[np.int64]:
    """Return each row's position in the input."""
    return np.asarray(pc.utf8_slice_codeunits(rows[SORT_KEY], 0, POSITION_DIGITS).cast(pa.int64()).to_numpy())


def digits(numbers: NDArray[np.int64], width: int) -> pa.Array:
    """Return the numbers as texts, padded with zeros so that they sort."""
    return pc.utf8_lpad(pa.array(numbers).cast(pa.string()), width, "0")


def with_column(rows: pa.Table, field: str | pa.Field, values: object) -> pa.Table:
    """Return the table with this column added or replaced."""
    index = rows.schema.get_field_index(getattr(field, "name", field))
    column = values if isinstance(values, pa.Array | pa.ChunkedArray) else pa.array(values)
    return rows.append_column(field, column) if index < 0 else rows.set_column(index, field, column)


def with_values(rows: pa.Table, field: pa.Field, values: pa.Array, is_target: Mask) -> pa.Table:
    """Return the table with `values` in the target rows of a column.

    The other rows keep theirs, converted if `field` is wider than it was.
    """
    indexes = is_target.cumsum() - 1
    if field.name in rows.column_names:
        old = convert_column(rows.schema.field(field.name), rows[field.name].combine_chunks(), field, {})
        both = pa.concat_arrays([old, values])
        return with_column(rows, field, both.take(np.where(is_target, len(rows) + indexes, np.arange(len(rows)))))
    return with_column(rows, field, values.take(pa.array(indexes, mask=~is_target)))


@dataclass(frozen=True)
class ColumnView:
    """Shows a table's columns under the names that users know."""

    inputs: list[str]
    steps: list[Job]

    def added(self, step_index: int, has_item: bool = True) -> dict[str, str]:
        """Map the names of what the earlier steps have added, and of this step's item, to their stored names.

        An earlier item gives way to a later one.
        """
        lists = [index for index, step in enumerate(self.steps[: step_index + has_item]) if step.for_each]
        found = {}
        for index, step in enumerate(self.steps[: step_index + 1]):
            if index in lists:
                found[ITEM if index == lists[-1] else f"{step.name}_{ITEM}"] = of_step(ITEM, index)
            if index < step_index:
                found[step.name or ""] = results_of(index)
        return found

    def before(self, rows: pa.Table, step_index: int, has_item: bool = True, is_exact: bool = False) -> pa.Table:
        """Return the table as this step sees it.

        Results of which only the error is known are nulls, in which any field may be named.
        """
        shown = shown_as(rows, {name: name for name in self.inputs} | self.added(step_index, has_item), is_exact)
        for field in shown.schema:
            if field.name not in self.inputs and pa.types.is_struct(field.type) and field.type.names == ["error"]:
                shown = with_column(shown, field.name, pa.nulls(len(rows)))
        return shown


def shown_as(rows: pa.Table, names: dict[str, str], is_exact: bool) -> pa.Table:
    """Return the columns that `names` maps to, under its keys.

    With `is_exact`, floats from JSON are their JSON text.
    """
    stored = [exact(each) if is_exact and exact(each) in rows.column_names else each for each in names.values()]
    fields = (rows.schema.field(each).with_name(name) for name, each in zip(names, stored, strict=True))
    return pa.table([rows[each] for each in stored], schema=pa.schema(fields))
