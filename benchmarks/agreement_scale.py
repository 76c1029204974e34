"""`agreement` from one to ten million rows, on a stand-in that embeds and labels them: time and peak memory."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import duckdb

import raybatch
from benchmarks.scale import measure
from tests.support.environment import stay_local
from tests.support.helpers import EMBEDDING_MODEL
from tests.support.stand_in import LABELS, stand_in_command

AGREEMENT = 0.95
MOST_MEGABYTES = 1500
MOST_GROWTH = 1.2  # of the time for each row


def run(rows: int, dimensions: int) -> dict:
    with tempfile.TemporaryDirectory() as name:
        source, output = Path(name, "in.parquet"), Path(name, "out")
        duckdb.sql("SET enable_progress_bar = false")
        duckdb.sql(f"SELECT i AS id, 'ticket ' || i AS text FROM range({rows}) AS numbers(i)").to_parquet(str(source))
        flags = [f"--choices={','.join(LABELS)}", f"--agreement={AGREEMENT}", f"--proxy-model={EMBEDDING_MODEL}"]
        found = measure(stand_in_command(source, "-o", output, *flags), dimensions=dimensions)
        is_right = f"response = {LABELS}[1 + id % 4099 % {len(LABELS)}]"  # as label_of has it
        query = f"SELECT count(*), count(DISTINCT id), avg(({is_right})::INT) FROM '{output}/*.parquet'"
        [(written, distinct, agreement)] = duckdb.sql(query).fetchall()
        assert written == distinct == rows and agreement >= AGREEMENT, (written, distinct, agreement)
        done = raybatch.status(output)
        figures = {"asked": 1 - done.rows_from_proxy / rows, "proxy seconds": done.agreement["proxy_seconds"]}
        return {"rows": rows, "agreement": agreement} | figures | found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--dimensions", type=int, default=32)
    arguments = parser.parse_args()
    stay_local()
    runs = []
    for rows in arguments.rows:
        runs.append(run(rows, arguments.dimensions))
        print(json.dumps(runs[-1]), flush=True)
    first, last = (each["seconds"] / each["rows"] for each in (runs[0], runs[-1]))
    return int(last > MOST_GROWTH * first or any(max(each["driver"], each["worker"]) > MOST_MEGABYTES for each in runs))


if __name__ == "__main__":
    sys.exit(main())
