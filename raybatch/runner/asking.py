"""The execution that sends the rows which are still to do through the engine."""

from functools import partial

import ray.data
from ray.actor import ActorHandle
from ray.data import Dataset, ExecutionResources

from raybatch.engines.contract import EngineSpec
from raybatch.pipeline.ordering import WINDOW_BYTES, Packer, shares
from raybatch.pipeline.replica import ReplicaPool
from raybatch.runner.bad_places import BadPlaces
from raybatch.runner.delivery import DeliveringReplica
from raybatch.runner.execution import Execution, configured
from raybatch.runner.ledger import Ledger
from raybatch.runner.plan import Plan
from raybatch.runner.reading import FilePipeline, read_tasks
from raybatch.runner.recall import Recall
from raybatch.runtime import cluster

_MAX_READERS = 16
_BYTES_AHEAD, _BYTES_AHEAD_EACH = 192 << 20, 192 << 20  # for the job, and for each replica
_BRIEF_ROWS = 1000


class Asking(Execution):
    def __init__(
        self,
        plan: Plan,
        ledger: Ledger,
        inboxes: ActorHandle,
        recall: Recall | None,
        engine: EngineSpec,
        bad: BadPlaces,
    ) -> None:
        super().__init__(ledger, inboxes)
        source, recipe, job, layout = plan.source, plan.recipe, plan.recipe.job, ledger.layout
        self.is_brief = bool(engine.start_warm) and ledger.rows - ledger.rows_done <= _BRIEF_ROWS
        most_replicas = 1 if self.is_brief else engine.demand.replicas
        readers = min(_MAX_READERS, most_replicas + 1)
        tasks = read_tasks(source, ledger.done, job.order_window, readers)
        rows = tasks[0].rows_left
        replicas = min(most_replicas, rows)
        row_bytes = sum(piece.size for piece in source.pieces) // source.rows
        smallest, packets_each, fair = shares(rows, row_bytes, replicas, job.batch_size, engine.most_running)
        packer = Packer(job.order, recipe.asks_once, job.order_window, replicas, smallest, fair=fair, rows=rows)

        options = {"compute": ray.data.TaskPoolStrategy(size=readers), "num_cpus": 0}
        reading = options | (cluster.on_this_node() if source.is_local else {})
        keys = recall.keys if recall else None
        self._pipeline = FilePipeline(recipe, packer, reading, options, self.inbox, layout, keys)

        has_a_good_row = ledger.rows_done > ledger.rows_failed
        is_on_trial = layout.columns.has_postprocess and job.max_error_rate != 1 and not has_a_good_row
        arguments = (partial(self._pipeline.finish, names=layout.columns.names), layout, self.inbox, is_on_trial)
        self._pool = ReplicaPool(
            bad.avoided_by(engine),
            (replicas, replicas),
            packets_each,
            DeliveringReplica,
            arguments,
            frozenset(bad.gpus),
            is_brief=self.is_brief,
        )
        if not self.is_brief:
            self._starts_known = replicas
        self.start(recall.numbered(tasks) if recall else tasks)

    def _dataset(self, tasks: Dataset) -> Dataset:
        dataset = self._pipeline.run(tasks, self._pool, self._sort_now)
        # Left alone, the readers would run ahead until half of the object store is full.
        ahead = _BYTES_AHEAD + self._pool.sizes[0] * _BYTES_AHEAD_EACH
        dataset.context.execution_options.resource_limits = ExecutionResources.for_limits(object_store_memory=ahead)
        return dataset

    def _sort_now(self, rows: Dataset) -> Dataset:
        """In an execution of its own, so that no GPU is held meanwhile."""
        rows.context.target_max_block_size = WINDOW_BYTES
        return configured(ray.data.from_arrow_refs(list(self._executor.blocks(rows))))
