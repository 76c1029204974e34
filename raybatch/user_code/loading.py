"""Loads the user's preprocess, postprocess and predictor from a file, and calls a predictor."""

import functools
import hashlib
import inspect
import linecache
import os
import pickle
import sys
import tokenize
import traceback
import types
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from raybatch.column_types import to_plain_value
from raybatch.datatypes import Fields, Row
from raybatch.errors import Refused, RowError, describe, user_code_location

if TYPE_CHECKING:
    from raybatch.user_code.pickling import UserCode

Code = Callable[..., Any]  # a hook, a metric, or a predictor's class


@dataclass(frozen=True)
class FileHook:
    """A function or class of the user's file. It travels as source, so a worker needs no copy of the file."""

    path: str
    source: str
    name: str

    def load(self) -> Code:
        """Return the function or class itself, running the file's source if this process has not yet."""
        return cast(Code, getattr(_module(self.path, self.source), self.name))

    def __call__(self, /, *arguments: object, **options: object) -> object:
        return self.load()(*arguments, **options)


@functools.cache
def _module(path: str, source: str) -> types.ModuleType:
    module = types.ModuleType("raybatch_hooks_" + hashlib.sha256(source.encode()).hexdigest()[:8])
    module.__file__ = path
    sys.modules[module.__name__] = module
    if os.path.dirname(path) not in sys.path:
        sys.path.append(os.path.dirname(path))  # so that it can import the files beside it
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)  # for the line of an error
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
        location = f"{path}, line {lines[-1]}" if lines else path
        raise Refused(f"Cannot load {what} in {location}: {describe(error)}") from None
    return path, source, module


def load_named(path: str, name: str) -> FileHook:
    """Load a file, and return its function or class of this name."""
    path, source, module = _load(path, name)
    if not callable(getattr(module, name, None)):
        raise Refused(f"{path} does not define {name}.")
    return FileHook(path, source, name)


def load_file(path: str) -> Fields:
    """Return those of preprocess, postprocess, program and output_schema that the file defines."""
    path, source, module = _load(path, "the hooks")
    defined = [name for name in ("preprocess", "postprocess", "program") if callable(getattr(module, name, None))]
    found: Fields = {name: FileHook(path, source, name) for name in defined}
    if not found:
        raise Refused(f"{path} defines neither preprocess(row) nor postprocess(row), and no program(row, llm).")
    return found | ({"output_schema": module.output_schema} if hasattr(module, "output_schema") else {})


def takes_llm(program: Code) -> bool:
    """Return whether a program asks a model. Refuses one that cannot be called as a program."""
    function = program.load() if isinstance(program, FileHook) else program
    try:
        signature = inspect.signature(function)
    except ValueError:  # a built-in, such as dict
        return False

    def binds(count: int) -> bool:
        try:
            signature.bind(*range(count))
        except TypeError:
            return False
        return True

    if binds(1) and not (binds(2) and list(signature.parameters)[1] == "llm"):
        return False
    if not binds(2):
        raise Refused(f"program must take (row, llm), or only (row), and takes {signature}.")
    if inspect.isfunction(function) and not inspect.iscoroutinefunction(inspect.unwrap(function)):
        raise Refused("program(row, llm) must be an async def, in which each call is: await llm.chat(...)")
    return True


def load_predictor(predictor: "UserCode", path: str, pickled_settings: bytes) -> Callable[[list[Row]], Any]:
    """Construct the user's predictor, and return the function that predicts a batch. It runs in the child process."""
    return partial(_predict, predictor.load()(path, **pickle.loads(pickled_settings)))


def _predict(own: Any, rows: list[Row]) -> list[Any] | RowError:
    """Return a prediction or an error for each row, or one error for them all."""
    try:
        returned = own.predict(rows)
        if hasattr(returned, "iterrows"):
            returned = returned.to_dict("records")
        elif hasattr(returned, "tolist"):
            returned = returned.tolist()
    except (Exception, SystemExit) as error:
        if "CUDA error" in str(error):  # after which the device fails every row of this process
            raise
        return RowError(f"The model raised {describe(error)}{user_code_location(error)}")
    if not isinstance(returned, list | tuple) or len(returned) != len(rows):
        return RowError("predict must return a list with one prediction for each row.")
    return list(map(_plain, returned))


def _plain(prediction: object) -> Any:
    try:
        return to_plain_value(prediction)
    except RowError as error:
        return error
