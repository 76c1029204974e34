"""The same rows in each input format, written by that format's own library. Each returns the job's fields."""

import csv as csv_library
import json
import struct
import zlib

import pyarrow as pa
import pyarrow.parquet as pq

from tests.support.helpers import write_jsonl


def csv(folder, rows):
    with (folder / "in.csv").open("w", newline="") as file:
        csv_library.writer(file).writerows([list(rows[0]), *(row.values() for row in rows)])
    return {"input": folder / "in.csv"}


def headerless(folder, rows):
    with (folder / "in.dat").open("w", newline="") as file:
        csv_library.writer(file, delimiter=";").writerows(row.values() for row in rows)
    return {"input": folder / "in.dat", "input_format": "csv", "header": ",".join(rows[0])}


def sheets(path, **contents):
    """A cell may be a pair of its value and its number format."""
    import openpyxl

    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in contents.items():
        sheet = book.create_sheet(name)
        for number, row in enumerate(rows, 1):
            for column, given in enumerate(row, 1):
                cell = sheet.cell(number, column, given[0] if isinstance(given, tuple) else given)
                cell.number_format = given[1] if isinstance(given, tuple) else cell.number_format
    book.save(path)
    return path


def workbook(folder, rows):
    lines = [["Tickets, March"], [], list(rows[0]), *(list(row.values()) for row in rows)]
    return {"input": sheets(folder / "in.xlsx", Empty=[], Rows=lines)}


def delta(folder, rows):
    """Its folder also has the files of an overwritten version, and of one before a delete."""
    from deltalake import DeltaTable, write_deltalake

    path = f"{folder}/delta"
    write_deltalake(path, pa.Table.from_pylist(rows[:2]))
    write_deltalake(path, pa.Table.from_pylist([*rows, rows[0] | {"id": -1}]), mode="overwrite")
    DeltaTable(path).delete("id = -1")
    return {"input": path}


def delete_by_vector(table, offsets):
    """From the table's only file, as Spark would. deltalake rewrites the file instead."""
    import uuid

    log = sorted((table / "_delta_log").glob("*.json"))
    [added] = (each["add"] for each in map(json.loads, log[-1].read_text().splitlines()) if "add" in each)
    # One portable Roaring bitmap, with one array of 16-bit numbers.
    bitmap = struct.pack(f"<IQIIIHHI{len(offsets)}H", 1681511377, 1, 0, 12346, 1, 0, len(offsets) - 1, 16, *offsets)
    stored = b"\x01" + struct.pack(">I", len(bitmap)) + bitmap + struct.pack(">I", zlib.crc32(bitmap))
    (table / f"deletion_vector_{uuid.UUID(int=0)}.bin").write_bytes(stored)
    vector = {"storageType": "u", "pathOrInlineDv": "0" * 20, "offset": 1, "sizeInBytes": len(bitmap)}
    actions = [
        {"remove": {"path": added["path"], "dataChange": True}},
        {"add": added | {"deletionVector": vector | {"cardinality": len(offsets)}}},
    ]
    write_jsonl(table / f"_delta_log/{len(log):020}.json", actions)


def saved_dataset(folder, rows):
    import datasets

    own = datasets.Dataset.from_list(rows)
    both = datasets.DatasetDict(train=own.select([0]), test=own)
    both.save_to_disk(folder / "saved", num_shards={"train": 1, "test": 3})
    return {"input": folder / "saved", "split": "test"}


def splits(folder, rows):
    (folder / "repository/data").mkdir(parents=True, exist_ok=True)
    for name, own in (("train", rows[:1]), ("test", rows)):
        pq.write_table(pa.Table.from_pylist(own), folder / f"repository/data/{name}-00000-of-00001.parquet")
    return {"input": folder / "repository", "split": "test"}


def feather(folder, rows):
    table = pa.Table.from_pylist(rows)
    with pa.ipc.new_file(
        folder / "in.feather", table.schema, options=pa.ipc.IpcWriteOptions(compression="lz4")
    ) as file:
        file.write_table(table, max_chunksize=7)
    return {"input": folder / "in.feather"}


def texts(folder, rows):
    (folder / "notes").mkdir()
    for row in rows:
        (folder / f"notes/note-{row['id']}.{'md' if row['id'] % 2 else 'txt'}").write_text(row["text"], "utf-8-sig")
    return {"input": folder / "notes"}


def sharegpt(folder, rows):
    turns = [{"id": row["id"], "conversations": [{"from": "human", "value": row["text"]}]} for row in rows]
    (folder / "in.json").write_text(json.dumps(turns, indent=2))
    return {"input": folder / "in.json"}


ALL = [headerless, workbook, delta, saved_dataset, splits, feather, texts, sharegpt]
