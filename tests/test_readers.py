"""Files become rows, or a clear error. No Ray here."""

import csv
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raybatch import Refused
from raybatch.column_types import is_json, table
from raybatch.errors import RowError
from raybatch.inputs import jsonl, source
from raybatch.job.fields import load_job
from tests.support.helpers import write_jsonl

CLEAN = [{"id": "007", "text": "Hello, world"}, {"id": "008", "text": "two\nlines; é"}]


def load(path, wanted=("text",)):
    scanned = source.scan(source.files_of(str(path)), wanted)
    items = [item for split in scanned.splits for item in source.read(scanned.files[split.file], split)]
    assert [item.position for item in items] == list(range(scanned.rows))
    return scanned, items


def rows_of(path, **options):
    return [item.error or item.row for item in load(path, **options)[1]]


@pytest.mark.parametrize(
    "text",
    [
        'id,text\n007,"Hello, world"\n008,"two\nlines; é"\n',
        '\ufeffid;text\r\n007;Hello, world\r\n008;"two\nlines; é"',
        'id\ttext\n\n007\tHello, world\n\t\n008\t"two\nlines; é"\n\n',
        'Tickets, March\n\nid,text,,\n007,"Hello, world",,\n008,"two\nlines; é",,\n,,,\n',
        'sep=;\nid;text\n007;Hello, world\n008;"two\nlines; é"\n',
        'id, text\n007, "Hello, world"\n008, "two\nlines; é"\n',
    ],
    ids=["clean", "semicolons-bom-crlf", "tabs-empty-rows", "title-empty-columns", "excel-hint", "spaces"],
)
def test_csv_as_people_save_it(tmp_path, text):
    path = tmp_path / "My rows [1].CSV"
    path.write_bytes(text.encode())
    assert rows_of(path) == CLEAN


def test_a_header_may_hold_a_line_break_and_a_row_is_never_taken_for_it(tmp_path):
    (path := tmp_path / "a.csv").write_text('The 5" disks\nid,"Customer\nname",text\n1,a,b\n')
    assert rows_of(path) == [{"id": "1", "Customer\nname": "a", "text": "b"}]
    path.write_text("id,kind,body\n1,mail,hello\n2,text,hi\n")
    assert [row["kind"] for row in rows_of(path)] == ["mail", "text"]


def test_parquet_values_that_python_or_another_shard_cannot_hold(tmp_path):
    when = pa.array([0, 253402300800000000], pa.timestamp("us"))
    pq.write_table(pa.table({"n": [[2**60 + 1], []], "when": when}), tmp_path / "a.parquet")
    pq.write_table(pa.table({"n": [[0.5]]}), tmp_path / "b.parquet")
    scanned, items = load(tmp_path)
    assert not any(item.error for item in items) and str(items[1].row["when"]) == "10000-01-01T00:00:00.000000"
    assert table([item.row for item in items], scanned.schema)["when"][:2].combine_chunks() == when
    assert table([item.row for item in items], scanned.schema)["n"].to_pylist() == [f"[{2**60 + 1}]", "[]", "[0.5]"]


