"""The token ids that vLLM and the embedded engine both get."""

import pytest
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

from raybatch.datatypes import Answer, Request
from raybatch.engines.tokenization import PromptTokenizer
from raybatch.errors import RowError
from raybatch.request import constraints, tool_calls
from tests.support.helpers import BASE_MODEL, TOOLS

HELLO = [{"role": "user", "content": "Hello"}]
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.role == 'system' %}{{ raise_exception('System role not supported') }}{% endif %}"
    "{{ message.content }}{% endfor %}{% if enable_thinking is false %}<no thinking>{% endif %}"
)


@pytest.fixture
def prompts():
    """A real tokenizer that adds a start token, as Llama's and Gemma's do, with a template like theirs."""
    tokenizer = AutoTokenizer.from_pretrained(BASE_MODEL)
    start = (tokenizer.bos_token, tokenizer.bos_token_id)
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(f"{start[0]} $A", special_tokens=[start])
    tokenizer.chat_template = TEMPLATE
    return PromptTokenizer(tokenizer, 20, None)


def test_the_start_token_comes_once(prompts):
    own = prompts.tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    assert prompts.encode(Request(HELLO)) == own == prompts.encode(Request(prompt="Hello"))
    assert own.count(prompts.tokenizer.bos_token_id) == 1


def test_a_template_switch_shows_in_the_prompt(prompts):
    assert prompts.render(Request(HELLO, template_kwargs={"enable_thinking": False}))[0].endswith("<no thinking>")
    assert prompts.render(Request(HELLO))[0].endswith("Hello")


def test_tool_definitions_and_earlier_calls_reach_the_template(prompts):
    called = {"role": "assistant", "tool_calls": [{"function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}]}
    request = Request([*HELLO, called], template_kwargs={"tools": TOOLS})
    with pytest.raises(RowError, match="tools cannot be honoured"):
        prompts.render(request)
    prompts.tokenizer.chat_template = (
        "{{ messages[0].content }} {{ tools[0].function.name }} {{ messages[1].tool_calls[0].function.arguments.city }}"
    )
    assert prompts.render(request)[0] == "Hello weather Oslo"


@pytest.mark.parametrize(
    ("text", "rest"),
    [
        ('Let me see. <tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>', "Let me see."),
        ('{"name": "weather", "parameters": {"city": "Oslo"}}', ""),
        (' [{"name": "weather", "arguments": {"city": "Oslo"}}]', ""),
        ('{"name": "Ada"}', None),
        ("<tool_call>{broken</tool_call>", None),
    ],
)
def test_tool_calls_are_found_in_an_answer_and_other_text_is_kept(text, rest):
    answer = tool_calls.extract(Answer(text, "stop"), Request(HELLO, template_kwargs={"tools": TOOLS}))
    if rest is None:
        assert answer == Answer(text, "stop")
    else:
        assert (answer.text, answer.finish_reason) == (rest, "tool_calls")
        assert [(call["name"], call["arguments"]) for call in answer.tool_calls] == [("weather", '{"city": "Oslo"}')]


def test_each_forced_tool_keeps_its_own_definitions():
    def tool(kind):
        parameters = {"properties": {"a": {"$ref": "#/$defs/A"}}, "$defs": {"A": {"type": kind}}}
        return {"function": {"name": kind, "parameters": parameters}}

    request = Request(
        HELLO, sampling={"tool_choice": "required"}, template_kwargs={"tools": [tool("integer"), tool("string")]}
    )
    constraint = tool_calls.sampling_for(request)["structured_outputs"]
    assert constraints.grammar(constraint) and constraints.parse(
        constraint, '{"name": "integer", "arguments": {"a": 1}}', "stop"
    )
    with pytest.raises(RowError, match="breaks the JSON schema"):
        constraints.parse(constraint, '{"name": "string", "arguments": {"a": 1}}', "stop")


def test_a_model_without_a_template_gets_the_raw_text(prompts):
    prompts.tokenizer.chat_template = None
    assert prompts.render(Request(HELLO)) == ("Hello", False)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (Request([{"role": "system", "content": "x"}]), "chat template rejected.*System role not supported"),
        (Request([{"role": "user", "content": [{"type": "image_url"}]}]), "image_url"),
        (Request(prompt="word " * 20), "too long"),
        (Request(prompt="x" * 2_000_000), "2,000,000 characters"),
        (Request(prompt="\ud800"), "tokenizer rejected"),
    ],
)
def test_a_prompt_that_cannot_be_used_is_the_rows_error(prompts, given, cause):
    with pytest.raises(RowError, match=cause):
        prompts.encode(given)
