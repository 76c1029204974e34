"""Chooses Arrow types for Python values so that no value changes. What has no one type is stored as JSON text."""

import base64
import datetime
import decimal
import json
import re
import uuid
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import pyarrow as pa

from raybatch.datatypes import JSON_TEXT, Row
from raybatch.errors import Refused, RowError
from raybatch.exact_times import scalar_of, with_scalars

MAX_NESTING = 100
MAX_TYPED_NESTING = 16

# A shape is a hashable outline of a value: a name, an Arrow type, ("list", shape), or
# ("struct", ((key, shape), ...)). A "long" is an integer that a float64 cannot hold.
Shape = Any
_NAMED = {
    "null": pa.null(),
    "bool": pa.bool_(),
    "int": pa.int64(),
    "long": pa.int64(),
    "float": pa.float64(),
    "string": pa.string(),
}
_WIDENED = {frozenset({"int", "long"}): "long", frozenset({"int", "float"}): "float"}


def shape_of(value: object, depth: int = 0) -> Shape:
    """Return a value's shape. Raises RowError if it is nested too deeply."""
    if isinstance(value, str):
        return "string" if value.isascii() or is_unicode(value) else "json"
    if value is None:
        return "null"
    if isinstance(value, bool):
        return "bool"
    if isinstance(value, int):
        return "int" if abs(value) <= 2**53 else "long" if -(2**63) <= value < 2**63 else "json"
    if isinstance(value, float):
        return "float"
    if not isinstance(value, list | tuple | dict):
        return _shape_of_a_scalar(value)
    if depth >= MAX_NESTING:
        raise RowError(f"it is nested deeper than the limit of {MAX_NESTING} levels")
    if isinstance(value, dict):
        fields = tuple((key, shape_of(inner, depth + 1)) for key, inner in value.items())
        typed = fields and all(isinstance(key, str) and is_unicode(key) and of != "json" for key, of in fields)
        return ("struct", fields) if typed and depth < MAX_TYPED_NESTING else "json"
    element = merge_all({shape_of(inner, depth + 1) for inner in value})
    return ("list", element) if element != "json" and depth < MAX_TYPED_NESTING else "json"


def _shape_of_a_scalar(value: Any) -> Shape:
    """Return Arrow's type for it, or "json" where Arrow has none that keeps the value."""
    if isinstance(value, datetime.time) and value.tzinfo:
        return "json"
    if (exact := scalar_of(value)) is not None:
        return exact.type
    try:
        kind = pa.scalar(value).type
    except _MISFITS:
        return "json"
    if getattr(value, "unit", None) == "ns":  # a value of pandas, which Arrow would cut to microseconds
        return pa.timestamp("ns", kind.tz) if pa.types.is_timestamp(kind) else pa.duration("ns")
    return kind


def shape_of_field(field: pa.Field) -> Shape:
    """Return a shape that covers every value which the field can hold."""
    kind = field.type
    if is_json(field):
        return "json"
    if pa.types.is_struct(kind):
        fields = tuple((each.name, shape_of_field(each)) for each in kind)
        return "json" if any(shape == "json" for _, shape in fields) else ("struct", fields)
    if pa.types.is_list(kind):
        return ("list", shape_of_field(kind.value_field))
    return {each: name for name, each in _NAMED.items()}.get(kind, kind)


def shape_of_all(values: Sequence[Any]) -> Shape:
    """Return the shape that covers all these values."""
    if len(values) == 1:
        return shape_of(values[0])
    return merge_all(dict.fromkeys(map(shape_of, representatives(values))))


def representatives(values: Sequence[Any]) -> Sequence[Any]:
    """Return a few values that fit a type only if all of these do, or all of them if they are of several kinds."""
    kinds = set(map(type, values))
    if type(None) in kinds and len(kinds) == 2:
        kinds.remove(type(None))
        values = [value for value in values if value is not None]
    if kinds == {str}:
        values = ["".join(values)]
    elif kinds == {int}:
        values = [min(values), max(values)]
    elif kinds == {float}:
        values = [next((value for value in values if not value.is_integer()), None) or max(values, key=abs)]
    elif kinds in ({bool}, {type(None)}):
        values = values[:1]
    return values


