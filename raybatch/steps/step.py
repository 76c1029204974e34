"""One step of a job, and its checks against the columns that will reach it."""

import copy
import dataclasses
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa

from raybatch.column_types import json_field
from raybatch.datatypes import Fields
from raybatch.errors import Refused
from raybatch.inputs.row_filter import RowFilter
from raybatch.job.fields import ITEM, Job
from raybatch.output.metadata import ModelRecord
from raybatch.pipeline.explode import ForEach, field_at
from raybatch.pipeline.output_columns import OutputColumns
from raybatch.pipeline.resolved_job import ResolvedJob, kept_columns, proxy_path
from raybatch.pipeline.result_names import ERROR, check_free
from raybatch.request.template import find_column
from raybatch.steps.definition import in_step
from raybatch.tasks.step_context import CONVERSATION

RESERVED_PREFIX = "_raybatch/"
STEP_FIELDS = ("name", "for_each", "when", "follows", "where")
# Overrides for a step's resolved job, which is only about its requests and their results.
RUN_OVERRIDES: Fields = dict.fromkeys(STEP_FIELDS) | {"columns": []}


def added_columns(jobs: Sequence[Job], has_results: bool = True) -> dict[str, tuple[int, bool]]:
    """Map each column that these steps add to its step's index, and to whether it holds that step's elements.

    An earlier `item` gives way to a later one. Without `has_results`, the last step has not been asked yet.
    """
    lists = [index for index, job in enumerate(jobs) if job.for_each]
    found = {}
    for index, job in enumerate(jobs):
        if job.for_each:
            found[ITEM if index == lists[-1] else f"{job.name}_{ITEM}"] = index, True
        if has_results or index < len(jobs) - 1:
            found[job.name or ""] = index, False
    return found


@dataclass
class Step:
    """One step: which rows it asks, which columns it sees, and what it adds. It travels to the replicas."""

    index: int
    job: Job  # that of `resolved`, with the STEP_FIELDS
    resolved: ResolvedJob
    visible: pa.Schema  # the columns that it sees. Results of no known type count as JSON
    added: list[str]  # those of them that steps have added
    for_each: ForEach | None
    earlier_item: str | None  # the name that `item` gives way to, where this step has a list of its own
    follows: int | None
    texts: Collection[str]  # the input's binary columns that hold text
    step_names: list[str]
    output_inputs: list[str] | None  # the job's `columns`
    id: str = ""  # from its record
    model: ModelRecord | None = None

    @property
    def name(self) -> str:
        return self.job.name or ""

    @property
    def fingerprint(self) -> Fields:
        own = {name: getattr(self.job, name) for name in STEP_FIELDS}
        return self.resolved.fingerprint() | own | {"use by a later step's follows": self.is_followed or None}

    @property
    def is_followed(self) -> bool:
        return bool(self.resolved.task.step_context and self.resolved.task.step_context.is_followed)

    @property
    def has_conditions(self) -> bool:
        return bool(self.job.where or self.job.when)

    @property
    def has_open_columns(self) -> bool:
        """True if only its results can show which fields they have."""
        resolved = self.resolved
        return resolved.declared is None and bool(resolved.postprocess or resolved.predictor or resolved.program)

    @cached_property
    def columns(self) -> OutputColumns:
        """The fields of its results. Without a name they are plain columns, and so give way to the input's."""
        resolved = self.resolved if self.name else self.resolved_with(columns=self.output_inputs)
        return OutputColumns(resolved, self.visible)

    @cached_property
    def needed(self) -> list[str]:
        """The added columns without which its request cannot be made."""
        task = self.resolved.task
        names = {name.casefold() for each in task.templates() for name in each.required}
        names |= {name.casefold() for name in (task.image_column, task.adapter_column) if name}
        return [name for name in self.added if name.casefold() in names]

    def columns_read(self) -> frozenset[str] | None:
        """Return the casefolded columns that it may read, or None if they may be any."""
        if (read := self.resolved.columns_read()) is None:
            return None
        named = [*self.row_filter().columns.names, *([self.for_each.column] if self.for_each else ())]
        return read | frozenset(map(str.casefold, named))

    def row_filter(self) -> RowFilter:
        """Return the step's `where` and `when`, checked against the columns that it sees."""
        return RowFilter(self.visible, self.job.where, self.job.when, self.texts, self.step_names)

    def struct_of(self, results: pa.Schema) -> pa.StructType:
        """Return the type of the step's column, for results with these fields."""
        error = self.columns.error
        fields = (each for each in results if each.name == error or each.name not in (ERROR, CONVERSATION))
        return pa.struct([each.with_name(ERROR) if each.name == error else each for each in fields])

    def expected_field(self) -> pa.Field:
        """Return the step's column, as far as its type is known without any result."""
        if self.has_open_columns:
            return json_field(self.name)
        return pa.field(self.name, self.struct_of(self.columns.schema([], is_final=True)))

    def with_name(self, error: str) -> str:
        """Return an error of this step as the output's own error column has it."""
        return f"Step {self.name}: {error}" if self.name else error

    def resolved_with(self, **fields: object) -> ResolvedJob:
        """Return the step's resolved job with these fields changed.

        It has a task of its own, since a run's plan changes its task.
        """
        job = self.resolved.job.model_copy(update=fields)
        return dataclasses.replace(self.resolved, job=job, task=copy.copy(self.resolved.task))


