"""The token ids of many texts, from one call that the tokenizer spreads over the cores."""

import copy
from functools import cached_property
from typing import Any

_MIN_CHARACTERS_FOR_BACKEND = 1 << 16  # characters in one call
_PLAIN_TOKENIZER_MODULES = ("builtins", "vllm.tokenizers", "transformers.tokenization_utils", "transformers.utils")
_ENCODING_METHODS = ("encode", "__call__", "input_mode", "tokenize")


class Encoder:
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
