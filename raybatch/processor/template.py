"""The --prompt template. What the model reads is what a person sees in the row, however the template uses it."""

import datetime
import functools
import json
from collections.abc import Collection, Iterator
from decimal import Decimal
from typing import Any

import jinja2
import jinja2.defaults
import jinja2.meta
from jinja2 import nodes
from jinja2.sandbox import SandboxedEnvironment
from jinja2.visitor import NodeTransformer

from raybatch.column_types import as_text, to_json
from raybatch.errors import Refused, RowError, describe
from raybatch.records import Row

WHOLE_ROW = "row"
_OWN = "_raybatch_"  # before the names that are moved out of a column's way
_NULL = "a value that it uses is null"


class _Missing(jinja2.ChainableUndefined):
    """A null, a NaN or a key that is not there, which formats spell differently. It can be tested, and not shown."""

    __slots__ = ()
    __str__ = __repr__ = __iter__ = __len__ = __contains__ = jinja2.Undefined._fail_with_undefined_error
    __hash__ = jinja2.Undefined.__hash__

    def __eq__(self, other: object) -> bool:
        return other is None or isinstance(other, _Missing)


def _seen(value: Any) -> Any:
    """A copy, so that a template cannot change the row either."""
    if isinstance(value, str):
        return value
    if isinstance(value, dict):
        return {as_text(key): _seen(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_seen, value))
    if isinstance(value, bytes):
        return _Missing("a value that it uses is binary") if (text := as_text(value)) is value else text
    return _Missing(_NULL) if value is None or value != value else value


def _printed(value: Any, is_inner: bool = False) -> Any:
    if isinstance(value, str | jinja2.Undefined):
        return value
    if isinstance(value, dict):
        return {_printed(key, True): _printed(inner, True) for key, inner in value.items()}
    if type(value) is list:
        return [_printed(inner, True) for inner in value]
    if value is None:
        return _Missing(_NULL)
    if callable(value) or isinstance(value, Iterator):
        raise ValueError(f"it prints a {type(value).__name__} and not a value; a join or () may be missing")
    # Within a list, Python would write datetime.date(2024, 1, 2).
    return str(value) if is_inner and not isinstance(value, int | float | tuple) else value


def _tojson(value: Any, indent: int | None = None) -> str:
    """Jinja's own is for a web page, and escapes accents, < and &. A null within the value is JSON's null."""

    def other(inner: Any) -> Any:
        if isinstance(inner, _Missing):
            return None
        if isinstance(inner, Decimal):
            return float(inner) if Decimal(str(float(inner))) == inner else str(inner)
        return json.loads(to_json(inner)) if isinstance(inner, datetime.date) else _printed(inner, True)

    if isinstance(value, _Missing):
        str(value)  # which raises
    return json.dumps(value, ensure_ascii=False, indent=indent, sort_keys=True, default=other)


class _Environment(SandboxedEnvironment):
    """{{ order.items }} means the field, and {{ order.items() }} the method."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        return self.getitem(obj, attribute) if isinstance(obj, dict) else self._data(super().getattr, obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        return self._data(super().getitem, obj, argument)

    def _data(self, get: Any, obj: Any, name: Any) -> Any:
        found = get(obj, name)
        return self.undefined(obj=obj, name=name) if callable(found) and not isinstance(found, _Missing) else found

    def method(self, obj: Any, name: str) -> Any:
        return super().getattr(obj, name)

    def call(self, context: Any, function: Any, /, *arguments: Any, **options: Any) -> Any:
        returned = super().call(context, function, *arguments, **options)
        return _Missing(_NULL) if returned is None else returned


def _environment() -> _Environment:
    made = _Environment(undefined=_Missing, finalize=lambda value: _printed(value), keep_trailing_newline=True)
    made.globals = {_OWN + name: function for name, function in made.globals.items()}
    made.filters |= {"tojson": _tojson, f"{_OWN}method": made.method}
    made.tests["none"] = lambda value: value is None or isinstance(value, _Missing)
    return made


_ENVIRONMENT = _environment()


class _ColumnsFirst(NodeTransformer):
    """Jinja keeps a name such as range or namespace only where the template calls it."""

    def __init__(self, macros: Collection[str]) -> None:
        self._functions = jinja2.defaults.DEFAULT_NAMESPACE.keys() - set(macros)

    def visit_Call(self, call: nodes.Call) -> nodes.Call:
        self.generic_visit(call)
        called = call.node
        if isinstance(called, nodes.Name) and called.name in self._functions:
            called.name = _OWN + called.name
        elif isinstance(called, nodes.Getattr):
            call.node = nodes.Filter(called.node, f"{_OWN}method", [nodes.Const(called.attr)], [], None, None)
        return call

    def visit_Name(self, name: nodes.Name) -> nodes.Name:
        return nodes.Name(f"{_OWN}self", name.ctx) if name.name == "self" else name

    def visit_Output(self, output: nodes.Output) -> nodes.Output:
        output.nodes = list(map(self._column, output.nodes))
        self.generic_visit(output)
        return output

    def _column(self, printed: nodes.Expr) -> nodes.Expr:
        """Nobody prints the constant in {{ true }}, and a column of right answers may have that name."""
        if isinstance(printed, nodes.Filter) and printed.node:
            printed.node = self._column(printed.node)
        is_word = isinstance(printed, nodes.Const) and isinstance(printed.value, bool | None)
        return nodes.Name(str(printed.value).lower(), "load") if is_word else printed  # type: ignore[attr-defined]


def _parsed(source: str) -> nodes.Template:
    tree = _ENVIRONMENT.parse(source)
    _ColumnsFirst([macro.name for macro in tree.find_all(nodes.Macro)]).visit(tree)
    tree.set_lineno(1).set_environment(_ENVIRONMENT)
    return tree


@functools.cache
def _compiled(source: str) -> jinja2.Template:
    return _ENVIRONMENT.from_string(_parsed(source))


def spelled_as(name: str, columns: Collection[str]) -> str | None:
    """The column of that name or, failing that, the only one that differs from it in letter case."""
    if name in columns:
        return name
    alike = [column for column in columns if column.casefold() == name.casefold()]
    return alike[0] if len(alike) == 1 else None


class Template:
    def __init__(self, source: str) -> None:
        self._source = source
        try:
            tree = _parsed(source)
            self._names = {name: name.removeprefix(_OWN) for name in jinja2.meta.find_undeclared_variables(tree)}
            _compiled(source)
        except (jinja2.TemplateError, RecursionError) as error:
            raise Refused(f"The prompt is not a valid Jinja template: {describe(error)}") from None
        guarded = {
            node.node.name.removeprefix(_OWN)
            for node in tree.find_all((nodes.Filter, nodes.Test))
            if isinstance(node, nodes.Filter | nodes.Test)
            and node.name in ("default", "d", "defined", "undefined")
            and isinstance(node.node, nodes.Name)
        }
        self.variables = set(self._names.values())
        self.required = self.variables - guarded - {WHOLE_ROW}

    def render(self, row: Row) -> str:
        values = {}
        for name, wanted in self._names.items():
            if column := spelled_as(wanted, row):
                values[name] = _seen(row[column])
            elif wanted == WHOLE_ROW:
                values[name] = _seen(row)
        try:
            return _compiled(self._source).render(values)
        except Exception as error:
            nulls = ", ".join(sorted(self._names[name] for name in values if isinstance(values[name], _Missing)))
            cause = f"{describe(error).partition(': ')[2]}{f' (null here: {nulls})' if nulls else ''}"
            raise RowError(f"The prompt template failed: {cause}.") from None
