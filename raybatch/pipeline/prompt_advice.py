"""Estimates what a prompt would save with a shared value at its front, where a prefix cache can reuse it."""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress

from raybatch.datatypes import Item, chunked
from raybatch.errors import RowError
from raybatch.pipeline.ordering import PREFIX_BLOCK, WINDOW_BYTES, prompt_text, size_with_prompt
from raybatch.request.template import Template, find_column
from raybatch.tasks import Task

MIN_SAVING = 0.2  # of the prompt tokens
_FIXED = ""  # stands for the template's own text, among its columns
_MAX_CANDIDATES = 8
_Parts = list[tuple[str | None, str]]  # a prompt's segments, each with its column. None for one that stays in front


def is_possible(task: Task) -> bool:
    """True if the task has a text template on which advice can be given."""
    return bool(task.template and not task.image_column)


def first_window(prepared: Iterable[Item], max_rows: int) -> list[Item]:
    """Return the first window of prepared rows, as they would be ordered together."""
    return next(chunked(prepared, size_with_prompt, WINDOW_BYTES, max_rows), [])


def on_the_order(task: Task, window: Iterable[Item]) -> str | None:
    """Return advice on what to move to the prompt's front, or None if that would save little.

    `window` has prepared rows that are ordered together. Characters stand for tokens, so that no tokenizer is needed.
    """
    template = task.template
    prompts = [parts for item in window if template and (parts := _parts(template, item))]
    texts = ["".join(text for _, text in parts) for parts in prompts]
    total = sum(map(len, texts))
    lengths = Counter[str]()
    for name, text in itertools.chain.from_iterable(prompts):
        if name is not None:
            lengths[name] += len(text)
    candidates = [name for name, _ in lengths.most_common(_MAX_CANDIDATES)]
    now = _reusable(texts)
    # No more than what moves, or one character that happens to fill a block would count as that block.
    gains = {
        name: min(lengths[name], _reusable([_with_column_first(each, name) for each in prompts]) - now)
        for name in candidates
    }
    best = max(gains, key=gains.__getitem__, default=None)
    if best is None or (saved := gains[best] / total) < MIN_SAVING:
        return None
    what = "the template's fixed text" if best == _FIXED else f"{{{{ {best} }}}}"
    return (
        f"Moving {what} to the front of the prompt would save about {saved:.0%} of the prompt tokens, "
        "on an engine with a prefix cache."
    )


def _parts(template: Template, item: Item) -> _Parts | None:
    """Split a row's prompt into the template's fixed text and its columns' values."""
    if not (request := item.request) or request.inputs:
        return None
    own = request.messages[-1]["content"] if request.messages else request.prompt
    row = item.row | (item.hook_keys or {})
    whole = prompt_text(request)
    with suppress(RowError):
        if isinstance(own, str) and (at := whole.rfind(own)) >= 0:
            columns = {name: str(row.get(find_column(name, row) or "")) for name in sorted(template.variables)}
            parts: _Parts = [(None, whole[:at])]
            for value in filter(None, template.values(row)):
                if (start := whole.find(value, at)) >= 0:
                    parts += [(_FIXED if parts[1:] else None, whole[at:start]), (_source_column(value, columns), value)]
                    at = start + len(value)
            return [*parts, (_FIXED, whole[at:])]
    return None


def _source_column(value: str, columns: dict[str, str]) -> str:
    """Return the column that a value was printed from, also through a filter or a key."""
    start = value.strip()[:PREFIX_BLOCK].partition("\n")[0]
    alike = (name for name, text in columns.items() if start in text)
    longest = max(columns, key=lambda name: len(columns[name]), default=_FIXED)
    return min(alike, key=lambda name: abs(len(columns[name]) - len(value)), default=longest)


def _with_column_first(parts: _Parts, name: str) -> str:
    return "".join(text for _, text in sorted(parts, key=lambda part: (part[0] is not None, part[0] != name)))


def _reusable(texts: list[str]) -> int:
    """The characters, in whole blocks, with which a text begins as another does."""

    def shared(first: str, second: str) -> int:
        ends = range(PREFIX_BLOCK, min(len(first), len(second)) + 1, PREFIX_BLOCK)
        return PREFIX_BLOCK * bisect.bisect(ends, False, key=lambda end: not first.startswith(second[:end]))

    return sum(itertools.starmap(shared, itertools.pairwise(sorted(texts))))
