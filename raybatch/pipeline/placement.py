"""Placement groups that last only as long as their replicas. Ray Data makes them, and never removes one."""

import time
import uuid
from collections.abc import Callable

import ray
from ray.util.placement_group import PlacementGroup

from raybatch.records import Fields
from raybatch.runtime import cluster

_CREATION_SECONDS = 20  # between the call for its options and an actor's being known to Ray


def options_with_a_keeper(make_options: Callable[[], Fields]) -> Fields:
    """A task is the keeper, since a thread of the driver could outlast ray.shutdown."""
    options: Fields = make_options() | {"name": f"raybatch-{uuid.uuid4().hex}"}
    keeper = ray.remote(num_cpus=0, **cluster.on_this_node())(_remove_after)
    keeper.remote(options["name"], options["scheduling_strategy"].placement_group)
    return options


def _remove_after(actor: str, group: PlacementGroup) -> None:
    deadline = time.monotonic() + _CREATION_SECONDS
    while not _exists(actor) and time.monotonic() < deadline:
        time.sleep(0.1)
    while _exists(actor):  # also while Ray restarts it
        time.sleep(0.5)
    ray.util.remove_placement_group(group)


def _exists(actor: str) -> bool:
    return actor in ray.util.list_named_actors()
