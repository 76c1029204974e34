"""Finds the header of a CSV or a workbook's sheet, and warns of a first or last row that may be no data."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from raybatch.errors import Refused
from raybatch.inputs.files import InputFile

SEARCHED_ROWS = 30
ADVICE = "If that is a row of data, name the columns with --header, as in --header id,text."
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")
_YEAR = re.compile(r"(19|20)\d\d")

_TOTAL = re.compile(r"(grand |sub)?(totals?|sum):?", re.IGNORECASE)
_COMPARED_ROWS = 20

_Row = Mapping[Any, object]


@dataclass(frozen=True)
class Header:
    """A table's column names, and where they were found. `doubt` is a warning for the user."""

    number: int  # of its row or, where the job gives the names, of the first row of data
    names: list[str]
    is_in_the_file: bool = True
    doubt: str = ""


def filled(cells: Iterable[str]) -> int:
    """Return how many cells are not blank."""
    return sum(bool(cell.strip()) for cell in cells)


def find(
    location: str, unit: str, top: dict[int, list[str]], wanted: Collection[str], given: list[str] | None
) -> Header:
    """Return a table's header, or refuse a table in which it cannot be told.

    `top` has the first rows that hold anything, by their numbers. `wanted` holds the columns that the job reads, which
    tell the header from a title above it. `location` and `unit` ("line" or "row") are for messages.
    """
    if given:
        return _given(location, unit, top, given)
    (first, *later) = top
    known = {name.casefold() for name in wanted}
    named = next((number for number, cells in top.items() if known & {cell.casefold() for cell in cells}), None)
    if named and named != first and filled(top[first]) >= filled(top[named]):
        # That first row is as wide as a header. Unless a gap sets it apart as a title, this one is a row of data.
        named = named if named == later[0] and named > first + 1 else None
    number = named or first
    if not named and later and filled(top[first]) == 1 < filled(top[later[0]]) and not wanted:
        raise title_or_header(location, unit, number)
    names = _trimmed(top[number])
    doubt = ""
    if not named and later and (cell := _number_among(names, top[later[0]])):
        doubt = f"{location} seems to have no header: {unit} {number} holds the number {cell:.20}. {ADVICE}"
        if cell == names[0] or any(name.count(" ") > 2 for name in names):  # an id, or a sentence
            raise Refused(f"{doubt} If it is the header, give its own names that way.")
    names = [name or f"column_{index + 1}" for index, name in enumerate(names)]
    if len(set(names)) < len(names):
        twice = Counter(names).most_common(1)[0][0]
        raise Refused(f"{location}, {unit} {number}: the header has the column '{twice:.80}' twice. {ADVICE}")
    return Header(number, names, doubt=doubt)


def title_or_header(location: str, unit: str, number: int) -> Refused:
    """Return the refusal of a row of one cell that may be a title or the header."""
    quotes = " A cell that holds the separator needs quotes." if unit == "line" else ""
    return Refused(
        f"{location}, {unit} {number} has one cell and later {unit}s have more, so it may be a title or the header. "
        f"Remove the title, or give the header's names as --header.{quotes}"
    )


def _given(location: str, unit: str, top: dict[int, list[str]], names: list[str]) -> Header:
    """Return the header for names that the job gives. The file may have that very header, below a title or not."""
    for number, cells in top.items():
        if [cell.casefold() for cell in _trimmed(cells)] == [name.casefold() for name in names]:
            above = [each for each in top if each < number]
            is_set_apart = number - 1 not in top and (len(names) > 1 or len(above) == 1)
            if is_set_apart or all(filled(top[each]) < len(names) for each in above):
                return Header(number, names)
            raise Refused(
                f"{location}, {unit} {number} holds the names that header gives, and what is above it may be a title "
                f"or data. Put an empty {unit} below a title, or else give other names."
            )
    widths = [len(_trimmed(cells)) for cells in top.values()]
    if min(widths) > len(names) or max(map(len, top.values())) < len(names):
        raise Refused(
            f"{location}, {unit} {min(top)} has {widths[0]} cell(s), and header names {len(names)} column(s)."
        )
    return Header(min(top), names, is_in_the_file=False)


def _trimmed(cells: list[str]) -> list[str]:
    return cells[: max((index for index, cell in enumerate(cells) if cell), default=0) + 1]


def _number_among(names: list[str], below: list[str]) -> str | None:
    """Return a name that is a number with another below it, and so suggests that there is no header.

    Years do not count, and neither do consecutive numbers, with which pandas and surveys name their columns.
    """
    numbers = [name for name in names if _NUMBER.fullmatch(name)]
    counts_up = len(numbers) > 1 and numbers in ([str(start + n) for n in range(len(numbers))] for start in (0, 1))
    over_numbers = [name for name, cell in zip(names, below, strict=False) if name and _NUMBER.fullmatch(cell)]
    if counts_up or not {*over_numbers} <= {*numbers}:
        return None
    return next((name for name in over_numbers if not _YEAR.fullmatch(name)), None)


class OddRowFinder:
    """Finds a first or last row that may be no data, such as units, a total or a note. It is read, with a warning."""

    def __init__(self, file: InputFile) -> None:
        self._file = file
        self._count = 0
        self._first: list[_Row] = []
        self._last: _Row = {}

    def add(self, row: _Row) -> None:
        self._count += 1
        self._last = {} if self._count == self._file.max_rows else row  # where a scan stops, the file goes on
        if len(self._first) < _COMPARED_ROWS:
            self._first.append(row)

    def warnings(self) -> list[str]:
        """Return a warning for a first or last row that looks like a title or a total."""
        if not (between := self._first[1:-1]):
            return []
        fewest = min(len(_texts(row)) for row in between)
        return [
            f"The {which} row of {self._file.url} holds only {' | '.join(texts)[:60]!r}, and may be no data. "
            "It is read as a row, unless --where leaves it out."
            for which, texts in (("first", _texts(self._first[0])), ("last", _texts(self._last)))
            if texts and len(texts) < fewest and (2 * len(texts) <= fewest or _TOTAL.fullmatch(texts[0]))
        ]


def _texts(row: _Row) -> list[str]:
    return [text for value in row.values() if value is not None and (text := str(value).strip())]
