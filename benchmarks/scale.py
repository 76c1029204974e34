"""From 100,000 to 1,000,000 rows on a stand-in engine: memory, time, a rerun, and plain Ray Data beside it."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import duckdb
import psutil

from tests.support.helpers import started, write_jsonl
from tests.support.stand_in import stand_in_command

PLAIN_RAY_DATA = """
import sys, ray
from raybatch.private_apis import without_api_server

def answer(row):
    return row | {"response": row["text"], "finish_reason": "stop", "prompt_tokens": 3, "completion_tokens": 2}

with without_api_server():
    ray.init()
getattr(ray.data, sys.argv[3])(sys.argv[1]).map(answer).write_parquet(sys.argv[2])
"""


def peak_megabytes(pid: int) -> float:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return max((int(line.split()[1]) / 1024 for line in lines if line.startswith("VmHWM")), default=0)


def measure(words: list, **stand_in: object) -> dict[str, float]:
    """Wall time, and the peak resident memory of the driver, of the largest Ray worker and of any other process."""
    begun = time.monotonic()
    peaks = {"driver": 0, "worker": 0, "other": 0}
    environment = os.environ | {"STAND_IN": json.dumps({"capacity": 256} | stand_in)}
    with started(words, env=environment, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as process:
        while True:
            with suppress(psutil.Error, OSError):
                for each in [process, *process.children(recursive=True)]:
                    kind = "driver" if each is process else "worker" if each.name().startswith("ray::") else "other"
                    peaks[kind] = max(peaks[kind], round(peak_megabytes(each.pid)))
            with suppress(psutil.TimeoutExpired):
                assert process.wait(0.5) == 0, words
                return {"seconds": round(time.monotonic() - begun, 1)} | peaks


def write_input(path: Path, rows: int, files: int = 1) -> Path:
    each = rows // files
    for file in range(files):
        numbers = range(file * each, (file + 1) * each)
        write_jsonl(path / f"{file}.jsonl", ({"id": n, "text": f"Is ticket {n} about the printer?"} for n in numbers))
    return path


def write_wide_inputs(folder: Path, rows: int) -> tuple[Path, Path]:
    """With 50 columns that the job never reads, of numbers and short texts: as JSONL, and as Parquet."""
    lines, parquet = folder / "wide.jsonl", folder / "wide.parquet"
    duckdb.sql("SET enable_progress_bar = false")
    others = (f"i * {n} % 9973 AS n{n}, 'v' || (i * {n} % 997) AS s{n}" for n in range(1, 26))
    columns = f"i AS id, 'Is ticket ' || i || ' about the printer?' AS text, {', '.join(others)}"
    duckdb.sql(f"SELECT {columns} FROM range({rows}) AS numbers(i)").to_parquet(str(parquet))
    duckdb.sql(f"COPY (FROM '{parquet}') TO '{lines}' (FORMAT json)")
    return lines, parquet


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    runs = parser.parse_args().runs
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        output, small, large = folder / "out", write_input(folder / "s", 100_000), write_input(folder / "l", 1_000_000)
        many = write_input(folder / "m", 100_000, files=10_000)
        cases = {
            "100,000 rows": stand_in_command(small, "-o", output, "--temperature=0"),
            "100,000 rows in 10,000 files": stand_in_command(many, "-o", output, "--temperature=0"),
            "1,000,000 rows": stand_in_command(large, "-o", output, "--temperature=0"),
            "rerun": stand_in_command(large, "-o", output, "--temperature=0"),
            "plain Ray Data": [sys.executable, "-c", PLAIN_RAY_DATA, large, output, "read_json"],
        }
        for source, read in zip(write_wide_inputs(folder, 1_000_000), ("read_json", "read_parquet"), strict=True):
            cases[source.name] = stand_in_command(source, "-o", output, "--temperature=0")
            cases[f"{source.name}, plain Ray Data"] = [sys.executable, "-c", PLAIN_RAY_DATA, source, output, read]
        found: dict[str, list] = {case: [] for case in cases}
        for _ in range(runs):
            for case, words in cases.items():
                if case != "rerun":
                    shutil.rmtree(output, ignore_errors=True)
                # A stand-in that starts leaves its journal.
                found[case].append(measure(words, **{"journal": str(folder / "loaded")} if case == "rerun" else {}))
                print(case, found[case][-1], file=sys.stderr)
        assert not (folder / "loaded").exists()
    medians = {
        case: {key: statistics.median(run[key] for run in each) for key in each[0]} for case, each in found.items()
    }
    few, million = medians["100,000 rows"], medians["1,000,000 rows"]
    ratios = {f"growth of {key}": million[key] / few[key] for key in few}
    ratios["rerun / run"] = medians["rerun"]["seconds"] / million["seconds"]
    ratios["rows a second / plain Ray Data"] = medians["plain Ray Data"]["seconds"] / million["seconds"]
    for wide in ("wide.jsonl", "wide.parquet"):
        ratios[f"the same for {wide}"] = medians[f"{wide}, plain Ray Data"]["seconds"] / medians[wide]["seconds"]
    print(json.dumps(medians | {key: round(value, 3) for key, value in ratios.items()}, indent=2))


if __name__ == "__main__":
    main()
