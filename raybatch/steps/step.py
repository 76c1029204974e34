"""One step of a job, and the checks of all steps against the columns that will reach them."""

import copy
import dataclasses
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raybatch.column_types import json_field
from raybatch.datatypes import Fields
from raybatch.errors import Refused
from raybatch.inputs.row_filter import Mask, RowFilter
from raybatch.job.fields import ITEM, Job
from raybatch.output.metadata import ModelRecord
from raybatch.pipeline.explode import ForEach, elements_of, field_at
from raybatch.pipeline.output_columns import OutputColumns
from raybatch.pipeline.resolved_job import ResolvedJob, kept_columns, proxy_path
from raybatch.pipeline.result_names import check_free, struct_of, with_step_name
from raybatch.request.template import WHOLE_ROW, find_column
from raybatch.steps import internal_columns
from raybatch.steps.definition import in_step
from raybatch.steps.internal_columns import (
    ERROR,
    FAILED_AT,
    IS_ASKED,
    IS_EMPTY,
    RESUMES_AT,
    ColumnView,
    mask_of,
    with_column,
)
from raybatch.tasks.step_context import CONVERSATION, FOLDER, SORT_KEY

# Overrides for a step's own run. The step's table has applied these fields already, and keeps the input's columns.
RUN_OVERRIDES: Fields = dict.fromkeys(("name", "for_each", "when", "follows", "where")) | {"columns": []}
UNKNOWN_RESULT_TYPE = pa.struct({"error": pa.string()})


