"""A job from start to end."""

import logging
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache, partial
from typing import Any

import ray

from raybatch import cluster, console
from raybatch.credentials import Credentials, scrub
from raybatch.engines.choose import choose
from raybatch.errors import JobFailed, Paused, Refused, describe
from raybatch.inputs.files import InputFile
from raybatch.inputs.pieces import Survey
from raybatch.inputs.source import SCAN_BYTES, Scan, in_threads
from raybatch.job import Job, load_job
from raybatch.output.attempts import Attempt
from raybatch.output.folder import OVERWRITES, Folder
from raybatch.output.parts import PartLog
from raybatch.output.status import Status, summarise
from raybatch.records import without_nulls
from raybatch.runner.driver import Driver, Watcher
from raybatch.runner.execution import Execution
from raybatch.runner.intake import take_in
from raybatch.runner.layout import Layout
from raybatch.runner.ledger import Ledger
from raybatch.runner.plan import job_record, make_plan, store_plan
from raybatch.runner.signals import PauseRequest, pause_on_signals

log = logging.getLogger(__name__)

Path = str | os.PathLike[str]


def run(input: Path | None = None, output: Path | None = None, **fields: Any) -> Status:
    """Run a job, or go on with it, and return its summary.

    `input` is a dataset or a YAML job file, and `fields` are the flags of `raybatch run`. `preprocess` and
    `postprocess` may be functions. Raises Refused before any work, and JobFailed or Paused during it.
    """
    fields = without_nulls({"input": input, "output": output, **fields})
    return run_job(load_job(fields))


def run_job(job: Job, overwrite_token: str | None = None, watch: Watcher | None = None) -> Status:
    """However often a job with one `overwrite_token` is started, its `overwrite` acts once."""
    with console.messages(job.verbose), pause_on_signals() as pause, ExitStack() as stack:

        @cache
        def connect() -> None:
            stack.enter_context(cluster.connected(job.verbose))
            pause.listen()  # Ray has just put in its own handler

        summary = _run(job, connect, pause, overwrite_token, watch)
        log.info("%s", summary)
        return summary


def _run(
    job: Job, connect: Callable[[], None], pause: PauseRequest, overwrite_token: str | None, watch: Watcher | None
) -> Status:
    folder = Folder(job.output)
    with folder.errors_as(Refused):
        if job.overwrite and overwrite_token and folder.read(f"{OVERWRITES}/{overwrite_token}.json"):
            job = job.model_copy(update={"overwrite": False})
    intake = take_in(job)
    job, recipe = intake.job, intake.recipe
    plan = make_plan(intake, folder, partial(_run_scans, connect))

    def open_log() -> tuple[PartLog, Ledger]:
        parts = PartLog(folder, plan.record["id"], plan.record["format"])
        if plan.is_stored:
            parts.load()
        return parts, Ledger(parts, layout, plan.source.rows, job.part_rows, job.retry_failed)

    layout = Layout(plan, recipe)
    with folder.errors_as(Refused):
        parts, ledger = open_log()
        if ledger.rows_done == ledger.rows:
            log.info("Nothing to do: all %s rows are already done, so no model is loaded.", f"{ledger.rows:,}")
            conclude(folder, parts, ledger, job)
            return summarise(folder, plan.record, parts, finished=True)
        if not folder.probe():
            log.warning("This store ignores conditional writes: run only one driver on %s at a time.", folder.url)

    settings = recipe.settings(plan.model)
    connect()
    engine = choose(settings, job.engine, job.endpoint)
    with folder.errors_as(Refused):
        if not plan.is_stored:
            store_plan(plan, folder)
        if job.overwrite and overwrite_token:
            folder.replace(f"{OVERWRITES}/{overwrite_token}.json", {"plan": plan.record["id"]})
        parts, ledger = open_log()  # again, because starting took a while
        folder.mark_unfinished()
        layout.settle(folder)
        pause.defer()
        attempt = Attempt(
            folder,
            engine=engine.name,
            job=job_record(job),
            hardware=cluster.hardware(),
            billed_units=engine.demand.billed_units,
        )
    if ledger.rows_done:
        log.info("Resuming: %s of %s rows are already done.", f"{ledger.rows_done:,}", f"{ledger.rows:,}")

    driver = Driver(folder, ledger, attempt, pause, engine, job.max_error_rate, watch)
    try:
        try:
            driver.run(lambda: Execution(plan.source, ledger.done, recipe, engine, layout))
        except JobFailed:
            if parts.totals()["rows_done"] < ledger.rows or ledger.rows_done < ledger.rows:
                raise
        conclude(folder, parts, ledger, job)
    except Exception as error:
        state = "paused" if isinstance(error, Paused) or pause.signal else "failed"
        with suppress(Exception):  # the store may be the very thing that failed
            attempt.update(state=state, message=scrub(describe(error, 1000)), **driver.figures())
        if isinstance(error, JobFailed) and 0 < (kept := parts.totals()["rows_done"]) < ledger.rows:
            raise JobFailed(
                f"{error}\n{kept:,} of {ledger.rows:,} rows are committed; a rerun goes on from there."
            ) from None
        raise
    with folder.errors_as():
        attempt.update(state="finished", **driver.figures())
        return summarise(folder, plan.record, parts, finished=True)


def conclude(folder: Folder, parts: PartLog, ledger: Ledger, job: Job) -> None:
    """With every row committed. The output is written even when too many rows failed, since it says why."""
    with folder.errors_as():
        was_finished = folder.is_finished()
        if folder.file and not was_finished and parts.totals()["rows_done"] == ledger.rows:
            parts.assemble()
        ledger.check_error_rate(job.max_error_rate)
        if not was_finished:
            folder.mark_finished()


def _run_scans(connect: Callable[[], None], files: list[InputFile], scans: list[Scan]) -> list[Survey]:
    """Parsing holds the interpreter's lock, so a large input is scanned in Ray's processes."""
    if len(scans) == 1 or sum(file.size for file in files if file.format != "parquet") <= 2 * SCAN_BYTES:
        return in_threads(scans)
    log.info("Scanning %.1f GB of input.", sum(file.size for file in files) / 1e9)
    connect()
    is_local = "://" not in files[0].url
    task = ray.remote(num_cpus=0, **cluster.on_this_node() if is_local else {})(_scan)
    calls = (partial(lambda scan: ray.get(task.remote(scan, Credentials())), scan) for scan in scans)
    surveys = in_threads(calls, threads=min(16, os.cpu_count() or 1) if is_local else 16)
    for survey in surveys:
        if isinstance(survey, Refused):
            raise survey
    return surveys


def _scan(scan: Scan, credentials: Credentials) -> Survey | Refused:
    credentials.apply()
    try:
        return scan()
    except Refused as error:
        return error  # as a value, so that Ray does not wrap it in a traceback
