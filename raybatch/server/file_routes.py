"""The routes of OpenAI's Files API."""

import asyncio
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import FileResponse
from starlette.datastructures import UploadFile

from raybatch import storage
from raybatch.server.exchange import ApiError, as_json, page
from raybatch.server.store import Store, sortable_id


def routes(store: Store) -> APIRouter:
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
        return as_json(store.add_file(file_id, (file.filename or "batch.jsonl")[:255], "batch"))

    @router.get("")
    async def list_files(
        limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
        after: str | None = None,
        order: Literal["asc", "desc"] = "desc",
        purpose: str | None = None,
    ) -> Response:
        return page(lambda count: store.listed("file", count, after, order, purpose), limit, **store.totals_of_files())

    @router.get("/{file_id}")
    async def retrieve(file_id: str) -> Response:
        return as_json(store.get("file", file_id))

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
        return as_json({"id": file_id, "object": "file", "deleted": True})

    return router
