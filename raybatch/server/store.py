"""The server's data folder: records in SQLite, and the bytes of files and batches beside them."""

import json
import secrets
import shutil
import sqlite3
import time
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout

from raybatch.datatypes import Row
from raybatch.errors import Refused, describe
from raybatch.server.http_helpers import ApiError

SCHEMA_VERSION = 1
OPEN = ("validating", "in_progress")
ACTIVE = (*OPEN, "finalizing", "cancelling")
_SCHEMA = f"""
BEGIN;
CREATE TABLE file (id TEXT PRIMARY KEY, record TEXT NOT NULL);
CREATE TABLE batch (id TEXT PRIMARY KEY, record TEXT NOT NULL);
CREATE INDEX batch_status ON batch (json_extract(record, '$.status'));
PRAGMA user_version = {SCHEMA_VERSION};
COMMIT;
"""

Kind = Literal["file", "batch"]


def sortable_id(prefix: str) -> str:
    """Return a new id that sorts by time, so that a page can follow an id that has since been deleted."""
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(4)}"


class ServerStore:
    """The records and files in a data folder. A lock keeps a second server out of it."""

    def __init__(self, folder: str) -> None:
        self.folder = Path(folder).absolute()
        try:
            for name in ("files", "batches"):
                (self.folder / name).mkdir(parents=True, exist_ok=True)
            self._lock = FileLock(self.folder / "lock", thread_local=False)
            self._lock.acquire(timeout=0)
            self._database = sqlite3.connect(self.folder / "server.db", isolation_level=None, check_same_thread=False)
            [version] = self._database.execute("PRAGMA user_version").fetchone()
            if version == 0:
                self._database.executescript(_SCHEMA)
        except Timeout:
            raise Refused(f"Another server is using {folder}.") from None
        except (OSError, sqlite3.Error) as error:
            raise Refused(f"Cannot use the data folder {folder}: {describe(error)}") from None
        if version > SCHEMA_VERSION:
            self.close()
            raise Refused(
                f"{folder} has schema version {version}, and this raybatch reads up to {SCHEMA_VERSION}. "
                "Upgrade raybatch."
            )

    def close(self) -> None:
        self._database.close()
        self._lock.release()

    def path_of_file(self, file_id: str) -> Path:
        return self.folder / "files" / f"{file_id}.jsonl"

    def path_of_run(self, batch_id: str) -> Path:
        return self.folder / "batches" / batch_id

    def put(self, kind: Kind, record: Row) -> Row:
        self._database.execute(f"REPLACE INTO {kind} VALUES (?, ?)", (record["id"], json.dumps(record)))
        return record

    def find(self, kind: Kind, key: str) -> Row | None:
        return next(iter(self._select(f"{kind} WHERE id = ?", key)), None) if key.isascii() else None

    def get(self, kind: Kind, key: str) -> Row:
        """Return a record, or raise a 404."""
        if record := self.find(kind, key):
            return record
        raise ApiError(404, f"There is no {kind} {key!r:.100}.", "not_found")

    def update(self, batch_id: str, **changes: object) -> Row | None:
        """Change a batch and return it, or None if it has been deleted. A new status gets its timestamp."""
        if (batch := self.find("batch", batch_id)) is None:
            return None
        if changes.get("status", batch["status"]) != batch["status"]:
            changes[f"{changes['status']}_at"] = int(time.time())
        return self.put("batch", batch | changes)

    def listed(
        self, kind: Kind, limit: int, after: str | None, order: str = "desc", purpose: str | None = None
    ) -> list[Row]:
        """Return up to `limit` records that follow the id `after`."""
        later, direction = (">", "ASC") if order == "asc" else ("<", "DESC")
        where = f"(?1 IS NULL OR id {later} ?1) AND (?2 IS NULL OR json_extract(record, '$.purpose') = ?2)"
        return self._select(f"{kind} WHERE {where} ORDER BY id {direction} LIMIT ?3", after, purpose, limit)

    def active_batches(self) -> list[Row]:
        return self._select(f"batch WHERE json_extract(record, '$.status') IN {ACTIVE} ORDER BY id")

    def stopped_early_without(self, field: str) -> list[Row]:
        """Return the cancelled, expired and failed batches that have an error file and lack this field."""
        ended = "json_extract(record, '$.status') IN ('cancelled', 'expired', 'failed')"
        has_errors = "json_extract(record, '$.error_file_id') IS NOT NULL"
        return self._select(f"batch WHERE {ended} AND {has_errors} AND json_type(record, ?) IS NULL", f"$.{field}")

    def input_name(self, batch: Row) -> str:
        """Return the client's name for a batch's input. An earlier release kept that only with the file."""
        given = batch["input_file_id"]
        return str(batch.get("input_filename") or (self.find("file", given) or {}).get("filename", given))

    def totals_of_files(self) -> Row:
        query = "SELECT count(*), coalesce(sum(json_extract(record, '$.bytes')), 0) FROM file"
        return dict(zip(("total_files", "total_bytes"), self._database.execute(query).fetchone(), strict=True))

    def add_file(self, file_id: str, name: str, purpose: str) -> Row:
        """Record a file whose bytes are already in place."""
        facts = {"bytes": self.path_of_file(file_id).stat().st_size, "created_at": int(time.time()), "expires_at": None}
        record = {"id": file_id, "object": "file", "filename": name, "purpose": purpose, "status": "processed"}
        return self.put("file", record | facts)

    def delete(self, kind: Kind, key: str) -> None:
        self._database.execute(f"DELETE FROM {kind} WHERE id = ?", (key,))
        if kind == "file":
            self.path_of_file(key).unlink(missing_ok=True)

    def remove_run(self, batch_id: str) -> None:
        shutil.rmtree(self.path_of_run(batch_id), ignore_errors=True)

    def _select(self, clause: str, *values: object) -> list[Row]:
        return [json.loads(record) for [record] in self._database.execute(f"SELECT record FROM {clause}", values)]
