"""One contender on one workload, as a process of its own: python -m benchmarks.contenders NAME FOLDER.

The folder holds in.jsonl and settings.json, and gets result.json. `ended` is the time of the last answer, which for
raybatch is its last commit. `steady` is the seconds up to then from the moment that the engine was ready.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

Row = dict[str, Any]
COMPARED_VECTORS = 3000  # more would take longer to write down than to compute
_SUMMARISE = "\n\nSummarise this log."
_GO_ON = "What is odd in it?"
_CHECK = "\n\nIs this true of the log? "
STEPS = [
    {"name": "summary", "prompt": "{{ text }}" + _SUMMARISE},
    {"name": "oddity", "follows": "summary", "prompt": _GO_ON},
    {"name": "check", "prompt": "{{ text }}" + _CHECK + "{{ oddity.response }}"},
]


@dataclass
class Settings:
    model: str
    engine: Row
    on_cpu: bool
    commit: str | None = None
    sampling: Row = field(default_factory=dict)
    job: Row = field(default_factory=dict)  # more fields for raybatch.run
    processor: Row = field(default_factory=dict)  # more fields for Ray's config, which both processors get
    ray_address: str = "local"


def variables_for(on_cpu: bool) -> dict[str, str]:
    """Return this process's variables and those that raybatch sets for vLLM, so that every contender has them."""
    from raybatch.engines.vllm.startup import cpu_environment, gpu_environment

    return cpu_environment() | {"OMP_NUM_THREADS": str(os.cpu_count())} if on_cpu else gpu_environment()


@contextmanager
def launched(name: str, folder: Path, settings: Row, variables: dict[str, str]) -> Iterator[psutil.Popen]:
    """Start a contender on the folder's input. Its output goes to the folder's log."""
    from tests.support.helpers import started

    (folder / "settings.json").write_text(json.dumps(settings))
    words = [sys.executable, "-m", __spec__.name, name, folder]
    with (folder / "log").open("w") as log, started(words, env=variables, stdout=log, stderr=subprocess.STDOUT) as own:
        yield own


def _rows_in(folder: Path) -> list[Row]:
    return [json.loads(line) for line in (folder / "in.jsonl").read_text().splitlines()]


def _timed(answer: Callable[[], list[Any]]) -> tuple[list[Any], Row]:
    begun = time.time()
    outputs = answer()
    ended = time.time()
    return outputs, {"steady": ended - begun, "ended": ended, "rows": len(outputs)}


def plain_vllm(folder: Path, settings: Settings) -> Row:
    from vllm import LLM, SamplingParams
    from vllm.sampling_params import StructuredOutputsParams

    chats = [row["messages"] for row in _rows_in(folder)]
    sampling = dict(settings.sampling)
    if choices := settings.job.get("choices"):
        sampling["structured_outputs"] = StructuredOutputsParams(choice=choices)
    llm = LLM(settings.model, revision=settings.commit, **settings.engine)
    outputs, result = _timed(lambda: llm.chat(chats, SamplingParams(**sampling), use_tqdm=False))
    return result | {
        "answers": [each.outputs[0].text for each in outputs],
        "completion_tokens": sum(len(each.outputs[0].token_ids) for each in outputs),
        "computed_prompt_tokens": sum(len(each.prompt_token_ids) - (each.num_cached_tokens or 0) for each in outputs),
    }


def three_passes_with_vllm(folder: Path, settings: Settings) -> Row:
    """What a user writes for STEPS: one call of LLM.chat for each."""
    from vllm import LLM, SamplingParams

    texts = [row["text"] for row in _rows_in(folder)]
    llm = LLM(settings.model, revision=settings.commit, **settings.engine)
    passes = []

    def ask(chats: list[list[Row]]) -> list[str]:
        passes.append(llm.chat(chats, SamplingParams(**settings.sampling), use_tqdm=False))
        return [each.outputs[0].text for each in passes[-1]]

    def three_passes() -> list[str]:
        first = [[{"role": "user", "content": text + _SUMMARISE}] for text in texts]
        summaries = ask(first)
        turns = ([{"role": "assistant", "content": each}, {"role": "user", "content": _GO_ON}] for each in summaries)
        oddities = ask([chat + more for chat, more in zip(first, turns, strict=True)])
        pairs = zip(texts, oddities, strict=True)
        return ask([[{"role": "user", "content": text + _CHECK + oddity}] for text, oddity in pairs])

    answers, result = _timed(three_passes)
    computed = sum(len(each.prompt_token_ids) - (each.num_cached_tokens or 0) for some in passes for each in some)
    return result | {
        "answers": answers,
        "completion_tokens": sum(len(each.outputs[0].token_ids) for each in passes[-1]),
        "computed_prompt_tokens": computed,
        "times_computed": computed / sum(len(each.prompt_token_ids) for each in passes[0]),
    }


def embedding_with_vllm(folder: Path, settings: Settings) -> Row:
    from vllm import LLM

    texts = [row["text"] for row in _rows_in(folder)]
    llm = LLM(settings.model, runner="pooling", **settings.engine)
    outputs, result = _timed(lambda: llm.embed(texts, use_tqdm=False))
    return result | {"answers": [each.outputs.embedding for each in outputs[:COMPARED_VECTORS]]}


