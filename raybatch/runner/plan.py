"""Makes and stores a run's plan, or resumes the stored one if the job still matches it.

A job whose input has no rows gets a plan and a finished output here, without a run.
"""

import dataclasses
import fnmatch
import logging
import os
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Literal

import pyarrow as pa

from raybatch import migrations, models, storage
from raybatch.datatypes import Row
from raybatch.engines.contract import EngineSettings
from raybatch.errors import Refused, RowError, refusing
from raybatch.inputs import in_memory
from raybatch.inputs import source as inputs
from raybatch.inputs.files import InputFile
from raybatch.inputs.listing import ReadOptions
from raybatch.job.fields import HOOK_FIELDS, Job
from raybatch.job.fingerprint import VERSION, VERSION_KEY
from raybatch.models.adapters import AdapterResolver
from raybatch.output import formats, overwriting
from raybatch.output.find_result_columns import input_columns
from raybatch.output.folder import FORMAT_VERSION, PROGRAM_FORMAT_VERSION, Damaged, OutputFolder
from raybatch.output.metadata import InputRecord, ModelRecord, RunRecord, SchemaRecord
from raybatch.output.part_log import PartLog
from raybatch.output.status import Status, build_status, status
from raybatch.pipeline.failure_limits import ErrorLimits
from raybatch.pipeline.output_columns import OutputColumns
from raybatch.pipeline.programs.parts import PROGRAM_COUNT_NAMES, ProgramParts, parts_of_a_job
from raybatch.pipeline.resolved_job import ResolvedJob, resolve_job
from raybatch.runner import changes
from raybatch.runner.changes import adapter_records, recorded_adapters
from raybatch.tasks import openai_batch

log = logging.getLogger(__name__)

MAX_ADAPTERS = 1000
_TABLE_ONLY_FIELDS = ("prompt", "hooks", "predictor", *HOOK_FIELDS)


@dataclass
class Plan:
    """A run's record, with the resolved job and the input that it describes."""

    record: RunRecord
    resolved: ResolvedJob
    source: inputs.Source
    is_stored: bool
    takes_over: bool = False  # whether the output holds another run, whole or damaged
    replaces: RunRecord | None = None

    def __post_init__(self) -> None:
        self.resolved.task.set_reasoning(self.record.reasons)
        if self.record.seeds_by_request:
            self.resolved.task.seed = None

    @cached_property
    def model(self) -> models.ResolvedModel:
        """Return the model at the commit at which the run began, wherever its branch is now."""
        return self.resolved.resolve_model(self.record.model.commit)

    @cached_property
    def adapters(self) -> dict[str, models.ResolvedModel]:
        """Return the run's LoRA adapters, by name."""
        return recorded_adapters(self.record, self.resolved, self.model) if self.record.adapters else {}

    def settings(self) -> EngineSettings:
        """Return what the run asks of its engine."""
        migrations.warn_of_mistral_tokenizer(self.record, self.model)
        return EngineSettings(
            self.resolved.job, self.resolved.task, self.model, self.resolved.predictor, adapters=self.adapters
        )

    # A job of steps overrides the rest, for the run of one segment.

    @property
    def count_names(self) -> Sequence[str | None]:
        """For a program, the name in a part's record of each of an item's counts."""
        return PROGRAM_COUNT_NAMES

    def program(self) -> ProgramParts:
        columns = self.output_columns() if self.resolved.declared else None
        return parts_of_a_job(self.resolved, self.settings(), self.record.seeds_by_request, columns)

    def output_columns(self) -> OutputColumns:
        return OutputColumns(self.resolved, self.source.schema, repeats_prefix=migrations.repeats_prefix(self.record))

    def home(self, folder: OutputFolder) -> tuple[OutputFolder, RunRecord]:
        """Return the run that holds the attempts and the journal of this one, which is in `folder`."""
        return folder, self.record

    def error_limits(self) -> ErrorLimits | None:
        """Return what stops a bad run, in the place of the limits on its input rows."""
        return None

    def remove_private_files(self, folder: OutputFolder) -> None:
        """Remove what a job of steps must not leave in its finished output."""


