"""Reads CSV and TSV files as people save them. Every cell is text, so that an id keeps its leading zeros."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from raybatch.column_types import as_text
from raybatch.datatypes import Fields, Item, chunked
from raybatch.errors import Refused
from raybatch.inputs import formula_guard, headers
from raybatch.inputs.files import InputFile
from raybatch.inputs.formats import MAX_LINE_BYTES, FileStats, InputFormat, Split, line_too_long
from raybatch.inputs.headers import OddRowFinder, filled

_SEPARATORS = ",;\t|"
_HEAD_BYTES = 1 << 16
_HEADER_SEARCH_LINES = headers.SEARCHED_ROWS
_HEADER_SEARCH_CHARACTERS = 4 << 20
_QUOTING_SEARCH_ROWS = 10_000  # where only a file's first rows are wanted
_ENCLOSED = re.compile(r'"(?:[^"]++|"")*+"')


def _inspect(file: InputFile) -> None:
    """Refuse a file that is not UTF-8 text."""
    with file.open() as stream:
        before, nul, _ = stream.read(_HEAD_BYTES).partition(b"\0")
    if nul and not (b"\n" in before and as_text(before) is not before):  # damaged text has a line before its first NUL
        raise _not_text(file)


def _not_text(file: InputFile) -> Refused:
    return Refused(f"{file.url} is not UTF-8 text. Save it as 'CSV UTF-8'.")


def scan(file: InputFile, wanted: Collection[str], start: int) -> FileStats:
    """Find a file's dialect, and count its rows.

    `wanted` holds the columns that the job reads, which tell the header from a title above it.
    """
    dialect = _find_header(file, wanted)
    found = FileStats(splits=[Split(0)], dialect=dialect)
    odd = OddRowFinder(file)
    if dialect:
        with file.open() as stream:
            if formula_guard.is_in(stream):
                dialect |= {"is_guarded": True, "names": list(map(formula_guard.remove, dialect["names"]))}
        for name in dialect["names"]:
            found.add_shape(name, "string")
        dialect["quoting"] = file.dialect.get("quoting") or _quoting(file, dialect)
        for item in itertools.islice(_items(file, dialect, 0), file.max_rows):
            found.splits[0].rows += 1
            found.splits[0].size += item.size
            found.bad_rows += item.error is not None
            odd.add(item.row)
        found.warnings = [doubt] if (doubt := dialect.pop("doubt", "")) else odd.warnings()
    return found


def read(file: InputFile, split: Split) -> Iterator[Item]:
    return _items(file, file.dialect, split.position)


def _is_tsv(file: InputFile) -> bool:
    return bool(file.dialect.get("is_tsv", ".tsv" in file.name.lower()[-8:]))


def _quoting(file: InputFile, dialect: Fields) -> str:
    """Return "csv" or "none", the file's quoting. CSV has quoting. TSV has none, unless the file shows that it has."""
    if dialect["separator"] != "\t":
        return "csv"
    with _text_lines(file) as first, _text_lines(file) as second:
        most = file.max_rows and max(file.max_rows, _QUOTING_SEARCH_ROWS)
        plain = itertools.islice(_body_reader(first, dialect | {"quoting": "none"}), most)
        both_parses = plain, itertools.islice(_body_reader(second, dialect), most)
        verdict = _has_quoting(*both_parses, len(dialect["names"]), not _is_tsv(file), dialect["is_header_quoted"])
    if verdict is None:
        raise Refused(
            f"{file.url} has cells that begin with a quote, which may enclose the cell or be part of its text. "
            "Give --quoting csv if a spreadsheet or pandas wrote it, and --quoting none if each line is one row."
        )
    return "csv" if verdict else "none"


def _body_reader(lines: Iterator[str], dialect: Fields) -> Any:
    """Return a `csv.reader` of the lines below the header."""
    return csv.reader(
        itertools.islice(lines, dialect["header_line"], None),
        delimiter=dialect["separator"],
        skipinitialspace=dialect["is_spaced"],
        quoting=csv.QUOTE_NONE if dialect.get("quoting") == "none" else csv.QUOTE_MINIMAL,
        strict=True,
    )


