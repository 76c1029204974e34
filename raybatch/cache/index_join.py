"""Numbers the equal requests of an input, and joins them with a cache's entries. DuckDB keeps its memory bounded."""

import itertools
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raybatch.cache.entries import INDEX, halves, limit_of
from raybatch.cache.keys import KeyMaker
from raybatch.cache.store import CacheStore, Sizes, Unreadable
from raybatch.datatypes import Item, chunked
from raybatch.errors import RaybatchError
from raybatch.inputs.source import in_threads

_LONG = pa.int64()
_INTEGER = pa.int32()
_ASKED = pa.schema(
    dict.fromkeys(("position", "high", "low", "tokens"), _LONG) | dict.fromkeys(("is_sampled", "is_wanted"), pa.bool_())
)
# An entry's index, and its location: the file's number, the row group (`part`) and the row in it (`line`).
_LOCATED = pa.schema([*INDEX, ("file", _INTEGER), ("part", _INTEGER), ("line", _INTEGER)])
_FILES_AT_ONCE = 16
_BYTES_AT_ONCE = 32 << 20
_ROW_GROUPS_AT_ONCE = 8
_MAX_ATTEMPTS = 4  # another job may merge the files as they are read

_NUMBERING = """
create or replace table asked as
select position, high, low, tokens, is_wanted, is_sampled, 0::bigint as number from fresh where not is_sampled
union all
select position, high, low, tokens, is_wanted, is_sampled,
    coalesce(earlier, 0) + row_number() over (partition by high, low order by position) - 1
from (from fresh where is_sampled) left join (
    select high, low, count(*) as earlier from seen semi join fresh using (high, low) group by all
) using (high, low)
"""
# Of several entries that fit, the newest holds, in every run.
_JOINING = """
create or replace table locations as
with fitting as (
    select distinct on (high, low, number, least, most) * from entries semi join asked using (high, low, number)
    order by time desc, file, part, line
)
select distinct on (position) position, high, low, file, part, line from asked join fitting using (high, low, number)
where tokens between least and most
order by time desc, file, part, line
"""
_WITHOUT_THE_FETCHED = """
delete from asked where position in (
    select position from locations
    anti join (select unnest(?::int[]) as file, unnest(?::int[]) as part) using (file, part)
)
"""


def requests_table(items: Iterable[Item], keys: KeyMaker) -> pa.Table:
    """Return a table of the keys and limits of the items that have a key.

    A row that is not `is_wanted` only counts in the numbering of equal requests.
    """
    positions = []
    row_keys = []
    limits = []
    are_sampled = []
    params = None
    limit = 0
    is_sampled = False
    for item in items:
        if item.key and (request := item.request):
            if request.sampling is not params:  # most rows share one object
                params = request.sampling
                limit = limit_of(request)
                is_sampled = keys.is_sampled(request)
            positions.append(item.position)
            row_keys.append(item.key)
            limits.append(limit)
            are_sampled.append(is_sampled)
    are_wanted = np.ones(len(positions), bool)
    return pa.table([positions, *halves(row_keys).values(), limits, are_sampled, are_wanted], schema=_ASKED)


@dataclass
class Hits:
    """Cache hits: the row at `positions[i]` has the key `keys[i]`, and the result `results[which[i]]`."""

    positions: NDArray[np.int64]
    keys: NDArray[np.int64]
    which: NDArray[np.int64]
    results: pa.LargeBinaryArray


