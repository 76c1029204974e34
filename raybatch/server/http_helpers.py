"""The HTTP helpers that all routes share: reading a body, and answering with JSON or an error in OpenAI's shape."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from typing import TypeVar

from fastapi import Request, Response

from raybatch.column_types import shape_of, to_json
from raybatch.datatypes import Row
from raybatch.errors import RowError, describe

_Outcome = TypeVar("_Outcome")
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    """An error that reaches the client with an HTTP status, in OpenAI's shape."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else _TYPES.get(status, "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self) -> Response:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status)
        return json_response(self.body, self.status, headers)


def json_response(body: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(body), status, headers, "application/json")


async def read_json(request: Request) -> object:
    try:
        body = json.loads(await request.body())
        shape_of(body)  # raises past the limit of nesting
    except (ValueError, RecursionError, RowError) as error:
        raise ApiError(400, f"The body cannot be read as JSON: {describe(error, 200)}") from None
    return body


async def while_connected(request: Request, work: Awaitable[_Outcome]) -> _Outcome:
    """Await `work`, and cancel it if the client disconnects, so that no token is computed in vain.

    The body must have been read, so that the next message can only be the disconnect.
    """
    task = asyncio.ensure_future(work)
    disconnect = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([task, disconnect], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ApiError(499, "The client has closed the connection.")
        return task.result()
    finally:
        task.cancel()
        disconnect.cancel()


def page_response(fetch: Callable[[int], list[Row]], limit: int, **more: object) -> Response:
    """Return one page of a list, as OpenAI's API has it. `fetch` takes the number of records to get."""
    found = fetch(limit + 1)
    data = found[:limit]
    ends = {"first_id": data[0]["id"], "last_id": data[-1]["id"]} if data else {"first_id": None, "last_id": None}
    return json_response({"object": "list", "data": data, "has_more": len(found) > limit} | ends | more)
