"""An answer in the making, as OpenAI's server-sent events."""

from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from raybatch.column_types import to_json
from raybatch.errors import RowError
from raybatch.openai_format import replies
from raybatch.openai_format.calls import CHAT, Call
from raybatch.records import Result, Row
from raybatch.server.exchange import ApiError


async def events(call: Call, pieces: Any, with_usage: bool) -> AsyncGenerator[bytes, None]:
    """An error before the first event is raised. A later one is the last event."""
    heading = replies.heading(call) | ({"object": "chat.completion.chunk"} if call.route == CHAT else {})
    # Only the whole text shows whether it is a tool call.
    is_held = bool(call.requests[0].template_kwargs.get("tools"))
    sent: Counter[int] = Counter()

    def event(index: int, text: str, ending: Row) -> bytes:
        choice: Row = {"index": index, "finish_reason": None, "logprobs": None} | ending
        message = choice.pop("message", {})
        if call.route == CHAT:
            choice["delta"] = ({} if index in sent else {"role": "assistant"}) | {"content": text}
            if "tool_calls" in message:
                choice["delta"]["tool_calls"] = [each | {"index": n} for n, each in enumerate(message["tool_calls"])]
        else:
            choice["text"] = text
        sent[index] += len(text)
        return _event(heading | {"choices": [choice]})

    try:
        async with aclosing(pieces):
            async for piece in pieces:
                if isinstance(piece, Result):
                    for index, answer in enumerate(piece.answers):
                        yield event(index, answer.text[sent[index] :], replies.choice(call, index, answer))
                    if with_usage:
                        yield _event(heading | {"choices": [], "usage": replies.usage([piece])})
                elif not is_held:
                    yield event(piece[0], piece[1], {})
    except (ApiError, RowError) as error:
        if not sent:
            raise
        yield _event((error if isinstance(error, ApiError) else ApiError(400, str(error))).body)
    yield b"data: [DONE]\n\n"


def _event(body: Row) -> bytes:
    return b"data: " + to_json(body) + b"\n\n"
