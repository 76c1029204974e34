"""From a request to token ids. vLLM has its own renderers for a chat (vllm/chat.py), and shares the rest."""

import dataclasses
import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from raybatch.engines.lots import outcome_of
from raybatch.errors import RowError, blaming_the_row
from raybatch.models.embedding import EmbeddingConfig
from raybatch.records import Request, Row
from raybatch.request import messages, reasoning, sampling, scores, tool_calls, truncation
from raybatch.request.messages import is_image, parts_of

DEFAULT_CONTEXT = 2048  # of a model whose config gives none
_MAX_CHARACTERS_PER_TOKEN = 256
_EFFORT = "reasoning_effort"  # among OpenAI's sampling settings, and a switch of some templates
NOT_FOR_THE_SAMPLER = (*tool_calls.SETTINGS, truncation.SETTING, scores.SETTING, _EFFORT)
# A request's switches go to the tokenizer as keywords, and these would be taken for more than switches.
_OF_THE_TOKENIZER = ("chat_template", "truncation", "max_length", "padding", "return_tensors", "return_dict")
Choices = tuple[tuple[int, ...], ...]  # the tokens of each


def refuse_endless(characters: int, context: int) -> None:
    if characters > _MAX_CHARACTERS_PER_TOKEN * context:  # not worth the tokenizer's time
        raise RowError(f"The prompt has {characters:,} characters, and the context holds {context:,} tokens.")


def token_ids(tokenizer: Any, text: str, **options: object) -> list[int]:
    with blaming_the_row("The tokenizer rejected the prompt"):
        return list(tokenizer.encode(text, **options))


class Prompts:
    """`processor` is that of a model that also reads images."""

    def __init__(self, tokenizer: Any, context: int, chat_template: str | None, processor: Any = None) -> None:
        self.tokenizer, self.context, self.processor = tokenizer, context, processor
        self._chat_template = chat_template or getattr(processor, "chat_template", None)
        # Mistral's own tokenizer has no template. It makes the tokens of a chat with no text between.
        self._has_own_format = type(tokenizer).__name__.startswith("MistralCommon")
        self._choices: dict[tuple[str, ...], Choices] = {}

    def template_for(self, request: Request) -> str:
        return str(self._chat_template or getattr(self.tokenizer, "chat_template", None) or "")

    def prepared(self, request: Request, tokens_in: Callable[[Request], int] | None = None) -> tuple[Request, bool]:
        """With the settings applied that are the prompt's and not the sampler's, and whether it was truncated."""
        if _EFFORT not in request.sampling and truncation.SETTING not in request.sampling:
            return request, False
        params, switches = dict(request.sampling), request.template_kwargs
        if _EFFORT in params:
            if not (self._has_own_format or _EFFORT in self.template_for(request)):
                raise RowError(f"{_EFFORT} cannot be honoured: this model's chat template has no place for it.")
            switches = switches | {_EFFORT: params.pop(_EFFORT)}
        may_cut = params.pop(truncation.SETTING, False)
        request = dataclasses.replace(request, sampling=params, template_kwargs=switches)
        if not may_cut:
            return request, False
        tokens_in = tokens_in or (lambda each: len(self.ids_of(each)))
        cut = truncation.Cutter(request).to_fit(self.context, params["max_tokens"], tokens_in)
        return cut or request, cut is not None

    def encode(self, request: Request) -> list[int]:
        return self.fitting(self.ids_of(request))

    def ids_of(self, request: Request) -> list[int]:
        text, marked_up = self.render(request)
        refuse_endless(len(text), self.context)
        return self.tokenize(request, text, marked_up)

    def fitting(self, ids: list[int]) -> list[int]:
        if not ids:
            raise RowError("The prompt is empty.")
        if len(ids) >= self.context:
            raise RowError(
                f"The prompt is too long: it has {len(ids):,} tokens, and the model's context "
                f"(max_model_len) holds {self.context:,} with the answer."
            )
        return ids

    def choices_after(self, ids: list[int], request: Request, thinking: reasoning.Thinking | None) -> Choices:
        """The tokens to score after this prompt."""
        if thinking and thinking.is_expected:
            raise RowError(scores.WHILE_REASONING)
        if (texts := tuple(request.sampling[scores.SETTING])) not in self._choices:
            made = tuple(tuple(token_ids(self.tokenizer, text, add_special_tokens=False)) for text in texts)
            if not all(made) or len(set(made)) < len(made):
                raise RowError("The model's tokenizer makes the same tokens of two choices, or none of one.")
            self._choices = {texts: made}
        if len(ids) + max(map(len, self._choices[texts])) >= self.context:
            raise RowError(f"The prompt's {len(ids):,} tokens leave no room for a choice in the model's context.")
        return self._choices[texts]

    def tokenize(self, request: Request, text: str, marked_up: bool) -> list[int]:
        if self._has_own_format and marked_up:
            return list(self._templated(request, tokenize=True, return_dict=False))
        # A chat template has already written the special tokens that the model wants.
        return token_ids(self.tokenizer, text, add_special_tokens=not marked_up)

    def is_special(self, text: str) -> bool:
        """Whether decoding would leave it out."""
        ids = self.tokenizer.encode(text, add_special_tokens=False)
        return text not in self.tokenizer.decode(ids, skip_special_tokens=True)

    def shown(self, ids: list[int], request: Request) -> str | None:
        """For Result.prompt, which is not worth a failure."""
        if request.is_shown:
            with suppress(Exception):
                return str(self.tokenizer.decode(ids, skip_special_tokens=False))
        return None

    def tail_of(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids[-reasoning.TAIL_TOKENS :], skip_special_tokens=False))

    def render(self, request: Request) -> tuple[str, bool]:
        """The text that the model reads, and whether a chat template made it."""
        if request.messages is None:
            return request.prompt or "", False
        if not (self._has_own_format or self.template_for(request)):
            return "\n\n".join(_as_text(each["content"]) for each in self.checked(request, takes_images=False)), False
        return self._templated(request, tokenize=False), True

    def checked(self, request: Request, takes_images: bool) -> list[Row]:
        """The messages, each with its content as parts that are text or one of the request's own images."""
        switches, template = request.template_kwargs, self.template_for(request)
        for name in switches.keys() & _OF_THE_TOKENIZER:
            raise RowError(f"'{name}' is not a switch of the chat template, and cannot be honoured among them.")
        if switches.get("tools") and not (self._has_own_format or "tools" in template or tool_calls.is_forced(request)):
            raise RowError("tools cannot be honoured: this model's chat template has no place for them.")
        made = []
        for message in request.messages or ():
            parts = [_checked_part(part, takes_images) for part in parts_of(message.get("content") or "")]
            role = "system" if message["role"] == "developer" and "developer" not in template else message["role"]
            made.append(message | {"role": role, "content": parts})
        return made

    @blaming_the_row("The chat template rejected the messages")
    def _templated(self, request: Request, **options: object) -> Any:
        chat = self.checked(request, takes_images=bool(self.processor))
        for message in chat:
            parts = [{"type": "image"} if is_image(part) else part for part in message["content"]]
            message["content"] = parts if self.processor else _as_text(parts)
            with suppress(LookupError, TypeError, ValueError):  # OpenAI has arguments as text, templates as a dict
                message["tool_calls"] = [
                    call | {"function": call["function"] | {"arguments": json.loads(call["function"]["arguments"])}}
                    for call in message["tool_calls"]
                ]
        options |= {"chat_template": self._chat_template} if self._chat_template else {}
        return self.tokenizer.apply_chat_template(chat, **switches_of(request) | options)


