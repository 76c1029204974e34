"""Tokenises prompts with vLLM's own renderer, so that a chat gets the tokens of vllm.LLM.chat."""

import base64
import copy
import dataclasses
import io
from contextlib import suppress
from functools import cached_property
from typing import Any

from raybatch import private_apis
from raybatch.datatypes import Request, Row
from raybatch.engines.tokenization import PromptTokenizer, check_character_count, template_kwargs_of
from raybatch.errors import as_row_error
from raybatch.request import truncation
from raybatch.request.messages import image_entries, is_image

_MIN_CHARACTERS_FOR_BACKEND = 1 << 16  # characters in one call
_PLAIN_TOKENIZER_MODULES = ("builtins", "vllm.tokenizers", "transformers.tokenization_utils", "transformers.utils")
_ENCODING_METHODS = ("encode", "__call__", "input_mode", "tokenize")


class BatchEncoder:
    """Tokenises many texts in one call, which the tokenizer spreads over the cores."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def __call__(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        if sum(map(len, texts)) >= _MIN_CHARACTERS_FOR_BACKEND and self.backend:
            return [each.ids for each in self.backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)]
        made = self._tokenizer(texts, add_special_tokens=add_special_tokens, return_attention_mask=False)
        return list(made["input_ids"])

    @cached_property
    def backend(self) -> Any:
        """Return a copy of the Rust tokenizer, or None if the Python class around it adds anything.

        A direct call skips tracking each token's offsets, which takes a third of the time under transformers.
        """
        backend: Any = getattr(self._tokenizer, "backend_tokenizer", None)
        if not hasattr(backend, "encode_batch_fast") or any(map(_overrides_encoding, type(self._tokenizer).__mro__)):
            return None
        backend = copy.deepcopy(backend)  # since each call of transformers changes these settings
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = self._tokenizer.split_special_tokens
        return backend


def _overrides_encoding(kind: type) -> bool:
    if kind.__module__.startswith(_PLAIN_TOKENIZER_MODULES):
        return False
    methods = (name for name, value in vars(kind).items() if callable(value))
    return any(sign in name for name in methods for sign in _ENCODING_METHODS)


_LIKELY_CHARACTERS_PER_TOKEN = 8  # characters for each token of the context


class VllmPromptTokenizer(PromptTokenizer):
    """Renders and tokenises prompts with vLLM's renderer."""

    def __init__(self, renderer: Any, chat_template: str | None) -> None:
        config = renderer.model_config
        super().__init__(renderer.get_tokenizer(), config.max_model_len, chat_template)
        self._renderer = renderer
        self._takes_images = config.is_multimodal_model
        self._has_native_chat_format = not isinstance(renderer, private_apis.from_vllm("HfRenderer"))
        self._is_mistral = private_apis.from_vllm("is_mistral_tokenizer")(self.tokenizer)
        # check_length enforces the context, with a message of its own.
        self._unbounded = dataclasses.replace(renderer.default_chat_tok_params, max_total_tokens=None)
        self._encoder = BatchEncoder(self.tokenizer)
        self._templates: dict[bool, str] = {}  # with tools, and without

    def template_for(self, request: Request) -> str:
        tools = request.template_kwargs.get("tools")
        if bool(tools) not in self._templates and not self._has_native_chat_format:
            resolve = private_apis.from_vllm("resolve_chat_template")
            found = resolve(self.tokenizer, self._chat_template, tools, model_config=self._renderer.model_config)
            self._templates[bool(tools)] = found or ""
        return self._templates.get(bool(tools), "")

    def engine_prompt(self, request: Request, loaded_images: list[Any]) -> Row:
        """Return a request's prompt in the form that vLLM's engine takes."""
        if request.messages is None or not (self._has_native_chat_format or self.template_for(request)):
            return {"type": "token", "prompt_token_ids": self.encode_unchecked(request)}
        check_character_count(sum(map(len, truncation.texts_of(request))), self.context)
        with as_row_error("The chat template rejected the messages"):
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
        if self._has_native_chat_format or self._unbounded.do_lower_case or any(image_entries(request.messages)):
            return None
        if sum(map(len, truncation.texts_of(request))) > _LIKELY_CHARACTERS_PER_TOKEN * self.context:
            return None
        request, _ = self.apply_prompt_settings(request, tokens_in=lambda _: 0)  # which cuts nothing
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
        return private_apis.from_vllm("ChatParams")(
            chat_template=self._chat_template, chat_template_kwargs=template_kwargs
        )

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
