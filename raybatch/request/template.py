"""The --prompt template. What the model reads is what a person sees in the row, however the template uses it."""

import datetime
import functools
import json
import re
from collections.abc import Callable, Collection, Iterator
from contextvars import ContextVar
from decimal import Decimal
from typing import Any

import jinja2
import jinja2.defaults
import jinja2.meta
from jinja2 import nodes
from jinja2.sandbox import SandboxedEnvironment
from jinja2.visitor import NodeTransformer

from raybatch.column_types import as_text, to_json
from raybatch.datatypes import Row
from raybatch.errors import RowError, describe, refusing, suggest

WHOLE_ROW = "row"
_RESERVED_PREFIX = "_raybatch_"  # before the names that are moved out of a column's way
_NULL = "a value that it uses is null"
_BINARY = "a value that it uses is binary"
_TEXT_FILTERS = ("trim", "lower", "upper", "title", "truncate", "tojson")
_SPACED_NAME = re.compile(r"\{\{\s*(\w+(?: \w+)+)\s*}}")
# As in Python's format strings: {text}, {meta.title}, {text!r} or {price:.2f}. LaTeX's \boxed{answer} is none.
_SINGLE_BRACES = re.compile(
    r"""(\\[a-zA-Z]{2,})?\{ *(?:row\[['"]?)?(\w[\w -]{0,200}?)(?:['"]?]|[.\[!][^{}\s]+|:[<>^.,\d][^{}\s]*)? *}"""
)
_Keys = dict[str, "_Keys"] | None  # the keys of a value that are read, or None for all of it
_PRINTED: ContextVar[list[str] | None] = ContextVar("printed", default=None)


class _Missing(jinja2.ChainableUndefined):
    """A null, a NaN or a key that is not there, which formats spell differently. It can be tested, and not shown."""

    __slots__ = ()
    __str__ = __repr__ = __iter__ = __len__ = __contains__ = jinja2.Undefined._fail_with_undefined_error
    __hash__ = jinja2.Undefined.__hash__

    def __eq__(self, other: object) -> bool:
        return other is None or isinstance(other, _Missing)


class _InnerNull(_Missing):
    """A null within a list or a mapping. Where that is printed whole, the null is part of what a person sees."""

    __slots__ = ()

    def __repr__(self) -> str:  # type: ignore[override]
        return "null"


class _Decimal(Decimal):
    """A decimal that prints without an exponent."""

    def __str__(self) -> str:
        return format(self, "f")  # and never 0E-18


class _QuotedBlank(str):
    """A blank text as JSON, which its quotes do not make a value."""


class _Constant(str):
    """A printed text that comes from the job's own fields, and so is none of the row's values."""


def _template_value(value: object, null: type[_Missing] = _Missing) -> object:
    """Return a value as a template sees it. It is a copy, so that a template cannot change the row."""
    if isinstance(value, str):
        return value
    if isinstance(value, dict):
        return {as_text(key): _template_value(inner, _InnerNull) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_template_value(inner, _InnerNull) for inner in value]
    if isinstance(value, bytes):
        return _Missing(_BINARY) if (text := as_text(value)) is value else text
    if value is None or value != value:
        return null(_NULL)
    return _Decimal(value) if isinstance(value, Decimal) else value


class _Row(dict[str, object]):
    """The variable `row`, in which row['my column'] finds a column as a bare name does."""

    def __missing__(self, name: object) -> object:
        return self[column] if (column := find_column(str(name), self)) else _Missing(f"the row has no {name!r}")


def _printable(value: object, is_inner: bool = False) -> object:
    """Return a value as it is to be printed. A function or an iterator raises ValueError."""
    if isinstance(value, str | jinja2.Undefined):
        return value
    if isinstance(value, dict):
        return {_printable(key, True): _printable(inner, True) for key, inner in value.items()}
    if type(value) is list:
        return [_printable(inner, True) for inner in value]
    if value is None:
        return _Missing(_NULL)
    if callable(value) or isinstance(value, Iterator):
        raise ValueError(f"it prints a {type(value).__name__} and not a value; a join or () may be missing")
    # Within a list, Python would write datetime.date(2024, 1, 2).
    return str(value) if is_inner and not isinstance(value, int | float | tuple) else value


