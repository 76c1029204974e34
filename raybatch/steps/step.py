"""One step, as it acts on a table: which rows it asks, what it is given of them, and how its results join them."""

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

# As the step's run sees them. The table has dealt with the rest, and keeps the input's columns.
OF_ITS_RUN: Fields = dict.fromkeys(("name", "for_each", "when", "follows", "where")) | {"columns": []}
UNKNOWN = pa.struct({"error": pa.string()})


@dataclass
class Step:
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

    def row_filter(self, seen: pa.Schema) -> RowFilter:
        """Return the step's `where` and `when`, checked against the columns that it sees."""
        return RowFilter(seen, self.job.where, self.job.when, self.texts, [each.name or "" for each in self.view.steps])

    def reached_by(self, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
        """Yield the tables after this step's for_each, where and when, with the rows to ask marked in IS_ASKED.

        A row that is retried has been through them already, up to the step at which it failed.
        """
        row_filter = None
        for rows in (each for table in tables for each in self._exploded(table)):
            seen = self.view.before(rows, self.index)
            row_filter = row_filter or self.row_filter(seen.schema)
            is_kept, is_asked = row_filter.apply(seen, ~self._is_new(rows), self._lacks_its_subject(rows, seen))
            rows = with_column(rows, IS_ASKED, is_asked | (rows[RESUMES_AT].to_numpy() == self.index))
            yield rows if is_kept.all() else rows.filter(is_kept)

    def _is_new(self, rows: pa.Table) -> Mask:
        return mask_of(pc.and_(rows[ERROR].is_null(), pc.less(rows[RESUMES_AT], self.index)))

    def _exploded(self, rows: pa.Table) -> Iterator[pa.Table]:
        if not self.job.for_each:
            yield rows
            return
        seen, is_new = self.view.before(rows, self.index, has_item=False), self._is_new(rows)
        for_each, name = ForEach(self.job.for_each, seen.schema), columns.of_step(ITEM, self.index)
        as_written = self.view.before(rows, self.index, has_item=False, is_exact=True)
        has_twin = as_written.schema.field(for_each.column) != seen.schema.field(for_each.column)
        twins = for_each.lists_in(as_written)[0] if has_twin else None
        for chunk in for_each.explode(rows, seen, is_new):
            made, chosen = rows.take(chunk.parents), is_new[chunk.parents]
            made = columns.with_values(made, for_each.item.with_name(name), chunk.elements.filter(chosen), chosen)
            if twins is not None:
                values = elements_of(twins, chunk.parents, chunk.indices).filter(chosen)
                made = columns.with_values(made, json_field(columns.exact(name)), values, chosen)
            ending = columns.digits(np.maximum(chunk.indices, 0), columns.ELEMENT_DIGITS)
            made = with_column(
                made, PLACE, pc.if_else(chosen, pc.binary_join_element_wise(made[PLACE], ending, "."), made[PLACE])
            )
            made = with_column(made, IS_EMPTY, np.where(chosen, chunk.indices < 0, mask_of(made[IS_EMPTY])))
            yield with_column(made, ERROR, pc.coalesce(made[ERROR], self._blamed(chunk.errors)))

    def _lacks_its_subject(self, rows: pa.Table, seen: pa.Table) -> Mask:
        """A row whose list was empty, where the step needs an element; and one with no conversation to go on with."""
        task, lacks = self.recipe.task, np.full(len(rows), bool(self.job.for_each or self.recipe.preprocess))
        needed = {name.casefold() for each in task.templates() for name in each.required}
        needed |= {name.casefold() for name in (task.image_column, task.adapter_column) if name}
        for name in self.view.added(self.index):
            if name.casefold() in needed:
                lacks |= mask_of(seen[name].is_null())
        lacks &= mask_of(rows[IS_EMPTY])
        return lacks | mask_of(rows[self._earlier_conversation].is_null()) if self.job.follows else lacks

    def input_of(self, rows: pa.Table) -> pa.Table:
        """The rows that it asks, with the columns that it may read."""
        recipe, task = self.recipe, self.recipe.task
        seen = self.view.before(rows, self.index, is_exact=True)
        wanted = {name.casefold() for name in (*recipe.wanted_columns(), *task.setting_columns)}
        if task.template and not (recipe.preprocess or recipe.postprocess or WHOLE_ROW in wanted):
            seen = seen.select([name for name in seen.column_names if name.casefold() in wanted])
        if self.job.seed is not None or not seen.column_names:
            seen = seen.append_column(PLACE, rows[PLACE])
        if FOLDER in rows.column_names:
            seen = seen.append_column(FOLDER, rows[FOLDER])
        if self.job.follows:
            seen = seen.append_column(CONVERSATION, rows[self._earlier_conversation])
        return seen.filter(rows[IS_ASKED])

    def expected_type(self, seen: pa.Schema) -> pa.StructType:
        """Of its results, as far as it is known without any."""
        recipe = self.recipe
        if recipe.declared is None and (recipe.postprocess or recipe.predictor):
            return UNKNOWN
        expected = OutputColumns(recipe, seen).schema([], is_final=True)
        return self._struct_of(expected.empty_table()).type

    def _struct_of(self, results: pa.Table) -> pa.StructArray:
        error = results.column_names[-1] if self.recipe.postprocess else "error"
        return struct_of(results.drop_columns([CONVERSATION] * self._is_followed), error)

    def without_results(self, rows: pa.Table) -> pa.Table:
        """For a table of which it asks nothing."""
        if (name := columns.results_of(self.index)) in rows.column_names:
            return rows
        kind = self.expected_type(self.view.before(rows, self.index).schema)
        rows = rows.append_column(name, pa.nulls(len(rows), kind))
        conversation = columns.conversation_of(self.index), pa.nulls(len(rows), pa.string())
        return rows.append_column(*conversation) if self._is_followed else rows

    def with_results(self, rows: pa.Table, results: pa.Table) -> pa.Table:
        """`results` has one row for each that was asked."""
        is_asked, struct = mask_of(rows[IS_ASKED]), self._struct_of(results)
        errors = struct.field("error")
        failed_at = pa.array(np.full(len(errors), self.index, np.int8), mask=errors.is_null().to_numpy(False))
        made = {columns.results_of(self.index): struct, ERROR: self._blamed(errors), FAILED_AT: failed_at}
        if self._is_followed:
            made[columns.conversation_of(self.index)] = results[CONVERSATION].combine_chunks()
        for name, values in made.items():
            rows = columns.with_values(rows, pa.field(name, values.type), values, is_asked)
        return rows

    def _blamed(self, errors: pa.Array) -> pa.Array:
        return blaming(self.name, errors) if self.name else errors

    def recipe_with(self, **fields: object) -> Recipe:
        """With a task of its own, which a run's plan changes."""
        job = self.recipe.job.model_copy(update=fields)
        return dataclasses.replace(self.recipe, job=job, task=copy.copy(self.recipe.task))
