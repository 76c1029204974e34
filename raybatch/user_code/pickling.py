"""Pickling a hook or a predictor for the process that runs it."""

import functools
import io
import math
import os
import pickle
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from types import ModuleType
from typing import Any, cast

from raybatch.datatypes import Fields
from raybatch.errors import JobFailed, Refused, describe
from raybatch.runtime.isolation import InProcessCaller, SubprocessCaller, join_ray
from raybatch.user_code.code_digest import digest, digest_with_state, modules_of, names_in
from raybatch.user_code.loading import Code, FileHook

_CACHED = type(functools.cache(len))
_MAX_SNAPSHOT_BYTES = 16 << 20


class UserCode:
    """A pickled hook or predictor. Workers pass it on unopened, so they need none of the user's imports.

    `timeout` is for each call. With `is_persistent`, the job goes on however many rows crash it.
    """

    def __init__(self, name: str, code: Code, timeout: float | None, is_persistent: bool) -> None:
        handles: list[object] = []
        try:
            self._data = _pickled(code, handles)
        except Exception as error:
            raise Refused(f"{name} cannot be sent to the workers: {describe(error)}") from None
        self.name = name
        self.id = uuid.uuid4().hex
        self.timeout = timeout
        self._is_persistent = is_persistent
        self._code: Code | None = code
        names = names_in(code)
        modules = modules_of(code, names)
        self._snapshot = _Snapshot.of(code, modules) if modules else None
        self.may_use_ray = bool(handles) or not names.isdisjoint(("ray", "remote"))
        self._needs_ray = bool(handles) or "get_actor" in names  # any other call joins Ray by itself
        self._asks_about_its_worker = not names.isdisjoint(("get_runtime_context", "get_gpu_ids"))

    def __getstate__(self) -> Fields:
        return vars(self) | {"_code": None}

    @functools.cached_property
    def identity(self) -> str:
        """Return the hash of the code and of its objects' state, by which a cache knows it."""
        return digest_with_state(self.load())

    def load(self) -> Code:
        """Unpickle the code in this process, once, and return it."""
        if self._code is None:
            try:
                if self._needs_ray:
                    join_ray()
                code: Code = self._snapshot.load(self._data) if self._snapshot else pickle.loads(self._data)
                self._code = code.load() if isinstance(code, FileHook) else code
            except (Exception, SystemExit) as error:
                raise JobFailed(f"A worker cannot load {self.name}: {describe(error)}") from None
        return self._code

    def process(self, title: str, max_crashes: int) -> SubprocessCaller:
        """Return what calls the code: a child process, unless the code asks Ray about its own worker."""
        kind = InProcessCaller if self._asks_about_its_worker and not self.timeout else SubprocessCaller
        return kind(title, self.timeout, self.crashes_allowed(max_crashes))

    def crashes_allowed(self, usually: int) -> float:
        """Return at how many of its first rows the code may crash, before the job fails."""
        return math.inf if self._is_persistent else usually


@dataclass(frozen=True)
class _Snapshot:
    """The driver's state of code that pickle sends only by its name, so that a worker imports it from its file.

    The two differ once the file has been edited without a reload, or the module has been changed in memory.
    """

    digest: str | None
    data: bytes | None  # the code pickled by value, unless it holds what cannot travel
    edited_file: str | None  # of a module, if it was written after the driver began

    @classmethod
    def of(cls, code: Code, modules: list[ModuleType]) -> "_Snapshot":
        """Record the code's digest and pickle, and any of its modules that was edited since this process began."""
        import psutil

        data = None
        edited = None
        with suppress(Exception), _pickling_by_value(modules):
            data = _pickled(code, [], _BoundedBuffer())
        with suppress(OSError):
            begun_at = psutil.Process().create_time()
            edited = next((each.__file__ for each in modules if os.path.getmtime(str(each.__file__)) > begun_at), None)
        return cls(digest(code), data, edited)

    def load(self, by_name: bytes) -> Code:
        """Return the code that the driver has hashed. The import comes first, since a module may set things up."""
        try:
            code: Code = pickle.loads(by_name)
        except Exception as error:
            if isinstance(error, ImportError) or not (self.data and self.edited_file):
                raise
        else:
            if digest(code) == self.digest or not (self.data or self.edited_file):
                return code
        if not self.data:
            raise JobFailed(f"{self.edited_file} has changed since it was imported. Reload it, or restart Python.")
        return cast(Code, pickle.loads(self.data))


class _BoundedBuffer(io.BytesIO):
    """A buffer that refuses to grow beyond the size of a snapshot."""

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _MAX_SNAPSHOT_BYTES:
            raise OverflowError("too large to send with each task")
        return super().write(data)


@contextmanager
def _pickling_by_value(modules: list[ModuleType]) -> Iterator[None]:
    from ray import cloudpickle

    with ExitStack() as stack:
        for module in modules:
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _pickled(code: Code, handles: list[object], buffer: io.BytesIO | None = None) -> bytes:
    """Pickle the code, and add any of Ray's references that it holds to `handles`."""
    import ray.cloudpickle

    class Pickler(ray.cloudpickle.CloudPickler):  # type: ignore[misc]
        """A cloudpickler that notes the Ray handles that it meets, and sends a script's cached functions whole."""

        def reducer_override(self, value: object) -> object:
            if isinstance(value, ray.ObjectRef | ray.actor.ActorHandle):
                handles.append(value)
            if isinstance(value, _CACHED) and is_of_a_script(value):  # pickle would send only its name
                return _cached, (value.__wrapped__, dict(value.cache_parameters()))
            return super().reducer_override(value)

    def is_of_a_script(function: Callable[..., object]) -> bool:
        by_value = {"__main__", *ray.cloudpickle.list_registry_pickle_by_value()}
        return function.__module__ in by_value or "<" in function.__qualname__

    Pickler(buffer := buffer or io.BytesIO()).dump(code)
    return buffer.getvalue()


def _cached(function: Code, parameters: Fields) -> object:
    return functools.lru_cache(**parameters)(function)
