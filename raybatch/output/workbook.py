"""Writes rows as an Excel workbook, with XlsxWriter. No text becomes a number or a formula, and none is lost."""

import datetime
import logging
import math
import tempfile
from collections.abc import Collection, Iterator, Sequence
from decimal import Decimal
from typing import IO, Any

from raybatch.datatypes import Item
from raybatch.errors import JobFailed, Refused
from raybatch.inputs import source as inputs
from raybatch.inputs.documents import without_texts
from raybatch.output.plain_columns import text_of
from raybatch.runtime.packages import require_for_files

log = logging.getLogger(__name__)

MAX_ROWS = (1 << 20) - 1  # of a sheet, below its header
MAX_COLUMNS = 1 << 14
MAX_CHARACTERS = 32_767  # of a cell, in which one beyond U+FFFF counts twice
LONG_TEXTS = "Long texts"
_CONTINUED = f" [The whole text is on the sheet '{LONG_TEXTS}'.]"
_PART_CHARACTERS = 16_000
_MAX_DIGITS = 15  # that Excel keeps of a number
_FIRST_DAY = datetime.date(1900, 3, 1)  # from which all spreadsheets count days alike
_TIME_FORMATS = {datetime.date: "yyyy-mm-dd", datetime.datetime: "yyyy-mm-dd hh:mm:ss", datetime.time: "hh:mm:ss"}
_OTHER_OUTPUTS = "write a .csv, .jsonl or .parquet file"


def is_a_workbook(output: str) -> bool:
    return output.rstrip("/").lower().endswith(".xlsx")


def refuse_what_does_not_fit(source: inputs.Source, kept: Collection[str], may_drop_rows: bool) -> None:
    """Refuse an input that has too many rows for a sheet, or too long a value in a column that the output keeps."""
    require_for_files("output", "", "xlsxwriter")
    if source.rows > MAX_ROWS and not may_drop_rows:
        raise Refused(
            f"A sheet holds {MAX_ROWS:,} rows, and the input has {source.rows:,}. Take fewer, or {_OTHER_OUTPUTS}."
        )
    files = without_texts([source.files[split.file] for split in source.splits]) if kept else ()
    for file, split in zip(files, source.splits, strict=False):
        with inputs.refusing_to_read(file):
            too_long = ((item, name) for item in inputs.read(file, split) for name in _too_long_in(item, kept))
            found = next(too_long, None)
        if found:
            item, name = found
            raise Refused(
                f"A workbook's cell holds {MAX_CHARACTERS:,} characters, and '{name}' has more in row "
                f"{item.position + 1:,} ({file.name}). Name the other columns in --columns, or {_OTHER_OUTPUTS}."
            )


def _too_long_in(item: Item, names: Collection[str]) -> list[str]:
    is_large = item.size > MAX_CHARACTERS // 8  # which leaves room for JSON's escapes
    return [name for name in names if not _fits(text_of(item.row.get(name)))] if is_large else []


def _fits(text: str) -> bool:
    return 2 * len(text) <= MAX_CHARACTERS or len(text.encode("utf-16-le", "surrogatepass")) <= 2 * MAX_CHARACTERS


def write(lines: Iterator[Sequence[Any]], file: IO[bytes]) -> None:
    """Write a header and its rows. What a sheet cannot hold goes onto further sheets, with a warning."""
    require_for_files("output", "", "xlsxwriter")
    from xlsxwriter import Workbook
    from xlsxwriter.utility import xl_rowcol_to_cell

    header = next(lines, [])
    if len(header) > MAX_COLUMNS:
        raise JobFailed(
            f"A sheet holds {MAX_COLUMNS:,} columns, and the results have {len(header):,}. raybatch.results reads them."
        )
    with tempfile.TemporaryDirectory(prefix="raybatch-") as folder:
        book = Workbook(file, {"constant_memory": True, "tmpdir": folder, "use_zip64": True})
        results = _Sheets(book, "Results", header)
        long_texts = None
        for line in lines:
            cells = list(map(_cell_of, line))
            whole = {at: cell for at, cell in enumerate(cells) if type(cell) is str and not _fits(cell)}
            for column, text in whole.items():
                cells[column] = text[:_PART_CHARACTERS] + _CONTINUED
            results.append(cells)
            for column, text in whole.items():
                long_texts = long_texts or _Sheets(book, LONG_TEXTS, ["of sheet", "of cell", "part of the text"])
                place = results.sheet.name, xl_rowcol_to_cell(results.row, column)
                for start in range(0, len(text), _PART_CHARACTERS):
                    long_texts.append([*place, text[start : start + _PART_CHARACTERS]])
        book.close()
    if long_texts:
        log.warning("Some texts are too long for a cell. They say so, and are whole on the sheet '%s'.", LONG_TEXTS)
    if results.count > 1:
        log.warning("A sheet holds %s rows, so the results are on %d sheets.", f"{MAX_ROWS:,}", results.count)


def _cell_of(value: Any) -> object:
    """Return a value as a cell takes it. One that Excel would round or shift is text."""
    if type(value) is str:  # in which JSON may have spelt half a surrogate pair
        return value if value.isascii() else value.encode(errors="backslashreplace").decode()
    if value is None or type(value) is bool:
        return value
    if isinstance(value, int):
        return value if abs(value) < 10**_MAX_DIGITS else str(value)
    if isinstance(value, float):
        return value if math.isfinite(value) else None if math.isnan(value) else str(value)
    if isinstance(value, Decimal):
        return value if len(value.as_tuple().digits) <= _MAX_DIGITS else format(value, "f")
    if type(value) in _TIME_FORMATS:
        day = value.date() if isinstance(value, datetime.datetime) else value
        is_too_early = isinstance(day, datetime.date) and day < _FIRST_DAY
        if not (is_too_early or getattr(value, "tzinfo", None) or getattr(value, "microsecond", 0)):
            return value
    return text_of(value)


class _Sheets:
    """Appends rows to a sheet, and starts another with the same header when it is full."""

    def __init__(self, book: Any, name: str, header: Sequence[str]) -> None:
        self._book = book
        self._name = name
        self._header = header
        self._bold = book.add_format({"bold": True, "quote_prefix": True})
        self._text = book.add_format({"quote_prefix": True})  # so that it stays text when somebody edits it
        self._times = {kind: book.add_format({"num_format": code}) for kind, code in _TIME_FORMATS.items()}
        self.count = 0
        self._add_sheet()

    def _add_sheet(self) -> None:
        self.count += 1
        self.row = 0
        self.sheet = self._book.add_worksheet(f"{self._name} {self.count}" if self.count > 1 else self._name)
        self.sheet.freeze_panes(1, 0)
        self.sheet.set_column(0, max(0, len(self._header) - 1), 20)  # in which a date and a time are not shown as ###
        for column, name in enumerate(self._header):
            self.sheet.write_string(0, column, name, self._bold)

    def append(self, cells: Sequence[Any]) -> None:
        if self.row == MAX_ROWS:
            self._add_sheet()
        self.row += 1
        for column, cell in enumerate(cells):
            kind = type(cell)
            if kind is str:
                self.sheet.write_string(self.row, column, cell, self._text)
            elif kind is bool:
                self.sheet.write_boolean(self.row, column, cell)
            elif kind in self._times:
                self.sheet.write_datetime(self.row, column, cell, self._times[kind])
            elif cell is not None:
                self.sheet.write_number(self.row, column, cell)
