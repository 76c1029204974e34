"""Columns that a job does not read stay in Arrow, and come out as they would through Python."""

import datetime
import decimal
import json
import pickle
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import raybatch
from raybatch.column_types import table
from raybatch.inputs import jsonl, source
from raybatch.inputs.passthrough import Projection, kept_table, move_to_passthrough
from raybatch.job.fields import load_job
from raybatch.pipeline.resolved_job import resolve_job
from raybatch.tasks.generate import Generate
from tests.support.stand_in import JOB, standing_in


def shards(folder, text="q"):
    """The second has a narrower id, and lacks a column."""
    folder.mkdir()
    for shard, kind in enumerate((pa.int64(), pa.int32())):
        ids = range(1500 * shard, 1500 * (shard + 1))
        columns = {
            "id": pa.array(ids, kind),
            "Text": [f"{text}{index % 1000}" for index in ids],
            "at": [datetime.datetime(2024, 1, 1, tzinfo=datetime.UTC) + datetime.timedelta(index) for index in ids],
            "price": pa.array([decimal.Decimal(index) / 4 for index in ids], pa.decimal128(9, 2)),
            "vector": pa.array([[index / 10, None] for index in ids], pa.list_(pa.float32())),
            "tags": pa.array([[("a", index)] for index in ids], pa.map_(pa.string(), pa.int64())),
            "kind": pa.array([str(index % 3) for index in ids]).dictionary_encode(),
        } | ({} if shard else {"who": [{"name": str(index), "age": 3} for index in ids]})
        pq.write_table(pa.table(columns), folder / f"{shard}.parquet", row_group_size=700)
    return source.scan(source.files_of(str(folder)), ["text"])


def items_of(scanned, projection=None):
    return [item for split in scanned.splits for item in source.read(scanned.files[split.file], split, projection)]


@pytest.mark.parametrize("text", ["q", "q" * 5000], ids=["short rows", "long rows"])
def test_passthrough_columns_equal_converted_ones_in_any_order_and_mix(tmp_path, text):
    scanned = shards(tmp_path / "in", text)
    items, plain = items_of(scanned, Projection(frozenset({"text"}), scanned.schema)), items_of(scanned)
    assert (list(items[0].row), list(items[-1].row)) == (["Text", "kind"], ["id", "Text", "kind"])
    random.Random(0).shuffle(items)
    for start in (0, 1000):
        move_to_passthrough(items[start : start + 1000], scanned.schema)
    alone = pickle.loads(pickle.dumps(items[:1000]))
    assert sum(len(each.rows) for each in {item.passthrough for item in alone}) == 1000
    mixed = random.Random(1).sample(alone + items[1000:], 2000)
    expected = table([plain[item.position].row for item in mixed], scanned.schema)
    assert kept_table(mixed, scanned.schema, {}).to_pylist() == expected.to_pylist()


def test_a_value_that_does_not_fit_or_is_not_utf8_still_fails_only_its_row(tmp_path):
    notes = pa.array([b"fine", b"\xff", b"fine"]).view(pa.string())
    pq.write_table(pa.table({"text": ["a", "b", "c"], "note": notes}), tmp_path / "in.parquet")
    scanned = source.scan(source.files_of(str(tmp_path / "in.parquet")), ["text"])
    items = items_of(scanned, Projection(frozenset({"text"}), scanned.schema))
    assert [bool(item.error) for item in items] == [False, True, False]
    items[2].row["note"] = 7
    move_to_passthrough(items, scanned.schema)
    assert kept_table(items[::-1], scanned.schema, misfits := {})["note"].to_pylist() == [None, None, "fine"]
    assert list(misfits) == [0] and "cannot hold 7" in misfits[0]


def test_a_job_that_may_read_any_column_gets_all():
    class Own(Generate):
        pass

    def read(kind=None, **fields):
        return resolve_job(load_job({"input": "in", "output": "out"} | JOB | fields), kind).columns_read()

    assert {"a", "b", "c", "sampling_params"} <= read(prompt="{{ A }} {{ b | default('') }}", image_column="c")
    assert read(prompt="{{ row }}") is read(preprocess=lambda row: row) is read(truncate=True) is read(Own) is None


@pytest.mark.slow
@pytest.mark.usefixtures("local_ray")
def test_a_run_keeps_each_row_with_its_columns_through_merging_and_a_cache(tmp_path):
    scanned = shards(tmp_path / "in")
    expected = table([item.row for item in items_of(scanned)], scanned.schema).to_pylist()
    for name in ("asked", "recalled"):
        with standing_in():
            done = raybatch.run(tmp_path / "in", tmp_path / name, temperature=0, cache=tmp_path / "cache", **JOB)
        found = raybatch.results(tmp_path / name)
        assert found.select(scanned.schema.names).to_pylist() == expected
        assert [text.partition("|")[0] for text in found["response"].to_pylist()] == found["Text"].to_pylist()
    assert done.rows_from_cache == 3000


VALUES = st.sampled_from([None, 1, 2**60, 2**70, 0.5, True, "é", "\ud800", [], [1], [[0.5]], {"a": 1}, {"b": None}])
ODD_LINES = st.sampled_from(
    ["", " ", "[1]", "{", '\ufeff{"a": 1}', '{"a": 1}\r', '{"a":' + "[" * 101 + "]" * 101 + "}"]
)
ROWS = st.dictionaries(st.sampled_from("abc"), VALUES).map(json.dumps)


@settings(max_examples=60)
@given(st.lists(st.tuples(ROWS | ROWS | ODD_LINES, st.integers(1, 9)), max_size=12))
def test_json_lines_in_chunks_are_scanned_and_read_as_one_by_one(tmp_path_factory, lines):
    path = tmp_path_factory.mktemp("chunks") / "in.jsonl"
    path.write_text("\n".join(['{"a": null}', *(line for line, times in lines for _ in range(times))]))

    def loaded():
        scanned = source.scan(source.files_of(str(path)), [])
        return scanned.schema, scanned.splits, items_of(scanned)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jsonl, "SPLIT_ROWS", 20)
        patch.setattr(jsonl, "_LINE_CHUNK_BYTES", 50)
        in_chunks = loaded()
        patch.setattr(jsonl, "_all_parsed", lambda chunk: None)
        assert in_chunks == loaded()
