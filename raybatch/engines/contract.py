"""What an engine promises, and the description from which each replica starts one."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import ray

from raybatch.models import Model
from raybatch.records import Request, Result, Task
from raybatch.runtime.cluster import Demand

OnText = Callable[[int, str], None]  # takes an answer's index, and the text that it has gained


class Engine(Protocol):
    capacity: int  # how many requests it wants at once

    async def answer(self, request: Request, on_text: OnText | None = None) -> Result:
        """Raise RowError for a bad request, and JobFailed when a restart would not help.

        Any other exception means that the engine is broken, and gets it restarted.
        """

    async def close(self) -> None: ...


@dataclass(frozen=True)
class Settings:
    """What a job or a processor asks of its engine."""

    model: Model
    replicas: int = 1
    batch_size: int = 32
    engine_kwargs: dict[str, Any] = field(default_factory=dict, repr=False)
    sampling: dict[str, Any] = field(default_factory=dict)  # the defaults of all rows, to check early
    chat_template: str | None = None
    ray_config: dict[str, Any] = field(default_factory=dict, repr=False)  # more fields of Ray's config class
    task: Task = "generate"
    pooling: str | None = None
    gpus_per_replica: float | None = None
    predictor: Callable[..., Any] | None = None  # the user's own class
    image_column: str | None = None  # which a predictor gets as a decoded image
    row_timeout: float | None = None  # for a call of the predictor
    is_persistent: bool = False  # whether the job goes on however many rows fail
    is_serving: bool = False  # live requests, whose latency counts


@dataclass(frozen=True)
class EngineSpec:
    name: str
    start: Callable[[], Engine] = field(repr=False)  # called in each replica
    demand: Demand
    actor_options: dict[str, Any] = field(default_factory=dict, repr=False)
    embedding_size: int | None = None  # where the model's files give it
    most_running: int = 0  # requests that a replica may run at once, where that is more than its batch size


def cores_for_one_of(workers: int) -> int:
    """A CPU worker's share of this node's cores. Replicas reserve none, so that reading never starves."""
    if not ray.is_initialized():
        return max(1, (os.cpu_count() or 1) // workers)
    nodes = {node["NodeID"]: node["Resources"].get("CPU", 1) for node in ray.nodes() if node["Alive"]}
    cores = min(os.cpu_count() or 1, int(nodes[ray.get_runtime_context().get_node_id()]))
    return max(1, cores // -(-workers // len(nodes)))