def _finalize(value: object) -> object:
    shown = _printable(value)
    if (found := _PRINTED.get()) is not None and not isinstance(shown, _Constant):
        found.append("" if isinstance(shown, _QuotedBlank) else str(shown))
    return shown


def _tojson(value: object, indent: int | None = None) -> str:
    """Return a value as JSON, in which a null is JSON's null.

    Jinja's own filter is for a web page, and escapes accents, < and &.
    """

    def other(inner: object) -> object:
        if isinstance(inner, _Missing):
            return str(inner) if inner._undefined_hint == _BINARY else None  # the first raises
        if isinstance(inner, Decimal):
            return float(inner) if Decimal(str(float(inner))) == inner else str(inner)
        return json.loads(to_json(inner)) if isinstance(inner, datetime.date) else _printable(inner, True)

    if isinstance(value, _Missing):
        str(value)  # which raises
    text = json.dumps(value, ensure_ascii=False, indent=indent, sort_keys=True, default=other)
    return _QuotedBlank(text) if isinstance(value, str) and not value.strip() else text


def _as_constant(value: object) -> _Constant:
    """Return a part of `choices` or `schema` as text. A mapping is JSON, with its keys in their order."""
    is_mapping = isinstance(value, dict)
    return _Constant(json.dumps(value, ensure_ascii=False, default=lambda _: None) if is_mapping else _printable(value))


class _Environment(SandboxedEnvironment):
    """Jinja's sandbox, in which {{ order.items }} means the field, and {{ order.items() }} the method."""

    def getattr(self, obj: object, attribute: str) -> object:
        return self.getitem(obj, attribute) if isinstance(obj, dict) else self._data(super().getattr, obj, attribute)

    def getitem(self, obj: object, argument: Any) -> object:
        return self._data(super().getitem, obj, argument)

    def _data(self, get: Any, obj: object, name: Any) -> object:
        found = get(obj, name)
        return self.undefined(obj=obj, name=name) if callable(found) and not isinstance(found, _Missing) else found

    def method(self, obj: object, name: str) -> object:
        return super().getattr(obj, name)

    def call(self, context: Any, function: Any, /, *arguments: object, **options: object) -> object:
        returned = super().call(context, function, *arguments, **options)
        return _Missing(_NULL) if returned is None else returned


def _null_safe(name: str, original: Callable[..., object]) -> Callable[..., object]:
    """Wrap a filter that would take a null for an empty list, or fail at one in spite of a default."""

    @functools.wraps(original)
    def checked(*arguments: object, **options: object) -> object:
        value, *others = arguments[hasattr(original, "jinja_pass_arg") :]
        if not isinstance(value, _Missing):
            return original(*arguments, **options)
        return original(None, *others, **options) if name in ("int", "float") and (others or options) else str(value)

    return checked


def _pairs(value: object) -> object:
    return value.items() if isinstance(value, dict) else value


def _environment() -> _Environment:
    made = _Environment(undefined=_Missing, finalize=_finalize, keep_trailing_newline=True)
    made.globals = {_RESERVED_PREFIX + name: function for name, function in made.globals.items()}
    made.filters |= {"tojson": _tojson, f"{_RESERVED_PREFIX}method": made.method, f"{_RESERVED_PREFIX}pairs": _pairs}
    made.filters[f"{_RESERVED_PREFIX}constant"] = _as_constant
    for name in ("map", "select", "reject", "selectattr", "rejectattr", "items", "int", "float"):
        made.filters[name] = _null_safe(name, made.filters[name])
    made.tests["none"] = lambda value: value is None or isinstance(value, _Missing)
    return made


_ENVIRONMENT = _environment()


