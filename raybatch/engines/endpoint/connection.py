"""The HTTP exchange with an endpoint."""

import ssl
from urllib.parse import urlsplit

import aiohttp

from raybatch.engines.endpoint.errors import Trouble
from raybatch.errors import RowError, describe
from raybatch.job import endpoints
from raybatch.runtime.credentials import is_loopback

MAX_REPLY_BYTES = 256 << 20


class Connection:
    """An HTTP session with one endpoint, which is opened at the first request."""

    def __init__(self, url: str, model: str, timeout: float) -> None:
        self._url = url
        self._model = model
        self._timeout = timeout
        self._session: aiohttp.ClientSession | None = None

    def _open_session(self) -> aiohttp.ClientSession:
        # aiohttp's own context is from its import, which in a worker comes before the project's CAs are added.
        trusted = ssl.create_default_context() if self._url.startswith("https") else True
        return aiohttp.ClientSession(
            headers={"Content-Type": "application/json"} | endpoints.key_header(self._url),
            timeout=aiohttp.ClientTimeout(total=self._timeout, sock_connect=10),
            connector=aiohttp.TCPConnector(limit=0, ssl=trusted),
            trust_env=not is_loopback(urlsplit(self._url).hostname),
        )

    async def post(self, route: str, body: bytes) -> tuple[aiohttp.ClientResponse, bytearray]:
        """Return the response and its body. A network error or a timeout raises TransientError."""
        self._session = self._session or self._open_session()
        url = endpoints.url_of(self._url, route, self._model)
        try:
            async with self._session.post(url, data=body, allow_redirects=False) as response:
                reply = bytearray()
                async for chunk in response.content.iter_any():
                    reply += chunk
                    if len(reply) > MAX_REPLY_BYTES:
                        raise RowError(f"The server's reply is past the limit of {MAX_REPLY_BYTES >> 20} MiB.")
        except aiohttp.ClientError as error:
            raise Trouble(describe(error)) from None
        except TimeoutError:
            raise Trouble(f"no reply within the timeout of {self._timeout:g} s") from None
        return response, reply

    async def close(self) -> None:
        if self._session:
            await self._session.close()
