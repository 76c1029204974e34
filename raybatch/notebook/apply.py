"""`raybatch.apply`: an ordinary run from a table to a folder that lasts only for the call."""

import signal
import tempfile

from raybatch.errors import AT_THE_BUDGET, Paused, Refused
from raybatch.inputs import selection, tables
from raybatch.inputs.tables import Table
from raybatch.job.fields import Job, load_job
from raybatch.output.folder import Folder
from raybatch.output.results import results
from raybatch.pipeline.recipe import kept_columns
from raybatch.records import Fields, without_nulls
from raybatch.runner.pool import SharedPool
from raybatch.steps.run import positions_at, run_any

_OF_AN_OUTPUT = ("input", "output", "format", "overwrite", "retry_failed")


def apply(table: Table, /, **fields: object) -> Table:
    """Give each row of a table its result, and return the same kind of table, in order and with its index.

    A table is a pandas or Polars DataFrame, an Arrow table, a Hugging Face Dataset or a list of dicts. `fields` are
    those of `run`. Only `cache` keeps answers beyond the call.
    """
    return apply_on(None, table, fields)


def apply_on(pool: SharedPool | None, table: Table, fields: Fields, defaults: Fields | None = None) -> Table:
    kind, fields = tables.kind_of(table), without_nulls(fields)
    for name in fields.keys() & _OF_AN_OUTPUT:
        raise Refused(f"{name} cannot be honoured by apply, which takes a table and returns one. Use run.")
    with (
        tempfile.TemporaryDirectory(prefix="raybatch-") as output,
        tables.with_a_file_for_input(fields | {"input": table, "output": output}) as filed,
    ):
        job = load_job(filed, defaults=defaults)
        try:
            run_any(job, pool=pool, is_temporary=True)
        except Paused as pause:  # and there is nothing to go on from
            if pause.exit_status == 128 + signal.SIGINT:
                raise KeyboardInterrupt from None
            at_the_budget = "Stopped at max_cost. Only a cache keeps the answers of apply; run can be resumed."
            raise Paused(
                at_the_budget if pause.exit_status == AT_THE_BUDGET else "Stopped by a signal.", pause.exit_status
            ) from None
        record = Folder(output).plan()
        assert record
        made, chosen = results(output), selection.origins(record.input.pieces)
        replaces_rows = record.fingerprint.get("hooks (postprocess)") and not job.name
        # These come from the table itself, and not by way of a file.
        kept = [] if replaces_rows else _kept(job, record.input.arrow.names, made.column_names)
        kept = kept if record.rows else [name for name in kept if name in made.column_names]
        chosen = chosen[positions_at(Folder(output))] if record.steps else chosen
        return kind.with_results(table, chosen, kept, made.drop_columns(kept))


def _kept(job: Job, columns: list[str], present: list[str]) -> list[str]:
    if job.columns is None:
        return columns
    return kept_columns([name for name in job.columns if name in columns or name not in present], columns) or []
