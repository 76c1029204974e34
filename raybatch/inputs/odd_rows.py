"""A sheet's first or last row that may be no data, such as units, a total or a note. It is read, with a warning."""

import re
from collections.abc import Mapping
from typing import Any

from raybatch.inputs.files import InputFile

_TOTAL = re.compile(r"(grand |sub)?(totals?|sum):?", re.IGNORECASE)
_COMPARED_ROWS = 20

_Row = Mapping[Any, object]


class OddRows:
    def __init__(self, file: InputFile) -> None:
        self._file, self._count = file, 0
        self._first: list[_Row] = []
        self._last: _Row = {}

    def add(self, row: _Row) -> None:
        self._count += 1
        self._last = {} if self._count == self._file.most_rows else row  # where a scan stops, the file goes on
        if len(self._first) < _COMPARED_ROWS:
            self._first.append(row)

    def warnings(self) -> list[str]:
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
