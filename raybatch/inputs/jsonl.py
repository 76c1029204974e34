"""Reads JSON lines, with one object on each line, and files that are one JSON array of objects."""

import codecs
import io
import itertools
import json
import math
import re
import threading
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from typing import IO, Any

from pydantic_core import from_json

from raybatch.column_types import MAX_NESTING, is_unicode, shape_of
from raybatch.datatypes import Item, Row
from raybatch.errors import Refused, RowError
from raybatch.inputs.files import InputFile
from raybatch.inputs.formats import (
    MAX_LINE_BYTES,
    SCAN_BYTES,
    SPLIT_BYTES,
    SPLIT_ROWS,
    FileStats,
    InputFormat,
    Split,
    line_too_long,
)

_HEAD_BYTES = 1 << 16
_LINE_CHUNK_BYTES = 1 << 14
_from_json = partial(from_json, cache_strings="keys")
_BLANK = codecs.BOM_UTF8 + b" \t\r\n"
_ROWS_PARTED_BY_CR = re.compile(rb"\}[ \t]*\r[ \t\r]*+\{")  # which no valid line holds

MAX_ARRAY_BYTES = 64 << 20

_parsing = threading.Lock()  # an array takes ten times its size, and threads would parse no faster


def _inspect(file: InputFile) -> None:
    """Look at a file's first bytes, since a name does not tell JSON lines from one array, or text from other bytes."""
    with file.open() as stream:
        head = stream.read(_HEAD_BYTES)
        rest_of_line_1 = stream.readline(MAX_LINE_BYTES) if b"\n" not in head else b""
    if _ROWS_PARTED_BY_CR.search(head + rest_of_line_1):
        file.dialect["ends_lines_in_cr"] = True
    # Text that is merely damaged has no NUL before its first row, and only its bad lines fail.
    before, nul, _ = head.partition(b"\0")
    if nul and not any(line.lstrip(_BLANK).startswith(b'{"') for line in before.splitlines()):
        line = before.count(b"\n") + 1
        raise Refused(f"{file.url} is not UTF-8 text: line {line} is binary, or in another encoding such as UTF-16.")
    if head.lstrip(_BLANK)[:1] != b"{" and _is_one_array(file):
        file.format = "array"


class _WithLineFeeds(io.RawIOBase):
    """A stream with a line feed for each lone carriage return. Every byte keeps its offset."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._stream.seekable()

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._stream.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(len(buffer))
        buffer[: len(data)] = data.replace(b"\r\n", b" \n").replace(b"\r", b"\n")
        return len(data)

    def close(self) -> None:
        self._stream.close()
        super().close()


def _open(file: InputFile) -> IO[bytes]:
    stream = file.open()
    return io.BufferedReader(_WithLineFeeds(stream)) if file.dialect.get("ends_lines_in_cr") else stream


def scan(file: InputFile, wanted: Collection[str], start: int) -> FileStats:
    """Count and type the lines that begin in a range of bytes."""
    found = FileStats()
    stop = math.inf if file.codec or file.max_rows else start + SCAN_BYTES
    split = None
    rows = 0
    max_rows = file.max_rows or math.inf

    def has_room(more_rows: int = 1, more_bytes: int = 1) -> bool:
        """Return whether the split can grow. A compressed file is one split, since nothing can seek in it."""
        if split is None or file.codec:
            return split is not None
        return split.rows + more_rows <= SPLIT_ROWS and split.size + more_bytes <= SPLIT_BYTES

    with _open(file) as stream:
        offset = start
        if start:
            stream.seek(start - 1)
            offset += len(stream.readline(MAX_LINE_BYTES + 1)) - 1
        for chunk in _line_chunks(stream):
            count = len(chunk)
            size = sum(map(len, chunk))
            is_wanted = offset + size <= stop and rows + count <= max_rows
            if split and is_wanted and has_room(count, size) and (parsed := _all_parsed(chunk)):
                found.add_rows(parsed)
                split.rows = split.rows + count
                split.size = split.size + size
                rows = rows + count
                offset = offset + size
                found.lines = found.lines + count
            else:
                for raw in chunk:
                    if offset >= stop or rows >= max_rows:
                        break
                    if len(raw) > MAX_LINE_BYTES:
                        raise line_too_long(file, f"byte {offset:,}" if start else f"line {found.lines + 1}")
                    if line := _trim(raw):
                        if not (split and has_room()):
                            split = Split(start=0 if file.codec else offset, line=0 if file.codec else found.lines)
                            found.splits.append(split)
                        rows = rows + 1
                        split.rows = split.rows + 1
                        split.size = split.size + len(raw)
                        try:
                            found.add_row(parse(line))
                        except RowError:
                            found.bad_rows += 1
                    offset = offset + len(raw)
                    found.lines = found.lines + 1
            if offset >= stop or rows >= max_rows:
                break
    return found


def read(file: InputFile, split: Split) -> Iterator[Item]:
    """Yield the rows from a split's start on. A line that cannot be read is a row with an error."""
    return itertools.chain.from_iterable(_read_in_chunks(file, split))


