"""A hook or a predictor, as bytes for the process that runs it."""

import functools
import io
import math
import pickle
import uuid
from collections.abc import Callable

from raybatch.errors import JobFailed, Refused, describe
from raybatch.records import Fields
from raybatch.user_code.code_digest import digest_with_state, names_in
from raybatch.user_code.hooks import Code, FileHook
from raybatch.user_code.isolation import InTheWorker, Isolated, join_ray

_CACHED = type(functools.cache(len))


class UserCode:
    """Workers pass it on unopened, so they need none of the user's imports.

    `timeout` is for each call. With `is_persistent`, the job goes on however many rows crash it.
    """

    def __init__(self, name: str, code: Code, timeout: float | None, is_persistent: bool) -> None:
        import ray.cloudpickle

        handles: list[object] = []

        class Pickler(ray.cloudpickle.CloudPickler):  # type: ignore[misc]
            def reducer_override(self, value: object) -> object:
                if isinstance(value, ray.ObjectRef | ray.actor.ActorHandle):
                    handles.append(value)
                if isinstance(value, _CACHED) and is_of_a_script(value):  # pickle would send only its name
                    return _cached, (value.__wrapped__, dict(value.cache_parameters()))
                return super().reducer_override(value)

        def is_of_a_script(function: Callable[..., object]) -> bool:
            by_value = {"__main__", *ray.cloudpickle.list_registry_pickle_by_value()}
            return function.__module__ in by_value or "<" in function.__qualname__

        try:
            Pickler(buffer := io.BytesIO()).dump(code)
        except Exception as error:
            raise Refused(f"{name} cannot be sent to the workers: {describe(error)}") from None
        self.name, self.id, self._data = name, uuid.uuid4().hex, buffer.getvalue()
        self._timeout, self._is_persistent = timeout, is_persistent
        self._code: Code | None = code
        names = names_in(code)
        self._needs_ray = bool(handles) or "get_actor" in names  # any other call joins Ray by itself
        self._asks_about_its_worker = not names.isdisjoint(("get_runtime_context", "get_gpu_ids"))

    def __getstate__(self) -> Fields:
        return vars(self) | {"_code": None}

    @functools.cached_property
    def identity(self) -> str:
        return digest_with_state(self.load())

    def load(self) -> Code:
        if self._code is None:
            try:
                if self._needs_ray:
                    join_ray()
                code: Code = pickle.loads(self._data)
                self._code = code.load() if isinstance(code, FileHook) else code
            except (Exception, SystemExit) as error:
                raise JobFailed(f"A worker cannot load {self.name}: {describe(error)}") from None
        return self._code

    def process(self, title: str, most_losses: int) -> Isolated:
        kind = InTheWorker if self._asks_about_its_worker and not self._timeout else Isolated
        return kind(title, self._timeout, math.inf if self._is_persistent else most_losses)


def _cached(function: Code, parameters: Fields) -> object:
    return functools.lru_cache(**parameters)(function)
