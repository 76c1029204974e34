"""Sends batches to replicas, and adds their results to the checkpoint. Start reading here.

    BatchStream  --batch-->  replica  --report-->  Checkpoint
    (Ray Data)               (a Ray actor)         (committed by driver.py)

A batch is assigned to one replica until the checkpoint has all of its rows. So no row is lost with a replica, and no
row is asked twice unless the replica that had started it is gone.
"""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterable

import ray

from raybatch.errors import JobFailed
from raybatch.pipeline.replica import GpuLocation
from raybatch.runner.batch_stream import Batch, BatchStream
from raybatch.runner.checkpoint import Checkpoint
from raybatch.runner.pool import ReplicaPool
from raybatch.runner.replica_actor import ReplicaConfig
from raybatch.runner.replica_handle import ReplicaHandle
from raybatch.runner.worker_reports import Report
from raybatch.runtime.cluster import MAX_WORKER_LOSSES

log = logging.getLogger(__name__)

_WAIT_SECONDS = 0.5
_WAIT_SECONDS_WITH_CAPACITY = 0.02  # a new batch does not end the wait for reports
_SLOW = 0.5  # of the fastest replica's throughput


class Scheduler:
    """Runs a stream of batches on a pool. `inspect` sees each report before the checkpoint does."""

    def __init__(
        self,
        batches: BatchStream,
        pool: ReplicaPool,
        config: ReplicaConfig,
        checkpoint: Checkpoint,
        inspect: Callable[[Report], None],
    ) -> None:
        self._batches = batches
        self._pool = pool
        self._config = config
        self._checkpoint = checkpoint
        self._inspect = inspect
        self._replicas: list[ReplicaHandle] = []
        self._requeued: deque[Batch] = deque()
        self._bad_gpus: list[GpuLocation] = []
        self._losses_without_progress = 0

    @property
    def ready_replicas(self) -> list[ReplicaHandle]:
        """The replicas whose engine has started. The others wait for a GPU, load the model or restart."""
        return [replica for replica in self._replicas if replica.is_ready]

    @property
    def is_finished(self) -> bool:
        return self._all_are_dispatched and not any(replica.batches for replica in self._replicas)

    @property
    def _all_are_dispatched(self) -> bool:
        return self._batches.is_finished and not self._requeued

    def step(self) -> None:
        """Give out work, and then wait briefly for reports. The driver calls this in a loop."""
        if not self._replicas:
            if not self._batches.wait_until_sorted(_WAIT_SECONDS):  # so that no GPU is held during a sort
                return
            self._replicas = [ReplicaHandle(actor, self._config) for actor in self._pool.actors(self._config.replicas)]
        stragglers = self._stragglers()
        for replica in stragglers:
            replica.take_back(replica.unstarted_rows)
        eligible = [replica for replica in self.ready_replicas if replica not in stragglers]
        self._dispatch(eligible)
        self._rebalance(eligible)
        self._release_idle_replicas()

        expects_a_batch = not self._batches.is_finished and any(replica.has_capacity for replica in eligible)
        for replica in self._reporting(_WAIT_SECONDS_WITH_CAPACITY if expects_a_batch else _WAIT_SECONDS):
            if (report := replica.take_report()) is None:
                self._on_loss(replica)
                continue
            self._on_report(replica, report)
            if report.failure:
                self._on_failure(replica, report.failure, report.failed_at)

    def _dispatch(self, replicas: list[ReplicaHandle]) -> None:
        """Give each batch to the least loaded replica that has capacity. A slow replica thus gets fewer."""
        self._batches.raise_if_failed()
        while available := [replica for replica in replicas if replica.has_capacity]:
            batch = self._requeued.popleft() if self._requeued else self._batches.next_ready()
            if batch is None:
                return
            min(available, key=lambda replica: replica.rows).submit(batch)

    def _reporting(self, timeout: float) -> list[ReplicaHandle]:
        """Wait until a replica has reported or died, and return all that have."""
        by_call = {replica.pending_call: replica for replica in self._replicas}
        ray.wait(list(by_call), timeout=timeout)
        done, _ = ray.wait(list(by_call), num_returns=len(by_call), timeout=0)
        return [by_call[call] for call in done]

    def _on_report(self, replica: ReplicaHandle, report: Report) -> None:
        """Add a replica's results to the checkpoint, and requeue the rows that it has handed back."""
        self._inspect(report)
        if report.results:
            self._checkpoint.add(report.results, report.result_bytes)
            self._losses_without_progress = 0
        self._requeued += replica.unassign(report.returned)
        replica.unassign(report.unreadable)  # the driver reads these rows from the input again
        replica.update(self._checkpoint)

    def _on_loss(self, replica: ReplicaHandle) -> None:
        """Requeue the unfinished rows of a replica that has died. Ray restarts its actor, on any node with room."""
        self._losses_without_progress += 1
        if self._losses_without_progress > MAX_WORKER_LOSSES * len(self._replicas):
            raise JobFailed("A worker kept dying, with no row done in between. Its log is shown with --verbose.")
        log.warning("A replica was lost, and another takes its place.")
        self._requeued += replica.batches
        replica.rejoin()

    def _on_failure(self, replica: ReplicaHandle, cause: str, location: GpuLocation | None) -> None:
        """End the job, unless the cause may be the replica's GPU or node and there is another.

        The failed replica gets no more work. Its actor stays, which keeps any replacement off that GPU.
        """
        if location is None:
            raise JobFailed(cause)
        self._requeued += replica.batches
        self._remove(replica)
        self._bad_gpus.append(location)
        if actor := self._pool.add_replacement(self._bad_gpus):
            self._replicas.append(ReplicaHandle(actor, self._config))
        if not (self._replicas and self._pool.has_room_without(self._bad_gpus)):
            raise JobFailed(cause)
        log.warning("%s\nGoing on without %s.", cause, location)

    def _rebalance(self, replicas: list[ReplicaHandle]) -> None:
        """Take unstarted rows back from the busiest replicas, for engines that have free slots and no batch to get."""
        by_load = sorted(replicas, key=lambda replica: replica.rows)
        takers = [replica for replica in by_load if replica.has_capacity and replica.has_free_slots]
        for taker, donor in zip(takers, reversed(by_load), strict=False):
            # A smaller difference is not worth parting rows that share a prefix.
            if donor.rows > 2 * taker.rows:
                donor.take_back(min(donor.unstarted_rows, math.ceil((donor.rows - taker.rows) / 2)))

    def _stragglers(self) -> list[ReplicaHandle]:
        """Return the slow replicas that would finish a new row later than the others would finish the job."""
        ready = self.ready_replicas
        fastest = max(ready, key=lambda replica: replica.throughput, default=None)
        if not (fastest and fastest.throughput and fastest.is_making_progress):
            return []
        rows_left = self._checkpoint.rows - self._checkpoint.rows_done
        seconds_left = rows_left / sum(replica.throughput for replica in ready)
        slow = (replica for replica in ready if 0 < replica.throughput < _SLOW * fastest.throughput)
        return [replica for replica in slow if replica.latency > seconds_left]

    def _release_idle_replicas(self) -> None:
        """Free the GPUs of the replicas without work, once every remaining row is in an engine."""
        if self._pool.is_shared or self.is_finished or not self._all_are_dispatched:
            return
        if not any(replica.unstarted_rows for replica in self._replicas):
            for replica in [replica for replica in self._replicas if not replica.batches]:
                self._remove(replica)
                self._pool.release(replica.actor)

    def _remove(self, replica: ReplicaHandle) -> None:
        self._replicas.remove(replica)
        replica.leave()

    def drain(self, seconds: float) -> None:
        """Collect the results that are on their way, and give out no more work."""
        deadline = time.monotonic() + seconds
        while self._replicas and (left := deadline - time.monotonic()) > 0:
            for replica in self._reporting(left):
                if (report := replica.take_report()) is None:
                    return
                self._on_report(replica, report)

    def stop(self) -> Iterable[Report]:
        """Take this job off its replicas, and yield their last reports, for the answers that the cache lacks."""
        calls = [call for replica in self._replicas for call in replica.leave()]
        return ReplicaHandle.reports_of(calls)
