"""The plan of a run: made once, and compared with the job at every rerun so that results never mix."""

import dataclasses
import fnmatch
import logging
import os
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import PurePosixPath
from typing import Any

from raybatch import models, storage
from raybatch.errors import Refused
from raybatch.inputs import source as inputs
from raybatch.inputs.files import InputFile
from raybatch.inputs.pieces import Survey
from raybatch.job import HOOK_FIELDS, Job, fingerprint
from raybatch.models import Model
from raybatch.output import discarding
from raybatch.output.folder import FORMAT_VERSION, Damaged, Folder
from raybatch.pipeline.recipe import Recipe
from raybatch.runner.intake import Intake, refuse_repeated_ids
from raybatch.runtime.credentials import redact

log = logging.getLogger(__name__)

ScanRunner = Callable[[list[InputFile], list[inputs.Scan]], list[Survey]]


@dataclass
class Plan:
    record: dict[str, Any]  # what plan.json holds
    source: inputs.Source
    is_stored: bool
    replaces: dict[str, Any] | None  # the plan that is stored now; empty if that is damaged or lost
    recipe: Recipe
    may_discard_results: bool = False

    @property
    def is_of_the_first_release(self) -> bool:
        return fingerprint.VERSION_KEY not in self.record["fingerprint"]

    @cached_property
    def model(self) -> Model:
        """Always the commit at which the run began, wherever its branch is now."""
        return self.recipe.resolve_model(self.record["model"]["commit"])


def make_plan(intake: Intake, folder: Folder, run_scans: ScanRunner) -> Plan:
    """The stored plan if the job still matches it, or else a new one. Nothing is written."""
    job, recipe, files = intake.job, intake.recipe, intake.files
    kind = folder.file_format or job.format or "parquet"
    if job.format not in (None, kind):
        raise Refused(f"The format is {job.format}, but the output's name ends in .{kind}.")
    _refuse_overlap(job.input, files, folder)
    with folder.errors_as(Refused):
        stored = _stored_plan(folder, job.overwrite)

    if stored and not job.overwrite:
        source = inputs.Source.from_record(stored["input"])
        was = fingerprint.as_stored(stored["fingerprint"])
        seen = files if fingerprint.VERSION_KEY in was else _without_new_links(source.files, files)
        now = recipe.fingerprint if fingerprint.VERSION_KEY in was else recipe.identity.first_version()
        changes = _setting_changes(was | {"format": stored["format"]}, now | {"format": kind})
        changes += _model_changes(stored["model"], recipe) + _input_changes(source.files, seen)
        if not changes:
            source.files = [
                dataclasses.replace(old, url=new.url, stamp=new.stamp)
                for old, new in zip(source.files, seen, strict=True)
            ]
            return Plan(stored, source, True, None, recipe)
        with folder.errors_as(Refused):
            has_results = discarding.holds_results(folder, stored)
        if has_results:
            raise Refused(
                f"{folder.url} holds results of a different job: {'; '.join(changes)}.\n"
                "Restore that to go on, choose another output, or start again with --overwrite."
            )

    model = recipe.resolve_model()
    with storage.outlasting_outages():
        source = inputs.scan(files, recipe.preparer.wanted_columns, lambda scans: run_scans(files, scans))
    recipe.preparer.check_columns(source.schema.names)
    if recipe.is_batch_file:
        refuse_repeated_ids(files)
    record = {
        "format_version": FORMAT_VERSION,
        "id": uuid.uuid4().hex[:12],
        "format": kind,
        "rows": source.rows,
        "model": {"source": model.source, "revision": recipe.revision, "commit": model.commit, "digest": model.digest},
        "fingerprint": recipe.fingerprint,
        "job": job_record(job),
        "input": source.to_record(),
    }
    plan = Plan(record, source, False, stored, recipe, job.overwrite)
    plan.model = model
    return plan


def _stored_plan(folder: Folder, overwrite: bool) -> dict[str, Any] | None:
    try:
        if (stored := folder.plan()) is None:
            folder.refuse_foreign_files()
    except Damaged:
        if not overwrite:
            raise
        return {}
    return stored


def job_record(job: Job) -> dict[str, Any]:
    functions = {name: getattr(getattr(job, name), "__name__", None) for name in HOOK_FIELDS}
    functions["predictor"] = getattr(job.predictor, "__name__", job.predictor)
    record: dict[str, Any] = redact(dict(job) | functions)
    return record


