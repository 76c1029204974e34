"""Reads a model's chat template, without importing a tokenizer.

It finds which messages the template passes on, and which of vLLM's parsers read the model's reasoning and tool calls.
vLLM itself has to be told those.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

from jinja2.sandbox import ImmutableSandboxedEnvironment

from raybatch.datatypes import Row
from raybatch.models import ResolvedModel
from raybatch.models.weights import optional_file

NO_PARSER = "none"
THINK_TAGS = ("<think>", "</think>")
# What encloses the reasoning, for the parsers that do not have THINK.
_REASONING_TAGS = {
    "openai_gptoss": ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    "mistral": ("[THINK]", "[/THINK]"),
    "gemma4": ("<|channel>thought", "<channel|>"),
    "seed_oss": ("<seed:think>", "</seed:think>"),
    "granite": ("Here is my thought process:", "Here is my response:"),
}
PARSERS_WITH_KNOWN_TAGS = (
    *_REASONING_TAGS,
    *("deepseek_r1", "deepseek_v3", "deepseek_v4", "glm45", "glm47", "kimi_k2", "minimax_m2", "nemotron_v3"),
    *("olmo3", "qwen3", "step3"),
)
_ONLY_WHEN_ASKED = ("mistral", "granite")  # by the system prompt, so that they may as well answer at once
_ONLY_WHEN_SWITCHED_ON = ("gemma4",)  # of which the end of the prompt shows nothing
_DEFAULT_PARSER = "deepseek_r1"  # the parser for any other model that writes THINK

# The first pattern that is found in the model's type, a line break and its chat template.
_REASONING = {
    r"^gpt_oss\n": "openai_gptoss",
    r"^gemma4": "gemma4",
    r"^deepseek_v32\n": "deepseek_v3",
    r"^deepseek_v4\n": "deepseek_v4",
    r"<seed:think>": "seed_oss",
    r"\[THINK\]": "mistral",
    r"Here is my thought process": "granite",
    r"^qwen3.*(enable_thinking|add_generation_prompt.*<think>)": "qwen3",
    r"^qwen3.*\uff5cAssistant\uff5c": _DEFAULT_PARSER,  # distilled from DeepSeek-R1
    r"^qwen3": None,  # an Instruct model, whose template only tidies earlier turns
    r"^glm4.*<think>": "glm45",
    r"^kimi_k2.*<think>": "kimi_k2",
    r"^minimax_m2": "minimax_m2",
    r"^nemotron_h.*<think>": "nemotron_v3",
    r"^olmo3.*<think>": "olmo3",
    r"^deepseek_v3.*thinking is defined": "deepseek_v3",
    r"</?think>": _DEFAULT_PARSER,
}
_TOOLS = {
    r"^gpt_oss\n": "openai",
    r"^gemma4": "gemma4",
    r"^deepseek_v32\n": "deepseek_v32",
    r"^deepseek_v4\n": "deepseek_v4",
    r"^deepseek_v3.*thinking is defined": "deepseek_v31",
    r"\u2581calls\u2581begin": "deepseek_v3",
    r"^llama4": "llama4_pythonic",
    r"^olmo3": "olmo3",
    r"^granite.*<tool_call>": "granite4",
    r"^granite.*<\|tool_call\|>": "granite",
    r"<seed:tool_call>": "seed_oss",
    r"<minimax:tool_call>": "minimax_m2",
    r"<\|tool_calls_section_begin\|>": "kimi_k2",
    r"<start_function_call>": "functiongemma",
    r"^lfm2": "lfm2",
    r"<tool_call>\{\{[^}]*\}\}\s*\{%.*<arg_key>|^glm4_moe_lite": "glm47",
    r"<arg_key>": "glm45",
    r"<function=": "qwen3_coder",
    r"<tool_call>": "hermes",
    r"\[TOOL_CALLS\]|^(mistral|mixtral|ministral|pixtral)": "mistral",
    r"<\|python_tag\|>|ipython": "llama3_json",
}
# A template that switches thinking off with an empty block, or drops the thinking of DeepSeek-R1's earlier turns.
_THINKS_UNASKED = re.compile(r"<think>(\s|\\n)*</think>|\uff5cAssistant\uff5c")


@dataclass(frozen=True)
class ReasoningFormat:
    """How a model marks its reasoning: the name of vLLM's parser for it, and whether to expect any."""

    parser: str
    is_given: bool = False
    is_expected: bool = True  # whether the model thinks also where the prompt has not begun its reasoning

    def is_expected_with(self, switches: Row) -> bool:
        """Return whether the model reasons unprompted, under these chat template arguments."""
        return self.is_expected and (self.parser not in _ONLY_WHEN_SWITCHED_ON or bool(switches.get("enable_thinking")))

    @property
    def marks(self) -> tuple[str, str]:
        """The texts that open and close the reasoning."""
        return _REASONING_TAGS.get(self.parser, THINK_TAGS)


def reasoning_of(model: ResolvedModel, given: str | None, chat_template: str | None = None) -> ReasoningFormat | None:
    """Return how a model marks its reasoning, or None if it has none. A `given` parser wins."""
    if given:
        return None if given == NO_PARSER else ReasoningFormat(given, True, given not in _ONLY_WHEN_ASKED)
    parser, described = _matching_parser(_REASONING, model, chat_template)
    is_expected = (
        bool(_THINKS_UNASKED.search(described)) if parser == _DEFAULT_PARSER else parser not in _ONLY_WHEN_ASKED
    )
    return ReasoningFormat(parser, is_expected=is_expected) if parser else None


def tool_parser_of(model: ResolvedModel, given: str | None, chat_template: str | None = None) -> str | None:
    """Return the name of vLLM's parser for a model's tool calls, if it has one. A `given` parser wins."""
    return given or _matching_parser(_TOOLS, model, chat_template)[0]


def _matching_parser(
    patterns: "dict[str, str | None] | dict[str, str]", model: ResolvedModel, chat_template: str | None
) -> tuple[str | None, str]:
    """Return the parser of the first pattern that matches, and the text that was searched."""
    described = f"{model.config.get('model_type', '')}\n{chat_template or template_of(model)}"
    return next((name for sign, name in patterns.items() if re.search(sign, described, re.DOTALL)), None), described


def template_of(model: ResolvedModel) -> str:
    """Return a model's chat templates, as one text."""
    if not (model.commit or model.digest):
        return ""
    if text := optional_file(model, "chat_template.jinja"):
        return text.decode()
    own = (model.read_json("tokenizer_config.json") or {}).get("chat_template")
    if not own and model.reads_images:
        own = (model.read_json("chat_template.json") or {}).get("chat_template")
    return "".join(each["template"] for each in own) if isinstance(own, list) else own or ""


class _Rejected(Exception):
    """The template has called raise_exception."""


def _reject(message: str) -> NoReturn:
    raise _Rejected(message)


def shows_every_message(template: str, roles: Sequence[str], switches: Row) -> bool | None:
    """Return whether a template prints each message of a chat with these roles.

    Returns None if it takes transformers to tell.
    """
    chat = [{"role": role, "content": f"message-{index}"} for index, role in enumerate(roles)]
    known = {"bos_token": "", "eos_token": "", "raise_exception": _reject, "strftime_now": str}
    try:
        compiled = ImmutableSandboxedEnvironment(extensions=["jinja2.ext.loopcontrols"]).from_string(template)
        text = compiled.render(known | switches, messages=chat, add_generation_prompt=True)
    except _Rejected:
        return False
    except Exception:
        return None
    return all(message["content"] in text for message in chat)
