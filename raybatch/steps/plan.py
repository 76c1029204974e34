"""Plans a job of steps. Its input is compared with the stored one as in any run, and each step on its own."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

import pyarrow as pa

from raybatch import models
from raybatch.datatypes import Fields
from raybatch.errors import Refused
from raybatch.inputs.files import InputFile
from raybatch.inputs.source import Source
from raybatch.job.fields import MODEL_PER_STEP, Job
from raybatch.job.fingerprint import VERSION_KEY
from raybatch.output import overwriting
from raybatch.output.folder import StepsFolder
from raybatch.output.metadata import ModelRecord, RunRecord, StepRecord, TableRecord
from raybatch.pipeline.resolved_job import ResolvedJob, with_format_hints
from raybatch.runner import changes
from raybatch.runner.plan import first_batch_lines, input_files, resolve_for_a_table
from raybatch.runner.pool import FIXED, FIXED_FOR_A_PREDICTOR
from raybatch.steps.definition import WHOLE_JOB_FIELDS, in_step, steps_of
from raybatch.steps.internal_columns import ColumnView
from raybatch.steps.step import RUN_OVERRIDES, Step, check_steps, kept_inputs
from raybatch.tasks import Task
from raybatch.tasks.step_context import StepContext

_ROW_FIELDS = ("where", "limit", "sample", "quoting", "columns", "input_format", "header", "sheet", "split")
_MAY_DIFFER = ("concurrency", "max_concurrency", "batch_size")  # among steps that share a model, which gets the largest


@dataclass(frozen=True)
class WholeJob(ResolvedJob):
    """The resolved job for what all the steps have in common: the input and the output."""

    jobs: list[Job] = dataclasses.field(default_factory=list)
    resolved_steps: list[ResolvedJob] = dataclasses.field(default_factory=list)

    def fingerprint(self) -> Fields:
        chosen = {name: getattr(self.job, name) for name in _ROW_FIELDS}
        return {"kind of job": "steps", **chosen, VERSION_KEY: self.version}

    def as_of(self, version: int) -> Self:
        return dataclasses.replace(
            self, resolved_steps=[each.as_of(version) for each in self.resolved_steps], version=version
        )

    @property
    def caches(self) -> list[str]:
        return [cache for resolved in self.resolved_steps for cache in resolved.caches]

    def wanted_columns(self) -> Collection[str]:
        added = ColumnView([], self.jobs).added(len(self.jobs))
        lists = [job.for_each.partition(".")[0] for job in self.jobs if job.for_each]
        wanted = (name for resolved in self.resolved_steps for name in resolved.wanted_columns())
        return {*lists, *wanted} - added.keys()

    def check_columns(self, columns: pa.Schema) -> None:
        """Do nothing: `steps_on` checks the columns, step by step."""

    def resolve_model(self, revision: str | None = None) -> models.ResolvedModel:
        return models.ResolvedModel(MODEL_PER_STEP)

    def reasons(self, model: models.ResolvedModel, chat_template: str | None = None) -> bool:
        return False


def whole_job(job: Job) -> tuple[WholeJob, list[InputFile]]:
    """Resolve a job of steps, and list its input files."""
    jobs = steps_of(job)
    files = input_files(job)
    resolved_steps = []
    first_batch_lines(jobs[0], files)  # which refuses them
    for index, step in enumerate(jobs):
        with in_step(step.name):
            resolved = resolve_for_a_table(step.model_copy(update=RUN_OVERRIDES), files, _shows_images(step, index))
        draw = sum(_request_fields(each) == _request_fields(step) for each in jobs[:index])
        resolved.task.step_context = StepContext(
            index, any(each.follows == step.name for each in jobs[index + 1 :]), draw
        )
        resolved_steps.append(resolved)
    kept = (*WHOLE_JOB_FIELDS, "where", "cache", "max_error_rate", "concurrency", "max_concurrency")
    fields: Fields = {name: getattr(job, name) for name in kept}
    whole = Job.model_construct(**fields, model=MODEL_PER_STEP).model_copy(update={"steps": None})
    return WholeJob(whole, Task(whole), None, None, None, None, jobs=jobs, resolved_steps=resolved_steps), files


def _shows_images(step: Job, index: int) -> bool:
    """True if the step gets a folder's images by default. A later step gets them only if it asks."""
    return index == 0 and "image_column" not in step.model_fields_set


