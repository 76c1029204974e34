"""A file's rows and values arrive whole and as they are stored, and a score counts only what is right."""

import codecs
import csv
import datetime
import gzip
import json
import random
import re
import shutil

import openpyxl
import pytest
from openpyxl.styles.numbers import BUILTIN_FORMATS

import raybatch
from raybatch import Refused, storage
from raybatch.errors import NoRows
from raybatch.inputs import jsonl, source
from tests.support.formats import saved_dataset, sheets
from tests.support.helpers import numbered, picture, write_jsonl
from tests.test_datasets import JOB, read
from tests.test_readers import rows_of
from tests.test_resume import planned
from tests.test_workbooks import ROWS, TABLE, rewritten


def stored_run(tmp_path, **fields):
    """Begin a run, and return its rows as a rerun reads them."""
    plan = planned(tmp_path, **JOB, **fields)
    return [item.row for item in source.rows_of(plan.source)]


def as_begun_earlier(tmp_path, change=lambda record: None):
    """Take out of a stored plan what the earlier releases did not write."""
    record = json.loads((path := tmp_path / "out/_raybatch/plan.json").read_text())
    for file in record["input"]["files"]:
        for name in ("skips_no_data", "merged_columns", "timestamps", "is_guarded"):
            file["dialect"].pop(name, None)
    change(record)
    path.write_text(json.dumps(record))


@pytest.mark.slow
def test_the_output_of_an_unfinished_run_is_no_input(echo_session, tmp_path):
    server, session = echo_session
    job = {"input": numbered(tmp_path / "in.jsonl", 20), "part_rows": 5}
    session.run(output=tmp_path / "runs/done", **job)
    server.fault = lambda body: (401, {}, "expired") if body["messages"][0]["content"] == "row 19" else None
    with pytest.raises(raybatch.JobFailed):
        session.run(output=tmp_path / "runs/first", **job)
    server.fault = lambda body: None
    for given in ("runs/first", "runs", "runs/*/part-*", "runs/**/*.parquet", "runs/first/part-000000.parquet"):
        with pytest.raises(Refused, match=f"the run at {tmp_path}/runs/first is not finished"):
            session.run(tmp_path / given, tmp_path / "second", allow_empty=True)
    assert len(read(tmp_path / "runs/d*")) == 20
    session.run(output=tmp_path / "runs/first", **job)
    assert session.run(tmp_path / "runs", tmp_path / "second").rows_done == 40


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("out", {"prompt": "{{ text }}"}),
        ("out.csv", {"prompt": "{{ text }}", "name": "named", "columns": ["text"]}),
        ("out.csv", {"prompt": "{{ text }}", "columns": ["text"]}),
        ("out.csv", {"steps": [{"name": "one", "prompt": "{{ text }}"}, {"name": "two", "prompt": "{{ text }}!"}]}),
    ],
    ids=["folder", "named", "renamed-error", "steps"],
)
def test_an_output_is_an_input_once_it_is_finished_and_while_it_is_replaced(echo_session, tmp_path, name, fields):
    server, session = echo_session
    rows = [{"text": f"+{index} a", "error": "of the input"} for index in range(4)]
    output = tmp_path / "runs" / name

    def fail(**more):
        server.fault = lambda body: (401, {}, "expired") if body["messages"][0]["content"] == "+3 a" else None
        with pytest.raises(raybatch.JobFailed):
            session.run(tmp_path / "in.jsonl", output, **fields, **more)
        server.fault = lambda body: None

    write_jsonl(tmp_path / "in.jsonl", rows)
    fail()
    for given in (output, output.parent):
        with pytest.raises(Refused, match=f"the run at {output} is not finished"):
            read(given)
    session.run(tmp_path / "in.jsonl", output, **fields)
    fail(overwrite=True)
    assert raybatch.status(output).replacement
    for given in (output, output.parent, output.parent / "**"):
        assert sorted(row["text"] for row in read(given)) == [row["text"] for row in rows]
    assert raybatch.evaluate(output, "text", column="text").rows == 4


def test_a_run_that_finishes_after_its_parts_are_listed_is_no_input_yet(tmp_path, monkeypatch):
    list_files = storage.list_files

    def list_and_finish(*arguments, **options):
        found = list_files(*arguments, **options)
        (tmp_path / "_SUCCESS").touch()
        return found

    monkeypatch.setattr(storage, "list_files", list_and_finish)
    write_jsonl(tmp_path / "_raybatch/plan.json", [{}])
    write_jsonl(tmp_path / "part-000000.jsonl", ROWS)
    with pytest.raises(Refused, match="is not finished"):
        read(tmp_path)


