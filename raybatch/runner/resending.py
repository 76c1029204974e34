"""The reader for several replicas. Its last task rereads the rows that wait behind a slow or lost one (claims.py)."""

import itertools
import pickle
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import ray

from raybatch.pipeline.packets import BlockRows, pack, unpack, with_duplicates
from raybatch.records import Item
from raybatch.runner.reading import FilePipeline

RESENDING = None  # in the place of a ReadTask


class ResendingPipeline(FilePipeline):
    """That task ends once every row has been begun, since only then does Ray Data release idle replicas.

    A loaded model's are not released, so there it stays `to_the_end`.
    """

    def __init__(self, *arguments: Any, to_the_end: bool) -> None:
        super().__init__(*arguments)
        self._to_the_end = to_the_end

    def _packet(self, batch: BlockRows, items: list[Item]) -> pa.Table:
        self._inbox.note_sent.remote(np.array([item.position for item in with_duplicates(items)]))
        return super()._packet(batch, items)

    def _read_and_order(self, block: pa.Table) -> Iterator[pa.Table]:
        yield from self._resent() if unpack(block) is RESENDING else super()._read_and_order(block)

    def _order_sorted(self, block: pa.Table) -> Iterator[pa.Table]:
        yield from self._resent() if block.num_columns == 1 else super()._order_sorted(block)

    def _resent(self) -> Iterator[pa.Table]:
        for turn in itertools.count():
            if (tasks := ray.get(self._inbox.resent.remote(turn, self._to_the_end))) is None:
                return
            for task in pickle.loads(tasks):
                yield from super()._read_and_order(pack(task))
