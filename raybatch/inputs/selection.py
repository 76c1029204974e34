"""Selects an input's rows by `where`, `limit` and `sample`.

The selected rows are numbered anew, so that the rest of a run just sees a smaller input.
"""

import dataclasses
import hashlib
import itertools
import os
import random
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import closing
from functools import partial
from operator import attrgetter

import numpy as np
import pyarrow as pa

from raybatch.column_types import is_json, storable, to_json
from raybatch.datatypes import Item, chunked, size_of_item
from raybatch.errors import NoRows
from raybatch.inputs import source as inputs
from raybatch.inputs.arrow_rows import RowConverter, is_always_readable, is_valid, without_dictionaries
from raybatch.inputs.documents import with_texts, without_texts
from raybatch.inputs.files import InputFile
from raybatch.inputs.formats import Offsets, Split
from raybatch.inputs.row_filter import Mask, RowFilter
from raybatch.inputs.source import Source

# That show the columns, however low the limit.
_FIRST_ROWS = 100
_FIRST_ROWS_FOR_WHERE = 10_000
_GROWTH = 8
# Each query costs DuckDB milliseconds, so it gets many rows at once, and fewer where those are Python objects.
_ARROW_CHUNK_ROWS = 250_000
_PYTHON_CHUNK_ROWS = 10_000
_CHUNK_BYTES = 32 << 20
# A task opens a database of its own, so it takes splits until it has this many rows, bytes or files.
_TASK_ROWS = 250_000
_TASK_BYTES = 64 << 20
_TASK_FILES = 64
_MAX_THREADS = 8

_Selected = tuple[Split, Offsets]
_parsing = threading.Lock()  # threads would parse no faster, and each would hold its own rows


def select(source: Source, where: str | None, sample: int | None, run: inputs.ScanRunner = inputs.in_threads) -> Source:
    """Return the source with only the rows that `where` keeps, and of those an even sample of `sample` rows.

    `run` may spread the splits over processes. It gets those of the formats that are parsed in Python.
    """
    if where:
        source = _with_only(source, _filter_in_parallel(source, where, run), where)
    if sample and sample < source.rows:
        source = _with_only(source, _stratified_sample(source, sample))
    return source


def first_rows(files: list[InputFile], wanted: Collection[str], where: str | None, limit: int) -> Source:
    """Return a source of the first `limit` rows that `where` keeps.

    This reads no more of the files than it takes, and so it is the rows that identify the input.
    """
    head_rows = max(limit, _FIRST_ROWS_FOR_WHERE if where else _FIRST_ROWS)
    while True:
        head = inputs.scan_head(files, wanted, head_rows)
        everything = ((split, split.offsets) for split in head.splits)
        selected = list(_up_to(limit, _filter_lazily(head, where, limit) if where else everything))
        if head.rows < head_rows or sum(len(offsets) for _, offsets in selected) == limit:
            break
        head_rows = head.rows * _GROWTH
    source = _with_only(head, selected, where)
    digest = hashlib.sha256()
    for split in source.splits:
        file = source.files[split.file]
        if file.kind.is_known_by_its_hash:
            digest.update(to_json([file.name, file.digest]))
            continue
        with inputs.refusing_to_read(file):
            for item in inputs.read(file, split):
                digest.update(to_json(item.row))
    return dataclasses.replace(source, files=source.files[: source.splits[-1].file + 1], digest=digest.hexdigest())


def select_positions(source: Source, is_wanted: Callable[[Offsets], Mask]) -> Source:
    """Return the source with only the rows whose positions `is_wanted` accepts. It must accept at least one."""
    return _with_only(
        source, ((each, each.offsets[is_wanted(each.position + np.arange(each.rows))]) for each in source.splits)
    )


def origins(splits: list[Split]) -> Offsets:
    """Return the position that each selected row has in the whole input."""
    positions = ((each.origin if each.selected else each.position) + each.offsets for each in splits)
    return np.concatenate([np.arange(0), *positions])


