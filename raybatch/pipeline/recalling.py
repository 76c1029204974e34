"""The cache in a processor. A dataset can be read only once, so its rows are looked up as they stream by."""

import asyncio
import tempfile
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import ray
from ray.data import ActorPoolStrategy, Dataset

from raybatch import storage
from raybatch.cache.keys import Keys
from raybatch.cache.search import Search, asked_by
from raybatch.cache.shelf import Shelf, Sizes
from raybatch.pipeline.packets import opened, packet_of
from raybatch.pipeline.replica import MAX_WORKER_LOSSES
from raybatch.records import Fields
from raybatch.runtime import cluster
from raybatch.runtime.credentials import Credentials

_PACKETS_AT_ONCE = 64


@dataclass
class StreamedCache:
    keys: Keys
    shelf: Shelf
    place: Fields  # Ray's options for what touches the files, which may be on the driver's disk alone
    credentials: Credentials

    @classmethod
    def at(cls, shelf: Shelf, keys: Keys) -> "StreamedCache":
        shelf.check_writable()
        return cls(keys, shelf, {} if "://" in shelf.cache else cluster.on_this_node(), Credentials())

    def look_up(self, packets: Dataset) -> Dataset:
        """One actor sees them all, and so can number the equal requests."""
        return packets.map_batches(
            LookUp,
            fn_constructor_args=[self],
            batch_size=_PACKETS_AT_ONCE,
            batch_format="pyarrow",
            compute=ActorPoolStrategy(size=1),
            num_cpus=0,
            max_task_retries=MAX_WORKER_LOSSES,
            **self.place,
        )


class LookUp:
    def __init__(self, cache: StreamedCache) -> None:
        cache.credentials.apply()
        self._cache = cache
        # With the numbers lost, two equal rows could get one sample.
        self._has_lost_count = ray.get_runtime_context().was_current_actor_reconstructed

    @cached_property
    def _search(self) -> Search:
        self._cache.shelf.tidy()
        self._folder = tempfile.TemporaryDirectory(prefix="raybatch-")
        return Search(self._cache.shelf, self._folder.name, is_repeated=True)

    def __call__(self, block: pa.Table) -> pa.Table:
        packets, keys = [opened(block.slice(index, 1)) for index in range(len(block))], self._cache.keys
        asked = [item for items, _ in packets for item in items if item.key]
        for item in asked if self._has_lost_count else ():
            item.key = None if item.request and keys.is_sampled(item.request) else item.key
        asked = [item for item in asked if item.key]
        with storage.outlasting_outages():
            numbers = self._search.ask([asked_by(asked, keys).set_column(0, "position", [np.arange(len(asked))])])
            for index, number in zip(numbers["position"].tolist(), numbers["number"].tolist(), strict=True):
                asked[index].number = number
            for hits in self._search.hits():
                results = hits.results.to_pylist()
                for index, which in zip(hits.positions.tolist(), hits.which.tolist(), strict=True):
                    asked[index].stored = results[which]
        return pa.concat_tables(packet_of(*each) for each in packets)


class Writer:
    """A replica's. Ray Data does not say which packet is the last, so each is in the cache before it leaves."""

    def __init__(self, cache: StreamedCache) -> None:
        self._cache, self._turn = cache, asyncio.Lock()
        self._waiting: list[pa.Table] = []
        self._own_files: Sizes = {}

    async def keep(self, entries: pa.Table) -> None:
        self._waiting.append(entries)
        async with self._turn:
            if self._waiting:  # with all that came during the last write
                tables, self._waiting = self._waiting, []
                arguments = self._cache.shelf, pa.concat_tables(tables), self._own_files, self._cache.credentials
                if self._cache.place in ({}, cluster.on_this_node()):
                    self._own_files = await asyncio.to_thread(_write, *arguments)
                else:
                    self._own_files = await ray.remote(num_cpus=0, **self._cache.place)(_write).remote(*arguments)


def _write(shelf: Shelf, entries: pa.Table, own_files: Sizes, credentials: Credentials) -> Sizes:
    credentials.apply()
    with storage.outlasting_outages():
        return shelf.tidy(own_files | shelf.keep(entries))
