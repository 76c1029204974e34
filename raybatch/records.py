"""What travels between the stages. Ray sees these only as pickled bytes, so Arrow never reshapes them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any, Literal

Row = dict[str, Any]
Task = Literal["generate", "embed", "classify"]
JSON_TEXT = {b"raybatch": b"json"}  # marks an Arrow field whose text is JSON


def without_nulls(values: Row) -> Row:
    """None stands for "not given": in arguments, and in a Parquet struct, which has the keys of all rows."""
    return {name: value for name, value in values.items() if value is not None}


def weight(value: Any) -> int:
    """About how many bytes a value takes in memory. A list of numbers is judged by its length."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, dict):
        return sum(map(weight, value.values())) + 32 * len(value)
    if isinstance(value, list | tuple):
        return 32 * len(value) + (0 if value and isinstance(value[0], int | float) else sum(map(weight, value)))
    return 0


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
    # Where a token's text is not all of it, as for half a character, an entry has its bytes too.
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
    error: str | None = None
    size: int = 0  # about how many bytes of memory it takes
    struct_columns: frozenset[str] = frozenset()  # in which Arrow has given each row the keys of all rows
    twins: "Sequence[Item]" = ()  # rows with the same request, which get this one's result
    request: Request | None = None
    # The engine and the finisher set the rest.
    result: Result | None = None
    output: Row | None = None  # the result columns, or what postprocess returned
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    cut_off: bool = False
    is_twin: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Item, _OF_AN_ITEM(self)  # several times as fast as the default


_OF_AN_ITEM = attrgetter(*(each.name for each in fields(Item)))
_OF_A_PREPARED_ITEM = list(
    map(attrgetter, ("position", "row", "line", "hook_keys", "error", "size", "struct_columns", "twins"))
)
_OF_A_REQUEST = [attrgetter(each.name) for each in fields(Request)]


def flatten(items: Sequence[Item]) -> tuple[Any, ...]:
    """Items that wait for an engine, as a list for each field, which pickles faster still."""
    requests = [item.request or Request() for item in items]
    return (
        [list(map(value_of, items)) for value_of in _OF_A_PREPARED_ITEM],
        [list(map(value_of, requests)) for value_of in _OF_A_REQUEST],
        [index for index, item in enumerate(items) if item.request is None],
    )


def restore(flat: tuple[Any, ...]) -> list[Item]:
    of_items, of_requests, without_a_request = flat
    items = list(map(Item, *of_items, map(Request, *of_requests)))
    for index in without_a_request:
        items[index].request = None
    return items