def is_unicode(text: str) -> bool:
    """Return whether a text can be UTF-8. Half a surrogate pair cannot, though JSON can spell it."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def merge(first: Shape, second: Shape) -> Shape:
    """Return the shape that covers both of these, which may be "json"."""
    if first == second or second == "null":
        return first
    if first == "null":
        return second
    if not (isinstance(first, tuple) and isinstance(second, tuple) and first[0] == second[0]):
        return _WIDENED.get(frozenset({first, second}), "json")
    if first[0] == "list":
        element = merge(first[1], second[1])
        return "json" if element == "json" else ("list", element)
    others = dict(second[1])
    if others.keys() != dict(first[1]).keys():
        return "json"  # a struct would add nulls to each row for the keys of the others
    fields = tuple((key, merge(shape, others[key])) for key, shape in first[1])
    return "json" if any(shape == "json" for _, shape in fields) else ("struct", fields)


def merge_all(shapes: Iterable[Shape]) -> Shape:
    merged = "null"
    for shape in shapes:
        merged = merge(merged, shape)
    return merged


def field_of(name: str, shape: Shape) -> pa.Field:
    return json_field(name) if shape == "json" else pa.field(name, _arrow_type(shape))


def _arrow_type(shape: Shape) -> pa.DataType:
    if isinstance(shape, tuple):
        if shape[0] == "list":
            return pa.list_(_arrow_type(shape[1]))
        return pa.struct([(key, _arrow_type(inner)) for key, inner in shape[1]])
    return _NAMED.get(shape, shape)


def json_field(name: str) -> pa.Field:
    return pa.field(name, pa.string(), metadata=JSON_TEXT)


def is_json(field: pa.Field) -> bool:
    return bool(field.metadata == JSON_TEXT)


def json_within(field: pa.Field) -> list[str]:
    """Return the fields of a struct that hold JSON text, as among a step's results."""
    return [each.name for each in field.type if is_json(each)] if pa.types.is_struct(field.type) else []


def merge_fields(first: pa.Field, second: pa.Field) -> pa.Field:
    """Return the field that holds one column of two files."""
    if is_json(first) or is_json(second):
        return json_field(first.name)
    if first.type == second.type:
        # Each file has categories of its own, and together they may be too many for pandas' narrow index.
        return first if first is second else first.with_type(with_types(first.type, _with_a_wide_index))
    first, second = (field.with_type(with_types(field.type, _in_plain_layout)) for field in (first, second))
    if _would_round(first.type, second.type) or _would_round(second.type, first.type):
        return json_field(first.name)
    try:
        return pa.unify_schemas([pa.schema([first]), pa.schema([second])], promote_options="permissive").field(0)
    except pa.ArrowException:
        return json_field(first.name)


def _would_round(exact: pa.DataType, other: pa.DataType) -> bool:
    if pa.types.is_struct(exact) and pa.types.is_struct(other):
        return any(_would_round(each.type, other.field(each.name).type) for each in exact if each.name in other.names)
    if hasattr(exact, "value_type") and hasattr(other, "value_type"):
        return _would_round(exact.value_type, other.value_type)
    return bool((exact in (pa.int64(), pa.uint64()) or pa.types.is_decimal(exact)) and pa.types.is_floating(other))


