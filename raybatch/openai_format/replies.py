"""Formats an engine's results as the body of OpenAI's reply, and as a line of a batch's output."""

import base64
import itertools
import time
import uuid

import numpy as np

from raybatch.errors import RowError
from raybatch.openai_format.calls import CHAT, EMBEDDINGS, RESPONSES, Call
from raybatch.records import Answer, Result, Row

_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot spell


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


def reply(call: Call, results: list[Result]) -> Row:
    """Return the body of the reply to a call."""
    if call.route == EMBEDDINGS:
        return _embeddings(call, results[0])
    if call.route == RESPONSES:
        return _response(call, results[0])
    answers = [answer for result in results for answer in result.answers]
    choices = [choice(call, index, answer) for index, answer in enumerate(answers)]
    return heading(call) | {"choices": choices, "usage": usage(results)}


def heading(call: Call) -> Row:
    """Return the fields with which a completion, and each chunk of a streamed one, begins."""
    prefix, kind = ("chatcmpl-", "chat.completion") if call.route == CHAT else ("cmpl-", "text_completion")
    return {"id": new_id(prefix), "object": kind, "created": int(time.time()), "model": call.model}


def usage(results: list[Result]) -> Row:
    prompt, completion, cached = (
        sum(getattr(result, f"{kind}_tokens") or 0 for result in results) for kind in ("prompt", "completion", "cached")
    )
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
    }


def choice(call: Call, index: int, answer: Answer) -> Row:
    """Return an answer as one of a reply's choices."""
    made: Row = {"index": index, "finish_reason": answer.finish_reason or "stop", "logprobs": None}
    if call.route != CHAT:
        return made | {"text": answer.text, "logprobs": answer.logprobs and _older_logprobs(answer.logprobs)}
    message: Row = {"role": "assistant", "content": answer.text, "refusal": None}
    if answer.reasoning:
        message |= {"content": answer.text or None, "reasoning": answer.reasoning}
    if answer.tool_calls:
        message["content"] = answer.text or None
        message["tool_calls"] = [
            {"id": each["id"], "type": "function", "function": {"name": each["name"], "arguments": each["arguments"]}}
            for each in answer.tool_calls
        ]
    logprobs = None if answer.logprobs is None else {"content": _logprobs(answer.logprobs), "refusal": None}
    return made | {"message": message, "logprobs": logprobs}


def _logprobs(steps: list[Row]) -> list[Row]:
    def entry(each: Row) -> Row:
        token = each["token"]
        encoded = each["bytes"] if "bytes" in each else list(token.encode())
        return {"token": token, "logprob": max(_LOWEST_LOGPROB, each["logprob"]), "bytes": encoded}

    return [entry(step) | {"top_logprobs": [entry(each) for each in step["top_logprobs"]]} for step in steps]


def _older_logprobs(steps: list[Row]) -> Row:
    """Return log probabilities in the format of the completions route."""
    steps = _logprobs(steps)
    return {
        "tokens": [step["token"] for step in steps],
        "token_logprobs": [step["logprob"] for step in steps],
        "top_logprobs": [{each["token"]: each["logprob"] for each in step["top_logprobs"]} for step in steps],
        "text_offset": list(itertools.accumulate((len(step["token"]) for step in steps[:-1]), initial=0)),
    }


def _embeddings(call: Call, result: Result) -> Row:
    if not all(np.isfinite(vector).all() for vector in result.embeddings or ()):
        raise RowError("The embedding holds a number that is not finite.")
    is_packed = call.echoed.get("encoding_format") == "base64"
    vectors = (
        base64.b64encode(vector.astype("<f4").tobytes()).decode() if is_packed else vector.tolist()
        for vector in result.embeddings or ()
    )
    return {
        "object": "list",
        "model": call.model,
        "data": [{"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(vectors)],
        "usage": dict.fromkeys(("prompt_tokens", "total_tokens"), result.prompt_tokens or 0),
    }


def _response(call: Call, result: Result) -> Row:
    [answer] = result.answers
    counts = usage([result])
    status = "incomplete" if answer.finish_reason == "length" else "completed"
    output: list[Row] = []
    if answer.reasoning:
        thought = {"type": "reasoning_text", "text": answer.reasoning}
        output.append({"type": "reasoning", "id": new_id("rs_"), "summary": [], "content": [thought]})
    if answer.text or not (answer.tool_calls or answer.reasoning):
        logprobs = _logprobs(answer.logprobs or [])
        part = {"type": "output_text", "text": answer.text, "annotations": [], "logprobs": logprobs}
        message = {"type": "message", "id": new_id("msg_"), "role": "assistant", "status": status, "content": [part]}
        output.append(message)
    for each in answer.tool_calls or ():
        output.append(each | {"type": "function_call", "id": new_id("fc_"), "call_id": each["id"], "status": status})
    echoed = {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []} | call.echoed
    return echoed | {
        "id": new_id("resp_"),
        "object": "response",
        "created_at": int(time.time()),
        "model": call.model,
        "status": status,
        "error": None,
        "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
        "output": output,
        "usage": {
            "input_tokens": counts["prompt_tokens"],
            "input_tokens_details": {"cached_tokens": result.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": counts["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": counts["total_tokens"],
        },
    }


def answered_line(custom_id: object, body: Row) -> Row:
    """Return a line of a batch's output file."""
    response = {"status_code": 200, "request_id": new_id("req_"), "body": body}
    return {"id": new_id("batch_req_"), "custom_id": custom_id, "response": response, "error": None}


def failed_line(custom_id: object, message: str, code: str = "invalid_request_error") -> Row:
    """Return a line of a batch's error file."""
    error = {"code": code, "message": message}
    return {"id": new_id("batch_req_"), "custom_id": custom_id, "response": None, "error": error}