def _read_in_chunks(file: InputFile, split: Split) -> Iterator[list[Item]]:
    position = split.position
    lines_before = split.line
    nothing = itertools.repeat(None)
    with _open(file) as stream:
        if split.start:
            stream.seek(split.start)
        for chunk in _line_chunks(stream):
            if parsed := _all_parsed(chunk):
                lines = list(map(bytes.strip, chunk))
                items = list(map(Item, itertools.count(position), parsed, lines, nothing, nothing, map(len, lines)))
            else:
                filled = ((number, line) for number, line in enumerate(map(_trim, chunk), lines_before + 1) if line)
                items = [_item(file, *each, row_position) for row_position, each in enumerate(filled, position)]
            position = position + len(items)
            lines_before = lines_before + len(chunk)
            yield items


def _item(file: InputFile, number: int, line: bytes, position: int) -> Item:
    try:
        return Item(position, parse(line), line, size=len(line))
    except RowError as error:
        return Item(position, {}, error=f"{file.name}, line {number} cannot be read: {error}.")


def _line_chunks(stream: IO[bytes]) -> Iterator[list[bytes]]:
    """Yield lists of lines. Each line is whole, apart from one that is past the limit."""
    while data := stream.read(_LINE_CHUNK_BYTES):
        chunk = io.BytesIO(data).readlines()
        if not data.endswith(b"\n"):
            chunk[-1] += stream.readline(MAX_LINE_BYTES + 1)
        yield chunk


def _all_parsed(chunk: list[bytes]) -> list[Row] | None:
    """Parse the lines in half of the time that `parse` takes. Return None if any line needs its closer look."""
    if len(chunk[-1]) > MAX_LINE_BYTES:
        return None
    data = b"".join(chunk)
    if data.count(b"[") + data.count(b"{") - len(chunk) >= MAX_NESTING and any(map(_may_be_deep, chunk)):
        return None
    try:
        rows = list(map(_from_json, chunk))
    except ValueError:
        return None
    return rows if set(map(type, rows)) == {dict} else None


def _located_rows(file: InputFile, max_lines: int | None) -> Iterator[tuple[str, Row]]:
    with _open(file) as stream:
        for number, raw in enumerate(itertools.islice(_lines(stream), max_lines), 1):
            if len(raw) > MAX_LINE_BYTES:
                raise line_too_long(file, f"line {number}")
            with suppress(RowError):
                yield f"line {number}", parse(_trim(raw))


def line_numbers(file: InputFile) -> Iterator[int]:
    """Yield the line number of each row."""
    with _open(file) as stream:
        yield from (number for number, raw in enumerate(_lines(stream), 1) if _trim(raw))


def _is_one_array(file: InputFile) -> bool:
    """Return whether a file is one JSON array. One on the first line, with objects after it, is only a bad line."""
    with _open(file) as stream:
        filled = filter(None, map(_trim, _lines(stream)))
        first = next(filled, b"")
        return first.startswith(b"[") and not (first.endswith(b"]") and next(filled, b"").startswith(b"{"))


