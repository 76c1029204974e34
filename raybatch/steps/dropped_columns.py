"""Keeps the input columns that `columns` drops out of the files of the steps that stay in a finished output."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raybatch.output import overwriting
from raybatch.output.folder import OutputFolder
from raybatch.output.metadata import SchemaRecord
from raybatch.output.part_log import PartLog
from raybatch.steps import internal_columns
from raybatch.steps.internal_columns import FAILED_AT, with_column
from raybatch.steps.step import Step
from raybatch.steps.tables import Tables
from raybatch.tasks.step_context import CONVERSATION


def blanked(rows: pa.Table, dropped: list[str], steps: list[Step]) -> pa.Table:
    """Return a last table with nulls for the dropped columns, and for the conversations, which may quote them.

    A failed row keeps a conversation that a step from the failed one on follows. Without it, a retry would have to
    pay for the earlier turns again.
    """
    for name in _stored_names(rows, dropped):
        field = rows.schema.field(name)
        rows = with_column(rows, field, pa.nulls(len(rows), field.type))
    for step in steps:
        if followers := [later.index for later in steps if step.name and later.job.follows == step.name]:
            failed_at = rows[FAILED_AT]
            name = internal_columns.conversation_of(step.index)
            is_needed = pc.less_equal(failed_at, max(followers)).fill_null(False)
            rows = with_column(rows, name, pc.if_else(is_needed, rows[name], None))
    return rows


def remove_prompts_and_conversations(run: OutputFolder) -> None:
    """Remove the prompts and the conversations from the run of a step whose results are in a last table."""
    if plan := run.plan():
        overwriting.remove_prompts(run, plan)
        schema = run.read(plan.schema_name, SchemaRecord)
        if schema and CONVERSATION in schema.arrow.names:
            PartLog(run, plan.id, plan.format).load().rewrite(_without_conversations)


def _without_conversations(rows: pa.Table) -> pa.Table:
    if rows[CONVERSATION].null_count == len(rows):
        return rows
    return with_column(rows, CONVERSATION, pa.nulls(len(rows), pa.string()))


def restored(failed: Tables, inputs: Tables, dropped: list[str]) -> Tables:
    """Give the rows to retry their dropped columns back, from the input. Both are in the input's order."""
    given = next(inputs)
    for rows in failed:
        if not len(rows):
            yield rows
        while len(rows):
            wanted = internal_columns.positions_of(rows)
            held = internal_columns.positions_of(given)
            count = int(np.searchsorted(wanted, held[-1], side="right"))
            if not count:
                given = next(inputs)
                continue
            originals = given.take(np.searchsorted(held, wanted[:count]))
            ready = rows[:count]
            for name in _stored_names(rows, dropped):
                ready = with_column(ready, rows.schema.field(name), originals[name])
            yield ready
            rows = rows[count:]


def _stored_names(rows: pa.Table, dropped: list[str]) -> list[str]:
    return [name for name in (*dropped, *map(internal_columns.exact, dropped)) if name in rows.column_names]