def checked_steps(
    whole: Job, jobs: list[Job], resolved_steps: list[ResolvedJob], inputs: pa.Schema, texts: Collection[str]
) -> list[Step]:
    """Return the steps. Refuse those whose names, conditions or templates do not fit the columns that reach them."""
    for name in filter(lambda name: name.startswith(RESERVED_PREFIX), inputs.names):
        raise Refused(f"The input's column '{name}' has a name that a job of steps keeps for itself.")
    names = [job.name or "" for job in jobs]
    for name in names:
        with in_step(name):
            check_free(name, inputs.names)
    kept = kept_inputs(whole, jobs, inputs.names)
    steps: list[Step] = []
    fields: dict[tuple[int, bool], pa.Field] = {}

    def schema_with(added: dict[str, tuple[int, bool]]) -> pa.Schema:
        return pa.schema([*inputs, *(fields[source].with_name(name) for name, source in added.items())])

    for index, (job, resolved) in enumerate(zip(jobs, resolved_steps, strict=True)):
        with in_step(job.name):
            added = added_columns(jobs[: index + 1], has_results=False)
            for_each = None
            if job.for_each:
                _refuse_later_steps(names[index:], "for_each", job.for_each.partition(".")[0])
                for_each = ForEach(job.for_each, schema_with(added_columns(jobs[:index])))
                fields[index, True] = for_each.item
                _check_items(added, [*inputs.names, *names])
            item_names = [name for name, (_, is_item) in added.items() if is_item]
            step = Step(
                index=index,
                job=resolved.job.model_copy(update={name: getattr(job, name) for name in STEP_FIELDS}),
                resolved=resolved,
                visible=schema_with(added),
                added=list(added),
                for_each=for_each,
                earlier_item=item_names[-2] if for_each and len(item_names) > 1 else None,
                follows=names.index(job.follows) if job.follows else None,
                texts=texts,
                step_names=names,
                output_inputs=kept,
            )
            _check_column_uses(step, steps)
            fields[index, False] = step.expected_field()
            steps.append(step)
    return steps


def kept_inputs(whole: Job, jobs: Sequence[Job], inputs: list[str]) -> list[str]:
    """Return the input columns that the field `columns` keeps. What the steps add is kept in any case."""
    added = {name.casefold() for name in added_columns(jobs)}
    asked = whole.columns and [name for name in whole.columns if name.casefold() not in added]
    return inputs if (kept := kept_columns(asked, inputs)) is None else kept


def _check_items(added: dict[str, tuple[int, bool]], taken: list[str]) -> None:
    """Refuse a for_each whose column of elements would take the name of an input column or a step."""
    for name, (_, is_item) in added.items():
        if is_item and name.casefold() in map(str.casefold, taken):
            raise Refused(f"for_each needs the column '{name}' for its elements, and that name is taken.")


def _refuse_later_steps(from_here_on: list[str], user: str, name: str) -> None:
    for index, each in enumerate(from_here_on):
        if each and each.casefold() == name.strip().casefold():
            raise Refused(f"{user} uses '{name}', which is {'a later' if index else 'this very'} step.")


def _check_column_uses(step: Step, earlier: list[Step]) -> None:
    """Check a step's conditions, settings and templates against the columns that it sees."""
    resolved = step.resolved
    task = resolved.task
    visible = step.visible
    step.row_filter()
    for hook in filter(None, () if step.name else (resolved.postprocess, resolved.program)):
        raise Refused(f"With for_each or when, {hook.name} needs a name for the column of what it returns.")
    if step.follows is not None and (resolved.program or earlier[step.follows].resolved.program):
        raise Refused("follows needs a conversation, and a step with a program has none.")
    if resolved.program:
        return
    read = {*task.setting_columns, *(() if task.template or resolved.preprocess else task.prompt_columns)}
    for name in (name for name in step.added if name.casefold() in read):
        raise Refused(f"It would take the results of the step {name} for its own {name}. Give that step another name.")
    task.check_templates(visible.names)
    if step.job.proxy_column:
        holder, *keys = proxy_path(step.job.proxy_column, visible.names)
        if holder in step.added:
            field_at(visible.field(holder), list(keys), "proxy_column")
    if resolved.preprocess:  # which may give the templates anything
        return
    for template in task.templates():
        for name in sorted(template.variables):
            _refuse_later_steps(step.step_names[step.index :], f"The {template.name}", name)
        for root, *path in template.paths():
            if column := find_column(str(root), step.added):
                field_at(visible.field(column), path, f"The {template.name}")
    task.check_columns(visible.names)
