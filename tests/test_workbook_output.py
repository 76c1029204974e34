"""An output that is a workbook, and the plain columns of that and of a CSV."""

import csv
import datetime
import io
import json
from decimal import Decimal

import openpyxl
import pyarrow as pa
import pytest

import raybatch
from raybatch.column_types import json_field
from raybatch.inputs import source
from raybatch.output import formats, workbook
from tests.support.helpers import write_jsonl

PLACE = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "tags": {"type": "array", "items": {"type": "string"}}},
}
ANSWER = {"city": "=Oslo", "tags": ["a", "b"]}


def sheets_of(file):
    book = openpyxl.load_workbook(file)
    assert all(cell.data_type != "f" and not cell.hyperlink for sheet in book for row in sheet for cell in row)
    return {sheet.title: list(sheet.values) for sheet in book}


def exported(rows):
    return sheets_of(io.BytesIO(formats.export("xlsx", rows)))


@pytest.fixture
def run(echo_session, tmp_path):
    echo, session = echo_session
    echo.bodies, echo.answer = [], lambda body: json.dumps(ANSWER)

    def run(rows, output="out.xlsx", **fields):
        session.run(write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / output, **fields)
        if output.endswith(".csv"):
            return list(csv.DictReader(io.StringIO((tmp_path / output).read_text("utf-8-sig"))))
        header, *lines = sheets_of(tmp_path / output)["Results"]
        return [dict(zip(header, line, strict=True)) for line in lines]

    return run


@pytest.mark.parametrize("output", ["out.xlsx", "out.csv"])
def test_parsed_becomes_plain_columns_and_the_inputs_own_stay(run, tmp_path, output):
    rows = [{"id": "007", "text": text, "meta": {"a": 1}, "parsed.city": "mine"} for text in ("a", None)]
    good, failed = run(rows, output, json_schema=PLACE)
    assert list(good)[:4] == list(rows[0]) and list(good)[-2:] == ["raybatch_parsed.city", "parsed.tags"]
    assert (good["id"], good["meta"], good["parsed.tags"]) == ("007", '{"a": 1}', '["a", "b"]')
    assert good["raybatch_parsed.city"] == ("'=Oslo" if output == "out.csv" else "=Oslo")
    assert failed["error"] and not failed["parsed.tags"]
    assert raybatch.results(tmp_path / output)["parsed"][0].as_py() == ANSWER


def test_a_summary_of_a_long_text_has_its_steps_as_columns_and_can_be_scored(run, tmp_path):
    steps = [
        {"name": "notes", "chunk": "text"},
        {"name": "summary", "gather": "notes", "prompt": "{{ notes | length }}", "json_schema": PLACE},
    ]
    [row] = run([{"city": "=Oslo", "text": "A sentence. " * 3000}], steps=steps)
    assert "text" not in row and row["summary.parsed.city"] == "=Oslo" and len(json.loads(row["notes"])) == 6
    assert "summary.parsed.city" in run([{"text": "a"}], "named.csv", steps=steps, columns="summary")[0]
    (copy := tmp_path / "copy.xlsx").write_bytes((tmp_path / "out.xlsx").read_bytes())
    for output in (tmp_path / "out.xlsx", copy):
        assert raybatch.evaluate(output, "city", column="summary.parsed.city").correct == 1


def test_what_a_sheet_cannot_hold_is_refused_before_the_work(run, echo_session, tmp_path, monkeypatch):
    rows = [{"id": 1, "text": "short"}, {"id": 2, "text": "😀" * 16_384}]
    with pytest.raises(raybatch.Refused, match=r"32,767 characters, and 'text' has more in row 2 .*--columns"):
        run(rows)
    with monkeypatch.context() as patch, pytest.raises(raybatch.Refused, match="holds 1 rows, and the input has 2"):
        patch.setattr(workbook, "MAX_ROWS", 1)
        run(rows, columns="id")
    assert not echo_session[0].bodies and not list(tmp_path.glob("*out*"))
    assert [row["id"] for row in run(rows, columns="id")] == [1, 2]


def test_an_empty_input_gives_a_header(run, tmp_path):
    assert run([{"text": "a"}], where="text = 'b'", allow_empty=True) == []
    assert sheets_of(tmp_path / "out.xlsx")["Results"][0][:2] == ("text", "response")


def test_texts_stay_texts_also_as_the_next_jobs_input(tmp_path):
    texts = [
        "007",
        "=1+1",
        "+49 30",
        "{=A1}",
        "1e5",
        "TRUE",
        "http://a.test",
        " two\nlines ",
        "<r>x</r>",
        "\0\x1b文😀 _x0001_",
    ]
    (path := tmp_path / "out.xlsx").write_bytes(formats.export("xlsx", pa.table({"=text": texts})))
    assert [row[0] for row in sheets_of(path)["Results"]][:-1] == ["=text", *texts[:-1]]
    assert [item.row["=text"] for item in source.rows_of(source.scan(source.files_of(str(path)), ()))] == texts


@pytest.mark.parametrize(
    ("value", "cell"),
    [
        (999_999_999_999_999, 999_999_999_999_999),
        (1234567890123456789, "1234567890123456789"),
        (0.1, 0.1),
        (float("nan"), None),
        (float("-inf"), "-inf"),
        (True, True),
        (Decimal("12.50"), 12.5),
        (Decimal("0.1234567890123456789"), "0.1234567890123456789"),
        (datetime.date(2024, 2, 29), datetime.datetime(2024, 2, 29)),
        (datetime.date(1850, 1, 1), "1850-01-01"),
        (datetime.datetime(2024, 1, 2, 3, 4, 5), datetime.datetime(2024, 1, 2, 3, 4, 5)),
        (datetime.datetime(2024, 1, 2, tzinfo=datetime.UTC), "2024-01-02 00:00:00+00:00"),
        (datetime.time(23, 59), datetime.time(23, 59)),
        (b"\xff", "/w=="),
    ],
)
def test_a_value_that_excel_would_change_is_text(value, cell):
    assert exported(pa.table({"id": [1], "value": [value]}))["Results"][1] == (1, cell)


def test_what_only_the_results_show_to_be_too_much_goes_onto_other_sheets(monkeypatch, caplog):
    monkeypatch.setattr(workbook, "MAX_ROWS", 3)
    long = "".join(f"{number}😀" for number in range(8000))
    sheets = exported(pa.table({"text": ["a", "b", "c", long]}))
    assert sheets["Results"] == [("text",), ("a",), ("b",), ("c",)]
    assert sheets["Results 2"][1][0].endswith("[The whole text is on the sheet 'Long texts'.]")
    assert {row[:2] for row in sheets["Long texts"][1:]} == {("Results 2", "A2")}
    assert "".join(row[2] for row in sheets["Long texts"][1:]) == long
    assert "too long for a cell" in caplog.text and "on 2 sheets" in caplog.text


def test_results_of_no_one_type_get_a_column_for_each_key_that_any_row_has():
    many = {str(number): number for number in range(101)}
    values = [{"a": 1, "b": {"c": 2}, "d": {"e": 1}}, None, {"b": {"c": "x"}, "d": 5, "late": many}]
    rows = pa.table([[each and json.dumps(each) for each in values]], schema=pa.schema([json_field("parsed")]))
    header, first, _, last = exported(rows)["Results"]
    assert header == ("parsed.a", "parsed.b.c", "parsed.d", "parsed.late")
    assert first == (1, 2, '{"e": 1}', None) and last == (None, "x", 5, json.dumps(many))
