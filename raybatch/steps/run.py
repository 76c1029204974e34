"""Any job, with steps or without."""

import dataclasses
import logging
from contextlib import ExitStack

import numpy as np

from raybatch import storage
from raybatch.errors import NoRows, Refused
from raybatch.inputs.formats import Offsets
from raybatch.inputs.tables import Table, with_a_file_for_input
from raybatch.job.fields import Job, load_job
from raybatch.output.folder import Folder
from raybatch.output.records import StepsRecord
from raybatch.output.status import Status
from raybatch.output.steps import StepFolder
from raybatch.records import Location, without_nulls
from raybatch.runner.hosting import Host
from raybatch.runner.run import Runner
from raybatch.runner.signals import pause_on_signals
from raybatch.runtime import console
from raybatch.runtime.progress import Watcher
from raybatch.steps import columns, writing
from raybatch.steps.driver import Driver
from raybatch.steps.plan import edited_table, records_of, steps_on, whole_job

log = logging.getLogger(__name__)


def run(input: Location | Table | None = None, output: Location | None = None, **fields: object) -> Status:
    """Run a job, or go on with it, and return its summary.

    `input` is a dataset, a YAML job file or a table in memory, and `fields` are the flags of `raybatch run`.
    `preprocess` and `postprocess` may be functions, and `steps` a list of dicts. Raises Refused before any work, and
    JobFailed or Paused during it.
    """
    with with_a_file_for_input(without_nulls({"input": input, "output": output, **fields})) as filed:
        return run_any(load_job(filed))


def run_any(
    job: Job,
    overwrite_token: str | None = None,
    watch: Watcher | None = None,
    host: Host | None = None,
    is_temporary: bool = False,
) -> Status:
    """However often a job with one `overwrite_token` is started, its `overwrite` acts once.

    Of an output that `is_temporary`, the user hears nothing.
    """
    with console.messages(job.verbose), pause_on_signals() as pause, ExitStack() as stack:
        own_host = None if job.has_steps else host  # each step has a runner of its own
        runner = Runner(Folder(job.output), pause, stack, job.verbose, overwrite_token, watch, own_host, is_temporary)
        try:
            summary = _run_steps(runner, job, host) if job.has_steps else runner.run(job)
        except NoRows as nothing:
            if not job.allow_empty:
                raise
            summary = runner.finish_empty(job, nothing.columns)
        log.info("%s", dataclasses.replace(summary, output="a new table") if is_temporary else summary)
        return summary


def _run_steps(runner: Runner, job: Job, host: Host | None) -> Status:
    with storage.at_first_contact():
        whole, files = whole_job(runner.overwriting_once(job))
        plan = runner.plan(whole, files)
        with runner.folder.errors_as(Refused):
            record = plan.record.steps or StepsRecord(id=plan.record.id, steps=[])
            folder = StepFolder(runner.folder, record.id)
            rounds = folder.rounds() if plan.is_stored else []
        steps = steps_on(whole, plan.source, rounds[0] if rounds else [])
        with runner.folder.errors_as(Refused):
            edited = edited_table(steps, folder, rounds)
    record = record.model_copy(update={"steps": records_of(steps)})
    with storage.outlasting_outages():
        return Driver(runner, plan, record, steps, rounds, edited, host).run()


def positions_at(output: Folder) -> Offsets:
    """For each row of a finished job of steps, that of the input's chosen rows from which it came."""
    plan = output.plan()
    assert plan and plan.steps
    folder = StepFolder(output, plan.steps.id)
    everything = writing.merged(folder, [tables[-1] for tables in folder.rounds()])
    return np.concatenate(list(map(columns.positions_of, everything)))
