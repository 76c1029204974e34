"""`where`, `limit` and `sample`. The chosen rows are numbered anew, so that all later steps see a smaller input."""

import dataclasses
import hashlib
import itertools
import random
from collections.abc import Callable, Collection, Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from raybatch.column_types import to_json
from raybatch.errors import NoRows
from raybatch.inputs import source as inputs
from raybatch.inputs.files import InputFile
from raybatch.inputs.formats import Offsets, Piece
from raybatch.inputs.source import Source

_FIRST_ROWS, _FIRST_ROWS_FOR_WHERE = 100, 10_000  # that show the columns, however low the limit
_GROWTH = 8

_Choice = tuple[Piece, Offsets]


def select(source: Source, where: str | None, sample: int | None) -> Source:
    if where:
        source = _narrowed(source, _matching(source, where), where)
    if sample and sample < source.rows:
        source = _narrowed(source, _spread(source, sample))
    return source


def first_rows(files: list[InputFile], wanted: Collection[str], where: str | None, limit: int) -> Source:
    """This reads no more of the files than it takes, and so it is the rows that identify the input."""
    most = max(limit, _FIRST_ROWS_FOR_WHERE if where else _FIRST_ROWS)
    while True:
        head = inputs.scan_head(files, wanted, most)
        everything = ((piece, piece.offsets) for piece in head.pieces)
        chosen = list(_up_to(limit, _matching(head, where, limit) if where else everything))
        if head.rows < most or sum(len(offsets) for _, offsets in chosen) == limit:
            break
        most = head.rows * _GROWTH
    source, digest = _narrowed(head, chosen, where), hashlib.sha256()
    for piece in source.pieces:
        file = source.files[piece.file]
        with inputs.refusing_to_read(file):
            for item in inputs.read(file, piece):
                digest.update(to_json([file.name, file.digest] if file.kind.is_one_image else item.row))
    return dataclasses.replace(source, files=source.files[: source.pieces[-1].file + 1], digest=digest.hexdigest())


def only(source: Source, is_wanted: Callable[[Offsets], NDArray[np.bool_]]) -> Source:
    """`is_wanted` takes positions, and must want at least one."""
    return _narrowed(
        source, ((each, each.offsets[is_wanted(each.position + np.arange(each.rows))]) for each in source.pieces)
    )


def origins(pieces: list[Piece]) -> Offsets:
    """For each chosen row, its place in the whole input."""
    places = ((each.origin if each.chosen else each.position) + each.offsets for each in pieces)
    return np.concatenate([np.arange(0), *places])


def _matching(source: Source, where: str, most: int | None = None) -> Iterator[_Choice]:
    from raybatch.inputs.condition import Condition  # DuckDB is needed only for this

    condition = Condition(where, source.schema, source.unmarked_texts)
    for piece in source.pieces:
        with inputs.refusing_to_read(file := source.files[piece.file]):
            items = itertools.islice(condition.kept(inputs.read(file, piece)), most)
            kept = np.fromiter((item.position for item in items), np.int64)
        yield piece, kept - piece.position


def _up_to(limit: int, choices: Iterable[_Choice]) -> Iterator[_Choice]:
    for piece, offsets in choices:
        yield piece, offsets[:limit]
        if (limit := limit - len(offsets)) <= 0:
            return


def _spread(source: Source, count: int) -> Iterator[_Choice]:
    """One row from each of `count` equal stretches. A fixed step could fall in with a pattern of the input."""
    chance, edges = random.Random(0), (index * source.rows // count for index in range(count + 1))
    places = (low + int(chance.random() * (high - low)) for low, high in itertools.pairwise(edges))
    chosen = np.fromiter(places, np.int64, count)
    for piece in source.pieces:
        start, stop = chosen.searchsorted([piece.position, piece.position + piece.rows])
        yield piece, piece.offsets[chosen[start:stop] - piece.position]


def _narrowed(source: Source, choices: Iterable[_Choice], where: str | None = None) -> Source:
    pieces, position = [], 0
    for piece, offsets in choices:
        if len(offsets):
            pieces.append(piece.narrowed(offsets, position))
            position += len(offsets)
    if not pieces:
        raise NoRows(f"where ({where:.200}) matches none of the input's {source.rows:,} rows.", source.schema)
    return dataclasses.replace(source, pieces=pieces)
