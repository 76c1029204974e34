"""Ray Data reads, prepares and orders the rows that are still to do, and the driver takes them as batches."""

import os
import queue
import re
import threading
from collections.abc import Callable, Iterator, Sequence, Sized
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pyarrow as pa
import ray
import ray.data
import ray.experimental
from numpy.typing import NDArray
from ray.data import Dataset
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raybatch import private_apis
from raybatch.datatypes import Fields
from raybatch.errors import JobFailed, job_failure_in
from raybatch.inputs.source import Source
from raybatch.output.positions import Positions
from raybatch.pipeline.batch import pack
from raybatch.pipeline.ordering import BATCHES_PER_REPLICA, WINDOW_BYTES
from raybatch.pipeline.stages import TASK_OPTIONS
from raybatch.runner.reading import POSITIONS, RANK, ReadTask
from raybatch.runtime import cluster

_MAX_READERS = 16
_FEW_COLUMNS = 10
_READY_BATCHES_EACH = 8  # for each consumer, beyond which the readers are held back
_ENDING_SECONDS = 2
_POLL_SECONDS = 0.1


class ReadersLost(JobFailed):
    """Ray gave up on a task that kept dying. Reading the missing rows again may fare better."""


@dataclass(frozen=True, order=True)
class Batch:
    """A block in Ray's object store, and the rows of it that are meant."""

    rank: int  # the lowest goes first, since it is by its first rows that a bad run is stopped
    block: ray.ObjectRef = field(compare=False)
    positions: Positions = field(compare=False)  # without the rows that are merged into these
    losses: int = field(default=0, compare=False)  # of replicas, while they had it

    def where(self, mask: NDArray[np.bool_]) -> Self:
        return replace(self, positions=self.positions[mask])


class BatchStream:
    """Executes read tasks as a dataset, in a thread. `blocks_of` adds its stages, and `sort` may come before them."""

    def __init__(
        self,
        tasks: Sequence[ReadTask],
        blocks_of: Callable[[Dataset], Dataset],
        sort: Callable[[Dataset], Dataset] | None = None,
        consumers: int = 1,
    ) -> None:
        self._ready: queue.PriorityQueue[Batch] = queue.PriorityQueue()
        self._max_ready = consumers * _READY_BATCHES_EACH
        self._room = threading.Condition()
        self._error: JobFailed | None = None
        self._is_sorted = threading.Event()
        self._is_stopped = False
        if not sort:
            self._is_sorted.set()
        self._thread = threading.Thread(target=self._run, args=(tasks, blocks_of, sort), daemon=True)
        self._thread.start()

    def _run(
        self,
        tasks: Sequence[ReadTask],
        blocks_of: Callable[[Dataset], Dataset],
        sort: Callable[[Dataset], Dataset] | None,
    ) -> None:
        try:
            dataset = ray.data.from_blocks(list(map(pack, tasks)))
            if sort:
                dataset = ray.data.from_arrow_refs(list(self._execute(sort, dataset, WINDOW_BYTES)))
                self._is_sorted.set()
            # At a target of one byte, each batch leaves its task at once, as a block of its own.
            for block in self._execute(blocks_of, dataset, target_block_bytes=1):
                if header := header_of(block):
                    rank, positions = header
                    self._ready.put(Batch(rank, block, positions))
        except BaseException as error:
            self._error = _failure_of(error)

    def _execute(
        self, stage: Callable[[Dataset], Dataset], dataset: Dataset, target_block_bytes: int
    ) -> Iterator[ray.ObjectRef]:
        context = dataset.context
        context.target_max_block_size = target_block_bytes
        context.enable_progress_bars = False
        context.print_on_execution_start = False
        context.execution_no_progress_timeout_s = -1  # a store may falter for long
        context.max_errored_blocks = 0
        context.execution_options.preserve_order = False
        private_apis.let_tasks_run_ahead(context, BATCHES_PER_REPLICA)
        private_apis.control_execution(context, self._wait_for_room)
        for bundle in stage(dataset).iter_internal_ref_bundles():
            yield from bundle.block_refs

    def _wait_for_room(self, unread: Sized) -> None:
        """Block Ray Data's scheduler while enough batches wait. Its tasks then stop at their own limit."""
        with self._room:
            while not self._is_stopped and len(unread) + self._ready.qsize() >= self._max_ready:
                self._room.wait(_POLL_SECONDS)  # since an empty or sorted block leaves `unread` without a notification

    def next_ready(self, timeout: float = 0) -> Batch | None:
        """Return the earliest batch that is ready, or None."""
        try:
            return self._ready.get(timeout=timeout)
        except queue.Empty:
            return None
        finally:
            with self._room:
                self._room.notify()

    def wait_until_sorted(self, timeout: float) -> bool:
        self.raise_if_failed()
        return self._is_sorted.wait(timeout)

    @property
    def is_finished(self) -> bool:
        """True once there will be no more batches, which may be because of an error."""
        return not self._thread.is_alive() and self._ready.empty()

    def raise_if_failed(self, also_for_lost_readers: bool = False) -> None:
        """Raise the error that ended the stream. After lost readers, the batches so far are worth finishing first."""
        if self._error and (also_for_lost_readers or not isinstance(self._error, ReadersLost)):
            raise self._error

    def stop(self, is_complete: bool) -> None:
        """End the execution. One whose rows are all done ends by itself, which keeps Ray's workers warm."""
        with self._room:
            self._is_stopped = True
            self._room.notify()
        self._thread.join(_ENDING_SECONDS if is_complete else 0)
        # Ray ends the whole process if a thread calls it after ray.shutdown.
        while self._thread.is_alive():
            private_apis.stop_execution(self._thread)
            self._thread.join(_POLL_SECONDS)
        private_apis.stop_execution(self._thread)  # which lets go of the executor


