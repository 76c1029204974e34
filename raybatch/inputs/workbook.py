"""An Excel workbook's one sheet of data. openpyxl reads it, since it also gives each cell's number format."""

import dataclasses
import datetime
import io
import itertools
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from typing import Any

from raybatch.column_types import merge, shape_of
from raybatch.errors import Refused, suggest
from raybatch.inputs import cells, headers
from raybatch.inputs.files import InputFile
from raybatch.inputs.formats import FileStats, Format, Piece
from raybatch.inputs.odd_rows import OddRows
from raybatch.records import Item, weight
from raybatch.runtime.extras import require_to_read

MAX_BYTES, MAX_UNPACKED_BYTES = 50 << 20, 256 << 20
MAX_ROWS, MAX_CELLS = 1 << 20, 50_000_000  # with the empty ones before the last of each row
_NO_RESULT = re.compile(rb"</f>(<v ?/>|<v></v>)?</c>")

_Rows = Iterator[tuple[int, dict[int, object]]]  # each with its number, and its values by the index of their column


def _inspect(file: InputFile) -> None:
    if file.size > MAX_BYTES:
        raise _too_large(file, f"{MAX_BYTES >> 20} MiB")
    with file.open() as stream:
        if not zipfile.is_zipfile(stream):
            raise Refused(f"{file.url} is no .xlsx workbook, or is cut short.")
        archive = zipfile.ZipFile(stream)
        # Reading a member stops at the size that is declared here.
        if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise _too_large(file, f"{MAX_UNPACKED_BYTES >> 20} MiB unpacked")


def _too_large(file: InputFile, limit: str) -> Refused:
    return Refused(f"The workbook {file.url} is larger than the limit of {limit}. Save its sheet as 'CSV UTF-8'.")


@contextmanager
def _opened(file: InputFile, with_formulas: bool = False) -> Iterator[dict[str, Any]]:
    """Its sheets by name."""
    require_to_read("", "openpyxl")  # which a cluster's own image may lack
    import openpyxl

    warnings.filterwarnings("ignore", module="openpyxl")  # of styles and extensions that it would not save again
    with file.open() as stream:
        held = io.BytesIO(stream.read())
    with closing(openpyxl.load_workbook(held, read_only=True, data_only=not with_formulas, keep_links=False)) as book:
        if not book.worksheets:
            raise Refused(
                f"{file.url} has no sheet that can be read. If it is 'Strict Open XML', save it as plain .xlsx."
            )
        yield {sheet.title: sheet for sheet in book.worksheets}


def _rows(file: InputFile, sheet: Any) -> _Rows:
    """Those that hold anything."""
    sheet.reset_dimensions()  # some tools declare too few, and the rest would be left out
    seen = 0
    for number, row in enumerate(sheet.iter_rows(), 1):
        if number > MAX_ROWS or (seen := seen + len(row)) > MAX_CELLS:
            raise _too_large(file, f"{MAX_ROWS:,} rows or {MAX_CELLS:,} cells")
        filled = ((index, cell) for index, cell in enumerate(row) if cell.value is not None)
        values = {index: cells.shown(cell.value, cell.number_format or "General") for index, cell in filled}
        if any(not isinstance(value, str) or value.strip() for value in values.values()):
            yield number, values


def _sheet_of(file: InputFile, sheets: dict[str, Any]) -> str | None:
    if given := file.dialect.get("sheet"):
        found = [given] if given in sheets else [name for name in sheets if name.strip().casefold() == given.casefold()]
        if not found:
            raise Refused(
                f"{file.url} has no sheet '{given}'. Its sheets are {_listed(sheets)}.{suggest(given, sheets)}"
            )
        return str(found[0])
    with_data = [name for name, sheet in sheets.items() if next(_rows(file, sheet), None)]
    with_data = [name for name in with_data if sheets[name].sheet_state == "visible"] or with_data
    if len(with_data) > 1:
        raise Refused(f"Several sheets of {file.url} hold data: {_listed(with_data)}. Choose one with --sheet.")
    return with_data[0] if with_data else None


def _listed(names: Collection[str]) -> str:
    return ", ".join(f"'{name}'" for name in itertools.islice(names, 50))


def _as_text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    return value.isoformat(" ") if isinstance(value, datetime.datetime) else "" if value is None else str(value)


