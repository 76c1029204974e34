"""A Delta table gives the rows of one version, and other tables of its kind are refused. No Ray here."""

import datetime
import json
import shutil
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, WriterProperties, write_deltalake

from raybatch import Refused
from raybatch.inputs import source
from raybatch.inputs.listing import Listing
from tests.support import formats
from tests.test_readers import load, rows_of
from tests.test_resume import planned

ROWS = [{"id": index, "text": f"row {index}"} for index in range(6)]
JOB = {"model": "echo", "endpoint": "http://127.0.0.1:9/v1"}


def by_id(path):
    return sorted(rows_of(path), key=lambda row: row["id"])


def test_deleted_overwritten_and_compacted_rows_come_once_or_not_at_all(tmp_path):
    path = formats.delta(tmp_path, ROWS[:4])["input"]
    write_deltalake(path, pa.Table.from_pylist(ROWS[4:]), mode="append")
    assert rows_of(path) == ROWS
    DeltaTable(path).optimize.compact()
    DeltaTable(path).create_checkpoint()
    assert by_id(path) == by_id(f"{path}/*.parquet") == ROWS


@pytest.mark.parametrize("settings", [None, {"delta.columnMapping.mode": "name"}])
def test_partitions_keep_their_types_and_columns_their_names_at_every_depth(tmp_path, settings):
    day, moment = datetime.date(2024, 2, 29), datetime.datetime(2024, 1, 2, 3, 4, 5, tzinfo=datetime.UTC)
    first = {"id": 1, "_day": day, "kind": "a/b 5% é", "at": moment, "price": Decimal("1.50"), "n": 7}
    first |= {"my text": "x", "turns": [{"role": "user", "more": {"deep": 1}}]}
    rows = [first, dict.fromkeys(first) | {"id": 2}]
    partitions = ["_day", "kind", "at", "n"]
    write_deltalake(tmp_path, pa.Table.from_pylist(rows), partition_by=partitions, configuration=settings)
    assert by_id(tmp_path) == rows and load(tmp_path)[0].schema.names == list(first)


def test_a_partitions_folder_gives_its_own_rows_and_older_files_get_the_newer_columns(tmp_path):
    old = [
        {"id": 1, "day": 1, "about": {"a": 1}},
        {"id": 2, "day": 2, "about": None},
        {"id": 3, "day": 1, "about": None},
    ]
    write_deltalake(tmp_path, pa.Table.from_pylist(old), partition_by="day")
    DeltaTable(tmp_path).delete("id = 3")
    new = [{"id": 4, "day": 1, "about": {"a": 2, "b": "x"}, "text": "new"}]
    write_deltalake(tmp_path, pa.Table.from_pylist(new), mode="append", schema_mode="merge")
    assert by_id(tmp_path / "day=1") == [old[0] | {"about": {"a": 1, "b": None}, "text": None}, *new]


def test_a_deletion_vector_holds_in_every_row_group(tmp_path):
    settings = {"configuration": {"delta.enableDeletionVectors": "true"}}
    rows = pa.table({"id": range(3000), "text": ["x"] * 3000})
    write_deltalake(tmp_path, rows, writer_properties=WriterProperties(max_row_group_size=700), **settings)
    formats.delete_by_vector(tmp_path, gone := [0, 699, *range(700, 1400), 1401, 2500])
    kept = sorted(set(range(3000)) - set(gone))
    assert [row["id"] for row in rows_of(tmp_path)] == kept
    assert sorted(pa.table(DeltaTable(tmp_path).scan())["id"].to_pylist()) == kept
    chosen = planned(
        tmp_path.with_name("beside"),
        input=tmp_path,
        output=tmp_path.with_name("beside") / "out",
        where="id % 2 = 0",
        **JOB,
    )
    assert [item.row["id"] for item in source.rows_of(chosen.source)] == [each for each in kept if each % 2 == 0]


def test_a_deletion_vector_holds_for_its_own_file_alone(tmp_path):
    table = tmp_path / "a table 5%"
    write_deltalake(table, pa.Table.from_pylist(ROWS), configuration={"delta.enableDeletionVectors": "true"})
    [file] = table.glob("*.parquet")
    (table / "a b").mkdir(), shutil.copy(file, table / "a b")
    added = {"path": f"a%20b/{file.name}", "size": file.stat().st_size, "modificationTime": 2**50, "dataChange": True}
    added |= {"partitionValues": {}, "stats": json.dumps({"numRecords": len(ROWS)})}
    (table / f"_delta_log/{1:020}.json").write_text(json.dumps({"add": added}))
    formats.delete_by_vector(table, [0, 1])
    assert rows_of(table) == ROWS + ROWS[2:]


