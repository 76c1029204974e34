"""Reads one sheet of an Excel workbook as a table, with openpyxl, which gives each cell's number format."""

import dataclasses
import datetime
import io
import itertools
import re
import warnings
import zipfile
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any
from zipfile import ZipFile

from raybatch.column_types import Shape, merge, shape_of
from raybatch.datatypes import Item, estimate_bytes
from raybatch.errors import Refused, suggest
from raybatch.inputs import excel_cells, headers, legacy_cells
from raybatch.inputs.files import InputFile
from raybatch.inputs.formats import FileStats, InputFormat, Split
from raybatch.inputs.headers import OddRowFinder
from raybatch.runtime.packages import require_for_files

MAX_ROWS = 1 << 20
MAX_CELLS = 50_000_000

# In its streaming mode, openpyxl gives no merged ranges, and either a formula or its result. So the XML is searched.
_MERGED_RANGE = re.compile(rb"""mergeCell\s+ref=["']([A-Z]+\d+:[A-Z]+\d+)""")
_HAS_FORMULAS = re.compile(rb"[<:]f[\s>]")
_FORMULA = re.compile(
    rb"<(?:\w+:)?c\b(?P<attributes>[^<>]*)>\s*<(?:\w+:)?f\b[^<>]*?(?:/>|>[^<]*</[\w:]+>)"
    rb"\s*(?:<(?:\w+:)?(?:v|is)\b[^<>]*>(?P<result>[^<]*))?"
)
_IS_TEXT = re.compile(rb"""\bt=["'](str|inlineStr)""")
_COORDINATE = re.compile(rb"""\br=["'](\w+)""")
# openpyxl's own fullCalcOnLoad is true also where the file does not say so.
_CALCULATES_ON_LOAD = re.compile(rb"""fullCalcOnLoad=["'](1|true)""")

_Values = dict[int, object]  # by the index of their column
_Rows = Iterator[tuple[int, _Values]]  # each with its number

MAX_BYTES = 50 << 20
MAX_UNPACKED_BYTES = 256 << 20
_READ_ME = re.compile(r"read[ _-]?me", re.IGNORECASE)
_DATE = shape_of(datetime.date.min)
_TIMESTAMP = shape_of(datetime.datetime.min)

_Top = dict[int, _Values]  # a sheet's first rows, by their numbers


@dataclass
class _Sheet:
    """One sheet of an open workbook, as rows of values."""

    file: InputFile
    name: str
    _sheet: Any  # openpyxl's
    _archive: ZipFile
    _path: str  # of its XML
    _calculates_on_load: bool
    _value_of: Callable[[Any], object]  # of a cell

    @property
    def location(self) -> str:
        return f"{self.file.url}, sheet '{self.name}'"

    @property
    def is_visible(self) -> bool:
        return bool(self._sheet.sheet_state == "visible")

    def _filled_cells(self) -> Iterator[tuple[int, dict[int, Any]]]:
        """Yield each row's number, and its cells that have a value."""
        self._sheet.reset_dimensions()  # some tools declare too few, and the rest would be left out
        seen = 0
        for number, row in enumerate(self._sheet.iter_rows(), 1):
            seen += len(row)
            self._check_size(number, seen)
            yield number, {index: cell for index, cell in enumerate(row) if cell.value is not None}

    def rows(self, first: int = 1, merged_columns: Collection[int] = ()) -> _Rows:
        """Yield the rows from `first` on that hold anything. In `merged_columns`, a merged range fills its cells."""
        rows = (
            (number, {index: self._value_of(cell) for index, cell in row.items()})
            for number, row in self._filled_cells()
            if number >= first
        )
        for number, values in self._unmerged(rows, first, merged_columns) if merged_columns else rows:
            if any(not isinstance(value, str) or value.strip() for value in values.values()):
                yield number, values

    def _unmerged(self, rows: _Rows, first: int, columns: Collection[int]) -> _Rows:
        """Yield the rows with each merged range's value in its cells of these columns."""
        from openpyxl.utils import range_boundaries

        starts: dict[int, list[tuple[int, int, int]]] = {}
        last = area = 0
        for found in _MERGED_RANGE.finditer(self._archive.read(self._path)):
            left, top, right, bottom = range_boundaries(found[1].decode())
            starts.setdefault(top, []).append((left - 1, right, bottom))
            last = max(last, bottom)
            area = area + abs((right - left + 1) * (bottom - top + 1))
            self._check_size(last, area)

        covered: dict[int, tuple[int, object]] = {}  # for each column, the last row of its range and the value
        for number in itertools.count(first):
            row = next(rows, None)
            if row is None and number > last:
                return
            values = row[1] if row else {}
            for start, stop, bottom in starts.get(number, ()):
                if start in values:
                    indices = (index for index in range(start, stop) if index == start or index in columns)
                    covered |= dict.fromkeys(indices, (bottom, values[start]))
            if covered:
                covered = {index: each for index, each in covered.items() if each[0] >= number}
                values |= {index: value for index, (_, value) in covered.items()}
            yield number, values

    def _check_size(self, rows: int, count: int) -> None:
        if rows > MAX_ROWS or count > MAX_CELLS:
            raise _too_large(self.file, f"{MAX_ROWS:,} rows or {MAX_CELLS:,} cells")

    def refuse_uncalculated_formulas(self) -> None:
        """Refuse a sheet with a formula that has never been computed.

        A program writes a formula with no result, or with 0 and a request to calculate when the file is opened.
        """
        xml = self._archive.read(self._path)
        for found in _FORMULA.finditer(xml) if _HAS_FORMULAS.search(xml) else ():
            attributes = found["attributes"]
            result = found["result"]
            is_missing = result is None or not (result.strip() or _IS_TEXT.search(attributes))
            if is_missing or (result == b"0" and self._calculates_on_load):
                coordinate = _COORDINATE.search(attributes)
                raise Refused(
                    f"{self.location}: the formula in {coordinate[1].decode() if coordinate else 'a cell'} has never "
                    "been computed. Recalculate the file in a spreadsheet and save it, or write the cell's value."
                )


