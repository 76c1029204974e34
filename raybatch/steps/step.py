"""One step of a job, and its checks against the columns that will reach it."""

import copy
import dataclasses
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa

from raybatch.column_types import is_json, json_field, json_within
from raybatch.datatypes import Fields
from raybatch.errors import Refused
from raybatch.inputs.row_filter import RowFilter
from raybatch.inputs.source import Source
from raybatch.job.fields import ELEMENT_COLUMNS, ITEM, ITEM_INDEX, Job
from raybatch.models import ResolvedModel
from raybatch.output import workbook
from raybatch.output.metadata import ModelRecord
from raybatch.pipeline.chunking import ChunkedText, Chunker
from raybatch.pipeline.explode import ForEach, ValuePath, chunked_columns, field_at
from raybatch.pipeline.output_columns import OutputColumns
from raybatch.pipeline.resolved_job import ResolvedJob, kept_columns, proxy_path
from raybatch.pipeline.result_names import ERROR, check_free
from raybatch.request.template import find_column
from raybatch.steps.added_columns import RESULTS, Added, added_columns, kinds_with_free_names
from raybatch.steps.definition import in_step
from raybatch.tasks.step_context import CONVERSATION

RESERVED_PREFIX = "_raybatch/"
STEP_FIELDS = ("name", "for_each", "when", "follows", "where")
# Overrides for a step's resolved job, which is only about its requests and their results.
RUN_OVERRIDES: Fields = dict.fromkeys(STEP_FIELDS) | {"columns": []}


@dataclass
class Step:
    """One step: which rows it asks, which columns it sees, and what it adds. It travels to the replicas."""

    index: int
    job: Job  # that of `resolved`, with the STEP_FIELDS
    resolved: ResolvedJob
    visible: pa.Schema  # the columns that it sees. Results of no known type count as JSON
    added: list[str]  # those of them that steps have added
    output_columns: dict[str, Added]  # that the steps have added once it is asked
    for_each: ForEach | None
    chunked: ChunkedText | None
    chunker: Chunker | None
    renamed: dict[str, str]  # the names that `item` and its like give way to, where this step has its own
    gathered_at: int | None  # the step that joins its elements or chunks again
    follows: int | None
    texts: Collection[str]  # the input's binary columns that hold text
    step_names: list[str]
    output_inputs: list[str] | None  # the job's `columns`
    has_item_index: bool
    id: str = ""  # from its record
    model: ModelRecord | None = None

    @property
    def name(self) -> str:
        return self.job.name or ""

    @property
    def fan_out_path(self) -> ValuePath | None:
        """The list or the text of which it makes several rows."""
        return self.for_each or self.chunked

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
        named = [*self.row_filter().columns.names, *([self.fan_out_path.column] if self.fan_out_path else ())]
        return read | frozenset(map(str.casefold, named))

    def row_filter(self) -> RowFilter:
        """Return the step's `where` and `when`, checked against the columns that it sees."""
        return RowFilter(self.visible, self.job.where, self.job.when, self.texts, self.step_names)

    def struct_of(self, results: pa.Schema) -> pa.StructType:
        """Return the type of the step's column, for results with these fields."""
        error = self.columns.error
        fields = (each for each in results if each.name == error or each.name not in (ERROR, CONVERSATION))
        return pa.struct([each.with_name(ERROR) if each.name == error else each for each in fields])

    def element_field(self, kind: str) -> pa.Field:
        """Return the field of one of its ELEMENT_COLUMNS."""
        return _element_field(self.for_each, kind)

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
    whole: Job,
    jobs: list[Job],
    resolved_steps: list[ResolvedJob],
    models: list[ResolvedModel],
    source: Source,
    has_item_index: bool,
) -> list[Step]:
    """Return the steps. Refuse those whose names, conditions or templates do not fit the columns that reach them."""
    inputs = source.schema
    for name in filter(lambda name: name.startswith(RESERVED_PREFIX), inputs.names):
        raise Refused(f"The input's column '{name}' has a name that a job of steps keeps for itself.")
    names = [job.name or "" for job in jobs]
    for name in names:
        with in_step(name):
            check_free(name, inputs.names)
    kinds = [kind for kind in kinds_with_free_names(jobs, inputs.names) if has_item_index or kind != ITEM_INDEX]
    kept = _kept_inputs(whole, jobs, added_columns(jobs, kinds), inputs.names)
    gathers = [job.gather for job in jobs]
    steps: list[Step] = []
    fields: dict[tuple[int, str], pa.Field] = {}

    def schema_with(added: dict[str, Added]) -> pa.Schema:
        own = (_gathered(fields[each.step, each.kind].with_name(name), each.depth) for name, each in added.items())
        return pa.schema([*inputs, *own])

    for index, (job, resolved, model) in enumerate(zip(jobs, resolved_steps, models, strict=True)):
        with in_step(job.name):
            before = added_columns(jobs[: index + 1], kinds, last_step_kinds=())
            added = added_columns(jobs[: index + 1], kinds, last_step_kinds=ELEMENT_COLUMNS)
            if job.fan_out_path:
                user = "chunk" if job.chunk else "for_each"
                _refuse_later_steps(names[index:], user, job.fan_out_path.partition(".")[0])
                _check_items(user, added, [*inputs.names, *names])
            for_each = ForEach(job.for_each, schema_with(before)) if job.for_each else None
            fields |= {(index, kind): _element_field(for_each, kind) for kind in ELEMENT_COLUMNS}
            new_names = {each: name for name, each in added.items()}
            own_job = resolved.job.model_copy(update={name: getattr(job, name) for name in STEP_FIELDS})
            step = Step(
                index=index,
                job=own_job,
                resolved=resolved,
                visible=schema_with(added),
                added=list(added),
                output_columns=added_columns(jobs[: index + 1], kinds),
                for_each=for_each,
                chunked=ChunkedText(job.chunk, schema_with(before)) if job.chunk else None,
                chunker=Chunker.of(own_job, resolved, model) if job.chunk else None,
                renamed={name: new_names[each] for name, each in before.items() if name != new_names[each]},
                gathered_at=gathers.index(job.name) if job.name and job.name in gathers else None,
                follows=names.index(job.follows) if job.follows else None,
                texts=source.unmarked_texts,
                step_names=names,
                output_inputs=kept,
                has_item_index=has_item_index,
            )
            _check_column_uses(step, steps)
            fields[index, RESULTS] = step.expected_field()
            steps.append(step)
    return steps


