"""Finding an answer's reasoning and tool calls with vLLM's own parsers."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property
from typing import Any

from raybatch import private_apis
from raybatch.datatypes import Answer, Request, Row
from raybatch.engines.contract import EngineSettings
from raybatch.errors import JobFailed, RowError, describe
from raybatch.models import chat_templates
from raybatch.models.chat_templates import ReasoningFormat
from raybatch.request import constraints, tool_calls
from raybatch.request.reasoning import ReasoningSplitter, set_reasoning_and_text
from raybatch.runtime.console import notice

_HARMONY = "openai_gptoss"  # this parser reads both reasoning and tool calls, from the tokens
_HARMONY_TOOLS = "openai"


def call_with_known_options(function: Callable[..., Any], *arguments: object, **options: object) -> Any:
    """Call a function with only those options that it has in this version of vLLM."""
    names = _parameters(getattr(function, "__func__", function))
    return function(*arguments, **{name: each for name, each in options.items() if names is None or name in names})


@cache
def _parameters(function: Callable[..., Any]) -> set[str] | None:
    found = inspect.signature(function).parameters
    return None if any(each.kind is each.VAR_KEYWORD for each in found.values()) else set(found)


def parser_class(kind: str, name: str) -> Any:
    """Return the class of one of vLLM's parsers.

    `kind` is reasoning or tool. Raises KeyError for a name that this vLLM does not have.
    """
    return getattr(private_apis.from_vllm(f"{kind.title()}ParserManager"), f"get_{kind}_parser")(name)


class Parsers:
    """A model's reasoning and tool parsers.

    Where one that raybatch chose does not suit the tokenizer, the reasoning marks and tool_calls.extract take its
    place.
    """

    def __init__(self, settings: EngineSettings, load_tokenizer: Callable[[], Any]) -> None:
        self._settings = settings
        self._load_tokenizer = load_tokenizer
        self.reasoning = settings.reasoning
        self._tool_parser = cache(self._chosen_tool_parser)
        self._reasoning_parser: Any = None
        self._harmony: Any = None
        self._harmony_error: str | None = None
        if self.reasoning:
            self._reasoning_parser = self._tried("reasoning", self.reasoning.parser, self.reasoning.is_given)
        if self._reasoning_parser and self.reasoning and self.reasoning.parser == _HARMONY:
            self._harmony = self._tried_harmony()
        if settings.job.tool_parser:
            self._tool_parser()

    @property
    def engine_kwargs(self) -> Row:
        """Return the engine setting with which a constraint waits for the end of the reasoning."""
        return {"reasoning_parser": self.reasoning.parser} if self._reasoning_parser and self.reasoning else {}

    def _chosen_tool_parser(self) -> Any:
        given = self._settings.job.tool_parser
        name = chat_templates.tool_parser_of(self._settings.model, given, self._settings.chat_template)
        return (
            None
            if name in (None, chat_templates.NO_PARSER, _HARMONY_TOOLS)
            else self._tried("tool", str(name), bool(given))
        )

    def _tried(self, kind: str, name: str, is_given: bool) -> Any:
        try:
            (found := parser_class(kind, name))(self._load_tokenizer())
        except Exception as error:
            if is_given:
                raise JobFailed(f"The {kind}_parser {name} does not suit this model: {describe(error)}") from None
            notice.info("vLLM's %s parser %s is not used: %s", kind, name, describe(error, 200))
            return None
        return found

    def _tried_harmony(self) -> Any:
        try:
            manager = private_apis.from_vllm("ParserManager")
            found = manager.get_parser(_HARMONY_TOOLS, _HARMONY, enable_auto_tools=True, is_harmony=True)
            found(self._load_tokenizer()).parse("", _as_body(Request([])), model_output_token_ids=[])
        except Exception as error:  # it downloads its vocabulary
            self._harmony_error = describe(error, 200)
            return None
        return found

    def answer_parser(self, request: Request, prompt: list[int], thinking: ReasoningSplitter | None) -> "AnswerParser":
        """Return the parser for the answers to one request."""
        tokenizer = self._load_tokenizer
        tools = request.template_kwargs.get("tools")
        reads_calls = self._settings.job.tool_parser != chat_templates.NO_PARSER or tool_calls.is_forced(request)
        reader = AnswerParser(request, thinking, reads_calls)
        if tools and reader.may_call and self._harmony_error:
            raise RowError(f"tools cannot be honoured: vLLM's parser for gpt-oss cannot start ({self._harmony_error}).")
        if thinking and self._reasoning_parser:
            template_kwargs = dict(request.template_kwargs)
            reader.reasoning_parser = call_with_known_options(
                self._reasoning_parser, tokenizer(), chat_template_kwargs=template_kwargs
            )
            reader.constraint_waits = thinking.has_begun or (
                thinking.is_expected and not reader.reasoning_parser.is_reasoning_end(prompt)
            )
            if self._harmony:
                reader.harmony = self._harmony(tokenizer(), reader.body.tools)
        if tools and reader.may_call and not reader.harmony and (kind := self._tool_parser()):
            reader.tool_parser = call_with_known_options(kind, tokenizer(), tools=reader.body.tools)
        return reader


class AnswerParser:
    """Finds the reasoning and the tool calls in the answers to one request."""

    reasoning_parser: Any = None
    harmony: Any = None
    tool_parser: Any = None
    constraint_waits = False  # whether a constraint applies only after the reasoning

    def __init__(self, request: Request, thinking: ReasoningSplitter | None, reads_calls: bool) -> None:
        self._request = request
        self.thinking = thinking
        self._reads_calls = reads_calls
        self.may_call = reads_calls and request.sampling.get("tool_choice", "auto") == "auto"

    @cached_property
    def body(self) -> Any:
        """Return the request as vLLM's parsers take it."""
        return _as_body(self._request)

    @property
    def has_work(self) -> bool:
        """True if an answer may hold reasoning or tool calls."""
        return bool(self.thinking or self._request.template_kwargs.get("tools"))

    def constraint_for(self, constraint: Row) -> Row:
        """Return the constraint for vLLM, which for gpt-oss may have to allow the reasoning too."""
        if self.thinking and not self.constraint_waits:
            # For gpt-oss, later versions of vLLM do not wait, and make its reasoning a part of the grammar.
            if self.thinking.start == ReasoningFormat(_HARMONY).marks[0]:
                return constraints.after_reasoning(constraint, self.thinking.start, self.thinking.end)
            self.thinking = None  # since every token is then the answer's
        return constraint

    def needs_special_tokens(self) -> bool:
        """True if a parser's marks are special tokens, which decoding must then keep."""
        body = None
        for parser in filter(None, (self.thinking and self.reasoning_parser, self.tool_parser)):
            if hasattr(parser, "adjust_request"):
                body = parser.adjust_request(body or _as_body(self._request))
        return bool(body and not body.skip_special_tokens)

    def generate_options(self) -> Row:
        """Return the options of vLLM's generate that say whether the constraint waits for the reasoning."""
        options = {"chat_template_kwargs": dict(self._request.template_kwargs)} if self.reasoning_parser else None
        return {"reasoning_ended": not self.constraint_waits, "reasoning_parser_kwargs": options}

    def read(self, answer: Answer) -> Answer:
        """Move the reasoning and the tool calls out of an answer's text, and return the answer."""
        if self.harmony and self._read_harmony(answer):
            return answer
        if self.thinking:
            self._read_reasoning(self.thinking, answer)
        if self.tool_parser and (found := self.tool_parser.extract_tool_calls(answer.text, self.body)).tools_called:
            calls = [_call(each.id, each.function) for each in found.tool_calls]
            if calls:
                return tool_calls.with_calls(answer, self._request, calls, found.content or "")
        return tool_calls.extract(answer, self._request) if self._reads_calls else answer

    def _read_reasoning(self, thinking: ReasoningSplitter, answer: Answer) -> None:
        reasoning = text = None
        if self.reasoning_parser:
            with suppress(NotImplementedError):  # as for gpt-oss
                reasoning, text = self.reasoning_parser.extract_reasoning(answer.text, self.body)
        if reasoning and (text or thinking.is_present_in(answer)):
            set_reasoning_and_text(answer, reasoning, text)
        elif thinking.has_begun or thinking.start in answer.text or thinking.end in answer.text:
            thinking.split(answer)  # some parsers find nothing in reasoning that was cut off

    def _read_harmony(self, answer: Answer) -> bool:
        """Parse an answer of gpt-oss. False if it is not in that model's format."""
        try:
            reasoning, text, calls = self.harmony.parse(answer.text, self.body, model_output_token_ids=answer.token_ids)
        except Exception:  # the model has broken its own format
            return False
        if not (reasoning or text or calls):
            return False
        set_reasoning_and_text(answer, reasoning, text)
        if calls and self.may_call:
            tool_calls.with_calls(answer, self._request, [_call(each.id, each) for each in calls], answer.text)
        elif tool_calls.is_forced(self._request):
            tool_calls.extract(answer, self._request)
        return True


def _call(given_id: str | None, function: Any) -> Row:
    return {"id": given_id or tool_calls.new_id(), "name": function.name, "arguments": function.arguments}


def _as_body(request: Request) -> Any:
    """Return the request as vLLM's server would hand it to the parsers, which read only its template_kwargs."""
    template_kwargs = dict(request.template_kwargs)
    tools = template_kwargs.pop("tools", None)
    return private_apis.from_vllm("ChatCompletionRequest")(
        messages=[], tools=tools, chat_template_kwargs=template_kwargs
    )
