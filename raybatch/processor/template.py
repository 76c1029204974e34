"""The --prompt template."""

import functools
from collections.abc import Collection, Mapping
from typing import Any

import jinja2
import jinja2.meta
import jinja2.nodes
from jinja2.sandbox import SandboxedEnvironment

from raybatch.errors import Refused, RowError, describe
from raybatch.records import Row

WHOLE_ROW = "row"


def _no_nulls(value: Any) -> Any:
    if value is None:
        raise ValueError("a value that it uses is null")  # the model would read the word "None"
    return value


class _Environment(SandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        # {{ order.items }} means the field, not the dict's method.
        return obj[attribute] if isinstance(obj, dict) and attribute in obj else super().getattr(obj, attribute)


_ENVIRONMENT = _Environment(undefined=jinja2.StrictUndefined, finalize=_no_nulls, keep_trailing_newline=True)


@functools.cache
def _compiled(source: str) -> jinja2.Template:
    return _ENVIRONMENT.from_string(source)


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
            tree = _ENVIRONMENT.parse(source)
            self.variables = jinja2.meta.find_undeclared_variables(tree)
            _compiled(source)
        except (jinja2.TemplateError, RecursionError) as error:
            raise Refused(f"The prompt is not a valid Jinja template: {describe(error)}") from None
        guarded = {
            node.node.name
            for node in tree.find_all((jinja2.nodes.Filter, jinja2.nodes.Test))
            if isinstance(node, jinja2.nodes.Filter | jinja2.nodes.Test)
            and node.name in ("default", "d", "defined", "undefined")
            and isinstance(node.node, jinja2.nodes.Name)
        }
        self.required = self.variables - guarded - {WHOLE_ROW}

    def render(self, row: Row) -> str:
        values: Mapping[str, Any] = {WHOLE_ROW: row} | {
            name: row[column] for name in self.variables if (column := spelled_as(name, row))
        }
        try:
            return _compiled(self._source).render(values)
        except Exception as error:
            nulls = ", ".join(sorted(name for name, value in values.items() if value is None))
            cause = f"{describe(error).partition(': ')[2]}{f' (null here: {nulls})' if nulls else ''}"
            raise RowError(f"The prompt template failed: {cause}.") from None
