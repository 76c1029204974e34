"""raybatch beside vllm.LLM.chat and Ray Data LLM, on the same vLLM, model, settings and cores. Uses a GPU if vLLM does.

Each finished run is kept in --results, so the command goes on where it was stopped, unless the code has changed.
"""

import argparse
import hashlib
import json
import os
import statistics
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from benchmarks import workloads
from benchmarks.contenders import launched, variables_for
from raybatch import models
from raybatch.engines.vllm import is_cpu_build
from raybatch.sizing import hardware
from tests.support.helpers import CHAT_MODEL, ROOT, write_jsonl

ON_CPU = is_cpu_build()
BLOCK = 32 if ON_CPU else 16


def settings(model: str, workload: workloads.Workload) -> dict:
    resolved = models.resolve(model)
    dtype = hardware.dtype_of(resolved, {}, on_gpu=not ON_CPU)
    cache_bytes = workload.cache_tokens * hardware.model_memory(resolved, dtype).kv_bytes_per_token
    engine = {"dtype": dtype, "max_model_len": 1024, "kv_cache_memory_bytes": cache_bytes, "block_size": BLOCK}
    engine["generation_config"] = "vllm"  # the other contenders do not apply a model's own sampling defaults
    if ON_CPU:
        engine |= {"enforce_eager": True, "max_num_batched_tokens": 1024}
    else:  # Ray Data LLM's defaults are far smaller than those of the other two
        engine |= {"max_num_seqs": 256, "max_num_batched_tokens": 8192}
    sampling = {"temperature": 0, "max_tokens": workload.max_tokens}
    return {"model": model, "commit": resolved.commit, "sampling": sampling, "engine": engine, "on_cpu": ON_CPU}


def run_once(contender: str, rows: list[dict], chosen: dict) -> dict:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_jsonl(folder / "in.jsonl", rows)
        begun = time.monotonic()
        with launched(contender, folder, chosen, variables_for(ON_CPU)) as process:
            assert process.wait() == 0, (folder / "log").read_text()[-5000:]
        return json.loads((folder / "result.json").read_text()) | {"whole": time.monotonic() - begun}


def fewest_prompt_tokens(model: str, workload: workloads.Workload, block: int) -> int:
    """What a cache that never forgets would compute. vLLM's shares only whole blocks."""
    from transformers import AutoTokenizer

    encoded = AutoTokenizer.from_pretrained(model).apply_chat_template(workload.chats, add_generation_prompt=True)
    pairs = pairwise([[], *sorted(encoded["input_ids"])])
    return sum(len(ids) - len(os.path.commonprefix([before, ids])) // block * block for before, ids in pairs)  # noqa: RUF071


def summarise(runs: list[dict], model: str, workload: workloads.Workload) -> dict:
    reference = next(run["answers"] for run in runs if run["contender"] == "vllm")
    found: dict = {"rows": len(reference)}
    names = list(dict.fromkeys(run["contender"] for run in runs))
    for name in names:
        own = [run for run in runs if run["contender"] == name]
        found[name] = {
            "runs": len(own),
            "start-up": round(statistics.median(run["whole"] - run["steady"] for run in own), 1),
            **{key: round(statistics.median(run[key] for run in own), 2) for key in ("steady", "whole")},
            "steady, each run": [round(run["steady"], 2) for run in own],
            "answers that differ": max(sum(map(str.__ne__, run["answers"], reference)) for run in own),
        }
    for key in ("steady", "whole"):
        found[f"speed-up, {key}"] = {peer: round(found[peer][key] / found["raybatch"][key], 2) for peer in names[1:]}
    found["start-up / vllm's"] = round(found["raybatch"]["start-up"] / found["vllm"]["start-up"], 2)
    if workload.shared:
        computed = statistics.median(run["computed_prompt_tokens"] for run in runs if run["contender"] == "raybatch")
        for block in (BLOCK, 1):
            fewest = fewest_prompt_tokens(model, workload, block)
            found[f"computed / fewest prompt tokens, in blocks of {block}"] = round(computed / fewest, 3)
    return found


def version_of_the_code() -> str:
    files = sorted([*ROOT.glob("raybatch/**/*.py"), *ROOT.glob("benchmarks/*.py")])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:8]


def answers_agree(found: dict) -> bool:
    """Half precision on a GPU changes some greedy answers with the batch, in every contender."""
    of_a_peer = found.get("ray-data-llm", {}).get("answers that differ", 0)
    allowed = 0 if ON_CPU else max(found["rows"] // 4, 2 * of_a_peer)
    return found["raybatch"]["answers that differ"] <= allowed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=workloads.NAMES, default=workloads.NAMES)
    parser.add_argument("--gsm8k", type=Path, help="GSM8K's test.jsonl; without it that workload is left out")
    also = {"nargs": "*", "choices": workloads.NAMES, "default": workloads.NAMES}
    parser.add_argument("--ray-data-llm", **also, help="the workloads that Ray Data LLM runs too")
    parser.add_argument("--model", default=CHAT_MODEL)
    parser.add_argument("--scale", type=int, default=1 if ON_CPU else 20)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--results", type=Path, default=Path("results/speed"))
    arguments = parser.parse_args()
    names = [name for name in arguments.workloads if name != "gsm8k" or arguments.gsm8k]
    made = {name: workloads.make(name, arguments.scale, arguments.gsm8k) for name in names}
    folder = arguments.results / f"{Path(arguments.model).name}-x{arguments.scale}-{version_of_the_code()}"
    runs: dict[str, list] = {name: [] for name in names}
    for number in range(arguments.runs):  # outermost, so that a slow spell of the machine meets all alike
        for name, workload in made.items():
            for contender in ("raybatch", "vllm", *["ray-data-llm"] * (name in arguments.ray_data_llm)):
                path = folder / f"{name}.{contender}.{number}.json"
                if not path.exists():
                    rows = [{"id": n, "messages": chat} for n, chat in enumerate(workload.chats)]
                    result = run_once(contender, rows, settings(arguments.model, workload))
                    write_jsonl(path, [result | {"contender": contender}])
                runs[name].append(run := json.loads(path.read_text()))
                print(f"{path.stem}: {run['steady']:.1f} s of {run['whole']:.1f} s", file=sys.stderr)
    summary = {name: summarise(runs[name], arguments.model, made[name]) for name in names}
    print(json.dumps({"device": "CPU" if ON_CPU else "GPU", "cores": os.cpu_count(), "workloads": summary}, indent=2))
    return int(not all(map(answers_agree, summary.values())))


if __name__ == "__main__":
    sys.exit(main())