@contextmanager
def _open_workbook(file: InputFile, as_formatted: bool = False) -> Iterator[dict[str, _Sheet]]:
    """Open a workbook, and give its sheets by name. `as_formatted` is for runs of earlier releases."""
    require_for_files("input", "", "openpyxl")  # which a cluster's own image may lack
    from openpyxl.reader.excel import ExcelReader

    warnings.filterwarnings("ignore", module="openpyxl")  # of styles and extensions that it would not save again
    with file.open() as stream:
        reader = ExcelReader(io.BytesIO(stream.read()), read_only=True, data_only=True, keep_links=False)
    with closing(reader.archive) as archive:
        reader.read()
        value_of = legacy_cells.value_of if as_formatted else excel_cells.value_of
        if not as_formatted:  # excel_cells.py makes the dates, since openpyxl gives "#VALUE!" for a large number
            reader.wb._date_formats = set()
        if not reader.wb.worksheets:
            raise Refused(
                f"{file.url} has no sheet that can be read. If it is 'Strict Open XML', save it as plain .xlsx."
            )
        paths = {sheet.name: relation.target for sheet, relation in reader.parser.find_sheets()}
        calculates = bool(_CALCULATES_ON_LOAD.search(archive.read(reader.parser.workbook_part_name)))
        yield {
            each.title: _Sheet(file, each.title, each, archive, paths[each.title], calculates, value_of)
            for each in reader.wb.worksheets
        }


def _too_large(file: InputFile, limit: str) -> Refused:
    return Refused(f"The workbook {file.url} is larger than the limit of {limit}. Save its sheet as 'CSV UTF-8'.")


def _inspect(file: InputFile) -> None:
    """Refuse a file that is too large, or is no workbook."""
    if file.size > MAX_BYTES:
        raise _too_large(file, f"{MAX_BYTES >> 20} MiB")
    with file.open() as stream:
        if not zipfile.is_zipfile(stream):
            raise Refused(f"{file.url} is no .xlsx workbook, or is cut short.")
        archive = zipfile.ZipFile(stream)
        # Reading a member stops at the size that is declared here.
        if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise _too_large(file, f"{MAX_UNPACKED_BYTES >> 20} MiB unpacked")


def _top(sheet: _Sheet) -> _Top:
    return dict(itertools.islice(sheet.rows(), headers.SEARCHED_ROWS))


def _sheet_of(file: InputFile, sheets: dict[str, _Sheet], wanted: Collection[str]) -> tuple[_Sheet | None, list[str]]:
    """Return the sheet to read, and the names of the visible ones with data that it was preferred to."""
    if given := file.dialect.get("sheet"):
        found = [given] if given in sheets else [name for name in sheets if name.strip().casefold() == given.casefold()]
        if not found:
            raise Refused(
                f"{file.url} has no sheet '{given}'. Its sheets are {_listed(sheets)}.{suggest(given, sheets)}"
            )
        return sheets[found[0]], []
    tops = {name: top for name, sheet in sheets.items() if (top := _top(sheet))}
    for name, sheet in sheets.items():
        if sheet.is_visible and name not in tops:  # it may only seem to be empty
            sheet.refuse_uncalculated_formulas()
    names = with_data = [name for name in tops if sheets[name].is_visible] or list(tops)
    if len(names) > 1:
        known = set() if "header" in file.dialect else {name.casefold() for name in wanted}
        held = {name: _names_in(tops[name], known) for name in names}
        names = [name for name in names if held[name] == known] or [name for name in names if held[name]] or names
        names = [name for name in names if not _READ_ME.fullmatch(name.strip())] or names
    if len(names) > 1:
        raise Refused(f"Several sheets of {file.url} hold data: {_listed(with_data)}. Choose one with --sheet.")
    return sheets[names[0]] if names else None, [name for name in with_data if name not in names]


def _names_in(top: _Top, known: set[str]) -> set[str]:
    """Return the most of these column names that one row holds."""
    return max(
        (known & {_as_text(value).strip().casefold() for value in row.values()} for row in top.values()), key=len
    )


