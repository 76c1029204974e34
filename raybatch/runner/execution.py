"""One Ray Data execution over the rows that are still to do."""

import logging
import pickle
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import ray
import ray.data
from ray.data import ExecutionResources
from ray.exceptions import GetTimeoutError, RayError

from raybatch import upstream
from raybatch.engines.contract import EngineSpec
from raybatch.errors import JobFailed, describe, failure_within
from raybatch.inputs.source import Source
from raybatch.output.finished import Finished
from raybatch.output.positions import Bitmap
from raybatch.pipeline.ordering import PACKETS_PER_REPLICA, WINDOW_BYTES, Arranger, shares
from raybatch.pipeline.recipe import Recipe
from raybatch.pipeline.replica import MAX_WORKER_LOSSES, on_replicas, pack
from raybatch.pipeline.sorting import SORT_KEY
from raybatch.runner.delivery import DELIVERY_SECONDS, DeliveringReplica
from raybatch.runner.inbox import Inbox, calls_at_once
from raybatch.runner.layout import Layout
from raybatch.runner.reading import Reader, read_tasks
from raybatch.runtime import cluster
from raybatch.runtime.credentials import Credentials

log = logging.getLogger(__name__)

_MAX_READERS = 16
_BYTES_AHEAD, _BYTES_AHEAD_EACH = 192 << 20, 192 << 20  # for the job, and for each replica


class WorkersLost(JobFailed):
    """Ray gave up on a process that kept dying. A new execution may fare better."""


class Execution:
    def __init__(
        self,
        source: Source,
        done: Bitmap,
        recipe: Recipe,
        engine: EngineSpec,
        layout: Layout,
        is_on_trial: bool = False,
    ) -> None:
        job = recipe.work
        readers = min(_MAX_READERS, engine.demand.replicas + 1)
        tasks = read_tasks(source, done, job.order_window, readers)
        rows = tasks[0].rows_left
        replicas = min(engine.demand.replicas, rows)
        row_bytes = sum(piece.size for piece in source.pieces) // source.rows
        smallest, packets_each, fair = shares(rows, row_bytes, replicas, job.batch_size, engine.most_running)
        arranger = Arranger(job.order != "input", recipe.asks_once, job.order_window, replicas, smallest, fair=fair)

        actor = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1, **cluster.on_this_node())(Inbox)
        self._inbox: Any = actor.options(max_concurrency=calls_at_once(replicas * packets_each)).remote(source.rows)
        reader = Reader(recipe.preparer, Credentials(), arranger, layout.is_jsonl, recipe.before, self._inbox)
        options = {
            "batch_size": None,
            "batch_format": "pyarrow",
            "compute": ray.data.TaskPoolStrategy(size=readers),
            "num_cpus": 0,
            "max_retries": MAX_WORKER_LOSSES,
        }
        is_local = "://" not in source.files[0].url  # and so perhaps on the driver's disk alone
        reading = options | (cluster.on_this_node() if is_local else {})

        self._executor = upstream.Executor()

        def build() -> ray.data.Dataset:
            dataset = _configured(ray.data.from_blocks([pack(task) for task in tasks]))
            if job.order == "global":
                # An execution of its own, so that no GPU is held while it sorts.
                dataset = dataset.map_batches(reader.read_to_sort, **reading).sort(SORT_KEY)
                dataset.context.target_max_block_size = WINDOW_BYTES
                dataset = _configured(ray.data.from_arrow_refs(list(self._executor.blocks(dataset))))
                packets = dataset.map_batches(partial(reader.pack_sorted, rows), **options)
            else:
                packets = dataset.map_batches(reader.read, **reading)
            # Left alone, the readers would run ahead until half of the object store is full.
            ahead = _BYTES_AHEAD + replicas * _BYTES_AHEAD_EACH
            packets.context.execution_options.resource_limits = ExecutionResources.for_limits(object_store_memory=ahead)
            pool = (replicas, replicas)
            given = (recipe.finisher(layout.names), layout, self._inbox, recipe.after, is_on_trial)
            return on_replicas(packets, DeliveringReplica, engine, *given, pool=pool, packets_each=packets_each)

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

    def take(self, timeout: float = 1) -> tuple[list[Finished], int] | None:
        """The rows that have finished and their size in bytes, or None if the inbox has not answered yet."""
        self._request = self._request or self._inbox.news.remote(DELIVERY_SECONDS)
        try:
            deliveries, starts, notices = ray.get(self._request, timeout=timeout)
        except GetTimeoutError:
            return None
        except RayError as error:
            raise WorkersLost(f"Ray has failed: {describe(error)}") from None
        self._request = None
        for line in notices:
            log.warning("%s", line)
        self.has_replica |= starts > 0
        if starts > self._starts_known:
            self._starts_known = starts
            log.warning("A replica was lost, and another takes its place.")
        return list(map(pickle.loads, deliveries)), sum(map(len, deliveries))

    def raise_any_error(self) -> None:
        if self._error is None:
            return
        text = re.sub(r"\x1b\[[0-9;]*m", "", f"{self._error}\n{self._error.__cause__ or ''}")
        if failure := failure_within(text):
            raise failure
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
    upstream.let_tasks_run_ahead(context, PACKETS_PER_REPLICA)
    context.enable_progress_bars = context.print_on_execution_start = False
    context.execution_no_progress_timeout_s = -1  # a queue for GPUs may take any time
    context.max_errored_blocks = 0
    context.execution_options.preserve_order = False
    return dataset
