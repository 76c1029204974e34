"""`raybatch.run`: the entry point of any job, with steps or without."""

import dataclasses
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import NamedTuple

from raybatch import storage
from raybatch.datatypes import Location, without_nulls
from raybatch.errors import JobFailed, NoRows, Paused, RaybatchError, Refused
from raybatch.inputs.in_memory import Table, with_a_file_for_input
from raybatch.job.fields import Job, load_job
from raybatch.output import overwriting, workbook
from raybatch.output.folder import FORMAT_VERSION, OVERWRITES_FOLDER, OutputFolder
from raybatch.output.reader import first_input_digest
from raybatch.output.status import Status, status
from raybatch.pipeline.resolved_job import kept_columns
from raybatch.runner import output_replacement
from raybatch.runner.plan import Plan, finish_empty, recognise_input
from raybatch.runner.pool import SharedPool
from raybatch.runner.run import Runner
from raybatch.runner.signals import pause_on_signals
from raybatch.runtime import console
from raybatch.runtime.credentials import scrub_urls
from raybatch.runtime.progress import Counts, ProgressReporter
from raybatch.steps import edits
from raybatch.steps.driver import StepsDriver
from raybatch.steps.plan import WholeJob, records_of, steps_on, whole_job

log = logging.getLogger(__name__)


def run(input: Location | Table | None = None, output: Location | None = None, **fields: object) -> Status:
    """Run a job, or go on with it, and return its summary.

    `input` is a dataset, a YAML job file or a table in memory, and `fields` are the flags of `raybatch run`.
    `preprocess` and `postprocess` may be functions, and `steps` a list of dicts. Raises Refused before any work, and
    JobFailed or Paused during it, whose `status` is the run's.
    """
    given = without_nulls({"input": input, "output": output, **fields})
    with with_a_file_for_input(given, first_input_digest) as filed:
        return run_any(load_job(filed))


def run_any(
    job: Job,
    overwrite_token: str | None = None,
    watch: ProgressReporter | None = None,
    pool: SharedPool | None = None,
    is_temporary: bool = False,
) -> Status:
    """Run a job to its end, and return its status.

    However often a job with one `overwrite_token` is started, its `overwrite` acts once. Messages do not name an output
    that `is_temporary`.
    """
    with console.messages(job.verbose), ExitStack() as stack:
        output = OutputFolder(job.output)
        stack.enter_context(_adding_the_status(job, output))
        pause = stack.enter_context(pause_on_signals())
        record = overwrite_token and f"{OVERWRITES_FOLDER}/{overwrite_token}.json"
        own_pool = None if job.has_steps else pool  # each step has a runner of its own
        runner = Runner(output, pause, stack, job.verbose, record, watch, own_pool, is_temporary)
        summary = _run_to_the_end(runner, job, pool)
        log.info("%s", dataclasses.replace(summary, output="a new table") if is_temporary else summary)
        return summary


@contextmanager
def _adding_the_status(job: Job, output: OutputFolder) -> Iterator[None]:
    """Give the run's status to a JobFailed or a Paused. Where the store cannot be read, it has no counts."""
    try:
        yield
    except (JobFailed, Paused) as error:
        found = Status(scrub_urls(output.url), "failed", scrub_urls(job.model), None, FORMAT_VERSION, rows_total=0)
        if not isinstance(error.__cause__, storage.Outage):
            with suppress(RaybatchError):
                stored = status(output.url)
                found = stored.replacement or (found if stored.state == "finished" else stored)
        state = "paused" if isinstance(error, Paused) else "failed"
        error.status = dataclasses.replace(found, state=state, message=str(error))
        raise


class _Planned(NamedTuple):
    """A job that has passed its checks, and has written nothing yet."""

    folder: OutputFolder
    is_resumed: bool
    run: Callable[[], Status]