def _header(
    file: InputFile, sheet: str, top: dict[int, dict[int, object]], wanted: Collection[str]
) -> tuple[headers.Header, dict[int, str]]:
    """With the names by the index of their column."""
    # A table may begin anywhere, and its title elsewhere.
    width = max(map(len, top.values()))
    left = min(min(values) for values in top.values() if len(values) > 1 or width == 1)
    lines = {
        number: [_as_text(values.get(index)).strip() for index in range(min(left, *values), max(values) + 1)]
        for number, values in top.items()
    }
    place, given = f"{file.url}, sheet '{sheet}'", file.dialect.get("header")
    found = headers.find(place, "row", lines, wanted or given or _likely_names(place, top), given)
    start = min(left, *top[found.number])
    named = {index for index in top[found.number] if found.is_in_the_file}
    names = {index: name for index, name in enumerate(found.names, start) if index in named or not found.is_in_the_file}
    return found, names


def _likely_names(place: str, top: dict[int, dict[int, object]]) -> list[str]:
    """Where rows of one cell lie above wider ones, and the job names no column that would tell which is the header."""
    first, wide = min(top), [number for number, values in top.items() if len(values) > 1]
    if not wide or wide[0] == first or len(wide) < len(top) / 3:
        return []
    row, below = top[wide[0]], [number for number in top if number >= wide[0]]
    is_text = all(isinstance(value, str) for value in row.values())
    if wide[0] - 1 in top and not (is_text and len(wide) >= 0.8 * len(below)):
        if is_text or min(top[first]) <= min(row):
            raise headers.title_or_header(place, "row", first)
        row = top[first]  # as pandas writes one column beside its index
    return [_as_text(value).strip() for value in row.values()]


def _refuse_formulas_without_results(file: InputFile, name: str, sheet: Any) -> None:
    """A program writes them so, and their cells would pass for empty ones. Most files need no second pass."""
    with file.open() as stream, zipfile.ZipFile(stream) as archive:
        if not any(_NO_RESULT.search(archive.read(each)) for each in archive.namelist() if "worksheets/" in each):
            return
    with _opened(file, with_formulas=True) as sheets:
        sheets[name].reset_dimensions()
        rows = itertools.islice(zip(sheet.iter_rows(), sheets[name].iter_rows(), strict=True), MAX_ROWS)
        for result, cell in (pair for row in rows for pair in zip(*row, strict=True)):
            if cell.data_type == "f" and result.value is None and result.data_type == "n":
                raise Refused(
                    f"{file.url}, sheet '{name}': the formula in {cell.coordinate} has never been computed. "
                    "Open the file in a spreadsheet and save it, or write the cell as text."
                )


def _scan(file: InputFile, wanted: Collection[str], start: int) -> FileStats:
    found = FileStats([piece := Piece(0)])
    with _opened(file) as sheets:
        sheet = _sheet_of(file, sheets)
        rows = _rows(file, sheets[sheet]) if sheet else iter(())
        if not (sheet and (top := dict(itertools.islice(rows, headers.SEARCHED_ROWS)))):
            return found
        header, names = _header(file, sheet, top, wanted)
        first, odd = header.number + header.is_in_the_file, OddRows(file)
        shapes = dict.fromkeys(names, "null")
        body = (values for number, values in itertools.chain(top.items(), rows) if number >= first)
        for values in itertools.islice(body, file.most_rows):
            piece.rows, piece.size = piece.rows + 1, piece.size + weight(values)
            odd.add(values)
            for index, value in values.items():
                shapes[index] = merge(shapes.get(index, "null"), shape_of(value))
        _refuse_formulas_without_results(file, sheet, sheets[sheet])
    found.warnings = [header.doubt] if header.doubt else odd.warnings()
    taken = set(names.values())
    names |= {index: _free(f"column_{index + 1}", taken) for index in shapes.keys() - names.keys()}
    # A column of several kinds, such as the ids 007 and 12, is text.
    columns = [(index, names[index], shapes[index] == "json") for index in sorted(shapes)]
    for index, name, is_mixed in columns:
        found.add_shape(name, "string" if is_mixed else shapes[index])
    return dataclasses.replace(found, dialect={"sheet": sheet, "first_row": first, "columns": columns})


def _free(name: str, taken: Collection[str]) -> str:
    return _free(f"{name}_", taken) if name in taken else name


def _read(file: InputFile, piece: Piece) -> Iterator[Item]:
    first, columns = file.dialect["first_row"], file.dialect["columns"]
    with _opened(file) as sheets:
        body = (values for number, values in _rows(file, sheets[file.dialect["sheet"]]) if number >= first)
        for position, values in enumerate(body, piece.position):
            row = {
                name: _as_text(values[index]) if is_text and index in values else values.get(index)
                for index, name, is_text in columns
            }
            yield Item(position, row)


FORMAT = Format((".xlsx", ".xlsm"), _scan, _read, _inspect, may_be_packed=False, rank=3, options=("header", "sheet"))