@pytest.mark.parametrize("store", ["disk", pytest.param("s3", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("output", "records", "written", "inputs"),
    [
        ("b", "b", "b/part-000007.jsonl", ["", "b", "*", "**/*.jsonl", "b/part-*7.jsonl", "b/part-000007.jsonl"]),
        ("b", "b", None, ["", "b", "*/*.jsonl"]),  # as a job of steps, which writes its parts last
        ("b.jsonl", ".b.jsonl.raybatch", None, ["", "*.jsonl", "b.jsonl"]),
        ("b.jsonl", ".b.jsonl.raybatch", "b.jsonl", ["", "**", "b.jsonl"]),  # too many of its rows failed
    ],
)
def test_an_unfinished_run_is_seen_through_any_folder_or_glob(
    request, tmp_path, store, output, records, written, inputs
):
    root = request.getfixturevalue("s3") if store == "s3" else str(tmp_path)

    def put(name):
        storage.replace(*storage.locate(f"{root}/{name}"), b'{"text": "a"}\n')

    for name in filter(None, ("a.jsonl", f"{records}/_raybatch/plan.json", written)):
        put(name)
    for given in inputs:
        with pytest.raises(Refused, match=re.escape(f"the run at {root}/{output} is not finished")):
            read(f"{root}/{given}")
    assert len(read(f"{root}/a*")) == 1
    (
        put(f"{records}/_SUCCESS"),
        put(f"{records}/_raybatch/replacements/1/_raybatch/plan.json"),
    )  # a replacement is under way
    assert len(read(root)) == 1 + bool(written)


@pytest.mark.parametrize(
    ("others", "table", "flag", "count"),
    [
        (["big.xlsx"], "one.csv", "xlsx", 100),
        ([f"{n}.md" for n in range(7)], "manifest.json", "text", 7),
        ([f"{n}.png" for n in range(7)], "manifest.json", "image", 7),
        (["0.png", "1.png"], "one.csv", "image", 2),
        (["0.png", "0.txt"], None, "text", 1),
        (["old.xls"], "one.csv", "csv", 1),
        (["more.csv.bz2"], "one.csv", "csv", 1),
    ],
)
def test_a_folder_of_several_formats_needs_a_choice(tmp_path, others, table, flag, count):
    for name in others:
        (tmp_path / name).write_bytes(picture("red") if name.endswith(".png") else b"Some text")
    if "big.xlsx" in others:
        sheets(tmp_path / "big.xlsx", Rows=[["text"], *([f"row {n}"] for n in range(100))])
    if table:
        (tmp_path / table).write_text("text\na\n" if table == "one.csv" else json.dumps({"text": others}))
    with pytest.raises(Refused, match=f"several formats.*--input-format {flag}"):
        read(tmp_path)
    assert len(read(tmp_path, input_format=flag)) == count


@pytest.mark.slow
def test_a_saved_dataset_hides_no_data_beside_it(tmp_path):
    saved = saved_dataset(tmp_path, ROWS * 2)["input"]
    (tmp_path / "README.md").write_text("About the data")
    assert len(read(tmp_path)) == len(read(saved)) == 5
    write_jsonl(tmp_path / "more.jsonl", ROWS)
    with pytest.raises(Refused, match=r"holds a saved dataset and also more\.jsonl"):
        read(tmp_path)


def test_code_and_a_tables_own_images_are_no_other_data(tmp_path):
    write_jsonl(tmp_path / "train/metadata.jsonl", rows := [{"file_name": "a b.png"}])
    (tmp_path / "train/a b.png").write_bytes(picture("red"))
    for name in ("README.md", "hooks.py", "job.yaml"):
        (tmp_path / name).write_text("# Nothing")
    assert read(tmp_path) == rows


def test_a_missing_file_on_the_web_is_no_empty_input(files):
    with pytest.raises(Refused, match="does not exist") as refusal:
        read(f"{files}/gone.jsonl?sig=x")
    assert not isinstance(refusal.value, NoRows)


def test_an_underscore_hides_no_document_or_photo(tmp_path):
    for name in ("site/a.md", "site/_posts/b.md", "site/_index.md", "site/.git/c.md", "photos/_DSC0001.jpg"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("x")
    assert [row["name"] for row in read(tmp_path / "site")] == ["_index.md", "_posts/b.md", "a.md"]
    assert [row["name"] for row in read(tmp_path / "site/*.md")] == ["_index.md", "a.md"]
    assert [row["name"] for row in read(tmp_path / "photos")] == ["_DSC0001.jpg"]


def test_a_run_that_began_by_skipping_files_goes_on_so(tmp_path):
    write_jsonl(tmp_path / "in/a.jsonl", ROWS)
    stored_run(tmp_path, input=tmp_path / "in")
    sheets(tmp_path / "in/b.xlsx", Rows=TABLE)
    with pytest.raises(Refused, match="several formats"):
        stored_run(tmp_path, input=tmp_path / "in")
    as_begun_earlier(tmp_path)
    assert stored_run(tmp_path, input=tmp_path / "in") == ROWS


def dataset(folder, subset):
    for name in ("p1", "p2", "p10", "_p3", "more/train", "more/test"):
        write_jsonl(folder / f"{name}.jsonl", [{"text": name}])
    (folder / "more/config.json").write_text('{"text": "no data"}')
    (folder / "README.md").write_text(f"---\nconfigs:\n- config_name: default\n  {subset}\n---\n")
    return folder


OVERLAPPING = "data_files: [{split: full, path: 'p*.jsonl'}, {split: mini, path: p1.jsonl}]"


@pytest.mark.slow
@pytest.mark.parametrize(
    "subset",
    [
        OVERLAPPING,
        "data_files: [{split: twice, path: [p2.jsonl, '*p?.jsonl']}, {split: rest, path: 'more/**'}]",
        "data_files: 'more/*'",
        "data_dir: more",
    ],
)
def test_a_card_gives_the_rows_of_load_dataset(tmp_path, subset):
    import datasets

    path = dataset(tmp_path / "in", subset)
    expected = datasets.load_dataset(str(path), cache_dir=tmp_path / "cache")
    for split, rows in expected.items():
        assert read(path, split=split) == rows.to_list()
    everything = sorted((row.get("split", next(iter(expected))), row["text"]) for row in read(path))
    assert everything == sorted((split, text) for split, rows in expected.items() for text in rows["text"])


def test_a_run_on_overlapping_splits_resumes(tmp_path):
    first = stored_run(tmp_path, input=dataset(tmp_path / "in", OVERLAPPING))
    assert len(first) == 4 and stored_run(tmp_path, input=tmp_path / "in") == first


def test_a_run_that_began_without_a_file_of_its_split_goes_on_so(tmp_path):
    job = {"input": tmp_path / "in", "split": "full"}
    dataset(tmp_path / "in", "data_files: [{split: full, path: [p2.jsonl, p10.jsonl]}]")
    first = stored_run(tmp_path, **job)
    as_begun_earlier(tmp_path)
    dataset(tmp_path / "in", OVERLAPPING)
    assert stored_run(tmp_path, **job) == first


@pytest.mark.parametrize(
    ("subset", "message"),
    [("data_files: [p1.jsonl, p7.jsonl]", "p7.jsonl, which is missing"), ("field: rows", "the option 'field'")],
)
def test_a_card_that_cannot_be_followed_is_refused(tmp_path, subset, message):
    with pytest.raises(Refused, match=message):
        read(dataset(tmp_path, subset))


def test_a_cell_has_openpyxls_value_under_every_built_in_format(tmp_path):
    chance = random.Random(0)
    others = ["0.00;[Red]0.00", "yyyy-mm-dd", "#\\ ##0", '#,##0.00\\ "€"', "[$$-409]#,##0.00", "00.0", '0 "kg"']
    formats = [*BUILTIN_FORMATS.values(), *others]
    numbers = [-1234.5, 2.5, 0, 0.1 + 0.2, 45352, 45352 + 1439 / 1440, 0.999, 1234567]
    numbers += [chance.uniform(-1, 1) * 10 ** chance.randint(-8, 5) for _ in range(25)]
    cells = [(number, each) for number in numbers for each in formats]
    path = sheets(tmp_path / "a.xlsx", Rows=[[f"c{index}" for index in range(len(cells))], cells])
    _, expected = openpyxl.load_workbook(path).active.values
    [row] = rows_of(path, wanted=["c0"])
    for cell, stored, found in zip(cells, expected, row.values(), strict=True):
        if type(found) is datetime.date:
            found = datetime.datetime.combine(found, datetime.time())
        assert (found, type(found)) == (stored, type(stored)), cell


@pytest.mark.slow
def test_stored_values_reach_the_model_and_the_output(echo_session, tmp_path):
    _, session = echo_session
    late, day = datetime.datetime(2024, 3, 1, 23, 59), datetime.datetime(2024, 3, 2)
    span = datetime.timedelta(hours=26)
    lines = [
        ["n", "when", "span"],
        [(-1234.5, "0.00;[Red]0.00"), (late, "mm-dd-yy"), span],
        [(2.5, "0"), (day, "mm-dd-yy"), span],
    ]
    session.run(sheets(tmp_path / "a.xlsx", Rows=lines), tmp_path / "out", prompt="{{ n }} {{ when }}")
    found = raybatch.results(tmp_path / "out").to_pydict()
    assert (found["n"], found["when"], found["span"]) == ([-1234.5, 2.5], [late, day], [span, span])
    assert re.fullmatch(r"echo: -1234\.5 2024-03-01.23:59:00", found["response"][0])


def test_a_date_under_an_east_asian_built_in_format_is_a_date(tmp_path):
    path = sheets(tmp_path / "a.xlsx", Rows=[["text"], [(45352, "mm-dd-yy")]])
    rewritten(path, lambda data: data.replace(b'numFmtId="14"', b'numFmtId="31"'), "styles")
    assert read(path) == [{"text": datetime.date(2024, 3, 1)}]


def test_a_merged_range_has_its_value_in_each_cell(tmp_path):
    lines = [["Tickets"], ["team", "text", "note"], ["red", "a", "x"], [None, "b"], ["blue", "c"], [], ["green", "d"]]
    book = openpyxl.load_workbook(path := sheets(tmp_path / "a.xlsx", Rows=lines))
    for cells in ("A1:C1", "A3:A4", "B5:C6", "A7:A8"):
        book.active.merge_cells(cells)
    book.save(path)
    assert [tuple(row.values()) for row in read(path)] == [
        *(("red", "a", "x"), ("red", "b", None), ("blue", "c", "c"), (None, "c", "c")),
        *(("green", "d", None), ("green", None, None)),
    ]


@pytest.mark.parametrize(
    ("cell", "calculates_on_load", "expected"),
    [
        ("><f>1+1</f><v>0</v>", True, None),
        ('><f t="shared" si="0"/>', False, None),
        (">\n<f>1+1</f>\n<v/>\n", False, None),
        (' t="str"><f>A2</f>', False, None),
        ("><f>1-1</f><v>0</v>", False, 0),
        ("><f>1+1</f><v>2</v>", True, 2),
    ],
)
def test_a_formula_that_was_never_calculated_is_refused(tmp_path, cell, calculates_on_load, expected):
    path = sheets(tmp_path / "a.xlsx", Rows=[["id", "text"], [1, "=1"]])
    rewritten(path, lambda data: re.sub(rb'<c r="B2".*?</c>', f'<c r="B2"{cell}</c>'.encode(), data))
    if not calculates_on_load:
        rewritten(path, lambda data: data.replace(b'fullCalcOnLoad="1"', b""), "workbook.xml")
    if expected is None:
        with pytest.raises(Refused, match="the formula in B2 has never been computed"):
            read(path)
    else:
        assert read(path) == [{"id": 1, "text": expected}]


@pytest.mark.parametrize(
    ("cell", "formatted"),
    [
        ((2.5, "0"), 3),
        ((0.155, "0%"), "16%"),
        ((1234.5, "[$$-409]#,##0.00"), "$1,234.50"),
        ((-5, "#,##0_);[Red]\\(#,##0\\)"), "(5)"),
        ((501, "[<=99999]00000;00000\\-0000"), "00501"),
        ((datetime.datetime(2024, 3, 1, 9), "mm-dd-yy"), datetime.date(2024, 3, 1)),
        ((datetime.timedelta(hours=26, minutes=5), "[h]:mm:ss"), "26:05:00"),
    ],
)
def test_a_run_that_began_with_formatted_cells_goes_on_with_them(tmp_path, cell, formatted):
    job = {"input": sheets(tmp_path / "a.xlsx", Rows=[["text", "n"], ["a", cell]])}
    stored_run(tmp_path, **job)
    as_begun_earlier(tmp_path)
    assert stored_run(tmp_path, **job) == [{"text": "a", "n": formatted}]


def test_the_only_sheet_with_the_jobs_columns_is_read(tmp_path):
    about = {"Read me": [["Columns"], ["text", "What the customer wrote"]], "Teams": [["id", "team"], [1, "red"]]}
    path = sheets(tmp_path / "a.xlsx", **about, Tickets=TABLE)
    assert rows_of(path, wanted=["text"]) == rows_of(path, wanted=["ID", "text"]) == ROWS
    with pytest.raises(Refused, match="Choose one with --sheet"):
        rows_of(path, wanted=["id"])


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
@pytest.mark.parametrize("first_length", [1, 100_000])
def test_json_lines_may_end_in_a_carriage_return(tmp_path, monkeypatch, name, first_length):
    monkeypatch.setattr(jsonl, "SPLIT_ROWS", 2)
    rows = [{"text": "x" * first_length}, *({"text": f"a\r{index}"} for index in range(4))]
    data = "\r".join([*map(json.dumps, rows), "", "broken"]).encode()
    (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    *found, error = read(tmp_path / name)
    assert found == rows and error.startswith(f"{name}, line 7 cannot be read")


@pytest.mark.slow
def test_a_runs_csv_gives_back_its_original_values(echo_session, tmp_path):
    server, session = echo_session
    chance = random.Random(0)
    texts = ["+49 30 1234", "'+49", "'tis", "-2.5", "'-2.5", "''=1"]
    texts += ["".join(chance.choices("'=-+@ \t\r1\",", k=3)) + "x" for _ in range(60)]
    rows = [{"id": index, "text": text, "=gold": f"echo: {text}"} for index, text in enumerate(texts)]
    session.run(write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / "first.csv")
    copy = shutil.copy(tmp_path / "first.csv", tmp_path / "copy.csv")
    assert b'"\'+49 30 1234"' in copy.read_bytes()
    server.bodies.clear()
    session.run(copy, tmp_path / "second.csv")
    assert set(server.texts) == set(texts)
    assert raybatch.results(copy)["text"].to_pylist() == [row["text"] for row in read(tmp_path / "second.csv")] == texts
    assert raybatch.evaluate(copy, "=gold").accuracy == 1
    assert raybatch.compare(copy, tmp_path / "in.jsonl", column="text").same == len(texts)


def test_another_csv_keeps_its_apostrophes_and_so_does_a_run_that_began_with_them(tmp_path):
    with (path := tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file, quoting=csv.QUOTE_ALL).writerows([["text", "error"], ["'+49", ""]])
    assert read(path)[0]["text"] == "'+49"
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())
    assert stored_run(tmp_path, input=path)[0]["text"] == "+49"
    as_begun_earlier(tmp_path)
    assert stored_run(tmp_path, input=path)[0]["text"] == "'+49"


@pytest.mark.parametrize("metric", ["number", "exact", "normalised"])
def test_a_list_is_not_scored_as_one_answer(metric):
    rows = [{"id": 1, "response": "1", "responses": ["1", "2"], "gold": "2"}]
    with pytest.raises(Refused, match=r"'responses' in the table holds lists.*responses\.0"):
        raybatch.evaluate(rows, "gold", column="responses", metric=metric)
    with pytest.raises(Refused, match="'responses' in the table holds lists"):
        raybatch.compare(rows, rows, reference="responses", column="gold", metric=metric)
    assert raybatch.evaluate(rows, "gold", column="responses.1", metric=metric).correct == 1


@pytest.mark.parametrize(
    ("metric", "answer", "reference"),
    [
        ("number", "It is \N{EN DASH}7", "7"),
        ("number", "-€7", "7"),
        ("normalised", "\N{EN DASH}7", "7"),
        ("normalised", "-$7", "$7"),
        ("normalised", "-.5", ".5"),
        ("normalised", "10²", "102"),
        ("normalised", "C#", "C"),
        ("normalised", "A-", "A"),
        ("normalised", ["new york"], ["new", "york"]),
    ],
)
def test_a_wrong_answer_is_not_counted_as_right(metric, answer, reference):
    rows = [{"response": answer, "gold": reference}, {"response": reference, "gold": reference}]
    assert raybatch.evaluate(rows, "gold", metric=metric).correct == 1


async def never_right(answer, reference):
    return False


@pytest.mark.parametrize("metric", [lambda *_: "no", lambda *_: (False, "why"), lambda *_: {"score": 0}, never_right])
def test_a_verdict_that_is_only_truthy_is_refused(metric):
    with pytest.raises(Refused, match="at row 1"):
        raybatch.evaluate([{"response": "a", "gold": "b"}], "gold", metric=metric)


def test_what_is_missing_is_never_scored(tmp_path):
    rows = [{"id": 1, "parsed": {"a": 1}, "error": None}, {"id": 2, "parsed": None, "error": "broke"}]
    with pytest.raises(Refused, match=r"No row .* 'parsed\.b'"):
        raybatch.evaluate(rows, "id", column="parsed.b")
    with pytest.raises(Refused, match=r"No row .* 'parsed\.b'"):
        raybatch.compare(rows, rows, reference="parsed.b", column="id")
    (tmp_path / "a.csv").write_text("id,response,gold\n1,,\n2,a,a\n")
    score = raybatch.evaluate(tmp_path / "a.csv", "gold")
    assert (score.correct, score.rows_without_reference) == (1, 1)
