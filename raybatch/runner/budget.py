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
from raybatch.runner.meter import Meter, Spending
from raybatch.runtime import cluster
from raybatch.runtime.progress import money

_DELIVERY_PATIENCE_SECONDS = 10  # for answers that are paid for, whose replica may have been lost


class Budget:
    """Stops an attempt at max_cost. `earlier` is what the job's other attempts, and its other steps, have spent."""

    def __init__(self, job: Job, attempt: Attempt, earlier: float) -> None:
        assert job.max_cost is not None
        self._most = job.max_cost
        self._prices = job.token_prices
        self._hour_price = job.gpu_hour_price or 0
        self._needs_usage = bool(job.endpoint)
        self._attempt = attempt
        self._earlier = earlier
        self._spending = Spending()
        self._waiting_since: float | None = None  # for the last results, once no request is in flight
        self._failure: RaybatchError | None = None
        self._meter: ActorHandle | None = None
        self._is_closed = threading.Event()
        self._recorder = threading.Thread(target=self._record, daemon=True)

    @property
    def usage(self) -> Usage:
        return self._spending.usage

    @property
    def _left_for_tokens(self) -> float:
        return self._most - self._earlier - self._hour_price * self._attempt.billed_hours

    @property
    def is_used_up(self) -> bool:
        return self._left_for_tokens <= self.usage.cost(self._prices)

    def meter(self) -> ActorHandle | None:
        """Return the actor that limits the requests, or None if only time has a price."""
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
        spending = ray.get(self._meter.read.remote(self._left_for_tokens, self.usage))
        if spending.usage != self.usage:
            self._attempt.update(**spending.usage._asdict())
        self._spending = spending

    def must_stop(self, delivered: Usage) -> bool:
        """True once the budget is used up, and the answers that are paid for have reached the driver."""
        if self._failure:
            raise self._failure
        if not self._meter:
            return self.is_used_up
        spending = self._spending
        if not (spending.is_idle and (spending.is_stopping or (self._hour_price and self.is_used_up))):
            return False
        self._waiting_since = self._waiting_since or time.monotonic()
        has_all = all(got >= paid for got, paid in zip(delivered, self.usage, strict=True))
        return has_all or time.monotonic() - self._waiting_since > _DELIVERY_PATIENCE_SECONDS

    def expect_more_results(self) -> None:
        """Keep waiting, since a replica holds answers. postprocess may be slow."""
        self._waiting_since = None

    def why(self, done: str) -> RaybatchError:
        if self._spending.lacks_usage:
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
