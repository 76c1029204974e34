"""Times a `where` that picks 100 of 2 million Parquet rows, beside a job of only those rows, on a stand-in engine."""

import argparse
import json
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import duckdb

from benchmarks.scale import measure
from tests.support.stand_in import stand_in_command

PICKED = 100


def write_parquet(path: Path, rows: int, where: str = "true") -> Path:
    """Write the tickets that `where` keeps, in DuckDB's row groups of 122,880 rows."""
    columns = "i AS id, 'Is ticket ' || i || ' about the printer?' AS text, 'team ' || i % 7 AS team"
    duckdb.sql(f"SELECT {columns} FROM range({rows}) AS numbers(i)").filter(where).to_parquet(str(path))
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--rows", type=int, default=2_000_000)
    arguments = parser.parse_args()
    duckdb.sql("SET enable_progress_bar = false")
    # The picked rows lie in every row group, so that the workers can skip none.
    where = f"id % {arguments.rows // PICKED} = 0"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        output = folder / "out"
        small = write_parquet(folder / "small.parquet", arguments.rows, where)
        large = write_parquet(folder / "large.parquet", arguments.rows)
        cases = {
            "100 rows": stand_in_command(small, "-o", output, "--temperature=0"),
            "where": stand_in_command(large, "-o", output, "--temperature=0", "--where", where),
        }
        found: dict[str, list[dict[str, float]]] = {case: [] for case in cases}
        expected = duckdb.sql(f"SELECT id FROM '{small}' ORDER BY id").fetchall()
        for _ in range(arguments.runs):
            for case, words in cases.items():
                shutil.rmtree(output, ignore_errors=True)
                found[case].append(measure(words))
                print(case, found[case][-1], file=sys.stderr)
                assert duckdb.sql(f"SELECT id FROM '{output}/*.parquet' ORDER BY id").fetchall() == expected
    medians = {
        case: {key: statistics.median(run[key] for run in runs) for key in runs[0]} for case, runs in found.items()
    }
    extra = medians["where"]["seconds"] - medians["100 rows"]["seconds"]
    print(json.dumps(medians | {"extra seconds": round(extra, 1)}, indent=2))


if __name__ == "__main__":
    main()
