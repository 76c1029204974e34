"""The middleware that checks a request's key, origin and size before any route sees it."""

import hmac
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from raybatch.openai_format.calls import ROUTES
from raybatch.runtime.credentials import is_loopback
from raybatch.server.exchange import ApiError
from raybatch.server.options import ServeOptions

PAGE_FILES = {"/": "index.html", "/page.js": "page.js", "/page.css": "page.css"}
LIVENESS = "/livez"
_SAFETY_HEADERS = [
    (b"x-content-type-options", b"nosniff"),
    (b"content-security-policy", b"default-src 'self'; frame-ancestors 'none'"),
]


class Guard:
    """Middleware that checks a request's key, origin and size before any route sees it.

    `batch_key` is known only to the server's own batches, and marks their requests.
    """

    def __init__(self, app: ASGIApp, options: ServeOptions, key: str | None, batch_key: str) -> None:
        self._app = app
        self._options = options
        self._key = key
        self._batch_key = batch_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        size = 0
        is_batch = scope["is_batch"] = scope["path"] in ROUTES and _has_key(headers, self._batch_key)
        # A batch's line has passed the limit for files already.
        is_upload = is_batch or (scope["method"], scope["path"]) == ("POST", "/v1/files")
        megabytes = self._options.max_upload_mb if is_upload else self._options.max_body_mb
        limit = (megabytes << 20) + 4096 * is_upload  # for the form around the file
        too_large = ApiError(413, f"The request is larger than the limit of {megabytes} MiB.", "request_too_large")

        async def receive_within_limit() -> Message:
            nonlocal size
            message = await receive()
            if (size := size + len(message.get("body", b""))) > limit:
                raise too_large
            return message

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), *_SAFETY_HEADERS]
            await send(message)

        is_open = scope["method"] in ("GET", "HEAD") and scope["path"] in (LIVENESS, *PAGE_FILES)
        refusal = None if is_open or is_batch else self._refusal(headers)
        if not refusal and int(headers.get("content-length", 0)) > limit:
            refusal = too_large
        await (refusal.response() if refusal else self._app)(scope, receive_within_limit, send_with_headers)

    def _refusal(self, headers: Headers) -> ApiError | None:
        if self._key:
            message = "Give the server's key, as 'Authorization: Bearer KEY' or as 'X-API-Key: KEY'."
            return None if _has_key(headers, self._key) else ApiError(401, message, "invalid_api_key")
        # With no key, any web page that the user visits could otherwise reach loopback through the browser.
        host = headers.get("host", "localhost")
        origin = headers.get("origin")
        origins = self._options.cors_origin
        try:
            is_local = is_loopback(urlsplit(f"//{host}").hostname)
        except ValueError:
            is_local = False
        if is_local and (origin in (None, f"http://{host}", *origins) or "*" in origins):
            return None
        return ApiError(403, "A server without a key answers only at a loopback address, and to its own page.")


def _has_key(headers: Headers, key: str) -> bool:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    given = (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    return any(hmac.compare_digest(each.encode(), key.encode()) for each in given)
