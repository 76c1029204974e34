"""The scheduler's view of one replica: its assigned batches, its speed, and the calls to its actor."""

import math
import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
import ray
from ray.actor import ActorHandle
from ray.exceptions import RayError

from raybatch.errors import JobFailed, describe
from raybatch.output.positions import Positions
from raybatch.runner.batch_stream import Batch
from raybatch.runner.checkpoint import Checkpoint
from raybatch.runner.program_run import Answers
from raybatch.runner.replica_actor import ReplicaConfig
from raybatch.runner.worker_reports import Report

_MAX_QUEUED_ROWS = 30_000  # beyond the engine's slots
_THROUGHPUT_SECONDS = 60  # over which the throughput is averaged
_STALL_SECONDS = 3
_SILENCE_SECONDS = 30  # a working replica reports every second
_LAST_REPORT_SECONDS = 5


class ReplicaHandle:
    """One replica's part in one job. There is always one call under way, whose result is the next report."""

    def __init__(self, actor: ActorHandle, config: ReplicaConfig) -> None:
        self.actor = actor
        self._config = config
        self._join(previous_id=None)

    def _join(self, previous_id: str | None) -> None:
        self._id = uuid.uuid4().hex  # with which the actor ignores calls that were meant for an earlier process
        self.batches: list[Batch] = []  # each with only its unfinished rows
        self.rows = 0  # of those batches
        self._slots = 0  # of the engine, once it has started
        self.is_placed = False  # whether Ray has started the actor
        self._is_taking_back = False
        self._has_sent_schema = False
        self._has_sent_canary_passed = False
        self._max_running = 0
        self._recent_rows = 0.0
        self._recent_seconds = 0.0
        self._measured_at = self._progressed_at = self._heard_at = time.monotonic()
        self.pending_call: ray.ObjectRef = self.actor.join.remote(self._id, self._config, previous_id)

    def lost_batches(self) -> list[Batch]:
        """Return the unfinished batches, each with one more loss to its count."""
        return [replace(batch, losses=batch.losses + 1) for batch in self.batches]

    def rejoin(self) -> None:
        """Start again without any batch, as soon as the actor answers."""
        self.leave()
        self._join(previous_id=self._id)  # in case the process lives on, and the call to leave is lost too

    def leave(self) -> list[ray.ObjectRef]:
        """Cancel the job's work on this replica, and return the calls that may still bring answers."""
        if self._config.cost_limiter:
            self._config.cost_limiter.forget.remote(self._id)
        last_call = self.actor.leave.remote(self._id)
        return [self.pending_call, last_call] if self.is_ready else []

    @property
    def is_ready(self) -> bool:
        return self._slots > 0

    @property
    def is_silent(self) -> bool:
        return time.monotonic() - self._heard_at > _SILENCE_SECONDS

    @property
    def has_capacity(self) -> bool:
        """True if the replica is below its limits of batches and rows in flight."""
        return len(self.batches) < self._config.max_batches and self.unstarted_rows < _MAX_QUEUED_ROWS

    @property
    def has_free_slots(self) -> bool:
        return self.rows < self._slots

    @property
    def unstarted_rows(self) -> int:
        """The most rows that may be waiting for a slot in the engine."""
        return max(0, self.rows - self._slots)

    @property
    def throughput(self) -> float:
        """Rows a second, while the replica has had work."""
        return self._recent_rows / max(1, self._recent_seconds)

    @property
    def latency(self) -> float:
        """The seconds that a row spends in the engine, by Little's law."""
        return self._max_running / self.throughput

    @property
    def is_making_progress(self) -> bool:
        return time.monotonic() - self._progressed_at < max(_STALL_SECONDS, 2 * self.latency)

    def submit(self, batch: Batch, answers: Answers) -> None:
        if not self.batches:
            self._measured_at = time.monotonic()
        self._assign([*self.batches, batch])
        # Within a list, so that a batch which Ray has lost fails in the replica, and not as this call.
        self.actor.submit.remote(self._id, [batch.block], batch.positions, answers)

    def take_back(self, rows: int) -> None:
        """Ask for up to so many of the rows that have not started. A later report says which they are."""
        if rows and not self._is_taking_back:
            self._is_taking_back = True
            self.actor.take_back.remote(self._id, rows)

    def take_report(self) -> Report | None:
        """Return the result of the pending call, and ask for the next.

        Returns None if the actor has died, or has been restarted and no longer knows this job. Raises JobFailed if Ray
        cannot start it.
        """
        try:
            report: Report | None = ray.get(self.pending_call)
        except RayError as error:  # such as ActorDiedError or ActorUnavailableError
            if self.is_placed:
                return None
            # Ray tries `join` for as long as the actor may come back.
            cause = f"A replica kept dying or could not start ({describe(error, 400)})."
            raise JobFailed(f"{cause} Its log is shown with --verbose.") from None
        if report:
            self.is_placed = True
            self._heard_at = time.monotonic()
            self._is_taking_back = False
            self._slots = report.slots
            self.pending_call = self.actor.report.remote(self._id)
        return report

    def unassign(self, positions: Positions) -> list[Batch]:
        """Take these rows out of the replica's batches, and return them as batches."""
        if not len(positions):
            return []
        chosen = [(batch, np.isin(batch.positions, positions)) for batch in self.batches]
        self._assign([batch.where(~mask) for batch, mask in chosen])
        return [batch.where(mask) for batch, mask in chosen if mask.any()]

    def update(self, checkpoint: Checkpoint) -> None:
        """Drop the rows that the checkpoint has, and tell the replica what the job has learned from any replica."""
        before = self.rows
        self._assign([batch.where(~checkpoint.done.has(batch.positions)) for batch in self.batches])
        if before:
            self._measure(before - self.rows)
        if checkpoint.output_schema.is_settled and not self._has_sent_schema:
            self._has_sent_schema = True
            self.actor.set_schema.remote(self._id, checkpoint.output_schema.schema)
        if self._config.needs_canary and checkpoint.has_a_good_row and not self._has_sent_canary_passed:
            self._has_sent_canary_passed = True
            self.actor.pass_canary.remote(self._id)

    def _assign(self, batches: list[Batch]) -> None:
        self.batches = [batch for batch in batches if len(batch.positions)]
        self.rows = sum(len(batch.positions) for batch in self.batches)
        self._max_running = max(self._max_running, min(self.rows, self._slots))

    def _measure(self, finished_rows: int) -> None:
        """Add to the moving average of the throughput."""
        now = time.monotonic()
        elapsed = now - self._measured_at
        decay = math.exp(-elapsed / _THROUGHPUT_SECONDS)
        self._recent_rows = self._recent_rows * decay + finished_rows
        self._recent_seconds = self._recent_seconds * decay + elapsed
        self._measured_at = now
        if finished_rows:
            self._progressed_at = now


def wait_for_reports(replicas: list[ReplicaHandle], timeout: float) -> list[ReplicaHandle]:
    """Wait until a replica has reported or died, and return all that have."""
    by_call = {replica.pending_call: replica for replica in replicas}
    ray.wait(list(by_call), timeout=timeout)
    done, _ = ray.wait(list(by_call), num_returns=len(by_call), timeout=0)
    return [by_call[call] for call in done]


def last_reports(calls: list[ray.ObjectRef]) -> Iterator[Report]:
    """Yield the reports that the calls from `leave` bring within a few seconds."""
    done, _ = ray.wait(calls, num_returns=len(calls), timeout=_LAST_REPORT_SECONDS) if calls else ([], [])
    for call in done:
        with suppress(RayError):
            if report := ray.get(call):
                yield report
