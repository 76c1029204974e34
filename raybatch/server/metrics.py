"""The server's Prometheus metrics."""

import time

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from raybatch.datatypes import Result

_SECONDS = (0.01, 0.05, 0.25, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    """The server's counters and gauges, in a registry of their own."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self.requests = Counter("raybatch_requests", "HTTP requests.", ["route", "status"], registry=registry)
        self.seconds = Histogram(
            "raybatch_request_seconds", "Time to answer.", ["route"], buckets=_SECONDS, registry=registry
        )
        self.tokens = Counter("raybatch_tokens", "Tokens, live and in batches.", ["kind"], registry=registry)
        self.in_flight = Gauge("raybatch_prompts_in_flight", "Prompts at the replicas.", ["source"], registry=registry)
        self.batches = Gauge("raybatch_active_batches", "Batches that have not ended.", registry=registry)
        self.request_count = 0

    def count_tokens(self, result: Result) -> None:
        for kind in ("prompt", "completion", "cached"):
            self.tokens.labels(kind).inc(getattr(result, f"{kind}_tokens") or 0)


class MetricsMiddleware:
    """Middleware that counts and times each HTTP request."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        begun = time.monotonic()
        status = 500

        async def send_noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, send_noting_status)
        finally:
            if scope["type"] == "http":
                # The route's pattern, since a label for each path that clients try would grow without end.
                route = "batch work" if scope.get("is_batch") else getattr(scope.get("route"), "path", "other")
                self._metrics.requests.labels(route, status).inc()
                self._metrics.seconds.labels(route).observe(time.monotonic() - begun)
                self._metrics.request_count += 1