def switches_of(request: Request) -> Row:
    switches = request.template_kwargs
    return {"add_generation_prompt": not switches.get("continue_final_message")} | switches


def _checked_part(part: object, takes_images: bool) -> Row:
    if isinstance(part, dict) and takes_images and is_image(part):
        return part
    if isinstance(part, dict) and isinstance(part.get("text"), str):
        return {"type": "text", "text": part["text"]}
    kind = part.get("type") if isinstance(part, dict) else type(part).__name__
    raise RowError(f"A message has a content part of type '{kind}', which this model does not take.")


def _as_text(parts: list[Row]) -> str:
    return "\n".join(part["text"] for part in parts)


class Texts:
    """For models that read a text whole. It is cut to fit only where the request says so."""

    def __init__(self, engine: str, tokenizer: Any, config: EmbeddingConfig, *limits: int | None) -> None:
        self._engine, self.tokenizer, self._config = engine, tokenizer, config
        self.limit = min(filter(None, (config.max_tokens, tokenizer.model_max_length, *limits)))

    def encode(self, text: str, options: Row) -> list[int]:
        return list(self.tokenized(self.to_embed(text, options), options)["input_ids"])

    def encode_row(self, given: Row, options: Row) -> Any:
        """What the tokenizer gives for a text to classify, or for a query with its text."""
        return self.tokenized(self.to_score(given, options), options)

    def to_embed(self, text: str, options: Row) -> list[str]:
        sampling.check_names(self._engine, options, ("truncate", "input_type", "dimensions"))
        if options.get("dimensions", self._config.size) != self._config.size:
            raise RowError(f"dimensions cannot be honoured: this model's vectors have {self._config.size}.")
        text = self._config.prompts.get(options.get("input_type"), "") + text
        return self._bounded([text.lower() if self._config.lower_case else text], options)

    def to_score(self, given: Row, options: Row) -> list[str]:
        sampling.check_names(self._engine, options, ("truncate",))
        if "text" not in given:
            raise RowError("The row has no text, which this model needs.")
        return self._bounded([messages.text(given[name]) for name in ("query", "text") if name in given], options)

    def clipped(self, texts: list[str]) -> list[str]:
        return [text[: _MAX_CHARACTERS_PER_TOKEN * self.limit] for text in texts]

    def _bounded(self, texts: list[str], options: Row) -> list[str]:
        if options.get("truncate"):
            return self.clipped(texts)
        refuse_endless(sum(map(len, texts)), self.limit)
        return texts

    def tokenized(self, texts: list[str], options: Row) -> Any:
        """One text, or a pair."""
        with blaming_the_row("The tokenizer rejected the prompt"):
            made = self.tokenizer(*texts, **self._cutting(options))
        return self._fitting(made)

    def tokenized_together(self, asked: list[tuple[list[str], Row]]) -> list[Any]:
        """An outcome for each, from one call where they are alike. The tokenizer spreads that over the cores."""
        if len({(len(texts), bool(options.get("truncate"))) for texts, options in asked}) == 1:
            with suppress(Exception):  # then each is tried by itself
                sides = map(list, zip(*(texts for texts, _ in asked), strict=True))
                made = self.tokenizer(*sides, **self._cutting(asked[0][1]), return_attention_mask=False)
                each = (dict(zip(made.keys(), values, strict=True)) for values in zip(*made.values(), strict=True))
                return [outcome_of(self._fitting, one) for one in each]
        return [outcome_of(self.tokenized, *each) for each in asked]

    def _cutting(self, options: Row) -> Row:
        may_cut = bool(options.get("truncate"))
        return {"truncation": may_cut, "max_length": self.limit if may_cut else None}

    def _fitting(self, made: Any) -> Any:
        if (length := len(made["input_ids"])) > self.limit:
            raise RowError(
                f"The text is too long: it has {length:,} tokens, and the model reads {self.limit:,}. "
                "Ask for truncate to cut it."
            )
        return made
