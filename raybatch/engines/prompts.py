"""From a request to token ids, in the same way for vLLM and the embedded engine."""

import json
from contextlib import suppress
from typing import Any

from raybatch.errors import RowError, blaming_the_row
from raybatch.models.embedding import EmbeddingConfig
from raybatch.records import Request, Row
from raybatch.request import sampling, tool_calls
from raybatch.request.messages import is_image, parts_of

DEFAULT_CONTEXT = 2048  # of a model whose config gives none
_MAX_CHARACTERS_PER_TOKEN = 256


def refuse_endless(text: str, context: int) -> None:
    if len(text) > _MAX_CHARACTERS_PER_TOKEN * context:  # not worth the tokenizer's time
        raise RowError(f"The prompt has {len(text):,} characters, and the context holds {context:,} tokens.")


def token_ids(tokenizer: Any, text: str, **options: object) -> list[int]:
    with blaming_the_row("The tokenizer rejected the prompt"):
        return list(tokenizer.encode(text, **options))


class Prompts:
    """`processor` is that of a model that also reads images."""

    def __init__(self, tokenizer: Any, context: int, chat_template: str | None, processor: Any = None) -> None:
        self.tokenizer, self.context, self.processor = tokenizer, context, processor
        self._chat_template = chat_template or getattr(processor, "chat_template", None)

    def encode(self, request: Request) -> list[int]:
        text, marked_up = self.render(request)
        refuse_endless(text, self.context)
        return self.fitting(self.tokenize(text, marked_up))

    def fitting(self, ids: list[int]) -> list[int]:
        if not ids:
            raise RowError("The prompt is empty.")
        if len(ids) >= self.context:
            raise RowError(
                f"The prompt is too long: it has {len(ids):,} tokens, and the model's context "
                f"(max_model_len) holds {self.context:,} with the answer."
            )
        return ids

    def tokenize(self, text: str, marked_up: bool) -> list[int]:
        # A chat template has already written the special tokens that the model wants.
        return token_ids(self.tokenizer, text, add_special_tokens=not marked_up)

    @blaming_the_row("The chat template rejected the messages")
    def render(self, request: Request) -> tuple[str, bool]:
        """The text that the model reads, and whether a chat template made it."""
        if request.messages is None:
            return request.prompt or "", False
        template = str(self._chat_template or self.tokenizer.chat_template or "")
        messages = [self._message(message, template) for message in request.messages]
        if request.template_kwargs.get("tools") and "tools" not in template and not tool_calls.is_forced(request):
            raise RowError("tools cannot be honoured: this model's chat template has no place for them.")
        if not template:
            return "\n\n".join(message["content"] for message in messages), False
        options = {"add_generation_prompt": not request.template_kwargs.get("continue_final_message")}
        options |= request.template_kwargs | {"tokenize": False}
        return self.tokenizer.apply_chat_template(messages, chat_template=self._chat_template, **options), True

    def _message(self, message: Row, template: str) -> Row:
        parts = parts_of(message.get("content") or "")
        takes_images = bool(self.processor and template)
        for part in parts:
            is_text = isinstance(part, dict) and isinstance(part.get("text"), str)
            if not (is_text or (takes_images and is_image(part))):
                kind = part.get("type") if isinstance(part, dict) else type(part).__name__
                raise RowError(f"A message has a content part of type '{kind}', which this model does not take.")
        if takes_images:
            made = message | {"content": [{"type": "image"} if is_image(part) else part for part in parts]}
        else:
            made = message | {"content": "\n".join(part["text"] for part in parts)}
        if message["role"] == "developer" and "developer" not in template:
            made["role"] = "system"
        with suppress(LookupError, TypeError, ValueError):  # OpenAI has a call's arguments as text, templates as a dict
            made["tool_calls"] = [
                call | {"function": call["function"] | {"arguments": json.loads(call["function"]["arguments"])}}
                for call in message["tool_calls"]
            ]
        return made


class Texts:
    """For models that read a text whole. It is cut to fit only where the request says so."""

    def __init__(self, engine: str, tokenizer: Any, config: EmbeddingConfig, *limits: int | None) -> None:
        self._engine, self.tokenizer, self._config = engine, tokenizer, config
        self.limit = min(filter(None, (config.max_tokens, tokenizer.model_max_length, *limits)))

    def encode(self, text: str, options: Row) -> list[int]:
        sampling.check_names(self._engine, options, ("truncate", "input_type", "dimensions"))
        if options.get("dimensions", self._config.size) != self._config.size:
            raise RowError(f"dimensions cannot be honoured: this model's vectors have {self._config.size}.")
        text = self._config.prompts.get(options.get("input_type"), "") + text
        text = text.lower() if self._config.lower_case else text
        if options.get("truncate"):
            return token_ids(self.tokenizer, text[: 256 * self.limit], truncation=True, max_length=self.limit)
        refuse_endless(text, self.limit)
        ids = token_ids(self.tokenizer, text)
        if len(ids) > self.limit:
            raise RowError(
                f"The text is too long: it has {len(ids):,} tokens, and the model reads {self.limit:,}. "
                "Ask for truncate to cut it."
            )
        return ids
