"""A pool whose actors outlast their test. Each run still starts an engine of its own, but no process or import."""

import asyncio
from contextlib import suppress

import ray

from raybatch.runner.pool import ReplicaPool
from raybatch.runtime import console

_MAX_IDLE = 2
idle_actors = []


class WarmPool(ReplicaPool):
    def _is_plain(self):
        return not any(self._engine.actor_options.values())

    def _add_actor(self, extra_options):
        if idle_actors and self._is_plain() and not extra_options:
            self._actors[actor := idle_actors.pop()] = None
            return actor
        return super()._add_actor(extra_options)

    def release(self, actor):
        def reset(replica_actor):
            """True if its engine had started, and has no job left."""
            replica = replica_actor._replica
            if replica_actor._jobs or not (replica and replica._engine):
                return False
            replica_actor.closing = asyncio.ensure_future(replica.close())
            replica_actor.__init__()
            console._ONCE.seen.clear()
            return True

        with suppress(ray.exceptions.RayError):
            if (
                self._is_plain()
                and len(idle_actors) < _MAX_IDLE
                and ray.get(actor.__ray_call__.remote(reset), timeout=5)
            ):
                del self._actors[actor]
                return idle_actors.append(actor)
        super().release(actor)
