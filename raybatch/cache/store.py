"""Reads, writes and compacts a cache's files.

Each file is written once under a new name, so no job needs a lock, and any file may be deleted.
"""

import io
import json
import logging
import math
import re
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from raybatch import storage
from raybatch.cache.entries import INDEX, SCHEMA
from raybatch.cache.keys import Namespace
from raybatch.datatypes import chunked
from raybatch.errors import Paused, RaybatchError, Refused, describe, refusing
from raybatch.inputs.source import in_threads
from raybatch.runtime.console import notice

log = logging.getLogger(__name__)

FILE_NAME = re.compile(r"(\d+)-[0-9a-f]{32}\.parquet")  # with the second at which it was written
FILE_BYTES = 32 << 20  # decoded
MERGED_AT_ONCE = 16
_GROUP_BYTES = 4 << 20
_SMALL_BYTES = 4 << 20  # stored. A larger file is never merged
_READ_WHOLE_BYTES = 1 << 20
_METADATA = b"raybatch"
Sizes = dict[str, int]  # of files, by name


class Unreadable(Exception):
    """A file is damaged or gone, and so holds no answers."""


class CacheStore:
    """The Parquet files of one namespace."""

    def __init__(self, cache: str, namespace: Namespace) -> None:
        self.cache = cache
        self.namespace = namespace
        self.unreadable: set[str] = set()
        self._has_outage = False

    def _locate(self, name: str = "") -> tuple[storage.FileSystem, str]:
        fs, root = storage.locate(self.cache)
        return fs, f"{root}/{self.namespace.name}/{name}".rstrip("/")

    def check_writable(self) -> None:
        """Refuse a cache to which this job cannot add files."""
        fs, path = self._locate(f"{storage.TEMPORARY_PREFIX}{uuid.uuid4().hex}")
        with refusing(f"Cannot write to the cache {self.cache}"):
            storage.replace(fs, path, b"")
        with suppress(OSError):  # the right to add files is enough
            storage.remove(fs, path)

    def _check_removable(self) -> None:
        """Raise if this job may not remove files, since it would add a merged copy at each compaction."""
        self.remove(f"{storage.TEMPORARY_PREFIX}{uuid.uuid4().hex}")

    def files(self) -> Sizes:
        """Return the sizes of the namespace's files, by name."""
        with refusing(f"Cannot read the cache {self.cache}"):
            found = storage.list_files(*self._locate(), recursive=False)
        return {name: each["size"] for name, each in sorted(found.items()) if FILE_NAME.fullmatch(name)}

    @contextmanager
    def opened(self, name: str, size: int) -> Iterator[pq.ParquetFile]:
        """Open a cache file.

        Raises Unreadable for any fault in the block, apart from an outage, which says nothing of the file.
        """
        try:
            fs, path = self._locate(name)
            is_small = size <= _READ_WHOLE_BYTES
            stream = pa.BufferReader(storage.read(fs, path)) if is_small else storage.RangeReader(fs, path, size)
            file = pq.ParquetFile(stream, page_checksum_verification=True, pre_buffer=False)
            if file.schema_arrow != SCHEMA or label_of(file)["scope"] != self.namespace.name:
                raise ValueError("it is not a file of this model's")
            yield file
        except storage.Outage as error:
            raise Refused(f"Cannot read the cache {self.cache}: {error}") from None
        except RaybatchError:  # a signal
            raise
        except Exception as error:
            self.unreadable.add(name)
            if not isinstance(error, FileNotFoundError):
                notice.warning("The cache %s has files that cannot be read. Their rows are asked again.", self.cache)
                log.debug("%s: %s", name, describe(error))
            raise Unreadable from None

    def read(self, name: str, size: int) -> pa.Table | None:
        """Return a file's entries, or None if it cannot be read."""
        with suppress(Unreadable), self.opened(name, size) as file:
            return file.read(use_threads=False)
        return None

    def write(self, entries: pa.Table) -> Sizes:
        """Write the entries as a new file, and return its name and size."""
        label = json.dumps({"scope": self.namespace.name} | self.namespace.about)
        pq.write_table(
            entries.replace_schema_metadata({_METADATA: label}),
            buffer := io.BytesIO(),
            row_group_size=max(1, len(entries) * _GROUP_BYTES // entries.nbytes),
            compression={name: "none" if name in ("high", "low") else "zstd" for name in SCHEMA.names},
            use_dictionary=INDEX.names[2:],
            write_statistics=["time"],
            write_page_checksum=True,
        )
        name = f"{int(time.time())}-{uuid.uuid4().hex}.parquet"
        storage.replace(*self._locate(name), buffer.getvalue())
        return {name: buffer.tell()}

    def keep(self, entries: pa.Table) -> Sizes:
        """Write the entries, and only warn if that fails: a broken cache must not cost a job its answers."""
        try:
            return {} if self._has_outage else self.write(entries)
        except Paused:
            raise
        except Exception as error:
            self._has_outage = isinstance(error, storage.Outage)  # which would hold up each commit as long
            cause = getattr(error, "strerror", None) or describe(error)
            notice.warning("Some answers could not be written to the cache %s: %s.", self.cache, cause)
            return {}

    def remove(self, name: str) -> None:
        storage.remove(*self._locate(name))

    def compact(self, files: Sizes | None = None) -> Sizes:
        """Merge many small files of like size, so that look-ups stay quick. Returns the files that are left."""
        left: Sizes = {}
        with suppress(OSError, Refused):  # as for a job that may only read
            left = dict(self.files() if files is None and not self._has_outage else files or {})
            tiers = defaultdict(list)
            for name, size in left.items():
                if size < _SMALL_BYTES and name not in self.unreadable:
                    tiers[int(math.log(_SMALL_BYTES / max(1, size), MERGED_AT_ONCE))].append(name)
            for names in (each for each in tiers.values() if len(each) >= MERGED_AT_ONCE):
                for some in chunked(self._contents(names, left), lambda each: each[1].nbytes, FILE_BYTES):
                    if len(tables := dict(some)) > 1:
                        left = {name: size for name, size in left.items() if name not in tables} | self._merge(tables)
        return left

    def _contents(self, names: list[str], files: Sizes) -> Iterator[tuple[str, pa.Table]]:
        for some in chunked(names, files.__getitem__, _SMALL_BYTES, 64):
            tables = in_threads(partial(self.read, name, files[name]) for name in some)
            yield from ((name, table) for name, table in zip(some, tables, strict=True) if table is not None)

    def _merge(self, tables: dict[str, pa.Table]) -> Sizes:
        """Replace these files with one, without the entries that are there twice because two jobs merged at once."""
        self._check_removable()
        entries = pa.concat_tables(tables.values())
        if len(entries["high"].unique()) < len(entries):
            numbered = entries.select(INDEX.names).append_column("row", pa.arange(0, len(entries)))
            entries = entries.take(numbered.group_by(INDEX.names).aggregate([("row", "min")])["row_min"].sort())
        written = self.write(entries)
        in_threads(partial(self.remove, name) for name in tables)
        return written


def label_of(file: pq.ParquetFile) -> Any:
    """Return a file's metadata: its namespace's name, under "scope", and its description."""
    return json.loads(file.metadata.metadata[_METADATA])
