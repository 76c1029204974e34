"""A request as the body that an OpenAI-compatible server takes, and its reply as a result."""

import asyncio
import copy
from typing import Any

import numpy as np

from raybatch.column_types import to_json
from raybatch.engines import constraints, images, messages
from raybatch.records import Answer, Request, Result, Row


async def body_of(request: Request, model: str) -> tuple[str, bytes]:
    """The route below /v1, and the body."""
    body: Row = request.sampling | {"model": model}
    if request.inputs:
        if body.pop("truncate", False):
            body["truncate_prompt_tokens"] = -1  # vLLM's spelling of "to the model's length"
        given = request.inputs[0] if len(request.inputs) == 1 else request.inputs
        return "embeddings", to_json(body | {"input": given, "encoding_format": "float"})
    if "structured_outputs" in body:
        body |= constraints.for_a_server(body.pop("structured_outputs"))
    if request.messages is None:
        return "completions", to_json(body | {"prompt": request.prompt})
    if "logprobs" in body:
        body |= {"logprobs": True, "top_logprobs": body["logprobs"]}
    switches = dict(request.template_kwargs)
    if tools := switches.pop("tools", None):
        body["tools"] = tools
    if switches:
        body["chat_template_kwargs"] = switches
    body["messages"] = copy.deepcopy(request.messages)
    for slot in messages.image_slots(body["messages"]):
        slot["url"] = await asyncio.to_thread(images.as_url, slot["url"])
    return "chat/completions", to_json(body)


def result_of(reply: Row) -> Result:
    usage = reply.get("usage") or {}
    counts = [None if usage.get(name) is None else int(usage[name]) for name in ("prompt_tokens", "completion_tokens")]
    entries = sorted(reply["choices" if "choices" in reply else "data"], key=lambda each: each.get("index", 0))
    if not entries:
        raise ValueError("no choices")
    if "choices" not in reply:
        vectors = [np.array(each["embedding"], np.float32).reshape(len(each["embedding"])) for each in entries]
        return Result([], counts[0], None, embeddings=vectors)
    cached = int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0)
    return Result([_answer(choice) for choice in entries], counts[0], counts[1], cached)


def _storable(text: Any) -> str:
    """JSON can spell half a surrogate pair, which Parquet cannot hold."""
    return str(text).encode(errors="replace").decode()


def _answer(choice: Row) -> Answer:
    text = choice["message"].get("content") if "message" in choice else choice["text"]
    if not isinstance(text, str | None):
        raise TypeError("the content is not text")
    reason = choice.get("finish_reason")
    calls = [
        {"id": _storable(call["id"])} | {name: _storable(call["function"][name]) for name in ("name", "arguments")}
        for call in choice.get("message", {}).get("tool_calls") or ()
    ]
    logprobs = _logprobs(choice.get("logprobs") or {})
    return Answer(_storable(text or ""), None if reason is None else str(reason), None, logprobs, calls or None)


def _logprobs(given: Row) -> list[Row] | None:
    def entry(token: Any, logprob: Any) -> Row:
        return {"token": _storable(token), "logprob": float(logprob)}

    if given.get("content") is not None:
        return [
            entry(each["token"], each["logprob"])
            | {"top_logprobs": [entry(top["token"], top["logprob"]) for top in each.get("top_logprobs") or ()]}
            for each in given["content"]
        ]
    if given.get("tokens") is None:
        return None
    tops = given.get("top_logprobs") or [None] * len(given["tokens"])
    return [
        entry(token, logprob) | {"top_logprobs": [entry(*pair) for pair in (top or {}).items()]}
        for token, logprob, top in zip(given["tokens"], given["token_logprobs"], tops, strict=True)
    ]
