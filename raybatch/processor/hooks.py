"""The user's preprocess and postprocess, given as functions or as a file."""

import dis
import functools
import hashlib
import os
import re
import sys
import tokenize
import traceback
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from raybatch.errors import Refused, describe

Hook = Callable[[dict[str, Any]], Any]


@dataclass(frozen=True)
class FileHook:
    """A function or class of the user's file. It travels as source, so a worker needs no copy of the file."""

    path: str
    source: str
    name: str

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        return getattr(_module(self.path, self.source), self.name)(*arguments, **options)


@functools.cache
def _module(path: str, source: str) -> types.ModuleType:
    module = types.ModuleType("raybatch_hooks_" + hashlib.sha256(source.encode()).hexdigest()[:8])
    module.__file__ = path
    sys.modules[module.__name__] = module
    if os.path.dirname(path) not in sys.path:
        sys.path.append(os.path.dirname(path))  # so that it can import the files beside it
    exec(compile(source, path, "exec"), vars(module))
    return module


def _load(given: str, what: str) -> tuple[str, str, types.ModuleType]:
    path = os.path.abspath(given)
    try:
        with tokenize.open(path) as file:
            source = file.read()
        module = _module(path, source)
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
        place = f"{path}, line {lines[-1]}" if lines else path
        raise Refused(f"Cannot load {what} in {place}: {describe(error)}") from None
    return path, source, module


def load_named(path: str, name: str) -> FileHook:
    path, source, module = _load(path, name)
    if not callable(getattr(module, name, None)):
        raise Refused(f"{path} does not define {name}.")
    return FileHook(path, source, name)


def load_file(path: str) -> dict[str, Any]:
    """Those of preprocess, postprocess and output_schema that the file defines."""
    path, source, module = _load(path, "the hooks")
    found: dict[str, Any] = {
        name: FileHook(path, source, name)
        for name in ("preprocess", "postprocess")
        if callable(getattr(module, name, None))
    }
    if not found:
        raise Refused(f"{path} defines neither preprocess(row) nor postprocess(row).")
    return found | ({"output_schema": module.output_schema} if hasattr(module, "output_schema") else {})


def digest(hook: Callable[..., Any] | None) -> str | None:
    """Changes when a file's text does, or a function's code or the values and functions that it refers to."""
    if hook is None:
        return None
    outline = hook.source if isinstance(hook, FileHook) else repr(_outline(hook, getattr(hook, "__module__", ""), ()))
    return hashlib.sha256(outline.encode(errors="backslashreplace")).hexdigest()[:32]


def _outline(value: Any, home: str, path: tuple[int, ...]) -> Any:
    """Leaves out what differs between two runs of the same program: addresses, line numbers and the order of sets."""
    if value is None or isinstance(value, str | bytes | int | float):
        return value
    if id(value) in path or len(path) > 12:
        return "..."
    inner = functools.partial(_outline, home=home, path=(*path, id(value)))
    if isinstance(value, list | tuple):
        return [inner(each) for each in value]
    if isinstance(value, set | frozenset):
        return sorted(repr(inner(each)) for each in value)
    if isinstance(value, dict):
        return [(inner(key), inner(each)) for key, each in value.items()]
    if isinstance(value, re.Pattern):
        return value.pattern, value.flags
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_names, inner(value.co_consts)
    if isinstance(value, functools.partial):
        return _outline([value.func, value.args, value.keywords], value.func.__module__, (*path, id(value)))
    if isinstance(value, types.MethodType):
        return inner([value.__func__, value.__self__])
    if isinstance(value, types.FunctionType) and value.__module__ == home:
        return inner([value.__code__, value.__defaults__, value.__kwdefaults__, referred_to(value)])
    if isinstance(value, type) and value.__module__ == home:
        return inner({name: each for name, each in vars(value).items() if name[0] != "_" or callable(each)})
    if type(value).__module__ == home:
        return inner([type(value), getattr(value, "__dict__", None)])
    return getattr(value, "__name__", type(value).__name__)


def referred_to(function: types.FunctionType) -> dict[str, Any]:
    """The globals and closure variables that a function reads, by name."""

    def global_names(code: types.CodeType) -> list[str]:
        own = [each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
        nested = (global_names(each) for each in code.co_consts if isinstance(each, types.CodeType))
        return own + [name for names in nested for name in names]

    scope = function.__globals__
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    found = {name: scope[name] for name in global_names(function.__code__) if name in scope}
    return found | {name: cell.cell_contents for name, cell in cells}
