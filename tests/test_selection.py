"""where, limit, sample and columns."""

import gzip
import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray

import raybatch
from raybatch import storage
from raybatch.inputs import selection
from raybatch.inputs import source as inputs
from raybatch.inputs.arrow_rows import RowConverter
from raybatch.inputs.passthrough import Projection, kept_table
from raybatch.inputs.row_filter import SKIPPED, filter_block
from raybatch.job.fields import load_job
from raybatch.pipeline.explode import explode_block
from raybatch.runner.plan import recognise_input
from tests.support.helpers import batch_line, write_jsonl
from tests.support.stand_in import JOB
from tests.test_resume import planned

ROWS = [{"id": index, "lang": ["de", "en", None][index % 3], "text": f"row {index}"} for index in range(300)]


def scanned(path, **fields):
    resolved, files = recognise_input(load_job({"input": path, "output": "unused"} | JOB | fields))
    return resolved.scan(files)


def ids(path, **fields):
    source = scanned(path, **fields)
    items = list(inputs.rows_of(source))
    found = [int(item.row["id"]) for item in items]
    assert [item.position for item in items] == list(range(source.rows))
    assert selection.origins(source.splits).tolist() == found
    return found


@pytest.fixture(params=["jsonl", "jsonl.gz", "json", "csv", "tsv", "parquet", "arrow"])
def shards(request, tmp_path, monkeypatch):
    monkeypatch.setattr("raybatch.inputs.jsonl.SPLIT_ROWS", 40)
    monkeypatch.setattr("raybatch.inputs.selection._TASK_ROWS", 70)
    monkeypatch.setattr("raybatch.inputs.selection._ARROW_CHUNK_ROWS", 25)
    monkeypatch.setattr("raybatch.inputs.selection._FIRST_ROWS", 1)
    monkeypatch.setattr("raybatch.inputs.selection._FIRST_ROWS_FOR_WHERE", 2)
    for start in range(0, 300, 100):
        frame, path = pd.DataFrame(ROWS[start : start + 100]), tmp_path / f"{start}.{request.param}"
        if request.param == "parquet":
            frame.to_parquet(path, row_group_size=40)
        elif request.param == "arrow":
            frame.to_feather(path, chunksize=30)
        elif request.param.endswith("sv"):
            frame.to_csv(path, index=False, sep="," if request.param == "csv" else "\t")
        else:
            frame.to_json(path, orient="records", lines=request.param != "json")
    return tmp_path


def test_each_format_gives_the_same_rows(shards):
    german = list(range(0, 300, 3))
    assert ids(shards, where="LANG = 'de'") == german
    assert ids(shards, limit=7) == list(range(7)) and ids(shards, limit=150) == list(range(150))
    assert ids(shards, limit=999) == ids(shards, sample=999) == list(range(300))
    assert ids(shards, where="lang = 'de'", limit=50) == german[:50]
    assert ids(shards, where="text like '%299'", limit=2) == [299]
    assert ids(shards, sample=5) == [50, 105, 145, 195, 270]
    sample = ids(shards, where="lang = 'de'", sample=10)
    assert set(sample) < set(german) and [each // 30 for each in sample] == list(range(10))


@pytest.mark.parametrize("name", ["in.jsonl", "in.jsonl.gz", "in.csv", "in.tsv", "in.parquet"])
def test_a_limit_reads_little_of_a_large_file_and_nothing_of_the_next(tmp_path, monkeypatch, name):
    monkeypatch.setattr("raybatch.inputs.source._QUICK_TO_HASH", 1000)
    frame, path = pd.DataFrame({"id": range(200_000), "text": "A ticket about the printer."}), tmp_path / name
    if "json" in name:
        lines = frame.to_json(orient="records", lines=True).encode()
        path.write_bytes(gzip.compress(lines, 0) if name.endswith("gz") else lines)
    elif "sv" in name:
        frame.to_csv(path, index=False, sep="," if "csv" in name else "\t")
    else:
        frame.to_parquet(path, row_group_size=1000, use_dictionary=False, compression=None)
    (tmp_path / "later.jsonl").write_bytes(b"\0\1\2")
    ends, read = [], storage.read
    monkeypatch.setattr(storage, "read", lambda *given: ends.append(given[1:]) or read(*given))
    assert scanned(tmp_path, limit=20).rows == 20
    of_the_input = {each for each in ends if each[0].startswith(str(tmp_path))}
    assert 0 < sum(end - start for _, start, end in of_the_input) < path.stat().st_size / 4


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"where": "lng = 'de'"}, "where uses 'lng'.*Did you mean 'lang'"),
        ({"where": "lng = 'de'", "limit": 1}, "where uses 'lng'"),
        ({"where": 'lang = "de"'}, "A text takes single quotes"),
        ({"where": "lang ="}, r"where \(lang =\): Parser Error"),
        ({"where": "id + 1"}, "true or false"),
        ({"where": "count(*) > 1"}, "aggregates"),
        ({"where": "lang > 3"}, "needs a cast"),
        ({"where": "text::int > 3"}, "'row 0'.*try_cast"),
        ({"where": "true; select 1"}, "Cannot use where"),
        ({"where": "id in (select id from '{path}')"}, "file system operations are disabled"),
        ({"where": "id > 999"}, "matches none of the input's 300 rows"),
        ({"where": " "}, "where: it is empty"),
        ({"columns": "id,txt"}, "columns has 'txt'.*Did you mean 'text'"),
        ({"limit": 0}, "Bad value for limit"),
        ({"limit": 1, "sample": 1}, "only one of them"),
    ],
)
def test_refusals(tmp_path, fields, message):
    path = write_jsonl(tmp_path / "in.jsonl", ROWS)
    fields = {name: value.format(path=path) if isinstance(value, str) else value for name, value in fields.items()}
    with pytest.raises(raybatch.Refused, match=message):
        raybatch.run(path, tmp_path / "out", **JOB, **fields)
    assert not (tmp_path / "out").exists()