def test_a_csv_row_with_too_many_cells_is_that_rows_error(tmp_path):
    (tmp_path / "a.csv").write_text("id,text\n1,fine\n2,not, quoted\n")
    assert rows_of(tmp_path / "a.csv")[1].startswith("a.csv, line 3 has 3 cells and the header has 2")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b'id,text\n1,"never closed\n2,x\n', "line 2: a quoted cell is not closed"),
        ("a.csv", "id,text\n1,é\n".encode("cp1252"), "not UTF-8"),
        ("a.csv", b"text,text\n1,2\n", "column 'text' twice"),
        ("a.csv", b"id,text\n", "no rows"),
        ("a.jsonl", b"", "no rows"),
        ("a.jsonl", b"\n \n", "no rows"),
        ("a.jsonl", b"id,text\n1,x\n", "No row of the input can be read. a.jsonl, line 1"),
        ("a.json", b'[\n{"text": "a"},\n{"text": "b"\n]', "begins as one JSON array.*line 4"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n' * 99)[:-12], "Cannot read .*a.jsonl.gz"),
        ("a.parquet", b"not parquet", "Cannot read .*a.parquet"),
        ("a.xyz", b"PK", "Cannot tell the format"),
        ("a.xlsx", b"PK", "is no .xlsx workbook"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(Refused, match=message):
        load(tmp_path / name)


def test_a_title_that_cannot_be_told_from_a_header_is_refused(tmp_path):
    (tmp_path / "a.csv").write_text("Tickets\nid,text\n1,x\n")
    with pytest.raises(Refused, match="may be a title or the header"):
        load(tmp_path / "a.csv", wanted=())


@pytest.mark.parametrize("codec", [None, "gzip", "zstd"])
def test_jsonl_with_a_bom_crlf_and_blank_lines(tmp_path, codec):
    path = tmp_path / ("a.JSONL" + {None: "", "gzip": ".gz", "zstd": ".zst"}[codec])
    with pa.output_stream(path, compression=codec) as file:
        file.write(("\ufeff" + "\r\n\r\n".join(map(json.dumps, CLEAN))).encode())
    assert rows_of(path) == CLEAN


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "A.JSON.gz"])
@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_in_the_place_of_json_lines(tmp_path, name, indent):
    with pa.output_stream(tmp_path / name) as file:
        file.write(("\ufeff" + json.dumps([*CLEAN, 7], indent=indent).replace("\n", "\r\n")).encode())
    assert rows_of(tmp_path / name) == [
        *CLEAN,
        f"{name}, element 3 cannot be read: it holds a JSON value, not an object.",
    ]


def test_a_partitioned_folder_as_spark_writes_it(tmp_path):
    for folder, row in zip(
        ("year=2026/team=a%2Fb c", "year=2026/team=__HIVE_DEFAULT_PARTITION__"), CLEAN[::-1], strict=True
    ):
        (tmp_path / folder).mkdir(parents=True)
        pq.write_table(
            pa.Table.from_pylist([row]), tmp_path / folder / "part-00000-1a2b.c000.snappy.parquet", flavor="spark"
        )
        (tmp_path / folder / ".part-00000-1a2b.c000.snappy.parquet.crc").write_bytes(b"crc")
    (tmp_path / "_SUCCESS").touch()
    assert rows_of(tmp_path) == [
        row | {"year": "2026", "team": team} for row, team in zip(CLEAN, (None, "a/b c"), strict=True)
    ]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_job_file_saved_on_windows(tmp_path, encoding):
    text = "input: data\\rows.CSV\noutput: .\\out\nmodel: org/m\nprompt: |\n  Résumé:\n  {{ text }}\n"
    (tmp_path / "Job.YAML").write_text(text, encoding, newline="\r\n")
    job = load_job({"input": tmp_path / "Job.YAML"})
    assert (job.input, job.output, job.prompt) == (
        f"{tmp_path}/data/rows.CSV",
        f"{tmp_path}/out",
        "Résumé:\n{{ text }}\n",
    )


cells = st.text(st.characters(codec="utf-8", exclude_characters="\0") | st.sampled_from(',;\t"\r\n '), max_size=5)


@settings(max_examples=200)
@given(st.lists(st.tuples(cells.map("x{}".format), cells), min_size=1, max_size=4), st.sampled_from(",;\t|"))
def test_any_csv_rows_come_out_unchanged(tmp_path_factory, rows, separator):
    path = tmp_path_factory.mktemp("csv") / "a.csv"
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([("id", "text"), *rows])
    assert [tuple(row.values()) for row in rows_of(path)] == rows


def test_a_folder_is_read_in_natural_order_with_its_hive_columns(tmp_path):
    for index in (10, 2):
        folder = tmp_path / f"day={index}"
        folder.mkdir()
        pq.write_table(pa.table({"text": [f"row {index}"]}), folder / "part-0.snappy.parquet")
    assert rows_of(tmp_path) == [{"text": "row 2", "day": "2"}, {"text": "row 10", "day": "10"}]
    assert [row["text"] for row in rows_of(tmp_path / "*=1*/*.parquet")] == ["row 10"]


def test_a_line_past_the_size_limit_is_refused_without_reading_on(tmp_path):
    with gzip.open(tmp_path / "a.jsonl.gz", "wb", compresslevel=1) as file:
        file.write(b'{"text": "a"}\n' + b" " * (65 << 20))
    with pytest.raises(Refused, match="line 2: the line is longer than the limit of 64 MiB"):
        load(tmp_path / "a.jsonl.gz")


