"""Hooks and predictors that were given as objects, as bytes for the process that runs them."""

import functools
import inspect
import io
import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from raybatch.engines.isolation import join_ray
from raybatch.errors import JobFailed, Refused, describe

_CACHED = type(functools.cache(len))


class Shipped:
    """Workers pass it on unopened, so they need none of the user's imports."""

    _source = ""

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
        self._name, self._data, self._has_handles = name, buffer.getvalue(), bool(handles)
        self._code: Any = code
        with suppress(OSError, TypeError):  # what can be imported is pickled as a name alone
            self._source = inspect.getsource(code)

    def mentions(self, name: str) -> bool:
        return name in self._source or name.encode() in self._data

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_code": None}

    def load(self) -> Any:
        if self._code is None:
            try:
                if self._has_handles or self.mentions("get_actor"):
                    join_ray()
                self._code = pickle.loads(self._data)
            except Exception as error:
                raise JobFailed(f"A worker cannot load {self._name}: {describe(error)}") from None
        return self._code

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        return self.load()(*arguments, **options)


def _is_of_a_script(function: Any) -> bool:
    import ray.cloudpickle

    by_value = {"__main__", *ray.cloudpickle.list_registry_pickle_by_value()}
    return function.__module__ in by_value or "<" in function.__qualname__


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Callable[..., Any]:
    return functools.lru_cache(**parameters)(function)
