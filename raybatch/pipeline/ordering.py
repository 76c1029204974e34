"""Builds batches from a window of rows. Identical requests are asked once, and shared prefixes stay together."""

import bisect
import hashlib
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from raybatch.datatypes import Item, Request, chunked
from raybatch.job.fields import WINDOW_ROWS
from raybatch.request import sampling

WINDOW_BYTES = 64 << 20
MAX_BATCH_ROWS = 4096
_SINGLE_REPLICA_BATCH_ROWS = 16_384  # for an only replica, since each batch costs Ray ten milliseconds
BATCHES_PER_REPLICA = 16
_BATCH_BYTES = 4 << 20
_GROUP_BYTES = 32 << 20  # to which a batch may grow to keep a group whole
_GROWTH = 1.5  # by which any batch may grow for that
_MIN_SHARED_VALUE_BYTES = 1024  # a larger duplicate shares its equal values with the first row
_CHARACTERS_PER_DECODE_STEP = 100  # of a prompt, which take about as long as one token of an answer
PREFIX_BLOCK = 64  # characters, about one block of an engine's prefix cache


def window_bytes(window_rows: int) -> int:
    """Return the byte limit of a window of so many rows."""
    return WINDOW_BYTES * max(window_rows, WINDOW_ROWS) // WINDOW_ROWS


