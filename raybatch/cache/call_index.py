"""Looks single requests up in a cache. A program's requests are not known beforehand, so they cannot be joined.

Equal sampled requests need separate samples. Each has an owner, which stands for one call of one row, and gets a
number that no other owner in the job has. The cache records a number that its owner would not have asked for, so
that a later job gives it the same one.
"""

import functools
import os
import sqlite3
import tempfile
from collections.abc import Iterable
from contextlib import closing, suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raybatch import storage
from raybatch.cache.index_join import IndexJoin
from raybatch.cache.store import CacheStore, Unreadable
from raybatch.runtime.credentials import Credentials

_ROW_GROUPS_IN_MEMORY = 32

Claim = tuple[int, int, int]  # the high half of a request's key, an owner, and that owner's sample number


class Query(NamedTuple):
    """One request to look up."""

    high: int  # the halves of its key
    low: int
    max_tokens: int
    owner: int | None  # for a sampled request
    wanted_number: int


class CallIndex:
    """The actor that answers the look-ups of all of a job's replicas. `claims` are those of earlier attempts."""

    def __init__(self, claims: Iterable[Claim], credentials: Credentials) -> None:
        credentials.apply()
        self._folder = tempfile.TemporaryDirectory(prefix="raybatch-")
        self._indexes: dict[tuple[str, str] | None, _SortedEntries] = {}
        self._claims = sqlite3.connect("")  # a temporary database, which spills to disk
        self._claims.executescript(
            "create table claims (high, owner, number, primary key (high, owner)) without rowid;"
            "create index numbers on claims (high, number)"
        )
        with storage.job_retries():
            self._claims.executemany("insert or ignore into claims values (?, ?, ?)", claims)

    def look_up(self, store: CacheStore | None, queries: list[Query]) -> list[tuple[int, bytes | None]]:
        """Return each request's sample number, and its encoded result if the cache has it."""
        found = []
        with storage.job_retries():
            if (name := (store.cache, store.namespace.name) if store else None) not in self._indexes:
                self._indexes[name] = _SortedEntries(store, tempfile.mkdtemp(dir=self._folder.name))
            entries = self._indexes[name]
            for high, low, max_tokens, owner, wanted in queries:
                number = 0 if owner is None else self._claim(high, owner, entries.number_of(high, owner, wanted))
                found.append((number, entries.result(high, low, number, max_tokens)))
        return found

    def _claim(self, high: int, owner: int, wanted: int) -> int:
        """Return an owner's number: the one it has, the one it wants if that is free, or else a new one."""
        run = self._claims.execute
        if own := run("select number from claims where high = ? and owner = ?", (high, owner)).fetchone():
            return int(own[0])
        if run("select 1 from claims where high = ? and number = ?", (high, wanted)).fetchone():
            [wanted] = run("select max(number) + 1 from claims where high = ?", (high,)).fetchone()
        run("insert into claims values (?, ?, ?)", (high, owner, wanted))
        return wanted


class _SortedEntries:
    """The index of a cache's entries, sorted by key in files on the local disk."""

    def __init__(self, store: CacheStore | None, folder: str) -> None:
        self._store = store
        self._results_in = functools.lru_cache(_ROW_GROUPS_IN_MEMORY)(self._read_results)
        self._columns: dict[str, NDArray[np.int64]] = {}
        with closing(IndexJoin(store, folder)) as join:
            for batch in join.sorted_entries() if store else ():
                for name in batch.schema.names:
                    with open(f"{folder}/{name}", "ab") as file:
                        file.write(batch[name].to_numpy().astype(np.int64).tobytes())
                    self._columns[name] = np.zeros(0, np.int64)
            self._files = list(join.files.items())
        for name in self._columns:
            if os.path.getsize(f"{folder}/{name}"):
                self._columns[name] = np.asarray(np.memmap(f"{folder}/{name}", np.int64, "r"))

    def _rows(self, **values: int) -> range:
        """Return the rows that have these values, which must be for the leading columns of the sort."""
        start = 0
        stop = len(self._columns.get("high", ()))
        for name, value in values.items():
            if start < stop:
                some = self._columns[name][start:stop]
                stop = start + int(some.searchsorted(value, side="right"))
                start += int(some.searchsorted(value))
        return range(start, stop)

    def number_of(self, high: int, owner: int, default: int) -> int:
        """Return the sample number that an earlier job has recorded for this owner."""
        rows = self._rows(high=high, low=owner)
        return int(self._columns["number"][max(rows, key=self._columns["time"].__getitem__)]) if rows else default

    def result(self, high: int, low: int, number: int, max_tokens: int) -> bytes | None:
        """Return the newest result that fits a request."""
        columns = self._columns
        for row in self._rows(high=high, low=low, number=number):
            if columns["least"][row] <= max_tokens <= columns["most"][row]:
                results = self._results_in(int(columns["file"][row]), int(columns["part"][row]))
                if results is not None:
                    return bytes(results[columns["line"][row]].as_py())
        return None

    def _read_results(self, file: int, row_group: int) -> pa.ChunkedArray | None:
        assert self._store
        with suppress(Unreadable), self._store.opened(*self._files[file]) as opened:
            return opened.read_row_group(row_group, ["result"], use_threads=False)["result"]
        return None
