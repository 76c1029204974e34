"""Reasoning apart from the answer, on the embedded engine and from an endpoint. For vLLM, see test_vllm_chat.py."""

import asyncio
import json

import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import raybatch
from raybatch import openai_format
from raybatch.datatypes import Answer, Request, Result
from raybatch.engines import embedded
from raybatch.models import ResolvedModel, chat_templates
from raybatch.request import constraints
from raybatch.request.reasoning import ReasoningSplitter
from raybatch.server import live_routes
from tests.support import made_models
from tests.support.helpers import CHAT_MODEL, TOOLS, WEATHER, batch_line, numbered, read_rows, settings_of, write_jsonl
from tests.support.made_models import ANSWER, THINKING_TEMPLATE, THOUGHT

CHAT = [{"role": "user", "content": "Capital?"}]


@pytest.mark.parametrize(
    ("kind", "template", "reasoning", "tools"),
    [
        ("qwen3", THINKING_TEMPLATE, "qwen3", "hermes"),
        (
            "qwen3_moe",
            "{% if add_generation_prompt %}<think>\n{% endif %}<tool_call><function=",
            "qwen3",
            "qwen3_coder",
        ),
        ("qwen3", "{{ content.split('</think>')[-1] }}<tool_call>{% if add_generation_prompt %}", None, "hermes"),
        ("qwen2", "{{ content.split('</think>')[-1] }}", "deepseek_r1", None),
        ("qwen3", "\uff5cAssistant\uff5c{{ content.split('</think>')[-1] }}", "deepseek_r1", None),
        ("llama", "Environment: ipython", None, "llama3_json"),
        ("gpt_oss", "", "openai_gptoss", "openai"),
        ("mistral", "", None, "mistral"),
        ("gpt2", "", None, None),
    ],
)
def test_parsers_are_chosen_from_the_model(kind, template, reasoning, tools):
    model = ResolvedModel("m", config={"model_type": kind})
    found = chat_templates.reasoning_of(model, None, template)
    assert (found and found.parser, chat_templates.tool_parser_of(model, None, template)) == (reasoning, tools)
    assert chat_templates.reasoning_of(model, "none", template) is None


@given(
    st.lists(st.sampled_from(["<think>", "</think>", "</th", "ink>", "<", "a", " ", "\n"])),
    st.booleans(),
    st.booleans(),
)
def test_what_is_streamed_is_always_the_start_of_the_final_answer(deltas, has_begun, is_expected):
    thinking, shown = (
        ReasoningSplitter(*chat_templates.THINK_TAGS, has_begun, has_begun or is_expected),
        {True: "", False: ""},
    )
    stream = thinking.streaming(lambda _, text, is_reasoning: shown.update({is_reasoning: shown[is_reasoning] + text}))
    for delta in deltas:
        stream(0, delta, False)
    answer = thinking.split(Answer("".join(deltas), "stop"))
    assert (answer.reasoning or "").startswith(shown[True]) and answer.text.startswith(shown[False])


def test_gemma_4_thinks_only_when_switched_on_and_gpt_oss_may_vary_its_header():
    def thinking(parser, **switches):
        return ReasoningSplitter.of(
            chat_templates.ReasoningFormat(parser), Request(CHAT, template_kwargs=switches), lambda: "model\n"
        )

    assert thinking("gemma4", enable_thinking=True).is_expected and not thinking("gemma4").is_expected
    typed = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final <|constrain|>json<|message|>1"
    answers = [
        thinking("openai_gptoss").split(Answer(text, "stop")) for text in (typed, "<|channel|>final<|message|>1")
    ]
    assert [(each.reasoning, each.text) for each in answers] == [("Hm.", "1"), (None, "1")]


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    return made_models.thinking_model(tmp_path_factory.mktemp("thinker"))


@pytest.mark.slow
@pytest.mark.model
def test_the_embedded_engine_thinks_apart_and_then_keeps_its_constraint(thinker, local_ray, tmp_path):
    cases = [
        {},
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"sampling_params": {"max_tokens": 3}},
        {"sampling_params": {"structured_outputs": {"json": WEATHER}}},
        {"tools": TOOLS},
    ]
    source = write_jsonl(tmp_path / "in.jsonl", ({"text": "Capital?"} | case for case in cases))
    raybatch.run(source, tmp_path / "out.parquet", model=thinker, temperature=0, max_tokens=60)
    plain, off, cut, typed, called = read_rows(tmp_path / "out.parquet")
    assert [(row["reasoning"], row["response"]) for row in (plain, off)] == [(THOUGHT, ANSWER), (None, ANSWER)]
    assert (cut["reasoning"], cut["response"], cut["finish_reason"]) == ("Let me", None, "length")
    assert "cut off inside its reasoning" in cut["error"]
    assert typed["reasoning"] == THOUGHT and json.loads(typed["response"])["city"] and not typed["error"]
    assert [call["name"] for call in called["tool_calls"]] == ["weather"]


