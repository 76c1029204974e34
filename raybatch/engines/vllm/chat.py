"""Tokenising a chat with vLLM's own renderer, so that it gets the tokens that vllm.LLM.chat would make."""

import base64
import dataclasses
import io
from contextlib import suppress
from typing import Any

from raybatch import upstream
from raybatch.engines.encoding import Encoder
from raybatch.engines.prompts import Prompts, refuse_endless, template_kwargs_of
from raybatch.errors import blaming_the_row
from raybatch.records import Request, Row
from raybatch.request import truncation
from raybatch.request.messages import image_slots, is_image

_LIKELY_CHARACTERS_PER_TOKEN = 8  # characters for each token of the context


class RenderedPrompts(Prompts):
    """Renders and tokenises prompts with vLLM's renderer."""

    def __init__(self, renderer: Any, chat_template: str | None) -> None:
        config = renderer.model_config
        super().__init__(renderer.get_tokenizer(), config.max_model_len, chat_template)
        self._renderer = renderer
        self._takes_images = config.is_multimodal_model
        self._has_native_chat_format = not isinstance(renderer, upstream.from_vllm("HfRenderer"))
        self._is_mistral = upstream.from_vllm("is_mistral_tokenizer")(self.tokenizer)
        # check_length enforces the context, with a message of its own.
        self._unbounded = dataclasses.replace(renderer.default_chat_tok_params, max_total_tokens=None)
        self._encoder = Encoder(self.tokenizer)
        self._templates: dict[bool, str] = {}  # with tools, and without

    def template_for(self, request: Request) -> str:
        tools = request.template_kwargs.get("tools")
        if bool(tools) not in self._templates and not self._has_native_chat_format:
            resolve = upstream.from_vllm("resolve_chat_template")
            found = resolve(self.tokenizer, self._chat_template, tools, model_config=self._renderer.model_config)
            self._templates[bool(tools)] = found or ""
        return self._templates.get(bool(tools), "")

    def engine_prompt(self, request: Request, loaded_images: list[Any]) -> Row:
        """Return a request's prompt in the form that vLLM's engine takes."""
        if request.messages is None or not (self._has_native_chat_format or self.template_for(request)):
            return {"type": "token", "prompt_token_ids": self.encode_unchecked(request)}
        refuse_endless(sum(map(len, truncation.texts_of(request))), self.context)
        with blaming_the_row("The chat template rejected the messages"):
            chat = self._messages(request, loaded_images)
            params = self._params(request)
            _, [rendered] = self._renderer.render_chat([chat], params, self._unbounded)
        self.refuse_dropped_messages(request, rendered.get("prompt", ""))
        return dict(rendered)

    def engine_prompts(self, requests: list[Request]) -> dict[int, Row]:
        """Return `engine_prompt` of each request that is plain text, by its index, from batched calls.

        Any that is left out takes the usual way, which also names its fault.
        """
        texts: dict[bool, dict[int, str]] = {True: {}, False: {}}  # by whether the tokenizer adds special tokens
        for index, request in enumerate(requests):
            with suppress(Exception):
                if found := self._as_plain_text(request):
                    texts[found[1]][index] = found[0]
        made: dict[int, Row] = {}
        for adds_special_tokens, some in texts.items():
            with suppress(Exception):
                encoded = self._encoder(list(some.values()), adds_special_tokens) if some else []
                made |= {at: {"type": "token", "prompt_token_ids": ids} for at, ids in zip(some, encoded, strict=True)}
        return made

    def _as_plain_text(self, request: Request) -> tuple[str, bool] | None:
        """Return a request's rendered text and whether it needs special tokens, or None if it is more than text."""
        if self._has_native_chat_format or self._unbounded.do_lower_case or any(image_slots(request.messages)):
            return None
        if sum(map(len, truncation.texts_of(request))) > _LIKELY_CHARACTERS_PER_TOKEN * self.context:
            return None
        request, _ = self.prepared(request, tokens_in=lambda _: 0)  # which cuts nothing
        if request.messages is None or not self.template_for(request):
            text, _ = self.render(request)
            return text, not self.starts_with_bos(request, text)
        if (prompt := self._rendered(request)).keys() != {"prompt"}:
            return None
        self.refuse_dropped_messages(request, prompt["prompt"])
        return prompt["prompt"], self._unbounded.add_special_tokens

    def _rendered(self, request: Request) -> Any:
        return self._renderer.render_messages(self._messages(request, []), self._params(request))[1]

    def _text_of(self, request: Request, chat: list[Row]) -> str:
        return str(self._rendered(dataclasses.replace(request, messages=chat))["prompt"])

    def _params(self, request: Request) -> Any:
        template_kwargs = (
            {"continue_final_message": False} | template_kwargs_of(request) | {"tokenize": self._is_mistral}
        )
        return upstream.from_vllm("ChatParams")(chat_template=self._chat_template, chat_template_kwargs=template_kwargs)

    def _messages(self, request: Request, loaded_images: list[Any]) -> list[Row]:
        """Return the chat for the renderer. vLLM gets the images decoded, so that it opens no path or URL itself."""
        chat = self.checked_messages(request, self._takes_images)
        remaining = iter(loaded_images)
        for message, given in zip(chat, request.messages or (), strict=True):
            if isinstance(given.get("content"), list):
                parts = message["content"]
                message["content"] = [self._image(next(remaining)) if is_image(each) else each for each in parts]
            else:
                message["content"] = given.get("content")
        return chat

    def _image(self, image: Any) -> Row:
        if not self._is_mistral:
            return {"type": "image_pil", "image_pil": image}
        image.save(encoded := io.BytesIO(), "PNG", compress_level=0)  # Mistral's tokenizer reads it too
        url = f"data:image/png;base64,{base64.b64encode(encoded.getvalue()).decode()}"
        return {"type": "image_url", "image_url": {"url": url}}
