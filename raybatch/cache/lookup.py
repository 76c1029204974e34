"""A job's cache: looking its requests up, and adding its new answers. Runs, processors and `plan` all use this."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raybatch.cache.entries import models_in
from raybatch.cache.index_join import Hits, IndexJoin
from raybatch.cache.keys import KeyMaker, namespace_of
from raybatch.cache.store import FILE_BYTES, CacheStore
from raybatch.datatypes import Item
from raybatch.engines.contract import EngineSettings
from raybatch.output.metadata import ReplyModel
from raybatch.output.positions import Bitmap, Positions
from raybatch.output.request_log import KEPT_POSITIONS, MAX_REPLY_MODELS

KEY_PREFIX_BYTES = 2
_INDEX = np.dtype([("key", "<i8", 2), ("start", "<i8"), ("stop", "<i8")])


class Cache:
    """The cache of one model with one set of settings. `seed` is the job's, if rows get seeds from their requests."""

    def __init__(self, settings: EngineSettings, seed: int | None = None, is_for_calls: bool = False) -> None:
        self.keys = KeyMaker(settings, seed, is_for_calls)
        self.namespace = namespace_of(settings)
        # A run that began with a cache may go on without it, and still needs the keys for its seeds.
        self.store = CacheStore(settings.job.cache, self.namespace) if settings.job.cache else None
        self._join: IndexJoin | None = None
        self._unwritten: list[pa.Table] = []
        self._unwritten_bytes = 0

    def look_up(
        self,
        requests: Iterable[pa.Table],
        rows: int,
        folder: str,
        has_more: bool = False,
    ) -> "Lookup":
        """Number the equal sampled requests of so many rows, and copy the answers that are cached to `folder`.

        `requests` come from `requests_table`. With `has_more`, the next call goes on with the numbering.
        """
        join = self._join = self._join or IndexJoin(self.store, folder, is_repeated=has_more)
        found = Lookup(rows, folder)
        try:
            found.sample_numbers = join.ask(found.noting_keys(requests))
            for hits in join.hits():
                found.add_hits(hits)
        finally:
            if not has_more:
                join.close()
                self._join = None
        return found

    def add(self, entries: list[pa.Table]) -> None:
        """Buffer new answers, and write them once they fill a file."""
        self._unwritten += entries
        self._unwritten_bytes += sum(each.nbytes for each in entries)
        if self._unwritten_bytes >= FILE_BYTES:
            self.flush()

    def flush(self) -> None:
        """Write the buffered answers."""
        entries = self._unwritten
        self._unwritten = []
        self._unwritten_bytes = 0
        if entries and self.store:
            self.store.keep(pa.concat_tables(entries))


@dataclass
class CachedResults:
    """The results of a look-up's hits, in local files, where no other job can take them away."""

    folder: str

    def create(self, rows: int) -> None:
        self._index(mode="w+", shape=max(1, rows))
        open(f"{self.folder}/results", "wb").close()

    def _index(self, **options: object) -> NDArray[np.void]:
        """Map the file that has each row's key, and where its result lies."""
        return np.memmap(f"{self.folder}/index", _INDEX, **options)  # type: ignore[call-overload,no-any-return]

    def add(self, hits: Hits) -> None:
        """Append these hits' results to the file, and index them by position."""
        _, offsets, data = hits.results.buffers()
        edges = np.frombuffer(offsets, np.int64, len(hits.results) + 1)
        with open(f"{self.folder}/results", "ab") as file:
            edges_in_file = edges - edges[0] + file.tell()
            file.write(data[edges[0] : edges[-1]])
        index = self._index()
        index["key"][hits.positions] = hits.keys
        index["start"][hits.positions] = edges_in_file[hits.which]
        index["stop"][hits.positions] = edges_in_file[hits.which + 1]

    def attach_to(self, items: Sequence[Item], positions: Sequence[int]) -> None:
        """Set `stored` on each item that was a hit at its position, unless its request has changed since."""
        index = self._index(mode="r")[list(positions)]
        keys = np.ascontiguousarray(index["key"]).view("V16").ravel().tolist()
        with open(f"{self.folder}/results", "rb", buffering=0) as file:
            for item, key, (start, stop) in zip(items, keys, index[["start", "stop"]].tolist(), strict=True):
                if stop and item.key == key:
                    item.stored = os.pread(file.fileno(), stop - start, start)


@dataclass
class Lookup:
    """What the cache has for the rows of one look-up."""

    rows: int
    folder: str
    hits: int = 0
    # The position and the sample index of each row that repeats an earlier sampled request.
    sample_numbers: dict[str, Positions] = field(default_factory=dict)
    models: dict[str, ReplyModel] = field(default_factory=dict)  # by the name in the hits' replies
    _hits_by_model: dict[str, Bitmap] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.needs_no_engine = Bitmap(self.rows)  # the hits, and the rows that have failed without a request
        self.key_prefixes = np.zeros(self.rows, f"<u{KEY_PREFIX_BYTES}")  # which show a request that changes later
        self.results = CachedResults(self.folder)
        self.results.create(self.rows)

    def noting_keys(self, requests: Iterable[pa.Table]) -> Iterator[pa.Table]:
        """Pass the requests through, and record how each row's key begins."""
        for table in requests:
            self.key_prefixes[table["position"].to_numpy()] = table["high"].to_numpy().astype(self.key_prefixes.dtype)
            yield table

    def add_hits(self, hits: Hits) -> None:
        """Keep these hits' results, and count them by the model that their replies named."""
        self.results.add(hits)
        self.needs_no_engine.add(hits.positions)
        self.hits += len(hits.positions)
        names, indices = models_in(hits.results)
        for index, name in enumerate(names):
            if name not in self.models:
                if len(self.models) > MAX_REPLY_MODELS:
                    return
                self.models[name] = ReplyModel()
                self._hits_by_model[name] = Bitmap(self.rows)
            positions = hits.positions[indices[hits.which] == index]
            model = self.models[name]
            model.rows += len(positions)
            model.positions = model.positions or positions[:KEPT_POSITIONS].tolist()
            self._hits_by_model[name].add(positions)

    def drop_hits_of(self, names: Iterable[str]) -> None:
        """Make misses of the answers whose replies named these models."""
        for name in names:
            self.needs_no_engine = ~(~self.needs_no_engine | self._hits_by_model.pop(name))
            self.hits -= self.models.pop(name).rows

    def misses(self, done: Bitmap) -> int:
        """Return how many rows need an engine, apart from those that are done."""
        return (done | self.needs_no_engine).missing
