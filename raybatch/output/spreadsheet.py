"""Writes rows as a CSV for spreadsheets."""

import base64
import codecs
import csv
import io
import itertools
import logging
import math
from collections.abc import Iterable
from decimal import Decimal
from typing import IO

import pyarrow as pa

from raybatch.column_types import as_text, to_json
from raybatch.inputs import formula_guard
from raybatch.inputs.arrow_rows import Converter

log = logging.getLogger(__name__)

_EXCEL_MAX_ROWS = 1 << 20
_EXCEL_MAX_CHARACTERS = 32_767


def write_csv(tables: Iterable[pa.Table], file: IO[bytes]) -> None:
    """Write a CSV that a spreadsheet opens with its accents intact, and in which it runs no cell as a formula.

    Every text is quoted, since some spreadsheets also split at semicolons and tabs.
    """
    count = longest = 0
    file.write(codecs.BOM_UTF8)  # without which Excel assumes the system's own encoding
    for table in tables:
        rows = (row.values() for batch in table.to_batches(1024) for row in Converter(table.schema).rows(batch))
        lines = csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC)
        for values in itertools.chain([] if count else [table.column_names], rows):
            lines.writerow(cells := list(map(_csv_cell, values)))
            count += 1
            longest = max([longest, *(len(each) for each in cells if isinstance(each, str))])
        file.write(text.getvalue().encode(errors="backslashreplace"))
    if count > _EXCEL_MAX_ROWS or longest > _EXCEL_MAX_CHARACTERS:
        limits = f"{_EXCEL_MAX_ROWS:,} rows, and {_EXCEL_MAX_CHARACTERS:,} characters in a cell"
        log.warning("The CSV is whole, but Excel shows only %s.", limits)


def _csv_cell(value: object) -> object:
    value = as_text(value)
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        return ""
    if isinstance(value, int | float | Decimal):
        return value
    if isinstance(value, bytes):
        value = base64.b64encode(value).decode()
    text = to_json(value).decode() if isinstance(value, dict | list | tuple) else str(value)
    return formula_guard.add(text)
