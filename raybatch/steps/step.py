"""One step of a job, and the checks of all steps against the columns that will reach them."""

import copy
import dataclasses
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raybatch.column_types import json_field
from raybatch.inputs.row_filter import Mask, RowFilter
from raybatch.job.fields import ITEM, Job
from raybatch.output.records import ModelRecord
from raybatch.pipeline.columns import OutputColumns
from raybatch.pipeline.explode import ForEach, elements_of
from raybatch.pipeline.nesting import blaming, struct_of
from raybatch.pipeline.recipe import Recipe
from raybatch.records import Fields
from raybatch.request.template import WHOLE_ROW
from raybatch.steps import columns
from raybatch.steps.columns import ERROR, FAILED_AT, IS_ASKED, IS_EMPTY, RESUMES_AT, View, mask_of, with_column
from raybatch.tasks.turns import CONVERSATION, FOLDER, PLACE

# Overrides for a step's own run. The step's table has applied these fields already, and keeps the input's columns.
OF_ITS_RUN: Fields = dict.fromkeys(("name", "for_each", "when", "follows", "where")) | {"columns": []}
UNKNOWN = pa.struct({"error": pa.string()})


@dataclass
class Step:
    """One step as it acts on a table: which rows it asks, which columns it gets, and how its results join them."""

    index: int
    view: View
    recipe: Recipe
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
        own = {name: getattr(self.job, name) for name in OF_ITS_RUN if name != "columns"}
        return self.recipe.fingerprint() | own | {"use by a later step's follows": self._is_followed or None}

    @property
    def _is_followed(self) -> bool:
        return bool(self.recipe.task.turn and self.recipe.task.turn.is_followed)

    @property
    def _earlier_conversation(self) -> str:
        return columns.conversation_of([each.name for each in self.view.steps].index(self.job.follows))

    def row_filter(self, visible: pa.Schema) -> RowFilter:
        """Return the step's `where` and `when`, checked against the columns that it sees."""
        step_names = [each.name or "" for each in self.view.steps]
        return RowFilter(visible, self.job.where, self.job.when, self.texts, step_names)

    def reached_by(self, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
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
        name = columns.of_step(ITEM, self.index)
        as_written = self.view.before(rows, self.index, has_item=False, is_exact=True)
        has_exact_copy = as_written.schema.field(for_each.column) != visible.schema.field(for_each.column)
        exact_lists = for_each.lists_in(as_written)[0] if has_exact_copy else None
        for chunk in for_each.explode(rows, visible, is_new):
            result = rows.take(chunk.parents)
            is_target = is_new[chunk.parents]
            elements = chunk.elements.filter(is_target)
            result = columns.with_values(result, for_each.item.with_name(name), elements, is_target)
            if exact_lists is not None:
                values = elements_of(exact_lists, chunk.parents, chunk.indices).filter(is_target)
                result = columns.with_values(result, json_field(columns.exact(name)), values, is_target)
            ending = columns.digits(np.maximum(chunk.indices, 0), columns.ELEMENT_DIGITS)
            extended = pc.binary_join_element_wise(result[PLACE], ending, ".")
            result = with_column(result, PLACE, pc.if_else(is_target, extended, result[PLACE]))
            result = with_column(result, IS_EMPTY, np.where(is_target, chunk.indices < 0, mask_of(result[IS_EMPTY])))
            yield with_column(result, ERROR, pc.coalesce(result[ERROR], self._with_step_name(chunk.errors)))

    def _has_nothing_to_ask(self, rows: pa.Table, visible: pa.Table) -> Mask:
        """Return a mask of the rows that lack an element that the step needs, or the conversation that it follows."""
        task = self.recipe.task
        lacks = np.full(len(rows), bool(self.job.for_each or self.recipe.preprocess))
        needed = {name.casefold() for each in task.templates() for name in each.required}
        needed |= {name.casefold() for name in (task.image_column, task.adapter_column) if name}
        for name in self.view.added(self.index):
            if name.casefold() in needed:
                lacks |= mask_of(visible[name].is_null())
        lacks &= mask_of(rows[IS_EMPTY])
        return lacks | mask_of(rows[self._earlier_conversation].is_null()) if self.job.follows else lacks

    def input_of(self, rows: pa.Table) -> pa.Table:
        """Return the rows that the step asks, with the columns that it may read."""
        recipe = self.recipe
        task = self.recipe.task
        visible = self.view.before(rows, self.index, is_exact=True)
        wanted = {name.casefold() for name in (*recipe.wanted_columns(), *task.setting_columns)}
        if task.template and not (recipe.preprocess or recipe.postprocess or WHOLE_ROW in wanted):
            visible = visible.select([name for name in visible.column_names if name.casefold() in wanted])
        if self.job.seed is not None or not visible.column_names:
            visible = visible.append_column(PLACE, rows[PLACE])
        if FOLDER in rows.column_names:
            visible = visible.append_column(FOLDER, rows[FOLDER])
        if self.job.follows:
            visible = visible.append_column(CONVERSATION, rows[self._earlier_conversation])
        return visible.filter(rows[IS_ASKED])

    def expected_type(self, visible: pa.Schema) -> pa.StructType:
        """Return the type of the step's results, as far as it is known without any."""
        recipe = self.recipe
        if recipe.declared is None and (recipe.postprocess or recipe.predictor):
            return UNKNOWN
        expected = OutputColumns(recipe, visible).schema([], is_final=True)
        return self._struct_of(expected.empty_table()).type

    def _struct_of(self, results: pa.Table) -> pa.StructArray:
        error = results.column_names[-1] if self.recipe.postprocess else "error"
        return struct_of(results.drop_columns([CONVERSATION] * self._is_followed), error)

    def without_results(self, rows: pa.Table) -> pa.Table:
        """Return a table of which the step asks nothing, with nulls for its results."""
        if (name := columns.results_of(self.index)) in rows.column_names:
            return rows
        kind = self.expected_type(self.view.before(rows, self.index).schema)
        rows = rows.append_column(name, pa.nulls(len(rows), kind))
        conversation = columns.conversation_of(self.index), pa.nulls(len(rows), pa.string())
        return rows.append_column(*conversation) if self._is_followed else rows

    def with_results(self, rows: pa.Table, results: pa.Table) -> pa.Table:
        """Return the table with the step's results. `results` has one row for each row that was asked."""
        is_asked = mask_of(rows[IS_ASKED])
        struct = self._struct_of(results)
        errors = struct.field("error")
        failed_at = pa.array(np.full(len(errors), self.index, np.int8), mask=errors.is_null().to_numpy(False))
        updates = {columns.results_of(self.index): struct, ERROR: self._with_step_name(errors), FAILED_AT: failed_at}
        if self._is_followed:
            updates[columns.conversation_of(self.index)] = results[CONVERSATION].combine_chunks()
        for name, values in updates.items():
            rows = columns.with_values(rows, pa.field(name, values.type), values, is_asked)
        return rows

    def _with_step_name(self, errors: pa.Array) -> pa.Array:
        return blaming(self.name, errors) if self.name else errors

    def recipe_with(self, **fields: object) -> Recipe:
        """Return the step's resolved job with these fields changed.

        It has a task of its own, since a run's plan changes its task.
        """
        job = self.recipe.job.model_copy(update=fields)
        return dataclasses.replace(self.recipe, job=job, task=copy.copy(self.recipe.task))
