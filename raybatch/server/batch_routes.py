"""The routes of OpenAI's Files and Batches APIs, with pause, resume and delete."""

import asyncio
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import FileResponse, StreamingResponse
from starlette.datastructures import UploadFile

from raybatch import openai_format, storage, tasks
from raybatch.datatypes import Row
from raybatch.errors import JobFailed, Refused
from raybatch.server.batch_queue import BatchQueue, check_input_path, is_path_or_url
from raybatch.server.batch_results import BatchResults
from raybatch.server.http_helpers import ApiError, json_response, page_response, read_json
from raybatch.server.options import ServeOptions
from raybatch.server.store import ACTIVE, OPEN, ServerStore, sortable_id


def files_router(store: ServerStore) -> APIRouter:
    """Return the router of /v1/files."""
    router = APIRouter(prefix="/v1/files")

    @router.post("")
    async def upload(request: Request) -> Response:
        async with request.form(max_files=1, max_fields=10) as form:
            if not isinstance(file := form.get("file"), UploadFile) or not file.size:
                raise ApiError(400, "The form must hold a file that is not empty.", param="file")
            if form.get("purpose") != "batch":
                raise ApiError(400, "The purpose must be 'batch'.", param="purpose")
            if unknown := form.keys() - {"file", "purpose"}:
                raise ApiError(400, f"{min(unknown)!r:.60} cannot be honoured: a file stays until it is deleted.")
            file_id = sortable_id("file-")
            await asyncio.to_thread(storage.copy_in, file.file, *storage.locate(str(store.path_of_file(file_id))))
        return json_response(store.add_file(file_id, (file.filename or "batch.jsonl")[:255], "batch"))

    @router.get("")
    async def list_files(
        limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
        after: str | None = None,
        order: Literal["asc", "desc"] = "desc",
        purpose: str | None = None,
    ) -> Response:
        return page_response(
            lambda count: store.listed("file", count, after, order, purpose), limit, **store.totals_of_files()
        )

    @router.get("/{file_id}")
    async def retrieve(file_id: str) -> Response:
        return json_response(store.get("file", file_id))

    @router.get("/{file_id}/content")
    async def content(file_id: str) -> Response:
        name = store.get("file", file_id)["filename"].encode(errors="replace").decode()
        return FileResponse(store.path_of_file(file_id), media_type="application/octet-stream", filename=name)

    @router.delete("/{file_id}")
    async def delete(file_id: str) -> Response:
        store.get("file", file_id)
        for batch in store.active_batches():
            if batch["input_file_id"] == file_id:
                raise ApiError(409, f"The batch {batch['id']} still reads this file. Cancel or delete that first.")
        store.delete("file", file_id)
        return json_response({"id": file_id, "object": "file", "deleted": True})

    return router


_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_BYTES = "application/octet-stream"
_TIMES = ("in_progress", "finalizing", "completed", "failed", "expired", "cancelling", "cancelled")