def with_types(kind: pa.DataType, change: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    """Return `kind` with each type in it changed, from the inside out."""

    def inner(field: pa.Field) -> pa.Field:
        return field.with_type(with_types(field.type, change))

    if pa.types.is_struct(kind):
        kind = pa.struct(map(inner, kind))
    elif pa.types.is_map(kind):
        kind = pa.map_(inner(kind.key_field), inner(kind.item_field))
    elif pa.types.is_fixed_size_list(kind):
        kind = pa.list_(inner(kind.value_field), kind.list_size)
    elif pa.types.is_list(kind) or pa.types.is_list_view(kind):
        kind = pa.list_(inner(kind.value_field).type)
    elif pa.types.is_large_list(kind) or pa.types.is_large_list_view(kind):
        kind = pa.large_list(inner(kind.value_field).type)
    return change(kind)


def contains_type(kind: pa.DataType, is_wanted: Callable[[pa.DataType], bool]) -> bool:
    """Return whether this type, or any type within it, is wanted."""
    if pa.types.is_map(kind):
        return is_wanted(kind) or contains_type(kind.item_type, is_wanted)
    return is_wanted(kind) or any(contains_type(kind.field(index).type, is_wanted) for index in range(kind.num_fields))


def _without_views(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(kind):  # as Polars holds its categories
        return pa.dictionary(kind.index_type, _without_views(kind.value_type), kind.ordered)
    return {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}.get(kind, kind)


def _with_a_wide_index(kind: pa.DataType) -> pa.DataType:
    is_narrow = pa.types.is_dictionary(kind) and kind.index_type.bit_width < 32
    return pa.dictionary(pa.int32(), kind.value_type, kind.ordered) if is_narrow else kind


def _in_plain_layout(kind: pa.DataType) -> pa.DataType:
    """Return a type without dictionary encoding or views, since tools differ in how they hold the same values."""
    if isinstance(kind, pa.BaseExtensionType):
        return kind.storage_type if isinstance(kind, pa.JsonType) else kind
    return _without_views(kind.value_type if pa.types.is_dictionary(kind) else kind)


def storable(kind: pa.DataType) -> pa.DataType:
    """Return a type without nulls and views.

    Spark cannot read the null type and no later value fits it, and Arrow cannot reorder views.
    """

    def change(each: pa.DataType) -> pa.DataType:
        if isinstance(each, pa.BaseExtensionType):
            return each
        return pa.string() if pa.types.is_null(each) else _without_views(each)

    return with_types(kind, change)


def fits(value: Any, kind: pa.DataType) -> bool:
    """Return whether Arrow would store the value unchanged. On its own it drops keys and splits strings."""
    if value is None:
        return True
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        return isinstance(value, str) and is_unicode(value)
    if hasattr(value, "dtype"):  # an embedding
        return len(value) == getattr(kind, "list_size", len(value))
    if pa.types.is_struct(kind):
        return isinstance(value, dict) and all(
            inner is None or (key in kind.names and fits(inner, kind.field(key).type)) for key, inner in value.items()
        )
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return isinstance(value, list | tuple) and all(fits(inner, kind.value_type) for inner in value)
    if (exact := scalar_of(value)) is not None:
        return bool(exact.type == kind)
    if isinstance(value, bool) != pa.types.is_boolean(kind):
        return False
    try:
        stored = pa.scalar(value, kind).as_py()
    except (pa.ArrowException, TypeError, ValueError, OverflowError):
        return False
    return bool(pa.types.is_floating(kind) or pa.types.is_nested(kind) or stored == value)


def table(rows: Sequence[Row], schema: pa.Schema, misfits: dict[int, str] | None = None) -> pa.Table:
    """Return rows as a table of this schema.

    Given `misfits`, a value that its column cannot hold is left null, and is described there by its row's index.
    """
    columns = []
    for field in schema:
        name = field.name
        values = [row.get(name) for row in rows]
        if is_json(field):
            values = [None if value is None else _as_json_cell(value) for value in values]
        for key in json_within(field):
            values = [_with_json_at(key, value) for value in values]
        if contains_type(field.type, pa.types.is_temporal):
            values = with_scalars(values)
        try:
            columns.append(_array(values, field.type))
        except _MISFITS:
            if misfits is None:
                raise
            for index, value in enumerate(values):
                try:
                    _array([value], field.type)
                except _MISFITS:
                    misfits[index] = f"The column '{name}' is a {field.type}, and cannot hold {value!r:.200}."
                    values[index] = None
            columns.append(_array(values, field.type))
    return pa.table(columns, schema=schema)


def _array(values: list[Any], kind: pa.DataType) -> pa.Array:
    """Return values as an array of this type.

    Arrow builds some extension types, such as its own tensors and Ray's, only from the values that they store.
    """
    try:
        return pa.array(values, kind)
    except (*_MISFITS, NotImplementedError):
        if (stored := with_types(kind, lambda each: getattr(each, "storage_type", each))) == kind:
            raise
        return pa.array([_as_stored(value, stored) for value in values], stored).cast(kind)


def _as_stored(value: Any, stored: pa.DataType) -> object:
    if hasattr(value, "ravel"):  # a tensor, whose shape is stored beside it unless its type has one
        return {"data": value.ravel(), "shape": value.shape} if pa.types.is_struct(stored) else value.ravel()
    return int(value) if isinstance(value, bool) else value


def with_whole_numbers(value: Any) -> Any:
    """Return the value with 10.0 as 10, at any depth. A column of floats does not tell the two apart."""
    if isinstance(value, float):
        return int(value) if value.is_integer() and abs(value) <= 2**53 and str(value) != "-0.0" else value
    if isinstance(value, dict):
        return {key: with_whole_numbers(inner) for key, inner in value.items()}
    return list(map(with_whole_numbers, value)) if isinstance(value, list | tuple) else value


def _with_json_at(key: str, value: object) -> object:
    is_there = isinstance(value, dict) and value.get(key) is not None
    return value | {key: _as_json_cell(value[key])} if is_there else value  # type: ignore[operator,index]


_MISFITS = (pa.ArrowException, TypeError, ValueError, OverflowError)
_TEXT_OR_NOT_FINITE = re.compile(rb'("(?:[^"\\]++|\\.)*+")|NaN|-?Infinity')


def to_json(value: object) -> bytes:
    """Return a value as valid JSON in UTF-8."""
    return as_valid_json(_encoded(value))


def as_valid_json(text: bytes) -> bytes:
    """Return JSON with null for each NaN and Infinity, which Python writes and JSON does not have."""
    if b"NaN" not in text and b"Infinity" not in text:
        return text
    return _TEXT_OR_NOT_FINITE.sub(lambda found: found[1] or b"null", text)


def _as_json_cell(value: object) -> str:
    """Return a value for a column of JSON text. It keeps its infinities, as numbers too large for a float."""
    text = _encoded(value)
    if b"Infinity" in text:
        text = _TEXT_OR_NOT_FINITE.sub(lambda found: found[1] or found[0].replace(b"Infinity", b"1e999"), text)
    return as_valid_json(text).decode()


def _encoded(value: object) -> bytes:
    try:
        text = _ENCODER.encode(value)
    except TypeError:  # Parquet's maps may have dates or bytes for keys
        text = _ENCODER.encode(_with_text_keys(value))
    return text.encode(errors="backslashreplace")  # a lone surrogate has no UTF-8 form; this writes its JSON escape


def _with_text_keys(value: object) -> Any:
    if isinstance(value, dict):
        return {str(as_text(key)): _with_text_keys(inner) for key, inner in value.items()}
    return list(map(_with_text_keys, value)) if isinstance(value, list | tuple) else value


def as_text(value: object) -> Any:
    """Decode bytes that are UTF-8, and return anything else as it is. Some tools store strings as plain binary."""
    try:
        return value.decode() if isinstance(value, bytes) else value
    except UnicodeDecodeError:
        return value


def _json_default(value: object) -> Any:
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, decimal.Decimal):
        return format(value, "f")
    return value.tolist() if hasattr(value, "tolist") else str(value)


_ENCODER = json.JSONEncoder(ensure_ascii=False, default=_json_default)


def to_plain_value(value: object, depth: int = 0) -> Any:
    """Return a hook's value as plain dicts, lists and scalars."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    elif type(value) is dict and depth + 1 < MAX_NESTING and _is_flat(value):
        return value.copy()
    if depth >= MAX_NESTING:
        raise RowError(f"a value is nested deeper than the limit of {MAX_NESTING} levels")
    if isinstance(value, dict):
        return {str(as_text(key)): to_plain_value(inner, depth + 1) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain_value(inner, depth + 1) for inner in value]
    for kind, exact in _EXACT.items():  # of a class of the user's, which no other process knows
        if isinstance(value, kind) and type(value) not in (kind, bool):
            return exact(value)
    if value is None or isinstance(value, _SCALARS) or scalar_of(value) is not None:
        return value
    raise RowError(f"a value of type {type(value).__name__} cannot be stored")


def _is_flat(values: dict[Any, Any]) -> bool:
    """True for the usual row, whose keys are texts and whose values are plain scalars."""
    return _PLAIN.issuperset(map(type, values.values())) and _TEXT.issuperset(map(type, values))


_TEXT = frozenset([str])
_PLAIN = frozenset([str, int, float, bool, bytes, type(None)])
_EXACT: dict[type, Any] = {str: str.__str__, int: int.__int__, float: float.__float__, bytes: bytes}
_SCALARS = (str, int, float, bytes, datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, uuid.UUID)


def declared_schema(declared: object) -> pa.Schema:
    """Return a user's output_schema as an Arrow schema.

    It may be Arrow's own, or map names to Arrow types, their aliases, `list<...>` or `json`.
    """
    if isinstance(declared, pa.Schema):
        return declared.remove_metadata()
    if not isinstance(declared, dict):
        raise Refused("output_schema must map column names to types, or be a pyarrow schema.")
    return pa.schema(
        json_field(name) if kind == "json" else pa.field(name, _declared_type(name, kind))
        for name, kind in declared.items()
    )


def _declared_type(name: str, kind: object) -> pa.DataType:
    if isinstance(kind, pa.DataType):
        return kind
    if isinstance(kind, dict):
        return pa.struct([(key, _declared_type(name, inner)) for key, inner in kind.items()])
    alias = str(getattr(kind, "__name__", kind)).strip()
    if alias.startswith("list<") and alias.endswith(">"):
        return pa.list_(_declared_type(name, alias[5:-1]))
    try:
        return _NAMED.get(alias) or pa.type_for_alias(alias)
    except ValueError:
        raise Refused(
            f"output_schema gives '{name}' the unknown type '{alias}'. "
            "Use string, int64, float64, bool, json, list<...> or another Arrow type."
        ) from None


def schema_to_text(schema: pa.Schema) -> str:
    return base64.b64encode(schema.serialize().to_pybytes()).decode()


def schema_from_text(text: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))
