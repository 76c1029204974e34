"""The Ray that a job runs on: joining or starting it, and what hardware it has."""

import gc
import logging
import os
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import TypeVar

import ray
import tenacity

from raybatch import private_apis, storage
from raybatch.datatypes import Fields
from raybatch.errors import JobFailed, Refused, refusing
from raybatch.runtime import orphan_processes
from raybatch.runtime.console import SharedContext
from raybatch.runtime.credentials import Credentials

log = logging.getLogger(__name__)

NODE_LABEL = "ray.io/node-id"
MAX_TASK_RETRIES = 5  # after its worker has died. Ray Data would retry for ever
_STARTS = 3
_Started = TypeVar("_Started")
_is_own = threading.Event()  # while this process has a Ray that `connected` has started


@SharedContext
@contextmanager
def connected(verbose: bool) -> Iterator[None]:
    """Use the Ray that this process has, else the cluster that it runs in, else a new local one."""
    if ray.is_initialized():
        yield
        return
    # Ray's processes die with the thread that started them, and this one may end before another's job does.
    with ThreadPoolExecutor(1) as owner_thread, ExitStack() as afterwards:
        is_main = threading.current_thread() is threading.main_thread()
        earlier_raylets = private_apis.own_raylets()
        _start(verbose) if is_main else owner_thread.submit(_start, verbose).result()
        try:
            for raylet in private_apis.own_raylets() - earlier_raylets:
                _is_own.set()
                afterwards.callback(_is_own.clear)
                afterwards.enter_context(orphan_processes.killed_on_exit(raylet, private_apis.RAYLET_PID_VARIABLE))
            if len(_nodes()) == 1 and not can_grow():  # then those actors would only take time from the engine
                afterwards.enter_context(private_apis.without_data_helpers())
            with nullcontext() if verbose else private_apis.without_worker_errors():
                yield
        finally:
            ray.shutdown()


def _start(verbose: bool) -> None:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    loggers = [logging.getLogger(name) for name in ("ray", "ray.data")]
    levels = [each.level for each in loggers]
    try:
        with (
            refusing("Cannot reach Ray", ConnectionError, RuntimeError, ValueError),
            private_apis.without_reporting(keeps_logs=verbose),
            private_apis.joining_promptly(),
        ):
            starting(ray.init, log_to_driver=verbose, logging_level=logging.INFO if verbose else logging.CRITICAL)
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)  # `console.messages` keeps Ray quiet, and only for as long as a job runs


def starting(start: Callable[..., _Started], **options: object) -> _Started:
    """Call what starts a Ray node, and again if the machine was too slow for it."""

    def clean_up(state: tenacity.RetryCallState) -> None:
        if error := state.outcome and state.outcome.exception():
            private_apis.end_half_started_node(error)

    def give_up(state: tenacity.RetryCallState) -> None:
        raise Refused(
            f"Ray timed out in each of {_STARTS} starts. This machine may be too busy, or short of memory. "
            "The cause is in raylet.err, among Ray's logs (usually in /tmp/ray/session_latest/logs)."
        )

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(private_apis.is_late_start),
        stop=tenacity.stop_after_attempt(_STARTS),
        after=clean_up,
        before_sleep=lambda _: log.warning("Ray timed out as it started. Trying again."),
        retry_error_callback=give_up,
    )
    return retrying(start, **options)


def briefly(clean_up: Callable[[], object]) -> None:
    """Run a clean-up for at most 10 s, and ignore its errors.

    The signal that ends a job may have taken Ray down too, and a call to it would then wait a minute.
    """

    def attempt() -> None:
        with suppress(Exception):
            clean_up()

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(10)


def set_up_worker(credentials: Credentials) -> None:
    """Prepare one of raybatch's own workers for a job."""
    credentials.apply()
    gc.set_threshold(100_000)  # at Python's default, scanning rows for cycles takes nearly half of a worker's time


def on_this_node() -> Fields:
    """Options that keep a task or an actor beside the driver."""
    return {"label_selector": {NODE_LABEL: ray.get_runtime_context().get_node_id()}}


def _nodes() -> list[dict[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def gpus_per_node(without: Collection[str] = ()) -> list[float]:
    """Return the GPUs of each live node, apart from the nodes whose ids are in `without`."""
    return [node["Resources"].get("GPU", 0) for node in ray.nodes() if node["Alive"] and node["NodeID"] not in without]


def gpu_count() -> int:
    return int(sum(gpus_per_node()))


def cores_for_one_of(workers: int) -> int:
    """Return the cores of this node for one of so many CPU workers, which are spread over all nodes."""
    if not ray.is_initialized():
        return max(1, (os.cpu_count() or 1) // workers)
    nodes = {node["NodeID"]: node["Resources"].get("CPU", 1) for node in ray.nodes() if node["Alive"]}
    cores = min(os.cpu_count() or 1, int(nodes[ray.get_runtime_context().get_node_id()]))
    return max(1, cores // -(-workers // len(nodes)))


def cores_for_each_gpu() -> int:
    """Return this node's cores divided by its GPUs, as Ray counts both, and so within a pod's limits."""
    if not ray.is_initialized():
        return 1
    here = ray.get_runtime_context().get_node_id()
    resources = next(node["Resources"] for node in ray.nodes() if node["NodeID"] == here)
    return max(1, int(resources.get("CPU", 1) // resources.get("GPU", 1)))


def _on_the_head(question: Callable[[], bool]) -> bool:
    """Call a function on the head node."""
    if private_apis.own_raylets():  # then this is the head, and a worker's start is spared
        return question()
    return bool(ray.get(ray.remote(num_cpus=0, resources={private_apis.HEAD_NODE_RESOURCE: 0.001})(question).remote()))


def can_grow() -> bool:
    """True if the cluster may get more nodes. On KubeRay, even a fixed one lacks its workers while their pods start."""
    if _is_own.is_set():
        return False
    return _on_the_head(private_apis.head_may_get_nodes if len(_nodes()) == 1 else private_apis.head_has_autoscaler)


def expects_gpus(is_meant_for_them: bool = False) -> bool:
    """Whether the cluster has GPUs, or is likely to get them once they are asked for."""
    if gpu_count():
        return True
    if groups := private_apis.node_groups():
        return any(group.get("GPU") for group in groups) and can_grow()
    return (is_meant_for_them or len(_nodes()) == 1) and can_grow()


def same_on_own_nodes(fetch: Callable[[], str]) -> str:
    """Fetch files on every node of this replica's placement group, and return the path that they have on all."""
    group = ray.util.get_current_placement_group() if ray.is_initialized() else None
    nodes = set(ray.util.placement_group_table(group)["bundles_to_node_id"].values()) if group else set()
    others = nodes and nodes - {ray.get_runtime_context().get_node_id()}
    task = ray.remote(num_cpus=0, scheduling_strategy="DEFAULT")(_fetch_here)
    fetching = [task.options(label_selector={NODE_LABEL: node}).remote(fetch, Credentials()) for node in others]
    here = fetch()
    for there in set(ray.get(fetching) if fetching else ()) - {here}:
        raise JobFailed(f"A replica's nodes keep its model at {here} and at {there}. Give them one XDG_CACHE_HOME.")
    return here


def _fetch_here(fetch: Callable[[], str], credentials: Credentials) -> str:
    credentials.apply()
    with storage.job_retries():
        return fetch()


def hardware() -> Fields:
    """Return the cluster's nodes, CPUs, GPUs and memory, for an attempt's record."""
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
