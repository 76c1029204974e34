"""A pool whose actors outlast their test. Each run still starts an engine of its own, but no process or import."""

import asyncio
from contextlib import suppress

import ray

from raybatch.runner.pool import ReplicaPool, SharedPool
from raybatch.runtime import cluster, console

_MAX_IDLE = 4
idle_actors = []


class WarmPool(ReplicaPool):
    def _is_plain(self):
        """True if a replica needs nothing but this node, which is the only one."""
        needs = {name: value for name, value in self._engine.actor_options.items() if value}
        return needs in ({}, cluster.on_this_node())

    def _add_actor(self, extra_options):
        if idle_actors and self._is_plain() and not extra_options:
            self._actors[actor := idle_actors.pop()] = None
            return actor
        return super()._add_actor(extra_options)

    def release(self, actor):
        def reset(replica_actor):
            """True if its job has come and gone, and no engine is still starting."""
            replica = replica_actor._replica
            # Calls may overtake each other, and a `join` that came after this would bring the next test its engine.
            if not replica or replica_actor._jobs or replica._restarting.locked():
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


class WarmSharedPool(WarmPool, SharedPool):
    pass
