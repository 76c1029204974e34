"""The endpoint engine: an OpenAI-compatible server, with retries that tell a row's failure from the server's."""

import asyncio
import dataclasses
import itertools
import json
import math
import random
import time
from contextlib import nullcontext
from contextvars import ContextVar
from functools import partial
from urllib.parse import urlsplit

from raybatch.datatypes import OnText, Request, Result, Usage
from raybatch.engines.contract import EngineSettings, EngineSpec
from raybatch.engines.endpoint import bodies
from raybatch.engines.endpoint.connection import (
    Connection,
    RateLimited,
    Rejected,
    TransientError,
    error_for_status,
    error_message_in,
    rate_limits_in,
)
from raybatch.engines.endpoint.rate_limiter import RateLimiterClient, RateLimits, RequestOutcome
from raybatch.errors import JobFailed, Refused, RowError
from raybatch.job import endpoint_url, resources
from raybatch.job.resources import gpu_demand
from raybatch.models.chat_templates import ReasoningFormat
from raybatch.request import truncation
from raybatch.request.messages import format_request
from raybatch.request.reasoning import ReasoningSplitter
from raybatch.runtime import cluster
from raybatch.runtime.credentials import is_loopback

DEFAULTS = {"timeout": 600, "max_retries": 6}
# A rate limit is waited out by the clock, since it counts minutes. These are for each of max_retries.
LIMIT_SECONDS = 100  # with no answer at all, before the job fails
QUIET_SECONDS = 15  # with no sign of a limit on other rows, before a row counts as the cause
_ROUNDS_TO_BLAME = 2  # in which another request is answered, and then this one is not
_PROBE_TOKENS = 16
_MAX_BACKOFF_SECONDS = 30
_CHARACTERS_PER_TOKEN = 6  # a generous guess, from which cutting a value begins
_MIN_VALUE_CHARACTERS = 32  # a value is never cut shorter


@dataclasses.dataclass
class _RowAttempts:
    """What the row at hand and its probes have cost, and when they got a 429."""

    paid: Usage = dataclasses.field(default_factory=Usage)
    refused_at: list[float] = dataclasses.field(default_factory=list)


_row_attempts: ContextVar[_RowAttempts] = ContextVar("tries")


def _engine_spec(settings: EngineSettings) -> EngineSpec:
    """Check the endpoint's settings, and return the spec of a replica that calls it."""
    job = settings.job
    url = str(settings.job.endpoint)
    limits = DEFAULTS | resources.select_settings("endpoint", job.engine_settings, DEFAULTS)
    if not (isinstance(limits["timeout"], int | float) and limits["timeout"] > 0):
        raise Refused("The endpoint's timeout must be a number of seconds above 0.")
    if not (isinstance(limits["max_retries"], int) and limits["max_retries"] >= 0):
        raise Refused("The endpoint's max_retries must be a whole number, 0 or more.")
    reasoning = (
        None
        if settings.task.reasons is False
        else ReasoningFormat(job.reasoning_parser or "", bool(job.reasoning_parser))
    )
    rates = RateLimits(job.requests_per_minute, job.tokens_per_minute, is_shared=job.max_replicas > 1)
    if settings.rate_limiter:
        rates = dataclasses.replace(rates, is_shared=True, name=settings.rate_limiter)
    start = partial(
        EndpointEngine, url, settings.model.source, job.batch_size, reasoning=reasoning, rates=rates, **limits
    )
    placement = cluster.on_this_node() if is_loopback(urlsplit(url).hostname) else {}
    return EngineSpec("endpoint", start, gpu_demand(job, {}, has_gpus=False), placement)


MODELS = {"generator": _engine_spec, "embedder": _engine_spec, "reranker": _engine_spec}


def _minimal_probe(request: Request) -> Request:
    """Return the plainest request for the same route."""
    if request.inputs:
        return Request(inputs=[dict.fromkeys(request.inputs[0], "Hi") if bodies.is_rerank(request) else "Hi"])
    brief = {"max_tokens": _PROBE_TOKENS}
    if request.messages is None:
        return Request(prompt="Hi", sampling=brief)
    return Request([{"role": "user", "content": "Hi"}], sampling=brief)


