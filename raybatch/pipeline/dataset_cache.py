"""The cache in a processor. A dataset can be read only once, so its rows are looked up as they stream by."""

import asyncio
import tempfile
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa
import ray
from ray.data import ActorPoolStrategy, Dataset

from raybatch import storage
from raybatch.cache.index_join import requests_table
from raybatch.cache.lookup import Cache
from raybatch.cache.store import CacheStore, Sizes
from raybatch.datatypes import Fields
from raybatch.pipeline.batch import decode_batch, encode_batch
from raybatch.runtime import cluster
from raybatch.runtime.credentials import Credentials

HAS_MISSES = "has_misses"  # a column of each batch that has been looked up
_BATCHES_AT_ONCE = 64


@dataclass
class DatasetCache:
    """A cache, with what a dataset's workers need to reach it."""

    cache: Cache
    credentials: Credentials = field(default_factory=Credentials)

    def __post_init__(self) -> None:
        assert self.cache.store
        self.store: CacheStore = self.cache.store
        self.store.check_writable()
        # Ray's options for whatever touches the files, which may be on the driver's disk alone.
        self.placement: Fields = {} if "://" in self.store.cache else cluster.on_this_node()

    def look_up(self, batches: Dataset) -> Dataset:
        """Add a stage that attaches the cached answers. One actor sees all rows, and so can number the equal ones."""
        return batches.map_batches(
            _LookupStage,
            fn_constructor_args=[self],
            batch_size=_BATCHES_AT_ONCE,
            batch_format="pyarrow",
            compute=ActorPoolStrategy(size=1),
            num_cpus=0,
            max_task_retries=cluster.MAX_TASK_RETRIES,
            **self.placement,
        )


class _LookupStage:
    """The actor that gives each row its sample index and any cached answer."""

    def __init__(self, dataset_cache: DatasetCache) -> None:
        dataset_cache.credentials.apply()
        self._cache = dataset_cache.cache
        self._store = dataset_cache.store
        # With the numbers lost, two equal rows could get one sample.
        self._has_lost_count = ray.get_runtime_context().was_current_actor_reconstructed

    @cached_property
    def _folder(self) -> tempfile.TemporaryDirectory[str]:
        self._store.compact()  # once, before the first look-up
        return tempfile.TemporaryDirectory(prefix="raybatch-")

    def __call__(self, block: pa.Table) -> pa.Table:
        batches = [decode_batch(block.slice(index, 1)) for index in range(len(block))]
        keys = self._cache.keys
        items = [item for batch in batches for item in batch]
        for item in items if self._has_lost_count else ():
            if item.request and keys.is_sampled(item.request):
                item.key = None
        items = [item for item in items if item.key]
        requests = requests_table(items, keys).set_column(0, "position", [np.arange(len(items))])
        with storage.job_retries():
            found = self._cache.look_up([requests], len(items), self._folder.name, has_more=True)
        numbers = found.sample_numbers
        for index, number in zip(numbers["position"].tolist(), numbers["number"].tolist(), strict=True):
            items[index].number = number
        found.results.attach_to(items, range(len(items)))
        has_misses = [any(item.request and not item.stored for item in batch) for batch in batches]
        return pa.concat_tables(map(encode_batch, batches)).append_column(HAS_MISSES, [has_misses])


class CacheWriter:
    """Writes a replica's new answers. Ray Data does not say which batch is the last, so none leaves unwritten."""

    def __init__(self, dataset_cache: DatasetCache) -> None:
        self._cache = dataset_cache
        self._writing = asyncio.Lock()
        self._unwritten: list[pa.Table] = []
        self._own_files: Sizes = {}

    async def write(self, entries: pa.Table) -> None:
        """Return once these entries are in the cache."""
        self._unwritten.append(entries)
        async with self._writing:
            if self._unwritten:  # with all that came during the last write
                tables, self._unwritten = self._unwritten, []
                arguments = self._cache.store, pa.concat_tables(tables), self._own_files, self._cache.credentials
                if self._cache.placement in ({}, cluster.on_this_node()):
                    self._own_files = await asyncio.to_thread(_write, *arguments)
                else:
                    self._own_files = await ray.remote(num_cpus=0, **self._cache.placement)(_write).remote(*arguments)


def _write(store: CacheStore, entries: pa.Table, own_files: Sizes, credentials: Credentials) -> Sizes:
    credentials.apply()
    with storage.job_retries():
        return store.compact(own_files | store.keep(entries))
