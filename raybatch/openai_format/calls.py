"""Parses the body of an OpenAI request. What is not understood is passed on, for the engine to refuse."""

import posixpath
from dataclasses import dataclass, field

from raybatch.errors import RowError
from raybatch.records import Request, Row, without_nulls
from raybatch.request import images, messages, sampling, tool_calls

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
EMBEDDINGS = "/v1/embeddings"
RESPONSES = "/v1/responses"
ROUTES = (CHAT, COMPLETIONS, RESPONSES, EMBEDDINGS)
MAX_INPUTS = 2048
_LABELS = ("user", "safety_identifier", "prompt_cache_key", "metadata", "service_tier")  # which change no answer
_ONLY_AS = {"store": False, "background": False, "echo": False, "best_of": 1, "truncation": "disabled"}
_GROUPED = {
    "text": {"format": "response_format", "verbosity": "verbosity"},
    "reasoning": {"effort": "reasoning_effort"},
}


class WrongModel(RowError):
    """A request names a model that is not the one being served."""


@dataclass
class Call:
    """One parsed call of OpenAI's API: its requests for the engine, and what its reply needs."""

    route: str
    model: str
    requests: list[Request]  # several only for a list of prompts
    echoed: Row = field(default_factory=dict)  # what the reply repeats, or is shaped by


def model_names(model: str, served_as: str | None) -> tuple[str, ...]:
    """Return the names that a request may use, the main one first. The last part of a hub id or a path will do."""
    return served_as or model, model, posixpath.basename(model.rstrip("/"))


def check_model(asked: object, names: tuple[str, ...]) -> None:
    if asked not in names:
        raise WrongModel(f"The request is for the model {asked!r:.100}, and this is '{names[0]}'.")


def parse(route: str, given: object, names: tuple[str, ...], defaults: Request) -> Call:
    """Return the call that a body makes at a route, or raise RowError. `defaults` has the job's own settings."""
    if not isinstance(given, dict) or not isinstance(given.get("extra_body") or {}, dict):
        raise RowError("The body, and its extra_body, must be JSON objects.")
    body = without_nulls(given | (given.get("extra_body") or {}))
    echoed = {name: body[name] for name in _ECHOED.get(route, ()) if name in body}
    check_model(model := body.pop("model", names[0]), names)
    for name in ("extra_body", *_LABELS):
        body.pop(name, None)
    for name, only in (_ONLY_AS | {"stream": False}).items():
        if (value := body.pop(name, only)) != only:
            raise RowError(f"{name}: {value!r:.40} cannot be honoured here.")
    if route == EMBEDDINGS:
        return Call(route, model, [_embedding(body, defaults)], echoed)
    if route == COMPLETIONS:
        prompts = texts("prompt", body.pop("prompt", None))
        return Call(route, model, [Request(prompt=each, sampling=_sampling(body, defaults)) for each in prompts])
    return Call(route, model, [_chat(_as_chat(body) if route == RESPONSES else body, defaults)], echoed)


_ECHOED = {
    EMBEDDINGS: ("encoding_format",),
    RESPONSES: (
        "instructions",
        "max_output_tokens",
        "metadata",
        "parallel_tool_calls",
        "reasoning",
        "temperature",
        "tool_choice",
        "tools",
        "top_p",
    ),
}


def _sampling(body: Row, defaults: Request) -> Row:
    usual = {"max_tokens": sampling.DEFAULT_MAX_TOKENS} | defaults.sampling
    if "response_format" in body:  # which may ask for plain text
        usual.pop("structured_outputs", None)
    return usual | sampling.normalise(body)


def texts(name: str, value: object) -> list[str]:
    """Return a field that is a text or a list of texts as a list, or raise RowError."""
    given = value if isinstance(value, list) else [value]
    if not given or not all(isinstance(each, str) for each in given):
        raise RowError(f"{name} must be a text or a list of texts; token ids are not taken.")
    if len(given) > MAX_INPUTS:
        raise RowError(f"{name} holds more than the limit of {MAX_INPUTS:,} texts.")
    return [messages.text(each) for each in given]