@contextmanager
def _text_lines(file: InputFile) -> Iterator[Iterator[str]]:
    def lines(text: io.TextIOWrapper) -> Iterator[str]:
        for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_BYTES + 1), ""), 1):
            if len(line) > MAX_LINE_BYTES:
                raise line_too_long(file, f"line {number}")
            yield line

    csv.field_size_limit(MAX_LINE_BYTES)
    try:
        with io.TextIOWrapper(file.open(), encoding="utf-8-sig", newline="") as text:
            yield lines(text)
    except UnicodeDecodeError:
        raise _not_text(file) from None


def _find_header(file: InputFile, wanted: Collection[str]) -> Fields:
    """Return the dialect that a file's first lines show: its separator, header line and names. It may be empty."""
    with _text_lines(file) as lines:
        with_text = (each for each in _records(lines) if each[1].strip(_SEPARATORS + ' "\r\n'))
        groups = chunked(with_text, lambda each: len(each[1]), _HEADER_SEARCH_CHARACTERS, _HEADER_SEARCH_LINES)
        texts = dict(next(groups, []))
    texts = {
        number: line for number, line in texts.items() if _parse_line(line)[1][0].lower() != "sep="
    }  # Excel's hint
    if not texts:
        return {}
    given = file.dialect.get("header")
    marks = _separator_for(given, list(texts.values()), _is_tsv(file)) if given else _SEPARATORS
    parsed = {number: _parse_line(line, marks) for number, line in texts.items()}
    header = headers.find(file.url, "line", {number: cells for number, (_, cells) in parsed.items()}, wanted, given)
    number = header.number
    names = header.names
    separator = "\t" if len(names) == 1 and _is_tsv(file) else parsed[number][0]  # so its one column may hold commas
    if not header.is_in_the_file:  # where ", " may be within a text
        is_spaced = separator != "\t" and all(f"{separator} " in line for line in texts.values())
        found = {"separator": separator, "is_spaced": is_spaced, "names": names, "is_header_quoted": False}
        return found | {"header_line": number - len(io.StringIO(texts[number], newline="").readlines())}
    is_spaced = f"{separator} " in texts[number]  # as in "id, text"
    found = {"separator": separator, "is_spaced": is_spaced, "header_line": number, "names": names}
    found["doubt"] = header.doubt
    return found | {"is_header_quoted": any(cell.startswith('"') for cell in texts[number].split(separator))}


def _separator_for(names: list[str], lines: list[str], is_tsv: bool) -> str:
    """Return the separator that gives the most lines a cell for each name."""
    marks = "\t" if is_tsv else _SEPARATORS

    def fit(mark: str) -> tuple[int, int]:
        rows = [_parse_line(line, mark)[1] for line in lines]
        signs = sum(_misparse_signs(line, mark, cells) for line, cells in zip(lines, rows, strict=True))
        return sum(len(cells) == len(names) for cells in rows), -signs

    return max(marks, key=fit)


def _misparse_signs(line: str, separator: str, cells: list[str]) -> int:
    """Count the signs that a separator is really part of a text: it leaves quotes in cells, or a space follows it."""
    return "".join(cells).count('"') + (f"{separator} " in line and f'{separator} "' not in line)


def _records(lines: Iterator[str]) -> Iterator[tuple[int, str]]:
    """Yield each record with the number of its last line, since a quoted cell may hold line breaks."""
    numbered = enumerate(lines, 1)
    for number, record in numbered:
        is_open = False
        if record.count('"') % 2:
            before_the_quote = f",{record}".replace('""', "").rpartition('"')[0].rstrip(" ")
            is_open = before_the_quote[-1] in _SEPARATORS
        for _, line in itertools.islice(numbered, _HEADER_SEARCH_LINES if is_open else 0):
            number = number + 1
            record = record + line
            if record.count('"') % 2 == 0:
                break
        yield number, record


