"""The input as a whole: scanned once for its rows and types, then read piece by piece."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import pyarrow as pa

from raybatch.column_types import field_of, merge_fields, storable
from raybatch.errors import Refused, refusing
from raybatch.inputs.files import InputFile, find_files
from raybatch.inputs.formats import MAX_COLUMNS, SCAN_BYTES, FileStats, Piece, too_many_columns
from raybatch.inputs.steady import InputChanged
from raybatch.records import Item, Row, weight

_Made = TypeVar("_Made")
Scan = Callable[[], FileStats]
ScanRunner = Callable[[list[Scan]], list[FileStats]]


@dataclass
class Source:
    files: list[InputFile]
    pieces: list[Piece]
    schema: pa.Schema

    @property
    def rows(self) -> int:
        return self.pieces[-1].position + self.pieces[-1].rows

    @property
    def unmarked_texts(self) -> set[str]:
        """Binary columns that hold text."""
        return {name for file in self.files for name in file.dialect.get("texts", ())}


def in_threads(work: Iterable[Callable[[], _Made]], threads: int = 16) -> list[_Made]:
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(lambda call: call(), work))


def files_of(source: str) -> list[InputFile]:
    files = find_files(source)
    in_threads(partial(_refusing(file)(file.kind.inspect), file) for file in files if file.kind.inspect)
    return files


def placed_rows(file: InputFile, most_lines: int | None = None) -> Iterator[tuple[str, Row]]:
    with _refusing(file):
        yield from file.kind.placed_rows(file, most_lines)


def scan(files: list[InputFile], wanted: Collection[str], run: ScanRunner = in_threads) -> Source:
    """Hash every file, and scan those very bytes. `run` may spread the scans over processes."""
    for file, digest in zip(files, in_threads(partial(digest_of, file) for file in files), strict=True):
        file.digest = digest
    ranges = [(index, start) for index, file in enumerate(files) for start in _range_starts(file)]
    stats = run([partial(_scan_range, files[index], start, wanted) for index, start in ranges])

    whole, fields = FileStats(), dict[str, pa.Field]()
    position = lines = 0
    for (index, start), found in zip(ranges, stats, strict=True):
        lines = lines if start else 0
        files[index].dialect = found.dialect
        for piece in filter(lambda piece: piece.rows, found.pieces):
            whole.pieces.append(dataclasses.replace(piece, file=index, position=position, line=lines + piece.line))
            position += piece.rows
        lines += found.lines
        whole.bad_rows += found.bad_rows
        for name, shape in (dict.fromkeys(files[index].partition, "string") | found.shapes).items():
            if found.schema is None or name not in found.schema.names:
                whole.add_shape(name, shape)
        for field in found.schema if found.schema and any(piece.rows for piece in found.pieces) else ():
            fields[field.name] = merge_fields(fields.get(field.name, field), field)
    for name, shape in whole.shapes.items():
        field = field_of(name, shape)
        fields[name] = merge_fields(fields.get(name, field), field)

    if len(fields) > MAX_COLUMNS:
        raise too_many_columns()
    if not position:
        raise Refused(f"The input has no rows: {files[0].url}{' and the other files' if files[1:] else ''}.")
    if whole.bad_rows == position:
        first = whole.pieces[0]
        raise Refused(f"No row of the input can be read. {next(read(files[first.file], first)).error}")
    return Source(files, whole.pieces, pa.schema(field.with_type(storable(field.type)) for field in fields.values()))


def read(file: InputFile, piece: Piece) -> Iterator[Item]:
    """Exactly the rows that the scan found in this piece."""
    count = 0
    for item in itertools.islice(file.kind.read(file, piece), piece.rows):
        for name, value in file.partition.items():
            if name not in item.row:
                item.row[name], item.line = value, None
        item.size = item.size or weight(item.row)
        count += 1
        yield item
    if count < piece.rows:
        raise InputChanged(file.url)


def rows_of(source: Source) -> Iterator[Item]:
    return (item for piece in source.pieces for item in read(source.files[piece.file], piece))


def digest_of(file: InputFile) -> str:
    with _refusing(file):
        return file.read_digest()


def _range_starts(file: InputFile) -> range:
    splittable = file.kind.is_splittable and not file.codec
    return range(0, max(1, file.size), SCAN_BYTES if splittable else max(1, file.size))


def _scan_range(file: InputFile, start: int, wanted: Collection[str]) -> FileStats:
    with _refusing(file):
        return file.kind.scan(file, wanted, start)


@contextmanager
def _refusing(file: InputFile) -> Iterator[None]:
    with refusing(f"Cannot read {file.url}"):
        try:
            yield
        except InputChanged:
            message = f"The input changed while it was being read: {file.url}. Run again once it is whole."
            raise Refused(message) from None
