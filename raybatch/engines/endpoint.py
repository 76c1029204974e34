"""An OpenAI-compatible server as the engine."""

import asyncio
import dataclasses
import email.utils
import json
import os
import random
import time
from functools import partial
from urllib.parse import urlsplit

import aiohttp

from raybatch import cluster
from raybatch.credentials import is_loopback, scrub
from raybatch.engines import endpoint_format, options
from raybatch.engines.contract import EngineSpec, OnText, Settings
from raybatch.errors import JobFailed, Refused, RowError, describe
from raybatch.records import Request, Result

DEFAULTS = {"timeout": 600, "max_retries": 6}
MAX_RETRY_AFTER_SECONDS = 600
MAX_REPLY_BYTES = 256 << 20
_FAULT_OF_THE_ROW = (400, 413, 422)
_WORTH_A_RETRY = (408, 409, 425, 429)


def specify(settings: Settings, url: str) -> EngineSpec:
    limits = DEFAULTS | options.take("endpoint", settings.engine_kwargs, DEFAULTS)
    if not (isinstance(limits["timeout"], int | float) and limits["timeout"] > 0):
        raise Refused("The endpoint's timeout must be a number of seconds above 0.")
    if not (isinstance(limits["max_retries"], int) and limits["max_retries"] >= 0):
        raise Refused("The endpoint's max_retries must be a whole number, 0 or more.")
    start = partial(EndpointEngine, url, settings.model.source, settings.batch_size, **limits)
    place = cluster.on_this_node() if is_loopback(urlsplit(url).hostname) else {}
    return EngineSpec("endpoint", start, cluster.Demand(settings.replicas, 0), {"num_cpus": 0} | place)


class _TryAgain(Exception):
    def __init__(self, cause: str, wait: float | None = None, blames_row: bool = False) -> None:
        super().__init__(cause)
        self.wait = wait
        self.blames_row = blames_row


class EndpointEngine:
    def __init__(self, url: str, model: str, capacity: int, timeout: float, max_retries: int) -> None:
        self.url, self.model, self.capacity = url, model, capacity
        self._timeout, self._max_retries = timeout, max_retries
        self._session: aiohttp.ClientSession | None = None
        self._known_good: Request | None = None

    async def answer(self, request: Request, on_text: OnText | None = None) -> Result:
        route, body = await endpoint_format.body_of(request, self.model)
        for retries in range(self._max_retries + 1):
            try:
                result = await self._post(route, body)
            except _TryAgain as problem:
                failure = problem
                if retries < self._max_retries:
                    backoff = min(30, 0.5 * 2**retries) * random.uniform(0.75, 1.25)
                    await asyncio.sleep(max(backoff, problem.wait or 0))
            else:
                if len(result.embeddings or ()) != len(request.inputs or ()):
                    raise RowError("The server did not give one embedding for each text.")
                self._known_good = request
                return result
        cause = f"{failure}, after {self._max_retries + 1} tries"
        if failure.blames_row and await self._answers_others(request):
            raise RowError(f"The server answers other rows, but not this one: {cause}.")
        raise JobFailed(f"The server at {self.url} is not answering: {cause}.")

    async def _answers_others(self, failed: Request) -> bool:
        """Tell a request that the server chokes on, which would block every rerun, from an outage."""
        if failed.inputs:
            probe = Request(inputs=["Hi"], sampling=failed.sampling)
        else:
            probe = self._known_good or Request([{"role": "user", "content": "Hi"}])
            probe = dataclasses.replace(probe, sampling=probe.sampling | {"max_tokens": 1})
        try:
            await self._post(*await endpoint_format.body_of(probe, self.model))
        except (_TryAgain, RowError):
            return False
        return True

    async def _post(self, route: str, body: bytes) -> Result:
        if self._session is None:
            key = os.environ.get("OPENAI_API_KEY", "").strip()
            self._session = aiohttp.ClientSession(
                headers={"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {}),
                timeout=aiohttp.ClientTimeout(total=self._timeout, sock_connect=10),
                connector=aiohttp.TCPConnector(limit=0),
                trust_env=not is_loopback(urlsplit(self.url).hostname),
            )
        try:
            async with self._session.post(f"{self.url}/{route}", data=body, allow_redirects=False) as response:
                reply = bytearray()
                async for chunk in response.content.iter_any():
                    reply += chunk
                    if len(reply) > MAX_REPLY_BYTES:
                        raise RowError(f"The server's reply is past the limit of {MAX_REPLY_BYTES >> 20} MiB.")
        except aiohttp.ClientError as error:
            raise _TryAgain(describe(error)) from None
        except TimeoutError:
            raise _TryAgain(f"no reply within the timeout of {self._timeout:g} s", blames_row=True) from None
        if response.status == 200:
            try:
                return endpoint_format.result_of(json.loads(reply))
            except (ValueError, LookupError, TypeError, AttributeError):
                raise _TryAgain(f"the reply is not in OpenAI's format: {_message(reply)}", blames_row=True) from None
        cause = f"HTTP {response.status}: {_message(reply)}"
        if response.status in _FAULT_OF_THE_ROW:
            raise RowError(f"The server rejected the request with {cause}")
        if response.status in _WORTH_A_RETRY or response.status >= 500:
            wait = _retry_after(response.headers.get("Retry-After"))
            if wait is None or wait <= MAX_RETRY_AFTER_SECONDS:
                raise _TryAgain(cause, wait, blames_row=response.status == 500)
            raise JobFailed(f"The server at {self.url} asks for a wait of {wait:.0f} s ({cause}).")
        advice = (
            "Check OPENAI_API_KEY" if response.status in (401, 403) else "Check the model and that the URL ends in /v1"
        )
        raise JobFailed(f"The server at {self.url} answered {cause}. {advice}.")

    async def close(self) -> None:
        if self._session:
            await self._session.close()


def _retry_after(header: str | None) -> float | None:
    """The header holds seconds or a date."""
    try:
        return float(header or "")
    except ValueError:
        date = email.utils.parsedate_tz(header or "")
        return email.utils.mktime_tz(date) - time.time() if date else None


def _message(reply: bytearray) -> str:
    text = reply[:10_000].decode(errors="replace")
    try:
        body = json.loads(text)
        text = str(body.get("error", body)["message"])
    except (ValueError, LookupError, TypeError, AttributeError):
        pass
    return " ".join(scrub(text).split())[:300].rstrip(".")
