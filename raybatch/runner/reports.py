"""What workers send to the driver, and how they turn answered rows into the output rows of such a report."""

import pickle
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
import pyarrow as pa
import ray.cloudpickle

from raybatch.excerpts import clipped
from raybatch.output.finished import Finished
from raybatch.output.positions import Positions
from raybatch.output.prompts import KEPT_CHARACTERS, KEPT_PROMPTS
from raybatch.output.records import PromptRecord
from raybatch.pipeline import rows
from raybatch.pipeline.recipe import Recipe
from raybatch.pipeline.replica import GpuLocation
from raybatch.pipeline.request_hashes import RequestHasher
from raybatch.records import Item, in_lots, weight, without_nulls
from raybatch.request.showing import as_sent
from raybatch.runner.layout import Layout
from raybatch.runtime.credentials import scrub

_CHUNK_ROWS = 100_000
_CHUNK_BYTES = 8 << 20
_FULL_REPORT_BYTES = 4 << 20


def _no_positions() -> Positions:
    return np.zeros(0, np.int64)


@dataclass
class Report:
    """What has happened in a worker since its last report. Tables are pickled, which costs Ray less."""

    slots: int = 0  # how many requests the engine takes at once, or 0 until it has started
    pickled_results: list[bytes] = field(default_factory=list)
    result_bytes: int = 0  # that the results will take as output rows
    pickled_entries: list[bytes] = field(default_factory=list)
    prompts: list[PromptRecord] = field(default_factory=list)  # a few, for the run's HTML report
    returned: Positions = field(default_factory=_no_positions)  # unstarted rows that the scheduler asked for
    unreadable: Positions = field(default_factory=_no_positions)  # rows whose batch was lost
    is_finishing: bool = False  # whether the replica holds answers that are not results yet
    failure: str | None = None
    failed_at: GpuLocation | None = None  # if another GPU or node may not fail like this

    @cached_property
    def results(self) -> list[Finished]:
        return list(map(pickle.loads, self.pickled_results))

    @property
    def cache_entries(self) -> list[pa.Table]:
        return list(map(pickle.loads, self.pickled_entries))

    @property
    def is_full(self) -> bool:
        return self.result_bytes >= _FULL_REPORT_BYTES

    def add_results(self, results: Finished) -> None:
        # Ray's own way with a table knows fewer of Arrow's types.
        data = (pickle if results.is_laid_out else ray.cloudpickle).dumps(results)
        self.pickled_results.append(data)
        self.result_bytes += max(len(data), results.bytes_to_lay_out)


class Finisher:
    """Turns answered rows into output rows, in a replica or for hits of the cache. Each worker has a copy."""

    def __init__(self, recipe: Recipe, layout: Layout, hasher: RequestHasher) -> None:
        self.layout = layout
        self.has_postprocess = bool(recipe.postprocess)
        self._finish = partial(rows.finish_rows, recipe.task, recipe.postprocess, layout.columns.names)
        self._hasher = hasher
        self._prompts_left = KEPT_PROMPTS

    def postprocess(self, items: list[Item]) -> tuple[list[Item], list[PromptRecord]]:
        """Return the rows, each with its output or its error, and the prompts of those that are to be shown."""
        # These two come first, since finishing a row drops its request.
        self._hasher.mark_sample(items)
        prompts = _prompts_to_show(items) if self._prompts_left > 0 else {}
        self._prompts_left -= len(prompts)
        items = self._finish(items)
        for item in items if prompts else ():
            if (prompt := prompts.get(item.position)) and item.output is not None:
                prompt.is_row_whole = all(name in item.output for name in without_nulls(item.row))
        return items, list(prompts.values())

    def to_output(self, items: list[Item]) -> tuple[Finished, list[PromptRecord]]:
        items, prompts = self.postprocess(items)
        return self.layout.finished(items), prompts


def in_chunks(answered: Iterable[Item]) -> Iterator[list[Item]]:
    """Split answered rows into chunks that are small enough to be made into tables."""
    return in_lots(answered, _size_with_result, _CHUNK_BYTES, _CHUNK_ROWS)


def _size_with_result(item: Item) -> int:
    """Add the size of a row's result to `item.size`, and return that."""
    if result := item.result:
        for answer in result.answers:
            item.size += len(answer.text) + (weight(answer.logprobs) if answer.logprobs else 0)
        if result.embeddings or result.prediction:
            item.size += weight(result.prediction) + sum(8 * len(each) for each in result.embeddings or ())
    return item.size


def _prompts_to_show(items: Iterable[Item]) -> dict[int, PromptRecord]:
    """Return, by position, the prompts of the answered rows that were marked for it, as the model read them."""
    prompts = {}
    for item in items:
        if item.request and item.request.is_shown and not item.is_duplicate:
            with suppress(Exception):  # a row may hold anything, and no result depends on this
                text = (item.result and item.result.prompt) or as_sent(item.request)
                text = clipped(scrub(text), KEPT_CHARACTERS).encode(errors="backslashreplace").decode()
                prompts[item.position] = PromptRecord(position=item.position, text=text)
    return prompts
