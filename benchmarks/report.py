"""The time and peak memory of `raybatch status --html`, on 100,000 and 1,000,000 rows of which a tenth failed."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.scale import measure
from tests.support.helpers import command
from tests.support.stand_in import stand_in_command

MAX_GROWTH = 1.5  # of the memory, for ten times the rows


def report_on(folder: Path, rows: int, kind: str) -> dict[str, float]:
    """The stand-in's answers repeat the prompt, of about 450 characters, and no two of its errors are the same."""
    source, output = folder / "in.parquet", folder / f"{kind}-{rows}"
    texts = [f"Step for row {n}. " * (12 + n % 20) for n in range(rows)]
    pq.write_table(pa.table({"id": range(rows), "text": texts}), source, row_group_size=10_000)
    failing = os.environ | {"STAND_IN": json.dumps({"refuses": 0.1})}
    subprocess.run(stand_in_command(source, "-o", output, "--format", kind), env=failing, check=True)
    del texts
    found = measure(command("status", output, "--html", folder / "page.html"))
    return {"seconds": found["seconds"], "peak megabytes": found["driver"]}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        found = {kind: [report_on(Path(name), rows, kind) for rows in (10**5, 10**6)] for kind in ("parquet", "jsonl")}
    print(json.dumps(found, indent=2))
    sys.exit(any(large["peak megabytes"] > MAX_GROWTH * small["peak megabytes"] for small, large in found.values()))
