"""What a line of a batch's output says, on any route, whether raybatch or another service wrote it."""

from typing import Any, NamedTuple

from raybatch.records import Row


class Reply(NamedTuple):
    text: Any = None  # of the first answer
    whole: Any = None  # all texts and calls, or vectors, without the ids that differ at every run
    is_cut_off: bool = False
    error: str | None = None


def reply_in(response: Any) -> Reply:
    if not (isinstance(response, dict) and isinstance(body := response.get("body"), dict)):
        return Reply()
    if response.get("status_code") not in (None, 200):
        return Reply(error=f"HTTP {response['status_code']}: {body.get('error')}")
    if body.get("data"):
        vectors = [each.get("embedding") for each in body["data"]]
        return Reply(vectors[0], vectors)
    if body.get("output"):
        return _of_a_response(body)
    choices = body.get("choices") or [{}]
    messages = [choice.get("message") or {"content": choice.get("text")} for choice in choices]
    texts = [message.get("content") for message in messages]
    calls = [_call(call.get("function") or call) for message in messages for call in message.get("tool_calls") or ()]
    return _reply(texts, calls, choices[0].get("finish_reason") == "length", messages[0].get("refusal"))


def _of_a_response(body: Row) -> Reply:
    messages = [item for item in body["output"] if item.get("type") == "message"]
    parts = [part for message in messages for part in message.get("content") or ()]
    text = "".join(part.get("text") or "" for part in parts) if parts else None
    calls = [_call(item) for item in body["output"] if item.get("type") == "function_call"]
    refusal = next((part["refusal"] for part in parts if part.get("refusal")), None)
    return _reply([text], calls, body.get("status") == "incomplete", refusal)


def _call(function: Row) -> Row:
    return {name: function.get(name) for name in ("name", "arguments")}


def _reply(texts: list[Any], calls: list[Row], is_cut_off: bool, refusal: str | None) -> Reply:
    whole = [*texts, *calls] if calls or len(texts) > 1 else texts[0]
    return Reply(texts[0], whole, is_cut_off, refusal and f"The model refused: {refusal}")
