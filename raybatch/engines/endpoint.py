"""An OpenAI-compatible server as the engine."""

import asyncio
import email.utils
import json
import os
import random
import time
from functools import partial
from typing import Any

import aiohttp

from raybatch.cluster import Demand
from raybatch.column_types import to_json
from raybatch.credentials import scrub
from raybatch.engines import options
from raybatch.engines.contract import EngineSpec, Settings
from raybatch.errors import JobFailed, Refused, RowError, describe
from raybatch.records import Answer, Request, Result, Row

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
    return EngineSpec("endpoint", start, Demand(settings.replicas, 0), {"num_cpus": 0})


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
        self._known_good = Request([{"role": "user", "content": "Hi"}])

    async def generate(self, request: Request) -> Result:
        route, body = self._body(request)
        for retries in range(self._max_retries + 1):
            try:
                result = await self._post(route, body)
            except _TryAgain as problem:
                failure = problem
                if retries < self._max_retries:
                    backoff = min(30, 0.5 * 2**retries) * random.uniform(0.75, 1.25)
                    await asyncio.sleep(max(backoff, problem.wait or 0))
            else:
                self._known_good = request
                return result
        cause = f"{failure}, after {self._max_retries + 1} tries"
        if failure.blames_row and await self._answers_others():
            raise RowError(f"The server answers other rows, but not this one: {cause}.")
        raise JobFailed(f"The server at {self.url} is not answering: {cause}.")

    async def _answers_others(self) -> bool:
        """Tell a request that the server chokes on, which would block every rerun, from an outage."""
        try:
            await self._post(*self._body(self._known_good, max_tokens=1))
        except (_TryAgain, RowError):
            return False
        return True

    def _body(self, request: Request, max_tokens: int | None = None) -> tuple[str, bytes]:
        body = request.sampling | {"model": self.model} | ({"max_tokens": max_tokens} if max_tokens else {})
        if request.messages is None:
            return "completions", to_json(body | {"prompt": request.prompt})
        if "logprobs" in body:
            body |= {"logprobs": True, "top_logprobs": body["logprobs"]}
        if request.template_kwargs:
            body["chat_template_kwargs"] = request.template_kwargs
        return "chat/completions", to_json(body | {"messages": request.messages})

    async def _post(self, route: str, body: bytes) -> Result:
        if self._session is None:
            key = os.environ.get("OPENAI_API_KEY", "").strip()
            self._session = aiohttp.ClientSession(
                headers={"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {}),
                timeout=aiohttp.ClientTimeout(total=self._timeout, sock_connect=10),
                connector=aiohttp.TCPConnector(limit=0),
                trust_env=True,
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
                return _result(json.loads(reply))
            except (ValueError, LookupError, TypeError, AttributeError):
                raise _TryAgain(f"the reply is not a completion: {_message(reply)}", blames_row=True) from None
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


def _result(reply: Row) -> Result:
    answers = [_answer(choice) for choice in sorted(reply["choices"], key=lambda choice: choice.get("index", 0))]
    if not answers:
        raise ValueError("no choices")
    usage = reply.get("usage") or {}
    counts = [None if usage.get(name) is None else int(usage[name]) for name in ("prompt_tokens", "completion_tokens")]
    cached = int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0)
    return Result(answers, counts[0], counts[1], cached)


def _answer(choice: Row) -> Answer:
    text = choice["message"].get("content") if "message" in choice else choice["text"]
    if not isinstance(text, str | None):
        raise TypeError("the content is not text")
    reason = choice.get("finish_reason")
    # JSON can spell half a surrogate pair, which Parquet cannot hold.
    text = (text or "").encode(errors="replace").decode()
    return Answer(text, None if reason is None else str(reason), logprobs=_logprobs(choice.get("logprobs") or {}))


def _logprobs(given: Row) -> list[Row] | None:
    def entry(token: Any, logprob: Any) -> Row:
        return {"token": str(token).encode(errors="replace").decode(), "logprob": float(logprob)}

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
