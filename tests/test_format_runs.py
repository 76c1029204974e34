"""Whole jobs from each input format, to a CSV, and on no rows."""

import csv
import datetime
import json
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable

import raybatch
from raybatch.inputs import source
from raybatch.inputs.listing import ReadOptions
from raybatch.job.fields import load_job
from raybatch.remote import submission
from tests.support import formats
from tests.support.helpers import numbered, rows_done, started, wait_for, write_jsonl
from tests.support.stand_in import JOB, stand_in_command, standing_in

ROWS = [{"id": index, "text": f'Row {index}; "é",\nand more'} for index in range(20)]


@pytest.fixture
def echo(echo_session):
    server, session = echo_session
    server.delay(0), server.bodies.clear()
    return server, session


@pytest.mark.parametrize("write", formats.ALL, ids=lambda write: write.__name__)
def test_a_format_gives_the_requests_of_jsonl_also_across_a_resume(echo, tmp_path, write):
    server, session = echo
    job = write(tmp_path, ROWS) | {"output": tmp_path / "out.parquet"}
    server.fault = lambda body: (413, {}, "later") if "Row 1" in body["messages"][0]["content"] else None
    assert session.run(**job).rows_failed == 11
    server.delay(0)
    session.run(**job, retry_failed=True)
    asked = [
        {"model": "echo", "max_tokens": 512, "messages": [{"role": "user", "content": row["text"]}]} for row in ROWS
    ]
    assert len(server.bodies) == 31 and all(body in asked for body in server.bodies)
    assert pq.read_table(job["output"])["response"].to_pylist() == [f"echo: {row['text']}" for row in ROWS]


@pytest.mark.release
@pytest.mark.parametrize("write", formats.ALL, ids=lambda write: write.__name__)
def test_a_format_survives_a_kill(local_ray, tmp_path, write):
    rows = [{"id": index, "text": f"row {index}"} for index in range(200)]
    job, output, journal = write(tmp_path, rows), tmp_path / "out", tmp_path / "journal"
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in job.items() if name != "input"]
    options = {"STAND_IN": json.dumps({"held": {"row 150": str(tmp_path / "never")}})}
    with started(stand_in_command(job["input"], "-o", output, "--part-rows=9", *flags), env=os.environ | options):
        wait_for(lambda: rows_done(output) > 100)
    done = rows_done(output)
    if write is formats.delta:
        DeltaTable(job["input"]).delete()
    with standing_in(journal=journal):
        raybatch.run(**job, output=output, **JOB)
    answers = raybatch.results(output)["response"].to_pylist()
    assert [each.partition("|")[0] for each in answers] == [row["text"] for row in rows]
    assert journal.read_text().count("row") == 200 - done


@pytest.mark.parametrize("write", formats.ALL, ids=lambda write: write.__name__)
def test_a_format_travels_to_a_cluster_and_can_be_planned(tmp_path, write):
    job = write(tmp_path, ROWS) | JOB
    assert raybatch.plan(**job).rows == 20
    checked, files = load_job(job | {"output": "out"}), {}
    there = tmp_path / "cluster" / submission._add_input(checked, files)
    for name, path in files.items():
        (tmp_path / "cluster" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "cluster" / name).write_bytes(path and path.read_bytes())  # or an empty one
    here, there = (
        source.scan(source.files_of(str(each), options=ReadOptions.of(checked)), ["text"])
        for each in (checked.input, there)
    )
    assert [item.row for item in source.rows_of(there)] == [item.row for item in source.rows_of(here)]


def test_a_csv_is_in_order_keeps_its_accents_and_runs_nothing(echo, tmp_path):
    server, session = echo
    texts = ["Köln", "=1+1", " @SUM(A1)", "+49 30", "-2+3", "-2.5", "\tx", 'a;=2,"b"\r\nc']
    extra = {"=name": [-1, None] * 4, "day": [datetime.date(2024, 2, 29)] * 8, "tags": [["é"]] * 8}
    pq.write_table(pa.table({"text": texts} | extra), tmp_path / "in.parquet")
    server.answer, before = lambda body: '=HYPERLINK("x")', server.answer
    session.run(tmp_path / "in.parquet", output := tmp_path / "out.CSV", part_rows=3)
    server.answer = before
    assert output.read_bytes().startswith(b'\xef\xbb\xbf"text","\'=name","day"')
    with output.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["text"] for row in rows] == [
        each if index in (0, 5, 7) else f"'{each}" for index, each in enumerate(texts)
    ]
    assert list(rows[0].values())[1:] == ["-1", "2024-02-29", '["é"]', '\'=HYPERLINK("x")', "stop", "3", "2", ""]
    assert raybatch.results(output)["text"].to_pylist() == texts
    assert raybatch.evaluate(output, reference="text").rows == 8


@pytest.mark.parametrize("output", ["out", "out.jsonl", "out.parquet", "out.csv"])
def test_an_empty_input_finishes_only_when_allowed_and_later_rows_take_its_place(echo, tmp_path, output):
    _, session = echo
    (source := tmp_path / "in").mkdir()
    with pytest.raises(raybatch.Refused, match="--allow-empty"):
        session.run(source, tmp_path / output)
    for _ in range(2):
        summary = session.run(source, tmp_path / output, allow_empty=True)
        assert (summary.state, summary.rows_total) == ("finished", 0) and raybatch.status(tmp_path / output) == summary
        assert (tmp_path / output).exists() and raybatch.results(tmp_path / output).to_pydict()["response"] == []
    numbered(source / "a.jsonl", 2)
    assert (
        session.run(source, tmp_path / output, allow_empty=True).rows_done
        == len(raybatch.results(tmp_path / output))
        == 2
    )
    (source / "a.jsonl").unlink()
    with pytest.raises(raybatch.Refused, match="had 2 rows and now has none"):
        session.run(source, tmp_path / output, allow_empty=True)
    session.run(source, tmp_path / output, allow_empty=True, overwrite=True)
    assert len(raybatch.results(tmp_path / output)) == 2


def test_every_way_to_have_no_rows_needs_no_model(tmp_path):
    job = {**JOB, "allow_empty": True, "prompt": "{{ text }}"}
    (tmp_path / "header.csv").write_text("id,text\n")
    pq.write_table(pa.table({"text": pa.array([], pa.string())}), tmp_path / "none.parquet")
    cases = [{"input": tmp_path / name} for name in ("header.csv", "none.parquet", "*.ndjson")]
    cases += [{"input": write_jsonl(tmp_path / "zero.jsonl", []), "steps": [{"name": "first"}]}, {"input": []}]
    cases += [{"input": numbered(tmp_path / "in.jsonl", 3), "where": "id > 5", "name": "x"}]
    for index, case in enumerate(cases):
        assert raybatch.run(**job, **case, output=tmp_path / f"out/{index}.parquet").state == "finished"
        assert raybatch.plan(**job, **case).rows == len(pq.read_table(tmp_path / f"out/{index}.parquet")) == 0
    assert pq.read_schema(tmp_path / "out/0.parquet").names[:3] == ["id", "text", "response"]
    assert raybatch.apply([], **job) == []
    assert raybatch.apply(pq.read_table(tmp_path / "none.parquet"), **job).column_names[:2] == ["text", "response"]
    for missing in ("missing.jsonl", "missing/*.jsonl", "missing"):
        with pytest.raises(raybatch.Refused, match="does not exist"):
            raybatch.run(tmp_path / missing, tmp_path / "never", **job)