def _parse_line(line: str, marks: str = _SEPARATORS) -> tuple[str, list[str]]:
    """Return the separator that gives a line the most cells, and those cells."""
    lines = list(io.StringIO(line, newline=""))
    parsed = ((mark, next(csv.reader(lines, delimiter=mark, skipinitialspace=True))) for mark in marks)
    separator, cells = max(parsed, key=lambda each: (len(each[1]), -_misparse_signs(line, *each)))
    return separator, [cell.strip() for cell in cells]


def _items(file: InputFile, dialect: Fields, position: int) -> Iterator[Item]:
    """Yield a file's rows. One with more cells than the header has an error."""
    names = dialect["names"]
    skipped = dialect["header_line"]
    with _text_lines(file) as lines:
        records = _body_reader(lines, dialect)
        is_guarded = dialect.get("is_guarded")
        number = skipped + 1
        try:
            for cells in records:
                if filled(cells):
                    cells = list(map(formula_guard.remove, cells)) if is_guarded else cells
                    item = Item(position, dict(itertools.zip_longest(names, cells[: len(names)])))
                    item.size = sum(map(len, cells)) + 32 * len(names)
                    if filled(cells[len(names) :]):
                        item.error = (
                            f"{file.name}, line {number} has {len(cells)} cells and the header has {len(names)}; "
                            "a cell that holds the separator needs quotes."
                        )
                    yield item
                    position += 1
                number = skipped + records.line_num + 1
        except csv.Error as error:
            if "field limit" in str(error):
                raise line_too_long(file, f"line {number}, with the lines that its quotes enclose") from None
            # After a stray quote, nobody can say where the later rows begin.
            raise Refused(f"{file.url}, line {number}: a quoted cell is not closed properly ({error}).") from None


def _has_quoting(
    as_plain: Iterable[list[str]], as_quoted: Iterator[list[str]], width: int, by_default: bool, is_header_quoted: bool
) -> bool | None:
    """Return whether quotes enclose a TSV's cells, from its rows as parsed both ways. None means that it is unclear."""
    plain = _quoting_evidence(as_plain, width)
    if not plain["starts with a quote"]:
        return by_default or is_header_quoted
    is_shown = is_header_quoted or plain["doubled"] > 0
    try:
        quoted = _quoting_evidence(as_quoted, width)
    except csv.Error:
        return None if plain["ragged"] and (is_shown or by_default) else False
    if quoted["ragged"] != plain["ragged"]:
        return quoted["ragged"] < plain["ragged"]
    if quoted["rows"] != plain["rows"]:  # each parse gives a whole table, and not the same one
        return True if is_header_quoted else None if is_shown or by_default or width == 1 else False
    if is_shown or by_default:
        return True
    # Excel quotes a cell for its comma, and some tools quote every text. Neither leaves a quote bare.
    may_be = plain["comma"] or plain["starts with a quote"] >= plain["rows"] > 1
    return None if may_be and not plain["bare"] else False


def _quoting_evidence(rows: Iterable[list[str]], width: int) -> Counter[str]:
    """Count the rows, the ragged rows, and the cells with each use of quotes."""
    signs: Counter[str] = Counter()
    for cells in rows:
        if any(cell.strip() for cell in cells):
            signs["rows"] += any(cell.strip() not in ("", '""') for cell in cells)
            signs["ragged"] += len(cells) < width or any(cell.strip() for cell in cells[width:])
            for cell in (each for each in cells if '"' in each):
                signs["starts with a quote"] += cell.startswith('"')
                is_enclosed = bool(_ENCLOSED.fullmatch(cell))
                signs["bare"] += not is_enclosed
                signs["doubled"] += is_enclosed and ('""' in cell[1:-1] or cell == '""')
                signs["comma"] += is_enclosed and "," in cell
    return signs


FORMAT = InputFormat((".csv", ".tsv"), scan, read, _inspect, options=("header", "quoting"))
