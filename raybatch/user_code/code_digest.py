"""The hash of a hook or a predictor: its code, and the user's own values and code that it refers to."""

import argparse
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
import importlib.util
import operator
import os
import pathlib
import re
import string
import sys
import types
import uuid
from collections.abc import Iterator, KeysView, Mapping, ValuesView
from contextlib import suppress
from typing import Any

from raybatch.datatypes import Fields
from raybatch.user_code.loading import Code, FileHook

_HASHED_BY_REPR = (
    *(datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, fractions.Fraction, complex, range, slice),
    *(pathlib.PurePath, uuid.UUID, bytearray, operator.itemgetter, operator.attrgetter, operator.methodcaller),
)
_WRAPPED_IN = ("__func__", "__wrapped__", "fget", "func")  # by staticmethod, cache, property and cached_property
_MAX_DEPTH = 100
_RAYBATCH = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep


def hash_text(text: str) -> str:
    """Return 32 hexadecimal digits of a text's SHA-256."""
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]


def digest(hook: Code | None) -> str | None:
    """Return the hash of a hook or a predictor. Stored runs depend on this formula."""
    if hook is None:
        return None
    if isinstance(hook, FileHook):
        return hash_text(hook.source + "".join(_imported_sources(hook)))
    return hash_text(repr(_Walker(hook, names_in(hook)).outline(hook, 0)))


def digest_with_state(value: Any) -> str:
    """Return a hash that also covers the state of objects, such as a fitted model, for the cache.

    A pickle may differ at the next run, which is only a miss.
    """
    if isinstance(value, FileHook):
        return str(digest(value))
    return hash_text(repr(_Walker(value, names_in(value), sees_state=True).outline(value, 0)))


def names_in(hook: Code) -> set[str]:
    """Return the names and attributes that a hook, and the user's code that it reaches, may use."""
    names = set[str]()
    if isinstance(hook, FileHook):
        for source in (hook.source, *_imported_sources(hook)):
            with suppress(SyntaxError, ValueError):
                names.update(_names_in_code(compile(source, hook.path, "exec", dont_inherit=True)))
        return names
    known = -1
    while known < len(names):  # a name may lead into a module, and so to more code
        known = len(names)
        _Walker(hook, names).outline(hook, 0)
    return names


def modules_of(hook: Code, names: set[str]) -> list[types.ModuleType]:
    """Return the imported modules whose code, as it is loaded here, counts in a hook's digest."""
    if isinstance(hook, FileHook):
        return []
    (walker := _Walker(hook, names)).outline(hook, 0)
    modules = (sys.modules.get(name) for name in sorted(walker.modules - {"__main__"}))
    return [each for each in modules if each and getattr(each, "__file__", None)]


def _imported_sources(hook: FileHook) -> Iterator[str]:
    return _local_imports(os.path.dirname(hook.path), hook.source, {hook.path})


def _local_imports(folder: str, source: str, seen: set[str], package: str = "") -> Iterator[str]:
    """Yield the text of the modules beside a file that it imports."""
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
                    with suppress(SyntaxError, ValueError):
                        yield (text := importlib.util.decode_source(pathlib.Path(path).read_bytes()))
                        yield from _local_imports(folder, text, seen, os.path.dirname(path))