def _embedding(body: Row, defaults: Request) -> Request:
    inputs = texts("input", body.pop("input", None))
    if body.pop("encoding_format", "float") not in ("float", "base64"):
        raise RowError("encoding_format must be float or base64.")
    if body.get("truncate_prompt_tokens") == -1:
        body["truncate"] = bool(body.pop("truncate_prompt_tokens"))
    if body.get("truncate", False) not in (True, False, "END", "NONE"):
        raise RowError("truncate must be true, false, END or NONE.")
    if "truncate" in body:
        body["truncate"] = body["truncate"] in (True, "END")
    if body.get("input_type", "query") not in ("query", "passage", "document"):
        raise RowError("input_type must be query or passage.")
    if body.get("input_type") == "document":
        body["input_type"] = "passage"
    return Request(inputs=list(inputs), sampling=defaults.sampling | body)


def _chat(body: Row, defaults: Request) -> Request:
    conversation = messages.conversation(body.pop("messages", None))
    for slot in messages.image_slots(conversation):
        if not slot["url"].startswith((*images.WEB, "data:")):
            raise RowError("An image must be given as an http, https or data URL.")
    switches = body.pop("chat_template_kwargs", {})
    if not isinstance(switches, dict):
        raise RowError("chat_template_kwargs must be a JSON object.")
    switches = defaults.template_kwargs | switches
    switches |= {name: body.pop(name) for name in messages.TEMPLATE_FIELDS if name in body}
    flags = [switches.get(name, False) for name in ("add_generation_prompt", "continue_final_message")]
    if all(flags) or not all(flag in (True, False, None) for flag in flags):
        raise RowError("add_generation_prompt and continue_final_message must be true or false, and not both true.")
    if tools := body.pop("tools", switches.pop("tools", None)):
        switches["tools"] = tool_calls.checked(tools)
    return Request(conversation, sampling=_sampling(body, defaults), template_kwargs=switches)


def _as_chat(body: Row) -> Row:
    """Convert a body of the responses route to one of the chat route."""
    given = body.pop("input", None)
    chat = [{"role": "system", "content": body.pop("instructions")}] if "instructions" in body else []
    items = given if isinstance(given, list) else [{"role": "user", "content": messages.text(given)}]
    # A client sends an earlier reply back whole. Its reasoning is no part of the next prompt.
    items = [each for each in items if not (isinstance(each, dict) and each.get("type") == "reasoning")]
    for message in map(_message, items):
        if "tool_calls" in message and chat and chat[-1]["role"] == "assistant":  # the chat route has them in one turn
            chat[-1]["tool_calls"] = chat[-1].get("tool_calls", []) + message["tool_calls"]
        else:
            chat.append(message)
    if "max_output_tokens" in body:
        body["max_tokens"] = body.pop("max_output_tokens")
    if body.get("include") in ([], ["message.output_text.logprobs"]) and body.pop("include"):
        body["logprobs"] = True
    for group, names in _GROUPED.items():
        if not isinstance(members := body.pop(group, {}), dict):
            raise RowError(f"{group} must be a JSON object.")
        for name, value in without_nulls(members).items():
            if name in names:
                body[names[name]] = value
            elif (group, name, value) != ("reasoning", "summary", "auto"):  # which allows none
                raise RowError(f"{group}.{name} cannot be honoured here.")
    match body.get("tool_choice"):
        case {"type": "function", "name": name}:
            body["tool_choice"] = {"type": "function", "function": {"name": name}}
    if body.get("n", 1) != 1:
        raise RowError("n cannot be honoured: the responses route has one answer.")
    return body | {"messages": chat}


def _message(item: object) -> Row:
    match item:
        case {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments}:
            call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
            return {"role": "assistant", "tool_calls": [call]}
        case {"type": "function_call_output", "call_id": call_id, "output": output}:
            return {"role": "tool", "tool_call_id": call_id, "content": output}
        case {"role": role, "content": [*parts]}:
            return {"role": role, "content": [_part(part) for part in parts]}
        case {"role": role, "content": content}:
            return {"role": role, "content": content}
    raise RowError(f"The input item {item!r:.80} cannot be honoured.")


def _part(part: object) -> object:
    if isinstance(part, dict) and part.get("type") in ("input_text", "output_text"):
        return {"type": "text", "text": part.get("text")}
    return part
