"""Counts the tokens of a text or a request without an engine, for `plan` and for chunking."""

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING

from raybatch.datatypes import Fields, Request
from raybatch.engines.tokenization import DEFAULT_CONTEXT, PoolingTokenizer, PromptTokenizer
from raybatch.errors import refusing
from raybatch.models import ResolvedModel
from raybatch.models.pooling_models import EmbeddingConfig
from raybatch.runtime.packages import require

if TYPE_CHECKING:
    from raybatch.job.fields import Job

TOKENIZER_SETTINGS = ("tokenizer", "tokenizer_revision", "trust_remote_code", "max_model_len")
_BYTES_PER_TOKEN = 3  # without a tokenizer. Few texts, in any script, have more tokens than that makes


def estimate_tokens(text: str) -> int:
    """Return a text's tokens where the model's tokenizer is unknown."""
    return -(-len(text.encode(errors="replace")) // _BYTES_PER_TOKEN)


@dataclass
class TokenCounter:
    """Counts with a model's own tokenizer, which is loaded when it is first needed."""

    model: ResolvedModel
    settings: Fields  # the TOKENIZER_SETTINGS among the engine's
    pooling: EmbeddingConfig | None = None  # for a model that generates nothing
    chat_template: str | None = None

    @classmethod
    def of(
        cls, job: "Job", model: ResolvedModel, pooling: EmbeddingConfig | None = None, chat_template: str | None = None
    ) -> "TokenCounter":
        settings = {name: value for name, value in job.engine_settings.items() if name in TOKENIZER_SETTINGS}
        return cls(model, settings, pooling, chat_template)

    @functools.cached_property
    def prompts(self) -> PromptTokenizer:
        """The model's tokenizer, with the most tokens that the model reads as its `context`."""
        require("embedded", "transformers")
        from transformers import AutoProcessor, AutoTokenizer

        model = self.model
        own = self.settings.get("tokenizer")
        has_a_processor = model.reads_images and not own
        with refusing(f"Cannot load the tokenizer of {model.source}"):
            loaded = (AutoProcessor if has_a_processor else AutoTokenizer).from_pretrained(
                own or model.local_source(weights=False),
                revision=self.settings.get("tokenizer_revision") if own else model.commit,
                trust_remote_code=bool(self.settings.get("trust_remote_code")),
            )
        tokenizer = loaded.tokenizer if has_a_processor else loaded
        given = self.settings.get("max_model_len")
        context = given if isinstance(given, int) and given > 0 else model.with_defaults().context or DEFAULT_CONTEXT
        if self.pooling:
            context = PoolingTokenizer("", tokenizer, self.pooling, context).limit
        return PromptTokenizer(tokenizer, context, self.chat_template, loaded if has_a_processor else None)

    def in_text(self, text: str) -> int:
        return len(self.prompts.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def in_request(self, request: Request) -> int:
        """Return the tokens that the model reads, with those of its chat template or its own prompt."""
        prompts = self.prompts
        if not self.pooling:
            return len(prompts.tokenize(request, *prompts.render(request)))
        pooler = PoolingTokenizer("", prompts.tokenizer, self.pooling)
        [given] = request.inputs or []
        if isinstance(given, str):
            texts = pooler.embedding_input(given, request)
        else:
            texts = pooler.scoring_input(given, request.sampling)
        return len(prompts.tokenizer(*texts, verbose=False)["input_ids"])