def _run(folder: Path, settings: Settings, **fields: object) -> tuple[Any, Row]:
    """Return the job's output in the input's order, and its figures."""
    import raybatch

    output = folder / "out"
    fields |= {"model": settings.model, "revision": settings.commit, "engine_kwargs": settings.engine}
    done = raybatch.run(folder / "in.jsonl", output, engine="vllm", **fields | settings.job)
    table = raybatch.results(output).sort_by("id")
    assert table["id"].to_pylist() == list(range(done.rows_total)), "a row was lost or doubled"
    assert not done.rows_failed, table["error"].drop_null()[0]
    attempts = [each.attempts[-1] for each in done.steps or [done]]  # among which steps divide their time
    return table, {
        "steady": sum(attempt["working_seconds"] for attempt in attempts),
        "ended": max(part.stat().st_mtime for part in output.glob("part-*")),
        "rows": len(table),
        "rows_of_this_attempt": attempts[-1]["rows_done"],
        "computed_prompt_tokens": done.prompt_tokens - done.cached_tokens,
        "rows_from_proxy": done.rows_from_proxy or None,
    }


def with_raybatch(folder: Path, settings: Settings) -> Row:
    table, result = _run(folder, settings, sampling_params=settings.sampling)
    tokens = sum(table["completion_tokens"].to_pylist())
    return result | {"answers": table["response"].to_pylist(), "completion_tokens": tokens}


def steps_with_raybatch(folder: Path, settings: Settings) -> Row:
    table, result = _run(folder, settings, sampling_params=settings.sampling, steps=STEPS)
    rows = table.to_pylist()
    return result | {
        "answers": [row["check"]["response"] for row in rows],
        "completion_tokens": sum(row["check"]["completion_tokens"] for row in rows),
        "times_computed": result["computed_prompt_tokens"] / sum(row["summary"]["prompt_tokens"] for row in rows),
    }


def embedding_with_raybatch(folder: Path, settings: Settings) -> Row:
    table, result = _run(folder, settings, task="embed")
    return result | {"answers": table["embedding"][:COMPARED_VECTORS].to_pylist()}


def _processed(build: Callable[..., Any], folder: Path, settings: Settings, least_cpus: int = 1) -> Row:
    """Run the rows through a processor that `build` makes from Ray's config."""
    import ray
    from ray.data.llm import vLLMEngineProcessorConfig

    from raybatch.private_apis import without_api_server

    with without_api_server():
        ray.init(num_cpus=max(least_cpus, os.cpu_count() or 1))
    placement = {"placement_group_config": {"bundle_per_worker": {"CPU": 1, "GPU": 0}}} if settings.on_cpu else {}
    engine, sampling = settings.engine | {"revision": settings.commit}, settings.sampling
    config = vLLMEngineProcessorConfig(
        model_source=settings.model, engine_kwargs=engine, concurrency=1, **placement | settings.processor
    )
    processor = build(
        config,
        preprocess=lambda row: {"messages": row["messages"], "sampling_params": sampling},
        postprocess=lambda row: {
            "id": row["id"],
            "text": row["generated_text"],
            "tokens": row["num_generated_tokens"],
            "arrived": row["metrics"]["arrival_time"] if "metrics" in row else 0.0,  # only Ray Data LLM tells
            "done": time.time(),
        },
    )
    done = sorted(processor(ray.data.from_items(_rows_in(folder))).take_all(), key=lambda row: row["id"])
    begun, ended = min(row["arrived"] for row in done), max(row["done"] for row in done)
    return ({"steady": ended - begun} if begun else {}) | {
        "ended": ended,
        "rows": len(done),
        "answers": [row["text"] for row in done],
        "completion_tokens": int(sum(row["tokens"] for row in done)),
    }


def ray_data_llm(folder: Path, settings: Settings) -> Row:
    from ray.data.llm import build_processor

    return _processed(build_processor, folder, settings, least_cpus=8)  # each of its stages reserves one


def raybatchs_processor(folder: Path, settings: Settings) -> Row:
    from raybatch import build_llm_processor

    return _processed(build_llm_processor, folder, settings)


EMBEDDERS = {"raybatch.embed": embedding_with_raybatch, "vllm.embed": embedding_with_vllm}
CONTENDERS = EMBEDDERS | {
    "raybatch": with_raybatch,
    "raybatch.processor": raybatchs_processor,
    "raybatch.steps": steps_with_raybatch,
    "vllm": plain_vllm,
    "vllm.passes": three_passes_with_vllm,
    "ray-data-llm": ray_data_llm,
}

if __name__ == "__main__":
    name, folder = sys.argv[1], Path(sys.argv[2])
    settings = Settings(**json.loads((folder / "settings.json").read_text()))
    os.environ["RAY_ADDRESS"] = settings.ray_address
    (folder / "result.json").write_text(json.dumps(CONTENDERS[name](folder, settings)))