def batch_limits(rows: int, row_bytes: int, replicas: int, batch_size: int, max_running: int) -> tuple[int, int, float]:
    """Return a BatchBuilder's `smallest`, the batches that a replica holds, and `fair`, for a job of known size.

    A replica holds twice what its engine can run, but the first to start must leave enough for the others.
    """
    if replicas == 1:
        return _SINGLE_REPLICA_BATCH_ROWS, BATCHES_PER_REPLICA, math.inf
    wanted = max(batch_size, 2 * max_running // BATCHES_PER_REPLICA)
    smallest = max(1, min(wanted, rows // (4 * replicas), _BATCH_BYTES // max(1, row_bytes)))
    rows_per_replica = rows / (replicas * _GROWTH)
    batches_each = min(BATCHES_PER_REPLICA, math.ceil(rows_per_replica / smallest))
    return smallest, batches_each, rows_per_replica / batches_each


def prompt_text(request: Request | None) -> str:
    """Return a request as one text, for comparing prefixes.

    Two of these share a prefix where the rendered prompts do, so no tokenizer is needed.
    """
    if request is None:
        return ""
    # Rows of two adapters share nothing, and an engine holds only a few adapters at a time. The hash fills a block.
    text = "" if request.adapter is None else hashlib.sha256(ascii(request.adapter).encode()).hexdigest()
    if request.messages is None:
        return text + (request.prompt or "".join(map(_text_of, request.inputs or ())))
    text += repr(request.template_kwargs["tools"]) if "tools" in request.template_kwargs else ""  # which come first
    for message in request.messages:
        content = message.get("content")
        content_text = content if isinstance(content, str) else "".join(map(_text_of, content or ()))
        text += f"{message['role']}\0{content_text}\0"
    return text


def size_with_prompt(item: Item) -> int:
    return max(item.size, len(prompt_text(item.request)))


def _text_of(part: object) -> str:
    """Return the text of a message's part, or of an input to embed or classify.

    An image counts as its address or its bytes.
    """
    if isinstance(part, dict):
        image = part.get("image_url")
        part = image.get("url") if isinstance(image, dict) else part.get("text") or part.get("image")
    if isinstance(part, bytes):
        return part.decode("latin-1")
    return part if isinstance(part, str) else ""


@dataclass(frozen=True)
class BatchBuilder:
    """Deduplicates and orders each window of rows, and splits it into batches for the replicas."""

    order: str = "window"
    ask_once: bool = True
    window_rows: int = WINDOW_ROWS
    replicas: int = 1
    smallest: int = 32  # rows to aim for in a batch
    largest: int = MAX_BATCH_ROWS
    fair: float = math.inf  # the most rows, merged ones too, to aim for if there are to be batches for all replicas
    rows: int | None = None  # of the whole job, which a dataset does not tell

    @property
    def sorts_everything(self) -> bool:
        return self.order == "global"

    @property
    def needs_windows(self) -> bool:
        return self.order != "input" or self.ask_once

    def rows_left_at(self, block_rows: int) -> int:
        """Estimate the rows that are left, for a block whose position is unknown.

        After a full window there are likely to be more.
        """
        if self.rows is None:
            return block_rows * (4 if block_rows >= self.window_rows else 1)
        return max(block_rows, self.rows // 2)

    def batches(self, items: Iterable[Item], rows_left: int, window_rows: int = 0) -> Iterator[list[Item]]:
        """Yield the items in batches. `rows_left` counts these rows and all later ones."""
        limit = (window_rows or self.window_rows) if self.needs_windows else MAX_BATCH_ROWS
        for window, texts in _windows(items, limit):
            rows_left -= len(window)
            asked, shared = self._arranged(window, texts)
            yield from self._split(asked, shared, len(asked) / len(window), max(0, rows_left))

    def _split(
        self, asked: list[Item], shared: list[int], asked_fraction: float, later_rows: int
    ) -> Iterator[list[Item]]:
        """Split a window's ordered rows into batches, at the points where they share the least."""
        sizes = list(itertools.accumulate(map(_size_with_duplicates, asked), initial=0))
        shared.append(min(shared[1:], default=0))  # the window's end splits only what all rows share
        later = int(later_rows * asked_fraction)
        one_for_each_replica = (len(asked) + later) / self.replicas
        smallest = max(1, math.ceil(min(self.smallest, self.fair * asked_fraction, one_for_each_replica)))
        start = 0
        while start < len(asked):
            # Large batches cost Ray less, and keep groups whole. They shrink, so that replicas finish together.
            even_split = (later + len(asked) - start) // (BATCHES_PER_REPLICA * self.replicas)
            wanted = max(smallest, min(even_split // 4, self.largest))
            target = min(wanted, _rows_that_fit(sizes, start, _BATCH_BYTES))
            allowed = max(int(target * _GROWTH), min(even_split, MAX_BATCH_ROWS))
            max_rows = min(allowed, _rows_that_fit(sizes, start, _GROUP_BYTES))
            longer = range(start + target, start + max_rows + 1)
            shorter = range(start + target, start + target // 2, -1)
            end = _best_end(itertools.chain(longer, shorter), shared)
            yield asked[start:end]
            start = end

    def _arranged(self, window: list[Item], texts: list[str]) -> tuple[list[Item], list[int]]:
        """The rows to ask, in order, and how many characters each shares with the one before it."""
        if self.ask_once and len(set(texts)) < len(texts):
            window, texts = _deduplicated(window, texts)
        if self.order == "input":
            return window, [0] * len(window)
        if next((item.request.inputs for item in window if item.request), None):
            # An encoder shares no prefix, and pays for padding.
            order = sorted(range(len(texts)), key=lambda index: -len(texts[index]))
            shared = [0] * len(texts)
        else:
            order, shared = _grouped(texts, _long_ones_first(window, texts))
        return [window[index] for index in order], shared


def _windows(items: Iterable[Item], max_rows: int) -> Iterator[tuple[list[Item], list[str]]]:
    """Yield the items in windows, each with the texts of its prompts."""
    texts: list[str] = []

    def weigh(item: Item) -> int:
        texts.append(text := prompt_text(item.request))
        item.size = max(item.size, len(text))  # a template or a hook may make a long prompt of a short row
        return item.size

    for window in chunked(items, weigh, window_bytes(max_rows), max_rows):
        yield window, texts
        texts = []


def _size_with_duplicates(item: Item) -> int:
    return item.size + sum(duplicate.size for duplicate in item.duplicates) if item.duplicates else item.size


def _rows_that_fit(sizes: list[int], start: int, max_bytes: int) -> int:
    """How many rows from `start` on fit, and at least one. `sizes` are running totals."""
    return max(1, bisect.bisect_right(sizes, sizes[start] + max_bytes) - 1 - start)


def _deduplicated(window: list[Item], texts: list[str]) -> tuple[list[Item], list[str]]:
    """Return the first row of each deterministic request, with the others as its duplicates, and their texts."""
    counts = Counter(texts)
    alike: dict[str | int, list[int]] = defaultdict(list)
    for index, (item, text) in enumerate(zip(window, texts, strict=True)):
        same = identity(item.request) if counts[text] > 1 and item.request else None
        alike[same or index].append(index)
    for first, *others in (each for each in alike.values() if len(each) > 1):
        window[first].duplicates = [window[index] for index in others]
        for duplicate in window[first].duplicates:
            duplicate.request = None
            if duplicate.size > _MIN_SHARED_VALUE_BYTES:
                _share_values(duplicate, window[first])
    return [window[each[0]] for each in alike.values()], [texts[each[0]] for each in alike.values()]


def _share_values(duplicate: Item, first: Item) -> None:
    """Make a duplicate's equal values the first row's own objects, which pickle then sends once."""
    for own, other in ((duplicate.row, first.row), (duplicate.hook_keys or {}, first.hook_keys or {})):
        for name, value in own.items():
            if isinstance(value, str | bytes) and value == other.get(name):
                own[name] = other[name]


def identity(request: Request) -> str | None:
    """Return a text that is equal for requests that must get the same answer, or None for a sampled one."""
    if not sampling.is_deterministic(request):
        return None
    is_greedy = sampling.is_greedy(request)
    settings = sorted(each for each in request.sampling.items() if not (is_greedy and each[0] == "seed"))
    return repr((request.messages, request.prompt, settings, request.template_kwargs, request.inputs, request.adapter))


def _long_ones_first(window: list[Item], texts: list[str]) -> list[int]:
    """Return the rows' indices, beginning with those that may take over twice the median time.

    At the end, those would leave the engine nearly empty.
    """
    limits = [(item.request.sampling.get("max_tokens") or 0) if item.request else 0 for item in window]
    times = np.array(limits, float) + np.fromiter(map(len, texts), float, len(texts)) / _CHARACTERS_PER_DECODE_STEP
    is_long = times > 2 * max(1, np.median(times))
    return list(np.argsort(-times * is_long, kind="stable").tolist())


def _grouped(texts: list[str], first_to_last: list[int]) -> tuple[list[int], list[int]]:
    """A walk over the tree of prefixes, and how many characters each row shares with the one before it.

    Branches come in the order of their first rows, so rows that share nothing keep the given order.
    """
    order = []
    shared = []
    pending = [(first_to_last, 0, 0)]
    while pending:
        members, depth, with_previous = pending.pop()
        blocks = [texts[index][depth : depth + PREFIX_BLOCK] for index in members]
        if len(set(blocks)) == len(blocks):
            order += members
            shared += [with_previous, *[depth] * (len(members) - 1)]
            continue
        branches: dict[str | int, list[int]] = defaultdict(list)
        for index, block in zip(members, blocks, strict=True):
            branches[block if len(block) == PREFIX_BLOCK else index].append(index)
        first, *others = branches.values()
        pending += [(branch, depth + PREFIX_BLOCK, depth) for branch in reversed(others)]
        pending.append((first, depth + PREFIX_BLOCK, with_previous))
    return order, shared


def _best_end(ends: Iterator[int], shared: list[int]) -> int:
    """Return the batch end that splits the shortest prefix. A gain of one block is not worth a larger batch."""
    best = next(ends)
    for end in ends:
        if shared[best] <= shared[-1] + PREFIX_BLOCK:
            break
        if shared[end] < shared[best] - PREFIX_BLOCK:
            best = end
    return best