class IndexJoin:
    """Finds the cache's entries for a set of requests, by a join in DuckDB.

    What does not fit in memory spills to `folder`. With `is_repeated`, `ask` may be called again with further rows.
    """

    def __init__(self, store: CacheStore | None, folder: str, is_repeated: bool = False) -> None:
        import duckdb  # which a cluster's image need not have for other jobs

        self._store = store
        self._folder = folder
        self._is_repeated = is_repeated
        limits = {"memory_limit": "500MB", "threads": min(4, os.cpu_count() or 1), "temp_directory": folder}
        self._database = duckdb.connect(config=limits | {"preserve_insertion_order": False})  # type: ignore[arg-type]
        self._database.execute("set enable_progress_bar = false; create table seen (high bigint, low bigint)")
        # Else DuckDB, which cannot know their number, would hold the entries in memory and stream the rows asked.
        self._database.execute("set disabled_optimizers = 'build_side_probe_side, join_order'")
        self.files: Sizes = {}
        self._index: pa.Table | None = None
        self._interruption: RaybatchError | None = None

    def close(self) -> None:
        self._database.close()

    def ask(self, asked: Iterable[pa.Table]) -> dict[str, NDArray[np.int64]]:
        """Register the requests to look up, and number the equal sampled ones.

        Returns the position and the number of each row whose number is not 0, in ascending order.
        """
        database = self._database
        database.register("fresh", _spilled(asked, _ASKED, f"{self._folder}/asked.arrow"))
        database.execute(_NUMBERING)
        if self._is_repeated:
            database.execute("insert into seen select high, low from fresh where is_sampled")
        database.unregister("fresh")
        numbers = database.sql("select position, number from asked where number > 0 order by position").fetchnumpy()
        database.execute("delete from asked where not is_wanted")
        return {name: np.asarray(values) for name, values in numbers.items()}

    def hits(self) -> Iterator[Hits]:
        """Yield the hits for the rows of the last `ask`, each at most once."""
        for _ in range(_MAX_ATTEMPTS if self._store else 0):
            assert self._store
            unreadable_before = len(self._store.unreadable)
            self._database.register("entries", self._entries(self._store))
            try:
                self._database.execute(_JOINING)
            except Exception as error:  # DuckDB replaces the error that its source raised with its own
                raise self._interruption or error from None
            self._database.unregister("entries")
            failed: list[tuple[int, int]] = []
            for parts in chunked(self._hit_locations(), lambda each: 0, 1, _ROW_GROUPS_AT_ONCE):
                for locations, hits in zip(
                    parts, in_threads(partial(self._fetch, each) for each in parts), strict=True
                ):
                    if hits:
                        yield hits
                    else:
                        failed.append((int(locations["file"][0]), int(locations["part"][0])))
            if len(self._store.unreadable) == unreadable_before:
                return
            self._index = None
            self._database.execute(_WITHOUT_THE_FETCHED, [[file for file, _ in failed], [part for _, part in failed]])

    def sorted_entries(self) -> Iterator[pa.RecordBatch]:
        """Yield the index and the location of every entry, by key and number, and the newest first."""
        assert self._store
        self._database.register("entries", self._entries(self._store))
        try:
            yield from self._database.sql("from entries order by high, low, number, time desc").to_arrow_reader(1 << 18)
        except Exception as error:  # DuckDB replaces the error that its source raised with its own
            raise self._interruption or error from None

    def _entries(self, store: CacheStore) -> pa.Table | pa.RecordBatchReader:
        """Return the index columns of all readable files, with each entry's location."""
        if self._index is not None:
            return self._index
        self.files = {name: size for name, size in store.files().items() if name not in store.unreadable}
        file_groups = chunked(enumerate(self.files), lambda each: self.files[each[1]], _BYTES_AT_ONCE, _FILES_AT_ONCE)
        read = (in_threads(partial(self._index_of, store, *each) for each in some) for some in file_groups)
        tables = (pa.concat_tables(parts) for some in read if (parts := list(itertools.chain(*some))))
        if self._is_repeated:
            self._index = _spilled(tables, _LOCATED, f"{self._folder}/index.arrow")
            return self._index
        return pa.RecordBatchReader.from_batches(_LOCATED, self._batches(tables))

    def _batches(self, tables: Iterable[pa.Table]) -> Iterator[pa.RecordBatch]:
        try:
            for table in tables:
                yield from table.to_batches()
        except RaybatchError as error:
            self._interruption = error
            raise

    def _index_of(self, store: CacheStore, number: int, name: str) -> list[pa.Table]:
        with suppress(Unreadable), store.opened(name, self.files[name]) as file:
            parts = (file.read_row_group(part, INDEX.names, use_threads=False) for part in range(file.num_row_groups))
            return [_with_locations(entries, number, part) for part, entries in enumerate(parts)]
        return []

    def _hit_locations(self) -> Iterator[dict[str, NDArray[np.int64]]]:
        """Yield the hits' locations, in chunks that each lie in one row group of one file."""
        for batch in self._database.sql("from locations order by file, part").to_arrow_reader(1 << 18):
            columns = {name: batch[name].to_numpy() for name in batch.schema.names}
            changes = np.flatnonzero(np.diff(columns["file"]) | np.diff(columns["part"])) + 1
            for start, stop in itertools.pairwise([0, *changes, len(batch)]):
                yield {name: values[start:stop] for name, values in columns.items()}

    def _fetch(self, locations: dict[str, NDArray[np.int64]]) -> Hits | None:
        """Read the results at these locations, or return None if their file cannot be read."""
        assert self._store
        name = list(self.files)[locations["file"][0]]
        lines, which = np.unique(locations["line"], return_inverse=True)
        with suppress(Unreadable), self._store.opened(name, self.files[name]) as file:
            results = file.read_row_group(int(locations["part"][0]), ["result"], use_threads=False)["result"]
            keys = np.stack([locations["high"], locations["low"]], axis=1)
            return Hits(locations["position"], keys, which, results.take(lines).combine_chunks())
        return None


def _with_locations(entries: pa.Table, file: int, part: int) -> pa.Table:
    count = len(entries)
    location = [np.full(count, file, np.int32), np.full(count, part, np.int32), np.arange(count, dtype=np.int32)]
    return pa.table([*entries.columns, *location], schema=_LOCATED)


def _spilled(tables: Iterable[pa.Table], schema: pa.Schema, path: str) -> pa.Table:
    """Write the tables to one file, and return it as a memory-mapped table."""
    with suppress(FileNotFoundError):
        os.unlink(path)  # an earlier table may still map it
    with pa.ipc.new_file(path, schema) as file:
        for table in tables:
            file.write_table(table)
    return pa.ipc.open_file(pa.memory_map(path)).read_all()
