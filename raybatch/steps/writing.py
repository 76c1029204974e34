"""The output of a job of steps: the last tables of all its rounds, merged into ordinary parts."""

import uuid
from collections import Counter
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raybatch.errors import JobFailed
from raybatch.inputs.arrow_rows import RowConverter
from raybatch.job.fields import Job
from raybatch.output import overwriting, positions
from raybatch.output.error_causes import ErrorCauses
from raybatch.output.finished_rows import FinishedRows
from raybatch.output.folder import OutputFolder, StepsFolder
from raybatch.output.formats import json_line, lines_table
from raybatch.output.metadata import RunRecord, TableRecord
from raybatch.output.part_log import PartLog
from raybatch.output.positions import Bitmap
from raybatch.output.schema_widening import with_schema
from raybatch.pipeline.failure_limits import too_many_failures
from raybatch.pipeline.result_names import ResultNames
from raybatch.steps import internal_columns, tables
from raybatch.steps.internal_columns import ERROR, FAILED_AT, LINE
from raybatch.steps.step import Step, kept_inputs
from raybatch.steps.tables import Tables
from raybatch.tasks.step_context import SORT_KEY


def merged(folder: StepsFolder, last_tables: list[TableRecord]) -> Tables:
    """Yield the rows of all rounds in the input's order. A retried row is replaced by its later outcome."""

    def final_rows(record: TableRecord) -> Tables:
        for rows in tables.read(folder, record):
            rows = rows if record is last_tables[-1] else rows.filter(rows[FAILED_AT].is_null())
            if len(rows):
                yield with_schema(rows, last_tables[-1].arrow)  # a later round may have widened a step's results

    heads = {stream: head for stream in map(final_rows, last_tables) if (head := next(stream, None)) is not None}
    while heads:
        bound = min(head[SORT_KEY][-1].as_py() for head in heads.values())
        ready = []
        for stream, head in list(heads.items()):
            count = pc.sum(pc.less_equal(head[SORT_KEY], bound)).as_py()
            ready += [head[:count]] if count else []
            heads[stream] = head[count:] if count < len(head) else next(stream, None)
        heads = {stream: head for stream, head in heads.items() if head is not None}
        yield ready[0] if len(ready) == 1 else pa.concat_tables(ready).sort_by(SORT_KEY)


def plan_for(folder: OutputFolder, plan: RunRecord, last_tables: list[TableRecord]) -> RunRecord:
    """Return the run record for an output with the last round, and store it if the stored one lacks that round."""
    assert plan.steps
    if plan.steps.written_round == len(last_tables) - 1:
        return plan
    if not (rows := sum(each.rows for each in last_tables) - sum(each.may_be_retried for each in last_tables[:-1])):
        raise JobFailed("The steps' where has dropped every row.")
    steps = plan.steps.model_copy(update={"written_round": len(last_tables) - 1})
    record = plan.model_copy(update={"id": uuid.uuid4().hex[:12], "rows": rows, "steps": steps})
    try:
        overwriting.supersede_run(folder, plan, record, with_results=True)
    except FileExistsError:
        raise JobFailed(f"Another driver is writing to {folder.url}, so this one has stopped.") from None
    overwriting.remove_superseded_files(folder, record)
    return record


@dataclass
class OutputCopier:
    """Copies the steps' final rows into the output's parts. It is also the `RowCounts` for `finalize`."""

    job: Job
    steps: list[Step]
    parts: PartLog
    rows: int
    this_attempt: Counter[str] = field(default_factory=Counter)
    _causes: ErrorCauses[None] = field(default_factory=ErrorCauses)

    @property
    def commonest_error(self) -> str | None:
        return next((each.error for each in self._causes.commonest_first()), None)

    def check_error_rate(self) -> None:
        """Fail the job if its steps together have lost more rows than its own limit, or any step's, allows."""
        if not (failed := self.parts.totals()["rows_failed"]):
            return
        rows = max(self.rows, self._max_rows_at_a_step())  # a row that `where` dropped has not failed
        jobs = (self.job, *(step.job for step in self.steps))
        verdicts = [too_many_failures(failed, rows, job.max_error_rate) for job in jobs]
        if failed == rows or all(verdicts):
            why = "Every row failed." if failed == rows else f"Over all steps, {verdicts[0]}"
            raise JobFailed(f"{why} The commonest cause: {cause}" if (cause := self.commonest_error) else why)

    def _max_rows_at_a_step(self) -> int:
        """The largest number of rows that reached any step."""
        plan = self.parts.folder.plan()
        assert plan and plan.steps
        return max(table.rows for table in StepsFolder(self.parts.folder, plan.steps.id).rounds()[0])

    def copy(self, everything: Tables) -> None:
        """Commit the rows that the output does not have yet."""
        done = Bitmap(self.rows)
        start = 0
        for part in self.parts.parts.values():
            done.add(positions.decode(part.positions))
        for rows in tables.rechunk(everything, self.job.part_rows):
            row_positions = np.arange(start, start + len(rows))
            start = start + len(rows)
            if (is_new := ~done.has(row_positions)).any():
                rows = rows if is_new.all() else rows.filter(is_new)
                errors = rows[ERROR].to_numpy(zero_copy_only=False)
                for error in filter(None, errors):
                    self._causes.add(error, None)
                self.parts.append(FinishedRows.copied(row_positions[is_new], errors, self._as_output(rows)))
                self.this_attempt["rows_done"] += len(rows)

    def _as_output(self, rows: pa.Table) -> pa.Table:
        """Return these rows with the output's columns, in its format."""
        is_jsonl = self.parts.kind == "jsonl"
        kept = kept_inputs(self.job, self.steps)
        inputs = internal_columns.shown_as(rows, {name: name for name in kept}, is_jsonl)
        made = self._results(rows, kept)
        if not is_jsonl:
            return pa.table([*inputs.columns, *made.columns], schema=pa.schema([*inputs.schema, *made.schema]))
        lines = rows[LINE].to_pylist()
        results = RowConverter(made.schema).rows(made)
        given = RowConverter(inputs.schema).rows(inputs) if kept and not all(lines) else [{}] * len(rows)
        return lines_table(list(map(partial(json_line, texts=self.steps[0].texts), lines, given, results)))

    def _results(self, rows: pa.Table, kept: list[str]) -> pa.Table:
        """Return the result columns and the error. An unnamed step's results are top-level columns."""
        names = ResultNames(kept)
        added = self.steps[0].view.added(len(self.steps))
        made = internal_columns.shown_as(rows, added, self.parts.kind == "jsonl")
        if "" in added:
            results = made[""].combine_chunks()
            made = made.drop_columns("")
            for each, values in zip(results.type, results.flatten(), strict=True):
                made = made.append_column(each.with_name(names[each.name]), values)
        if not self.this_attempt:
            names.announce(["error"])
        return internal_columns.with_column(made, names["error"], rows[ERROR])
