"""One JSON array of objects, in the place of JSON lines. It is parsed whole."""

import json
import threading
from collections.abc import Iterator
from typing import Any

from raybatch.column_types import MAX_NESTING, shape_of
from raybatch.errors import Refused, RowError
from raybatch.inputs import jsonl
from raybatch.inputs.files import InputFile
from raybatch.inputs.pieces import Piece, Survey
from raybatch.records import Item, weight

MAX_BYTES = 64 << 20

_parsing = threading.Lock()  # an array takes ten times its size, and threads would parse no faster


def survey(file: InputFile) -> Survey:
    data = _bytes(file)
    with _parsing:
        elements = _elements(file, data)
        found = Survey(pieces=[Piece(0, len(elements), len(data))])
        for item in _items(file, elements, 0):
            found.bad_rows += item.error is not None
            for name, value in item.row.items():
                found.add_shape(name, shape_of(value))
        del elements
    return found


def read(file: InputFile, piece: Piece) -> Iterator[Item]:
    return _items(file, _elements(file, _bytes(file)), piece.position)


def _items(file: InputFile, elements: list[Any], position: int) -> Iterator[Item]:
    for index, element in enumerate(elements):
        try:
            yield Item(position + index, jsonl.checked(element), size=weight(element))
        except RowError as error:
            yield Item(position + index, {}, error=f"{file.name}, element {index + 1} cannot be read: {error}.")


def _bytes(file: InputFile) -> bytes:
    with file.open() as stream:
        data = stream.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise Refused(f"{file.url} is one JSON array past the limit of {MAX_BYTES >> 20} MiB. Save it as JSON lines.")
    return data


def _elements(file: InputFile, data: bytes) -> list[Any]:
    try:
        return list(json.loads(data))
    except RecursionError:
        raise Refused(f"{file.url} is nested deeper than the limit of {MAX_NESTING} levels.") from None
    except ValueError as error:
        raise Refused(f"{file.url} begins as one JSON array, and is not valid JSON: {error}.") from None