def recognise_input(job: Job) -> tuple[ResolvedJob, list[InputFile]]:
    """Return the resolved job and its files. They hold a table, images, or batch lines, which get their own task."""
    files = input_files(job)
    if first := first_batch_lines(job, files):
        return resolve_job(openai_batch.job_for(job, first), openai_batch.BatchLines), files
    return resolve_for_a_table(job, files), files


def first_batch_lines(job: Job, files: list[InputFile]) -> list[Row]:
    """Return the input's first OpenAI batch lines, or none for a table. `job` may be the first of several steps."""
    first = [] if any(getattr(job, name) for name in _TABLE_ONLY_FIELDS) else openai_batch.first_lines(files[0])
    if first and (job.name or job.has_steps):
        raise Refused(
            "The input is an OpenAI batch file, whose output has a fixed format with no place for steps, name, "
            "for_each, chunk or when. Give a prompt or hooks to read it as a table."
        )
    return first


def input_files(job: Job) -> list[InputFile]:
    """List a job's input files, by the rules and at the version with which its stored run began."""

    @cache
    def begun_with() -> list[InputFile]:
        with (folder := OutputFolder(job.output)).errors_as(Refused):
            if not job.output or job.overwrite:
                return []
            if unfinished := folder.unfinished_plan():  # only such a run keeps the version of its input
                return unfinished.input.files
            return list(map(_unpinned, finished.input.files)) if (finished := folder.plan()) else []

    return inputs.files_of(job.input, bool(job.limit), ReadOptions.of(job, begun_with))


def _unpinned(file: InputFile) -> InputFile:
    return dataclasses.replace(file, dialect={key: value for key, value in file.dialect.items() if key != "pin"})


def resolve_for_a_table(job: Job, files: list[InputFile], shows_images: bool = True) -> ResolvedJob:
    """Return the resolved job for an input of rows or images."""
    if shows_images and files[0].kind.is_one_image and not job.image_column:
        job = job.model_copy(update={"image_column": "image"})
    resolved = resolve_job(job)
    resolved.task.input_folder = _folder_of(files[0])
    return resolved


def _folder_of(file: InputFile) -> str:
    """Return the folder within which a file has its name. A table in memory has none."""
    if in_memory.is_from_memory(file.url):
        return ""
    url = file.url.partition("?")[0] if file.url.startswith(("http://", "https://")) else file.url
    return url.removesuffix(file.name)


def make_plan(
    resolved: ResolvedJob,
    files: list[InputFile],
    folder: OutputFolder,
    run_scans: inputs.ScanRunner = inputs.in_threads,
) -> Plan:
    """Return the stored plan if the job still matches it, or else a new one. Nothing is written."""
    job = resolved.job
    kind = part_format(resolved.job, folder)
    _refuse_overlap(resolved, files, folder)
    with folder.errors_as(Refused):
        stored, is_taken = stored_plan(folder, job.overwrite)

    if stored and stored.rows and not job.overwrite:
        resumed = stored.model_copy()  # which gains the changes that the job accepts
        version = migrations.version_of(stored)
        as_begun = resolved.as_of(version) if version < VERSION else resolved
        outcome = changes.promise_changes(folder, job) or changes.source_if_unchanged(resumed, as_begun, files, kind)
        if isinstance(outcome, inputs.Source):
            if resumed.accepted_changes != stored.accepted_changes:
                as_begun.check_columns(outcome.schema)
            return Plan(resumed, as_begun, outcome, is_stored=True)
        with folder.errors_as(Refused):
            if overwriting.holds_results(folder, stored):
                raise Refused(changes.refusal_message(folder.url, outcome))

    model = resolved.resolve_model()
    with storage.job_retries():
        found = resolved.adapter_of_the_job(model)
        source = resolved.scan(files, run_scans)
        found |= adapters_named_by_rows(resolved, model, source)
    resolved.task.check_files(source.files)
    record = RunRecord(
        format_version=PROGRAM_FORMAT_VERSION if resolved.runs_a_program else FORMAT_VERSION,
        id=uuid.uuid4().hex[:12],
        format=kind,
        rows=source.rows,
        model=ModelRecord(source=model.source, revision=job.model_revision, commit=model.commit, digest=model.digest),
        adapters=adapter_records(found, job),
        reasons=resolved.reasons(model),
        seeds_by_request=bool(job.cache) and job.seed is not None,
        fingerprint=resolved.fingerprint(),
        job=resolved.job_record(),
        input=InputRecord(files=source.files, splits=source.splits, schema=source.schema, digest=source.digest),
    )
    plan = Plan(record, resolved, source, is_stored=False, takes_over=is_taken, replaces=stored)
    plan.model = model
    plan.adapters = found
    return plan


