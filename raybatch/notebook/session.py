"""`raybatch.session`: a model that stays loaded while all else about the jobs changes."""

import dataclasses
import uuid
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import ray
from ray.actor import ActorHandle

from raybatch import storage
from raybatch.cache.scope import scope_of
from raybatch.engines.choose import choose, holding_gpus
from raybatch.engines.contract import EngineSpec, Settings
from raybatch.errors import Refused
from raybatch.inputs.tables import Table, with_a_file_for_input
from raybatch.job.fields import Job, ModelFields, ResourceFields, load_job
from raybatch.notebook.apply import apply_on
from raybatch.output.status import Status
from raybatch.pipeline import residents
from raybatch.pipeline.recipe import Recipe, make_recipe
from raybatch.records import Fields, Location, without_nulls
from raybatch.runner.inbox import start_inboxes
from raybatch.runner.run import run_job
from raybatch.runtime import cluster, console

_FIXED = (*ModelFields.model_fields, *ResourceFields.model_fields, "endpoint", "predictor")
_FIXED_FOR_A_PREDICTOR = ("image_column", "row_timeout")
_OF_ONE_RUN = ("input", "output", "format", "overwrite", "retry_failed")


def session(**fields: object) -> "Session":
    """Load a model once, for many calls of `apply` and `run`. Close it, or use it in a `with`, to free its GPUs.

    `fields` are those of `run`. The ones about the model and its replicas are fixed, and the others are defaults.
    With a cache, the model is loaded by the first call that lacks an answer.
    """
    return Session(without_nulls(fields))


class Session:
    def __init__(self, fields: Fields) -> None:
        for name in fields.keys() & _OF_ONE_RUN:
            raise Refused(f"{name} is not for a session. Give it to the session's run.")
        self._defaults, stack = fields, ExitStack()
        self._closing = weakref.finalize(self, stack.close)
        try:
            self._host = _Host(load_job(fields | {"input": "unused", "output": "unused"}), stack)
        except BaseException:
            self.close()
            raise

    def apply(self, table: Table, /, **fields: object) -> Table:
        """`raybatch.apply` on this session's model."""
        return apply_on(self._open_host(), table, fields, self._defaults_for(fields))

    def run(self, input: Location | Table | None = None, output: Location | None = None, **fields: object) -> Status:
        """`raybatch.run` on this session's model."""
        host = self._open_host()
        with with_a_file_for_input(without_nulls({"input": input, "output": output, **fields})) as filed:
            return run_job(load_job(filed, defaults=self._defaults_for(fields)), host=host)

    def close(self) -> None:
        """Free the model's GPUs."""
        self._closing()

    def _defaults_for(self, fields: Fields) -> Fields:
        """A call's None takes a default away."""
        return {name: value for name, value in self._defaults.items() if name in _FIXED or name not in fields}

    def _open_host(self) -> "_Host":
        if not self._closing.alive:
            raise Refused("This session is closed. Start another with raybatch.session.")
        if not ray.is_initialized():
            raise Refused("This session's Ray has been shut down. Close it, and start another.")
        return self._host

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<raybatch session on {self._host.settings.model.source}{'' if self._closing.alive else ', closed'}>"


class _Host:
    """The session as the runner sees it. `stack` undoes all that it starts."""

    def __init__(self, job: Job, stack: ExitStack) -> None:
        self._stack = stack
        self._residents: list[ActorHandle] = []
        with console.messages(job.verbose), storage.at_first_contact():
            self.settings = make_recipe(job).settings()
            self._scope = scope_of(self.settings)
            for adapter in self.settings.adapters.values():
                adapter.identity  # noqa: B018  # of its files as they are loaded
            stack.enter_context(cluster.connected(job.verbose))
            self.inboxes = start_inboxes(job.concurrency)
            stack.callback(self._kill)
            if not job.cache:
                next(residents.as_they_load(self._started().copy, ""))

    def _started(self) -> list[ActorHandle]:
        if not self._residents:
            engine = choose(self.settings)
            self._stack.enter_context(holding_gpus(self.settings.model, engine.demand))
            self._residents = [residents.start_resident(engine) for _ in range(engine.demand.replicas)]
        return self._residents

    def _kill(self) -> None:
        for actor in (self.inboxes, *self._residents) if ray.is_initialized() else ():
            with suppress(Exception):  # Ray itself may be gone
                ray.kill(actor)

    def adopted(self, recipe: Recipe) -> Recipe:
        job, own = recipe.job, self.settings.job
        for name in (*_FIXED, *(_FIXED_FOR_A_PREDICTOR if own.predictor else ())):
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
            yield residents.through(self._started(), engine, use, settings)
        finally:
            with suppress(Exception):  # Ray itself may be gone
                for resident in self._residents:
                    resident.end.remote(use)
