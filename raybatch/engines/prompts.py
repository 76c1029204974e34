"""From a request to token ids, in the same way for vLLM and the embedded engine."""

from typing import Any

from raybatch.errors import RowError, describe
from raybatch.records import Request, Row

_MAX_CHARACTERS_PER_TOKEN = 256


class Prompts:
    def __init__(self, tokenizer: Any, context: int, chat_template: str | None) -> None:
        self.tokenizer = tokenizer
        self.context = context
        self.chat_template = chat_template

    def encode(self, request: Request) -> list[int]:
        text, marked_up = self.render(request)
        if len(text) > _MAX_CHARACTERS_PER_TOKEN * self.context:  # not worth the tokenizer's time
            raise RowError(f"The prompt has {len(text):,} characters, and the context holds {self.context:,} tokens.")
        ids = self.tokenize(text, marked_up)
        if not ids:
            raise RowError("The prompt is empty.")
        if len(ids) >= self.context:
            raise RowError(
                f"The prompt is too long: it has {len(ids):,} tokens, and the model's context "
                f"(max_model_len) holds {self.context:,} with the answer."
            )
        return ids

    def tokenize(self, text: str, marked_up: bool) -> list[int]:
        try:
            # A chat template has already written the special tokens that the model wants.
            return list(self.tokenizer.encode(text, add_special_tokens=not marked_up))
        except Exception as error:
            raise RowError(f"The tokenizer rejected the prompt: {describe(error)}") from None

    def render(self, request: Request) -> tuple[str, bool]:
        """The text that the model reads, and whether a chat template made it."""
        if request.messages is None:
            return request.prompt or "", False
        messages = [message | {"content": _text_of(message)} for message in request.messages]
        if not (self.chat_template or self.tokenizer.chat_template):
            return "\n\n".join(message["content"] for message in messages), False
        options = {"add_generation_prompt": not request.template_kwargs.get("continue_final_message")}
        try:
            text = self.tokenizer.apply_chat_template(
                messages, chat_template=self.chat_template, **options | request.template_kwargs | {"tokenize": False}
            )
        except Exception as error:
            raise RowError(f"The chat template rejected the messages: {describe(error)}") from None
        return text, True


def _text_of(message: Row) -> str:
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    for part in content:
        if not isinstance(part, dict) or not isinstance(part.get("text"), str):
            kind = part.get("type") if isinstance(part, dict) else type(part).__name__
            raise RowError(f"A message has a content part of type '{kind}', and this engine takes only text.")
    return "\n".join(part["text"] for part in content)
