"""One Ray Data execution over the rows that are still to do."""

import logging
import pickle
import re
import threading
from contextlib import suppress
from functools import partial

import ray
import ray.data
from ray.data import Dataset, ExecutionResources
from ray.exceptions import GetTimeoutError, RayError

from raybatch import upstream
from raybatch.engines.contract import EngineSpec
from raybatch.errors import JobFailed, describe, failure_within
from raybatch.output.finished import Finished
from raybatch.pipeline.ordering import PACKETS_PER_REPLICA, WINDOW_BYTES, Packer, shares
from raybatch.pipeline.packets import pack
from raybatch.pipeline.replica import ReplicaPool
from raybatch.pipeline.roster import Place
from raybatch.runner.bad_places import BadPlaces
from raybatch.runner.delivery import DELIVERY_SECONDS, DeliveringReplica
from raybatch.runner.inbox import Inbox, News, calls_at_once
from raybatch.runner.ledger import Ledger
from raybatch.runner.plan import Plan
from raybatch.runner.reading import FilePipeline, ReadTask, read_tasks
from raybatch.runtime import cluster

log = logging.getLogger(__name__)

_MAX_READERS = 16
_BYTES_AHEAD, _BYTES_AHEAD_EACH = 192 << 20, 192 << 20  # for the job, and for each replica


class WorkersLost(JobFailed):
    """Ray gave up on a process that kept dying. A new execution may fare better."""


class EnginesFailed(JobFailed):
    """For good, where they were. Elsewhere they may fare better."""

    def __init__(self, message: str, places: set[Place]) -> None:
        super().__init__(message)
        self.places = places


class Execution:
    def __init__(self, plan: Plan, ledger: Ledger, engine: EngineSpec, bad: BadPlaces) -> None:
        source, recipe, job, layout = plan.source, plan.recipe, plan.recipe.job, ledger.layout
        readers = min(_MAX_READERS, engine.demand.replicas + 1)
        tasks = read_tasks(source, ledger.done, job.order_window, readers)
        rows = tasks[0].rows_left
        replicas = min(engine.demand.replicas, rows)
        row_bytes = sum(piece.size for piece in source.pieces) // source.rows
        smallest, packets_each, fair = shares(rows, row_bytes, replicas, job.batch_size, engine.most_running)
        packer = Packer(job.order, recipe.asks_once, job.order_window, replicas, smallest, fair=fair, rows=rows)

        actor = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1, **cluster.on_this_node())(Inbox)
        self._inbox = actor.options(max_concurrency=calls_at_once(replicas * packets_each)).remote(source.rows)
        options = {"compute": ray.data.TaskPoolStrategy(size=readers), "num_cpus": 0}
        is_local = "://" not in source.files[0].url  # and so perhaps on the driver's disk alone
        reading = options | (cluster.on_this_node() if is_local else {})
        pipeline = FilePipeline(recipe, packer, reading, options, self._inbox, keeps_lines=layout.is_jsonl)

        has_a_good_row = ledger.rows_done > ledger.rows_failed
        is_on_trial = layout.columns.has_postprocess and job.max_error_rate != 1 and not has_a_good_row
        arguments = (partial(pipeline.finish, names=layout.columns.names), layout, self._inbox, is_on_trial)
        pool = ReplicaPool(
            bad.avoided_by(engine),
            (replicas, replicas),
            packets_each,
            DeliveringReplica,
            arguments,
            frozenset(bad.gpus),
        )

        self.has_replica, self._starts_known = False, replicas
        self._layout, self._has_told_schema = layout, layout.is_settled
        self._failures: dict[Place, str] = {}
        self._executor = upstream.Executor()
        self._error: BaseException | None = None
        self._request: ray.ObjectRef | None = None
        self._thread = threading.Thread(target=self._drive, args=[pipeline, tasks, pool], daemon=True)
        self._thread.start()

    def _drive(self, pipeline: FilePipeline, tasks: list[ReadTask], pool: ReplicaPool) -> None:
        try:
            dataset = pipeline.run(_configured(ray.data.from_blocks(list(map(pack, tasks)))), pool, self._sort_now)
            # Left alone, the readers would run ahead until half of the object store is full.
            ahead = _BYTES_AHEAD + pool.sizes[0] * _BYTES_AHEAD_EACH
            dataset.context.execution_options.resource_limits = ExecutionResources.for_limits(object_store_memory=ahead)
            for _ in self._executor.blocks(dataset):
                pass
        except BaseException as error:
            self._error = error

    def _sort_now(self, rows: Dataset) -> Dataset:
        """In an execution of its own, so that no GPU is held meanwhile."""
        rows.context.target_max_block_size = WINDOW_BYTES
        return _configured(ray.data.from_arrow_refs(list(self._executor.blocks(rows))))

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    def take(self, timeout: float = 1) -> tuple[list[Finished], int] | None:
        """The rows that have finished and their size in bytes, or None if the inbox has not answered yet."""
        if self._layout.is_settled and not self._has_told_schema:
            self._inbox.announce_schema.remote(self._layout.schema)
            self._has_told_schema = True
        self._request = self._request or self._inbox.news.remote(DELIVERY_SECONDS)
        try:
            news: News = ray.get(self._request, timeout=timeout)
        except GetTimeoutError:
            return None
        except RayError as error:
            raise WorkersLost(f"Ray has failed: {describe(error)}") from None
        self._request = None
        for logger, line in news.notices:
            logging.getLogger(logger).warning("%s", line)
        self._failures = news.failures
        self.has_replica |= news.starts > 0
        if news.starts > self._starts_known:
            self._starts_known = news.starts
            log.warning("A replica was lost, and another takes its place.")
        return list(map(pickle.loads, news.deliveries)), sum(map(len, news.deliveries))

    def raise_any_error(self) -> None:
        if self._error is None:
            return
        text = re.sub(r"\x1b\[[0-9;]*m", "", f"{self._error}\n{self._error.__cause__ or ''}")
        if failure := failure_within(text):
            is_of_a_place = str(failure).strip() in self._failures.values()
            raise EnginesFailed(str(failure), set(self._failures)) if is_of_a_place else failure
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


def _configured(dataset: Dataset) -> Dataset:
    context = dataset.context
    context.target_max_block_size = 1  # each packet leaves its task at once, as a block of its own
    upstream.let_tasks_run_ahead(context, PACKETS_PER_REPLICA)
    context.enable_progress_bars = context.print_on_execution_start = False
    context.execution_no_progress_timeout_s = -1  # a store may falter for long
    context.max_errored_blocks = 0
    context.execution_options.preserve_order = False
    return dataset
