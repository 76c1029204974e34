"""Real vLLM on other models than the chat model of test_contract.py. Each test starts an engine or two."""

import json
import shutil
import subprocess
import sys

import pytest

import raybatch
from raybatch.engines.vllm import CPU_DEFAULTS
from raybatch.engines.vllm.startup import cpu_environment
from tests.support import helpers, made_models
from tests.support.helpers import CHAT_MODEL, RERANKER, TOOL_MODEL, TOOLS, WEATHER, read_rows, write_jsonl
from tests.support.made_models import ANSWER, THOUGHT
from tests.support.questions import QUESTIONS, QUICK_START

pytestmark = [pytest.mark.vllm, pytest.mark.release, pytest.mark.usefixtures("local_ray"), pytest.mark.timeout(1800)]
GREEDY = {"temperature": 0, "max_tokens": 12}
PLAIN = """
import json, sys
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest
model, engine, sampling, rows = json.load(open(sys.argv[1]))
llm, numbers, answers = LLM(model, **engine), {}, []
for row in rows:
    path = row.get("adapter")
    adapter = path and LoRARequest(path, numbers.setdefault(path, len(numbers) + 1), path)
    chat = [{"role": "user", "content": row["text"]}]
    [output] = llm.chat(chat, SamplingParams(**sampling), lora_request=adapter, tools=row.get("tools"))
    answers.append([output.outputs[0].text, len(output.prompt_token_ids)])
json.dump(answers, open(sys.argv[1], "w"))
"""


def plain_vllm(folder, model, rows, sampling=GREEDY, **engine_kwargs):
    engine_kwargs = CPU_DEFAULTS | QUICK_START | {"revision": helpers.commit_of(model)} | engine_kwargs
    (exchange := folder / "plain.json").write_text(json.dumps([model, engine_kwargs, sampling, rows]))
    (folder / "plain.py").write_text(f"if __name__ == '__main__':\n    exec({PLAIN!r})")
    subprocess.run([sys.executable, folder / "plain.py", exchange], check=True, env=cpu_environment())
    return json.loads(exchange.read_text())


def run(folder, model, rows, name="out", engine="vllm", engine_kwargs=QUICK_START, **fields):
    source, output = write_jsonl(folder / f"{name}-in.jsonl", rows), folder / f"{name}.parquet"
    raybatch.run(source, output, model=model, engine=engine, engine_kwargs=engine_kwargs, **fields)
    return read_rows(output)


def answers(rows):
    return [[row["response"], row["prompt_tokens"]] for row in rows]


def test_adapters_change_the_answers_as_in_plain_vllm(tmp_path, s3, s3_server, monkeypatch):
    first = made_models.adapter(CHAT_MODEL, tmp_path / "first")
    second = made_models.adapter(CHAT_MODEL, tmp_path / "second", seed=1, r=32, lora_alpha=32)
    rows = [{"text": text, "adapter": each} for text in QUESTIONS[:4] for each in (None, first, second)]
    expected = plain_vllm(tmp_path, CHAT_MODEL, rows, enable_lora=True, max_lora_rank=32)
    assert len({json.dumps(expected[offset::3]) for offset in range(3)}) == 3

    bad = {
        "adapter_config.json": str(tmp_path),
        "DoRA": made_models.adapter(CHAT_MODEL, tmp_path / "dora", use_dora=True),
        "another model": made_models.adapter(made_models.thinking_model(tmp_path / "other"), tmp_path / "misfit"),
        "Cannot use the adapter": shutil.copytree(first, str(tmp_path / "only vLLM can tell")),
    }
    (tmp_path / "only vLLM can tell/adapter_model.safetensors").rename(
        tmp_path / "only vLLM can tell/adapter_model.bin"
    )
    (tmp_path / "only vLLM can tell/adapter_model.bin").write_bytes(b"no weights")
    everyone = [{"text": "Hi", "adapter": each} for each in bad.values()] + rows
    found = run(tmp_path, CHAT_MODEL, everyone, lora_column="adapter", **GREEDY)
    assert answers(found[len(bad) :]) == expected
    assert all(cause in row["error"] for cause, row in zip(bad, found, strict=False))

    s3_server.fs.put(second, f"{s3}/adapter", recursive=True)
    assert answers(run(tmp_path, CHAT_MODEL, rows[::3], "whole", lora=f"{s3}/adapter", **GREEDY)) == expected[2::3]


