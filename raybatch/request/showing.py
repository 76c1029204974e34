"""A request as people read it, for the few rows whose prompts a run keeps."""

import re

from raybatch.column_types import to_json
from raybatch.records import Request
from raybatch.request.messages import is_image, parts_of

_QUERY = re.compile(r"(: https?://[^\s?]+)\?\S+$", re.MULTILINE)


def as_sent(request: Request) -> str:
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