class EndpointEngine:
    """Sends requests to a server. When one keeps failing, a probe shows whether the row or the server is at fault."""

    def __init__(
        self,
        url: str,
        model: str,
        capacity: int,
        timeout: float,
        max_retries: int,
        reasoning: ReasoningFormat | None = None,
        rates: RateLimits | None = None,
    ) -> None:
        self.url = url
        self.model = model
        self.capacity = capacity
        self._reasoning = reasoning
        self._connection = Connection(url, model, timeout)
        self._max_retries = max_retries
        self._rate_limiter = RateLimiterClient(rates) if rates else None
        self._known_good: Request | None = None
        self._probing = asyncio.Lock()
        self._accepted_at = -math.inf  # when the latest request that the server did not reject was sent
        self._max_tokens_field = "max_tokens"  # which every server knows, apart from OpenAI for its reasoning models
        self._answered_at = self._limited_at = -math.inf
        self._refused_since, self._refused_until = math.inf, -math.inf  # a period of nothing but 429s

    async def answer(self, request: Request, on_text: OnText | None = None) -> Result:
        truncates_here = request.inputs is None and truncation.SETTING in request.sampling
        _row_attempts.set(tries := _RowAttempts())
        try:
            result = await (
                self._ask_with_truncation(request) if truncates_here else self._ask_and_assign_blame(request)
            )
        except RowError as error:
            error.wasted = tries.paid
            raise
        if tries.paid != result.usage:
            result.wasted = Usage(*(max(0, whole - own) for whole, own in zip(tries.paid, result.usage, strict=True)))
        if self._reasoning and request.messages:  # for a server that has no parser of its own
            for answer in (each for each in result.answers if each.reasoning is None):
                start, end = self._reasoning.marks
                ReasoningSplitter(start, end, has_begun=self._reasoning.is_given and end in answer.text).split(answer)
        return result

    async def _ask_with_truncation(self, request: Request) -> Result:
        """Ask with ever shorter values until the server accepts the prompt.

        Only the server has the tokenizer, and it bills nothing for a prompt that it rejects.
        """
        params = dict(request.sampling)
        may_cut = params.pop(truncation.SETTING)
        cutter = truncation.Truncator(request := dataclasses.replace(request, sampling=params))
        characters = cutter.longest
        while True:
            try:
                result = await self._ask_and_assign_blame(sent := cutter.cut(characters))
            except Rejected as error:
                if not (may_cut and error.is_about_length and characters > _MIN_VALUE_CHARACTERS):
                    raise
                characters = int(min(0.8 * characters, _CHARACTERS_PER_TOKEN * (error.context or characters)))
            else:
                shown = format_request(sent) if request.is_shown else None
                return dataclasses.replace(result, truncated=characters < cutter.longest, prompt=shown)

    async def _ask_and_assign_blame(self, request: Request) -> Result:
        """Ask, and fail the job for a rejection that is not the row's. An account at its limit may get a 400 too."""
        try:
            return await self._ask_with_retries(request)
        except Rejected as error:
            if not error.is_about_length:
                await self._check_that_others_pass(request, error)
            raise

    async def _check_that_others_pass(self, failed: Request, error: Rejected) -> None:
        """Raise JobFailed if the server also rejects a request that should pass."""
        rejected_at = time.monotonic()
        async with self._probing:  # so that rows which are rejected together share a probe
            if self._accepted_at > rejected_at:
                return
            if good := self._known_good:
                # A greeting with its settings costs least. The request itself decides only if that is rejected.
                settings = {name: value for name, value in good.sampling.items() if name != "seed"}
                probes = [dataclasses.replace(_minimal_probe(good), sampling=settings, adapter=good.adapter), good]
                what = "a request that it had answered before"
            else:
                probes = [] if error.is_about_a_parameter else [_minimal_probe(failed)]
                what = "a plain greeting"
            for probe in probes:
                rejection = await self._rejection_of(probe)
                if not (rejection and (good or rejection.is_like(error))):
                    return
            if probes:
                raise JobFailed(f"{error}. It also rejects {what}, so check the account and the server at {self.url}.")

    async def _rejection_of(self, probe: Request) -> Rejected | None:
        try:
            await self._ask_with_retries(probe)
        except Rejected as error:
            return error
        except RowError:  # which is an answer too
            pass
        return None

    async def _ask_with_retries(self, request: Request) -> Result:
        """Ask, and retry with backoff. Raise RowError if only this request fails, and JobFailed if all do."""
        begun = time.monotonic()
        failures = 0
        rounds = 0
        was_limited = False
        for tries in itertools.count(1):
            try:
                sent_at = time.monotonic()
                result = await self._ask(request)
                break
            except TransientError as error:
                failure = error
            now = time.monotonic()
            cause = f"{failure}, after {tries} tries"
            is_limited = isinstance(failure, RateLimited)
            begun = now if is_limited and tries == 1 else begun  # it may have waited long for the rate limiter
            was_limited |= is_limited
            failures += not is_limited
            if is_limited:
                is_in_doubt = now - max(begun, self._limited_at) >= QUIET_SECONDS * self._max_retries
            else:
                is_in_doubt = bool(failure.advice) or failures > self._max_retries
            if not is_in_doubt:
                rounds = 0
            elif rounds >= _ROUNDS_TO_BLAME:
                raise RowError(f"The server answers other rows, but not this one: {cause}.")
            elif await self._answers_others(request, in_full=is_limited or bool(failure.advice)):
                rounds += 1
                continue
            elif failure.advice:
                raise JobFailed(f"The server at {self.url} answered {failure}. {failure.advice}.")
            elif is_limited:
                self._limited_at = time.monotonic()
                rounds = 0
            elif (
                self._answered_at < now - _MAX_BACKOFF_SECONDS
                or self._answered_at < begun
                or tries > 3 * self._max_retries
            ):
                raise JobFailed(f"The server at {self.url} is not answering: {cause}.")
            timeout_seconds = LIMIT_SECONDS * self._max_retries + (failure.wait or 0)
            if is_limited and now - max(min(begun, self._refused_since), self._answered_at) >= timeout_seconds:
                raise JobFailed(f"The server at {self.url} is not answering: {cause}.")
            backoff = min(_MAX_BACKOFF_SECONDS / (1 + is_limited), 0.25 * 2 ** min(tries, 10)) * random.uniform(
                0.75, 1.25
            )
            await asyncio.sleep(max(backoff, failure.wait or 0))
        self._known_good = request
        self._answered_at = time.monotonic()
        self._accepted_at = max(self._accepted_at, sent_at)
        if was_limited:  # so a limit is at work, and a row that waits may only be unlucky
            self._limited_at = self._answered_at
        return result

    async def _answers_others(self, failed: Request, in_full: bool) -> bool:
        """Tell a request that the server chokes on, which would block every rerun, from an outage.

        A limit on tokens would let a short request through, so there the probe goes `in_full`.
        """
        probe = self._known_good or _minimal_probe(failed)
        if not failed.inputs:
            limit = failed.sampling.get("max_tokens", _PROBE_TOKENS) if in_full else _PROBE_TOKENS
            probe = dataclasses.replace(probe, sampling=probe.sampling | {"max_tokens": limit})
        try:
            await self._ask(probe)
        except TransientError:
            return False
        except RowError:  # which is an answer too
            pass
        return True

    async def _ask(self, request: Request) -> Result:
        """Make one attempt, under the server's name for max_tokens, and check that the reply is complete."""
        name = self._max_tokens_field
        try:
            result = await self._post(request, name)
        except Rejected as error:
            if not (error.is_about_max_tokens and request.messages):
                raise
            name = "max_completion_tokens" if name == "max_tokens" else "max_tokens"
            result = await self._post(request, name)
            self._max_tokens_field = name
        if bodies.is_rerank(request):
            if not result.prediction:
                raise RowError("The server gave no score.")
        elif len(result.embeddings or ()) != len(request.inputs or ()):
            raise RowError("The server did not give one embedding for each text.")
        if not request.inputs and len(result.answers) < (asked := request.sampling.get("n", 1)):
            raise RowError(f"The server gave {len(result.answers)} answer(s), and n asks for {asked}.")
        return result

    async def _post(self, request: Request, max_tokens_field: str) -> Result:
        """Send one HTTP request under the rate limiter, and return its result or raise what its status means."""
        route, body = await bodies.body_of(request, self.model, max_tokens_field)
        limiter = self._rate_limiter
        permit = limiter.acquire(bodies.estimate_size(request, body)) if limiter else nullcontext(RequestOutcome(None))
        async with permit as outcome:
            response, reply = await self._connection.post(route, body)
            outcome.limits = rate_limits_in(response.headers)
            if response.status != 200:
                error = error_for_status(
                    self.url, endpoint_url.key_variable(self.url), response.status, response.headers, reply
                )
                if isinstance(error, RateLimited):
                    outcome.is_refused = self._suggests_a_rate_limit(error)
                    outcome.wait = error.wait
                raise error
            self._refused_since = math.inf
            try:
                outcome.usage = bodies.usage_of(parsed := json.loads(reply))
                _row_attempts.get().paid += outcome.usage
                result = bodies.result_of(parsed)
                result.model = bodies.model_in(parsed)
                return result
            except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
                raise TransientError(f"the reply is not in OpenAI's format: {error_message_in(reply)}") from None

    def _suggests_a_rate_limit(self, refusal: RateLimited) -> bool:
        """True if this 429 should slow the whole job down.

        A row that gets one 429 after another, while others are answered, must not hold those up.
        """
        now = time.monotonic()
        refused_at = _row_attempts.get().refused_at
        is_a_new_period = now > self._refused_until
        self._refused_since = now if is_a_new_period else min(now, self._refused_since)
        self._refused_until = now + LIMIT_SECONDS + 4 * (refusal.wait or 0)
        refused_at.append(now)
        return len(refused_at) <= 2 or self._answered_at < refused_at[0]

    async def close(self) -> None:
        await self._connection.close()