def adapters_named_by_rows(
    resolved: ResolvedJob, model: models.ResolvedModel, source: inputs.Source
) -> dict[str, models.ResolvedModel]:
    """Return the adapters that the rows name, by reading the whole input. A bad one is left out, to fail its rows."""
    if not resolved.job.lora_column or resolved.job.endpoint:
        return {}
    names: dict[str | None, None] = {}
    for item in inputs.rows_of(source):
        with suppress(RowError):
            names[resolved.task.adapter_of(item.row) or None] = None
        if len(names) - (None in names) > MAX_ADAPTERS:
            raise Refused(
                f"The column {resolved.job.lora_column} names more than the limit of {MAX_ADAPTERS:,} adapters."
            )
    finder = AdapterResolver(model, resolved.task.input_folder)
    found = {}
    problems = []
    for name in filter(None, names):
        with refusing(f"Cannot read the adapter {name:.300}"):
            try:
                found[name] = finder.find(name)
            except Refused as error:
                problems.append(error)
    if problems:
        log.warning("The rows of %d adapter(s) will fail. %s", len(problems), problems[0])
    return found


def part_format(job: Job, folder: OutputFolder) -> Literal["parquet", "jsonl"]:
    """Return the format of the committed parts. A CSV or a workbook is made from Parquet, which keeps the types."""
    if job.format and folder.file_format not in (None, job.format):
        raise Refused(f"The format is {job.format}, but the output's name ends in .{folder.file_format}.")
    return "jsonl" if "jsonl" in (job.format, folder.file_format) else "parquet"


def stored_plan(folder: OutputFolder, overwrite: bool) -> tuple[RunRecord | None, bool]:
    """Return the stored plan, and whether the output holds a run, as it may also when its plan is damaged or lost."""
    try:
        if (stored := folder.plan()) is None:
            folder.refuse_foreign_files()
    except Damaged:
        if not overwrite:
            raise
        return None, True
    return stored, stored is not None


def store_record(
    folder: OutputFolder, record: RunRecord, takes_over: bool, replaces: RunRecord | None, overwrite: bool
) -> RunRecord:
    """Write a new plan, in the place of the run that was there when it was made. Return the one that holds."""
    try:
        if takes_over:
            was_empty = bool(replaces and not replaces.rows)  # and so finished, with a file that holds no result
            overwriting.supersede_run(folder, replaces, record, with_results=overwrite or was_empty)
        else:
            folder.create("plan.json", record.as_stored())
    except FileExistsError:
        # Another driver got there first. If its job is the same, both work from its plan.
        other = folder.plan()
        if not other or (replaces and other.id == replaces.id) or _identity(other) != _identity(record):
            raise Refused(f"Another driver has just begun a different job in {folder.url}.") from None
        record = other
    overwriting.remove_superseded_files(folder, record)
    return record


def store_plan(plan: Plan, folder: OutputFolder) -> None:
    """Write a new plan to the output. If another driver of the same job came first, adopt its plan."""
    plan.record = store_record(folder, plan.record, plan.takes_over, plan.replaces, plan.resolved.job.overwrite)


def store_accepted_changes(record: RunRecord, folder: OutputFolder) -> None:
    """Add the changes that this attempt has accepted to the stored plan."""
    if record.accepted_changes:
        data = folder.read_bytes("plan.json")
        stored = folder.plan()
        if data and stored and stored.id == record.id and stored.accepted_changes != record.accepted_changes:
            stored.accepted_changes = record.accepted_changes
            folder.swap("plan.json", data, stored.as_stored())