def _lines(stream: IO[bytes]) -> Iterator[bytes]:
    return iter(partial(stream.readline, MAX_LINE_BYTES + 1), b"")


def _trim(raw: bytes) -> bytes:
    return raw.removeprefix(codecs.BOM_UTF8).strip()


def parse(line: bytes) -> Row:
    """Return a line's object, or raise a RowError that says why it is none."""
    try:
        row = _from_json(line)
    except ValueError:
        return _checked_row(_parse_slowly(line))
    return row if type(row) is dict and not _may_be_deep(line) else _checked_row(row)


def _may_be_deep(line: bytes) -> bool:
    return len(line) > MAX_NESTING and line.count(b"[") + line.count(b"{") > MAX_NESTING


def _parse_slowly(line: bytes) -> object:
    """Parse with Python's own parser, which tells the causes apart and keeps a row with half a surrogate pair."""
    try:
        return json.loads(line.decode())
    except UnicodeDecodeError:
        raise RowError("it is not UTF-8 text") from None
    except json.JSONDecodeError as error:
        raise RowError(f"it is not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})") from None
    except ValueError:
        raise RowError("it holds a number with too many digits") from None
    except RecursionError:
        raise RowError(f"it is nested deeper than the limit of {MAX_NESTING} levels") from None


def _checked_row(row: object) -> Row:
    """Return a parsed value if it can be a row, or raise a RowError."""
    if not isinstance(row, dict):
        raise RowError(f"it holds a JSON {'array' if isinstance(row, list) else 'value'}, not an object")
    if not all(map(is_unicode, row)):
        raise RowError("a column's name is not valid Unicode")
    shape_of(row)  # raises past the limit of nesting
    return row


FORMAT = InputFormat((".jsonl", ".ndjson", ".json"), scan, read, _inspect, _located_rows, is_splittable=True)


def _scan_array(file: InputFile, wanted: Collection[str], start: int) -> FileStats:
    """Count and type the objects of a file that is one JSON array. It is parsed whole."""
    data = _array_bytes(file)
    with _parsing:
        elements = _array_elements(file, data)
        found = FileStats(splits=[Split(0, len(elements), len(data))])
        for item in _array_items(file, elements, 0):
            found.bad_rows += item.error is not None
            found.add_row(item.row)
        del elements
    return found


def _read_array(file: InputFile, split: Split) -> Iterator[Item]:
    return _array_items(file, _array_elements(file, _array_bytes(file)), split.position)


def _array_items(file: InputFile, elements: list[object], position: int) -> Iterator[Item]:
    for index, element in enumerate(elements):
        try:
            yield Item(position + index, _checked_row(element))
        except RowError as error:
            yield Item(position + index, {}, error=f"{file.name}, element {index + 1} cannot be read: {error}.")


def _array_bytes(file: InputFile) -> bytes:
    with file.open() as stream:
        data = stream.read(MAX_ARRAY_BYTES + 1)
    if len(data) > MAX_ARRAY_BYTES:
        raise Refused(
            f"{file.url} is one JSON array past the limit of {MAX_ARRAY_BYTES >> 20} MiB. Save it as JSON lines."
        )
    return data


def _array_elements(file: InputFile, data: bytes) -> list[object]:
    try:
        return list(json.loads(data))
    except RecursionError:
        raise Refused(f"{file.url} is nested deeper than the limit of {MAX_NESTING} levels.") from None
    except ValueError as error:
        raise Refused(f"{file.url} begins as one JSON array, and is not valid JSON: {error}.") from None


def _located_array_rows(file: InputFile, max_lines: int | None) -> Iterator[tuple[str, Row]]:
    return ((f"element {item.position + 1}", item.row) for item in _read_array(file, Split(0)))


ARRAY_FORMAT = InputFormat(
    (), _scan_array, _read_array, located_rows=_located_array_rows
)  # `_inspect` finds such files
