"""The plan of a run: made once, and compared with the job at every rerun so that results never mix."""

import dataclasses
import fnmatch
import logging
import os
import uuid
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Literal

from raybatch import migrations, models, storage
from raybatch.engines.contract import Settings
from raybatch.errors import Refused, RowError, refusing
from raybatch.inputs import source as inputs
from raybatch.inputs import tables
from raybatch.inputs.files import InputFile
from raybatch.inputs.listing import Reading
from raybatch.job.fields import HOOK_FIELDS, Job
from raybatch.models.adapters import Finder
from raybatch.output import discarding
from raybatch.output.folder import FORMAT_VERSION, Damaged, Folder
from raybatch.output.records import InputRecord, ModelRecord, RunRecord
from raybatch.pipeline.recipe import Recipe, make_recipe
from raybatch.records import Row
from raybatch.runner import changes
from raybatch.runner.adapters import adapter_records, recorded_adapters
from raybatch.tasks import batch_lines

log = logging.getLogger(__name__)

MAX_ADAPTERS = 1000
_TABLE_ONLY_FIELDS = ("prompt", "hooks", "predictor", *HOOK_FIELDS)


@dataclass
class Plan:
    """A run's record, with the resolved job and the input that it describes."""

    record: RunRecord
    recipe: Recipe
    source: inputs.Source
    is_stored: bool
    takes_over: bool = False  # whether the output holds another run, whole or damaged
    replaces: RunRecord | None = None

    def __post_init__(self) -> None:
        self.recipe.task.set_reasoning(self.record.reasons)
        if self.record.seeds_by_request:
            self.recipe.task.seed = None

    @cached_property
    def model(self) -> models.Model:
        """Return the model at the commit at which the run began, wherever its branch is now."""
        return self.recipe.resolve_model(self.record.model.commit)

    @cached_property
    def adapters(self) -> dict[str, models.Model]:
        """Return the run's LoRA adapters, by name."""
        return recorded_adapters(self.record, self.recipe, self.model) if self.record.adapters else {}

    def settings(self) -> Settings:
        """Return what the run asks of its engine."""
        migrations.warn_of_mistral_tokenizer(self.record, self.model)
        return Settings(self.recipe.job, self.recipe.task, self.model, self.recipe.predictor, adapters=self.adapters)


def recognise_input(job: Job) -> tuple[Recipe, list[InputFile]]:
    """Return the resolved job and its files. They hold a table, images, or batch lines, which get their own task."""
    files = files_of(job)
    if first := first_batch_lines(job, files):
        return make_recipe(batch_lines.job_for(job, first), batch_lines.BatchLines), files
    return recipe_for_a_table(job, files), files


def first_batch_lines(job: Job, files: list[InputFile]) -> list[Row]:
    """Return the input's first OpenAI batch lines, or none for a table. `job` may be the first of several steps."""
    first = [] if any(getattr(job, name) for name in _TABLE_ONLY_FIELDS) else batch_lines.first_lines(files[0])
    if first and (job.name or job.has_steps):
        raise Refused(
            "The input is an OpenAI batch file, whose output has a fixed format with no place for steps, name, "
            "for_each or when. Give a prompt or hooks to read it as a table."
        )
    return first


def files_of(job: Job) -> list[InputFile]:
    """List a job's input files, by the rules and at the version with which its stored run began."""

    @cache
    def begun_with() -> list[InputFile]:
        with (folder := Folder(job.output)).errors_as(Refused):
            if not job.output or job.overwrite:
                return []
            if unfinished := folder.unfinished_plan():  # only such a run keeps the version of its input
                return unfinished.input.files
            return list(map(_unpinned, finished.input.files)) if (finished := folder.plan()) else []

    return inputs.files_of(job.input, bool(job.limit), Reading.of(job, begun_with))


def _unpinned(file: InputFile) -> InputFile:
    return dataclasses.replace(file, dialect={key: value for key, value in file.dialect.items() if key != "pin"})


def recipe_for_a_table(job: Job, files: list[InputFile], shows_images: bool = True) -> Recipe:
    """Return the resolved job for an input of rows or images."""
    if shows_images and files[0].kind.is_one_image and not job.image_column:
        job = job.model_copy(update={"image_column": "image"})
    recipe = make_recipe(job)
    recipe.task.input_folder = _folder_of(files[0])
    return recipe


def _folder_of(file: InputFile) -> str:
    """Return the folder within which a file has its name. A table in memory has none."""
    if tables.is_from_memory(file.url):
        return ""
    url = file.url.partition("?")[0] if file.url.startswith(("http://", "https://")) else file.url
    return url.removesuffix(file.name)


