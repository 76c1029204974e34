"""max_cost, as the driver keeps to it. What an attempt spends is in its record before much more is spent."""

import threading
import time
from contextlib import suppress

import ray
from ray.actor import ActorHandle

from raybatch.errors import AT_THE_BUDGET, JobFailed, Paused, RaybatchError, Refused, describe
from raybatch.job.fields import Job
from raybatch.output.attempts import Attempt
from raybatch.records import Usage
from raybatch.runner.meter import Meter, Reading
from raybatch.runtime import cluster
from raybatch.runtime.progress import money

_DELIVERY_PATIENCE_SECONDS = 10  # for answers that are paid for, whose replica may have been lost


class Budget:
    """`earlier` is what the job's other attempts, and its other steps, have spent."""

    def __init__(self, job: Job, attempt: Attempt, earlier: float) -> None:
        assert job.max_cost is not None
        self._most, self._prices, self._attempt, self._earlier = job.max_cost, job.token_prices, attempt, earlier
        self._hour_price, self._needs_usage = job.gpu_hour_price or 0, bool(job.endpoint)
        self._reading = Reading(Usage(), is_stopping=False, is_at_rest=True, is_delivering=False, lacks_usage=False)
        self._at_rest_since: float | None = None
        self._failure: RaybatchError | None = None
        self._meter: ActorHandle | None = None
        self._is_closed = threading.Event()
        self._recorder = threading.Thread(target=self._record, daemon=True)

    @property
    def usage(self) -> Usage:
        return self._reading.usage

    @property
    def _left_for_tokens(self) -> float:
        return self._most - self._earlier - self._hour_price * self._attempt.billed_hours

    @property
    def is_used_up(self) -> bool:
        return self._left_for_tokens <= self.usage.cost(self._prices)

    def meter(self) -> ActorHandle | None:
        """Time alone needs none."""
        if any(self._prices or ()) and not self._meter:
            kind = ray.remote(num_cpus=0, max_concurrency=100_000, **cluster.on_this_node())(Meter)
            self._meter = kind.remote(self._prices, self._left_for_tokens, self._most, self._needs_usage)
            self._recorder.start()
        return self._meter

    def _record(self) -> None:
        assert self._meter
        try:
            while not self._is_closed.is_set():
                self._read()
        except Exception as error:
            self._failure = JobFailed(f"Cannot keep count for max_cost: {describe(error)}")

    def _read(self) -> None:
        assert self._meter
        reading = ray.get(self._meter.read.remote(self._left_for_tokens, self.usage))
        if reading.usage != self.usage:
            self._attempt.update(**reading.usage._asdict())
        self._reading = reading

    def must_stop(self, delivered: Usage) -> bool:
        """Only once the answers that are paid for have reached the driver."""
        if self._failure:
            raise self._failure
        if not self._meter:
            return self.is_used_up
        reading = self._reading
        if not (reading.is_at_rest and (reading.is_stopping or (self._hour_price and self.is_used_up))):
            return False
        if reading.is_delivering or not self._at_rest_since:  # postprocess may be slow
            self._at_rest_since = time.monotonic()
        has_all = all(got >= paid for got, paid in zip(delivered, self.usage, strict=True))
        return has_all or time.monotonic() - self._at_rest_since > _DELIVERY_PATIENCE_SECONDS

    def why(self, done: str) -> RaybatchError:
        if self._reading.lacks_usage:
            kind = JobFailed if self.usage.prompt_tokens else Refused
            return kind("max_cost cannot be honoured: an answer came without its usage, so its cost is unknown.")
        spent = self._most - self._left_for_tokens + self.usage.cost(self._prices)
        return Paused(
            f"Paused{done}: the job has cost {money(spent)}, and max_cost is {money(self._most)}. "
            "Run it again with a higher --max-cost, and without --overwrite, to go on.",
            AT_THE_BUDGET,
        )

    def close(self) -> None:
        self._is_closed.set()
        if meter := self._meter:

            def end() -> None:
                with suppress(Exception):  # Ray itself may be gone
                    meter.close.remote()
                    self._recorder.join()
                    self._read()
                    ray.kill(meter)

            cluster.briefly(end)
