"""A workbook gives its stored values. No Ray here."""

import datetime
import re
import zipfile

import pytest

from raybatch import Refused
from raybatch.inputs import excel
from tests.support.formats import sheets
from tests.test_datasets import read
from tests.test_readers import load, rows_of

TABLE = [["id", "text"], [1, "a"], [2, "b"]]
ROWS = [{"id": 1, "text": "a"}, {"id": 2, "text": "b"}]


def rewritten(path, change, part="worksheets/"):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, data in members.items():
            archive.writestr(name, change(data) if part in name else data)
    return path


@pytest.mark.parametrize(
    ("value", "number_format", "seen"),
    [
        (12.0, "General", 12),
        (1 / 3, "General", 1 / 3),
        (1234567890123456, "General", 1234567890123456),
        (2.5, "0", 2.5),
        (42, "00000", "00042"),
        (42.5, "00000", 42.5),
        (-42, "00000", -42),
        (0, "[Red]000", "000"),
        (42, '"T-"0000', "T-0042"),
        (1234567, "000\\-00\\-0000", "001-23-4567"),
        (5551234567, "(###) ###-####", "(555) 123-4567"),
        (0.155, "0%", 0.155),
        (2.675, "0.00", 2.675),
        (-1234.5, '#,##0.00\\ "€"', -1234.5),
        (1234.5, "[$$-409]#,##0.00", 1234.5),
        (-5, "#,##0_);[Red]\\(#,##0\\)", -5),
        (0.5, "#.##", 0.5),
        (1500.0, "0.00E+00", 1500),
        (0.25, "# ?/?", 0.25),
        (1500, "#,##0,", 1500),
        (7, "[>100]0.0;0", 7),
        (1234.5, "#,##0.00 USD", 1234.5),
        (20240301, "mm-dd-yy", 20240301),
        (0.5, "h:mm:ss.000", datetime.time(12)),
        (501, "[<=99999]00000;00000\\-0000", "00501"),
        (5011234, "[<=99999]00000;00000\\-0000", "00501-1234"),
        (1234567890, "000.000.000\\-00", "012.345.678-90"),
        ("a_x000D_\nb_x0020_", "General", "a\nb_x0020_"),
        (datetime.datetime(2024, 3, 1), '[$-F800]dddd\\,\\ mmmm "the" dd', datetime.date(2024, 3, 1)),
        (datetime.datetime(2024, 3, 1), "m/d/yy h:mm", datetime.datetime(2024, 3, 1)),
        (datetime.timedelta(hours=26, minutes=5), "[h]:mm:ss", datetime.timedelta(hours=26, minutes=5)),
    ],
)
def test_only_the_format_of_an_id_changes_a_cell(tmp_path, value, number_format, seen):
    [row] = read(sheets(tmp_path / "a.xlsx", Rows=[["text"], [(value, number_format)]]))
    assert repr(row["text"]) == repr(seen)


def test_dates_are_dates_and_ids_keep_their_zeros(tmp_path):
    day = datetime.date(2024, 2, 29)
    lines = [["id", "zip", "day", "text", "n"], ["007", (501, "00000"), day, "é\nx", 1], [12, None, day, True, 1.5]]
    scanned, items = load(sheets(tmp_path / "a.xlsx", Rows=lines))
    assert [list(item.row.values()) for item in items] == [
        ["007", "00501", day, "é\nx", 1],
        ["12", None, day, "TRUE", 1.5],
    ]
    assert list(map(str, scanned.schema.types)) == ["string", "string", "date32[day]", "string", "double"]


@pytest.mark.parametrize("wanted", [("text",), ()])
@pytest.mark.parametrize(
    "lines",
    [
        [["Tickets"], ["March"], [], *TABLE],
        [["Tickets"], *([None, None, *line] for line in TABLE)],
        [[], [" id ", "text", " "], [1, "a"], [], [" "], [2, "b"]],
    ],
)
def test_a_table_may_lie_anywhere_below_a_title(tmp_path, lines, wanted):
    assert rows_of(sheets(tmp_path / "a.XLSX", Rows=lines), wanted=wanted) == ROWS


def test_a_sheet_without_a_header_and_a_column_without_a_name(tmp_path):
    path = sheets(tmp_path / "a.xlsx", Rows=TABLE[1:])
    assert read(path, header=["id", "text"]) == ROWS
    with pytest.raises(Refused, match="sheet 'Rows' seems to have no header"):
        read(path)
    assert read(sheets(path, Rows=[*TABLE, [3, "c", "note"]]))[2] == {"id": 3, "text": "c", "column_3": "note"}


def test_a_header_of_one_cell_is_never_taken_for_a_title(tmp_path):
    path = sheets(tmp_path / "a.xlsx", Rows=[[None, "text"], [0, "a"], [1, "b"]])
    assert rows_of(path, wanted=()) == [{"column_1": 0, "text": "a"}, {"column_1": 1, "text": "b"}]
    sheets(path, Rows=[["question"], ["a", "note"], ["b"]])
    with pytest.raises(Refused, match=r"row 1 .* may be a title or the header"):
        rows_of(path, wanted=())
    assert [row["question"] for row in read(path, header=["question"])] == ["a", "b"]


def test_a_formula_gives_its_result_and_is_refused_without_one(tmp_path):
    path = sheets(tmp_path / "a.xlsx", Rows=[*TABLE, [3, "=B2&B3"], [4, '=""']])
    with pytest.raises(Refused, match="the formula in B4 has never been computed"):
        read(path)
    rewritten(
        path, lambda data: re.sub(rb"B3</f><v ?(/>|></v>)", b"B3</f><v>ab</v>", data.replace(b"><f>", b' t="str"><f>'))
    )
    assert [row["text"] for row in read(path)] == ["a", "b", "ab", None]


def test_several_sheets_are_listed(tmp_path):
    path = sheets(tmp_path / "a.xlsx", Notes=[["text"], ["A note"]], Empty=[], Tickets=TABLE)
    with pytest.raises(Refused, match=r"hold data: 'Notes', 'Tickets'. Choose one with --sheet"):
        read(path)
    with pytest.raises(Refused, match=r"no sheet 'Ticket'.*Did you mean 'Tickets'"):
        read(path, sheet="Ticket")
    (tmp_path / "~$a.xlsx").write_text("Excel's lock")
    assert read(tmp_path, sheet="tickets") == ROWS


def test_a_sheet_that_declares_too_few_rows_loses_none(tmp_path):
    path = rewritten(sheets(tmp_path / "a.xlsx", Rows=TABLE), lambda data: data.replace(b'"A1:B3"', b'"A1"'))
    assert read(path) == ROWS


def test_a_workbook_past_a_limit_is_refused(tmp_path):
    path = tmp_path / "a.xlsx"
    rewritten(sheets(path, Rows=TABLE), lambda data: re.sub(rb'r="([AB]?)3"', rb'r="\g<1>99999999999"', data))
    with pytest.raises(Refused, match="limit of 1,048,576 rows"):
        read(path)
    rewritten(sheets(path, Rows=TABLE), lambda data: data + b" " * excel.MAX_UNPACKED_BYTES)
    with pytest.raises(Refused, match="limit of 256 MiB unpacked"):
        read(path)
    with path.open("wb") as file:
        file.truncate(excel.MAX_BYTES + 1)
    with pytest.raises(Refused, match="limit of 50 MiB"):
        read(path)
