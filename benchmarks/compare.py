"""The peak memory of `raybatch compare` on two outputs of 1,000,000 rows, with a reference and a page."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.scale import measure
from tests.support.helpers import command

ROWS, PART_ROWS = 1_000_000, 50_000


def write_output(folder: Path, seed: int) -> Path:
    """In shuffled order, with answers of about 450 characters, which differ from the other run's in most rows."""
    rng = np.random.default_rng(seed)
    folder.mkdir()
    for part, ids in enumerate(rng.permutation(ROWS).reshape(-1, PART_ROWS)):
        answers = [
            f"{f'Step for row {n}. ' * 22}So it is {guess}."
            for n, guess in zip(ids, rng.integers(3, size=len(ids)), strict=True)
        ]
        columns = {"id": [f"row-{n:032}" for n in ids], "gold": ids % 3, "response": answers}
        pq.write_table(pa.table(columns), folder / f"part-{part:06}.parquet")
    return folder


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        outputs = [write_output(Path(name, side), seed) for seed, side in enumerate("ab")]
        found = measure(command("compare", *outputs, "--reference=gold", "--html", Path(name, "page.html")))
    print(json.dumps({"seconds": found["seconds"], "peak megabytes": found["driver"]}))