def header_of(block: ray.ObjectRef) -> tuple[int, Positions] | None:
    """Return a batch's rank and positions. A block on another node is read there, and not copied to the driver."""
    nodes = ray.experimental.get_object_locations([block])[block]["node_ids"]
    if nodes and ray.get_runtime_context().get_node_id() not in nodes:
        read = _read_header_remotely.options(scheduling_strategy=NodeAffinitySchedulingStrategy(nodes[0], soft=True))
        header: tuple[int, Positions] | None = ray.get(read.remote(block))
        return header
    return _read_header(ray.get(block))


def _read_header(table: pa.Table) -> tuple[int, Positions] | None:
    if not len(table):  # as Ray Data gives for a task that yields nothing
        return None
    return table[RANK][0].as_py(), np.array(table[POSITIONS][0].values)


_read_header_remotely = ray.remote(num_cpus=0, max_retries=cluster.MAX_TASK_RETRIES)(_read_header)


def _failure_of(error: BaseException) -> JobFailed:
    text = re.sub(r"\x1b\[[0-9;]*m", "", f"{error}\n{error.__cause__ or ''}").strip()
    last_line = text.splitlines()[-1] if text else ""
    return job_failure_in(text) or ReadersLost(
        f"A worker kept dying or could not start ({type(error).__name__}: {last_line[:400]}). "
        "Its log is shown with --verbose."
    )


def max_readers(replicas: int) -> int:
    return min(_MAX_READERS, replicas + 1)


def reader_options(source: Source, has_preprocess: bool, replicas: int, needs_this_node: bool = False) -> Fields:
    """Return Ray's options for the tasks that read the input."""
    # One reader of narrow rows is as quick as a replica, and on two cores a second would only take that one's time.
    is_light = source.is_local and len(source.schema) <= _FEW_COLUMNS and not has_preprocess
    needs_only_one = is_light and replicas == 1 and (os.cpu_count() or 1) <= 2
    return task_options(1 if needs_only_one else max_readers(replicas), source.is_local or needs_this_node)


def task_options(tasks_at_once: int, is_local: bool) -> Fields:
    options = TASK_OPTIONS | {"compute": ray.data.TaskPoolStrategy(size=tasks_at_once), "num_cpus": 0}
    return options | (cluster.on_this_node() if is_local else {})
