"""The rows of a run that are in its cache: finding them before any engine starts, and finishing them without one.

The rows that take a proxy's label are finished in the same way.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import ray

from raybatch.cache.entries import restore
from raybatch.cache.index_join import requests_table
from raybatch.cache.keys import KeyMaker
from raybatch.cache.lookup import Cache, CachedResults, Lookup
from raybatch.datatypes import Item, chunked, size_of_item
from raybatch.inputs.passthrough import Projection
from raybatch.inputs.source import Source
from raybatch.job.fields import WINDOW_ROWS
from raybatch.output.positions import Bitmap
from raybatch.output.request_log import KEPT_PROMPTS
from raybatch.pipeline import row_processing
from raybatch.pipeline.batch import pack, unpack
from raybatch.pipeline.resolved_job import ResolvedJob
from raybatch.runner.batch_stream import BatchStream, task_options
from raybatch.runner.checkpoint import Checkpoint
from raybatch.runner.reading import FilePipeline, ReadTask, items_of, read_tasks, with_header
from raybatch.runner.worker_reports import Finisher, Report, in_chunks
from raybatch.runtime.parallel import local_tasks
from raybatch.tasks import Task
from raybatch.user_code.pickling import UserCode

_READ_BYTES = 1 << 20
_WAIT_SECONDS = 0.1

_Keyed = tuple[pa.Table, list[int]]  # a read task's requests, and the positions of its rows that have failed


def _one_by_one(calls: list[Callable[[], _Keyed]]) -> Iterator[_Keyed]:
    return (call() for call in calls)


def look_up_input(
    cache: Cache,
    resolved: ResolvedJob,
    source: Source,
    done: Bitmap,
    folder: str,
    run: Callable[[list[Callable[[], _Keyed]]], Iterable[_Keyed]] = _one_by_one,
) -> Lookup:
    """Make the key of every row, and look up those that are not done. The others count among the equal requests."""
    tasks = read_tasks(source, Bitmap(source.rows), WINDOW_ROWS, local_tasks())
    projection = Projection(resolved.columns_read(), pa.schema([]))
    calls = [partial(_keys_of, task, resolved.task, resolved.preprocess, cache.keys, projection) for task in tasks]
    failed = Bitmap(source.rows)

    def requests() -> Iterator[pa.Table]:
        for table, failed_positions in run(list(calls)):
            failed.add(np.array(failed_positions, np.int64))
            is_wanted = ~done.has(table["position"].to_numpy())
            yield table.drop_columns("is_wanted").append_column("is_wanted", [is_wanted])

    found = cache.look_up(requests(), source.rows, folder)
    found.needs_no_engine |= failed
    return found


def _keys_of(read: ReadTask, task: Task, preprocess: UserCode | None, keys: KeyMaker, projection: Projection) -> _Keyed:
    failed: list[int] = []

    def noting_failures(items: Iterable[Item]) -> Iterator[Item]:
        for item in items:
            if item.error:
                failed.append(item.position)
            yield item

    prepared = row_processing.prepare_rows(task, preprocess, items_of(read, projection=projection))
    return requests_table(keys.given_to(noting_failures(prepared)), keys), failed


@dataclass
class CachedRowReader:
    """Reads rows that need no engine in a Ray Data task, and yields their output rows as reports."""

    pipeline: FilePipeline
    answer: Callable[[list[Item]], None]  # gives a result to each of these rows that it has one for
    finisher: Finisher
    retries_failed: bool  # whether a row that fails with that result is left for the engine

    def reports(self, block: pa.Table) -> Iterator[pa.Table]:
        """Yield a read task's output rows, each block of which holds one Report."""
        prepared = self.pipeline.prepare(self.pipeline.read(block)).items
        for number, items in enumerate(in_chunks(self._answered(prepared))):
            for item in () if number else items[:KEPT_PROMPTS]:
                if item.request:
                    item.request.is_shown = True
            may_be_asked = {item.position for item in items if item.request} if self.retries_failed else set()
            items, prompts = self.finisher.postprocess(items)
            if items := [item for item in items if not (item.error and item.position in may_be_asked)]:
                report = Report(prompts=prompts)
                report.add_results(self.finisher.output_schema.finished(items))
                yield with_header(pack(report), rank=0, positions=[])

    def _answered(self, items: Iterable[Item]) -> Iterator[Item]:
        """Yield the rows that get a result or have an error."""
        for chunk in chunked(items, size_of_item, _READ_BYTES):
            self.answer(chunk)
            yield from (item for item in chunk if item.result or item.error)


def answer_from_the_cache(results: CachedResults, items: list[Item]) -> None:
    """Give each row its cached result, unless its request has changed since the look-up."""
    results.attach_to(items, [item.position for item in items])
    for item in items:
        if item.stored:
            restore(item)


class CachedRowFinisher:
    """Adds the cached rows to the checkpoint. The driver runs this as it runs a Scheduler, which has the same calls."""

    ready_replicas = ()

    def __init__(
        self, tasks: list[ReadTask], reader: CachedRowReader, checkpoint: Checkpoint, inspect: Callable[[Report], None]
    ) -> None:
        options = task_options(local_tasks(), is_local=True)  # the results lie on the driver's disk
        self.batches = BatchStream(tasks, lambda dataset: dataset.map_batches(reader.reports, **options))
        self._checkpoint = checkpoint
        self._inspect = inspect

    @property
    def is_finished(self) -> bool:
        return self.batches.is_finished

    def step(self) -> None:
        self.batches.raise_if_failed()
        if batch := self.batches.next_ready(_WAIT_SECONDS):
            report: Report = unpack(ray.get(batch.block))
            self._inspect(report)
            self._checkpoint.add(report.results, report.result_bytes)

    def drain(self, seconds: float) -> None:
        """Do nothing, since these answers stay in the cache."""

    def stop(self) -> Iterable[Report]:
        return ()
