"""Replacing a complete output, which stays as it is until the new one is complete too.

The replacement is an ordinary run in a hidden folder of the output. Its own `_SUCCESS` decides that it takes the
output's place. From then on any driver copies it there, so a kill during the copy loses nothing.
"""

import posixpath
from concurrent.futures import ThreadPoolExecutor

from raybatch import storage
from raybatch.errors import JobFailed, Refused
from raybatch.output import overwriting
from raybatch.output.folder import RECORDS_FOLDER, Damaged, OutputFolder
from raybatch.output.metadata import PartRecord, RunRecord
from raybatch.output.part_log import PartLog
from raybatch.output.status import shown_as_running
from raybatch.runner.finalizing import CopiedRows, finalize
from raybatch.runner.plan import stored_plan

_COPY_THREADS = 4  # each holds one part in memory
_NOT_COPIED = ("plan.json", "schema", "parts/", "checked-", "seal-", "probe-")


def folder_for_overwrite(output: OutputFolder) -> OutputFolder:
    """Return where a run with `overwrite` writes: beside a complete output, and otherwise in the output itself."""
    plan, is_taken = stored_plan(output, overwrite=True)
    return output.replacement_of(plan) if is_taken and _is_complete(output, plan) else output


def check_overwrite(folder: OutputFolder) -> None:
    """Refuse if another driver has completed what this one is about to overwrite."""
    output = OutputFolder(folder.url)
    if folder_for_overwrite(output).root != folder.root or (folder.root != output.root and folder.is_finished()):
        raise Refused(f"Another driver has just finished a job in {output.url}. Run again to replace that.")


def _is_complete(output: OutputFolder, plan: RunRecord | None) -> bool:
    """Whether the output has every row. It has no `_SUCCESS` while failed rows are retried."""
    if plan is None or not plan.rows:
        return plan is None  # nothing is known of a run whose plan is damaged
    if storage.is_file(output.fs, output.file or output.path("_SUCCESS")):
        return True
    try:
        return PartLog(output, plan.id, plan.format).load(verify_hashes=False).totals()["rows_done"] == plan.rows
    except Damaged:
        return True


def install(output: OutputFolder) -> None:
    """Put a finished replacement in the output's place, if there is one."""
    with output.errors_as(Refused):
        plan = output.readable_plan()
        candidates = filter(None, [output.replacement_of(plan), output.built_in(plan)])
        finished = next((each for each in candidates if each.readable_plan() and each.is_finished()), None)
    if finished:
        with storage.job_retries(), output.errors_as():
            _move(finished, output, plan)


def _move(source: OutputFolder, output: OutputFolder, old: RunRecord | None) -> None:
    """Copy a finished replacement into the output, finalize that, and remove the replacement."""
    if (staged := source.plan()) is None:
        raise _lost_race(output)
    parts = _checked_parts(source, staged)
    record = old if old and old.id == staged.id else _take_over(output, old, staged, source)
    with shown_as_running(output, record):
        overwriting.remove_superseded_files(output, record)
        if not output.is_finished():
            _copy_records(source, staged, output, record)
            _copy_parts(parts, staged, output, record)
        finalize(CopiedRows(PartLog(output, record.id, record.format), record.rows))
    source.mark_unfinished()  # so that the next line removes it
    overwriting.remove_superseded_files(output, record)


def _checked_parts(source: OutputFolder, staged: RunRecord) -> PartLog:
    """Load the replacement's parts. One that has lost any is unfinished again, and the old output is not touched."""
    try:
        parts = PartLog(source, staged.id, staged.format).load()
        if parts.totals()["rows_done"] < staged.rows:
            raise Damaged(f"The replacement of {source.url} has lost a part. A rerun does its rows again.")
    except Damaged:
        source.mark_unfinished()
        raise
    return parts


def _take_over(output: OutputFolder, old: RunRecord | None, staged: RunRecord, source: OutputFolder) -> RunRecord:
    """Store the replacement's plan as the output's, and return it."""
    record = staged.model_copy(update={"replaces": posixpath.basename(source.root)})
    try:
        overwriting.supersede_run(output, old, record, with_results=True)
    except FileExistsError:
        raise _lost_race(output) from None
    return record


def _copy_records(source: OutputFolder, staged: RunRecord, output: OutputFolder, record: RunRecord) -> None:
    """Copy the replacement's schema, attempts and other records to the output."""

    def copy(name: str) -> None:
        if (data := source.read_bytes(name)) is not None:
            target = record.schema_name if name == staged.schema_name else name
            storage.replace(output.fs, output.path(RECORDS_FOLDER, target), data)

    listed = storage.list_files(source.fs, source.path(RECORDS_FOLDER))
    names = [name for name in listed if not (name.startswith(_NOT_COPIED) or storage.TEMPORARY_PREFIX in name)]
    with ThreadPoolExecutor(_COPY_THREADS) as pool:
        list(pool.map(copy, [staged.schema_name, *names]))


def _copy_parts(parts: PartLog, staged: RunRecord, output: OutputFolder, record: RunRecord) -> None:
    """Commit each part that the output lacks, under a number that follows those of the old run."""
    copies = PartLog(output, record.id, record.format).load()

    def copy(part: PartRecord) -> None:
        number = part.number - staged.first_part + record.first_part
        if number not in copies.parts:
            copies.adopt(part.model_copy(update={"number": number}), parts.read(part.number))

    with ThreadPoolExecutor(_COPY_THREADS) as pool:
        list(pool.map(copy, parts.parts.values()))
    copies.store_hashes()


def _lost_race(output: OutputFolder) -> JobFailed:
    return JobFailed(f"Another driver is replacing {output.url}, so this one has stopped.")