def store_plan(plan: Plan, folder: Folder) -> None:
    """Write a new plan, in the place of the run that was there when it was made."""
    try:
        if plan.replaces is None:
            folder.create("plan.json", plan.record)
        else:
            discarding.supersede(folder, plan.replaces, plan.record, plan.may_discard_results)
    except FileExistsError:
        # Another driver got there first. If its job is the same, both work from its plan.
        other = folder.plan() or {}
        is_new = other and other["id"] != (plan.replaces or {}).get("id")
        if not is_new or _essence(other) != _essence(plan.record):
            raise Refused(f"Another driver has just begun a different job in {folder.url}.") from None
        plan.record = other
    discarding.sweep(folder, plan.record)


def _essence(record: dict[str, Any]) -> list[Any]:
    files = [(file["digest"], file["partition"]) for file in record["input"]["files"]]
    return [record["format"], record["fingerprint"], record["model"], files]


def _refuse_overlap(pattern: str, files: list[InputFile], folder: Folder) -> None:
    def real(url: str) -> str:
        fs, path = storage.locate(url)
        return os.path.realpath(path) if storage.is_local(fs) else storage.url_of(fs, path)

    def within(path: str, outer: str) -> bool:
        return path == outer or path.startswith(outer.rstrip("/") + "/")

    output, source = real(folder.url), real(pattern)
    written = [output] if folder.file else [output, *(f"{output}/part-000000.{kind}" for kind in ("parquet", "jsonl"))]
    globbed = any(
        fnmatch.fnmatchcase(path, source) and ("**" in source or path.count("/") == source.count("/"))
        for path in (*written, os.path.dirname(output))
    )
    if globbed or within(output, source):
        raise Refused(f"The output {folder.url} is the input, or lies inside it. Choose another output.")
    if any(within(real(file.url), output) for file in files):
        raise Refused(f"The input lies inside the output {folder.url}. Choose another output.")


def _setting_changes(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    def shown(value: Any) -> str:
        return "not set" if value is None else f"{value!r:.60}"

    return [
        f"the {name} changed" if name.startswith("hooks") else f"the {name} was {shown(was)} and is now {shown(now)}"
        for name in old | new
        if (was := old.get(name)) != (now := new.get(name))
    ]


def _model_changes(old: dict[str, Any], recipe: Recipe) -> list[str]:
    job, revision = recipe.work, recipe.revision
    renamed = [] if job.model == old["source"] else [f"the model was {old['source']} and is now {job.model}"]
    if job.endpoint:
        return renamed
    if models.is_folder(job.model):
        same = recipe.resolve_model().digest == old["digest"]
        return [] if same else renamed or ["the model's files changed"]
    if renamed or revision in (old["revision"], old["commit"]):
        return renamed
    commit = recipe.resolve_model().commit
    return [] if commit == old["commit"] else [f"the model's commit was {old['commit']} and is now {commit}"]


def _without_new_links(old: list[InputFile], new: list[InputFile]) -> list[InputFile]:
    """The first release passed over linked folders, and its runs go on as they began."""

    def is_linked(file: InputFile) -> bool:
        root = file.url.removesuffix(file.name)
        return any(os.path.islink(os.path.join(root, each)) for each in PurePosixPath(file.name).parents[:-1])

    known = {file.name for file in old}
    left_out = {file.name for file in new if file.name not in known and is_linked(file)}
    if left_out:
        log.warning("This run began without %d file(s) in linked folders, such as %s.", len(left_out), min(left_out))
    return [file for file in new if file.name not in left_out]


def _input_changes(old: list[InputFile], new: list[InputFile]) -> list[str]:
    if len(old) != len(new):
        name = min({file.name for file in old} ^ {file.name for file in new})
        return [f"the input had {len(old)} file(s) and now has {len(new)} (see {name})"]

    def differs(was: InputFile, now: InputFile) -> bool:
        if (was.size, was.format, was.partition) != (now.size, now.format, now.partition):
            return True
        is_untouched = now.stamp and (was.url, was.stamp) == (now.url, now.stamp)
        return not is_untouched and inputs.digest_of(now) != was.digest

    with storage.outlasting_outages():
        verdicts = inputs.in_threads(partial(differs, was, now) for was, now in zip(old, new, strict=True))
    changed = [file.name for file, verdict in zip(new, verdicts, strict=True) if verdict]
    return [f"the input changed ({', '.join(changed[:3])})"] if changed else []
