"""The hash of a hook or a predictor: its code, and the user's own values and code that it refers to."""

import ast
import collections
import dataclasses
import datetime
import decimal
import dis
import enum
import fractions
import functools
import hashlib
import operator
import os
import pathlib
import re
import string
import sys
import types
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from raybatch.processor.hooks import FileHook

_SHOWN_WHOLE = (
    *(datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, fractions.Fraction, complex, range, slice),
    *(pathlib.PurePath, uuid.UUID, bytearray, operator.itemgetter, operator.attrgetter, operator.methodcaller),
)
_WRAPPED_IN = ("__func__", "__wrapped__", "fget", "func")  # by staticmethod, cache, property and cached_property
_MAX_DEPTH = 100
_RAYBATCH = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep


def hashed(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]


def digest(hook: Callable[..., Any] | None) -> str | None:
    if hook is None:
        return None
    if isinstance(hook, FileHook):
        return hashed(hook.source + "".join(_neighbours(os.path.dirname(hook.path), hook.source, {hook.path})))
    return hashed(repr(_Outliner(hook).outline(hook, 0)))


def _neighbours(folder: str, source: str | bytes, seen: set[str], package: str = "") -> Iterator[str]:
    """The hashes of the modules beside a file that it imports."""
    for node in ast.walk(ast.parse(source)):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        level = getattr(node, "level", 0)
        start = os.path.normpath(os.path.join(package or folder, *[".."] * (level - 1))) if level else folder
        for alias in node.names:
            steps = f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".").split(".")
            stems = (os.path.join(start, *steps[: count + 1]) for count in range(len(steps)))
            for path in (stem + ending for stem in stems for ending in (".py", f"{os.sep}__init__.py")):
                if path not in seen and os.path.isfile(path) and not path.startswith(_RAYBATCH):
                    seen.add(path)
                    yield hashlib.sha256(text := pathlib.Path(path).read_bytes()).hexdigest()
                    with suppress(SyntaxError):
                        yield from _neighbours(folder, text, seen, os.path.dirname(path))