def _identity(record: RunRecord) -> list[object]:
    """Return the parts of a record on which two drivers of the same job agree."""
    files = [(file.digest, file.partition) for file in record.input.files]
    rows = [files, record.input.splits, record.seeds_by_request]
    return [record.format, record.fingerprint, record.model, record.adapters, *rows]


def _refuse_overlap(resolved: ResolvedJob, files: list[InputFile], folder: OutputFolder) -> None:
    """Refuse an input, an output or a cache that lies within another of them."""

    def real(url: str) -> str:
        fs, path = storage.locate(url)
        return os.path.realpath(path) if storage.is_local(fs) else storage.url_of(fs, path)

    def within(path: str, outer: str) -> bool:
        return path == outer or path.startswith(outer.rstrip("/") + "/")

    output = real(folder.url)
    source = real(resolved.job.input)
    first_parts = [f"{output}/part-000000.{kind}" for kind in ("parquet", "jsonl")]
    written = [output] if folder.file_format else [output, *first_parts]
    globbed = any(
        fnmatch.fnmatchcase(path, source) and ("**" in source or path.count("/") == source.count("/"))
        for path in (*written, os.path.dirname(output))
    )
    if globbed or within(output, source):
        raise Refused(f"The output {folder.url} is the input, or lies inside it. Choose another output.")
    if any(within(real(file.url), output) for file in files):
        raise Refused(f"The input lies inside the output {folder.url}. Choose another output.")
    for location in resolved.caches:
        cache_path = real(location)
        is_in_the_input = within(cache_path, source) and not storage.is_hidden(cache_path[len(source) :])
        if is_in_the_input or within(cache_path, output):
            raise Refused(f"The cache {location} lies inside the input or the output. Choose another place.")


def finish_empty(job: Job, folder: OutputFolder, input_schema: pa.Schema | None) -> Status:
    """Write a finished output with no rows, unless the output holds results."""
    input_schema = input_schema or pa.schema([])
    columns = _output_schema(job, input_schema)
    record = RunRecord(
        format_version=FORMAT_VERSION,
        id=uuid.uuid4().hex[:12],
        format=part_format(job, folder),
        rows=0,
        model=ModelRecord(source=job.model, revision=None, commit=None, digest=None),
        fingerprint={VERSION_KEY: VERSION},
        input=InputRecord(files=[], splits=[], schema=input_schema),
    )
    with folder.errors_as(Refused):
        stored, is_taken = stored_plan(folder, job.overwrite)
        if is_taken and (stored is None or overwriting.holds_results(folder, stored)):
            if stored and not job.overwrite:
                raise Refused(
                    changes.refusal_message(folder.url, [f"the input had {stored.rows:,} rows and now has none"])
                )
            return dataclasses.replace(status(folder.url), message="The input has no rows, so these results are kept.")
        log.info("The input has no rows, so no model is loaded.")
        record = store_record(folder, record, is_taken, stored, job.overwrite)
        folder.replace(record.schema_name, SchemaRecord(arrow=columns).as_stored())
        marker = folder.stage_success_marker(record.id)
        if folder.file:
            with storage.replacing(folder.fs, folder.file, staging=folder.root) as file:
                tables = [] if record.format == "jsonl" else [columns.empty_table()]
                formats.write_file(str(folder.file_format), lambda: tables, file, input_columns(record))
        folder.check_owned_by(record.id)
        folder.mark_finished(marker)
        return build_status(folder, record, PartLog(folder, record.id, record.format), finished=True)


def _output_schema(job: Job, input_schema: pa.Schema) -> pa.Schema:
    """Return the output's columns, as far as they are known without a row."""
    if job.has_steps:
        return input_schema if "error" in input_schema.names else input_schema.append(pa.field("error", pa.string()))
    output = OutputColumns(resolve_job(job if input_schema else job.model_copy(update={"columns": None})), input_schema)
    own = output.schema([], is_final=True).empty_table()
    return pa.schema([*output.kept, *(output.struct.table(own) if output.struct else own).schema])