def batches_router(store: ServerStore, queue: BatchQueue, options: ServeOptions) -> APIRouter:
    """Return the router of /v1/batches."""
    router = APIRouter(prefix="/v1/batches")

    def described(batch: Row | None) -> Response:
        return json_response(batch and queue.described([batch])[0])

    @router.post("")
    async def create(request: Request) -> Response:
        batch = _new_batch(await read_json(request), options)
        if is_path_or_url(given := batch["input_file_id"]):
            await asyncio.to_thread(check_input_path, given, options.input_root)
        elif store.get("file", given)["purpose"] != "batch":
            raise ApiError(400, "That file is the output of a batch, not an input.", param="input_file_id")
        if len(store.active_batches()) >= options.max_batches:
            raise ApiError(429, f"That is past the limit of {options.max_batches:,} unfinished batches.", "queue_full")
        return described(store.put("batch", batch | {"input_filename": store.input_name(batch)}))

    @router.get("")
    async def list_batches(limit: Annotated[int, Query(ge=1, le=100)] = 20, after: str | None = None) -> Response:
        return page_response(lambda count: queue.described(store.listed("batch", count, after)), limit)

    @router.get("/{batch_id}")
    async def retrieve(batch_id: str) -> Response:
        return described(store.get("batch", batch_id))

    @router.get("/{batch_id}/files/{kind}")
    async def download_results(batch_id: str, kind: Literal["output", "error"]) -> Response:
        """Return the committed lines of a batch that has not ended, and otherwise its file."""
        if (batch := store.get("batch", batch_id))["status"] in ACTIVE:
            if batch["paused"]:
                await queue.stop_batch(batch_id)  # whose last commit may be under way
            results = partial(BatchResults, store.path_of_run(batch_id), await queue.input_of(batch))
            try:
                lines = await asyncio.to_thread(_snapshot, results, kind, str(store.folder))
            except (Refused, JobFailed, FileNotFoundError):
                if store.get("batch", batch_id)["status"] in ACTIVE:
                    raise
            # Once it has ended, its run may have been removed in the midst of the reading.
            if (batch := store.get("batch", batch_id))["status"] in ACTIVE:
                size = {"Content-Length": str(os.fstat(lines.fileno()).st_size)}
                return StreamingResponse(_chunks(lines), headers=size, media_type=_BYTES)
        if not (file_id := batch[f"{kind}_file_id"]):
            return Response(media_type=_BYTES)
        if not store.find("file", file_id):
            raise ApiError(404, f"This batch's {kind} file has been deleted.", "not_found")
        return FileResponse(store.path_of_file(file_id), media_type=_BYTES)

    def change(batch_id: str, verb: str, also_in: tuple[str, ...] = (), **changes: object) -> Row | None:
        """Update an open batch. One whose status is in `also_in` is returned unchanged, and any other is an error."""
        batch = store.get("batch", batch_id)
        if batch["status"] in also_in:
            return batch
        if batch["status"] not in OPEN:
            raise ApiError(409, f"Cannot {verb} a batch that is {batch['status']}.")
        return store.update(batch_id, **changes)

    @router.post("/{batch_id}/cancel")
    async def cancel(batch_id: str) -> Response:
        return described(change(batch_id, "cancel", ("cancelling", "cancelled"), status="cancelling", paused=False))

    @router.post("/{batch_id}/pause")
    async def pause(batch_id: str) -> Response:
        # OpenAI's clients know no such status, so it is a field of its own.
        change(batch_id, "pause", paused=True)
        await queue.stop_batch(batch_id)
        return described(store.get("batch", batch_id))

    @router.post("/{batch_id}/resume")
    async def resume(batch_id: str) -> Response:
        return described(change(batch_id, "resume", paused=False))

    @router.delete("/{batch_id}")
    async def delete(batch_id: str) -> Response:
        batch = store.get("batch", batch_id)
        store.delete("batch", batch_id)
        for file_id in filter(None, (batch["output_file_id"], batch["error_file_id"])):
            store.delete("file", file_id)
        await queue.stop_batch(batch_id)
        await asyncio.to_thread(store.remove_run, batch_id)
        return json_response({"id": batch_id, "object": "batch", "deleted": True})

    return router


def _snapshot(results: Callable[[], BatchResults], kind: str, folder: str) -> IO[bytes]:
    """Return a batch's output or error lines so far, in an unnamed file of which a kill leaves nothing."""
    wanted = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
    with open(os.devnull, "wb") as other:
        results().write(*((wanted, other) if kind == "output" else (other, wanted)))
    wanted.seek(0)
    return wanted


def _chunks(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        yield from iter(partial(file.read, 1 << 20), b"")


def _new_batch(body: object, options: ServeOptions) -> Row:
    """Check the body of a request to create a batch, and return the batch's record."""
    if not isinstance(body, dict) or not isinstance(body.get("input_file_id"), str):
        raise ApiError(400, "The body must be an object with an input_file_id.", param="input_file_id")
    known = ("input_file_id", "endpoint", "completion_window", "metadata")
    if unknown := [name for name, value in body.items() if name not in known and value is not None]:
        raise ApiError(400, f"{unknown[0]!r:.60} cannot be honoured.")
    routes = [route for route in openai_format.ROUTES if route in tasks.by_name()[options.task].routes]
    if (endpoint := "/" + str(body.get("endpoint")).lstrip("/")) not in routes:
        choices = f"one of {', '.join(routes)}" if routes else "one of OpenAI's, which has none"
        raise ApiError(400, f"For the task {options.task}, the endpoint must be {choices}.", "wrong_task", "endpoint")
    window = re.fullmatch(r"([1-9][0-9]{0,4})([smhd])", str(body.get("completion_window", "24h")))
    if not window:
        raise ApiError(400, "The completion_window must look like 24h, 90m or 7d.", param="completion_window")
    metadata = body.get("metadata") or {}
    is_small = isinstance(metadata, dict) and len(metadata) <= 16
    if not (is_small and all(isinstance(v, str) and len(k) <= 64 and len(v) <= 512 for k, v in metadata.items())):
        raise ApiError(400, "metadata holds up to 16 texts of 512 characters, under keys of 64.", param="metadata")
    now = int(time.time())
    return {
        "id": sortable_id("batch_"),
        "object": "batch",
        "endpoint": endpoint,
        "model": options.served_model_name or options.model,
        "input_file_id": body["input_file_id"],
        "completion_window": window[0],
        "status": "validating",
        "paused": False,
        "created_at": now,
        "expires_at": now + int(window[1]) * _SECONDS[window[2]],
        "request_counts": {"total": 0, "completed": 0, "failed": 0},
        "metadata": metadata or None,
        **dict.fromkeys(("errors", "output_file_id", "error_file_id", "model_version")),
        **{f"{name}_at": None for name in _TIMES},
    }
