"""Reads a job of steps in format version 1, which stored all its rows as a table before each step and after the last.

To go on with such a job, its answers are copied into the journal. No new job uses this module.
"""

import hashlib
import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import pyarrow as pa

from raybatch import storage
from raybatch.cache.entries import encode_value
from raybatch.datatypes import Fields
from raybatch.errors import JobFailed
from raybatch.inputs.arrow_rows import RowConverter
from raybatch.output.folder import OutputFolder, StepsFolder
from raybatch.output.journal import Entry
from raybatch.output.metadata import RunRecord, StepRecord, StepsRecord, TableRecord
from raybatch.output.part_log import PartLog
from raybatch.steps.own_run import committed_results, entry_of
from raybatch.steps.step import RESERVED_PREFIX, Step
from raybatch.steps.walk import DROPPED, KEPT_ELEMENTS, Outcome, split_sort_key
from raybatch.tasks.step_context import CONVERSATION, SORT_KEY

_IS_ASKED = f"{RESERVED_PREFIX}is asked"
_FAILED_AT = f"{RESERVED_PREFIX}failed at"


def _rounds(folder: StepsFolder, record: StepsRecord) -> list[list[TableRecord]]:
    """Return each round's tables. The first round has the input's rows, and each later one the failed rows."""
    by_step = [folder.tables_of(index) for index in range(len(record.steps) + 1)]
    return [list(filter(None, tables)) for tables in itertools.zip_longest(*by_step)]


def step_records(folder: StepsFolder, record: StepsRecord) -> list[StepRecord]:
    """Return the records of the steps that have begun, with what their tables and runs say of them."""
    found = []
    for index, step in enumerate(record.steps):
        if tables := folder.tables_of(index):
            known: Fields = {"fingerprint": tables[0].fingerprint, "pinned": tables[0].model}
            if run := next(filter(None, (folder.run_of(table).plan() for table in tables)), None):
                known |= {"adapters": run.adapters, "lora": run.job.get("lora")}
                known |= {"seeds_by_request": run.seeds_by_request}
                known |= {"first_sample": sum(table.asked for table in tables)}
            found.append(step.model_copy(update=known))
    return found


def is_written(output: OutputFolder, plan: RunRecord, retries_failed: bool) -> bool:
    """True if the output has all its rows, and none of them is to be asked again."""
    assert plan.steps
    rounds = _rounds(StepsFolder(output, plan.steps.id), plan.steps)
    if plan.steps.written_round != len(rounds) - 1 or (retries_failed and rounds[-1][-1].may_be_retried):
        return False
    return PartLog(output, plan.id, plan.format).load().totals()["rows_done"] == plan.rows


def answers(folder: StepsFolder, record: StepsRecord, steps: Sequence[Step]) -> Iterator[Entry]:
    """Yield the journal's entries for all that these first steps of the job have answered, oldest first."""
    for tables in _rounds(folder, record):
        index = len(tables) - 1
        asked: list[str] = []
        for rows in _read(folder, tables[-1]):
            for step in steps[:index]:
                yield from _results_in(rows, step, steps)
            if index < len(steps):
                asked += rows[SORT_KEY].filter(rows[_IS_ASKED]).to_pylist()
        # A promise of agreement holds only for a whole run.
        run = folder.run_of(tables[-1])
        if asked and (plan := run.plan()) and (run.is_finished() or not plan.has_agreement):
            done, _ = PartLog(run, plan.id, plan.format).load().done_and_failed(plan.rows)
            for position, values in zip(done.positions().tolist(), committed_results(run), strict=True):
                yield entry_of(steps[index], asked[position], values, values.pop(CONVERSATION, None))


def dropped_rows(folder: StepsFolder, record: StepsRecord, steps: Sequence[Step], input_rows: int) -> Iterator[Entry]:
    """Yield the journal's entries that keep out the rows which a `where` has dropped, and whose answers are gone."""
    if not any(step.job.where for step in steps) or not (rounds := _rounds(folder, record)):
        return
    first, *retries = (tables[-1] for tables in rounds)
    left = _sort_keys(folder, first)
    for table in retries:  # each of which takes the place of the rows that had failed
        left = heapq.merge((each for each in left if not each[1]), _sort_keys(folder, table))
    groups = itertools.groupby((split_sort_key(key) for key, _ in left), lambda pair: pair[0])
    following = 0
    for position, own in itertools.chain(groups, [(input_rows, iter(()))]):
        for gone in range(following, position):
            if steps[0].for_each:
                yield gone, KEPT_ELEMENTS, encode_value([])
            else:
                yield gone, steps[0].id, Outcome(DROPPED).encoded()
        following = position + 1
        kept = defaultdict[str, set[int]](set)
        for _, path in own:
            while path:
                path, _, number = path.rpartition(".")
                kept[path].add(int(number))
        yield from ((position, KEPT_ELEMENTS + path, encode_value(sorted(each))) for path, each in kept.items())


def _sort_keys(folder: StepsFolder, table: TableRecord) -> Iterator[tuple[str, bool]]:
    """Yield the sort key of each row of a table, and whether a retry would take that row."""
    for rows in _read(folder, table):
        yield from zip(rows[SORT_KEY].to_pylist(), rows[_FAILED_AT].is_valid().to_pylist(), strict=True)


def _results_in(rows: pa.Table, step: Step, steps: Sequence[Step]) -> Iterator[Entry]:
    """Yield a step's results in a table, once for all the elements that later steps have made of a row."""
    depth = sum(bool(each.for_each) for each in steps[: step.index + 1])
    sort_keys = [".".join(key.split(".")[: depth + 1]) for key in rows[SORT_KEY].to_pylist()]
    firsts = [index for index, key in enumerate(sort_keys) if not index or key != sort_keys[index - 1]]
    results, conversation = (f"{RESERVED_PREFIX}{kind} {step.index}" for kind in ("results", "conversation"))
    chosen = rows.select([name for name in (results, conversation) if name in rows.column_names])
    chosen = chosen.take(pa.array(firsts, pa.int64()))
    for index, row in zip(firsts, RowConverter(chosen.schema).rows(chosen), strict=True):
        if row[results]:
            yield entry_of(step, sort_keys[index], row[results], row.get(conversation))


def _read(folder: StepsFolder, record: TableRecord) -> Iterator[pa.Table]:
    """Yield a stored table, file by file, and check each file's digest."""
    for number, digest in enumerate(record.digests):
        name = (record.folder, "rows", f"{number}.arrows")
        try:
            data = storage.read(folder.folder.fs, folder.path(*name))
        except FileNotFoundError:
            data = b""
        if hashlib.sha256(data).hexdigest()[:32] != digest:
            raise JobFailed(
                f"{folder.url(*name)} is missing, or not as raybatch wrote it. If another driver is at work here, "
                "run again once it has ended. Otherwise restore it, or start again with --overwrite."
            )
        yield pa.ipc.open_stream(data).read_all()
