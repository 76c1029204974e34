"""Builds the server's FastAPI application from its routes and middleware."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import FileResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from raybatch.errors import RowError, describe
from raybatch.openai_format.calls import WrongModel
from raybatch.server import batch_routes, file_routes, live_routes
from raybatch.server.exchange import ApiError, as_json
from raybatch.server.guard import LIVENESS, PAGE_FILES, Guard
from raybatch.server.metrics import Measured
from raybatch.server.model import Model
from raybatch.server.options import ServeOptions
from raybatch.server.scheduler import Scheduler
from raybatch.server.store import Store

_NO_STALE_PAGE = {"Cache-Control": "no-cache"}  # after an upgrade
Keys = tuple[str | None, str]  # that of clients, and that of the server's own batches


def build(options: ServeOptions, store: Store, model: Model, scheduler: Scheduler, keys: Keys) -> FastAPI:
    """Return the application. The batch scheduler runs for as long as it does."""

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        scheduling = asyncio.create_task(scheduler.run())
        yield
        scheduling.cancel()
        await asyncio.wait([scheduling])

    metrics = model.metrics
    app = FastAPI(openapi_url=None, lifespan=lifespan)
    started = time.monotonic()
    app.include_router(live_routes.routes(model, options))
    app.include_router(file_routes.routes(store))
    app.include_router(batch_routes.routes(store, scheduler, options))
    metrics.batches.set_function(lambda: len(store.active_batches()))

    @app.get(LIVENESS)
    async def liveness() -> Response:
        return as_json({"status": "ok"})

    @app.get("/health")
    async def health() -> Response:
        gpus = await model.gpus()
        facts = {
            "status": "unavailable" if gpus is None else "ok",
            "model": options.served_model_name or options.model,
            "model_loaded": gpus is not None,
            "task": options.task,
            "replicas": options.concurrency,
            "gpus": gpus or [],
            "requests": metrics.request_count,
            "prompts_in_flight": {"live": model.live, "batch": model.batch},
            "active_batches": len(store.active_batches()),
            "max_upload_mb": options.max_upload_mb,
            "uptime_seconds": round(time.monotonic() - started, 1),
        }
        return as_json(facts, 503 if gpus is None else 200)

    @app.get("/metrics")
    async def prometheus() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def page_file(request: Request) -> Response:
        name = PAGE_FILES[request.scope["path"]]
        return FileResponse(Path(__file__).with_name("static") / name, headers=_NO_STALE_PAGE)

    for path in PAGE_FILES:
        app.get(path)(page_file)
    for kind in (ApiError, RowError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, _error_response)
    app.add_middleware(Guard, options, *keys)
    if options.cors_origin:
        app.add_middleware(CORSMiddleware, allow_origins=options.cors_origin, allow_methods=["*"], allow_headers=["*"])
    app.add_middleware(Measured, metrics)
    return app


async def _error_response(request: Request, error: Exception) -> Response:
    """Return an exception as an error response in OpenAI's shape."""
    match error:
        case ApiError():
            return error.response()
        case WrongModel():
            return ApiError(404, str(error), "model_not_found", "model").response()
        case RowError():
            return ApiError(400, str(error)).response()
        case HTTPException():
            return ApiError(error.status_code, f"{error.detail.rstrip('.')}.").response()
        case RequestValidationError():
            name = str(error.errors()[0]["loc"][-1])
            return ApiError(400, f"Bad value for {name}: {error.errors()[0]['msg']}.", param=name).response()
    return ApiError(500, f"The server failed: {describe(error, 200)}").response()
