"""The stages that turn input rows into batches. They run in Ray Data tasks, for a run and for a processor alike.

    read -> prepare -> order -> answer -> finish
    ------ Ray Data tasks -----  replicas

A row is an `Item` (datatypes.py) all the way. Two subclasses say where rows come from:

- runner/reading.py reads files. runner/scheduler.py sends their batches to a pool's replicas, which also finish them.
- processor.py reads the blocks of a user's dataset, and answers and finishes them in two more stages of that dataset.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import pyarrow as pa
from ray.data import Dataset

from raybatch.cache.keys import KeyMaker
from raybatch.datatypes import Fields, Item
from raybatch.pipeline import global_sort
from raybatch.pipeline.batch import RowStream
from raybatch.pipeline.ordering import BatchBuilder
from raybatch.pipeline.resolved_job import ResolvedJob
from raybatch.runtime.cluster import MAX_TASK_RETRIES

TASK_OPTIONS = {"batch_size": None, "batch_format": "pyarrow", "max_retries": MAX_TASK_RETRIES}


class Pipeline(ABC):
    """Turns input blocks into batches. `reading` and `ordering` are Ray's options for the tasks that do so."""

    def __init__(
        self, resolved: ResolvedJob, builder: BatchBuilder, reading: Fields, ordering: Fields, keys: KeyMaker | None
    ) -> None:
        self.task = resolved.task
        self._preprocess = resolved.preprocess
        self._prepare_rows = resolved.row_preparer()
        self._keys = keys
        self._builder = builder
        self._reading = TASK_OPTIONS | reading
        self._ordering = TASK_OPTIONS | ordering

    def sort(self, blocks: Dataset) -> Dataset:
        """Read, prepare and sort all the rows. Under --order global, this comes before `batches`."""
        return blocks.map_batches(self._read_for_sorting, **self._reading).sort(global_sort.KEY)

    def batches(self, blocks: Dataset) -> Dataset:
        """Return a lazy dataset in which each row is one batch."""
        if self._builder.sorts_everything:
            return blocks.map_batches(self._order_sorted, **self._ordering)
        return blocks.map_batches(self._read_and_order, **self._reading)

    @abstractmethod
    def read(self, block: pa.Table) -> RowStream:
        """Return the rows that a block holds or stands for. Each has a position, and an unreadable one an error."""

    def prepare(self, stream: RowStream) -> RowStream:
        """Give each row its request, by preprocess and then the task (tasks/). With a cache, it also gets a key."""
        stream.items = self._prepare_rows(stream.items)
        if self._keys:
            stream.items = self._keys.with_seeds(self._keys.given_to(stream.items))
        return stream

    def order(self, stream: RowStream) -> Iterator[pa.Table]:
        """Merge identical requests, and put those that share a prefix into one batch (ordering.py)."""
        for number, items in enumerate(self._builder.batches(stream.items, stream.rows_left, stream.window_rows)):
            yield self._block_of(stream, number, items)

    def _block_of(self, stream: RowStream, number: int, items: list[Item]) -> pa.Table:
        return stream.batch_of(items)

    def _read_and_order(self, block: pa.Table) -> Iterator[pa.Table]:
        yield from self.order(self.prepare(self.read(block)))

    def _read_for_sorting(self, block: pa.Table) -> Iterator[pa.Table]:
        yield from global_sort.with_keys(self.prepare(self.read(block)))

    def _order_sorted(self, block: pa.Table) -> Iterator[pa.Table]:
        if block.num_rows:
            yield from self.order(global_sort.stream_of(block, self._builder.rows_left_at(block.num_rows)))
