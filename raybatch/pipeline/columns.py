"""The result columns of each task: their names beside the input's, and their types."""

import json
import logging
import re
from collections.abc import Collection, Iterable
from typing import Any

import pyarrow as pa

from raybatch.column_types import json_field
from raybatch.records import Row
from raybatch.request.constraints import has_keys_in_branches

log = logging.getLogger(__name__)

PREFIX = "raybatch_"
_TOKEN = [("token", pa.string()), ("logprob", pa.float64())]
_LOGPROBS = pa.list_(pa.struct([*_TOKEN, ("top_logprobs", pa.list_(pa.struct(_TOKEN)))]))

OF_TASK = {
    "generate": ("response", "finish_reason", "prompt_tokens", "completion_tokens", "error"),
    "embed": ("embedding", "prompt_tokens", "error"),
    "classify": ("label", "score", "error"),
}
DETAILS = ("responses", "logprobs", "tool_calls")  # filled only for rows that set n, logprobs or tools
OF_RAY = {
    "generate": ("generated_text", "generated_tokens", "num_input_tokens", "num_generated_tokens"),
    "embed": ("embeddings", "num_input_tokens"),
    "classify": (),
}
TYPES = {
    **dict.fromkeys(("response", "finish_reason", "label", "error", "generated_text"), pa.string()),
    **dict.fromkeys(("prompt_tokens", "completion_tokens", "num_input_tokens", "num_generated_tokens"), pa.int64()),
    **dict.fromkeys(("embedding", "embeddings"), pa.list_(pa.float32())),  # of a fixed size once that is known
    "score": pa.float64(),
    "responses": pa.list_(pa.struct([("text", pa.string()), ("finish_reason", pa.string()), ("logprobs", _LOGPROBS)])),
    "logprobs": _LOGPROBS,
    "tool_calls": pa.list_(pa.struct([(name, pa.string()) for name in ("id", "name", "arguments")])),
    "generated_tokens": pa.list_(pa.int64()),
}
_SCALARS = {"string": pa.string(), "integer": pa.int64(), "number": pa.float64(), "boolean": pa.bool_()}
_MAX_TYPED_NESTING = 16


class Names(dict[str, str]):
    """Each result's column. Letter case does not count, because it does not in Spark or DuckDB."""

    def __init__(self, input_columns: Collection[str] = (), repeats_prefix: bool = False) -> None:
        """`repeats_prefix` goes on with a run that began when a third response was raybatch_raybatch_response."""
        self._repeats_prefix = repeats_prefix
        self._taken = {name.casefold() for name in input_columns}
        self._unchanged: set[str] = set()

    def __missing__(self, name: str) -> str:
        column, number = name, 0
        while column.casefold() in self._taken:
            number += 1
            column = PREFIX + column if number == 1 or self._repeats_prefix else f"{PREFIX}{name}_{number}"
        self[name] = column
        if column == name:
            self._unchanged.add(name)
        return column

    def applied_to(self, values: Row) -> Row:
        return values if self._unchanged.issuperset(values) else {self[name]: value for name, value in values.items()}

    def announce(self, used: Iterable[str]) -> None:
        for name in used:
            if self[name] != name:
                log.warning("The input already has a column '%s', so that result is in '%s'.", name, self[name])


def generation_of(column: str, name: str) -> int:
    """Of which run in a chain this column is the result `name`, counted from 1. 0 if it is no such result."""
    found = re.fullmatch(rf"((?:{PREFIX})*){name}|{PREFIX}{name}_(\d+)", column)
    return 0 if not found else 1 + (int(found[2]) if found[2] else found[1].count(PREFIX))


def parsed_field(schema_text: str) -> pa.Field:
    """The column for answers that follow a JSON schema. It is JSON text where no one type holds them all."""
    schema = json.loads(schema_text)
    kind = _type_of(schema, schema, 0)
    return json_field("parsed") if kind is None else pa.field("parsed", kind)


def _type_of(schema: Any, root: Row, depth: int) -> pa.DataType | None:
    if not isinstance(schema, dict) or depth > _MAX_TYPED_NESTING or has_keys_in_branches(schema):
        return None
    if "$ref" in schema:
        group, _, name = schema["$ref"].removeprefix("#/").partition("/")
        return _type_of(root.get(group, {}).get(name), root, depth + 1) if group in ("$defs", "definitions") else None
    if "type" not in schema and (branches := schema.get("anyOf") or schema.get("oneOf")):
        types = set()
        for each in branches:
            types |= set() if each == {"type": "null"} else {_type_of(each, root, depth + 1)}
            if None in types:
                return None
        return types.pop() if len(types) == 1 else None
    values = schema.get("enum") or ([schema["const"]] if "const" in schema else [])
    names = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
    given = schema.get("type") or [names.get(type(value), "other") for value in values]
    kinds = set([given] if isinstance(given, str) else given) - {"null"}
    if kinds == {"array"} and "prefixItems" not in schema:
        element = _type_of(schema.get("items"), root, depth + 1)
        return element and pa.list_(element)
    if kinds <= {"object"} and schema.get("properties") and not schema.get("additionalProperties"):
        fields = []
        for name, inner in schema["properties"].items():
            fields.append((name, kind := _type_of(inner, root, depth + 1)))
            if kind is None:
                return None
        return pa.struct(fields)
    return _SCALARS.get(kinds.pop()) if len(kinds) == 1 else None
