"""Real vLLM on the CPU, against vllm.LLM.chat."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from unittest import mock

import psutil
import pytest
import ray

import raybatch
from raybatch import private_apis
from raybatch.engines import vllm
from raybatch.engines.vllm import engine, startup
from raybatch.engines.vllm.engine import VllmEngine
from raybatch.engines.vllm.generator import sampling_params
from raybatch.errors import EngineFailed
from raybatch.request.sampling import normalise
from tests.support import helpers, questions
from tests.support.helpers import BASE_MODEL, CHAT_MODEL, by_id
from tests.support.questions import MAX_TOKENS, QUESTIONS

pytestmark = [pytest.mark.vllm, pytest.mark.slow]
ROWS = [{"id": index, "text": question} for index, question in enumerate(QUESTIONS)]
RESULTS = ("response", "finish_reason", "prompt_tokens", "completion_tokens")


def results(rows):
    found = by_id(rows)
    return [[found[key][name] for name in RESULTS] for key in sorted(found)]


def processed(model, **engine_kwargs):
    config = raybatch.vLLMEngineProcessorConfig(model_source=model, engine_kwargs=questions.QUICK_START | engine_kwargs)
    sampling = {"sampling_params": {"temperature": 0, "max_tokens": MAX_TOKENS}}
    processor = raybatch.build_llm_processor(config, preprocess=lambda row: sampling, engine="vllm")
    return results(processor(ray.data.from_items([row | {"model": "mine"} for row in ROWS])).take_all())


@pytest.mark.release
@pytest.mark.usefixtures("local_ray")
def test_the_processor_equals_llm_chat_with_the_model_from_s3(llm_chat, s3, s3_server, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert processed(helpers.copy_model(CHAT_MODEL, s3_server.fs, f"{s3}/model")) == llm_chat


def engine_processes():
    """Of this test run, also those that have lost their parent."""
    found = []
    for process in psutil.process_iter(["name", "status"]):
        with suppress(OSError):
            is_engine = process.info["name"].startswith("VLLM::") and process.info["status"] != psutil.STATUS_ZOMBIE
            found += [process] if is_engine and os.getsid(process.pid) == os.getsid(0) else []
    return found


@pytest.mark.usefixtures("local_ray")
def test_tensor_parallel_2_from_s3_equals_the_model_in_one_piece(s3, s3_server, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    whole = [
        [text, "length" if len(tokens) == MAX_TOKENS else "stop", length, len(tokens)]
        for text, tokens, length in questions.one_at_a_time(BASE_MODEL)
    ]
    assert len(whole) == len(ROWS) and all(text for text, *_ in whole)
    assert processed(helpers.copy_model(BASE_MODEL, s3_server.fs, f"{s3}/model"), tensor_parallel_size=2) == whole
    helpers.wait_for(lambda: not engine_processes())


@pytest.mark.usefixtures("local_ray")
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tensor_parallel_size": 2}, "does not divide the 9 attention heads"),
        ({"engine_kwargs": {"max_model_length": 9}}, "Did you mean 'max_model_len'"),
        ({"sampling_params": {"top_q": 1}}, "sampling setting 'top_q'"),
        ({"temperature": 2.5}, "temperature must be"),
        ({"sampling_params": {"n": 2}, "temperature": 0}, "n must be 1"),
    ],
)
def test_bad_settings_are_refused_before_the_engine_starts(tmp_path, fields, message):
    with pytest.raises(raybatch.Refused, match=message):
        raybatch.run(helpers.numbered(tmp_path / "in.jsonl", 1), tmp_path / "out", model=CHAT_MODEL, **fields)


def test_torch_words_the_death_from_a_split_seeded_prompt_as_expected():
    import torch

    with pytest.raises(RuntimeError, match=engine.SPLIT_SEEDED_PROMPT):
        torch.Generator("cpu").get_offset()


def test_what_the_driver_lets_through_without_importing_vllm_is_taken_by_vllm():
    assert vllm.all_settings() > vllm.USUAL_SETTINGS
    names = ("max_tokens", "temperature", "top_p", "top_k", "min_p", "seed", "stop", "repetition_penalty")
    assert set(names) == vllm.USUAL_SAMPLING
    for extremes in (
        (1, 0, 1e-9, -1, 0, -(2**63), "x", 1e-9),
        (2**31, vllm.MAX_USUAL_TEMPERATURE, 1, 2**31, 1, 2**63 - 1, [], 100),
    ):
        assert sampling_params(normalise(dict(zip(names, extremes, strict=True)))).max_tokens == extremes[0]


def test_vllm_gets_the_batch_sizes_of_its_llm_class_and_after_a_memory_error_small_ones(monkeypatch):
    from vllm import AsyncEngineArgs, AsyncLLMEngine
    from vllm.usage.usage_lib import UsageContext

    def sizes(arguments, *use):
        chosen = arguments.create_engine_config(*use).scheduler_config
        return chosen.max_num_seqs, chosen.max_num_batched_tokens

    def fail(arguments, usage_context, stat_loggers):
        seen.append(sizes(arguments, usage_context))
        raise RuntimeError("out of memory")

    seen, settings = [], helpers.settings_of(CHAT_MODEL)
    plain = {"dtype": "float32", "revision": settings.model.commit}
    monkeypatch.setattr(AsyncLLMEngine, "from_engine_args", fail)
    monkeypatch.setattr(VllmEngine, "_past_errors", [])
    monkeypatch.setattr("raybatch.engines.vllm.startup.end_children_with_this_process", lambda: None)
    with mock.patch.dict(os.environ):  # which vLLM changes
        for _ in range(2):
            with pytest.raises(EngineFailed):
                VllmEngine(settings, plain, 0)
        offline, small = (sizes(AsyncEngineArgs(CHAT_MODEL, **plain), *use) for use in ([UsageContext.LLM_CLASS], []))
    assert seen == [offline, small] and offline != small


@pytest.mark.usefixtures("local_ray")
@pytest.mark.parametrize(
    ("config", "is_on"),
    [
        ({}, False),
        ({"log_engine_metrics": True}, True),
        ({"engine_kwargs": {"disable_log_stats": False}}, True),
        ({"log_engine_metrics": True, "engine_kwargs": {"disable_log_stats": True}}, False),
    ],
)
def test_vllm_records_its_metrics_only_when_asked(monkeypatch, config, is_on):
    from vllm import AsyncLLMEngine

    with mock.patch("raybatch.pipeline.processor.choose") as choose:
        raybatch.build_llm_processor(raybatch.vLLMEngineProcessorConfig(model_source=CHAT_MODEL, **config))
    [settings] = choose.call_args.args
    monkeypatch.setattr(AsyncLLMEngine, "from_engine_args", starting := mock.Mock())
    startup.start_async_engine(settings, CHAT_MODEL, settings.job.engine_settings, {}, with_small_batches=False)
    assert starting.call_args.kwargs["stat_loggers"] == ([private_apis.vllm_metrics_for_ray()] if is_on else None)
    assert starting.call_args.args[0].disable_log_stats != is_on


def test_vllm_words_the_errors_that_change_the_next_start_as_expected():
    import vllm

    files = ("platforms/cuda.py", "v1/core/kv_cache_utils.py", "config/compilation.py")
    source = re.sub(r'"\s+f?"', "", "".join((Path(vllm.__file__).parent / name).read_text() for name in files))
    assert engine.BACKEND_REFUSED.search(source)
    assert len(set(engine.OUT_OF_MEMORY.findall(source)) - {"out of memory"}) == 3


@pytest.mark.release
def test_seeded_prompts_that_do_not_fit_one_step_get_the_answers_of_whole_ones(tmp_path):
    """With the batch of 256 tokens, vLLM splits one of any two such prompts, and its CPU build then dies."""
    rows = [{"id": index, "text": f"{index} {'word ' * 150}"} for index in range(8)]
    source = helpers.write_jsonl(tmp_path / "in.jsonl", rows)

    def answers(name, **engine_kwargs):
        flags = ["--model", CHAT_MODEL, "--seed=1", "--temperature=1.5", "--max-tokens=8"]
        flags += ["--engine-kwargs", json.dumps(questions.QUICK_START | engine_kwargs)]
        done = helpers.cli("run", source, "-o", tmp_path / name, *flags)
        assert done.returncode == 0, done.stderr
        return results(helpers.read_rows(tmp_path / name))

    assert answers("split.parquet") == answers("whole.parquet", enable_chunked_prefill=False)
