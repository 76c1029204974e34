"""Runs a pass over the input's splits in Ray tasks: the scan, `where`, and the keys for the cache."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import TypeVar

import ray
from ray.exceptions import RayError

from raybatch import storage
from raybatch.errors import JobFailed, RaybatchError, describe
from raybatch.runtime import cluster
from raybatch.runtime.credentials import Credentials
from raybatch.runtime.worker_messages import forward_notices

_MAX_LOCAL_TASKS = 16
_MAX_REMOTE_TASKS = 64
_Result = TypeVar("_Result")


def local_tasks() -> int:
    """Return how many tasks to run at once on the driver's node."""
    return min(_MAX_LOCAL_TASKS, os.cpu_count() or 1)


def map_in_tasks(calls: Sequence[Callable[[], _Result]], is_local: bool, channel: str) -> Iterator[_Result]:
    """Yield the results of picklable calls, in order. Those that read local files run on the driver's node."""
    placement = cluster.on_this_node() if is_local else {"scheduling_strategy": "SPREAD"}
    task = ray.remote(num_cpus=0, max_retries=cluster.MAX_TASK_RETRIES, **placement)(_call_in_worker)
    at_once = local_tasks() if is_local else min(_MAX_REMOTE_TASKS, max(_MAX_LOCAL_TASKS, cluster.hardware()["cpus"]))
    started: dict[int, ray.ObjectRef] = {}
    running: list[ray.ObjectRef] = []
    remaining = enumerate(calls)
    try:
        for index in range(len(calls)):
            while index not in started or started[index] in running:
                while len(running) < at_once and (call := next(remaining, None)):
                    started[call[0]] = task.remote(call[1], channel, Credentials())
                    running.append(started[call[0]])
                _, running = ray.wait(running, fetch_local=False)
            outcome = ray.get(started.pop(index))
            if isinstance(outcome, RaybatchError):
                raise outcome
            yield outcome
    except RayError as error:
        raise JobFailed(f"A worker kept dying as it read the input: {describe(error)}") from None
    finally:
        with suppress(Exception):  # Ray itself may be gone
            for ref in running:
                ray.cancel(ref, force=True)


def _call_in_worker(call: Callable[[], _Result], channel: str, credentials: Credentials) -> _Result | RaybatchError:
    cluster.set_up_worker(credentials)
    forward_notices(channel)
    try:
        with storage.job_retries():
            return call()
    except RaybatchError as error:
        return error  # as a value, so that Ray does not wrap it in a traceback