class _ColumnsFirst(NodeTransformer):
    """Rewrites a template so that a name such as range is a column, except where the template calls it."""

    def __init__(self, macros: Collection[str]) -> None:
        self._functions = jinja2.defaults.DEFAULT_NAMESPACE.keys() - set(macros)

    def visit_Call(self, call: nodes.Call) -> nodes.Call:
        self.generic_visit(call)
        called = call.node
        if isinstance(called, nodes.Name) and called.name in self._functions:
            called.name = _RESERVED_PREFIX + called.name
        elif isinstance(called, nodes.Getattr):
            call.node = nodes.Filter(
                called.node, f"{_RESERVED_PREFIX}method", [nodes.Const(called.attr)], [], None, None
            )
        return call

    def visit_For(self, loop: nodes.For) -> nodes.For:
        """Make {% for key, value in map %} go over the pairs. It would split each key into its letters."""
        self.generic_visit(loop)
        if isinstance(loop.target, nodes.Tuple):
            loop.iter = nodes.Filter(loop.iter, f"{_RESERVED_PREFIX}pairs", [], [], None, None)
        return loop

    def visit_Name(self, name: nodes.Name) -> nodes.Name:
        return nodes.Name(f"{_RESERVED_PREFIX}self", name.ctx) if name.name == "self" else name

    def visit_Output(self, output: nodes.Output) -> nodes.Output:
        output.nodes = list(map(self._column, output.nodes))
        self.generic_visit(output)
        return output

    def _column(self, printed: nodes.Expr) -> nodes.Expr:
        """Turn a printed {{ true }} into a column's name. Nobody prints the constant, and a column may be so named."""
        if isinstance(printed, nodes.Filter) and printed.node:
            printed.node = self._column(printed.node)
        is_word = isinstance(printed, nodes.Const) and isinstance(printed.value, bool | None)
        return nodes.Name(str(printed.value).lower(), "load") if is_word else printed  # type: ignore[attr-defined]


class _MarkConstants(NodeTransformer):
    """Rewrites a template so that it marks what it prints of these variables alone, also in a loop over them."""

    def __init__(self, constants: Collection[str]) -> None:
        self._constants = set(constants)

    def _is_constant(self, expression: nodes.Node) -> bool:
        names = _names_within(expression)
        return bool(names) and names <= self._constants

    def visit_For(self, loop: nodes.For) -> nodes.Node:
        own = {"loop", *_names_within(loop.target)}
        inner = self._constants | own if self._is_constant(loop.iter) else self._constants - own
        return _MarkConstants(inner).generic_visit(loop)

    def visit_Output(self, output: nodes.Output) -> nodes.Output:
        output.nodes = [
            nodes.Filter(each, f"{_RESERVED_PREFIX}constant", [], [], None, None) if self._is_constant(each) else each
            for each in output.nodes
        ]
        return output


def _names_within(node: nodes.Node) -> set[str]:
    return {each.name for each in (node, *node.find_all(nodes.Name)) if isinstance(each, nodes.Name)}


def _parsed(source: str, constants: Collection[str] = ()) -> nodes.Template:
    tree = _ENVIRONMENT.parse(source)
    _ColumnsFirst([macro.name for macro in tree.find_all(nodes.Macro)]).visit(tree)
    _MarkConstants(constants).visit(tree)
    tree.set_lineno(1).set_environment(_ENVIRONMENT)
    return tree


@functools.cache
def _compiled(source: str, constants: tuple[str, ...] = ()) -> jinja2.Template:
    token = _PRINTED.set(None)  # compiling prints the template's literals, which are no row's values
    try:
        return _ENVIRONMENT.from_string(_parsed(source, constants))
    finally:
        _PRINTED.reset(token)


def find_column(name: str, columns: Collection[str]) -> str | None:
    """Return the column of that name or, failing that, the only one that differs from it in letter case."""
    if name in columns:
        return name
    alike = [column for column in columns if column.casefold() == name.casefold()]
    return alike[0] if len(alike) == 1 else None


def reference_to(column: str) -> str:
    """Return the Jinja expression that prints a column."""
    return f"{{{{ {column if column.isidentifier() else f'{WHOLE_ROW}[{column!r}]'} }}}}"


def suggest_column(name: str, columns: Collection[str]) -> str:
    """Return a "did you mean" sentence, in which a name that a template cannot say bare has its row[...]."""
    usual = suggest(name, columns)
    meant = next((each for each in columns if not each.isidentifier() and f"'{each}'" in usual), None)
    return f" Did you mean {reference_to(meant)}?" if meant else usual


