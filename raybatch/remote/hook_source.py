"""Turns hooks from a notebook cell into the text of a hooks file. A pickle would not load under another Python."""

import ast
import inspect
import re
import sys
import types
from typing import Any

from raybatch.datatypes import Fields
from raybatch.errors import Refused
from raybatch.user_code.code_digest import referenced_variables
from raybatch.user_code.loading import Code

_Named = ast.FunctionDef | ast.AsyncFunctionDef
_Definition = _Named | ast.Lambda


def as_file(hooks: dict[str, Code]) -> str:
    """Return the source of a module that defines these hooks and everything that they use."""
    writer = _Writer({getattr(hook, "__module__", "") for hook in hooks.values()} | {"__main__"})
    for name, hook in hooks.items():
        if not isinstance(hook, types.FunctionType):
            raise Refused(f"{name} is a {type(hook).__name__}. Only a function travels; or use a hooks file.")
        writer.bind(name, hook, name)
    return "\n\n".join([*sorted(writer.imports), *writer.definitions]) + "\n"


class _Writer:
    """Collects the imports and definitions of a hooks file. Functions of the modules in `homes` are copied."""

    def __init__(self, homes: set[str]) -> None:
        self._homes = homes
        self._bound: Fields = {}
        self.imports: set[str] = set()
        self.definitions: list[str] = []

    def bind(self, name: str, value: object, user: str) -> None:
        """Add what gives `name` this value: an import, a function or a literal.

        `user` is the function that needs it.
        """
        if name in self._bound:
            if self._bound[name] is not value:
                raise Refused(f"The hooks use the name '{name}' for two different things. Rename one.")
            return
        self._bound[name] = value
        module = getattr(value, "__module__", None)
        own_name = getattr(value, "__name__", None)
        if isinstance(value, types.ModuleType):
            self.imports.add(f"import {own_name} as {name}")
        elif module not in self._homes and getattr(sys.modules.get(str(module)), str(own_name), _ABSENT) is value:
            self.imports.add(f"from {module} import {own_name} as {name}")
        elif isinstance(value, types.FunctionType):
            self._define(name, value)
        else:
            self.definitions.append(f"{name} = {_literal(value, name, user)}")

    def _define(self, name: str, function: types.FunctionType) -> None:
        """Add a function's source, after everything that it refers to."""
        node = _node(name, function)
        arguments = node.args

        def default(value: object) -> ast.expr:
            return ast.parse(_literal(value, "a default argument", name), mode="eval").body

        arguments.defaults = [default(value) for value in function.__defaults__ or ()]
        keywords = function.__kwdefaults__ or {}
        arguments.kw_defaults = [default(keywords[a.arg]) if a.arg in keywords else None for a in arguments.kwonlyargs]
        for argument in ast.walk(arguments):
            if isinstance(argument, ast.arg):
                argument.annotation = None  # which may name what does not travel
        if isinstance(node, _Named):
            node.name = name
            node.returns = None
        text = ast.unparse(node) if isinstance(node, _Named) else f"{name} = {ast.unparse(node)}"
        try:
            compile(text, name, "exec")
        except SyntaxError as error:
            raise Refused(f"{name} cannot travel as source: {error.msg}. Use a hooks file.") from None

        used = referenced_variables(function)
        for other, value in used.items():
            self.bind(other, value, name)
        for attribute in ast.walk(node):  # xml.etree works only after an import of its own
            if isinstance(attribute, ast.Attribute):
                first, _, rest = ast.unparse(attribute).partition(".")
                if inspect.ismodule(used.get(first)) and (inner := f"{used[first].__name__}.{rest}") in sys.modules:
                    self.imports.add(f"__import__({inner!r})")
        self.definitions.append(text)


_ABSENT = object()


def _node(name: str, function: types.FunctionType) -> _Definition:
    """Return the syntax tree of a function's definition."""
    code = function.__code__
    try:
        tree = ast.parse("".join(inspect.findsource(code)[0]))
    except (OSError, SyntaxError):
        tree = ast.Module([], [])
    # Several lambdas may share a line. The right one is the innermost that holds every instruction.
    spans = [((a, c), (b, d)) for a, b, c, d in code.co_positions() if a and b and c is not None and d]
    found = []
    for node in ast.walk(tree):
        if isinstance(node, _Named) and node.name == code.co_name:
            if node.decorator_list and node.decorator_list[0].lineno == code.co_firstlineno:
                raise Refused(f"{name} has a decorator, and so cannot travel as source. Use a hooks file.")
            found += [node] if node.lineno == code.co_firstlineno else []
        elif isinstance(node, ast.Lambda) and code.co_name == "<lambda>" and node.lineno == code.co_firstlineno:
            start, end = (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)
            found += [node] if all(start <= first and last <= end for first, last in spans) else []  # type: ignore[list-item]
    if not found:
        raise Refused(f"The source of {name} cannot be found, so it cannot travel. Use a hooks file.")
    return found[-1]


def _literal(value: Any, name: str, user: str, depth: int = 0) -> str:
    """Return source code for a constant. It is always the same text, since a run's fingerprint covers it."""

    def inner(each: object) -> str:
        return _literal(each, name, user, depth + 1)

    kind = type(value)
    if value is None or kind in (str, bytes, int, bool):
        return repr(value)
    if kind is float:
        return f"float('{value!r}')"
    if kind is re.Pattern:
        return f"__import__('re').compile({value.pattern!r}, {value.flags})"
    if kind is dict and depth < 50:
        return "{" + ", ".join(f"{inner(key)}: {inner(each)}" for key, each in value.items()) + "}"
    if kind in (list, tuple, set, frozenset) and depth < 50:
        members = list(map(inner, value))
        return f"{kind.__name__}([{', '.join(members if kind in (list, tuple) else sorted(members))}])"
    what = "a class" if isinstance(value, type) else f"a {kind.__name__}"
    raise Refused(
        f"{user} uses '{name}', which {'holds' if depth else 'is'} {what}. Only imports, functions and plain "
        "constants travel: make it inside the function, or use a hooks file."
    )
