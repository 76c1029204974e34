"""Adds and removes the apostrophe that keeps a spreadsheet from running a cell of a run's CSV as a formula."""

import codecs
import re
from typing import IO

from raybatch.inputs.formats import MAX_LINE_BYTES

# With the full-width forms. A text that only looks guarded gets a guard too, so that removing one is exact.
_MAY_RUN = re.compile(r"'*([\t\r]|[\s\0\ufeff]*[-=+@\uff0d\uff1d\uff0b\uff20])")
_NUMBER = re.compile(r"-[0-9]+([.,][0-9]+)?")
_QUOTED_HEADER = re.compile(rb'(?:"(?:[^"]++|"")*+",?)++\r\n')
_ERROR_COLUMN = re.compile(rb'(?i)(^|,)"(raybatch_)*error(_\d+)?"')  # with the prefix that it takes beside an input's


def add(text: str) -> str:
    """Return a cell's text, with an apostrophe before it if a spreadsheet might run it."""
    return f"'{text}" if _needs_one(text) else text


def remove(text: str) -> str:
    """Undo `add`."""
    return text[1:] if text.startswith("'") and _needs_one(text[1:]) else text


def _needs_one(text: str) -> bool:
    return bool(_MAY_RUN.match(text)) and not _NUMBER.fullmatch(text)


def is_in(stream: IO[bytes]) -> bool:
    """Return whether a CSV has the form that a run writes, wherever it has been copied to.

    That is a byte-order mark, then a header with every name quoted and the column `error`, and then CRLF.
    """
    if stream.read(3) != codecs.BOM_UTF8:
        return False
    header = _QUOTED_HEADER.match(stream.read(1 << 16) + stream.readline(MAX_LINE_BYTES))
    return bool(header and _ERROR_COLUMN.search(header[0]))
