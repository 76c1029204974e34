"""The way of a row. Start reading here.

    read -> prepare -> order -> answer -> finish
    ------ Ray Data tasks -----  replicas

A row is an `Item` (records.py) all the way. Two subclasses say where rows come from, and where they go:

- processor.py reads the blocks of a user's dataset, and finishes its rows in one more stage of that dataset.
- runner/reading.py reads files. Its replicas finish their own rows (runner/delivery.py), and the driver commits them
  (runner/ledger.py).

A row whose answer is in the cache skips the engine: runner/recall.py and pipeline/recalling.py.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import pyarrow as pa
from ray.data import Dataset

from raybatch.cache.keys import Keys
from raybatch.pipeline import rows, sorting
from raybatch.pipeline.names import Names
from raybatch.pipeline.ordering import Packer
from raybatch.pipeline.packets import BlockRows
from raybatch.pipeline.recipe import Recipe
from raybatch.pipeline.replica import MAX_WORKER_LOSSES, ReplicaPool
from raybatch.records import Fields, Item

Stage = Callable[[Dataset], Dataset]
TASK_OPTIONS = {"batch_size": None, "batch_format": "pyarrow", "max_retries": MAX_WORKER_LOSSES}


class Pipeline(ABC):
    """Each worker gets a copy. `reading` and `ordering` are Ray's options for the tasks that do so."""

    def __init__(self, recipe: Recipe, packer: Packer, reading: Fields, ordering: Fields, keys: Keys | None) -> None:
        self.keys = keys
        self.task, self._preprocess, self._postprocess = recipe.task, recipe.preprocess, recipe.postprocess
        self._packer, self._reading, self._ordering = packer, TASK_OPTIONS | reading, TASK_OPTIONS | ordering

    def run(self, blocks: Dataset, replicas: ReplicaPool, after_sort: Stage = lambda dataset: dataset) -> Dataset:
        """Stages 1 to 4, as a lazy dataset."""
        if self._packer.sorts_everything:
            keyed = blocks.map_batches(self._read_for_sorting, **self._reading)
            packets = after_sort(keyed.sort(sorting.KEY)).map_batches(self._order_sorted, **self._ordering)
        else:
            packets = blocks.map_batches(self._read_and_order, **self._reading)
        return self.answer(packets, replicas)

    @abstractmethod
    def read(self, block: pa.Table) -> BlockRows:
        """1. The rows that a block holds or stands for. Each has a position, and one that is unreadable an error."""

    def prepare(self, batch: BlockRows) -> BlockRows:
        """2. preprocess, and then the task, give each row its request (tasks/). With a cache, it also gets a key."""
        step = partial(rows.prepare_row, self.task, self._preprocess)
        batch.items = rows.map_safely(step, self._preprocess, batch.items)
        if self.keys:
            batch.items = self.keys.with_seeds(self.keys.given_to(batch.items))
        return batch

    def order(self, batch: BlockRows) -> Iterator[pa.Table]:
        """3. Identical requests become one, and those that share a prefix go into one packet (ordering.py)."""
        for items in self._packer.packets(batch.items, batch.rows_left, batch.window_rows):
            yield self._packet(batch, items)

    def _packet(self, batch: BlockRows, items: list[Item]) -> pa.Table:
        return batch.packet(items)

    def answer(self, packets: Dataset, replicas: ReplicaPool) -> Dataset:
        """4. Each packet goes to one replica (replica.py), whose engine gives each request a result (engines/)."""
        return replicas.answer(packets)

    def finish(self, items: Iterable[Item], names: Names) -> list[Item]:
        """5. The task, and then postprocess, turn each result into the row's output (columns.py has its types).

        `DatasetPipeline.finish_block` calls this for a processor, and `DeliveringReplica._finish` for the runner.
        """
        step = partial(rows.finish_row, self.task, self._postprocess, names)
        return list(rows.map_safely(step, self._postprocess, items))

    def _read_and_order(self, block: pa.Table) -> Iterator[pa.Table]:
        yield from self.order(self.prepare(self.read(block)))

    # Under --order global, Ray Data sorts all the prepared rows before any is packed.

    def _read_for_sorting(self, block: pa.Table) -> Iterator[pa.Table]:
        yield from sorting.with_keys(self.prepare(self.read(block)))

    def _order_sorted(self, block: pa.Table) -> Iterator[pa.Table]:
        if block.num_rows:
            yield from self.order(sorting.batch_of(block, self._packer.rows_left_at(block.num_rows)))
