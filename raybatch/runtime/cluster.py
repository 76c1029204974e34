"""The Ray that a job runs on: joining or starting it, and whether the job's replicas fit."""

import logging
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import ray
import tenacity

from raybatch import upstream
from raybatch.errors import Refused, describe
from raybatch.runtime import leftovers
from raybatch.runtime.console import Shared

log = logging.getLogger(__name__)

_STARTS = 3
_Started = TypeVar("_Started")


@dataclass(frozen=True)
class Demand:
    replicas: int
    gpus_each: float
    one_node: bool = True  # whether a replica's GPUs must share a node

    @property
    def billed_units(self) -> float:
        """What a price for an hour applies to: the GPUs or, where there are none, the replicas."""
        return self.replicas * (self.gpus_each or 1)


@Shared
@contextmanager
def connected(verbose: bool) -> Iterator[None]:
    """Use the Ray that this process has, else the cluster that it runs in, else a new local one."""
    if ray.is_initialized():
        yield
        return
    # Ray's processes die with the thread that started them, and this one may end before another's job does.
    with ThreadPoolExecutor(1) as keeper, ExitStack() as afterwards:
        is_main = threading.current_thread() is threading.main_thread()
        of_others = upstream.own_raylets()
        _start(verbose) if is_main else keeper.submit(_start, verbose).result()
        try:
            for raylet in upstream.own_raylets() - of_others:
                worker_flag = upstream.starting_worker_flag(ray.get_runtime_context().get_node_id())
                afterwards.enter_context(leftovers.ended_afterwards(raylet, worker_flag))
            with nullcontext() if verbose else upstream.without_worker_errors():
                yield
        finally:
            ray.shutdown()


def _start(verbose: bool) -> None:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    loggers = [logging.getLogger(name) for name in ("ray", "ray.data")]
    levels = [each.level for each in loggers]
    try:
        with upstream.without_api_server():
            starting(ray.init, log_to_driver=verbose, logging_level=logging.INFO if verbose else logging.CRITICAL)
    except Refused:
        raise
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise Refused(f"Cannot reach Ray: {describe(error)}") from None
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)  # `console.messages` keeps Ray quiet, and only for as long as a job runs


def starting(start: Callable[..., _Started], **options: Any) -> _Started:
    """Call what starts a Ray node, and again if the machine was too slow for it."""

    def clear_away(state: tenacity.RetryCallState) -> None:
        if error := state.outcome and state.outcome.exception():
            upstream.end_half_started_node(error)

    def give_up(state: tenacity.RetryCallState) -> None:
        raise Refused(
            f"Ray timed out in each of {_STARTS} starts. This machine may be too busy, or short of memory. "
            "The cause is in raylet.err, among Ray's logs (usually in /tmp/ray/session_latest/logs)."
        )

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(upstream.is_late_start),
        stop=tenacity.stop_after_attempt(_STARTS),
        after=clear_away,
        before_sleep=lambda _: log.warning("Ray timed out as it started. Trying again."),
        retry_error_callback=give_up,
    )
    return retrying(start, **options)


def briefly(clean_up: Callable[[], object]) -> None:
    """For work at the end, when the same signal may have taken Ray down and a call to it would wait a minute."""

    def attempt() -> None:
        with suppress(Exception):
            clean_up()

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(10)


def on_this_node() -> dict[str, Any]:
    """Options that keep a task or an actor beside the driver."""
    return {"label_selector": {"ray.io/node-id": ray.get_runtime_context().get_node_id()}}


def _nodes() -> list[dict[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def gpu_count() -> int:
    return int(sum(node.get("GPU", 0) for node in _nodes()))


def can_grow() -> bool:
    ask = ray.remote(num_cpus=0, resources={upstream.HEAD_NODE_RESOURCE: 0.001})(upstream.head_has_autoscaler)
    return bool(ray.get(ask.remote()))


def hardware() -> dict[str, Any]:
    nodes = _nodes()
    kinds: Counter[str] = Counter()
    for node in nodes:
        for name in node:
            if name.startswith("accelerator_type:"):
                kinds[name.partition(":")[2]] += int(node.get("GPU", 0))
    return {
        "nodes": len(nodes),
        "cpus": int(sum(node.get("CPU", 0) for node in nodes)),
        "gpus": gpu_count(),
        "gpu_kinds": dict(kinds),
        "memory_bytes": int(sum(node.get("memory", 0) for node in nodes)),
    }


def check_room(demand: Demand) -> None:
    """Refuse replicas that a fixed cluster can never hold, and say what a growing one must add."""
    if not demand.gpus_each:
        return
    per_node = [node.get("GPU", 0) for node in _nodes()]
    room = sum(gpus // demand.gpus_each for gpus in per_node) if demand.one_node else sum(per_node) // demand.gpus_each
    if room >= demand.replicas:
        return
    needed = demand.replicas * demand.gpus_each
    shortage = (
        f"The job needs {needed:g} GPU(s), {demand.replicas} replica(s) x {demand.gpus_each:g} each, "
        f"and the cluster has {sum(per_node):g}"
    )
    if needed <= sum(per_node):
        shortage += f", at most {max(per_node):g} on a node, while a replica's GPUs must share a node"
    if not can_grow():
        raise Refused(f"{shortage}. Lower concurrency or tensor_parallel_size, or add GPUs.")
    log.warning("%s. Waiting for the autoscaler to add them.", shortage)
