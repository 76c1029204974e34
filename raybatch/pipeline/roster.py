"""A replica whose engine cannot start stands aside, for as long as another starts or works.

It waits in its constructor, where Ray Data sends it no rows, and where it keeps any other replica off its GPU. The
roster is an actor that the first such replica makes, so a job with none has no roster.
"""

import threading
import time
from contextlib import suppress
from dataclasses import dataclass

import ray
from ray.exceptions import RayError

_BEAT_SECONDS = 2
SILENCE_SECONDS = 60  # after which the others count as gone, or as never coming


@dataclass(frozen=True)
class Place:
    node: str
    gpus: tuple[str, ...]

    @classmethod
    def here(cls) -> "Place":
        context = ray.get_runtime_context()
        return cls(context.get_node_id(), tuple(context.get_accelerator_ids().get("GPU", ())))

    def __str__(self) -> str:
        names = (node["NodeName"] for node in ray.nodes() if node["NodeID"] == self.node)
        gpus = f"GPU {', '.join(self.gpus)} of " if self.gpus else ""
        return f"{gpus}node {next(names, '')} ({self.node[:8]})"


class _Roster:
    def __init__(self) -> None:
        self._aside: set[str] = set()
        self._last_beat = time.monotonic()

    def beat(self) -> None:
        self._last_beat = time.monotonic()

    def has_hope(self, replica: str, replicas: int) -> bool:
        self._aside.add(replica)
        return len(self._aside) < replicas and time.monotonic() - self._last_beat < SILENCE_SECONDS


class Presence:
    """One replica's, among `replicas` that share `name`."""

    def __init__(self, name: str, replicas: int) -> None:
        self._name, self._replicas, self._has_failed = name, replicas, threading.Event()
        threading.Thread(target=self._beat, daemon=True).start()

    def _beat(self) -> None:
        while not self._has_failed.wait(min(SILENCE_SECONDS / 4, _BEAT_SECONDS + self._replicas / 100)):
            with suppress(ValueError, RayError):  # there is no roster
                ray.get_actor(self._name).beat.remote()

    def stand_aside(self) -> None:
        """Returns once no other replica is left to do the job."""
        self._has_failed.set()
        kind = ray.remote(num_cpus=0, scheduling_strategy="DEFAULT")(_Roster)
        while True:
            with suppress(RayError, ValueError):  # it went with the replica that made it
                self._roster = kind.options(name=self._name, get_if_exists=True).remote()
                if not ray.get(self._roster.has_hope.remote(ray.get_runtime_context().get_actor_id(), self._replicas)):
                    return
            time.sleep(_BEAT_SECONDS / 4)