def test_where_reaches_into_ragged_objects_and_keeps_a_row_that_cannot_be_read(tmp_path):
    lines = [json.dumps({"text": "a", "meta": meta}) for meta in ({"lang": "de"}, {"year": 1})]
    (tmp_path / "in.jsonl").write_text("\n".join([*lines, "{broken"]))
    first, broken = inputs.rows_of(scanned(tmp_path / "in.jsonl", where="(meta ->> 'lang') = 'de'"))
    assert first.row["meta"] == {"lang": "de"} and "line 3" in broken.error


def test_only_the_selected_parquet_rows_become_python_values(tmp_path, monkeypatch):
    numbers = range(50_000)
    rows = pa.table({"id": numbers, "text": [f"row {n}" for n in numbers], "other": [f"other {n}" for n in numbers]})
    pq.write_table(rows, tmp_path / "in.parquet", row_group_size=20_000)
    converted = []
    convert = RowConverter.rows
    monkeypatch.setattr(
        RowConverter, "rows", lambda self, batch, *rest: converted.append(len(batch)) or convert(self, batch, *rest)
    )
    source = scanned(tmp_path / "in.parquet", where="id % 5000 = 7")
    assert not converted
    needs = Projection(frozenset({"text"}), source.schema)
    items = [item for split in source.splits for item in inputs.read(source.files[split.file], split, needs)]
    assert sum(converted) == 10 and items[1].row == {"text": "row 5007"}
    assert kept_table(items, source.schema, {}) == rows.take(list(range(7, 50_000, 5000)))


@pytest.mark.parametrize("where", ["id = 0", "text = 'a'"])
def test_where_keeps_a_parquet_row_that_cannot_be_read_whichever_column_it_names(tmp_path, where):
    texts = pa.array([b"a", b"b", b"\xff"]).view(pa.string())
    pq.write_table(pa.table({"id": range(3), "text": texts}), tmp_path / "in.parquet")
    first, broken = inputs.rows_of(scanned(tmp_path / "in.parquet", where=where))
    assert first.row == {"id": 0, "text": "a"} and "'text' cannot be read" in broken.error


