"""One JSON array of objects, in the place of JSON lines. It is parsed whole."""

import json
import threading
from collections.abc import Collection, Iterator

from raybatch.column_types import MAX_NESTING
from raybatch.errors import Refused, RowError
from raybatch.inputs import jsonl
from raybatch.inputs.files import InputFile
from raybatch.inputs.formats import FileStats, Format, Piece
from raybatch.records import Item, Row

MAX_BYTES = 64 << 20

_parsing = threading.Lock()  # an array takes ten times its size, and threads would parse no faster


def scan(file: InputFile, wanted: Collection[str], start: int) -> FileStats:
    data = _bytes(file)
    with _parsing:
        elements = _elements(file, data)
        found = FileStats(pieces=[Piece(0, len(elements), len(data))])
        for item in _items(file, elements, 0):
            found.bad_rows += item.error is not None
            found.add_row(item.row)
        del elements
    return found


def read(file: InputFile, piece: Piece) -> Iterator[Item]:
    return _items(file, _elements(file, _bytes(file)), piece.position)


def _items(file: InputFile, elements: list[object], position: int) -> Iterator[Item]:
    for index, element in enumerate(elements):
        try:
            yield Item(position + index, jsonl.checked(element))
        except RowError as error:
            yield Item(position + index, {}, error=f"{file.name}, element {index + 1} cannot be read: {error}.")


def _bytes(file: InputFile) -> bytes:
    with file.open() as stream:
        data = stream.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise Refused(f"{file.url} is one JSON array past the limit of {MAX_BYTES >> 20} MiB. Save it as JSON lines.")
    return data


def _elements(file: InputFile, data: bytes) -> list[object]:
    try:
        return list(json.loads(data))
    except RecursionError:
        raise Refused(f"{file.url} is nested deeper than the limit of {MAX_NESTING} levels.") from None
    except ValueError as error:
        raise Refused(f"{file.url} begins as one JSON array, and is not valid JSON: {error}.") from None


def _placed_rows(file: InputFile, most_lines: int | None) -> Iterator[tuple[str, Row]]:
    return ((f"element {item.position + 1}", item.row) for item in read(file, Piece(0)))


FORMAT = Format((), scan, read, placed_rows=_placed_rows)  # jsonl.py finds such files among its own
