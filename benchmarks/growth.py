"""Inputs that are small when stored and large when decoded, and work that could be quadratic, at 1x and 10x."""

import argparse
import gzip
import json
import os
import random
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.scale import peak_megabytes
from tests.support.helpers import numbered, started, write_jsonl
from tests.support.stand_in import stand_in_command

MAX_GROWTH, MAX_MEGABYTES = 12, 1500


def prose(size: int, seed: int = 0) -> str:
    words = random.Random(seed).choices(["printer", "jam", "invoice", "late", "the", "is", "again"], k=size // 3)
    return " ".join(words)[:size]


def made_up_words(size: int, seed: int) -> str:
    """Harder to compress than real text, where `prose` is far easier."""
    return "".join(random.Random(seed).choices(string.ascii_lowercase + " " * 5, k=size))


def repeated(folder: Path, rows: int, texts: list[str], as_dictionary: bool = False) -> Path:
    column = pa.DictionaryArray.from_arrays(np.arange(rows, dtype=np.int32) % len(texts), texts)
    pq.write_table(pa.table({"id": range(rows), "text": column}), folder / "in.parquet", store_schema=as_dictionary)
    return folder / "in.parquet"


def shared_text(folder: Path, times: int, is_merged: bool = False) -> list:
    flags = ["--temperature=0"] if is_merged else ["--prompt={{ id }}"]
    return [repeated(folder, 2500 * times, [prose(95_000)]), "-o", folder / "out.parquet", *flags]


def long_values(folder: Path, times: int, as_dictionary: bool = False) -> list:
    source = repeated(folder, 150 * times, [prose(4_000_000, seed) for seed in range(3)], as_dictionary)
    return [source, "-o", folder / "out", "--prompt={{ id }}"]


def growing_rows(folder: Path, times: int) -> list:
    large = prose(1_000_000)
    with gzip.open(folder / "in.jsonl.gz", "wt", compresslevel=1) as file:
        for index in range(20_400 * times):
            print(json.dumps({"id": index, "text": large if index >= 20_000 * times else "short"}), file=file)
    return [folder / "in.jsonl.gz", "-o", folder / "out", "--prompt={{ id }}"]


def binary_file(folder: Path, times: int) -> list:
    with (folder / "in.jsonl").open("wb") as file:
        for _ in range(50 * times):
            file.write(os.urandom(1_000_000))
    return [folder / "in.jsonl", "-o", folder / "out"]


def retried_parts(folder: Path, times: int) -> list:
    words = [numbered(folder / "in.jsonl", 400 * times), "-o", folder / "out", "--part-rows=1", "--max-error-rate=1"]
    measure(words, refuses=0.999)
    return [*words, "--retry-failed"]


def globally_ordered(folder: Path, times: int, size: int = 200) -> list:
    chance, documents = random.Random(0), [made_up_words(size, seed) for seed in range(500)]
    rows = ({"id": index, "text": f"{chance.choice(documents)} {index}?"} for index in range(30_000 * times))
    return [write_jsonl(folder / "in.jsonl", rows), "-o", folder / "out.jsonl", "--order=global"]


def row_groups(folder: Path, times: int) -> list:
    table = pa.table({"text": [f"row {index}" for index in range(4000 * times)]})
    pq.write_table(table, folder / "in.parquet", row_group_size=10)
    return [folder / "in.parquet", "-o", folder / "out"]


CASES: dict[str, Callable[[Path, int], list]] = {
    "shared-text": shared_text,
    "shared-text-merged": partial(shared_text, is_merged=True),
    "long-values": long_values,
    "long-values-dictionary": partial(long_values, as_dictionary=True),
    "growing-rows": growing_rows,
    "binary-file": binary_file,
    "retried-parts": retried_parts,
    "globally-ordered": globally_ordered,
    "globally-ordered-long": partial(globally_ordered, size=2000),
    "row-groups": row_groups,
}


def measure(words: list, **stand_in: object) -> dict:
    """Wall time, the exit status, and the peak resident memory of the largest process of any kind."""
    begun, peak, largest = time.monotonic(), 0.0, ""
    environment = os.environ | {"STAND_IN": json.dumps({"capacity": 256} | stand_in)}
    with started(stand_in_command(*words), env=environment, stderr=subprocess.DEVNULL) as driver:
        while driver.poll() is None:
            with suppress(psutil.Error, OSError):
                for process in (driver, *driver.children(recursive=True)):
                    peak, largest = max((peak, largest), (peak_megabytes(process.pid), process.name()))
            time.sleep(0.2)
        seconds = round(time.monotonic() - begun, 1)
        return {"status": driver.poll(), "seconds": seconds, "megabytes": round(peak), "of": largest}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    misses = 0
    for name in parser.parse_args().cases:
        runs = []
        for times in (1, 10):
            with tempfile.TemporaryDirectory() as folder:
                runs.append(measure(CASES[name](Path(folder), times)))
        growth, status = runs[1]["seconds"] / runs[0]["seconds"], 2 if name == "binary-file" else 0
        holds = growth <= MAX_GROWTH and all(r["megabytes"] <= MAX_MEGABYTES and r["status"] == status for r in runs)
        print(json.dumps({"case": name, "1x": runs[0], "10x": runs[1], "growth": round(growth, 1), "holds": holds}))
        misses += not holds
    return int(bool(misses))


if __name__ == "__main__":
    sys.exit(main())
