"""`raybatch.apply`: an ordinary run from a table to a folder that lasts only for the call."""

import signal
import tempfile

from raybatch.errors import Paused, Refused
from raybatch.inputs import selection, tables
from raybatch.inputs.tables import Table
from raybatch.job.fields import Job, load_job
from raybatch.output.folder import Folder
from raybatch.output.results import results
from raybatch.pipeline.recipe import kept_columns
from raybatch.records import Fields, without_nulls
from raybatch.runner.run import Host, run_job

_OF_AN_OUTPUT = ("input", "output", "format", "overwrite", "retry_failed")


def apply(table: Table, /, **fields: object) -> Table:
    """Give each row of a table its result, and return the same kind of table, in order and with its index.

    A table is a pandas or Polars DataFrame, an Arrow table, a Hugging Face Dataset or a list of dicts. `fields` are
    those of `run`. Only `cache` keeps answers beyond the call.
    """
    return apply_on(None, table, fields)


def apply_on(host: Host | None, table: Table, fields: Fields, defaults: Fields | None = None) -> Table:
    kind, fields = tables.kind_of(table), without_nulls(fields)
    for name in fields.keys() & _OF_AN_OUTPUT:
        raise Refused(f"{name} cannot be honoured by apply, which takes a table and returns one. Use run.")
    with (
        tempfile.TemporaryDirectory(prefix="raybatch-") as output,
        tables.with_a_file_for_input(fields | {"input": table, "output": output}) as filed,
    ):
        job = load_job(filed, defaults=defaults)
        try:
            run_job(job, host=host, is_temporary=True)
        except Paused as pause:  # and there is nothing to go on from
            if pause.exit_status == 128 + signal.SIGINT:
                raise KeyboardInterrupt from None
            raise Paused("Stopped by a signal.", pause.exit_status) from None
        record = Folder(output).plan()
        assert record
        made, kept = results(output), _kept(job, record.input.arrow.names, record.fingerprint)
        return kind.with_results(table, selection.origins(record.input.pieces), kept, made.drop_columns(kept))


def _kept(job: Job, columns: list[str], fingerprint: Fields) -> list[str]:
    """Those that come from the table itself, and not by way of a file."""
    if fingerprint["hooks (postprocess)"]:
        return []
    return columns if job.columns is None else kept_columns(job.columns, columns) or []