class _Outliner:
    """Leaves out what differs between two runs of the same program: addresses, line numbers and the order of sets."""

    def __init__(self, hook: Any) -> None:
        while isinstance(hook, functools.partial):
            hook = hook.func
        self._homes = {"__main__", getattr(hook, "__module__", "")}
        files = (getattr(sys.modules.get(name), "__file__", None) for name in self._homes)
        # A notebook has no file, and finds its modules in the current folder.
        self._folders = tuple(os.path.join(os.path.dirname(os.path.abspath(file or "x")), "") for file in files)
        self._seen: dict[int, Any] = {}

    def _is_the_users(self, module: Any) -> bool:
        file = getattr(sys.modules.get(module), "__file__", None) or ""
        is_installed = file.startswith((os.path.dirname(os.__file__), _RAYBATCH)) or "-packages" in file
        return module in self._homes or (file.startswith(self._folders) and not is_installed)

    def outline(self, value: Any, depth: int) -> Any:
        if value is None or type(value) in (str, bytes, int, float, bool):
            return value
        if depth > _MAX_DEPTH:
            return "..."

        def inner(each: Any) -> Any:
            return self.outline(each, depth + 1)

        if isinstance(value, set | frozenset):
            return sorted(repr(inner(each)) for each in sorted(value, key=repr))
        if isinstance(value, tuple):  # equal ones are one object or several, as the interpreter pleases
            return [inner(each) for each in value]
        if isinstance(value, _SHOWN_WHOLE):
            return repr(value)
        if id(value) in self._seen:
            return getattr(value, "__qualname__", "...")
        self._seen[id(value)] = value  # which keeps its id from being used again
        if isinstance(value, list | collections.deque):
            return [inner(each) for each in value]
        if isinstance(value, Mapping) and value is not os.environ:
            return [(inner(key), inner(each)) for key, each in value.items()]
        return inner(self._contents(value))

    def _contents(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):
            return value.co_code, value.co_names, value.co_consts, value.co_exceptiontable
        if isinstance(value, types.FunctionType):
            return self._of_a_function(value)
        if isinstance(value, types.ModuleType):
            return value.__name__
        if isinstance(value, type):
            return self._of_a_class(value) if self._is_the_users(value.__module__) else value.__name__
        if isinstance(value, functools.partial | functools.partialmethod):
            return value.func, value.args, value.keywords
        if isinstance(value, types.MethodType | types.BuiltinMethodType):  # such as "Say {}".format
            return value.__name__, getattr(value, "__func__", None), value.__self__
        if isinstance(value, re.Pattern):
            return value.pattern, value.flags
        if isinstance(value, enum.Enum):
            return type(value), value.name, value.value
        if isinstance(value, string.Template):
            return value.template
        if isinstance(value, str | bytes | int | float):
            return type(value), repr(value)
        return self._of_an_object(value)

    def _of_a_function(self, function: types.FunctionType) -> Any:
        used = referred_to(function)
        if not self._is_the_users(function.__globals__.get("__name__")):
            # A library's decorator holds the user's function, and state of its own.
            closed = (used.get(name) for name in function.__code__.co_freevars)
            own = [each for each in closed if callable(each) and self._is_the_users(getattr(each, "__module__", ""))]
            return function.__name__, getattr(function, "__wrapped__", None), own
        names = _names_in(function.__code__)
        modules = [each for each in used.values() if isinstance(each, types.ModuleType)]
        attributes = [
            {name: vars(module)[name] for name in names if name in vars(module) and not name.startswith("__")}
            for module in modules
            if self._is_the_users(module.__name__)
        ]
        used.pop("__file__", None)  # the program may move
        return function.__code__, function.__defaults__, function.__kwdefaults__, used, attributes, vars(function)

    def _of_a_class(self, kind: type) -> Any:
        members = {name: each for name, each in vars(kind).items() if not name.startswith("__") or callable(each)}
        schema = None
        with suppress(Exception):
            schema = kind.model_json_schema()  # type: ignore[attr-defined]
        return kind.__bases__, members, schema

    def _of_an_object(self, value: Any) -> Any:
        kind, library = type(value), type(value).__module__.partition(".")[0]
        if library in ("builtins", "functools") and (names := [n for n in _WRAPPED_IN if hasattr(value, n)]):
            return getattr(value, names[0])
        if library == "pandas" and hasattr(value, "to_csv"):
            return hashed(value.to_csv())
        if library == "numpy" and hasattr(value, "tobytes") and not value.dtype.hasobject:
            return value.shape, hashlib.sha256(value.tobytes()).hexdigest()
        if library in ("numpy", "pandas", "torch", "pyarrow", "polars"):
            method = next((name for name in ("to_pylist", "to_dicts", "tolist") if hasattr(value, name)), None)
            return hashed(repr(getattr(value, method)())) if method else kind.__name__
        is_a_record = dataclasses.is_dataclass(value) or hasattr(kind, "model_fields")
        if is_a_record or kind.__name__.endswith("Namespace") or self._is_the_users(kind.__module__):
            slots = [name for name in dir(kind) if isinstance(getattr(kind, name, None), types.MemberDescriptorType)]
            held = {name: getattr(value, name, None) for name in slots if not name.startswith("__")}
            return kind, getattr(value, "__dict__", None), held
        return kind.__name__  # a client, a lock or a model, whose state would differ at every run


def _names_in(code: types.CodeType) -> list[str]:
    nested = (name for each in code.co_consts if isinstance(each, types.CodeType) for name in _names_in(each))
    return [*code.co_names, *nested]


def referred_to(function: types.FunctionType) -> dict[str, Any]:
    """The globals and closure variables that a function reads, by name."""

    def global_names(code: types.CodeType) -> list[str]:
        own = [each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
        nested = (global_names(each) for each in code.co_consts if isinstance(each, types.CodeType))
        return own + [name for names in nested for name in names]

    scope = function.__globals__
    found = {name: scope[name] for name in global_names(function.__code__) if name in scope}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # a variable that has no value yet
            found[name] = cell.cell_contents
    return found
