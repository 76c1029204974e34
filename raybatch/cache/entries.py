"""Encodes an engine's result as a row of a cache file, and decodes it.

The encoding is JSON, since a pickle could run someone else's code.
"""

import base64
import datetime
import decimal
import json
import sys
import time
import uuid
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic_core import PydanticSerializationError, SchemaSerializer, core_schema

from raybatch.column_types import schema_from_text, schema_to_text
from raybatch.datatypes import Answer, Item, Request, Result, Row
from raybatch.exact_times import OutOfRange, scalar_of, time_of
from raybatch.request import sampling, truncation

_LONG = pa.int64()
# The halves of the key; which of the equal sampled rows; the lowest and highest max_tokens served; microseconds.
INDEX = pa.schema(dict.fromkeys(("high", "low", "number", "least", "most", "time"), _LONG))
SCHEMA = INDEX.append(pa.field("result", pa.large_binary()))
_ANY_LIMIT = 2**62
_DECODED_GROWTH = 4  # of a result's size, as Python objects
# Several times as fast as json, but only for plain answers:
# it would make text of a date, and by default null of an infinite logprob.
_FAST_SERIALIZER = SchemaSerializer(core_schema.any_schema(), {"ser_json_inf_nan": "constants"})
_LEADING_NAME = r'^\[(?P<name>"(?:[^"\\]|\\.)*")'
_TAG = "\0raybatch"
# What a predictor or an embedder may give that JSON lacks: its type, and how it is written and read.
_TAGGED_TYPES: dict[str, tuple[type, Callable[[Any], object], Callable[[Any], object]]] = {
    "vector": (
        np.ndarray,
        lambda vector: base64.b64encode(vector.astype("<f4").tobytes()).decode(),
        lambda text: np.frombuffer(base64.b64decode(text), "<f4").copy(),
    ),
    "bytes": (bytes, lambda data: base64.b64encode(data).decode(), base64.b64decode),
    "datetime": (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "time": (datetime.time, datetime.time.isoformat, datetime.time.fromisoformat),
    "timedelta": (
        datetime.timedelta,
        lambda span: (span.days, span.seconds, span.microseconds),
        lambda parts: datetime.timedelta(*parts),
    ),
    "decimal": (decimal.Decimal, str, decimal.Decimal),
    "uuid": (uuid.UUID, str, uuid.UUID),
    "exact time": (OutOfRange, str, lambda parts: time_of(pa.scalar(parts[1], schema_from_text(parts[0])[0].type))),
}


def halves(keys: list[bytes]) -> dict[str, pa.Array]:
    """Return the keys as two int64 columns, `high` and `low`."""
    both = np.frombuffer(b"".join(keys), "<i8")
    return {"high": pa.array(both[::2]), "low": pa.array(both[1::2])}


def limit_of(request: Request) -> int:
    """Return a request's max_tokens, or 0 if it has none."""
    return int(request.sampling.get("max_tokens", 0))


def entries_of(items: Iterable[Item]) -> pa.Table | None:
    """Return cache entries for the answers that an engine has just given, or None if there are none."""
    keys = []
    numbers = []
    limits = list[int]()
    results = []
    params = None
    limit = 0
    serves_others = False
    for item in items:
        request = item.request
        result = item.result
        if item.key and request and result and not (item.is_duplicate or item.is_from_cache):
            if request.sampling is not params:  # most rows share one object
                params = request.sampling
                limit = limit_of(request)
                serves_others = _may_serve_other_limits(request)
            keys.append(item.key)
            numbers.append(item.number)
            limits += _limits_served(limit, result) if serves_others else (limit, limit)
            results.append(encode_result(result))
    if not keys:
        return None
    times = np.full(len(keys), time.time_ns() // 1000)
    limit_ranges = np.array(limits, np.int64).reshape(-1, 2).T
    return pa.table([*halves(keys).values(), numbers, *limit_ranges, times, results], schema=SCHEMA)


def of_owners(owners: list[tuple[int, int, int]]) -> pa.Table | None:
    """Return the entries that record these owners' sample numbers (call_index.py). They serve no request."""
    if not owners:
        return None
    no_limit = np.full(len(owners), -1)
    times = np.full(len(owners), time.time_ns() // 1000)
    return pa.table([*np.array(owners, np.int64).T, no_limit, no_limit, times, [b""] * len(owners)], schema=SCHEMA)


def _may_serve_other_limits(request: Request) -> bool:
    """True if the answer may also serve the same request with another max_tokens.

    To draw again only the samples that were cut off would favour short ones, and truncate cuts a prompt by the limit.
    """
    return sampling.is_deterministic(request) and not request.sampling.get(truncation.SETTING)


def _limits_served(limit: int, result: Result) -> tuple[int, int]:
    """Return the lowest and the highest max_tokens that would give this same result."""
    needed = 0
    for answer in result.answers:
        # A server may not count the token with which its model stopped.
        tokens = len(answer.token_ids) if answer.token_ids else (result.completion_tokens or limit) + 1
        if not (answer.finish_reason == "stop" or (answer.finish_reason == "tool_calls" and tokens < limit)):
            return limit, limit
        if tokens > needed:
            needed = tokens
    return limit if limit < needed else needed, _ANY_LIMIT


def _tagged(value: object) -> Row:
    if (exact := scalar_of(value)) is not None:
        return {_TAG: ["exact time", [schema_to_text(pa.schema({"": exact.type})), exact.value]]}
    name = next(name for name, (kind, _, _) in _TAGGED_TYPES.items() if isinstance(value, kind))
    return {_TAG: [name, _TAGGED_TYPES[name][1](value)]}


def _untagged(value: Row) -> object:
    return _TAGGED_TYPES[value[_TAG][0]][2](value[_TAG][1]) if _TAG in value else value


_ENCODER = json.JSONEncoder(separators=(",", ":"), default=_tagged, check_circular=False)
_DECODER = json.JSONDecoder(object_hook=_untagged)


def encode_result(result: Result) -> bytes:
    """Return a result as a JSON array."""
    answers = []
    for each in result.answers:
        answers.append((each.text, each.finish_reason, each.token_ids, each.logprobs, each.tool_calls, each.reasoning))
    values = (
        *([result.model] if result.model else ()),  # first, where models_in finds it
        answers,
        result.prompt_tokens,
        result.completion_tokens,
        result.cached_tokens,
        result.embeddings,
        result.prediction,
        result.truncated,
    )
    if answers and not (result.embeddings or result.prediction):
        try:
            return _FAST_SERIALIZER.to_json(values)
        except PydanticSerializationError:  # half a surrogate pair
            pass
    return encode_value(values)


def restore(item: Item) -> None:
    """Decode the item's cached answer into its `result`."""
    assert item.stored
    item.result = decode_result(item.stored)
    item.size += _DECODED_GROWTH * len(item.stored)
    item.stored = None
    item.is_from_cache = True


def decode_result(data: bytes) -> Result:
    values = decode_value(data)
    model = sys.intern(values.pop(0)) if isinstance(values[0], str) else None
    answers, *others = values
    result = Result([Answer(*each) for each in answers], *others)
    result.model = model
    return result


def encode_value(value: object) -> bytes:
    """Return any value of a result as JSON, from which `decode_value` gives it back with its type."""
    return _ENCODER.encode(value).encode()


def decode_value(data: bytes) -> Any:
    return _DECODER.raw_decode(data.decode())[0]


def models_in(results: pa.LargeBinaryArray) -> tuple[list[str], NDArray[np.int64]]:
    """Return the models that these results' replies named, and for each result an index among them, or -1."""
    names = pc.struct_field(pc.extract_regex(results, _LEADING_NAME), 0).dictionary_encode()
    return list(map(json.loads, names.dictionary.to_pylist())), names.indices.fill_null(-1).to_numpy()
