"""The bare processor inside a user's own Ray job, on the embedded engine and real models."""

import pyarrow as pa
import pytest
import ray

import raybatch
from raybatch import build_llm_processor, vLLMEngineProcessorConfig
from tests.support.helpers import BASE_MODEL, CHAT_MODEL, by_id
from tests.support.questions import MAX_TOKENS, QUESTIONS, one_at_a_time

pytestmark = [pytest.mark.slow, pytest.mark.model, pytest.mark.usefixtures("local_ray")]
GREEDY = {"temperature": 0, "max_tokens": MAX_TOKENS}


@pytest.mark.parametrize("model", [CHAT_MODEL, pytest.param(BASE_MODEL, marks=pytest.mark.release)])
def test_a_script_for_ray_data_llm_equals_generate_one_row_at_a_time(model, caplog):
    kwargs = {"tensor_parallel_size": 2, "max_model_len": 512}
    config = vLLMEngineProcessorConfig(model_source=model, batch_size=8, concurrency=2, engine_kwargs=kwargs)
    processor = build_llm_processor(
        config,
        preprocess=lambda row: {"messages": [{"role": "user", "content": row["text"]}], "sampling_params": GREEDY},
        postprocess=lambda row: {
            name: row[name] for name in ("id", "generated_text", "generated_tokens", "num_input_tokens")
        },
    )
    assert "tensor_parallel_size" in caplog.text
    source = ray.data.from_arrow(pa.table({"id": range(len(QUESTIONS)), "text": QUESTIONS}))
    rows = by_id(processor(source).take_all())
    assert [list(rows[index].values())[1:4] for index in sorted(rows)] == list(one_at_a_time(model))


def test_user_columns_never_meet_the_engines_and_failed_rows_have_the_same_schema():
    def preprocess(row):
        return {"prompt": ["Hello", None][row["id"]], "sampling_params": GREEDY}

    names = ("model", "image", "prompt", "request_id", "params", "metrics", "embeddings", "response", "packet")
    given = pa.table({"id": pa.array([0, 1, 2], pa.int8())} | {name: ["mine"] * 3 for name in names})
    config = vLLMEngineProcessorConfig(model_source=BASE_MODEL, batch_size=1)
    results = build_llm_processor(config, preprocess)(ray.data.from_arrow(given))
    blocks = ray.get(results.to_arrow_refs())
    whole = pa.concat_tables(block for block in blocks if block.num_rows).sort_by("id")
    assert whole.select(given.column_names) == given
    good, null, raised = whole.to_pylist()
    assert good["raybatch_response"] == good["generated_text"] != "" and good["error"] is None
    assert "no prompt" in null["error"] and "preprocess raised IndexError" in raised["error"]


def test_it_is_lazy_and_a_declared_schema_holds_even_when_every_row_fails(tmp_path):
    def preprocess(row):
        (tmp_path / "called").touch()
        raise ValueError("no")

    config = vLLMEngineProcessorConfig(model_source=BASE_MODEL)
    schema = pa.schema({"id": pa.int64(), "tags": pa.list_(pa.string())})
    results = build_llm_processor(config, preprocess, dict, output_schema=schema)(ray.data.range(1))
    assert not (tmp_path / "called").exists()
    [block] = ray.get(results.to_arrow_refs())
    assert block.schema == schema.append(pa.field("error", pa.string()))
    assert block.to_pylist() == [{"id": 0, "tags": None, "error": "preprocess raised ValueError: no"}]


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"engine_kwargs": {"quantization": "awq"}}, "quantization"),
        ({"dynamic_lora_loading_path": "s3://adapters"}, "dynamic_lora_loading_path"),
        ({"task_type": "score"}, "task_type"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(fields, name):
    with pytest.raises(raybatch.Refused, match=name):
        build_llm_processor(vLLMEngineProcessorConfig(model_source=BASE_MODEL, **fields))
