"""Overwrites a stored run with a new one, and removes what the old one has left.

The write of the new plan.json decides it. The new run's parts go on from the old one's numbers, so what is left of
the old run never counts, and an old driver that is still alive collides with the new one at the same number.
"""

import json
from collections import Counter
from contextlib import suppress

from raybatch import storage
from raybatch.output.folder import RECORDS, REPLACEMENTS, Damaged, Folder
from raybatch.output.parts import PartLog, checked_name, number_in
from raybatch.output.prompts import prompts_name
from raybatch.output.records import AttemptRecord, RunRecord
from raybatch.output.seen import seen_name
from raybatch.output.steps import StepFolder, others_than


def holds_results(folder: Folder, plan: RunRecord) -> bool:
    """True if the run has committed any result.

    An empty listing is not enough to say no, so each part that may be there is asked for by name.
    """
    if not plan.rows:
        return False
    if plan.steps and any(has_answers(run) for run in StepFolder(folder, plan.steps.id).runs()):
        return True
    first = plan.first_part
    if any(number >= first for number in folder.part_sizes()):
        return True
    numbers = {first, *map(number_in, folder.record_names(f"parts/{plan.id}"))}
    paths = [folder.part_path(number, plan.format) for number in numbers] + [folder.file] * bool(folder.file)
    return any((storage.look(folder.fs, str(path)) or {}).get("size") for path in paths)


def has_answers(folder: Folder) -> bool:
    """True if a step's run has any row that did not fail."""
    plan = folder.plan()
    totals = PartLog(folder, plan.id, plan.format).load(thorough=False).totals() if plan else Counter()
    return totals["rows_done"] > totals["rows_failed"]


def remove_prompts(folder: Folder, plan: RunRecord) -> None:
    """Remove the prompts that were kept for the run's report. A finished output may be read-only, and has none."""
    if folder.read_bytes(name := prompts_name(plan.id)) is not None:
        folder.remove(name)


def supersede(folder: Folder, replaced: RunRecord | None, record: RunRecord, with_results: bool) -> None:
    """Store `record` as the output's plan, in the place of `replaced`, which is None if it is damaged or lost.

    Only `with_results` may a run that has results be replaced. Raises FileExistsError if another driver has meanwhile
    stored a plan, or results that may not be overwritten.
    """
    old = folder.read_bytes("plan.json")
    if replaced and old is not None and json.loads(old)["id"] != replaced.id:
        raise FileExistsError
    record.first_part = replaced.first_part if replaced else 0
    if with_results:
        folder.break_seals(record.id)
        record.first_part = max([record.first_part, *(number + 1 for number in folder.part_sizes())])
    elif replaced and holds_results(folder, replaced):
        raise FileExistsError
    if folder.file and replaced and not replaced.rows:  # any other single file stays until the new one replaces it
        storage.remove(folder.fs, folder.file)
    if old is None:
        folder.create("plan.json", record.as_stored())
    else:
        folder.swap("plan.json", old, record.as_stored())
    if with_results:
        folder.break_seals(record.id)  # a marker staged later is never used: its driver sees the new plan


def sweep(folder: Folder, plan: RunRecord | None) -> None:
    """Remove what the runs before this one have left. Any driver may do so, at any time."""
    if not (plan and plan.is_a_successor):
        return
    parts = [folder.part_path(number, kind) for number, kind in folder.part_files() if number < plan.first_part]
    # A record of a higher number may yet show that a part which comes late is not this run's.
    records = [name for name in folder.record_names("parts") if number_in(name) < plan.first_part]
    own = (plan.schema_name, checked_name(plan.id), prompts_name(plan.id), seen_name(plan.id))
    for name in storage.list_files(folder.fs, folder.path(RECORDS), recursive=False):
        if name.startswith(("schema", "checked", "prompts", "seen")) and name not in own:
            records.append(name)
    for name in folder.record_names("attempts"):
        with suppress(Damaged):
            attempt = folder.read(name, AttemptRecord)
            records += [name] if attempt and not attempt.is_of(plan) else []
    records += others_than(folder, plan.steps.id if plan.steps else "")
    replacements = _obsolete_replacements(folder, plan)
    if parts or records or replacements:
        folder.check_run(plan.id)  # after the listings, so that they hold nothing of a later run
    if parts:
        folder.break_seals(plan.id)
    for path in (*parts, *(folder.path(RECORDS, name) for name in records)):
        storage.remove(folder.fs, path)
    for path in replacements:
        storage.remove_folder(folder.fs, path)


def _obsolete_replacements(folder: Folder, plan: RunRecord) -> set[str]:
    """Return the folders of replacements that have been copied, or whose output has been overwritten."""
    names = storage.list_files(folder.fs, folder.path(RECORDS, REPLACEMENTS))
    found = {folder.path(RECORDS, REPLACEMENTS, name.partition("/")[0]) for name in names if "/" in name}
    found.discard(folder.replacement_of(plan).root)
    if (source := folder.built_in(plan)) and source.root in found and source.is_finished():
        found.discard(source.root)
    return found
