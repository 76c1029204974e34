"""A Delta table and an Arrow folder beside the same rows in Parquet: whole jobs on a stand-in, and reading alone."""

import argparse
import json
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
from deltalake import write_deltalake

from benchmarks.scale import measure
from raybatch.errors import Refused
from raybatch.inputs import excel, source
from tests.support.formats import sheets
from tests.support.stand_in import stand_in_command
from tests.test_workbooks import rewritten


def inputs(folder: Path, rows: int) -> dict[str, Path]:
    texts = [
        f"Is ticket {index} about the printer on floor {index % 97}, or about an invoice?" for index in range(rows)
    ]
    table = pa.table({"id": range(rows), "text": texts, "score": [index / 7 for index in range(rows)]})
    folder.mkdir()
    pq.write_table(table, folder / "rows.parquet")
    write_deltalake(folder / "delta", table)
    datasets.Dataset(table).save_to_disk(folder / "arrow")
    return {"parquet": folder / "rows.parquet", "delta": folder / "delta", "arrow": folder / "arrow"}


def seconds_to_read(path: Path) -> float:
    begun = time.monotonic()
    assert sum(1 for _ in source.rows_of(source.scan(source.files_of(str(path)), ["text"])))
    return round(time.monotonic() - begun, 2)


def workbooks(folder: Path) -> dict[str, float]:
    lines = [["id", "text", *"abcdefgh"], *([index, f"Ticket {index}", *range(8)] for index in range(50_000))]
    found = {"50,000 rows of 10 cells": seconds_to_read(sheets(folder / "a.xlsx", Rows=lines))}
    rewritten(sheets(folder / "a.xlsx", Rows=lines[:2]), lambda data: data + b" " * 4 * excel.MAX_UNPACKED_BYTES)
    begun = time.monotonic()
    try:
        seconds_to_read(folder / "a.xlsx")
    except Refused:
        found["refusing 1 GiB unpacked"] = round(time.monotonic() - begun, 3)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    runs, medians = parser.parse_args().runs, {}
    with tempfile.TemporaryDirectory() as name:
        output = Path(name, "out")
        for rows in (100_000, 1_000_000, 3_000_000):
            paths = inputs(Path(name, str(rows)), rows)
            found: dict[str, list] = {kind: [] for kind in paths}
            for kind, path in list(paths.items()) * (runs if rows == 1_000_000 else 1):
                shutil.rmtree(output, ignore_errors=True)
                found[kind].append(measure(stand_in_command(path, "-o", output)) | {"reading": seconds_to_read(path)})
                print(rows, kind, found[kind][-1], file=sys.stderr)
            for kind, each in found.items():
                medians[f"{kind}, {rows}"] = {key: statistics.median(run[key] for run in each) for key in each[0]}
        plain = medians["parquet, 1000000"]
        for kind in ("delta", "arrow"):
            own = medians[f"{kind}, 1000000"]
            medians[f"speed of {kind} / parquet"] = {
                key: round(plain[key] / own[key], 2) for key in ("seconds", "reading")
            }
        print(json.dumps(medians | workbooks(Path(name)), indent=2))


if __name__ == "__main__":
    main()