class _SplitFilter:
    """Applies `where` to the rows of an input's splits."""

    def __init__(self, schema: pa.Schema, where: str, texts: Collection[str]) -> None:
        self._row_filter = RowFilter(schema, where, texts=texts)
        self._named = self._row_filter.columns
        # A row with an unreadable value stays, to fail with its error. So the columns that may hold one are read too.
        self._names = {*self._named.names, *(field.name for field in schema if not is_always_readable(field.type))}

    def kept_masks(self, file: InputFile, splits: list[Split], chunk_rows: int) -> Iterator[Mask]:
        """Yield which rows of these splits of one file stay, chunk by chunk."""
        if not file.kind.read_columns:
            for split in splits:
                yield from self._kept_items(inputs.read(file, split))
            return
        json_names = file.dialect.get("json", ())
        for rows in inputs.read_columns(file, splits, self._names, chunk_rows, _CHUNK_BYTES):
            if (typed := _with_types_of(self._named, rows, json_names)) is not None:
                yield self._row_filter.apply(typed, np.zeros(len(rows), bool)).is_kept
            else:
                convert = RowConverter(rows.schema, [name for name in json_names if name in rows.column_names])
                yield from self._kept_items(convert.items(rows))

    def kept_documents(self, files: list[InputFile], splits: list[Split]) -> list[_Selected]:
        """Return which of these files of one row each stay. Only a condition on the text needs them parsed."""
        with closing(with_texts(files) if "text" in self._named.names else without_texts(files)) as ready:
            items = (item for file, split in zip(ready, splits, strict=True) for item in inputs.read(file, split))
            is_kept = np.concatenate(list(self._kept_items(items)))
        return [(split, np.flatnonzero([stays])) for split, stays in zip(splits, is_kept, strict=True)]

    def _kept_items(self, items: Iterable[Item]) -> Iterator[Mask]:
        for chunk in chunked(items, size_of_item, _CHUNK_BYTES, _PYTHON_CHUNK_ROWS):
            has_failed = np.array([bool(item.error) for item in chunk])
            yield self._row_filter.apply([item.row for item in chunk], has_failed).is_kept


def _filter_in_parallel(source: Source, where: str, run: inputs.ScanRunner) -> list[_Selected]:
    """Apply `where` to every split. Arrow and DuckDB release the GIL, so threads are enough for the Arrow formats."""
    make_filter = partial(_SplitFilter, source.schema, where, source.unmarked_texts)
    make_filter()  # refuses a bad expression before any file is read

    def tasks(task: Callable[..., list[_Selected]], splits: list[Split]) -> list[Callable[[], list[_Selected]]]:
        return [
            partial(task, make_filter, {split.file: source.files[split.file] for split in group}, group)
            for group in _task_groups(splits)
        ]

    in_arrow = [split for split in source.splits if source.files[split.file].kind.read_columns]
    in_python = [split for split in source.splits if not source.files[split.file].kind.read_columns]
    results = inputs.in_threads(tasks(_filter_task, in_arrow), min(_MAX_THREADS, os.cpu_count() or 1))
    if in_python:
        results += run(tasks(_parsing_filter_task, in_python))
    return sorted(itertools.chain.from_iterable(results), key=lambda selected: selected[0].position)


def _task_groups(splits: list[Split]) -> Iterator[list[Split]]:
    """Group neighbouring splits into tasks."""
    group: list[Split] = []
    rows = size = 0
    for split in splits:
        if group and (rows >= _TASK_ROWS or size >= _TASK_BYTES or split.file - group[0].file >= _TASK_FILES):
            yield group
            group = []
            rows = 0
            size = 0
        group.append(split)
        rows += split.rows
        size += split.size
    if group:
        yield group


