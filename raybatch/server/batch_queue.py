"""Runs the server's batches one at a time, oldest first, and checks the inputs that they name.

All state is in the store, so a restart resumes them.
"""

import asyncio
import json
import logging
import os
import re
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from raybatch import storage
from raybatch.datatypes import Row
from raybatch.errors import Refused, describe
from raybatch.output.status import progress_at
from raybatch.server.batch_results import NOT_RUN, BatchInput, BatchResults, count_not_run, request_counts
from raybatch.server.http_helpers import ApiError
from raybatch.server.options import ServeOptions
from raybatch.server.store import OPEN, ServerStore

log = logging.getLogger(__name__)


def is_path_or_url(input_file_id: str) -> bool:
    """Return whether a batch's input is a path or a URL, and not the id of an upload."""
    return "/" in input_file_id


def check_input_path(given: str, roots: list[str]) -> str:
    """Return the real location of an input, which must be a file below one of the roots.

    Nothing outside the roots is opened, so a refusal does not tell what is there.
    """
    # fsspec reads "::" as a chain of file systems, and some stores resolve "..".
    is_plain = given.isprintable() and "::" not in given and ".." not in given.split("/")
    url = _real(given) if is_plain and ("://" in given or os.path.isabs(given)) else ""
    if not url.startswith(tuple(f"{_real(root).rstrip('/')}/" for root in roots)):
        raise ApiError(403, "That input is not below a root that the operator has listed.", param="input_file_id")
    try:
        fs, path = storage.locate(url)
        is_file = storage.info(fs, path)["type"] == "file"
    except FileNotFoundError:
        is_file = False
    except Exception as error:
        raise ApiError(503, f"Cannot read {given}: {describe(error)}", param="input_file_id") from None
    if not is_file:
        raise ApiError(404, f"There is no file {given}.", "not_found", "input_file_id")
    return url


def _real(location: str) -> str:
    return location if "://" in location else os.path.realpath(os.path.expanduser(location))


_TICK_SECONDS = 0.2
_STOP_SECONDS = 20
_MAX_TRIES_WITHOUT_PROGRESS = 3