def test_a_reasoning_model_thinks_apart_and_then_keeps_its_constraint(tmp_path):
    cases = [
        {},
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"sampling_params": {"max_tokens": 3}},
        {"sampling_params": {"structured_outputs": {"json": WEATHER}}},
        {
            "sampling_params": {
                "structured_outputs": {"choice": ["no"]},
                "chat_template_kwargs": {"enable_thinking": False},
            }
        },
        {"tools": TOOLS},
        {"text": "word " * 1000 + "end"},
    ]
    model, rows = made_models.thinking_model(tmp_path / "m"), [{"text": "Capital?"} | case for case in cases]
    plain, off, cut, typed, chosen, called, long = run(
        tmp_path, model, rows, temperature=0, max_tokens=60, truncate=True
    )
    assert [(row["reasoning"], row["response"]) for row in (plain, off, chosen)] == [
        (THOUGHT, ANSWER),
        (None, ANSWER),
        (None, "no"),
    ]
    assert (cut["reasoning"], cut["response"]) == ("Let me", None) and "inside its reasoning" in cut["error"]
    assert typed["reasoning"] == THOUGHT and json.loads(typed["response"])["city"] and not typed["error"]
    assert [call["name"] for call in called["tool_calls"]] == ["weather"]
    assert long["truncated"] and not plain["truncated"] and 190 < long["prompt_tokens"] <= 256 - 60


def test_mistrals_own_tokenizer_gives_the_answers_of_plain_vllm_also_from_s3(tmp_path, s3, s3_server):
    model = made_models.mistral_model(tmp_path / "m", "mistral_instruct_tokenizer_240323.model.v3")
    rows = [{"text": text} for text in QUESTIONS[:3]] + [{"text": "Rain in Oslo?", "tools": TOOLS}]
    for file in (tmp_path / "m").iterdir():
        s3_server.fs.pipe(f"{s3}/m/{file.name}", file.read_bytes())
    formats = {"load_format": "hf", "config_format": "hf"}  # the file named consolidated is not really in that layout
    chosen = {"text": "Rain?", "sampling_params": {"structured_outputs": {"choice": ["yes", "no"]}}}
    *found, typed = run(tmp_path, f"{s3}/m", [*rows, chosen], engine_kwargs=QUICK_START | formats, **GREEDY)
    assert typed["response"] in ("yes", "no") and not typed["error"]
    assert answers(found) == plain_vllm(tmp_path, model, rows, **formats)


def test_granite_answers_as_in_plain_vllm_and_calls_a_tool(tmp_path):
    rows = [{"text": text} for text in QUESTIONS[:4]] + [{"text": "What is the weather in Oslo?", "tools": TOOLS}]
    greedy = GREEDY | {"max_tokens": 40}
    found, expected = run(tmp_path, TOOL_MODEL, rows, **greedy), plain_vllm(tmp_path, TOOL_MODEL, rows, greedy)
    assert answers(found)[:-1] == expected[:-1] and found[-1]["prompt_tokens"] == expected[-1][1]
    [call] = found[-1]["tool_calls"]
    assert (call["name"], json.loads(call["arguments"])) == ("weather", {"city": "Oslo"})


def test_rerank_equals_cross_encoder(tmp_path):
    from sentence_transformers import CrossEncoder

    pairs = [(query, text) for query in QUESTIONS[:2] for text in [*QUESTIONS, "The printer jams. " * 200]]
    rows = [{"q": query, "text": text} for query, text in pairs]
    found = run(tmp_path, RERANKER, rows, engine_kwargs={}, task="rerank", query="{{ q }}", truncate=True)
    assert [row["score"] for row in found] == pytest.approx(CrossEncoder(RERANKER).predict(pairs), abs=1e-3)


def test_classify_equals_the_embedded_engine(tmp_path):
    model, rows = made_models.classifier(tmp_path / "m"), [{"text": text} for text in QUESTIONS]
    own, embedded = (run(tmp_path, model, rows, each, each, {}, task="classify") for each in ("vllm", "transformers"))
    assert [row["label"] for row in own] == [row["label"] for row in embedded]
    assert [row["score"] for row in own] == pytest.approx([row["score"] for row in embedded], abs=1e-3)
    assert len({round(row["score"], 2) for row in own}) > 3


def test_too_little_memory_gets_one_plain_line(tmp_path):
    little = {"kv_cache_memory_bytes": 2 << 20, "max_model_len": 1024}
    with pytest.raises(raybatch.JobFailed, match=r"holds a context of only \d+ tokens\. Set max_model_len") as failure:
        run(tmp_path, helpers.BASE_MODEL, [{"text": "Hi"}], engine_kwargs=little)
    assert "\n" not in str(failure.value)
