"""A model that stays loaded for several runs: those of a session, or the steps of a job."""

import dataclasses
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import ray
from ray.actor import ActorHandle

from raybatch.cache.scope import scope_of
from raybatch.engines.choose import choose, holding_gpus
from raybatch.engines.contract import EngineSpec, Settings
from raybatch.errors import Refused
from raybatch.job.fields import RATE_FIELDS, ModelFields, PoolFields
from raybatch.pipeline import residents, visiting
from raybatch.pipeline.recipe import Recipe
from raybatch.runner.inbox import start_inboxes
from raybatch.runtime import cluster

FIXED = (*ModelFields.model_fields, *PoolFields.model_fields, "endpoint", *RATE_FIELDS, "predictor")
FIXED_FOR_A_PREDICTOR = ("image_column", "row_timeout")


class Host:
    """`stack` undoes all that it starts. The first run that needs the model loads it, unless `load` has."""

    def __init__(self, recipe: Recipe, stack: ExitStack) -> None:
        self._stack = stack
        self._residents: list[ActorHandle] = []
        self.settings = recipe.settings()
        self._scope = scope_of(self.settings)
        for adapter in self.settings.adapters.values():
            adapter.identity  # noqa: B018  # of its files as they are loaded
        stack.enter_context(cluster.connected(recipe.job.verbose))
        self.inboxes = start_inboxes(recipe.job.most_replicas)
        stack.callback(self._kill)

    def load(self) -> None:
        next(residents.as_they_load(self._started().copy, ""))

    def _started(self) -> list[ActorHandle]:
        if not self._residents:
            engine = choose(self.settings)
            demand = dataclasses.replace(engine.demand, replicas=self.settings.job.most_replicas)
            self._stack.enter_context(holding_gpus(self.settings.model, demand))
            self._residents = [residents.start_resident(engine) for _ in range(demand.replicas)]
        return self._residents

    def _kill(self) -> None:
        for actor in (self.inboxes, *self._residents) if ray.is_initialized() else ():
            with suppress(Exception):  # Ray itself may be gone
                ray.kill(actor)

    def adopted(self, recipe: Recipe) -> Recipe:
        """With the model that is loaded. Raises Refused for a job that needs another."""
        job, own = recipe.job, self.settings.job
        for name in (*FIXED, *(FIXED_FOR_A_PREDICTOR if own.predictor else ())):
            if (given := getattr(job, name)) is not getattr(own, name) and given != getattr(own, name):
                raise Refused(f"{name} is fixed for a session. Close this one, and start another with that {name}.")
        if job.lora_column and not (own.lora_column or own.endpoint):
            raise Refused("lora_column needs an engine that was started for adapters. Give it to raybatch.session.")
        if scope_of(dataclasses.replace(self.settings, predictor=recipe.predictor)) != self._scope:
            raise Refused("The predictor, or what engine_kwargs names, has changed. Start another session.")
        return dataclasses.replace(recipe, loaded=self.settings)

    @contextmanager
    def engine_for(self, settings: Settings) -> Iterator[EngineSpec]:
        engine, use = choose(settings, checks_room=False), uuid.uuid4().hex
        try:
            yield visiting.through(self._started(), engine, use, settings)
        finally:
            with suppress(Exception):  # Ray itself may be gone
                for resident in self._residents:
                    resident.end.options(max_task_retries=0).remote(use)  # or Ray tells of a retry as it is killed