def _listed(names: Collection[str]) -> str:
    return ", ".join(f"'{name}'" for name in itertools.islice(names, 50))


def _as_text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    return value.isoformat(" ") if isinstance(value, datetime.datetime) else "" if value is None else str(value)


def _header(sheet: _Sheet, top: _Top, wanted: Collection[str]) -> tuple[headers.Header, dict[int, str]]:
    """Find the header, and its names by the index of their column."""
    # A table may begin anywhere, and its title elsewhere.
    width = max(map(len, top.values()))
    left = min(min(values) for values in top.values() if len(values) > 1 or width == 1)
    lines = {
        number: [_as_text(values.get(index)).strip() for index in range(min(left, *values), max(values) + 1)]
        for number, values in top.items()
    }
    location = sheet.location
    given = sheet.file.dialect.get("header")
    found = headers.find(location, "row", lines, wanted or given or _likely_names(location, top), given)
    start = min(left, *top[found.number])
    named = {index for index in top[found.number] if found.is_in_the_file}
    names = {index: name for index, name in enumerate(found.names, start) if index in named or not found.is_in_the_file}
    return found, names


def _likely_names(location: str, top: _Top) -> list[str]:
    """Guess the header's names where rows of one cell lie above wider ones, and the job names no column."""
    first = min(top)
    wide = [number for number, values in top.items() if len(values) > 1]
    if not wide or wide[0] == first or len(wide) < len(top) / 3:
        return []
    row = top[wide[0]]
    below = [number for number in top if number >= wide[0]]
    is_text = all(isinstance(value, str) for value in row.values())
    if wide[0] - 1 in top and not (is_text and len(wide) >= 0.8 * len(below)):
        if is_text or min(top[first]) <= min(row):
            raise headers.title_or_header(location, "row", first)
        row = top[first]  # as pandas writes one column beside its index
    return [_as_text(value).strip() for value in row.values()]


def _scan(file: InputFile, wanted: Collection[str], start: int) -> FileStats:
    """Choose the sheet, find its header, and count and type its rows."""
    found = FileStats([split := Split(0)])
    with _open_workbook(file) as sheets:
        sheet, others = _sheet_of(file, sheets, wanted)
        if sheet:
            sheet.refuse_uncalculated_formulas()
        if not (sheet and (top := _top(sheet))):
            return found
        header, names = _header(sheet, top, wanted)
        first = header.number + header.is_in_the_file
        named = list(names)
        odd = OddRowFinder(file)
        shapes: dict[int, Shape] = dict.fromkeys(names, "null")
        for _, values in itertools.islice(sheet.rows(first, set(named)), file.max_rows):
            split.rows = split.rows + 1
            split.size = split.size + estimate_bytes(values)
            odd.add(values)
            for index, value in values.items():
                shapes[index] = _merged(shapes.get(index, "null"), shape_of(value))
    found.warnings = [header.doubt] if header.doubt else odd.warnings()
    if others:
        found.warnings.append(f"Reading {sheet.location}, and not {_listed(others)}. --sheet chooses another.")
    taken = set(names.values())
    names |= {index: _free(f"column_{index + 1}", taken) for index in shapes.keys() - names.keys()}
    # A column of several kinds, such as the ids 007 and 12, is text.
    columns = [(index, names[index], shapes[index] == "json") for index in sorted(shapes)]
    for index, name, is_mixed in columns:
        found.add_shape(name, "string" if is_mixed else shapes[index])
    dialect = {"sheet": sheet.name, "first_row": first, "columns": columns, "merged_columns": named}
    dialect["timestamps"] = [index for index, shape in shapes.items() if shape == _TIMESTAMP]
    return dataclasses.replace(found, dialect=dialect)


def _merged(known: Shape, new: Shape) -> Shape:
    """Return the shape that holds both. Days among timestamps are those at midnight."""
    return _TIMESTAMP if known != new and {known, new} == {_DATE, _TIMESTAMP} else merge(known, new)


def _free(name: str, taken: Collection[str]) -> str:
    """Return the name, with as many underscores after it as make it unique."""
    return _free(f"{name}_", taken) if name in taken else name


def _read(file: InputFile, split: Split) -> Iterator[Item]:
    dialect = file.dialect
    with _open_workbook(file, as_formatted="merged_columns" not in dialect) as sheets:
        rows = sheets[dialect["sheet"]].rows(dialect["first_row"], set(dialect.get("merged_columns", ())))
        for position, (_, values) in enumerate(rows, split.position):
            for index in dialect.get("timestamps", ()):
                if type(day := values.get(index)) is datetime.date:
                    values[index] = datetime.datetime.combine(day, datetime.time())
            row = {
                name: _as_text(values[index]) if is_text and index in values else values.get(index)
                for index, name, is_text in dialect["columns"]
            }
            yield Item(position, row)


FORMAT = InputFormat(
    (".xlsx", ".xlsm"), _scan, _read, _inspect, may_be_compressed=False, rank=3, options=("header", "sheet")
)
