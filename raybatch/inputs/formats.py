"""Defines what an input format provides, and the splits into which it divides a file. registry.py names each format."""

import base64
import itertools
import zlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from pkgutil import resolve_name
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raybatch import registry
from raybatch.column_types import Shape, merge, shape_of, shape_of_all
from raybatch.datatypes import Fields, Item, Row
from raybatch.errors import Refused

if TYPE_CHECKING:
    from raybatch.inputs.files import InputFile
    from raybatch.inputs.passthrough import Projection

MAX_LINE_BYTES = 64 << 20
MAX_COLUMNS = 10_000
SCAN_BYTES = 64 << 20
# A split ends at either limit, where its format lets it end.
SPLIT_ROWS = 10_000
SPLIT_BYTES = 32 << 20

Offsets = NDArray[np.int64]  # of rows, ascending


def stored_as(**keys: str) -> Fields:
    """Return the pydantic config that stores these fields of a dataclass under other keys, as run records hold them."""
    return {"alias_generator": lambda name: keys.get(name, name), "populate_by_name": True}


@dataclass
class Split:
    """A range of one file that a worker can read on its own. Run records store it."""

    __pydantic_config__: ClassVar[Fields] = stored_as(selected="chosen")

    start: int  # a byte offset in JSONL, a row group in Parquet, either in Arrow
    rows: int = 0
    size: int = 0  # in bytes, once decompressed; in Parquet the rows may be far larger once decoded
    line: int = 0  # how many lines, or stored rows, come before it
    file: int = 0  # its file's index in the source
    position: int = 0  # of its first row
    # Where only some of its rows are wanted: a compressed bitmap of them, and its position in the whole input.
    selected: str = ""
    origin: int = 0

    @property
    def offsets(self) -> Offsets:
        """The offsets of its selected rows, among all the rows that lie in it."""
        if not self.selected:
            return np.arange(self.rows)
        return np.flatnonzero(np.unpackbits(np.frombuffer(zlib.decompress(base64.b64decode(self.selected)), np.uint8)))

    def with_only(self, offsets: Offsets, position: int) -> "Split":
        """Return the split with only the rows at these offsets, numbered from `position`."""
        bits = np.zeros(offsets[-1] + 1, bool)
        bits[offsets] = True
        selected = base64.b64encode(zlib.compress(np.packbits(bits).tobytes())).decode()
        size = self.size * len(offsets) // self.rows
        origin = self.origin if self.selected else self.position
        return replace(self, rows=len(offsets), size=size, position=position, selected=selected, origin=origin)


@dataclass
class FileStats:
    """What one pass over a file, or over a range of its bytes, found."""

    splits: list[Split] = field(default_factory=list)
    lines: int = 0
    bad_rows: int = 0
    shapes: dict[str, Shape] = field(default_factory=dict)
    schema: pa.Schema | None = None
    dialect: Fields = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)  # for the driver to give, since a worker may have scanned

    def add_row(self, row: Row) -> None:
        """Merge the shapes of a row's values into those of the columns."""
        for name, value in row.items():
            if (shape := shape_of(value)) != self.shapes.get(name):
                self.add_shape(name, shape)

    def add_rows(self, rows: list[Row]) -> None:
        """Add many rows, column by column where they have the same keys, which is several times as fast."""
        for names, alike in itertools.groupby(rows, tuple):
            for name, values in zip(names, zip(*map(dict.values, alike), strict=True), strict=True):
                self.add_shape(name, shape_of_all(values))

    def add_shape(self, name: str, shape: Shape) -> None:
        known = self.shapes.get(name)
        if known is None and len(self.shapes) >= MAX_COLUMNS:
            raise too_many_columns()
        if known != shape:
            self.shapes[name] = merge(known or "null", shape)


@dataclass(frozen=True)
class InputFormat:
    """The functions that scan and read one file format, and what the rest of a run needs to know about it."""

    suffixes: tuple[str, ...]
    # Counts the rows and finds the columns. It also gets the columns that the job reads, and a range's first byte.
    # It may stop at the file's `max_rows`, and must not stop before them at the end of a range.
    scan: "Callable[[InputFile, Collection[str], int], FileStats]"
    read: "Callable[[InputFile, Split], Iterator[Item]]"  # a split's rows, numbered from its position
    inspect: "Callable[[InputFile], None] | None" = None  # may refuse a file by its first bytes, or change its format
    # Where a row may be an OpenAI batch line: the readable rows and their locations, in so many lines or all.
    located_rows: "Callable[[InputFile, int | None], Iterator[tuple[str, Row]]]" = lambda file, max_lines: iter(())
    # As `read`, for a format that is in Arrow already and can leave some columns there.
    # Both functions of such a format give only a split's selected rows.
    read_projected: "Callable[[InputFile, Split, Projection], Iterator[Item]] | None" = None
    # For a format that is in Arrow already: all the rows of neighbouring splits, with those of these columns it has.
    read_columns: "Callable[[InputFile, list[Split], Collection[str]], Iterator[pa.RecordBatch]] | None" = None
    is_splittable: bool = False  # whether each SCAN_BYTES of it are scanned on their own
    is_slow_to_scan: bool = True
    is_one_row: bool = False  # and so even an empty file counts
    is_one_image: bool = False  # which an engine opens by itself
    is_parsed: bool = False  # whether its one row takes a parser, which documents.with_texts runs ahead
    may_be_compressed: bool = True  # as .gz or .zst
    rank: int = 0  # formats of one rank are read together. A folder with several ranks needs --input-format
    options: tuple[str, ...] = ()  # fields of the job, which it finds in a file's dialect

    @property
    def is_known_by_its_hash(self) -> bool:
        """Whether the file's hash stands for its row, whose values would say too little or take too long."""
        return self.is_one_image or self.is_parsed


@cache
def by_name() -> dict[str, InputFormat]:
    """Return every format, by the name that stored runs hold."""
    return {name: resolve_name(path) for name, path in registry.FORMATS.items()}


@cache
def by_suffix() -> dict[str, str]:
    """Return the name of the format that each file suffix stands for."""
    return {suffix: name for name, kind in by_name().items() for suffix in kind.suffixes}


def too_many_columns() -> Refused:
    return Refused(f"The input has more than the limit of {MAX_COLUMNS:,} columns.")


def line_too_long(file: "InputFile", location: str) -> Refused:
    return Refused(f"{file.url}, {location}: the line is longer than the limit of {MAX_LINE_BYTES >> 20} MiB.")
