"""Finishing a job under allow_empty whose input has no rows.

It never replaces results, and any later job may take its place.
"""

import dataclasses
import logging
import uuid

import pyarrow as pa

from raybatch import storage
from raybatch.errors import Refused
from raybatch.job.fields import Job
from raybatch.job.fingerprint import VERSION, VERSION_KEY
from raybatch.output import discarding, formats
from raybatch.output.folder import FORMAT_VERSION, Folder
from raybatch.output.parts import PartLog
from raybatch.output.records import InputRecord, ModelRecord, RunRecord, SchemaRecord
from raybatch.output.status import Status, status, summarise
from raybatch.pipeline.columns import OutputColumns
from raybatch.pipeline.recipe import make_recipe
from raybatch.runner import changes
from raybatch.runner.plan import format_of_the_parts, store_record, stored_plan

log = logging.getLogger(__name__)


def finish_empty(job: Job, folder: Folder, input_schema: pa.Schema | None) -> Status:
    """Write a finished output with no rows, unless the output holds results."""
    input_schema = input_schema or pa.schema([])
    columns = _output_schema(job, input_schema)
    record = RunRecord(
        format_version=FORMAT_VERSION,
        id=uuid.uuid4().hex[:12],
        format=format_of_the_parts(job, folder),
        rows=0,
        model=ModelRecord(source=job.model, revision=None, commit=None, digest=None),
        fingerprint={VERSION_KEY: VERSION},
        input=InputRecord(files=[], pieces=[], schema=input_schema),
    )
    with folder.errors_as(Refused):
        stored, is_taken = stored_plan(folder, job.overwrite)
        if is_taken and (stored is None or discarding.holds_results(folder, stored)):
            if stored and not job.overwrite:
                raise Refused(changes.refusal(folder.url, [f"the input had {stored.rows:,} rows and now has none"]))
            return dataclasses.replace(status(folder.url), message="The input has no rows, so these results are kept.")
        log.info("The input has no rows, so no model is loaded.")
        record = store_record(folder, record, is_taken, stored, job.overwrite)
        folder.replace(record.schema_name, SchemaRecord(arrow=columns).as_stored())
        seal = folder.make_seal(record.id)
        if folder.file:
            with storage.replacing(folder.fs, folder.file, staging=folder.root) as file:
                formats.write(
                    str(folder.file_format), [] if record.format == "jsonl" else [columns.empty_table()], file
                )
        folder.check_run(record.id)
        folder.mark_finished(seal)
        return summarise(folder, record, PartLog(folder, record.id, record.format), finished=True)


def _output_schema(job: Job, input_schema: pa.Schema) -> pa.Schema:
    """Return the output's columns, as far as they are known without a row."""
    if job.has_steps:
        return input_schema if "error" in input_schema.names else input_schema.append(pa.field("error", pa.string()))
    output = OutputColumns(make_recipe(job if input_schema else job.model_copy(update={"columns": None})), input_schema)
    own = output.schema([], is_final=True).empty_table()
    return pa.schema([*output.kept, *(output.nest.table(own) if output.nest else own).schema])
