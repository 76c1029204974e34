"""Sends the routes' requests to the model's replicas, and gives live requests priority over batch work."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from types import SimpleNamespace

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from raybatch.datatypes import Request, Result, Row
from raybatch.errors import JobFailed, RowError, describe
from raybatch.pipeline.ordering import prompt_text
from raybatch.request import images, messages
from raybatch.server.deployment import TextDelta
from raybatch.server.http_helpers import ApiError
from raybatch.server.metrics import Metrics
from raybatch.server.options import ServeOptions

_ROUTED_CHARACTERS = 8192
_LIVE_SECONDS = 60  # after a live request, for which more are expected


class RequestDispatcher:
    """The model as the routes see it. Live requests go straight to a replica, and batch work waits for a free slot."""

    def __init__(self, handle: DeploymentHandle, options: ServeOptions, slots: int, classifies_images: bool) -> None:
        """Wrap a deployment whose engines, all together, run `slots` requests at once."""
        self._handle = handle
        self._options = options
        self.metrics = Metrics()
        self.classifies_images = classifies_images
        self._batch_slots_with_live_traffic = max(1, slots * 3 // 4)
        self.batch_slots = max(1, slots - max(1, slots // 32))  # so that a first live request does not wait
        self._live_at = -math.inf
        self.live = self.batch = 0
        self._slot_freed = asyncio.Event()
        self._batch_lock = asyncio.Lock()
        for source in ("live", "batch"):
            self.metrics.in_flight.labels(source).set_function(lambda source=source: getattr(self, source))  # type: ignore[misc]

    @property
    def _batch_share(self) -> int:
        """How many requests may be in flight before batch work has to wait."""
        has_live_traffic = self.live or time.monotonic() - self._live_at < _LIVE_SECONDS
        return self._batch_slots_with_live_traffic if has_live_traffic else self.batch_slots

    async def answer_all(self, requests: list[Request], is_batch: bool = False) -> list[Result | RowError]:
        """Return a result or an error for each request."""
        if is_batch:
            async with self._batch_lock:  # or each answer would wake all that wait
                while self.live + self.batch >= self._batch_share:
                    self._slot_freed.clear()
                    await self._slot_freed.wait()
        with self._admitted(sum(map(_slots_of, requests)), is_batch):
            return await asyncio.gather(*map(self._answer, requests))

    async def answer(self, requests: list[Request], is_batch: bool = False) -> list[Result]:
        """Return a result for each request, or raise the first error."""
        outcomes = await self.answer_all(requests, is_batch)
        for outcome in outcomes:
            if isinstance(outcome, RowError):
                raise outcome
        return [each for each in outcomes if isinstance(each, Result)]

    async def stream(self, request: Request) -> AsyncGenerator[TextDelta | Result, None]:
        """Yield an answer's text as it is generated, and then the whole result."""
        with self._admitted(_slots_of(request), is_batch=False):
            await self._fetch_images(request)
            updates = self._handle.options(stream=True).stream.remote(*_routing_arguments(request), request=request)
            try:
                async for update in updates:
                    yield update if isinstance(update, tuple) else self._count_tokens(update)
            finally:
                updates.cancel()

    async def gpus(self) -> list[Row] | None:
        """Return the GPUs of one replica, or None if no replica answers."""
        try:
            async with asyncio.timeout(10):
                return list(await self._handle.gpus.remote())
        except (TimeoutError, RayError, RayServeException):
            return None

    @contextmanager
    def _admitted(self, count: int, is_batch: bool) -> Iterator[None]:
        """Count requests as in flight during the block. Live ones beyond max_queue are refused."""
        limit = self._options.max_queue
        if not is_batch and self.live + count > limit:
            status, advice = (413, "Send fewer") if count > limit else (429, "Try again shortly")
            raise ApiError(status, f"That is past the limit of {limit:,} prompts at a time. {advice}.", "queue_full")
        self._add(count, is_batch)
        try:
            yield
        except (JobFailed, RayError, RayServeException) as error:
            raise ApiError(503, f"The model is not available: {describe(error, 300)}") from None
        finally:
            self._add(-count, is_batch)
            self._slot_freed.set()

    def _add(self, count: int, is_batch: bool) -> None:
        self.batch += count * is_batch
        if not is_batch:
            self.live = self.live + count
            self._live_at = time.monotonic()

    async def _answer(self, request: Request) -> Result | RowError:
        try:
            await self._fetch_images(request)
            asked = self._handle.answer.remote(*_routing_arguments(request), request=request)
            try:
                return self._count_tokens(await asked)
            except asyncio.CancelledError:
                asked.cancel()
                raise
        except RowError as error:
            return error

    def _count_tokens(self, outcome: Result | Exception) -> Result:
        """Add a result's tokens to the metrics and return it, or raise a replica's error."""
        if isinstance(outcome, Exception):
            raise outcome
        self.metrics.count_tokens(outcome)
        return outcome

    async def _fetch_images(self, request: Request) -> None:
        """Replace a request's image URLs with bytes, so that a replica never opens a path or a URL for a client."""
        origins = tuple(f"{origin.rstrip('/')}/" for origin in self._options.image_origin)
        fields = [(slot, "url") for slot in messages.image_entries(request.messages)]
        fields += [(each, "image") for each in request.inputs or () if isinstance(each, dict) and "image" in each]
        for holder, name in fields:
            url = holder[name]
            if not (url.startswith("data:") or (url.startswith(images.WEB_SCHEMES) and url.startswith(origins))):
                raise RowError("An image must be a data URL, or come from an origin that the operator has listed.")
            holder[name] = await asyncio.to_thread(images.read, url, follow_redirects=False)


def _slots_of(request: Request) -> int:
    """Return how many of an engine's slots a request takes."""
    return len(request.inputs) if request.inputs else request.sampling.get("n", 1)


def _routing_arguments(request: Request) -> list[SimpleNamespace]:
    """Return the positional arguments that Serve's prefix router reads.

    Without an argument the router goes by load. Given an empty prompt, it would never answer.
    """
    text = prompt_text(request)[:_ROUTED_CHARACTERS]
    return [SimpleNamespace(prompt=text)] if text else []
