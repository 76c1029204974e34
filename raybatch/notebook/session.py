"""`raybatch.session`: a model that stays loaded while all else about the jobs changes."""

import weakref
from contextlib import ExitStack

import ray

from raybatch import storage
from raybatch.errors import Refused
from raybatch.inputs.tables import Table, with_a_file_for_input
from raybatch.job.fields import load_job
from raybatch.notebook.apply import apply_on
from raybatch.output.results import first_input_digest
from raybatch.output.status import Status
from raybatch.pipeline.recipe import make_recipe
from raybatch.records import Fields, Location, without_nulls
from raybatch.runner.pool import FIXED, SharedPool
from raybatch.runtime import console
from raybatch.steps.run import run_any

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
            job = load_job(fields | {"input": "unused", "output": "unused"})
            with console.messages(job.verbose), storage.at_first_contact():
                self._pool = SharedPool(make_recipe(job), stack)
                if not job.cache:
                    self._pool.load()
        except BaseException:
            self.close()
            raise

    def apply(self, table: Table, /, **fields: object) -> Table:
        """`raybatch.apply` on this session's model."""
        return apply_on(self._open_pool(), table, fields, self._defaults_for(fields))

    def run(self, input: Location | Table | None = None, output: Location | None = None, **fields: object) -> Status:
        """`raybatch.run` on this session's model."""
        pool = self._open_pool()
        with with_a_file_for_input(
            without_nulls({"input": input, "output": output, **fields}), first_input_digest
        ) as filed:
            return run_any(load_job(filed, defaults=self._defaults_for(fields)), pool=pool)

    def close(self) -> None:
        """Free the model's GPUs."""
        self._closing()

    def _defaults_for(self, fields: Fields) -> Fields:
        """A call's None takes a default away."""
        return {name: value for name, value in self._defaults.items() if name in FIXED or name not in fields}

    def _open_pool(self) -> SharedPool:
        if not self._closing.alive:
            raise Refused("This session is closed. Start another with raybatch.session.")
        if not ray.is_initialized():
            raise Refused("This session's Ray has been shut down. Close it, and start another.")
        return self._pool

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<raybatch session on {self._pool.settings.model.source}{'' if self._closing.alive else ', closed'}>"