def _filter_task(
    make_filter: Callable[[], _SplitFilter], files: dict[int, InputFile], splits: list[Split]
) -> list[_Selected]:
    """Return the offsets of the rows that stay in each of these splits."""
    split_filter = make_filter()
    if any(file.kind.is_parsed for file in files.values()):
        return split_filter.kept_documents([files[split.file] for split in splits], splits)
    selected = []
    for index, group in itertools.groupby(splits, attrgetter("file")):
        own = list(group)
        with inputs.refusing_to_read(files[index]):
            is_kept = np.concatenate(list(split_filter.kept_masks(files[index], own, _ARROW_CHUNK_ROWS)))
        masks = np.split(is_kept, np.cumsum([split.rows for split in own])[:-1])
        selected += [(split, np.flatnonzero(mask)) for split, mask in zip(own, masks, strict=True)]
    return selected


def _parsing_filter_task(
    make_filter: Callable[[], _SplitFilter], files: dict[int, InputFile], splits: list[Split]
) -> list[_Selected]:
    """Run `_filter_task` for a format that is parsed in Python, one such task at a time in each process."""
    with _parsing:
        return _filter_task(make_filter, files, splits)


def _filter_lazily(source: Source, where: str, limit: int) -> Iterator[_Selected]:
    """Apply `where` to one split after the other, and leave a split once `limit` of its rows have stayed."""
    split_filter = _SplitFilter(source.schema, where, source.unmarked_texts)
    if source.has_documents:
        for group in _task_groups(source.splits):
            yield from split_filter.kept_documents([source.files[split.file] for split in group], group)
        return
    for split in source.splits:
        masks = []
        kept = 0
        with inputs.refusing_to_read(file := source.files[split.file]):
            for mask in split_filter.kept_masks(file, [split], _PYTHON_CHUNK_ROWS):
                masks.append(mask)
                kept += int(mask.sum())
                if kept >= limit:
                    break
        yield split, np.flatnonzero(np.concatenate(masks))


def _with_types_of(columns: pa.Schema, rows: pa.Table, json_names: Collection[str]) -> pa.Table | None:
    """Return a file's columns with the types that they have in the whole input.

    Return None if a value cannot be read, or if a cast might change one. Such rows have to pass through Python.
    """
    if not is_valid(rows):
        return None
    arrays = []
    for field in columns:
        if field.name not in rows.column_names:
            arrays.append(pa.nulls(len(rows), field.type))
            continue
        stored, wanted = (without_dictionaries(storable(each)) for each in (rows[field.name].type, field.type))
        is_text = pa.types.is_binary(stored) and pa.types.is_string(wanted)
        if (stored != wanted and not is_text) or is_json(field) != (field.name in json_names):
            return None
        try:
            arrays.append(rows[field.name].cast(field.type))
        except pa.ArrowException:
            return None
    return pa.table(arrays, schema=columns)


def _up_to(limit: int, selected: Iterable[_Selected]) -> Iterator[_Selected]:
    for split, offsets in selected:
        yield split, offsets[:limit]
        if (limit := limit - len(offsets)) <= 0:
            return


def _stratified_sample(source: Source, count: int) -> Iterator[_Selected]:
    """Draw one row from each of `count` equal ranges. A fixed step could fall in with a pattern of the input."""
    generator = random.Random(0)
    edges = (index * source.rows // count for index in range(count + 1))
    drawn = (low + int(generator.random() * (high - low)) for low, high in itertools.pairwise(edges))
    positions = np.fromiter(drawn, np.int64, count)
    for split in source.splits:
        start, stop = positions.searchsorted([split.position, split.position + split.rows])
        yield split, split.offsets[positions[start:stop] - split.position]


def _with_only(source: Source, selected: Iterable[_Selected], where: str | None = None) -> Source:
    """Return the source with only the selected rows, numbered from 0."""
    splits = []
    position = 0
    for split, offsets in selected:
        if len(offsets):
            splits.append(split.with_only(offsets, position))
            position += len(offsets)
    if not splits:
        raise NoRows(f"where ({where:.200}) matches none of the input's {source.rows:,} rows.", source.schema)
    return dataclasses.replace(source, splits=splits)