def _request_fields(step: Job) -> tuple[object, ...]:
    return step.model, step.prompt, step.system, step.follows


def steps_on(whole: WholeJob, source: Source, begun: list[TableRecord]) -> list[Step]:
    """Return the steps, checked against the input's columns.

    Each has its model pinned to one commit: the one that it, or an earlier step, began with.
    """
    view = ColumnView(source.schema.names, whole.jobs)
    steps = list[Step]()
    known = [table.model for table in begun if table.model]
    for index, resolved in enumerate(whole.resolved_steps):
        job = resolved.job
        with in_step(whole.jobs[index].name):
            same = (each.commit for each in known if (each.source, each.revision) == (job.model, job.model_revision))
            model = resolved.resolve_model(next(same, None))
            resolved.task.set_reasoning(resolved.reasons(model))
            resolved.adapter_of_the_job(model)  # which refuses a bad one
        record = ModelRecord(source=model.source, revision=job.model_revision, commit=model.commit, digest=model.digest)
        known.append(record)
        steps.append(Step(index, view, resolved, record, source.unmarked_texts))
    with with_format_hints(source):
        check_steps(steps, source.schema)
    kept_inputs(whole.job, steps)
    return steps


def records_of(steps: list[Step]) -> list[StepRecord]:
    return [StepRecord(name=step.name, model=step.model.source, fingerprint=step.fingerprint) for step in steps]


def edited_table(
    job: RunRecord, steps: list[Step], folder: StepsFolder, rounds: list[list[TableRecord]]
) -> TableRecord | None:
    """Return the table to make again, of a step that has changed before it gave any answer.

    Any other change is refused, unless the job accepts it. It is then added to the job's record, in memory.
    """
    begun = rounds[0] if rounds else []
    for index, table in enumerate(begun):
        step = steps[index] if index < len(steps) else None
        name = (table.fingerprint or {}).get("name")
        accepting = job.model_copy()
        if step and table.fingerprint:
            plans = (folder.run_of(each[index]).plan() for each in rounds if index < len(each))
            found = changes.step_changes(
                accepting, table, step.fingerprint, step.resolved, next(filter(None, plans), None)
            )
            found += changes.promise_changes(folder.run_of(table), step.job)
        elif step or table.fingerprint:
            found = [changes.Change(f"the step {step.name} is new" if step else f"the step {name} is gone")]
        else:
            found = []
        if not found and accepting.accepted_changes == job.accepted_changes:
            continue
        if table.fingerprint and table is begun[-1] and not overwriting.has_answers(folder.run_of(table)):
            return table
        if found:
            raise Refused(changes.refusal_message(folder.folder.url, found))
        job.accepted_changes = accepting.accepted_changes
    return None


def sharing_models(steps: list[Step]) -> list[list[Step]]:
    """Group the consecutive steps that one loaded model serves. An endpoint has none to load."""

    def needs(job: Job) -> list[object]:
        names = (*FIXED, *(FIXED_FOR_A_PREDICTOR if job.predictor else ()))
        return [getattr(job, name) for name in names if name not in _MAY_DIFFER]

    groups: list[list[Step]] = []
    for step in steps:
        if step.job.endpoint or not groups or needs(step.job) != needs(groups[-1][0].job):
            groups.append([])
        groups[-1].append(step)
    return groups


def fields_in(group: list[Step]) -> Fields:
    """Return the fields that override each step's own, so that the group can share its replicas."""
    fields: Fields = {name: max(getattr(step.job, name) or 0 for step in group) for name in _MAY_DIFFER}
    fields["max_concurrency"] = (
        max(fields["max_concurrency"], fields["concurrency"]) if fields["max_concurrency"] else None
    )
    if commit := group[0].model.commit:
        settings = {name: value for name, value in group[0].job.engine_kwargs.items() if name != "revision"}
        fields |= {"revision": commit, "engine_kwargs": settings}
    return fields