def test_where_sees_partitions_and_columns_that_differ_between_files(tmp_path):
    files = {
        "lang=de/0.parquet": {"id": [0, 1], "text": ["a", "b"], "score": pa.array([1, 2], pa.int32())},
        "lang=en/1.parquet": {"id": [2, 3], "text": ["c", "d"], "score": [1.5, 2.5]},
        "lang=en/2.parquet": {"id": [4], "text": ["e"]},
    }
    for name, columns in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        pq.write_table(pa.table(columns), tmp_path / name)
    assert ids(tmp_path, where="lang = 'en'") == [2, 3, 4]
    assert ids(tmp_path, where="score >= 2") == [1, 3]
    assert ids(tmp_path, where="score is null") == [4]
    assert ids(tmp_path, where="true") == list(range(5))


def test_a_block_passes_through_for_each_then_where_then_when():
    block = pa.table({"id": range(4), "list": [[1, 2, 3], [], [4], [2]]})
    [exploded] = explode_block(block, "list")
    rows, errors = filter_block(exploded, where="id < 3 and item is distinct from 3", when="item % 2 = 0")
    assert rows.select(["id", "item"]).to_pydict() == {"id": [0, 0, 1, 2], "item": [1, 2, None, 4]}
    assert errors == [SKIPPED, None, SKIPPED, None]


def test_under_a_limit_only_the_chosen_rows_identify_the_input(tmp_path):
    source = write_jsonl(tmp_path / "rows.jsonl", ROWS)
    assert not planned(tmp_path, input=source, limit=5, **JOB).is_stored
    write_jsonl(source, [*ROWS[:5], {"id": -1}])
    assert planned(tmp_path, input=source, limit=5, **JOB).is_stored
    write_jsonl(source, ROWS[1:])
    with pytest.raises(raybatch.Refused, match="first rows changed"):
        planned(tmp_path, input=source, limit=5, **JOB)


def test_plan_counts_the_chosen_rows_and_batch_lines_can_be_chosen(tmp_path):
    assert raybatch.plan(pd.DataFrame(ROWS), where="lang is null", sample=7, **JOB).rows == 7
    lines = write_jsonl(tmp_path / "in.jsonl", [batch_line(str(index)) for index in range(9)])
    assert raybatch.plan(lines, where="custom_id > '5'", **JOB).rows == 3
    with pytest.raises(raybatch.Refused, match="columns cannot be honoured"):
        raybatch.plan(lines, columns="custom_id", **JOB)


@pytest.mark.slow
def test_a_run_keeps_the_chosen_rows_and_columns_through_a_resume(run, server, tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", [row | {"response": "mine"} for row in ROWS])
    fields = {"where": "lang = 'de' and random() < 2", "sample": 12, "columns": "ID", "batch_size": 1}
    server.fault = lambda body: (401, {}, "stop") if len(server.bodies) > 5 else None
    with pytest.raises(raybatch.JobFailed, match="5 of 12 rows"):
        run(source, **fields)
    server.delay(0)
    rows = run(source, **fields)
    assert [row["id"] for row in rows] == ids(source, **fields) and len(server.bodies) <= 14
    assert all(list(row)[:2] == ["id", "response"] and row["response"] == f"echo: row {row['id']}" for row in rows)


@pytest.mark.slow
def test_where_filters_large_text_files_on_s3_in_ray_tasks(run, s3, monkeypatch):
    monkeypatch.setattr("raybatch.runner.run._QUICK_TO_SCAN", 0)
    monkeypatch.setattr("raybatch.runner.run.SCAN_BYTES", 0)
    monkeypatch.setattr("raybatch.inputs.selection._TASK_ROWS", 70)
    monkeypatch.setattr("raybatch.inputs.selection._SplitFilter._kept_items", None)  # which only workers may call
    for start in range(0, 300, 100):
        pd.DataFrame(ROWS[start : start + 100]).to_json(f"{s3}/{start}.jsonl", orient="records", lines=True)
    rows = run(s3, where="lang = 'de' and id % 10 = 0")
    assert [(row["id"], row["response"]) for row in rows] == [(n, f"echo: row {n}") for n in range(0, 300, 30)]


@pytest.mark.usefixtures("local_ray")
@pytest.mark.parametrize("fields", [{"where": "txt = 'a'"}, {"columns": ["txt"]}])
def test_a_processor_refuses_an_unknown_column_before_it_runs(fields):
    processor = raybatch.build_processor(**JOB, **fields)
    with pytest.raises(raybatch.Refused, match="'txt'"):
        processor(ray.data.from_items(ROWS[:1]))
