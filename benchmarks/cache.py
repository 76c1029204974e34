"""A million rows against a cache of ten million answers, on the stand-in engine, beside the same run with no cache."""

import argparse
import json
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import raybatch
from benchmarks.scale import measure, write_input
from raybatch.cache.entries import SCHEMA
from raybatch.cache.keys import Namespace
from raybatch.cache.store import CacheStore
from tests.support.stand_in import stand_in_command

MOST = {"all hits / no cache": 1.5, "all misses / no cache": 1.3, "largest process, MB": 1500}


def add_others(cache: Path, answers: int, files: int) -> None:
    """Real results under other keys, in the namespace that the cache has, in files as a run writes them."""
    [folder] = cache.iterdir()
    store, rng, count = CacheStore(str(cache), Namespace(folder.name)), np.random.default_rng(answers), answers // files
    model = pq.read_table(next(folder.iterdir()), schema=SCHEMA)
    model = model.take(np.arange(count) % len(model))
    for _ in range(files):
        keys = rng.integers(-(2**63), 2**63, (2, count))
        store.write(pa.table([*keys, *model.columns[2:]], schema=SCHEMA))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--temperature", default="0")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        rows, few, output = write_input(folder / "in", 1_000_000), write_input(folder / "few", 1000), folder / "out"
        found: dict[str, list[dict[str, float]]] = {}

        def run(case: str, source: Path, hits: int, cache: Path | None = None, *flags: str) -> None:
            shutil.rmtree(output, ignore_errors=True)
            flags += (f"--temperature={arguments.temperature}", f"--cache={cache or ''}")
            found.setdefault(case, []).append(measure(stand_in_command(source, "-o", output, *flags)))
            assert raybatch.status(output).rows_from_cache == hits
            print(case, found[case][-1], file=sys.stderr)

        large, compact, littered = folder / "large", folder / "compact", folder / "littered"
        run("an empty cache", rows, 0, large)
        add_others(large, 9_000_000, 900)
        CacheStore(str(large), Namespace(next(large.iterdir()).name)).compact()
        run("1,000 rows, to fill a cache", few, 0, compact)
        for number in range(arguments.runs):
            run("no cache", rows, 0)
            run("all hits", rows, 1_000_000, large)
            shutil.copytree(large, copy := folder / "copy", copy_function=lambda old, new: Path(new).hardlink_to(old))
            run("all misses", rows, 0, copy, f"--sampling-params={json.dumps({'top_k': 1 + number})}")
            shutil.rmtree(copy)
            run("1,000 hits in one file", few, 1000, compact)
            shutil.copytree(compact, littered)
            add_others(littered, 20_000, 1000)
            run("1,000 hits among 1,000 more files", few, 1000, littered)
            run("the same again", few, 1000, littered)
            shutil.rmtree(littered)
    medians = {
        case: {key: statistics.median(run[key] for run in runs) for key in runs[0]} for case, runs in found.items()
    }
    pairs = [("all hits", "no cache"), ("all misses", "no cache")]
    pairs += [(case, "1,000 hits in one file") for case in ("1,000 hits among 1,000 more files", "the same again")]
    ratios = {f"{a} / {b}": round(medians[a]["seconds"] / medians[b]["seconds"], 2) for a, b in pairs}
    ratios["largest process, MB"] = max(max(run["driver"], run["worker"]) for runs in found.values() for run in runs)
    print(json.dumps(medians | ratios, indent=2))
    return int(any(ratios[name] > most for name, most in MOST.items()))


if __name__ == "__main__":
    sys.exit(main())
