"""The routes for live requests, which are answered at once and not as part of a batch."""

import time
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest
from fastapi.responses import StreamingResponse

from raybatch import openai_format, tasks
from raybatch.column_types import to_json
from raybatch.datatypes import Request, Result, Row, without_nulls
from raybatch.errors import RowError
from raybatch.request import images
from raybatch.server.deployment import TextDelta
from raybatch.server.http_helpers import ApiError, json_response, read_json, while_connected
from raybatch.server.options import ServeOptions
from raybatch.server.request_dispatch import RequestDispatcher


def live_router(model: RequestDispatcher, options: ServeOptions) -> APIRouter:
    """Return the router of OpenAI's live routes, /v1/rerank, /generate, /batch and /classify."""
    router = APIRouter()
    started = int(time.time())
    names = openai_format.model_names(options.model, options.served_model_name)
    card = {"id": names[0], "object": "model", "created": started, "owned_by": "raybatch"}

    async def body_of(request: HttpRequest) -> object:
        if (route := request.scope["path"]) not in tasks.by_name()[options.task].routes:
            message = f"This route is for the task {tasks.of_route(route)}, and the server's is {options.task}."
            raise ApiError(400, message, "wrong_task")
        return await read_json(request)

    async def openai_route(request: HttpRequest) -> Response:
        route = request.scope["path"]
        body = await body_of(request)
        if not (
            route in (openai_format.CHAT, openai_format.COMPLETIONS)
            and isinstance(body, dict)
            and body.get("stream") is True
        ):
            call = openai_format.parse_call(route, body, names, Request())
            results = await while_connected(request, model.answer(call.requests, request.scope["is_batch"]))
            return json_response(openai_format.reply_body(call, results))
        asked = body.pop("stream_options", None)
        call = openai_format.parse_call(route, body | {"stream": False}, names, Request())
        if len(call.requests) > 1:
            raise RowError("A list of prompts cannot be streamed.")
        with_usage = isinstance(asked, dict) and bool(asked.get("include_usage"))
        stream = _events(call, model.stream(call.requests[0]), with_usage)
        first = await anext(stream)  # so that a bad request still gets its status

        async def whole() -> AsyncIterator[bytes]:
            try:
                yield first
                async for event in stream:
                    yield event
            finally:
                await stream.aclose()

        return StreamingResponse(whole(), media_type="text/event-stream")

    for route in openai_format.ROUTES:
        router.post(route)(openai_route)

    @router.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @router.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Response:
        openai_format.check_model(name, names)
        return json_response(card)

    def timed(outputs: object, begun: float) -> Row:
        milliseconds = round(1000 * (time.monotonic() - begun), 1)
        return {"outputs": outputs, "processing_time_ms": milliseconds, "model": names[0]}

    @router.post("/generate")
    async def generate(request: HttpRequest) -> Response:
        begun = time.monotonic()
        requests = _requests(await body_of(request), names)
        return json_response(timed(_texts(await while_connected(request, model.answer(requests))), begun))

    @router.post("/batch")
    async def batch(request: HttpRequest) -> Response:
        """Answer a list of requests to /generate. A bad entry gets an error in its place."""
        begun = time.monotonic()
        body = await body_of(request)
        if not (isinstance(body, list) and 0 < len(body) <= openai_format.MAX_INPUTS):
            raise RowError(f"The body must be a list of 1 to {openai_format.MAX_INPUTS:,} requests to /generate.")
        groups: list[list[Request] | RowError] = []
        for entry in body:
            try:
                groups.append(_requests(entry, names))
            except RowError as error:
                groups.append(error)
        requests = [each for group in groups if isinstance(group, list) for each in group]
        outcomes = iter(await while_connected(request, model.answer_all(requests)))
        bodies = []
        for group in groups:
            own = [next(outcomes) for _ in group] if isinstance(group, list) else [group]
            errors = [ApiError(400, str(each)).body for each in own if isinstance(each, RowError)]
            results = [each for each in own if isinstance(each, Result)]
            bodies.append(errors[0] if errors else timed(_texts(results), begun))
        return json_response(bodies)

    @router.post("/classify")
    async def classify(request: HttpRequest) -> Response:
        begun = time.monotonic()
        body = _checked_body(await body_of(request), names)
        inputs = openai_format.text_list("inputs", body.get("inputs"))
        honoured = [{}] if model.classifies_images else [{}, {"truncate": True}, {"truncate": False}]
        if body["parameters"] not in honoured:
            raise RowError("The only parameter that can be honoured is truncate, as true or false, for a text.")
        given = [{"image": images.reference(each)} if model.classifies_images else {"text": each} for each in inputs]
        results = await model.answer([Request(sampling=body["parameters"], inputs=[each]) for each in given])
        return json_response(timed([result.prediction for result in results], begun))

    @router.post(openai_format.RERANK)
    async def rerank(request: HttpRequest) -> Response:
        requests, top_n = openai_format.parse_rerank(await body_of(request), names)
        results = await while_connected(request, model.answer(requests, request.scope["is_batch"]))
        return json_response(openai_format.rerank_reply_body(names[0], requests, results, top_n))

    return router