@pytest.mark.slow
@pytest.mark.model
@pytest.mark.parametrize(
    ("parser", "expected"), [(None, [THOUGHT, ANSWER]), ("none", ["", f"<think>{THOUGHT}</think>{ANSWER}"])]
)
def test_the_servers_stream_has_the_reasoning_first_and_apart(thinker, local_ray, parser, expected):
    engine = embedded.MODELS["generator"](settings_of(thinker, reasoning_parser=parser)).start()
    call = openai_format.parse_call(openai_format.CHAT, {"messages": CHAT, "temperature": 0}, ("m",), Request())

    async def splits():
        result = await engine.answer(call.requests[0], lambda *delta: gained.append(delta))
        await engine.close()
        for delta in (*gained, result):
            yield delta

    async def deltas():
        events = [event async for event in live_routes._events(call, splits(), with_usage=False)]
        return [json.loads(event[6:])["choices"][0]["delta"] for event in events[:-1]]

    gained = []
    found = asyncio.run(deltas())
    assert ["".join(each.get(name, "") for each in found) for name in ("reasoning", "content")] == expected
    assert len(found) > 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("constraint", "answer"), [({"json": WEATHER}, '{"city":"Oslo"}'), ({"choice": ["yes"]}, "yes")]
)
def test_for_gpt_oss_one_grammar_holds_the_reasoning_and_the_answer(constraint, answer):
    from llguidance import LLMatcher, grammar_from
    from llguidance.hf import from_tokenizer
    from transformers import AutoTokenizer

    tokenizer, (start, end) = (
        AutoTokenizer.from_pretrained(CHAT_MODEL),
        chat_templates.ReasoningFormat("openai_gptoss").marks,
    )
    tokenizer.add_tokens(["<|channel|>", "<|message|>", "<|end|>", "<|start|>"], special_tokens=True)
    whole = constraints.after_reasoning(constraints.normalise(constraint), start, end)["grammar"]

    def is_allowed(text):
        matcher = LLMatcher(from_tokenizer(tokenizer), grammar_from("grammar", whole), log_level=0)
        return matcher.consume_tokens(tokenizer.encode(text)) and matcher.is_accepting()

    assert (
        is_allowed(f"{start}Hm,\n{{hm}}.{end}{answer}")
        and not is_allowed(f"{start}Hm.{end}no")
        and not is_allowed(answer)
    )


def said(content, reason="stop", **others):
    return {"message": {"role": "assistant", "content": content} | others, "finish_reason": reason}


@pytest.mark.parametrize("output", ["out.jsonl", "out.parquet"])
def test_an_endpoints_reasoning_is_kept_in_each_spelling(run, server, tmp_path, output):
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}
    ways = [
        said("Yes", reasoning="Hm."),
        said("\n\nYes", reasoning_content="Hm.\n"),
        said([thought, {"type": "text", "text": "Yes"}]),
        said("<think>\nHm.\n</think>\n\nYes"),
        said("A tag is written </think>."),
        said(None, "length", reasoning="Hm, hm"),
    ]
    server.answer = lambda body: ways[int(body["messages"][0]["content"][-1])]
    *rows, plain, cut = run(numbered(tmp_path / "in.jsonl", len(ways)), output)
    assert {(row["reasoning"], row["response"], row["error"]) for row in rows} == {("Hm.", "Yes", None)}
    assert (plain.get("reasoning"), plain["response"]) == (None, "A tag is written </think>.")
    assert cut["reasoning"] == "Hm, hm" and "cut off inside its reasoning" in cut["error"]


@pytest.mark.parametrize(("parser", "has_column"), [(None, False), ("qwen3", True)])
def test_the_column_is_there_only_where_the_answers_or_the_parser_call_for_it(run, tmp_path, parser, has_column):
    run(numbered(tmp_path / "in.jsonl", 2), "out.parquet", reasoning_parser=parser)
    assert ("reasoning" in pq.read_schema(tmp_path / "out.parquet").names) == has_column


def test_batch_output_has_it_on_both_routes(run, server, tmp_path):
    server.answer = lambda body: said("Yes", reasoning="Hm.")
    lines = [batch_line("chat"), {"custom_id": "responses", "url": openai_format.RESPONSES, "body": {"input": "Hi"}}]
    chat, response = (row["response"]["body"] for row in run(write_jsonl(tmp_path / "in.jsonl", lines)))
    assert chat["choices"][0]["message"]["reasoning"] == "Hm."
    assert [(each["type"], each["content"][0]["text"]) for each in response["output"]] == [
        ("reasoning", "Hm."),
        ("message", "Yes"),
    ]


def test_a_response_is_valid_to_openais_client_and_can_be_sent_back():
    from openai.types.responses import Response

    call = openai_format.parse_call(openai_format.RESPONSES, {"input": "Hi"}, ("m",), Request())
    reply = openai_format.reply_body(call, [Result([Answer("Yes", "stop", reasoning="Hm.")], 1, 1)])
    assert Response.model_validate(reply).output_text == "Yes"
    [again] = openai_format.parse_call(openai_format.RESPONSES, {"input": reply["output"]}, ("m",), Request()).requests
    assert [each["role"] for each in again.messages] == ["assistant"]
