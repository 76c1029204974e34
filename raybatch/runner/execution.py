"""One Ray Data execution over the rows that are still to do."""

import asyncio
import logging
import pickle
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import ray
import ray.cloudpickle
import ray.data
from ray.exceptions import GetTimeoutError, RayError

from raybatch import cluster, upstream
from raybatch.credentials import Credentials
from raybatch.engines.contract import EngineSpec
from raybatch.errors import JobFailed, describe
from raybatch.inputs.source import Source
from raybatch.output.positions import Bitmap
from raybatch.processor.ordering import PACKETS_PER_REPLICA, SORT_KEY, WINDOW_BYTES, Arranger
from raybatch.processor.recipe import Recipe
from raybatch.processor.replica import MAX_WORKER_LOSSES, Launch, Replica, on_replicas, pack, unpack
from raybatch.records import Item, flatten, restore
from raybatch.runner.inbox import Inbox
from raybatch.runner.reading import Reader, read_tasks

log = logging.getLogger(__name__)

DELIVERY_SECONDS = 0.25
_MAX_READERS = 16

Finisher = Callable[[Item], Item]


class WorkersLost(JobFailed):
    """Ray gave up on a process that kept dying. A new execution may fare better."""


class DeliveringReplica(Replica):
    def __init__(self, launch: Launch, finisher: Finisher, inbox: Any) -> None:
        super().__init__(launch)
        self._finisher, self._inbox = finisher, inbox
        self._finishing = threading.Lock()  # a hook need not be thread-safe
        inbox.announce_replica.remote()

    async def __call__(self, packets: pa.Table) -> pa.Table:
        items = restore(*unpack(packets))
        if self.is_successor:  # Ray sends it the whole of each packet that the lost replica had begun
            delivered = await self._inbox.delivered.remote(_positions(items))
            items = [item for item, is_delivered in zip(items, delivered, strict=True) if not is_delivered]
        answered: list[Item] = []
        answering = asyncio.ensure_future(self.answer(items, answered.append))
        while answered or not answering.done():
            await asyncio.wait([answering], timeout=DELIVERY_SECONDS)
            if ready := answered[:]:
                del answered[: len(ready)]
                await self._inbox.put.remote(_positions(ready), await asyncio.to_thread(self._finish, ready))
        answering.result()
        return pa.table({"rows": [len(items)]})

    def _finish(self, items: list[Item]) -> bytes:
        with self._finishing:
            return bytes(ray.cloudpickle.dumps(flatten(map(self._finisher, items))))


def _positions(items: list[Item]) -> Any:
    return np.array([item.position for item in items], np.int64)


class Execution:
    def __init__(self, source: Source, done: Bitmap, recipe: Recipe, engine: EngineSpec, finisher: Finisher) -> None:
        job = recipe.work
        tasks = read_tasks(source, done, job.order_window)
        rows = tasks[0].rows_left
        replicas = min(engine.demand.replicas, rows)
        smallest = max(1, min(job.batch_size, rows // (4 * replicas)))
        # With few rows, the first replica to start must leave the others their share.
        packets_each = min(PACKETS_PER_REPLICA, -(-rows // (smallest * replicas)))
        arranger = Arranger(job.order != "input", recipe.asks_once, job.order_window, replicas, smallest)
        reader = Reader(recipe.preparer, Credentials(), arranger)

        actor = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1, **cluster.on_this_node())(Inbox)
        self._inbox: Any = actor.remote(source.rows)
        options = {
            "batch_size": None,
            "batch_format": "pyarrow",
            "compute": ray.data.TaskPoolStrategy(size=min(_MAX_READERS, replicas + 1)),
            "num_cpus": 0,
            "max_retries": MAX_WORKER_LOSSES,
        }
        is_local = "://" not in source.files[0].url  # and so perhaps on the driver's disk alone
        reading = options | (cluster.on_this_node() if is_local else {})

        self._executor = upstream.Executor()

        def build() -> ray.data.Dataset:
            dataset = _configured(ray.data.from_arrow([pack(task) for task in tasks]))
            if job.order == "global":
                # An execution of its own, so that no GPU is held while it sorts.
                dataset = dataset.map_batches(reader.read_to_sort, **reading).sort(SORT_KEY)
                dataset.context.target_max_block_size = WINDOW_BYTES
                dataset = _configured(ray.data.from_arrow_refs(list(self._executor.blocks(dataset))))
                packets = dataset.map_batches(reader.pack_sorted, **options)
            else:
                packets = dataset.map_batches(reader.read, **reading)
            pool = (replicas, replicas)
            return on_replicas(
                packets, DeliveringReplica, engine, finisher, self._inbox, pool=pool, packets_each=packets_each
            )

        self.has_replica, self._starts_known = False, replicas
        self._error: BaseException | None = None
        self._request: Any = None
        self._thread = threading.Thread(target=self._drive, args=[build], daemon=True)
        self._thread.start()

    def _drive(self, build: Callable[[], ray.data.Dataset]) -> None:
        try:
            for _ in self._executor.blocks(build()):
                pass
        except BaseException as error:
            self._error = error

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    def take(self, timeout: float = 1) -> tuple[list[Item], int] | None:
        """The rows that have finished and their size in bytes, or None if the inbox has not answered yet."""
        self._request = self._request or self._inbox.take.remote(DELIVERY_SECONDS)
        try:
            deliveries, starts = ray.get(self._request, timeout=timeout)
        except GetTimeoutError:
            return None
        except RayError as error:
            raise WorkersLost(f"Ray has failed: {describe(error)}") from None
        self._request = None
        self.has_replica |= starts > 0
        if starts > self._starts_known:
            self._starts_known = starts
            log.warning("A replica was lost, and another takes its place.")
        return [item for each in deliveries for item in restore(pickle.loads(each))], sum(map(len, deliveries))

    def raise_any_error(self) -> None:
        if self._error is None:
            return
        # Ray wraps a worker's exception in its own, and keeps only the text of the cause.
        text = re.sub(r"\x1b\[[0-9;]*m", "", f"{self._error}\n{self._error.__cause__ or ''}")
        if causes := re.findall(r"raybatch\.errors\.JobFailed: (.+)", text):
            raise JobFailed(causes[-1])
        last_line = text.strip().splitlines()[-1] if text.strip() else ""
        raise WorkersLost(
            f"A worker kept dying or could not start ({type(self._error).__name__}: {last_line[:400]}). "
            "Its log is shown with --verbose."
        )

    def stop(self) -> None:
        def end() -> None:
            with suppress(Exception):  # Ray itself may be gone
                self._executor.stop()
                ray.kill(self._inbox)
            self._thread.join()  # Ray ends the whole process if a thread calls it after ray.shutdown

        cluster.briefly(end)


def _configured(dataset: ray.data.Dataset) -> ray.data.Dataset:
    context = dataset.context
    context.target_max_block_size = 1  # each packet leaves its task at once, as a block of its own
    context.enable_progress_bars = context.print_on_execution_start = False
    context.execution_no_progress_timeout_s = -1  # a queue for GPUs may take any time
    context.max_errored_blocks = 0
    context.execution_options.preserve_order = False
    return dataset