def _element_field(for_each: ForEach | None, kind: str) -> pa.Field:
    if kind != ITEM:
        return pa.field(kind, pa.int64())
    return for_each.item if for_each else pa.field(ITEM, pa.string())


def _gathered(field: pa.Field, depth: int) -> pa.Field:
    """Return the field of lists of a step's results, nested so deeply."""
    if depth and (is_json(field) or json_within(field)):  # a condition cannot read JSON text within a list
        return json_field(field.name)
    return field.with_type(in_lists(field.type, depth))


def in_lists(kind: pa.DataType, depth: int) -> pa.DataType:
    return pa.list_(in_lists(kind, depth - 1)) if depth else kind


def _kept_inputs(whole: Job, jobs: Sequence[Job], added: dict[str, Added], inputs: list[str]) -> list[str]:
    """Return the input columns that the output keeps. What the steps add is kept in any case.

    By default a chunked column is left out where each chunk would repeat it, and where it would not fit a cell.
    """
    taken = set(map(str.casefold, added))
    asked = whole.columns and [name for name in whole.columns if name.casefold() not in taken]
    if (kept := kept_columns(asked, inputs)) is not None:
        return kept
    still_split = [jobs[each.step] for each in added.values() if each.kind == ITEM]
    left_out = chunked_columns(jobs if workbook.is_a_workbook(whole.output) else still_split, inputs)
    return [name for name in inputs if name not in left_out]


def _check_items(user: str, added: dict[str, Added], taken: list[str]) -> None:
    """Refuse a step whose column of elements would take the name of an input column or a step."""
    for name, each in added.items():
        if each.kind == ITEM and name.casefold() in map(str.casefold, taken):
            raise Refused(f"{user} needs the column '{name}' for its elements, and that name is taken.")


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
        raise Refused(f"With for_each, chunk or when, {hook.name} needs a name for the column of what it returns.")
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