@pytest.mark.parametrize("depth", [101, 100_000])
def test_a_line_past_the_nesting_limit_is_that_rows_error(tmp_path, depth):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n{"deep": ' + "[" * depth + "]" * depth + "}\n")
    scanned, items = load(tmp_path / "a.jsonl")
    assert "a.jsonl, line 2" in items[1].error and "limit of 100 levels" in items[1].error
    assert scanned.schema.names == ["text"]


def test_too_many_columns_are_refused(tmp_path):
    with pytest.raises(Refused, match="10,000 columns"):
        load(write_jsonl(tmp_path / "a.jsonl", ({f"key{index}": 1} for index in range(10_001))))


@given(lengths=st.lists(st.integers(-1, 30), min_size=1, max_size=30), step=st.integers(1, 90))
def test_byte_ranges_meet_without_a_gap_or_an_overlap(tmp_path_factory, lengths, step):
    lines = ["" if n < 0 else "broken" if n == 0 else json.dumps({"text": "x" * n}) for n in [1, *lengths]]
    path = tmp_path_factory.mktemp("ranges") / "a.jsonl"
    path.write_text("\n".join(lines))
    expected = rows_of(path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(source, "SCAN_BYTES", step)
        patch.setattr(jsonl, "SCAN_BYTES", step)
        patch.setattr(jsonl, "SPLIT_ROWS", 3)
        assert rows_of(path) == expected
    assert len(expected) == sum(map(bool, lines))


texts = st.text(st.characters(), max_size=4)
values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**65), 2**65) | st.floats(allow_nan=False) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab") | texts, inner, max_size=2),
    max_leaves=6,
)


@settings(max_examples=300)
@given(st.lists(st.dictionaries(st.sampled_from("xy"), values, min_size=1), min_size=1, max_size=4))
def test_any_json_rows_pass_through_parquet_unchanged(tmp_path_factory, rows):
    rows = json.loads(json.dumps(rows))  # which joins two halves of a surrogate pair
    scanned, items = load(write_jsonl(tmp_path_factory.mktemp("rows") / "a.jsonl", rows))
    (array := tmp_path_factory.mktemp("rows") / "a.json").write_text(json.dumps(rows))
    assert rows_of(array) == [item.row for item in items] == rows
    buffer = io.BytesIO()
    pq.write_table(table([item.row for item in items], scanned.schema), buffer)
    for row, stored in zip(rows, pq.read_table(buffer).to_pylist(), strict=True):
        for field in scanned.schema:
            value = stored[field.name]
            assert (json.loads(value) if is_json(field) and value is not None else value) == row.get(field.name)


spellings = st.sampled_from(
    [
        *'-+.eE0159"\\,[] \t\x7f\x01é',
        "NaN",
        "Infinity",
        "null",
        "true",
        "9" * 20,
        "400",
        "\\ud83d",
        "\\ude00",
        "\\u00e9",
    ]
)


@settings(max_examples=1000)
@given(st.lists(spellings, max_size=6).map("".join) | st.floats().map("{:.25e}".format), st.booleans())
def test_a_line_means_what_it_means_to_pythons_parser(value, is_quoted):
    line = f'{{"a": 0, "a": "{value}"}}' if is_quoted else f'{{"a": 0, "a": {value}}}'
    try:
        expected = json.loads(line)
    except ValueError:
        with pytest.raises(RowError, match="not valid JSON"):
            jsonl.parse(line.encode())
    else:
        assert repr(jsonl.parse(line.encode())) == repr(expected)


noise = st.lists(
    st.sampled_from([b'{"text":"a"}', b"text", *(bytes([c]) for c in b'\n\r",;\t[]{}\0\xff1 ')]), max_size=20
)


@settings(max_examples=400)
@given(content=noise.map(b"".join) | st.binary(), suffix=st.sampled_from(["jsonl", "json", "csv", "parquet", "csv.gz"]))
def test_any_bytes_give_rows_or_a_refusal(tmp_path_factory, content, suffix):
    path = tmp_path_factory.mktemp("bytes") / f"a.{suffix}"
    path.write_bytes(content)
    try:
        assert load(path)[1]
    except Refused as error:
        assert "a." in str(error)
