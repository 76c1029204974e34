"""What a job of steps hands to a step's requests beside the row: a seed's position, and the conversation so far."""

import base64
import dataclasses
import json
from collections.abc import Callable
from dataclasses import dataclass

from raybatch.column_types import to_json
from raybatch.datatypes import Answer, Item, Request, Row
from raybatch.errors import RowError
from raybatch.request import messages

# Columns of a step's input, which no template or hook sees. The last is also among its results.
FOLDER = "_raybatch/folder"
SORT_KEY = "_raybatch/place"
CONVERSATION = "_raybatch/conversation"
HIDDEN_COLUMNS = (FOLDER, SORT_KEY, CONVERSATION)
SYSTEM_ROLES = ("system", "developer")


@dataclass(frozen=True)
class StepContext:
    """What a task needs to know of its step within a job of steps."""

    index: int  # of the step
    is_followed: bool = False
    draw: int = 0  # how many earlier steps ask the same, each of which has samples of its own in a cache

    def pop_hidden_columns(self, row: Row) -> Row:
        """Remove the step's hidden columns from a row, and return them."""
        return {name: row.pop(name) for name in HIDDEN_COLUMNS if name in row}

    def request(self, prepare: Callable[[Item], Request], item: Item, taken: Row) -> Request:
        """Return an item's request, which goes on with the earlier step's conversation if there is one."""
        if sort_key := taken.get(SORT_KEY):  # for a seed, since a position depends on which rows have failed before
            seeded_as = int(sort_key) if self.index == 0 and sort_key.isdecimal() else f"{self.index}:{sort_key}"
            item = dataclasses.replace(item, position=seeded_as)  # type: ignore[arg-type]
        item.folder = taken.get(FOLDER, item.folder)
        request = prepare(item)
        return _continued(json.loads(earlier), request) if (earlier := taken.get(CONVERSATION)) else request


def _chat_of(request: Request) -> list[Row]:
    return request.messages or [{"role": "user", "content": request.prompt}]


def _continued(earlier: Row, request: Request) -> Request:
    before = earlier["messages"]
    new = _chat_of(request)
    system = [each for each in (before[0], new[0]) if each["role"] in SYSTEM_ROLES]
    before, new = (chat[chat[0]["role"] in SYSTEM_ROLES :] for chat in (before, new))
    if not new:
        raise RowError("The prompt is empty.")
    request.messages = [*system[:1], *before, *new]
    request.prompt = None
    if request.values is not None:
        request.values = [*earlier["values"], *request.values]
    return request


def conversation_of(request: Request, answer: Answer) -> str:
    """Return the conversation as JSON, with the answer but not its reasoning, as chat templates expect."""
    reply: Row = {"role": "assistant", "content": answer.text}
    if answer.tool_calls:
        reply["tool_calls"] = [
            {"id": call["id"], "type": "function", "function": {name: call[name] for name in ("name", "arguments")}}
            for call in answer.tool_calls
        ]
    chat = list(map(_with_images_as_text, _chat_of(request)))
    if request.template_kwargs.get("continue_final_message") and isinstance(chat[-1].get("content"), str):
        reply["content"] = chat.pop()["content"] + answer.text
    return to_json({"messages": [*chat, reply], "values": [*(request.values or ()), answer.text]}).decode()


def _with_images_as_text(message: Row) -> Row:
    def part(given: Row) -> Row:
        if not (messages.is_image(given) and isinstance(data := given["image_url"]["url"], bytes)):
            return given
        url = f"data:application/octet-stream;base64,{base64.b64encode(data).decode()}"
        return given | {"image_url": given["image_url"] | {"url": url}}

    content = message.get("content")
    return message | {"content": list(map(part, content))} if isinstance(content, list) else message
