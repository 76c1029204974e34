"""vLLM's real renderers and parsers, with no engine. test_vllm_models.py has the same with one."""

import importlib
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import transformers

from raybatch import private_apis
from raybatch.datatypes import Answer, Request
from raybatch.engines.vllm import CLASSIFIERS, engine, startup
from raybatch.engines.vllm.chat import VllmPromptTokenizer
from raybatch.engines.vllm.parsers import Parsers, parser_class
from raybatch.errors import JobFailed, RowError
from raybatch.models import chat_templates
from raybatch.request.reasoning import ReasoningSplitter
from tests.support import made_models
from tests.support.helpers import CHAT_MODEL, TOOLS, settings_of
from tests.support.made_models import CALL

pytestmark = [pytest.mark.vllm, pytest.mark.slow]
ASKED = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Weather in Köln?"}]
CALLED = {"id": "abcdefghi", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
ANSWERED = [
    *ASKED,
    {"role": "assistant", "tool_calls": [CALLED]},
    {"role": "tool", "tool_call_id": "abcdefghi", "content": "Rain"},
]
IN_PARTS = [{"role": "user", "content": [{"type": "text", "text": "One."}, {"type": "text", "text": "Two."}]}]


def renderer_of(folder):
    from vllm.config import DeviceConfig, ModelConfig, VllmConfig
    from vllm.renderers import renderer_from_config

    # vLLM starts a process to look at each architecture that it has not met, and a renderer does not depend on it.
    model = ModelConfig(
        folder, dtype="float32", enforce_eager=True, hf_overrides={"architectures": ["LlamaForCausalLM"]}
    )
    return renderer_from_config(VllmConfig(model_config=model, device_config=DeviceConfig("cpu")))


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    return renderer_of(made_models.thinking_model(tmp_path_factory.mktemp("thinker")))


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    return renderer_of(made_models.mistral_model(tmp_path_factory.mktemp("mistral")))


@pytest.mark.parametrize("family", ["thinker", "mistral"])
def test_token_ids_equal_those_of_llm_chat(request, family):
    from vllm import LLM

    renderer = request.getfixturevalue(family)
    llm, prompts = (
        SimpleNamespace(renderer=renderer, model_config=renderer.model_config),
        VllmPromptTokenizer(renderer, None),
    )
    cases = [(ASKED, {}), (ASKED, {"tools": TOOLS}), (ANSWERED, {"tools": TOOLS}), (IN_PARTS, {})]
    cases += [(ASKED, {"enable_thinking": False})] if family == "thinker" else []
    seen = set()
    for chat, switches in cases:
        own = prompts.engine_prompt(Request(chat, template_kwargs=switches), [])["prompt_token_ids"]
        [theirs] = LLM._preprocess_chat(llm, [json.loads(json.dumps(chat))], chat_template_kwargs=switches)
        assert own == theirs["prompt_token_ids"]
        seen.add(tuple(own))
    assert len(seen) == len(cases)
    long = [{"role": "user", "content": "Köln? " * 500}]
    asked = [Request(chat, template_kwargs=switches) for chat, switches in cases] + [Request(prompt="Raw <|im_end|>")]
    for some in (asked, asked + [Request(long)] * 30):  # which are enough for the quick way
        together = {index: each["prompt_token_ids"] for index, each in prompts.engine_prompts(some).items()}
        alone = {index: prompts.engine_prompt(each, [])["prompt_token_ids"] for index, each in enumerate(some)}
        assert together == (alone if family == "thinker" else {})
    assert family == "mistral" or transformers.__version__ < "5" or prompts._encoder.backend
    assert (type(prompts.tokenizer).__name__ == "MistralTokenizer") == (family == "mistral")


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (Request(ASKED, template_kwargs={"chat_template": "{{ 1 }}"}), "not a switch"),
        (Request([{"role": "user", "content": [{"type": "audio_url", "audio_url": {"url": "x"}}]}]), "audio_url"),
        (Request([{"role": "user", "content": "x" * 200_000}]), "200,000 characters"),
    ],
)
def test_vllm_gets_no_template_or_address_from_a_row(thinker, given, cause):
    with pytest.raises(RowError, match=cause):
        VllmPromptTokenizer(thinker, None).engine_prompt(given, [])


def read(renderer, text, reason="stop", fields=None, **switches):
    prompts, request = VllmPromptTokenizer(renderer, None), Request(ASKED, template_kwargs=switches)
    found = Parsers(settings_of(renderer.model_config.model, **fields or {}), renderer.get_tokenizer)
    ids = prompts.engine_prompt(request, [])["prompt_token_ids"]
    reader = found.answer_parser(
        request, ids, ReasoningSplitter.of(found.reasoning, request, lambda: prompts.decode_tail(ids))
    )
    answer = reader.read(Answer(text, reason))
    calls = [(call["name"], json.loads(call["arguments"])) for call in answer.tool_calls or ()]
    return answer.reasoning, answer.text, calls, reader.constraint_waits


@pytest.mark.parametrize("parser", [None, "deepseek_r1"])
def test_reasoning_is_set_apart_and_a_constraint_waits_for_its_end(thinker, parser):
    fields, oslo = {"reasoning_parser": parser}, [("weather", {"city": "Oslo"})]
    assert read(thinker, "<think>\nHm.\n</think>\n\nYes", "stop", fields) == ("Hm.", "Yes", [], True)
    assert read(thinker, "<think>\nHm, hm", "length", fields) == ("Hm, hm", "", [], True)
    assert read(thinker, "<think>\n\n</think>\n\nYes", "stop", fields) == (None, "Yes", [], True)
    assert read(thinker, "At once.", "stop", fields) == (None, "At once.", [], True)
    assert read(thinker, "Yes, and", "length", fields, enable_thinking=False) == (None, "Yes, and", [], False)
    called = f"<think>Hm.</think><tool_call>\n{CALL}\n</tool_call>"
    assert read(thinker, called, "stop", fields, tools=TOOLS)[:3] == ("Hm.", "", oslo)


