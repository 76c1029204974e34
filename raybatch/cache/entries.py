"""An engine's result as a row of a cache file, and back. It is JSON, since a pickle could run another's code."""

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

from raybatch.datatypes import Answer, Item, Request, Result, Row
from raybatch.request import sampling, truncation

_LONG = pa.int64()
# The halves of the key; which of the equal sampled rows; the lowest and highest max_tokens served; microseconds.
INDEX = pa.schema(dict.fromkeys(("high", "low", "number", "least", "most", "time"), _LONG))
SCHEMA = INDEX.append(pa.field("result", pa.large_binary()))
_ANY_LIMIT = 2**62
_DECODED_GROWTH = 4  # of a result's size, as Python objects
# Several times as fast as json. It would make text of a date, and by default null of an infinite logprob.
_QUICK = SchemaSerializer(core_schema.any_schema(), {"ser_json_inf_nan": "constants"})
_LEADING_NAME = r'^\[(?P<name>"(?:[^"\\]|\\.)*")'
_TAG = "\0raybatch"
# What a predictor or an embedder may give that JSON lacks: its type, and how it is written and read.
_KINDS: dict[str, tuple[type, Callable[[Any], object], Callable[[Any], object]]] = {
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
}


def halves(keys: list[bytes]) -> dict[str, pa.Array]:
    both = np.frombuffer(b"".join(keys), "<i8")
    return {"high": pa.array(both[::2]), "low": pa.array(both[1::2])}


def limit_of(request: Request) -> int:
    return int(request.sampling.get("max_tokens", 0))


def entries_of(items: Iterable[Item]) -> pa.Table | None:
    """For the answers that an engine has just given."""
    keys, numbers, limits, results = [], [], list[int](), []
    params, own, serves_others = None, 0, False
    for item in items:
        request, result = item.request, item.result
        if item.key and request and result and not (item.is_duplicate or item.is_from_cache):
            if request.sampling is not params:  # most rows share the very object
                params, own, serves_others = request.sampling, limit_of(request), _may_serve_other_limits(request)
            keys.append(item.key)
            numbers.append(item.number)
            limits += _limits_served(own, result) if serves_others else (own, own)
            results.append(_encoded(result))
    if not keys:
        return None
    times = np.full(len(keys), time.time_ns() // 1000)
    least_and_most = np.array(limits, np.int64).reshape(-1, 2).T
    return pa.table([*halves(keys).values(), numbers, *least_and_most, times, results], schema=SCHEMA)


def _may_serve_other_limits(request: Request) -> bool:
    """To draw again only the samples that were cut off would favour short ones. truncate cuts a prompt by the limit."""
    return sampling.is_deterministic(request) and not request.sampling.get(truncation.SETTING)


def _limits_served(own: int, result: Result) -> tuple[int, int]:
    needed = 0
    for answer in result.answers:
        # A server may not count the token with which its model stopped.
        tokens = len(answer.token_ids) if answer.token_ids else (result.completion_tokens or own) + 1
        if not (answer.finish_reason == "stop" or (answer.finish_reason == "tool_calls" and tokens < own)):
            return own, own
        if tokens > needed:
            needed = tokens
    return own if own < needed else needed, _ANY_LIMIT


def _tagged(value: object) -> Row:
    name = next(name for name, (kind, _, _) in _KINDS.items() if isinstance(value, kind))
    return {_TAG: [name, _KINDS[name][1](value)]}


def _untagged(value: Row) -> object:
    return _KINDS[value[_TAG][0]][2](value[_TAG][1]) if _TAG in value else value


_ENCODER = json.JSONEncoder(separators=(",", ":"), default=_tagged, check_circular=False)
_DECODER = json.JSONDecoder(object_hook=_untagged)


def _encoded(result: Result) -> bytes:
    answers = []
    for each in result.answers:
        answers.append((each.text, each.finish_reason, each.token_ids, each.logprobs, each.tool_calls, each.reasoning))
    whole = (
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
            return _QUICK.to_json(whole)
        except PydanticSerializationError:  # half a surrogate pair
            pass
    return _ENCODER.encode(whole).encode()


def restore(item: Item) -> None:
    """Make a row's stored answer its result."""
    assert item.stored
    values = _DECODER.raw_decode(item.stored.decode())[0]
    item.size += _DECODED_GROWTH * len(item.stored)
    item.stored = None
    model = sys.intern(values.pop(0)) if isinstance(values[0], str) else None
    answers, *others = values
    item.result, item.is_from_cache = Result([Answer(*each) for each in answers], *others), True
    item.result.model = model


def models_in(results: pa.LargeBinaryArray) -> tuple[list[str], NDArray[np.int64]]:
    """Return the models that these results' replies named, and for each result an index among them, or -1."""
    names = pc.struct_field(pc.extract_regex(results, _LEADING_NAME), 0).dictionary_encode()
    return list(map(json.loads, names.dictionary.to_pylist())), names.indices.fill_null(-1).to_numpy()
