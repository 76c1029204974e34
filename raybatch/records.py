"""What travels between the stages. Ray sees these only as pickled bytes, so Arrow never reshapes them."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any, Literal

Row = dict[str, Any]
Task = Literal["generate", "embed", "classify"]
JSON_TEXT = {b"raybatch": b"json"}  # marks an Arrow field whose text is JSON


@dataclass(slots=True)
class Request:
    """What every engine takes: `messages` for a chat, `prompt` as raw text, or `inputs` for another task."""

    messages: list[Row] | None = None
    prompt: str | None = None
    sampling: Row = field(default_factory=dict)  # or, for another task, its options
    template_kwargs: Row = field(default_factory=dict)
    inputs: list[Any] | None = None  # texts to embed, or one row to classify


@dataclass(slots=True)
class Answer:
    text: str
    finish_reason: str | None
    token_ids: list[int] | None = None
    # For each token: token, logprob, and top_logprobs, a list of token and logprob.
    logprobs: list[Row] | None = None
    tool_calls: list[Row] | None = None  # each with id, name, and arguments as JSON text


@dataclass(slots=True)
class Result:
    """What every engine gives. `completion_tokens` covers all the answers."""

    answers: list[Answer]
    prompt_tokens: int | None
    completion_tokens: int | None
    cached_tokens: int = 0
    embeddings: list[Any] | None = None  # a float32 array for each input
    prediction: Row | None = None  # result columns, such as label and score


@dataclass(slots=True)
class Item:
    """One input row on its way to the output."""

    position: int
    row: Row
    line: bytes | None = None  # a JSONL row's own text, which JSONL output repeats
    hook_keys: Row | None = None  # what preprocess returned, for postprocess to see
    result: Result | None = None
    error: str | None = None
    output: Row | None = None  # the result columns, or what postprocess returned
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    cut_off: bool = False
    is_twin: bool = False
    twins: "list[Item]" = field(default_factory=list)  # rows with the same request, which get this one's result
    request: Request | None = None


_BEFORE_THE_REQUEST = attrgetter(*(each.name for each in fields(Item)[:-1]))
_OF_A_REQUEST = attrgetter(*(each.name for each in fields(Request)))


def flatten(items: Iterable[Item]) -> list[Any]:
    """As tuples, which pickle several times as fast as instances."""
    return [(_BEFORE_THE_REQUEST(item), item.request and _OF_A_REQUEST(item.request)) for item in items]


def restore(flat: list[Any]) -> list[Item]:
    items = [Item(*values) for values, _ in flat]
    for item, (_, request) in zip(items, flat, strict=True):
        item.request = request and Request(*request)
    return items