@dataclass
class Step:
    """One step as it acts on a table: which rows it asks, which columns it gets, and how its results join them."""

    index: int
    view: ColumnView
    resolved: ResolvedJob
    model: ModelRecord
    texts: Collection[str] = ()  # the input's binary columns that hold text

    @property
    def job(self) -> Job:
        return self.view.steps[self.index]

    @property
    def name(self) -> str:
        return self.job.name or ""

    @property
    def fingerprint(self) -> Fields:
        own = {name: getattr(self.job, name) for name in RUN_OVERRIDES if name != "columns"}
        return self.resolved.fingerprint() | own | {"use by a later step's follows": self._is_followed or None}

    @property
    def _is_followed(self) -> bool:
        return bool(self.resolved.task.step_context and self.resolved.task.step_context.is_followed)

    @property
    def _earlier_conversation(self) -> str:
        return internal_columns.conversation_of([each.name for each in self.view.steps].index(self.job.follows))

    def row_filter(self, visible: pa.Schema) -> RowFilter:
        """Return the step's `where` and `when`, checked against the columns that it sees."""
        step_names = [each.name or "" for each in self.view.steps]
        return RowFilter(visible, self.job.where, self.job.when, self.texts, step_names)

    def select_rows(self, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
        """Yield the tables after this step's for_each, where and when, with the rows to ask marked in IS_ASKED.

        A row that is retried has been through them already, up to the step at which it failed.
        """
        row_filter = None
        for rows in (each for table in tables for each in self._exploded(table)):
            visible = self.view.before(rows, self.index)
            row_filter = row_filter or self.row_filter(visible.schema)
            is_kept, is_asked = row_filter.apply(visible, ~self._is_new(rows), self._has_nothing_to_ask(rows, visible))
            rows = with_column(rows, IS_ASKED, is_asked | (rows[RESUMES_AT].to_numpy() == self.index))
            yield rows if is_kept.all() else rows.filter(is_kept)

    def _is_new(self, rows: pa.Table) -> Mask:
        """Return a mask of the rows that have not failed, and that reach this step for the first time."""
        return mask_of(pc.and_(rows[ERROR].is_null(), pc.less(rows[RESUMES_AT], self.index)))

    def _exploded(self, rows: pa.Table) -> Iterator[pa.Table]:
        """Yield the table with one row for each element of this step's for_each, if it has one."""
        if not self.job.for_each:
            yield rows
            return
        visible = self.view.before(rows, self.index, has_item=False)
        is_new = self._is_new(rows)
        for_each = ForEach(self.job.for_each, visible.schema)
        name = internal_columns.of_step(ITEM, self.index)
        as_written = self.view.before(rows, self.index, has_item=False, is_exact=True)
        has_exact_copy = as_written.schema.field(for_each.column) != visible.schema.field(for_each.column)
        exact_lists = for_each.lists_in(as_written)[0] if has_exact_copy else None
        for chunk in for_each.explode(rows, visible, is_new):
            result = rows.take(chunk.parents)
            is_target = is_new[chunk.parents]
            elements = chunk.elements.filter(is_target)
            result = internal_columns.with_values(result, for_each.item.with_name(name), elements, is_target)
            if exact_lists is not None:
                values = elements_of(exact_lists, chunk.parents, chunk.indices).filter(is_target)
                result = internal_columns.with_values(
                    result, json_field(internal_columns.exact(name)), values, is_target
                )
            ending = internal_columns.digits(np.maximum(chunk.indices, 0), internal_columns.ELEMENT_DIGITS)
            extended = pc.binary_join_element_wise(result[SORT_KEY], ending, ".")
            result = with_column(result, SORT_KEY, pc.if_else(is_target, extended, result[SORT_KEY]))
            result = with_column(result, IS_EMPTY, np.where(is_target, chunk.indices < 0, mask_of(result[IS_EMPTY])))
            yield with_column(result, ERROR, pc.coalesce(result[ERROR], self._with_step_name(chunk.errors)))

    def _has_nothing_to_ask(self, rows: pa.Table, visible: pa.Table) -> Mask:
        """Return a mask of the rows that lack an element that the step needs, or the conversation that it follows."""
        task = self.resolved.task
        lacks = np.full(len(rows), bool(self.job.for_each or self.resolved.preprocess))
        needed = {name.casefold() for each in task.templates() for name in each.required}
        needed |= {name.casefold() for name in (task.image_column, task.adapter_column) if name}
        for name in self.view.added(self.index):
            if name.casefold() in needed:
                lacks |= mask_of(visible[name].is_null())
        lacks &= mask_of(rows[IS_EMPTY])
        return lacks | mask_of(rows[self._earlier_conversation].is_null()) if self.job.follows else lacks

    def input_of(self, rows: pa.Table) -> pa.Table:
        """Return the rows that the step asks, with the columns that it may read."""
        resolved = self.resolved
        task = self.resolved.task
        visible = self.view.before(rows, self.index, is_exact=True)
        wanted = {name.casefold() for name in (*resolved.wanted_columns(), *task.setting_columns)}
        if task.template and not (resolved.preprocess or resolved.postprocess or WHOLE_ROW in wanted):
            visible = visible.select([name for name in visible.column_names if name.casefold() in wanted])
        if self.job.seed is not None or not visible.column_names:
            visible = visible.append_column(SORT_KEY, rows[SORT_KEY])
        if FOLDER in rows.column_names:
            visible = visible.append_column(FOLDER, rows[FOLDER])
        if self.job.follows:
            visible = visible.append_column(CONVERSATION, rows[self._earlier_conversation])
        return visible.filter(rows[IS_ASKED])

    def expected_type(self, visible: pa.Schema) -> pa.StructType:
        """Return the type of the step's results, as far as it is known without any."""
        resolved = self.resolved
        if resolved.declared is None and (resolved.postprocess or resolved.predictor):
            return UNKNOWN_RESULT_TYPE
        expected = OutputColumns(resolved, visible).schema([], is_final=True)
        return self._struct_of(expected.empty_table()).type

    def _struct_of(self, results: pa.Table) -> pa.StructArray:
        error = results.column_names[-1] if self.resolved.postprocess else "error"
        return struct_of(results.drop_columns([CONVERSATION] * self._is_followed), error)

    def without_results(self, rows: pa.Table) -> pa.Table:
        """Return a table of which the step asks nothing, with nulls for its results."""
        if (name := internal_columns.results_of(self.index)) in rows.column_names:
            return rows
        kind = self.expected_type(self.view.before(rows, self.index).schema)
        rows = rows.append_column(name, pa.nulls(len(rows), kind))
        conversation = internal_columns.conversation_of(self.index), pa.nulls(len(rows), pa.string())
        return rows.append_column(*conversation) if self._is_followed else rows

    def with_results(self, rows: pa.Table, results: pa.Table) -> pa.Table:
        """Return the table with the step's results. `results` has one row for each row that was asked."""
        is_asked = mask_of(rows[IS_ASKED])
        struct = self._struct_of(results)
        errors = struct.field("error")
        failed_at = pa.array(np.full(len(errors), self.index, np.int8), mask=errors.is_null().to_numpy(False))
        updates = {
            internal_columns.results_of(self.index): struct,
            ERROR: self._with_step_name(errors),
            FAILED_AT: failed_at,
        }
        if self._is_followed:
            updates[internal_columns.conversation_of(self.index)] = results[CONVERSATION].combine_chunks()
        for name, values in updates.items():
            rows = internal_columns.with_values(rows, pa.field(name, values.type), values, is_asked)
        return rows

    def _with_step_name(self, errors: pa.Array) -> pa.Array:
        return with_step_name(self.name, errors) if self.name else errors

    def resolved_with(self, **fields: object) -> ResolvedJob:
        """Return the step's resolved job with these fields changed.

        It has a task of its own, since a run's plan changes its task.
        """
        job = self.resolved.job.model_copy(update=fields)
        return dataclasses.replace(self.resolved, job=job, task=copy.copy(self.resolved.task))


def check_steps(steps: list[Step], inputs: pa.Schema) -> None:
    """Refuse steps whose names, conditions or templates do not fit the columns that will reach them."""
    rows = inputs.empty_table()
    taken = list(inputs.names)
    for name in filter(lambda name: name.startswith(internal_columns.RESERVED_PREFIX), taken):
        raise Refused(f"The input's column '{name}' has a name that a job of steps keeps for itself.")
    for step in steps:
        with in_step(step.name):
            check_free(step.name, taken)
    for step in steps:
        with in_step(step.name):
            if for_each := step.job.for_each:
                _refuse_later_steps(step, "for_each", for_each.partition(".")[0])
                item = ForEach(for_each, step.view.before(rows, step.index, has_item=False).schema).item
                rows = rows.append_column(
                    item.with_name(internal_columns.of_step(ITEM, step.index)), pa.nulls(0, item.type)
                )
                _check_items(step, taken)
            _check_column_uses(step, step.view.before(rows, step.index).schema)
            rows = step.without_results(rows)


def kept_inputs(job: Job, steps: list[Step]) -> list[str]:
    """Return the input columns that the field `columns` keeps. What the steps add is kept in any case."""
    view = steps[0].view
    added = {name.casefold() for name in view.added(len(steps))}
    asked = job.columns and [name for name in job.columns if name.casefold() not in added]
    return view.inputs if (kept := kept_columns(asked, view.inputs)) is None else kept


def _check_items(step: Step, inputs: list[str]) -> None:
    """Refuse a for_each whose column of elements would take the name of an input column or a step."""
    others = [*inputs, *(each.name or "" for each in step.view.steps)]
    for name, stored in step.view.added(step.index).items():
        if stored.startswith(f"{internal_columns.RESERVED_PREFIX}{ITEM}") and name.casefold() in map(
            str.casefold, others
        ):
            raise Refused(f"for_each needs the column '{name}' for its elements, and that name is taken.")


def _refuse_later_steps(step: Step, user: str, name: str) -> None:
    for index, each in enumerate(step.view.steps):
        if index >= step.index and each.name and each.name.casefold() == name.strip().casefold():
            raise Refused(f"{user} uses '{name}', which is {'this very' if index == step.index else 'a later'} step.")


def _check_column_uses(step: Step, visible: pa.Schema) -> None:
    """Check a step's conditions, settings and templates against the columns that it sees."""
    task = step.resolved.task
    added = step.view.added(step.index)
    step.row_filter(visible)
    if step.resolved.postprocess and not step.name:
        raise Refused("With for_each or when, postprocess needs a name for the column of what it returns.")
    read = {*task.setting_columns, *(() if task.template or step.resolved.preprocess else task.prompt_columns)}
    for name in (name for name in added if name.casefold() in read):
        raise Refused(f"It would take the results of the step {name} for its own {name}. Give that step another name.")
    task.check_templates(visible.names)
    if step.job.proxy_column:
        holder, *keys = proxy_path(step.job.proxy_column, visible.names)
        if holder in added:
            field_at(visible.field(holder), list(keys), "proxy_column")
    if step.resolved.preprocess:  # which may give the templates anything
        return
    for template in task.templates():
        for name in sorted(template.variables):
            _refuse_later_steps(step, f"The {template.name}", name)
        for root, *path in template.paths():
            if column := find_column(str(root), added):
                field_at(visible.field(column), path, f"The {template.name}")
    task.check_columns(visible.names)
