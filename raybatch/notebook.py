"""`raybatch.apply` and `raybatch.session`: a table in and a table out, and a model that stays loaded between calls."""

import signal
import tempfile
import weakref
from contextlib import ExitStack

import numpy as np
import ray

from raybatch import storage
from raybatch.datatypes import Fields, Location, without_nulls
from raybatch.entry_point import run_any
from raybatch.errors import MAX_COST_EXIT_STATUS, Paused, Refused
from raybatch.inputs import in_memory, selection
from raybatch.inputs.in_memory import Table, with_a_file_for_input
from raybatch.job.fields import Job, load_job
from raybatch.output.folder import PROGRAM_FORMAT_VERSION, OutputFolder
from raybatch.output.reader import OutputReader, first_input_digest, results
from raybatch.output.status import Status
from raybatch.pipeline.resolved_job import kept_columns, resolve_job
from raybatch.runner.pool import FIXED, SharedPool
from raybatch.runtime import console

_PER_RUN_FIELDS = ("input", "output", "format", "overwrite", "retry_failed")


def apply(table: Table, /, **fields: object) -> Table:
    """Give each row of a table its result, and return the same kind of table, in order and with its index.

    A table is a pandas or Polars DataFrame, an Arrow table, a Hugging Face Dataset or a list of dicts. `fields` are
    those of `run`. Only `cache` keeps answers beyond the call.
    """
    return apply_on(None, table, fields)


def apply_on(pool: SharedPool | None, table: Table, fields: Fields, defaults: Fields | None = None) -> Table:
    """Run a job on a table through a temporary output, on a session's pool if there is one."""
    kind = in_memory.adapter_for(table)
    fields = without_nulls(fields)
    for name in fields.keys() & _PER_RUN_FIELDS:
        raise Refused(f"{name} cannot be honoured by apply, which takes a table and returns one. Use run.")
    with (
        tempfile.TemporaryDirectory(prefix="raybatch-") as output,
        in_memory.with_a_file_for_input(fields | {"input": table, "output": output}) as with_file,
    ):
        job = load_job(with_file, defaults=defaults)
        try:
            run_any(job, pool=pool, is_temporary=True)
        except Paused as pause:  # and there is nothing to go on from
            if pause.exit_status == 128 + signal.SIGINT:
                raise KeyboardInterrupt from None
            budget_message = "Stopped at max_cost. Only a cache keeps the answers of apply; run can be resumed."
            raise Paused(
                budget_message if pause.exit_status == MAX_COST_EXIT_STATUS else "Stopped by a signal.",
                pause.exit_status,
            ) from None
        record = OutputFolder(output).plan()
        assert record
        answered = results(output)
        chosen = selection.origins(record.input.splits)
        replaces_rows = record.has_postprocess and not job.name
        # These come from the table itself, and not by way of a file.
        kept = [] if replaces_rows else _kept_inputs(job, record.input.arrow.names, answered.column_names)
        kept = kept if record.rows else [name for name in kept if name in answered.column_names]
        if record.format_version >= PROGRAM_FORMAT_VERSION:
            chosen = chosen[np.sort(OutputReader(OutputFolder(output), record).row_positions())]
        return kind.with_results(table, chosen, kept, answered.drop_columns(kept))


def _kept_inputs(job: Job, columns: list[str], present: list[str]) -> list[str]:
    """Return the input's columns that the returned table keeps."""
    if job.columns is None:
        return [name for name in columns if name in present]  # a chunked column may not be
    return kept_columns([name for name in job.columns if name in columns or name not in present], columns) or []


def session(**fields: object) -> "Session":
    """Load a model once, for many calls of `apply` and `run`. Close it, or use it in a `with`, to free its GPUs.

    `fields` are those of `run`. The ones about the model and its replicas are fixed, and the others are defaults.
    With a cache, the model is loaded by the first call that lacks an answer.
    """
    return Session(without_nulls(fields))


class Session:
    """A model that stays loaded between calls of `apply` and `run`. See `raybatch.session`."""

    def __init__(self, fields: Fields) -> None:
        for name in fields.keys() & _PER_RUN_FIELDS:
            raise Refused(f"{name} is not for a session. Give it to the session's run.")
        self._defaults = fields
        stack = ExitStack()
        self._closing = weakref.finalize(self, stack.close)
        try:
            job = load_job(fields | {"input": "unused", "output": "unused"})
            with console.messages(job.verbose), storage.startup_retries():
                self._pool = SharedPool(resolve_job(job), stack)
                if not job.cache:
                    self._pool.load()
        except BaseException:
            self.close()
            raise

    def apply(self, table: Table, /, **fields: object) -> Table:
        """`raybatch.apply` on this session's model."""
        return apply_on(self._open_pool(), table, fields, self._defaults_for(fields))

    def run(self, input: Location | Table | None = None, output: Location | None = None, **fields: object) -> Status:
        """`raybatch.run` on this session's model."""
        pool = self._open_pool()
        with with_a_file_for_input(
            without_nulls({"input": input, "output": output, **fields}), first_input_digest
        ) as with_file:
            return run_any(load_job(with_file, defaults=self._defaults_for(fields)), pool=pool)

    def close(self) -> None:
        """Free the model's GPUs."""
        self._closing()

    def _defaults_for(self, fields: Fields) -> Fields:
        """Return the session's defaults for one call. The call's None takes a default away."""
        return {name: value for name, value in self._defaults.items() if name in FIXED or name not in fields}

    def _open_pool(self) -> SharedPool:
        if not self._closing.alive:
            raise Refused("This session is closed. Start another with raybatch.session.")
        if not ray.is_initialized():
            raise Refused("This session's Ray has been shut down. Close it, and start another.")
        return self._pool

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<raybatch session on {self._pool.settings.model.source}{'' if self._closing.alive else ', closed'}>"