class _Walker:
    """Describes a hook and all that it refers to as plain data, to be hashed.

    It leaves out what differs between two runs of the same program: addresses, line numbers and the order of sets.
    """

    def __init__(self, hook: Any, names: set[str], sees_state: bool = False) -> None:
        """Start at a hook. Of a module or a script's arguments, only the attributes in `names` count.

        The walk adds the names that it meets to `names`.
        """
        self.names = names
        self._sees_state = sees_state
        while isinstance(hook, functools.partial):
            hook = hook.func
        self._user_modules = {"__main__", getattr(hook, "__module__", "")}
        files = (getattr(sys.modules.get(name), "__file__", None) for name in self._user_modules)
        # A notebook has no file, and finds its modules in the current folder.
        self._folders = tuple(os.path.join(os.path.dirname(os.path.abspath(file or "x")), "") for file in files)
        self.modules: set[str] = set()  # the user's, as far as it has met them
        self._seen: dict[int, tuple[int, object]] = {}

    def _is_user_module(self, module: Any) -> bool:
        file = getattr(sys.modules.get(module), "__file__", None) or ""
        is_installed = file.startswith((os.path.dirname(os.__file__), _RAYBATCH)) or "-packages" in file
        if is_user_module := module in self._user_modules or (file.startswith(self._folders) and not is_installed):
            self.modules.add(str(module))
        return is_user_module

    def outline(self, value: Any, depth: int) -> object:
        """Return a value as nested lists of plain values."""
        if value is None or type(value) in (str, bytes, int, float, bool):
            return value
        if depth > _MAX_DEPTH:
            return "..."

        def inner(each: object) -> object:
            return self.outline(each, depth + 1)

        if isinstance(value, set | frozenset):
            return sorted(repr(self._outline_member(each, depth + 1)) for each in value)
        if isinstance(value, tuple):  # equal ones are one object or several, as the interpreter pleases
            return [getattr(value, "_fields", None), *map(inner, value)]
        if isinstance(value, _HASHED_BY_REPR) or type(value).__module__ in ("typing", "zoneinfo"):
            return repr(value)
        if id(value) in self._seen:
            return "the same as", self._seen[id(value)][0]
        self._seen[id(value)] = len(self._seen), value  # which keeps its id from being used again
        if isinstance(value, list | collections.deque | ValuesView | KeysView):
            return [inner(type(value)), *map(inner, value)]
        if isinstance(value, Mapping) and value is not os.environ:
            return inner([type(value), getattr(value, "default_factory", None), *value.items()])
        return inner(self._contents(value))

    def _outline_member(self, value: Any, depth: int) -> object:
        """Describe a member of a set, so that the order of the members leaves no trace."""
        count = len(self._seen)
        described = self.outline(value, depth)
        while len(self._seen) > count:
            self._seen.popitem()
        return described

    def _contents(self, value: Any) -> object:
        """Return the parts of a value that count in the hash."""
        if isinstance(value, types.CodeType):
            return value.co_code, value.co_names, value.co_consts, value.co_exceptiontable
        if isinstance(value, types.FunctionType):
            return self._function_contents(value)
        if isinstance(value, types.ModuleType) and not self._is_user_module(value.__name__):
            return value.__name__
        if isinstance(value, types.ModuleType | argparse.Namespace):
            return {name: each for name, each in sorted(vars(value).items()) if name in self.names and name[:2] != "__"}
        if isinstance(value, type):
            return self._class_contents(value) if self._is_user_module(value.__module__) else value.__name__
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
        return self._object_contents(value)

    def _function_contents(self, function: types.FunctionType) -> object:
        """Return a function's code, its defaults and what it refers to."""
        used = referenced_variables(function)
        if not self._is_user_module(function.__globals__.get("__name__")):
            # A library's decorator holds the user's function, and state of its own.
            closed = (used.get(name) for name in function.__code__.co_freevars)
            own = [each for each in closed if callable(each) and self._is_user_module(getattr(each, "__module__", ""))]
            return function.__name__, *(getattr(function, name, None) for name in ("__wrapped__", "registry")), own
        self.names.update(_names_in_code(function.__code__))
        used.pop("__file__", None)  # the program may move
        imports = "".join(f"{line}\n" for line in _imports_in(function.__code__))
        imported = [list(_local_imports(folder, imports, set())) for folder in self._folders]
        defaults = function.__defaults__, function.__kwdefaults__
        return function.__code__, defaults, used, vars(function), sorted({text for each in imported for text in each})

    def _class_contents(self, kind: type) -> object:
        members = {name: each for name, each in vars(kind).items() if not name.startswith("__") or callable(each)}
        schema = None
        with suppress(Exception):
            schema = kind.model_json_schema()  # type: ignore[attr-defined]
        return kind.__bases__, members, schema

    def _object_contents(self, value: Any) -> object:
        """Return an object's data, as far as its library has a stable way to show that."""
        kind = type(value)
        library = type(value).__module__.partition(".")[0]
        if library in ("builtins", "functools") and (names := [n for n in _WRAPPED_IN if hasattr(value, n)]):
            return getattr(value, names[0])
        if library == "jinja2" and hasattr(value, "root_render_func"):  # a template keeps no source
            return value.root_render_func.__code__
        if library == "pydantic" and hasattr(value, "json_schema"):
            return value.json_schema()
        if library == "numpy" and hasattr(value, "tobytes") and not value.dtype.hasobject:
            return value.shape, hashlib.sha256(value.tobytes()).hexdigest()
        if library == "pandas" and hasattr(value, "axes"):
            return [axis.tolist() for axis in value.axes], value.to_numpy()
        if library in ("numpy", "pandas", "torch", "pyarrow", "polars"):
            method = next((name for name in ("to_pylist", "to_dicts", "tolist") if hasattr(value, name)), None)
            if method:
                return getattr(value, method)()
            return str(value) if hasattr(value, "equals") else self._opaque_contents(value)
        is_a_record = dataclasses.is_dataclass(value) or hasattr(kind, "model_fields")
        if is_a_record or library in ("types", "textwrap") or self._is_user_module(kind.__module__):
            slots = [name for name in dir(kind) if isinstance(getattr(kind, name, None), types.MemberDescriptorType)]
            held = {name: getattr(value, name, None) for name in slots if not name.startswith("__")}
            return kind, getattr(value, "__dict__", None), held
        return self._opaque_contents(value)

    def _opaque_contents(self, value: object) -> str:
        """Describe a client, a lock or a model, whose state may differ at every run."""
        with suppress(Exception):
            if self._sees_state:
                from ray import cloudpickle

                return hashlib.sha256(cloudpickle.dumps(value)).hexdigest()
        return type(value).__name__


def _names_in_code(code: types.CodeType) -> Iterator[str]:
    """Yield the names in a code object, and its strings, which may be given to getattr."""
    yield from code.co_names
    for each in code.co_consts:
        yield from _names_in_code(each) if isinstance(each, types.CodeType) else [each] * isinstance(each, str)


def _imports_in(code: types.CodeType) -> Iterator[str]:
    """Yield the import statements within a code object. Code for Ray often imports inside a function."""
    module = ""
    for step in dis.get_instructions(code):
        if step.opname == "IMPORT_NAME" and (module := step.argval):
            yield f"import {module}"
        elif step.opname == "IMPORT_FROM" and module:
            yield f"import {module}.{step.argval}"
    for each in code.co_consts:
        yield from _imports_in(each) if isinstance(each, types.CodeType) else ()


def referenced_variables(function: types.FunctionType) -> Fields:
    """Return the globals and closure variables that a function reads, by name."""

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
