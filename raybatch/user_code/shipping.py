"""A hook or a predictor, as bytes for the process that runs them."""

import functools
import io
import pickle
from collections.abc import Callable
from typing import Any

from raybatch.errors import JobFailed, Refused, describe
from raybatch.user_code.code_digest import names_in
from raybatch.user_code.hooks import FileHook
from raybatch.user_code.isolation import join_ray

_CACHED = type(functools.cache(len))


class Shipped:
    """Workers pass it on unopened, so they need none of the user's imports."""

    def __init__(self, name: str, code: Callable[..., Any]) -> None:
        import ray.cloudpickle

        handles: list[object] = []

        class Pickler(ray.cloudpickle.CloudPickler):  # type: ignore[misc]
            def reducer_override(self, value: Any) -> Any:
                if isinstance(value, ray.ObjectRef | ray.actor.ActorHandle):
                    handles.append(value)
                if isinstance(value, _CACHED) and _is_of_a_script(value):  # pickle would send only its name
                    return _cached, (value.__wrapped__, value.cache_parameters())
                return super().reducer_override(value)

        try:
            Pickler(buffer := io.BytesIO()).dump(code)
        except Exception as error:
            raise Refused(f"{name} cannot be sent to the workers: {describe(error)}") from None
        self._name, self._data = name, buffer.getvalue()
        self._code: Any = code
        names = names_in(code)
        self._needs_ray = bool(handles) or "get_actor" in names  # any other call joins Ray by itself
        self.asks_about_its_worker = not names.isdisjoint(("get_runtime_context", "get_gpu_ids"))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_code": None}

    def load(self) -> Any:
        if self._code is None:
            try:
                if self._needs_ray:
                    join_ray()
                code = pickle.loads(self._data)
                self._code = code.load() if isinstance(code, FileHook) else code
            except (Exception, SystemExit) as error:
                raise JobFailed(f"A worker cannot load {self._name}: {describe(error)}") from None
        return self._code

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        return self.load()(*arguments, **options)


def _is_of_a_script(function: Any) -> bool:
    import ray.cloudpickle

    by_value = {"__main__", *ray.cloudpickle.list_registry_pickle_by_value()}
    return bool(function.__module__ in by_value or "<" in function.__qualname__)


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)