def _checked_body(body: object, names: tuple[str, ...]) -> Row:
    """Check a body of the form {"inputs": ..., "parameters": ...}, and return it."""
    if not (isinstance(body, dict) and isinstance(parameters := body.get("parameters") or {}, dict)):
        raise RowError('A request must look like {"inputs": "text", "parameters": {}}.')
    if unknown := body.keys() - {"inputs", "parameters", "model"}:
        raise RowError(f"The field {min(unknown)!r:.60} cannot be honoured. Settings go in parameters.")
    openai_format.check_model(body.get("model") or names[0], names)
    return body | {"parameters": without_nulls(parameters)}


def _requests(body: object, names: tuple[str, ...]) -> list[Request]:
    """Return the requests in a body of /generate. As in transformers, they are greedy unless sampling is asked for."""
    body = _checked_body(body, names)
    params = body["parameters"]
    if not params.pop("do_sample", params.keys() & {"temperature", "top_p", "top_k"}):
        params["temperature"] = 0
    chats = ([{"role": "user", "content": text}] for text in openai_format.text_list("inputs", body.get("inputs")))
    return [
        openai_format.parse_call(openai_format.CHAT, params | {"messages": chat}, names, Request()).requests[0]
        for chat in chats
    ]


def _texts(results: list[Result]) -> list[str]:
    return [answer.text for result in results for answer in result.answers]


async def _events(
    call: openai_format.ApiCall, updates: AsyncGenerator[TextDelta | Result, None], with_usage: bool
) -> AsyncGenerator[bytes, None]:
    """Yield the server-sent events of a streamed reply.

    An error before the first event is raised. A later one is the last event.
    """
    heading = openai_format.reply_heading(call) | (
        {"object": "chat.completion.chunk"} if call.route == openai_format.CHAT else {}
    )
    # Only the whole text shows whether it is a tool call.
    is_buffered = bool(call.requests[0].template_kwargs.get("tools"))
    sent: Counter[int] = Counter()
    reasoned: Counter[int] = Counter()

    def event(index: int, text: str, reasoning: str, ending: Row) -> bytes:
        choice: Row = {"index": index, "finish_reason": None, "logprobs": None} | ending
        message = choice.pop("message", {})
        if call.route == openai_format.CHAT:
            choice["delta"] = ({} if index in sent else {"role": "assistant"}) | {"content": text}
            if reasoning:
                choice["delta"]["reasoning"] = reasoning
            if "tool_calls" in message:
                choice["delta"]["tool_calls"] = [each | {"index": n} for n, each in enumerate(message["tool_calls"])]
        else:
            choice["text"] = text
        sent[index] += len(text)
        reasoned[index] += len(reasoning)
        return _event(heading | {"choices": [choice]})

    try:
        async with aclosing(updates):
            async for update in updates:
                if isinstance(update, Result):
                    for index, answer in enumerate(update.answers):
                        rest = answer.text[sent[index] :], (answer.reasoning or "")[reasoned[index] :]
                        yield event(index, *rest, openai_format.choice_of(call, index, answer))
                    if with_usage:
                        yield _event(heading | {"choices": [], "usage": openai_format.usage_of([update])})
                elif not is_buffered:
                    index, text, is_reasoning = update
                    yield event(index, "", text, {}) if is_reasoning else event(index, text, "", {})
    except (ApiError, RowError) as error:
        if not sent:
            raise
        yield _event((error if isinstance(error, ApiError) else ApiError(400, str(error))).body)
    yield b"data: [DONE]\n\n"


def _event(body: Row) -> bytes:
    return b"data: " + to_json(body) + b"\n\n"