def test_a_run_keeps_its_version_when_a_write_gives_the_table_a_new_id(tmp_path):
    job = JOB | formats.delta(tmp_path, ROWS)
    planned(tmp_path, **job)
    old = DeltaTable(job["input"])
    assert DeltaTable.create(job["input"], old.schema(), mode="overwrite").metadata().id != old.metadata().id
    assert planned(tmp_path, **job).is_stored


def test_a_run_keeps_its_version_until_that_is_gone(tmp_path, caplog):
    job = JOB | formats.delta(tmp_path, ROWS)
    planned(tmp_path, **job)
    write_deltalake(job["input"], pa.table({"id": [9], "text": ["new"]}), mode="overwrite")
    resumed = planned(tmp_path, **job)
    assert resumed.is_stored and [item.row for item in source.rows_of(resumed.source)] == ROWS
    assert "is at version 3 now. This run keeps version 2" in caplog.text
    DeltaTable(job["input"]).vacuum(0, dry_run=False, enforce_retention_duration=False)
    with pytest.raises(Refused, match=r"Version 2 .* is missing. VACUUM .*--overwrite"):
        planned(tmp_path, **job)
    assert planned(tmp_path, **job, overwrite=True).source.rows == 1


@pytest.mark.parametrize("has_stale_files", [False, True])
def test_a_run_that_began_on_the_plain_files_goes_on_only_if_they_were_right(tmp_path, monkeypatch, has_stale_files):
    write_deltalake(table := tmp_path / "table", pa.Table.from_pylist(ROWS))
    write_deltalake(table, pa.Table.from_pylist(ROWS), mode="overwrite" if has_stale_files else "append")
    with monkeypatch.context() as patch:
        patch.setattr("raybatch.inputs.table_formats.files_of_a_table", lambda *arguments: None)
        planned(tmp_path, input=table, **JOB)
    if has_stale_files:
        with pytest.raises(Refused, match="had 2 file"):
            planned(tmp_path, input=table, **JOB)
    else:
        assert planned(tmp_path, input=table, **JOB).is_stored


@pytest.mark.slow
def test_a_table_on_s3(s3, s3_server, tmp_path):
    formats.delta(tmp_path, ROWS)
    s3_server.fs.put(str(tmp_path / "delta"), f"{s3}/table", recursive=True)
    assert len(Listing.at(f"{s3}/table").entries) > 1 and rows_of(f"{s3}/table") == ROWS


def test_what_cannot_be_read_rightly_is_refused_by_name(tmp_path):
    path = formats.delta(tmp_path, ROWS)["input"]
    with pytest.raises(Refused, match=f"holds the Delta table {path}"):
        load(tmp_path)
    with pytest.raises(Refused, match="Give --input-format delta"):
        planned(tmp_path, input=path, input_format="parquet", **JOB)
    (tmp_path / "delta/exports").mkdir()
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "delta/exports/0.parquet")
    with pytest.raises(Refused, match="whose log lists none of its files"):
        load(f"{path}/exports")
    protocol = {
        "minReaderVersion": 3,
        "minWriterVersion": 7,
        "readerFeatures": ["future"],
        "writerFeatures": ["future"],
    }
    (tmp_path / f"delta/_delta_log/{3:020}.json").write_text(json.dumps({"protocol": protocol}))
    with pytest.raises(Refused, match="future"):
        load(path)
    shutil.rmtree(tmp_path / "delta/_delta_log")
    with pytest.raises(Refused, match="is no Delta table"):
        planned(tmp_path, input=path, input_format="delta", **JOB)


@pytest.mark.parametrize(
    ("mark", "name"), [("metadata/v1.metadata.json", "Iceberg"), (".hoodie/hoodie.properties", "Hudi")]
)
@pytest.mark.parametrize("given", ["", "table", "table/data", "table/data/day=1", "table/**/*.parquet"])
def test_iceberg_and_hudi_are_never_read_as_plain_parquet(tmp_path, mark, name, given):
    for path in (tmp_path / "table" / mark, rows := tmp_path / "table/data/day=1/0.parquet"):
        path.parent.mkdir(parents=True)
        path.write_text("{}")
    pq.write_table(pa.Table.from_pylist(ROWS), rows)
    with pytest.raises(Refused, match=f"table is an Apache {name} table"):
        load(tmp_path / given)