def test_each_familys_tool_calls_are_read_by_its_parser_or_by_none(thinker, mistral):
    oslo = [("weather", {"city": "Oslo"})]
    xml = "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>"
    assert read(mistral, f"[TOOL_CALLS][{CALL}]", tools=TOOLS)[1:3] == ("", oslo)
    assert read(thinker, xml, fields={"tool_parser": "qwen3_coder"}, tools=TOOLS)[1:3] == ("", oslo)
    text, off = f"<think>Hm.</think><tool_call>{CALL}</tool_call>", {"tool_parser": "none", "reasoning_parser": "none"}
    assert read(thinker, text, fields=off, tools=TOOLS) == (None, text, [], False)


def test_a_parser_that_does_not_suit_the_tokenizer_stops_the_job_only_if_it_was_asked_for(tmp_path):
    tokenizer = private_apis.from_vllm("get_tokenizer")(CHAT_MODEL)
    with pytest.raises(JobFailed, match="deepseek_r1 does not suit"):
        Parsers(settings_of(CHAT_MODEL, reasoning_parser="deepseek_r1"), lambda: tokenizer)
    chosen = Parsers(settings_of(CHAT_MODEL, chat_template="<think>"), lambda: tokenizer)
    assert chosen.reasoning and not chosen.engine_kwargs


def test_tools_are_not_asked_for_where_the_parser_for_gpt_oss_cannot_start(monkeypatch):
    def offline(*arguments, **options):
        raise OSError("no vocabulary")

    monkeypatch.setattr(private_apis.from_vllm("ParserManager"), "get_parser", offline)
    monkeypatch.setattr(Parsers, "_tried", lambda *arguments: object)
    found = Parsers(settings_of(CHAT_MODEL, reasoning_parser="openai_gptoss"), lambda: None)
    assert not found.answer_parser(Request(ASKED), [], None).has_work
    with pytest.raises(RowError, match=r"tools cannot be honoured.*no vocabulary"):
        found.answer_parser(Request(ASKED, template_kwargs={"tools": TOOLS}), [], None)


def test_the_names_of_vllm_that_are_used_are_where_they_are_expected():
    assert all(map(private_apis.from_vllm, private_apis.VLLM_NAMES))
    assert "compressed_token_type_ids" in source_of("v1/worker/gpu_model_runner.py", "v1/worker/gpu/model_states/*.py")
    assert all(each in source_of("v1/engine/utils.py") for each in ("context = get_mp_context()", "context.Process("))
    assert "class EngineCoreProc" in source_of(
        f"{private_apis.VLLM_CORE_MODULE.partition('.')[2].replace('.', '/')}.py"
    )


def test_a_template_that_was_looked_for_early_is_not_looked_for_again(thinker, monkeypatch):
    looked = []
    monkeypatch.setattr("vllm.renderers.hf._PROCESSOR_CHAT_TEMPLATES", {})
    monkeypatch.setattr("vllm.renderers.hf.cached_get_processor", lambda name, **_: looked.append(name))
    private_apis.vllm_look_for_a_template(thinker.model_config.model, {})
    assert len(looked) == 1 and VllmPromptTokenizer(thinker, None).template_for(Request(ASKED)) and len(looked) == 1


def source_of(*patterns):
    import vllm

    return "".join(path.read_text() for each in patterns for path in Path(vllm.__file__).parent.glob(each))


@pytest.mark.image
def test_every_parser_switch_and_message_that_raybatch_counts_on_is_in_vllm():
    for kind, names in {"reasoning": chat_templates._REASONING, "tool": chat_templates._TOOLS}.items():
        assert all(parser_class(kind, name) for name in names.values() if name)
    assert all(f'"{name}"' in source_of("envs.py") for name in ("VLLM_USE_FLASHINFER_SAMPLER", *startup._WITHOUT_NVCC))
    assert "VLLM_RAY_EXTRA_ENV_VARS_TO_COPY" in source_of("ray/ray_env.py")
    said = source_of("v1/worker/utils.py", "v1/core/kv_cache_utils.py", "platforms/cuda.py")
    for words in ("Free memory on device", "estimated maximum model length is", "No available memory for the cache"):
        assert words in said and any(words in sign for sign in engine._REMEDIES)


FAMILIES = [
    *("Llama", "Mistral", "Mixtral", "Qwen2", "Qwen3", "Qwen3Moe", "Qwen3Next", "Gemma2", "Gemma3", "GptOss", "Phi3"),
    *("Granite", "GraniteMoeHybrid", "DeepseekV3", "Glm4Moe"),
]
WITH_IMAGES = ["Llava", "Mistral3", "Pixtral", "Gemma3", "Qwen2_5_VL", "Qwen3VL", "Llama4", "SmolVLM"]


@pytest.mark.image
def test_the_model_families_that_the_image_should_serve_can_be_imported():
    from vllm import ModelRegistry

    names = [f"{each}ForCausalLM" for each in FAMILIES] + [f"{each}ForConditionalGeneration" for each in WITH_IMAGES]
    names += [f"{each}ForSequenceClassification" for each in CLASSIFIERS if each not in FAMILIES]
    for name in names:
        assert ModelRegistry.models[name].load_model_cls(), name
    assert importlib.import_module("sentence_transformers").CrossEncoder