class BatchQueue:
    """Starts a process for each batch in turn, and finalizes the batches that have ended.

    `job` holds the fields of every batch's job, and `environment` what its process needs to run it.
    """

    def __init__(
        self, store: ServerStore, options: ServeOptions, model_version: str, job: Row, environment: dict[str, str]
    ) -> None:
        self._store = store
        self._options = options
        self._model_version = model_version
        self._job = job
        self._environment = environment
        self._running: tuple[str, asyncio.Task[None]] | None = None
        self._tries: Counter[str] = Counter()
        self._last_error: str | None = None  # kept until a batch makes progress again

    async def run(self) -> None:
        """Schedule batches until cancelled."""
        try:
            await self._backfill_not_run_counts()
            while True:
                try:
                    await self._tick()
                except Exception as error:  # such as a full disk, which the operator can mend
                    log.warning("The batches cannot go on at the moment: %s", describe(error))
                    self._last_error = describe(error)
                    await asyncio.sleep(10)
                await asyncio.sleep(_TICK_SECONDS)
        finally:
            if self._running:
                await self.stop_batch(self._running[0])

    async def stop_batch(self, batch_id: str) -> None:
        """Stop a batch's process, and return once its finished lines are committed."""
        if self._running and self._running[0] == batch_id:
            task = self._running[1]
            if not task.cancelling():
                task.cancel()
            await asyncio.wait([task])

    def described(self, batches: list[Row]) -> list[Row]:
        """Return batches with what OpenAI's fields cannot say: the input's name, and why a batch is waiting."""
        running_id = self._running[0] if self._running and not self._running[1].done() else None
        queue = [each for each in self._store.active_batches() if not each["paused"]]
        queue.sort(key=lambda each: (each["id"] != running_id, each["status"] in OPEN))  # an ending one goes first
        queue_positions = {each["id"]: position for position, each in enumerate(queue)}

        def extra_fields(batch: Row) -> Row:
            ahead = queue_positions.get(batch["id"], 0) if batch["status"] in OPEN else 0
            first = ahead and {"id": queue[0]["id"], "input_filename": self._store.input_name(queue[0])}
            return {
                "input_filename": self._store.input_name(batch),
                "waiting": {"batches_ahead": ahead, "behind": first} if ahead else None,
                "held_up_by": self._last_error
                if batch["id"] in queue_positions and batch["id"] != running_id
                else None,
            }

        return [{NOT_RUN: 0} | batch | extra_fields(batch) for batch in batches]

    async def input_of(self, batch: Row) -> BatchInput:
        source = None
        with suppress(ApiError):
            source = await asyncio.to_thread(self._source, batch)
        return BatchInput(source, self._store.input_name(batch))

    async def _backfill_not_run_counts(self) -> None:
        """Add the count of requests that never ran to batches that ended under a release without it."""
        for batch in self._store.stopped_early_without(NOT_RUN):
            with suppress(Exception):  # a damaged file or a full disk must not keep the batches from starting
                count = await asyncio.to_thread(count_not_run, self._store.path_of_file(batch["error_file_id"]))
                self._store.update(batch["id"], not_run=count)

    async def _tick(self) -> None:
        """Finalize one batch that has ended, or start the next if none is running."""
        if self._running and (task := self._running[1]).done():
            self._running = None
            if not task.cancelled():
                task.result()
        for batch in self._store.active_batches():
            ending = _final_status(batch)
            if ending:
                await self.stop_batch(batch["id"])
                await self._finalize(batch, ending)
                return  # the others may have changed meanwhile
            if not (self._running or batch["paused"]):
                self._running = batch["id"], asyncio.create_task(self._run_batch(batch))

    def _source(self, batch: Row) -> str:
        given = batch["input_file_id"]
        if is_path_or_url(given):
            # It is checked again, since a link or the roots may have changed.
            return check_input_path(given, self._options.input_root)
        return str(self._store.path_of_file(given))

    async def _run_batch(self, batch: Row) -> None:
        """Make one attempt at a batch, and record whether it has finished or failed."""
        key = batch["id"]
        run = self._store.path_of_run(batch["id"])
        if batch["model_version"] not in (None, self._model_version):
            message = "The server has restarted with another model or settings, and results never mix."
            return self._fail(key, message, "model_changed")
        try:
            source = await asyncio.to_thread(self._source, batch)
        except ApiError as error:
            if error.status >= 500:  # an outage of the store, which the batch waits out until it expires
                raise
            return self._fail(key, str(error), "invalid_input")
        self._store.update(key, model_version=self._model_version)
        self._last_error = None
        before = await asyncio.to_thread(progress_at, str(run))
        try:
            last = await self._run_process(key, self._job | {"input": source, "output": str(run)})
        finally:
            if counts := await asyncio.to_thread(progress_at, str(run)):
                self._store.update(key, request_counts=request_counts(counts))
        message = BatchInput(source, self._store.input_name(batch)).named_in(last.get("error", "Its process died."))
        self._tries[key] = self._tries[key] + 1 if counts == before else 1
        if counts and counts.done == counts.total:
            self._advance(key, "finalizing")
        elif last.get("is_refusal") or self._tries[key] >= _MAX_TRIES_WITHOUT_PROGRESS:
            self._fail(key, message, "invalid_input" if last.get("is_refusal") else "server_error")
        else:
            log.warning("%s stopped, and starts again: %s", key, message)

    async def _run_process(self, key: str, job: Row) -> Row:
        """Run a batch's process, store its progress, and return its last report."""
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "raybatch.server.batch_process", json.dumps(job)),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=None if self._options.verbose else asyncio.subprocess.DEVNULL,
            env=os.environ | self._environment,
        )
        assert process.stdout
        last: Row = {}
        try:
            async for line in process.stdout:
                if (report := json.loads(line)) != last and "counts" in report:
                    self._advance(key, "in_progress", request_counts=report["counts"])
                    self._last_error = None
                last = report
            await process.wait()
        finally:
            for end in (process.terminate, process.kill):
                with suppress(ProcessLookupError, TimeoutError):
                    end()
                    await asyncio.wait_for(process.wait(), _STOP_SECONDS)
        return last

    def _advance(self, key: str, state: str, **changes: object) -> None:
        """Set a batch's status, unless it has been cancelled or deleted meanwhile."""
        if (self._store.find("batch", key) or {}).get("status") in OPEN:
            self._store.update(key, status=state, **changes)

    def _fail(self, key: str, message: str, code: str) -> None:
        self._advance(key, "finalizing", errors=_errors(code, message))

    async def _finalize(self, batch: Row, ending: str) -> None:
        """Write a batch's output and error files, set its final status, and remove its run.

        The files' ids follow from the batch's, so doing this again after a kill changes nothing.
        """
        key = batch["id"]
        store = self._store
        ids = {kind: f"file-{key.removeprefix('batch_')}-{kind}" for kind in ("output", "error")}
        given = await self.input_of(batch)
        paths = [store.path_of_file(each) for each in ids.values()]
        try:
            counts = await asyncio.to_thread(_write_files, store.path_of_run(key), given, paths, ending)
        except (Refused, FileNotFoundError) as error:  # its run is damaged, or has just been deleted
            store.update(key, status="failed", errors=_errors("server_error", describe(error)))
            return
        files = {}
        for (kind, file_id), path in zip(ids.items(), paths, strict=True):
            if path.stat().st_size and store.find("batch", key):
                files[f"{kind}_file_id"] = store.add_file(file_id, f"{key}_{kind}.jsonl", "batch_output")["id"]
            else:
                path.unlink()
        error_lines = counts["failed"] + counts[NOT_RUN]  # OpenAI counts them all as failed
        totals = {"total": counts["total"], "completed": counts["completed"], "failed": error_lines}
        store.update(key, status=ending, paused=False, request_counts=totals, not_run=counts[NOT_RUN], **files)
        self._last_error = None
        self._tries.pop(key, None)
        log.info("%s is %s: %s of %s requests were answered.", key, ending, counts["completed"], counts["total"])
        await asyncio.to_thread(store.remove_run, key)


def _write_files(run: Path, given: BatchInput, paths: list[Path], ending: str) -> Counter[str]:
    fs, output = storage.locate(str(paths[0]))
    errors = str(paths[1])
    with storage.replacing(fs, output) as good, storage.replacing(fs, errors) as bad:
        return BatchResults(run, given).write(good, bad, ending)


def _errors(code: str, message: str) -> Row:
    line = next(map(int, re.findall(r"[,:] line (\d+)", message)), None)
    return {"object": "list", "data": [{"code": code, "message": message, "line": line, "param": None}]}


def _final_status(batch: Row) -> str | None:
    """Return the final status that a batch is due to get, or None if it goes on."""
    if batch["status"] == "finalizing":
        return "failed" if batch["errors"] else "completed"
    if batch["status"] == "cancelling":
        return "cancelled"
    return "expired" if time.time() >= batch["expires_at"] else None