def _run_to_the_end(runner: Runner, job: Job, pool: SharedPool | None) -> Status:
    """Plan and run the job. If it replaces a complete output, install the replacement afterwards."""
    output = runner.folder
    with storage.startup_retries():
        output_replacement.install(output)  # which an earlier attempt may have been about to do
        with output.errors_as(Refused):
            pending = output.replacement_of(output.readable_plan())
            job = _overwriting_once(job, runner.overwrite_record, output, pending)
        try:
            planned = _plan(runner, job, pool, pending)
        except NoRows as nothing:
            if not job.allow_empty:
                raise
            summary = finish_empty(job, output, nothing.columns)
            if runner.watch:
                runner.watch.report(Counts(0, 0, 0))
            return summary
    with storage.job_retries():
        if planned.folder is output:
            return planned.run()
        log.info("%s stays as it is until its replacement is complete.", output.url)
        planned.run()
        runner.pause.stop_deferring()
        output_replacement.install(output)
        return status(output.url)


def _overwriting_once(job: Job, record: str | None, *folders: OutputFolder) -> Job:
    """Return the job without `overwrite` if an earlier start of it has stored this record."""
    if job.overwrite and record and any(folder.read_bytes(record) is not None for folder in folders):
        return job.model_copy(update={"overwrite": False})
    return job


def _plan(runner: Runner, job: Job, pool: SharedPool | None, pending: OutputFolder) -> _Planned:
    """Plan the job in the folder where it belongs: the output, or that of the output's replacement."""
    output = runner.folder

    def plan_in(folder: OutputFolder) -> _Planned:
        there = runner if folder is output else dataclasses.replace(runner, folder=folder)
        if job.has_steps:
            return _plan_steps(there, job, pool)
        plan = there.plan(*recognise_input(job))
        resolved = plan.resolved
        replaces_rows = (resolved.postprocess or resolved.program) and not job.name
        by_default = [] if replaces_rows or job.columns is not None else plan.source.schema.names
        kept = kept_columns(job.columns, plan.source.schema.names) or by_default
        _check_for_a_workbook(plan, kept, may_drop_rows=bool(resolved.program))
        return _Planned(folder, plan.is_stored, partial(there.execute, plan))

    if job.overwrite:
        try:
            with output.errors_as(Refused):
                target = output_replacement.folder_for_overwrite(output)
        except Refused:
            plan_in(output)  # whose checks may name a nearer cause, such as an output that is the input
            raise
        return plan_in(target)
    with output.errors_as(Refused):
        has_pending = pending.read_bytes("plan.json") is not None
    if not has_pending:
        return plan_in(output)
    try:
        resumed = plan_in(pending)
    except Refused as refusal:
        with suppress(Refused):  # it may be the job of the output that is still there
            return plan_in(output)
        raise refusal from None
    return resumed if resumed.is_resumed else plan_in(output)


def _check_for_a_workbook(plan: Plan, kept: list[str], may_drop_rows: bool) -> None:
    """Refuse a new job whose workbook could not hold the input's rows, or its `kept` columns."""
    if workbook.is_a_workbook(plan.resolved.job.output) and not plan.is_stored:
        with storage.job_retries():
            workbook.refuse_what_does_not_fit(plan.source, kept, may_drop_rows)


def _plan_steps(runner: Runner, job: Job, pool: SharedPool | None) -> _Planned:
    """Plan a job of steps, and compare it with the stored one."""
    output = runner.folder
    plan = runner.plan(*whole_job(job))
    whole = plan.resolved  # with the rules under which a stored job began
    assert isinstance(whole, WholeJob)
    with output.errors_as(Refused):
        stored = edits.stored_steps(output, plan.record)
    steps = steps_on(whole, plan.source, stored)
    with output.errors_as(Refused):
        unchanged = edits.count_unchanged(output, plan.record, stored, steps)
        is_the_same = unchanged == len(stored) == len(steps)
        is_resumed = plan.is_stored and (is_the_same or overwriting.holds_results(output, plan.record))
    may_drop_rows = any(step.job.where or step.resolved.program for step in steps)
    _check_for_a_workbook(plan, steps[0].output_inputs or [], may_drop_rows)
    records = records_of(steps, stored[:unchanged], plan.source)
    return _Planned(output, is_resumed, StepsDriver(runner, plan, steps, records, unchanged, pool).run)
