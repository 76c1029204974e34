"""From a row to its request. Nothing that one row does can raise out of here."""

import copy
import hashlib
import json
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from raybatch.column_types import plain
from raybatch.engines import sampling
from raybatch.errors import Refused, RowError, describe, suggest
from raybatch.processor.hooks import Hook
from raybatch.processor.template import Template, spelled_as
from raybatch.records import Item, Request, Row

PROMPT_COLUMNS = ("messages", "prompt", "text")


def row_seed(job_seed: int, position: int) -> int:
    """31 bits, which every server accepts. Stored runs depend on this formula."""
    return int.from_bytes(hashlib.sha256(f"{job_seed}:{position}".encode()).digest()[:4], "big") >> 1


def call_hook(name: str, hook: Hook, row: Row) -> Row:
    try:
        returned = hook(row)
    except (Exception, SystemExit) as error:
        raise RowError(f"{name} raised {describe(error)}") from None
    if not isinstance(returned, dict):
        raise RowError(f"{name} must return a dict, not {type(returned).__name__}.")
    try:
        converted: Row = plain(returned)
    except RowError as error:
        raise RowError(f"In what {name} returned, {error}.") from None
    return converted


@dataclass(frozen=True)
class Preparer:
    preprocess: Hook | None = None
    template: Template | None = None
    system: str | None = None
    sampling: Row = field(default_factory=dict)
    template_kwargs: Row = field(default_factory=dict)
    seed: int | None = None
    as_chat: bool = True  # False sends a column's text to the model raw

    @property
    def wanted_columns(self) -> Collection[str]:
        """Columns that the job is known to read; none when only a hook knows."""
        return self.template.variables if self.template else () if self.preprocess else PROMPT_COLUMNS

    def check_columns(self, columns: Collection[str]) -> None:
        if self.preprocess:
            return
        listed = ", ".join(list(columns)[:20])
        for name in sorted(self.template.required if self.template else ()):
            if not spelled_as(name, columns):
                raise Refused(
                    f"The prompt uses '{name}', and the input's columns are {listed}.{suggest(name, columns)}"
                )
        if not self.template and not any(spelled_as(name, columns) for name in PROMPT_COLUMNS):
            raise Refused(
                f"The input has no messages, prompt or text column; its columns are {listed}. "
                "Say what to ask, as in --prompt 'Summarise: {{ column }}'."
            )

    def __call__(self, item: Item) -> Item:
        if item.error is None:
            try:
                if self.preprocess:
                    item.hook_keys = call_hook("preprocess", self.preprocess, copy.deepcopy(item.row))
                item.request = self._request(item.row, item.hook_keys or {}, item.position)
            except Exception as error:
                item.error = describe(error)
        return item

    def _request(self, row: Row, returned: Row, position: int) -> Request:
        merged = row | returned if returned else row
        own = _decoded(merged.get("sampling_params")) or {}
        switches = self.template_kwargs | _mapping(merged.get("chat_template_kwargs"))
        if isinstance(own, dict) and "chat_template_kwargs" in own:
            own = dict(own)
            switches |= _mapping(own.pop("chat_template_kwargs"))
        params = {"max_tokens": sampling.DEFAULT_MAX_TOKENS} | self.sampling | sampling.normalise(own)
        if self.seed is not None and "seed" not in params:
            params["seed"] = row_seed(self.seed, position)
        request = Request(sampling=params, template_kwargs=switches)

        value: Any
        if self.template:
            kind, value = "text", self.template.render(merged)
        elif returned.get("messages") is not None:
            kind, value = "messages", returned["messages"]
        elif "prompt" in returned:
            kind, value = "raw", returned["prompt"]
        else:
            present = ((name, merged[column]) for name in PROMPT_COLUMNS if (column := spelled_as(name, merged)))
            kind, value = next((pair for pair in present if pair[1] is not None), ("", None))
        if value is None:
            raise RowError("The row has no prompt: its messages, prompt and text are null or missing.")
        if kind == "raw" or (kind != "messages" and not self.as_chat):
            request.prompt = f"{self.system}\n\n{_text(value)}" if self.system else _text(value)
            return request
        # Some datasets keep a conversation in their prompt column.
        is_conversation = kind == "messages" or isinstance(value, list)
        request.messages = _messages(value) if is_conversation else [{"role": "user", "content": _text(value)}]
        if self.system and request.messages[0]["role"] not in ("system", "developer"):
            request.messages.insert(0, {"role": "system", "content": self.system})
        return request


def _decoded(value: Any) -> Any:
    """CSV has only text, and Parquet keeps a column of mixed types as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return value


def _mapping(value: Any) -> Row:
    value = _decoded(value) or {}
    if not isinstance(value, dict):
        raise RowError(f"chat_template_kwargs must be a mapping, not {type(value).__name__}.")
    return _without_nulls(value)


def _without_nulls(value: Row) -> Row:
    """A Parquet struct gives each row the keys of all the others."""
    return {key: inner for key, inner in value.items() if inner is not None}


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise RowError(f"The prompt must be text, not {type(value).__name__}.")
    if not value.strip():
        raise RowError("The prompt is empty.")
    return value


def _messages(value: Any) -> list[Row]:
    value = _decoded(value)
    if not isinstance(value, list) or not all(isinstance(each, dict) and each.get("role") for each in value):
        raise RowError("messages must be a list of objects, each with a role and a content.")
    messages = [_without_nulls(each) for each in value]
    for message in messages:
        content = message.get("content")
        if isinstance(content, list):
            message["content"] = [_without_nulls(part) if isinstance(part, dict) else part for part in content]
        elif content is None and "tool_calls" not in message:
            raise RowError(f"The prompt is null: a {message['role']} message has no content.")
        elif not isinstance(content, str | None):
            raise RowError(f"A message's content must be text or a list of parts, not {type(content).__name__}.")
    asked = (each.get("content") for each in messages if each["role"] != "system")
    if not any(content.strip() if isinstance(content, str) else content for content in asked):
        raise RowError("The prompt is empty.")
    return messages
