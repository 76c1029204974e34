"""One contender on one workload, as a process of its own: python -m benchmarks.contenders NAME FOLDER.

Steady state runs from the moment that the engine is ready to the last answer.
"""

import json
import os
import sys
import time
from pathlib import Path


def plain_vllm(
    folder: Path, rows: list, model: str, commit: str | None, sampling: dict, engine: dict, on_cpu: bool
) -> dict:
    from vllm import LLM, SamplingParams

    llm = LLM(model, revision=commit, **engine)
    begun = time.monotonic()
    outputs = llm.chat([row["messages"] for row in rows], SamplingParams(**sampling), use_tqdm=False)
    return {"steady": time.monotonic() - begun, "answers": [each.outputs[0].text for each in outputs]}


def ray_data_llm(
    folder: Path, rows: list, model: str, commit: str | None, sampling: dict, engine: dict, on_cpu: bool
) -> dict:
    import ray
    from ray.data.llm import build_processor, vLLMEngineProcessorConfig

    from raybatch.upstream import without_api_server

    with without_api_server():
        ray.init(num_cpus=max(8, os.cpu_count() or 1))  # each of its stages reserves one
    placement = {"placement_group_config": {"bundle_per_worker": {"CPU": 1, "GPU": 0}}} if on_cpu else {}
    engine = engine | {"revision": commit}
    processor = build_processor(
        vLLMEngineProcessorConfig(model_source=model, engine_kwargs=engine, concurrency=1, batch_size=32, **placement),
        preprocess=lambda row: {"messages": row["messages"], "sampling_params": sampling},
        postprocess=lambda row: {
            "id": row["id"],
            "text": row["generated_text"],
            "arrived": row["metrics"]["arrival_time"],
            "done": time.time(),
        },
    )
    done = sorted(processor(ray.data.from_items(rows)).take_all(), key=lambda row: row["id"])
    steady = max(row["done"] for row in done) - min(row["arrived"] for row in done)
    return {"steady": steady, "answers": [row["text"] for row in done]}


def with_raybatch(
    folder: Path, rows: list, model: str, commit: str | None, sampling: dict, engine: dict, on_cpu: bool
) -> dict:
    import raybatch

    output = folder / "out.jsonl"
    job = {"model": model, "revision": commit, "engine": "vllm", "engine_kwargs": engine}
    done = raybatch.run(folder / "in.jsonl", output, **job, **sampling)
    return {
        "steady": done.attempts[-1]["working_seconds"],
        "answers": [json.loads(line)["response"] for line in output.read_text().splitlines()],
        "computed_prompt_tokens": done.prompt_tokens - done.cached_tokens,
    }


def embedding_with_vllm(folder: Path, rows: list, model: str, engine: dict) -> dict:
    from vllm import LLM

    llm = LLM(model, runner="pooling", **engine)
    begun = time.monotonic()
    outputs = llm.embed([row["text"] for row in rows], use_tqdm=False)
    return {"steady": time.monotonic() - begun, "answers": [each.outputs.embedding for each in outputs]}


def embedding_with_raybatch(folder: Path, rows: list, model: str, engine: dict) -> dict:
    import raybatch

    job = {"model": model, "task": "embed", "engine": "vllm", "engine_kwargs": engine}
    done = raybatch.run(folder / "in.jsonl", folder / "out", **job)
    vectors = raybatch.results(folder / "out")["embedding"].to_pylist()
    return {"steady": done.attempts[-1]["working_seconds"], "answers": vectors}


EMBEDDERS = {"raybatch.embed": embedding_with_raybatch, "vllm.embed": embedding_with_vllm}
CONTENDERS = {"raybatch": with_raybatch, "vllm": plain_vllm, "ray-data-llm": ray_data_llm}

if __name__ == "__main__":
    name, folder = sys.argv[1], Path(sys.argv[2])
    rows = [json.loads(line) for line in (folder / "in.jsonl").read_text().splitlines()]
    result = (CONTENDERS | EMBEDDERS)[name](folder, rows, **json.loads((folder / "settings.json").read_text()))
    (folder / "result.json").write_text(json.dumps(result))