def _names_in_single_braces(source: str) -> dict[str, str]:
    """Return each name with the text that holds it, apart from those within {% raw %}."""
    found = dict[str, str]()
    is_raw = False
    for _, kind, text in _ENVIRONMENT.lex(source):
        is_raw = kind == "raw_begin" or (is_raw and kind != "raw_end")
        if kind == "data" and not is_raw:
            found |= {match[2]: match[0] for match in _SINGLE_BRACES.finditer(text) if not match[1]}
    return found


def _keys_read(tree: nodes.Template) -> dict[str, _Keys]:
    """Return for each variable the keys through which alone the template reads it, as in quiz.parsed.title."""
    found: dict[str, _Keys] = {}

    def add(keys: dict[str, _Keys], path: list[str]) -> None:
        first, *rest = path
        if not rest:
            keys[first] = None
        elif (inner := keys.setdefault(first, {})) is not None:
            add(inner, rest)

    def visit(node: nodes.Node, path: list[str]) -> None:
        match node:
            case nodes.Name(name=name):
                add(found, [name, *path])
            case nodes.Getattr(node=inner, attr=key) | nodes.Getitem(node=inner, arg=nodes.Const(value=str(key))):
                visit(inner, [key, *path])
            case _:
                for child in node.iter_child_nodes():
                    visit(child, [])

    visit(tree, [])
    return found


def _only(keys: _Keys, value: object) -> object:
    """Return a mapping without what is not read. Each of a row's elements would otherwise copy the list of them all."""
    if keys and isinstance(value, dict) and keys.keys() <= value.keys():
        return {key: _only(inner, value[key]) for key, inner in keys.items()}
    return value


def _plain_parts(tree: nodes.Template) -> list[str | tuple[str, ...]] | None:
    """Return the texts and the paths of a template that only prints values, as in {{ quiz.response }}, or else None."""
    parts: list[str | tuple[str, ...]] = []
    for output in tree.body:
        if not isinstance(output, nodes.Output):
            return None
        for node in output.nodes:
            keys: tuple[str, ...] = ()
            while isinstance(node, nodes.Getattr):
                keys = node.attr, *keys
                node = node.node
            if isinstance(node, nodes.Name):
                parts.append((node.name.removeprefix(_RESERVED_PREFIX), *keys))
            elif isinstance(node, nodes.TemplateData):
                parts.append(node.data)
            else:
                return None
    return parts


def _printed_row_key(printed: nodes.Node) -> str | None:
    while isinstance(printed, nodes.Filter) and printed.node and printed.name in _TEXT_FILTERS:
        printed = printed.node
    match printed:
        case nodes.Getitem(node=nodes.Name(name=name), arg=nodes.Const(value=str(key))) if name == WHOLE_ROW:
            return key
        case nodes.Getattr(node=nodes.Name(name=name), attr=key) if name == WHOLE_ROW:
            return key
    return None


