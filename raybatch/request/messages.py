"""Converts a row's conversation to OpenAI's chat messages, and formats a request for people to read."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from raybatch.column_types import as_text, to_json
from raybatch.datatypes import Request, Row, without_nulls
from raybatch.errors import RowError
from raybatch.request import images

# Fields of a chat request's body that vLLM's server hands to the chat template.
TEMPLATE_FIELDS = ("add_generation_prompt", "continue_final_message", "documents")
_SHAREGPT_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "bing", "bard", "model"), "assistant"),
    **dict.fromkeys(("tool", "observation"), "tool"),
    "system": "system",
}


def text(value: object) -> str:
    """Return a prompt as text, or raise RowError if it is blank or of another type."""
    if not isinstance(value := as_text(value), str):
        raise RowError(f"The prompt must be text, not {type(value).__name__}.")
    if not value.strip():
        raise RowError("The prompt is empty.")
    return value


def conversation(value: object) -> list[Row]:
    """Check a conversation in OpenAI's or ShareGPT's shape, and return it in OpenAI's."""

    def has_a_role(message: object) -> bool:
        return isinstance(message, dict) and isinstance(message.get("role"), str)

    if isinstance(value, list) and not all(map(has_a_role, value)):
        value = [each if has_a_role(each) else _from_sharegpt(each) for each in value]
    if not (isinstance(value, list) and all(map(has_a_role, value))):
        raise RowError("messages must be a list of objects, each with a role and a content.")
    messages = [without_nulls(each) for each in value]
    for message in messages:
        content = message.get("content")
        if isinstance(content, list):
            message["content"] = [_part(part) for part in content]
        elif content is None and "tool_calls" not in message:
            raise RowError(f"The prompt is null: a {message['role']} message has no content.")
        elif not isinstance(content, str | None):
            raise RowError(f"A message's content must be text or a list of parts, not {type(content).__name__}.")
    asked = (each.get("content") for each in messages if each["role"] != "system")
    if not any(content.strip() if isinstance(content, str) else content for content in asked):
        raise RowError("The prompt is empty.")
    return messages


def _from_sharegpt(turn: object) -> object:
    if not (isinstance(turn, dict) and isinstance(speaker := turn.get("from"), str)):
        return turn
    if not (role := _SHAREGPT_ROLES.get(speaker.strip().casefold())):
        raise RowError(f"A turn is from '{speaker:.40}', and the known speakers are {', '.join(_SHAREGPT_ROLES)}.")
    return {"role": role, "content": turn.get("value")}


def parts_of(content: str | list[Row]) -> list[Row]:
    """Return a message's content as a list of parts."""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _part(part: object) -> Any:
    if not isinstance(part, dict):
        return part
    part = without_nulls(part)
    if part.get("type") not in ("image", "image_url", "input_image"):
        return part
    given = part.get("image_url") or part.get("image") or part
    return image_part(given, (given if isinstance(given, dict) else part).get("detail"))


def image_part(image: object, detail: object = None) -> Row:
    """Return the content part for an image, in OpenAI's shape."""
    return {"type": "image_url", "image_url": without_nulls({"url": images.reference(image), "detail": detail})}


def is_image(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "image_url"


def image_entries(messages: list[Row] | None) -> Iterator[Row]:
    """Yield, for each image, the object whose `url` holds it."""
    for message in messages or ():
        if isinstance(content := message.get("content"), list):
            yield from (part["image_url"] for part in content if is_image(part))


def images_within(value: object) -> Iterator[str | bytes]:
    """Yield the image of each content part that a value holds, at any depth."""
    if isinstance(value, dict):
        with suppress(RowError):  # a part that names no image
            if is_image(part := _part(value | {"type": as_text(value.get("type"))})):
                yield part["image_url"]["url"]
        value = list(value.values())
    if isinstance(value, list):
        for inner in value:
            yield from images_within(inner)


_QUERY = re.compile(r"(: https?://[^\s?]+)\?\S+$", re.MULTILINE)


def format_request(request: Request) -> str:
    """Return a request as readable text, without its images, whose bytes are large and whose URLs may be signed."""
    if request.messages is None:
        return request.prompt or "\n".join(map(_format_input, request.inputs or ()))
    lines = [f"{name}: {_format_value(value)}" for name, value in request.template_kwargs.items()]
    for message in request.messages:
        parts = [*parts_of(message.get("content") or []), *message.get("tool_calls", ())]
        lines.append(f"{message['role']}: " + "\n".join(map(_format_part, parts)))
    return "\n".join(lines)


def _format_part(part: object) -> str:
    return "[image]" if is_image(part) else _format_value(part.get("text", part) if isinstance(part, dict) else part)


def _format_input(given: object) -> str:
    if not isinstance(given, dict):
        return _format_value(given)
    lines = (f"{name}: {'[image]' if name == 'image' else _format_value(value)}" for name, value in given.items())
    return _QUERY.sub(r"\1", "\n".join(lines))


def _format_value(value: object) -> str:
    if isinstance(value, bytes):
        return f"[{len(value):,} bytes]"
    return value if isinstance(value, str) else to_json(value).decode()