def make_plan(
    recipe: Recipe, files: list[InputFile], folder: Folder, run_scans: inputs.ScanRunner = inputs.in_threads
) -> Plan:
    """Return the stored plan if the job still matches it, or else a new one. Nothing is written."""
    job = recipe.job
    kind = format_of_the_parts(recipe.job, folder)
    _refuse_overlap(recipe, files, folder)
    with folder.errors_as(Refused):
        stored, is_taken = stored_plan(folder, job.overwrite)

    if stored and stored.rows and not job.overwrite:
        resumed = stored.model_copy()  # which gains the changes that the job accepts
        version = migrations.version_of(stored)
        as_begun = recipe.as_legacy(version) if migrations.is_legacy(version) else recipe
        outcome = changes.source_if_unchanged(resumed, as_begun, files, kind)
        if isinstance(outcome, inputs.Source):
            if resumed.accepted_changes != stored.accepted_changes:
                as_begun.check_columns(outcome.schema)
            return Plan(resumed, as_begun, outcome, is_stored=True)
        with folder.errors_as(Refused):
            if discarding.holds_results(folder, stored):
                raise Refused(changes.refusal(folder.url, outcome))

    model = recipe.resolve_model()
    with storage.outlasting_outages():
        found = recipe.adapter_of_the_job(model)
        source = recipe.scan(files, run_scans)
        found |= _adapters_named_by_rows(recipe, model, source)
    recipe.task.check_files(source.files)
    record = RunRecord(
        format_version=FORMAT_VERSION,
        id=uuid.uuid4().hex[:12],
        format=kind,
        rows=source.rows,
        model=ModelRecord(source=model.source, revision=job.model_revision, commit=model.commit, digest=model.digest),
        adapters=adapter_records(found, job),
        reasons=recipe.reasons(model),
        seeds_by_request=bool(job.cache) and job.seed is not None,
        fingerprint=recipe.fingerprint(),
        job=recipe.job_record(),
        input=InputRecord(files=source.files, pieces=source.pieces, schema=source.schema, digest=source.digest),
    )
    plan = Plan(record, recipe, source, is_stored=False, takes_over=is_taken, replaces=stored)
    plan.model = model
    plan.adapters = found
    return plan


def _adapters_named_by_rows(recipe: Recipe, model: models.Model, source: inputs.Source) -> dict[str, models.Model]:
    """Return the adapters that the rows name, by reading the whole input. A bad one is left out, to fail its rows."""
    if not recipe.job.lora_column or recipe.job.endpoint:
        return {}
    names: dict[str | None, None] = {}
    for item in inputs.rows_of(source):
        with suppress(RowError):
            names[recipe.task.adapter_of(item.row) or None] = None
        if len(names) - (None in names) > MAX_ADAPTERS:
            raise Refused(
                f"The column {recipe.job.lora_column} names more than the limit of {MAX_ADAPTERS:,} adapters."
            )
    finder = Finder(model, recipe.task.input_folder)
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


def format_of_the_parts(job: Job, folder: Folder) -> Literal["parquet", "jsonl"]:
    """Return the format of the committed parts. A CSV is made from Parquet, which keeps the types."""
    if job.format and folder.file_format not in (None, job.format):
        raise Refused(f"The format is {job.format}, but the output's name ends in .{folder.file_format}.")
    return "jsonl" if "jsonl" in (job.format, folder.file_format) else "parquet"


def stored_plan(folder: Folder, overwrite: bool) -> tuple[RunRecord | None, bool]:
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
    folder: Folder, record: RunRecord, takes_over: bool, replaces: RunRecord | None, overwrite: bool
) -> RunRecord:
    """Write a new plan, in the place of the run that was there when it was made. Return the one that holds."""
    try:
        if takes_over:
            was_empty = bool(replaces and not replaces.rows)  # and so finished, with a file that holds no result
            discarding.supersede(folder, replaces, record, with_results=overwrite or was_empty)
        else:
            folder.create("plan.json", record.as_stored())
    except FileExistsError:
        # Another driver got there first. If its job is the same, both work from its plan.
        other = folder.plan()
        if not other or (replaces and other.id == replaces.id) or _identity(other) != _identity(record):
            raise Refused(f"Another driver has just begun a different job in {folder.url}.") from None
        record = other
    discarding.sweep(folder, record)
    return record


def store_plan(plan: Plan, folder: Folder) -> None:
    """Write a new plan to the output. If another driver of the same job came first, adopt its plan."""
    plan.record = store_record(folder, plan.record, plan.takes_over, plan.replaces, plan.recipe.job.overwrite)


def store_accepted_changes(record: RunRecord, folder: Folder) -> None:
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
    rows = [files, record.input.pieces, record.seeds_by_request]
    return [record.format, record.fingerprint, record.model, record.adapters, *rows]


def _refuse_overlap(recipe: Recipe, files: list[InputFile], folder: Folder) -> None:
    """Refuse an input, an output or a cache that lies within another of them."""

    def real(url: str) -> str:
        fs, path = storage.locate(url)
        return os.path.realpath(path) if storage.is_local(fs) else storage.url_of(fs, path)

    def within(path: str, outer: str) -> bool:
        return path == outer or path.startswith(outer.rstrip("/") + "/")

    output = real(folder.url)
    source = real(recipe.job.input)
    written = [output] if folder.file else [output, *(f"{output}/part-000000.{kind}" for kind in ("parquet", "jsonl"))]
    globbed = any(
        fnmatch.fnmatchcase(path, source) and ("**" in source or path.count("/") == source.count("/"))
        for path in (*written, os.path.dirname(output))
    )
    if globbed or within(output, source):
        raise Refused(f"The output {folder.url} is the input, or lies inside it. Choose another output.")
    if any(within(real(file.url), output) for file in files):
        raise Refused(f"The input lies inside the output {folder.url}. Choose another output.")
    for location in recipe.caches:
        cache_path = real(location)
        is_in_the_input = within(cache_path, source) and not storage.is_hidden(cache_path[len(source) :])
        if is_in_the_input or within(cache_path, output):
            raise Refused(f"The cache {location} lies inside the input or the output. Choose another place.")
