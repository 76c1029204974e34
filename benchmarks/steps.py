"""Steps on the stand-in engine: three beside three separate runs, and a million rows that fan out to five million."""

import argparse
import json
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import raybatch
from benchmarks.scale import measure, write_input
from tests.support.helpers import write_jsonl
from tests.support.stand_in import stand_in_command

MOST = {"on an endpoint / separate runs": 0.8, "on one model / separate runs": 0.8, "largest process, MB": 1500}
THREE = [
    {"name": "first", "prompt": "1 {{ text }}"},
    {"name": "second", "prompt": "2 {{ first.response }}"},
    {"name": "third", "prompt": "3 {{ text }} {{ second.response }}"},
]
SEPARATE = ["1 {{ text }}", "2 {{ response }}", "3 {{ text }} {{ raybatch_response }}"]
EXPLODING = [
    {"name": "first", "prompt": "{{ text }}"},
    {"name": "each", "for_each": "parts", "prompt": "{{ first.response }} {{ item }}"},
    {"name": "some", "when": "item like '%0'", "follows": "each", "prompt": "Why?"},
]


def on_one_model(steps: list[dict], folder: Path) -> list[dict]:
    """Return the steps on a model that is no endpoint's."""
    write_jsonl(folder / "model/config.json", [{}])
    (folder / "model/model.safetensors").touch()
    return [step | {"endpoint": None, "model": str(folder / "model")} for step in steps]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--format", choices=["parquet", "jsonl"], default="parquet")
    parser.add_argument("--only", choices=["time", "memory"])
    arguments = parser.parse_args()
    rows, found = arguments.rows, dict[str, object]()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def run(source: Path, output: str, expected: int, *flags: str) -> dict[str, float]:
            shutil.rmtree(folder / output, ignore_errors=True)
            flags += ("--temperature=0", f"--format={arguments.format}")
            measured = measure(stand_in_command(source, "-o", folder / output, *flags))
            done = raybatch.status(folder / output)
            assert (done.state, done.rows_done, done.rows_failed) == ("finished", expected, 0)
            print(flags[0][:100], measured, [step.seconds for step in done.steps], file=sys.stderr)
            return measured

        if arguments.only != "memory":
            source, seconds = write_input(folder / "in", rows), dict[str, list[float]]()
            for _ in range(arguments.runs):
                inputs = [source, folder / "0", folder / "1"]
                each = [run(inputs[n], str(n), rows, f"--prompt={prompt}") for n, prompt in enumerate(SEPARATE)]
                seconds.setdefault("separate runs", []).append(sum(one["seconds"] for one in each))
                for case, steps in {"on an endpoint": THREE, "on one model": on_one_model(THREE, folder)}.items():
                    seconds.setdefault(case, []).append(
                        run(source, "out", rows, f"--steps={json.dumps(steps)}")["seconds"]
                    )
            found |= {case: round(statistics.median(each), 1) for case, each in seconds.items()}
            found |= {
                f"{case} / separate runs": round(found[case] / found["separate runs"], 2) for case in list(seconds)[1:]
            }
        if arguments.only != "time":
            lists = ({"id": n, "text": f"Ticket {n}", "parts": [f"part {k}" for k in range(5)]} for n in range(rows))
            source, steps = write_jsonl(folder / "lists.jsonl", lists), on_one_model(EXPLODING, folder)
            found["fanned out"] = exploded = run(source, "out", 5 * rows, f"--steps={json.dumps(steps)}")
            found["largest process, MB"] = max(exploded["driver"], exploded["worker"])
    print(json.dumps(found, indent=2))
    return int(any(found.get(name, 0) > most for name, most in MOST.items()))


if __name__ == "__main__":
    sys.exit(main())
