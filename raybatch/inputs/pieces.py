"""A piece is a stretch of one file that a worker can read on its own."""

from dataclasses import dataclass, field

import pyarrow as pa

from raybatch.column_types import Shape, merge
from raybatch.errors import Refused
from raybatch.inputs.files import InputFile

PIECE_ROWS = 10_000
PIECE_BYTES = 32 << 20
MAX_LINE_BYTES = 64 << 20
MAX_COLUMNS = 10_000


@dataclass
class Piece:
    start: int  # a byte offset in JSONL, a row group in Parquet
    rows: int = 0
    size: int = 0  # in bytes, once decompressed; in Parquet the rows may be far larger once decoded
    line: int = 0  # how many lines come before it
    file: int = 0
    position: int = 0


@dataclass
class Survey:
    """What one pass over a file, or over a range of its bytes, found."""

    pieces: list[Piece] = field(default_factory=list)
    lines: int = 0
    bad_rows: int = 0
    shapes: dict[str, Shape] = field(default_factory=dict)
    schema: pa.Schema | None = None
    dialect: dict[str, object] = field(default_factory=dict)

    def add_shape(self, name: str, shape: Shape) -> None:
        known = self.shapes.get(name)
        if known is None and len(self.shapes) >= MAX_COLUMNS:
            raise too_many_columns()
        if known != shape:
            self.shapes[name] = merge(known or "null", shape)


def too_many_columns() -> Refused:
    return Refused(f"The input has more than the limit of {MAX_COLUMNS:,} columns.")


def line_too_long(file: InputFile, place: str) -> Refused:
    return Refused(f"{file.url}, {place}: the line is longer than the limit of {MAX_LINE_BYTES >> 20} MiB.")
