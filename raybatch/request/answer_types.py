"""The Arrow type of the answers that follow a JSON schema."""

import json
from typing import Any

import pyarrow as pa

from raybatch.column_types import MAX_TYPED_NESTING, json_field
from raybatch.records import Row
from raybatch.request.constraints import has_keys_in_branches

_SCALARS = {"string": pa.string(), "integer": pa.int64(), "number": pa.float64(), "boolean": pa.bool_()}


def parsed_field(schema_text: str) -> pa.Field:
    """The column for answers that follow a JSON schema. It is JSON text where no one type holds them all."""
    schema = json.loads(schema_text)
    kind = _type_of(schema, schema, 0)
    return json_field("parsed") if kind is None else pa.field("parsed", kind)


def _type_of(schema: Any, root: Row, depth: int) -> pa.DataType | None:
    if not isinstance(schema, dict) or depth > MAX_TYPED_NESTING or has_keys_in_branches(schema):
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
