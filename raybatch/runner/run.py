"""A job from start to end."""

import logging
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache, partial
from typing import Any

import ray

from raybatch import storage
from raybatch.engines.choose import choose
from raybatch.errors import JobFailed, Paused, Refused, describe
from raybatch.inputs.files import InputFile
from raybatch.inputs.pieces import Survey
from raybatch.inputs.source import SCAN_BYTES, Scan, in_threads
from raybatch.job import Job, load_job
from raybatch.output import discarding
from raybatch.output.attempts import Attempt
from raybatch.output.folder import OVERWRITES, Damaged, Folder
from raybatch.output.parts import PartLog
from raybatch.output.status import Status, summarise
from raybatch.records import without_nulls
from raybatch.runner.conclusion import conclude, unfinished_if_damaged
from raybatch.runner.driver import Driver, Watcher
from raybatch.runner.execution import Execution
from raybatch.runner.intake import take_in
from raybatch.runner.layout import Layout
from raybatch.runner.ledger import Ledger
from raybatch.runner.plan import Plan, job_record, make_plan, store_plan
from raybatch.runner.signals import PauseRequest, pause_on_signals
from raybatch.runtime import cluster, console
from raybatch.runtime.credentials import Credentials, scrub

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

        folder = Folder(job.output)
        with storage.at_first_contact():
            job, plan = _planned(job, folder, connect, overwrite_token)
        with storage.outlasting_outages():
            summary = _run(job, folder, plan, connect, pause, overwrite_token, watch)
        log.info("%s", summary)
        return summary


def _planned(job: Job, folder: Folder, connect: Callable[[], None], overwrite_token: str | None) -> tuple[Job, Plan]:
    with folder.errors_as(Refused):
        if job.overwrite and overwrite_token and folder.read_bytes(f"{OVERWRITES}/{overwrite_token}.json") is not None:
            job = job.model_copy(update={"overwrite": False})
    intake = take_in(job)
    return intake.job, make_plan(intake, folder, partial(_run_scans, connect))


def _run(
    job: Job,
    folder: Folder,
    plan: Plan,
    connect: Callable[[], None],
    pause: PauseRequest,
    overwrite_token: str | None,
    watch: Watcher | None,
) -> Status:
    recipe = plan.recipe

    def ledger_of(parts: PartLog) -> Ledger:
        return Ledger(parts, layout, plan.source.rows, job.part_rows, job.retry_failed)

    layout, parts = Layout(plan, recipe), PartLog(folder, plan.record["id"], plan.record["format"])
    with folder.errors_as(Refused):
        if plan.is_stored:
            with unfinished_if_damaged(folder):
                parts.load().store_checks()
            if parts.totals()["rows_done"] < plan.source.rows:
                folder.mark_unfinished()
        ledger = ledger_of(parts)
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
            parts = PartLog(folder, plan.record["id"], plan.record["format"])
        else:
            discarding.sweep(folder, plan.record)
        if job.overwrite and overwrite_token:
            folder.replace(f"{OVERWRITES}/{overwrite_token}.json", {"plan": plan.record["id"]})
        ledger = ledger_of(parts.load())  # again, because starting took a while
        layout.settle(folder, has_parts=bool(parts.parts))
        if ledger.rows_done < ledger.rows:
            folder.mark_unfinished()
        pause.defer()
        attempt = Attempt(
            folder,
            plan.record["id"],
            engine=engine.name,
            job=job_record(job),
            hardware=cluster.hardware(),
            billed_units=engine.demand.billed_units,
        )
    if ledger.rows_done:
        log.info("Resuming: %s of %s rows are already done.", f"{ledger.rows_done:,}", f"{ledger.rows:,}")

    def start() -> Execution:
        is_on_trial = bool(recipe.postprocess) and job.max_error_rate != 1 and ledger.rows_done == ledger.rows_failed
        return Execution(plan.source, ledger.done, recipe, engine, layout, is_on_trial)

    driver = Driver(folder, ledger, attempt, pause, engine, job.max_error_rate, watch)
    try:
        try:
            driver.run(start)
        except JobFailed:
            if parts.totals()["rows_done"] < ledger.rows or ledger.rows_done < ledger.rows:
                raise
        conclude(folder, parts, ledger, job, plan.source.files)
    except Exception as error:
        state = "paused" if isinstance(error, Paused) or pause.signal else "failed"
        if not isinstance(error.__cause__, storage.Outage):
            with suppress(Exception):  # the store may be the very thing that failed
                attempt.update(state=state, message=scrub(describe(error, 1000)), **driver.figures())
        if isinstance(error, Damaged):  # which is no refusal once there has been work
            raise JobFailed(str(error)) from None
        if isinstance(error, JobFailed) and 0 < (kept := parts.totals()["rows_done"]) < ledger.rows:
            raise JobFailed(
                f"{error}\n{kept:,} of {ledger.rows:,} rows are committed; a rerun goes on from there."
            ) from None
        raise
    with folder.errors_as():
        attempt.update(state="finished", **driver.figures())
        return summarise(folder, plan.record, parts, finished=True)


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
        with storage.outlasting_outages():
            return scan()
    except Refused as error:
        return error  # as a value, so that Ray does not wrap it in a traceback
