"""The input as a whole: scanned once for its rows and types, then read piece by piece."""

import codecs
import dataclasses
import itertools
import posixpath
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa

from raybatch.column_types import as_text, field_of, merge_fields, schema_from_text, schema_to_text, storable
from raybatch.errors import Refused, describe
from raybatch.inputs import json_array, jsonl, parquet, spreadsheet
from raybatch.inputs.files import InputFile, find_files
from raybatch.inputs.pieces import MAX_COLUMNS, Piece, Survey, too_many_columns
from raybatch.inputs.steady import InputChanged
from raybatch.records import Item, Row

SCAN_BYTES = 64 << 20
_HEAD_BYTES = 1 << 16
_BLANK = codecs.BOM_UTF8 + b" \t\r\n"

Scan = Callable[[], Survey]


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

    def to_record(self) -> dict[str, Any]:
        return {
            "files": [vars(file) for file in self.files],
            "pieces": [vars(piece) for piece in self.pieces],
            "schema": schema_to_text(self.schema),
        }

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Source":
        files = [InputFile(**file) for file in record["files"]]
        return cls(files, [Piece(**piece) for piece in record["pieces"]], schema_from_text(record["schema"]))


def in_threads(work: Iterable[Callable[[], Any]], threads: int = 16) -> list[Any]:
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(lambda call: call(), work))


def files_of(source: str) -> list[InputFile]:
    """A name does not tell JSON lines from one JSON array, or text from other bytes, so this looks into the files."""
    files = find_files(source)
    in_threads(partial(_refusing(file)(_look_into), file) for file in files if file.format in ("jsonl", "csv"))
    return files


def _look_into(file: InputFile) -> None:
    with file.open() as stream:
        head = stream.read(_HEAD_BYTES)
    # Text that is merely damaged has no NUL before its first row, and only its bad lines fail.
    before, nul, _ = head.partition(b"\0")
    if nul and not (
        _has_a_row(before) if file.format == "jsonl" else b"\n" in before and as_text(before) is not before
    ):
        advice = "Save it as 'CSV UTF-8'" if file.format == "csv" else "It is binary, or in another encoding"
        raise Refused(f"{file.url} is not UTF-8 text. {advice}.")
    if file.format == "jsonl" and head.lstrip(_BLANK)[:1] != b"{" and jsonl.is_one_array(file):
        file.format = "array"


def _has_a_row(head: bytes) -> bool:
    return any(line.lstrip(_BLANK).startswith(b'{"') for line in head.splitlines())


def placed_rows(file: InputFile, most_lines: int | None = None) -> Iterator[tuple[str, Row]]:
    """The rows of a JSON file that can be read, each with its place."""
    with _refusing(file):
        if file.format == "array":
            yield from ((f"element {item.position + 1}", item.row) for item in json_array.read(file, Piece(0)))
        elif file.format == "jsonl":
            yield from ((f"line {number}", row) for number, row in jsonl.numbered_rows(file, most_lines))


def scan(
    files: list[InputFile], wanted: Collection[str], run: Callable[[list[Scan]], list[Survey]] = in_threads
) -> Source:
    """Hash every file, and survey those very bytes. `run` may spread the surveys over processes."""
    for file, digest in zip(files, in_threads(partial(digest_of, file) for file in files), strict=True):
        file.digest = digest
    ranges = [(index, start) for index, file in enumerate(files) for start in _range_starts(file)]
    surveys = run([partial(_survey, files[index], start, wanted) for index, start in ranges])

    whole, fields = Survey(), dict[str, pa.Field]()
    position = lines = 0
    for (index, start), found in zip(ranges, surveys, strict=True):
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
    readers = {"jsonl": jsonl.read, "array": json_array.read, "parquet": parquet.read, "csv": spreadsheet.read}
    for item in itertools.islice(readers.get(file.format, _image_row)(file, piece), piece.rows):
        for name, value in file.partition.items():
            if name not in item.row:
                item.row[name], item.line = value, None
        count += 1
        yield item
    if count < piece.rows:
        raise InputChanged(file.url)


def _image_row(file: InputFile, piece: Piece) -> Iterator[Item]:
    """The folder of an image is often its class."""
    if file.digest and file.has_changed():
        raise InputChanged(file.url)
    yield Item(piece.position, {"name": file.name, "folder": posixpath.dirname(file.name), "image": file.url})


def rows_of(source: Source) -> Iterator[Item]:
    return (item for piece in source.pieces for item in read(source.files[piece.file], piece))


def digest_of(file: InputFile) -> str:
    with _refusing(file):
        return file.read_digest()


def _range_starts(file: InputFile) -> range:
    splittable = file.format == "jsonl" and not file.codec
    return range(0, max(1, file.size), SCAN_BYTES if splittable else max(1, file.size))


def _survey(file: InputFile, start: int, wanted: Collection[str]) -> Survey:
    surveys: dict[str, Scan] = {
        "jsonl": partial(jsonl.survey, file, start, None if file.codec else start + SCAN_BYTES),
        "array": partial(json_array.survey, file),
        "image": lambda: Survey(
            [Piece(0, 1, len(file.url))], shapes=dict.fromkeys(("name", "folder", "image"), "string")
        ),
        "parquet": partial(parquet.survey, file),
        "csv": partial(spreadsheet.survey, file, wanted),
    }
    with _refusing(file):
        return surveys[file.format]()


@contextmanager
def _refusing(file: InputFile) -> Iterator[None]:
    try:
        yield
    except Refused:
        raise
    except InputChanged:
        raise Refused(f"The input changed while it was being read: {file.url}. Run again once it is whole.") from None
    except Exception as error:
        raise Refused(f"Cannot read {file.url}: {describe(error)}") from None
