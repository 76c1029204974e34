"""From a row to its request. Nothing that one row does can raise out of here."""

import copy
import hashlib
import json
import os
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from raybatch.column_types import as_text, plain
from raybatch.errors import Refused, RowError, describe, line_of, suggest
from raybatch.records import Item, Request, Row, Task, weight, without_nulls
from raybatch.request import images, messages, sampling, tool_calls
from raybatch.request.template import Template, spelled_as
from raybatch.user_code.hooks import Hook

_PROMPT_COLUMNS = {
    "generate": ("messages", "prompt", "text"),
    "embed": ("prompt", "text"),
    "classify": ("prompt", "text"),
}
_DEFAULT_COLUMNS = _PROMPT_COLUMNS | {"classify": ("prompt", "text", "image")}
_SETTING_COLUMNS = frozenset({"sampling_params", "chat_template_kwargs", "tools"})
_REQUEST_COLUMNS = _SETTING_COLUMNS | {"messages", "prompt"}


def row_seed(job_seed: int, position: int) -> int:
    """31 bits, which every server accepts. Stored runs depend on this formula."""
    return int.from_bytes(hashlib.sha256(f"{job_seed}:{position}".encode()).digest()[:4], "big") >> 1


def call_hook(name: str, hook: Hook, row: Row, *, with_line: bool = False) -> Row:
    try:
        returned = hook(row)
    except (Exception, SystemExit) as error:
        raise RowError(f"{name} raised {describe(error)}{line_of(error) if with_line else ''}") from None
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
    task: Task = "generate"
    image_column: str | None = None
    gives_rows: bool = False  # whole, to the user's own model
    as_chat: bool = True  # False sends a column's text to the model raw
    input_folder: str | None = None  # where an image's relative path starts

    @property
    def wanted_columns(self) -> Collection[str]:
        """Columns that the job is known to read; none when only the user's code knows."""
        if self.template:
            named = tuple(self.template.variables)
        else:
            named = () if self.preprocess or self.gives_rows else _DEFAULT_COLUMNS[self.task]
        return (*named, self.image_column) if self.image_column else named

    def check_columns(self, columns: Collection[str]) -> None:
        if self.preprocess:
            return
        listed = ", ".join(list(columns)[:20])
        users = dict.fromkeys(sorted(self.template.required if self.template else ()), "The prompt")
        for name, user in (users | ({self.image_column: "image_column"} if self.image_column else {})).items():
            if not spelled_as(name, columns):
                raise Refused(f"{user} uses '{name}', and the input's columns are {listed}.{suggest(name, columns)}")
        if not (self.template or self.gives_rows or (self.image_column and self.task == "classify")):
            *others, last = usual = _DEFAULT_COLUMNS[self.task]
            if not any(spelled_as(name, columns) for name in usual):
                raise Refused(
                    f"The input has no {', '.join(others)} or {last} column; its columns are {listed}. "
                    "Say what the model reads, as in --prompt '{{ column }}'."
                )

    def __call__(self, item: Item) -> Item:
        if item.error is None:
            try:
                self._prepare(item)
            except Exception as error:
                item.error = describe(error, 1000)
        return item

    def _prepare(self, item: Item) -> None:
        returned: Row = {}
        if self.preprocess:
            item.hook_keys = returned = call_hook("preprocess", self.preprocess, copy.deepcopy(item.row))
            item.size += weight(returned)
        row = item.row | returned if returned else item.row
        if item.struct_columns and self.task == "generate" and not self.gives_rows:
            padded = _REQUEST_COLUMNS.intersection(name.casefold() for name in (*item.struct_columns, *returned))
            row = row | {name: _unpadded(value) for name, value in row.items() if name.casefold() in padded}
            returned = {name: row[name] for name in returned}
        if self.gives_rows:
            item.request = Request(inputs=[row | {self.image_column: self._image(row)} if self.image_column else row])
        elif self.task == "generate":
            item.request = self._seeded(self._to_generate(row, returned), item.position)
        else:
            item.request = Request(sampling=self.sampling, inputs=[self._to_read(row, returned)])

    def _seeded(self, request: Request, position: int) -> Request:
        if self.seed is not None:
            request.sampling = {"seed": row_seed(self.seed, position)} | request.sampling
        return request

    def _asked(self, row: Row, returned: Row) -> tuple[str, Any]:
        """The prompt, which may be None, and where it came from."""
        if self.template:
            return "text", self.template.render(row)
        if returned.get("messages") is not None:
            return "messages", returned["messages"]
        if "prompt" in returned:
            return "raw", returned["prompt"]
        usual = _PROMPT_COLUMNS[self.task]
        for name in usual:
            if row.get(name) is not None:
                return name, row[name]
        present = ((name, row[column]) for name in usual if (column := spelled_as(name, row)))
        return next((pair for pair in present if pair[1] is not None), ("", None))

    def _to_read(self, row: Row, returned: Row) -> Any:
        """A text to embed. To classify, a text and an image, since only the engine knows which its model takes."""
        text = None if self.image_column else self._asked(row, returned)[1]
        if self.task == "embed":
            if text is None:
                raise RowError("The row has no text: its prompt and text are null or missing.")
            return messages.text(text)
        found = {} if text is None else {"text": as_text(text)}
        try:
            return found | {"image": self._image(row)}
        except RowError:
            if self.image_column or (not found and spelled_as("image", row)):
                raise
            return found

    def _image(self, row: Row) -> str | bytes:
        return self._located(images.reference(row.get(spelled_as(self.image_column or "image", row) or "")))

    def _located(self, image: str | bytes) -> str | bytes:
        """A relative path starts beside the input or, if nothing is there, in the current folder."""
        if isinstance(image, bytes) or "://" in image[:20] or image.startswith("data:"):
            return image
        beside = os.path.join(self.input_folder or "", image)
        return beside if "://" in beside else os.path.abspath(beside if os.path.exists(beside) else image)

    def _to_generate(self, row: Row, returned: Row) -> Request:
        request = self._settings(row, returned)
        kind, value = self._asked(row, returned)
        if value is None:
            raise RowError("The row has no prompt: its messages, prompt and text are null or missing.")
        if not self.image_column and (kind == "raw" or (kind != "messages" and not self.as_chat)):
            request.prompt = f"{self.system}\n\n{messages.text(value)}" if self.system else messages.text(value)
            return request
        if kind == "messages" or isinstance(value, list):  # some datasets keep a conversation in their prompt column
            request.messages = messages.conversation(_decoded(value))
            for slot in messages.image_slots(request.messages):
                slot["url"] = self._located(slot["url"])
        else:
            request.messages = [{"role": "user", "content": messages.text(value)}]
        if self.image_column:
            content = request.messages[-1].get("content") or []
            parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
            request.messages[-1]["content"] = [messages.image_part(self._image(row)), *parts]
        if self.system and request.messages[0]["role"] not in ("system", "developer"):
            request.messages.insert(0, {"role": "system", "content": self.system})
        return request

    @cached_property
    def _usual_sampling(self) -> Row:
        """One object for all the rows that set nothing, which is therefore never changed."""
        return {"max_tokens": sampling.DEFAULT_MAX_TOKENS} | self.sampling

    def _settings(self, row: Row, returned: Row) -> Request:
        params, switches = self._usual_sampling, self.template_kwargs
        if row.keys().isdisjoint(_SETTING_COLUMNS):
            return Request(None, None, params, switches)
        if given := row.get("chat_template_kwargs"):
            switches = switches | _mapping(given)
        if own := _decoded(row.get("sampling_params")):
            if isinstance(own, dict) and "chat_template_kwargs" in own:
                own = dict(own)
                switches = switches | _mapping(own.pop("chat_template_kwargs"))
            params = params | sampling.normalise(own)
        # A column of that name may well list hammers and saws.
        if (tools := _decoded(row.get("tools"))) and ("tools" in returned or _defines_functions(tools)):
            switches = switches | {"tools": tools}
        if switches is not self.template_kwargs and "tools" in switches:
            switches["tools"] = tool_calls.checked(switches["tools"])
        return Request(sampling=params, template_kwargs=switches)


def _unpadded(value: Any) -> Any:
    """As JSON lines would give it. A Parquet struct has the keys of all rows, at every depth."""
    if isinstance(value, dict):
        kept = without_nulls(value).items()
        return {
            as_text(key): inner if key in ("bytes", "image") and isinstance(inner, bytes) else _unpadded(inner)
            for key, inner in kept
        }
    return list(map(_unpadded, value)) if isinstance(value, list) else as_text(value)


def _defines_functions(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(each, dict) and ("function" in each or "parameters" in each) for each in value
    )


def _decoded(value: Any) -> Any:
    """CSV has only text, and other tools keep JSON as text in Parquet too."""
    try:
        return json.loads(value) if isinstance(value, str | bytes) else value
    except ValueError:
        return value


def _mapping(value: Any) -> Row:
    value = _decoded(value) or {}
    if not isinstance(value, dict):
        raise RowError(f"chat_template_kwargs must be a mapping, not {type(value).__name__}.")
    return without_nulls(value)
