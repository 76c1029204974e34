"""`raybatch plan` and `raybatch copy-model`, on real models."""

import json
import os

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import raybatch
from raybatch import models
from raybatch.cli import main
from raybatch.sizing.hardware import GIB, ModelMemory
from tests.support.helpers import BASE_MODEL, CHAT_MODEL, cli, commit_of, numbered, write_jsonl


@pytest.fixture
def source(tmp_path):
    return write_jsonl(tmp_path / "in.jsonl", [{"text": "Hello"}, {"text": "word " * 100}, {"text": None}])


def test_rows_prompts_tokens_gpus_time_and_cost(source, capsys):
    flags = ["--model", CHAT_MODEL, "--max-tokens=10", "--engine-kwargs", '{"max_model_len": 64}', "--gpu=h100"]
    flags += ["--concurrency=4", "--tensor-parallel-size=4", "--cluster-gpus=8"]
    flags += ["--tokens-per-second=0.5", "--gpu-hour-price=3600"]
    assert main(["plan", str(source), *flags, "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    tokenizer, chat = AutoTokenizer.from_pretrained(CHAT_MODEL), [{"role": "user", "content": "Hello"}]
    assert plan["prompts"][0] == tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    tokens = len(tokenizer.encode(plan["prompts"][0]))
    assert [plan[name] for name in ("rows", "prompt_tokens", "rows_too_long", "rows_failing")] == [3, tokens, 1, 1]
    assert (plan["gpus_needed"], plan["gpus_in_cluster"], plan["smallest_tensor_parallel_size"]) == (16, 8, 1)
    assert (plan["seconds"], plan["cost"]) == ((tokens + 10) / 2, 16 * (tokens + 10) / 2)
    assert "cost" in plan["estimates"] and "prompt_tokens" not in plan["estimates"]

    assert main(["plan", str(source), *flags]) == 0
    text = capsys.readouterr().out
    assert "asks for 16 GPU(s), 4 replica(s) x 4 each, and the cluster has 8" in text
    assert "does not divide the 9 attention heads" in text and "(estimate)" in text


@pytest.mark.parametrize("model", [CHAT_MODEL, BASE_MODEL])
@pytest.mark.slow
@pytest.mark.model
def test_the_weights_memory_is_that_of_the_loaded_model(source, model):
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype="float32").get_memory_footprint()
    assert raybatch.plan(source, model=model, cluster_gpus=0).weight_bytes == pytest.approx(loaded, rel=0.01)


@pytest.mark.vllm
@pytest.mark.parametrize("model", [CHAT_MODEL, BASE_MODEL])
def test_the_kv_bytes_of_a_token_are_vllms_own(source, model):
    from vllm.config import ModelConfig, ParallelConfig
    from vllm.v1.kv_cache_interface import FullAttentionSpec

    config, one = ModelConfig(model, dtype="float32"), ParallelConfig()
    shape = {"num_kv_heads": config.get_num_kv_heads(one), "head_size": config.get_head_size(), "dtype": config.dtype}
    own = FullAttentionSpec(block_size=1, **shape).page_size_bytes * config.get_num_layers(one)
    assert raybatch.plan(source, model=model, cluster_gpus=0).kv_bytes_per_token == own


@pytest.mark.slow
def test_a_text_config_that_lists_only_what_differs_gets_its_defaults():
    partial = {"model_type": "llava", "text_config": {"model_type": "llama", "max_position_embeddings": 4096}}
    model = models.ResolvedModel("m", config=partial).with_defaults()
    assert (model.attention_heads, model.setting("num_hidden_layers"), model.context) == (32, 32, 4096)


@pytest.mark.slow
def test_a_cached_model_is_planned_with_no_hub(source):
    AutoModelForCausalLM.from_pretrained(CHAT_MODEL, revision=commit_of(CHAT_MODEL))
    expected = raybatch.plan(source, model=CHAT_MODEL, cluster_gpus=0).weight_bytes
    done = cli(
        "plan", source, "--model", CHAT_MODEL, "--cluster-gpus=0", "--json", env=os.environ | {"HF_HUB_OFFLINE": "1"}
    )
    assert json.loads(done.stdout)["weight_bytes"] == expected > 0


def test_the_smallest_tensor_parallel_size_is_valid_and_holds_a_full_context():
    large = ModelMemory(weight_bytes=130 * GIB, kv_bytes_per_token=320 << 10, heads=64, kv_heads=8)
    assert [large.smallest_tensor_parallel_size(72 * GIB, 1, context) for context in (8192, 131_072)] == [2, 4]
    assert large.smallest_tensor_parallel_size(3 * GIB, 1, 8192) is None


@pytest.mark.slow
def test_a_large_input_is_sampled_and_an_earlier_run_gives_the_speed(run, server, tmp_path):
    run(numbered(tmp_path / "few.jsonl", 4), "earlier", gpu_hour_price=3600)
    earlier = raybatch.status(tmp_path / "earlier")
    assert earlier.cost_per_1000_rows == pytest.approx(250 * earlier.seconds)
    source = numbered(tmp_path / "in.jsonl", 50_000)
    plan = raybatch.plan(source, model="echo", endpoint=server.url, like=tmp_path / "earlier")
    assert (plan.rows, plan.completion_tokens) == (50_000, 100_000) and "prompt_tokens" in plan.estimates
    assert plan.seconds == pytest.approx((plan.prompt_tokens + 100_000) / earlier.tokens_per_second)


@pytest.mark.slow
def test_a_copy_on_s3_is_pinned_resumes_and_is_the_same_model(s3, s3_server, source, capsys):
    assert main(["copy-model", BASE_MODEL, s3]) == 0
    assert capsys.readouterr().out.strip() == models.resolve(BASE_MODEL).commit
    assert not any(name.endswith(".bin") for name in s3_server.fs.find(s3))
    s3_server.fs.rm_file(f"{s3}/config.json")
    assert main(["copy-model", BASE_MODEL, s3]) == 0
    assert capsys.readouterr().err == "Copying config.json\n"
    assert raybatch.plan(source, model=s3, cluster_gpus=0) == raybatch.plan(source, model=BASE_MODEL, cluster_gpus=0)
    assert main(["copy-model", CHAT_MODEL, s3]) == 2 and "already holds" in capsys.readouterr().err