class Template:
    """A Jinja template over a row, with the columns that it reads. An invalid one raises Refused.

    `constants` are the values of variables for which a row has no column, or a null.
    """

    def __init__(self, source: str, name: str = "prompt", constants: Row | None = None) -> None:
        self._source = source
        self._constants = constants or {}
        self.name = name
        spaced = _SPACED_NAME.search(source)
        advice = f" (for a name with a space, write {reference_to(spaced[1])})" if spaced else ""
        with refusing(f"The {name} is not a valid Jinja template{advice}", jinja2.TemplateError, RecursionError):
            tree = _parsed(source)
            self._names = {
                each: each.removeprefix(_RESERVED_PREFIX) for each in jinja2.meta.find_undeclared_variables(tree)
            }
            _compiled(source)
        guarded = {
            node.node.name.removeprefix(_RESERVED_PREFIX)
            for node in tree.find_all((nodes.Filter, nodes.Test))
            if isinstance(node, nodes.Filter | nodes.Test)
            and node.name in ("default", "d", "defined", "undefined")
            and isinstance(node.node, nodes.Name)
        }
        self._keys_read = _keys_read(tree)
        self._plain_parts = _plain_parts(tree)
        self.variables = set(self._names.values())
        self.required = self.variables - guarded - {WHOLE_ROW, *self._constants}
        is_own = any(each.name == WHOLE_ROW and each.ctx != "load" for each in tree.find_all(nodes.Name))
        printed = (each for output in tree.body if isinstance(output, nodes.Output) for each in output.nodes)
        # Without these, as in {{ row['my column'] }}, every row fails. Any other key may well be optional.
        self.printed_keys = set() if is_own else set(filter(None, map(_printed_row_key, printed)))
        self.in_single_braces = _names_in_single_braces(source)

    def check_braces(self, columns: Collection[str]) -> None:
        """Raise RowError for a column's name in single braces, which the model would get in the place of its value."""
        for name, written in self.in_single_braces.items():
            if column := find_column(name, columns):
                raise RowError(
                    f"The {self.name} has {written}, which is sent as it stands. Write {reference_to(column)} for the "
                    f"column's value, or {{% raw %}}{written}{{% endraw %}} for that very text."
                )

    def needs(self, columns: Collection[str]) -> list[str]:
        """Return the columns without which it fails. One that is named row takes the whole row's place."""
        return sorted(self.required | (set() if find_column(WHOLE_ROW, columns) else self.printed_keys))

    def constants_beside(self, columns: Collection[str]) -> set[str]:
        """Return the names of the constants whose place none of these columns takes."""
        return {name for name in self._constants if not find_column(name, columns)}

    def paths(self) -> Iterator[list[str | int]]:
        """Yield each path by which it reaches into a column, as in quiz.parsed.questions[0]."""
        tree = _parsed(self._source)
        own = {name.name for name in tree.find_all(nodes.Name) if name.ctx != "load"}
        for node in tree.find_all((nodes.Getattr, nodes.Getitem)):
            path: list[str | int] = []
            while isinstance(node, nodes.Getattr) or (
                isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Const)
            ):
                path.insert(0, node.attr if isinstance(node, nodes.Getattr) else node.arg.value)  # type: ignore[attr-defined]
                node = node.node
            if path and isinstance(node, nodes.Name) and node.name not in own:
                yield [node.name, *path]

    def values(self, row: Row) -> list[str]:
        """Return what its expressions print."""
        return self._rendered_with_values(row)[1]

    def render_not_blank(self, row: Row) -> str:
        """Render it, and raise RowError if all that it prints is blank. A default for every column allows that."""
        if text := self._of_plain_texts(row):
            return text
        text, printed = self._rendered_with_values(row)
        if printed and not any(map(str.strip, printed)) and (names := sorted(self.required | self.printed_keys)):
            raise RowError(f"The {self.name} is empty: every value that it prints is blank ({', '.join(names)}).")
        return text

    def _of_plain_texts(self, row: Row) -> str:
        """Return the text if it only prints texts that are not blank, or else "". Jinja takes ten times as long."""
        text = ""
        for part in self._plain_parts or ():
            value: object = part
            if type(part) is tuple:
                value = row
                for key in part:
                    value = value.get(key) if type(value) is dict else None
                if type(value) is not str or not value or value.isspace():
                    return ""
            text += value  # type: ignore[operator]
        return text

    def _rendered_with_values(self, row: Row) -> tuple[str, list[str]]:
        found: list[str] = []
        token = _PRINTED.set(found)
        try:
            return self.render(row), found
        finally:
            _PRINTED.reset(token)

    def render(self, row: Row) -> str:
        """Return the text for a row, or raise RowError."""
        values = {}
        for name, wanted in self._names.items():
            if column := find_column(wanted, row):
                values[name] = _template_value(_only(self._keys_read.get(name), row[column]))
            elif wanted == WHOLE_ROW:
                values[name] = _Row({column: _template_value(value, _InnerNull) for column, value in row.items()})
        constants: tuple[str, ...] = ()
        for name, constant in self._constants.items():
            if name in self._names and (name not in values or isinstance(values[name], _Missing)):
                values[name] = _template_value(constant)
                constants += (name,)
        try:
            return _compiled(self._source, constants).render(values)
        except Exception as error:
            used = {self._names[name]: value for name, value in values.items()}
            used |= {
                key: _template_value(row[column]) for key in self.printed_keys if (column := find_column(key, row))
            }
            nulls = ", ".join(sorted(name for name, value in used.items() if isinstance(value, _Missing)))
            cause = f"{describe(error).partition(': ')[2]}{f' (null here: {nulls})' if nulls else ''}"
            raise RowError(f"The {self.name} template failed: {cause}.") from None
