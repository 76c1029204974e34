"""What an embedding model's own files say about its use, and the token ids of texts for it."""

import logging
from dataclasses import dataclass, field
from typing import Any

from raybatch.engines.prompts import refuse_endless, token_ids
from raybatch.errors import RowError
from raybatch.models import Model
from raybatch.records import Row
from raybatch.request import sampling

log = logging.getLogger(__name__)

_POOLINGS = {"cls_token": "cls", "mean_tokens": "mean", "lasttoken": "last"}
_PROMPT_NAMES = {"query": ("query",), "passage": ("passage", "document", "corpus")}


@dataclass(frozen=True)
class Usage:
    pooling: str = "mean"
    normalises: bool = False
    size: int | None = None
    max_tokens: int | None = None
    prompts: dict[str | None, str] = field(default_factory=dict)  # by input_type
    lower_case: bool = False
    beyond_pooling: str | None = None  # a step that only sentence-transformers takes


def usage_of(model: Model, pooling: str | None) -> Usage:
    """Reads the files of sentence-transformers. `pooling` overrides the model's own."""
    modules = {each["type"].rpartition(".")[2]: each["path"] for each in model.read_json("modules.json") or ()}
    size = model.setting("hidden_size", "dim", "n_embd", "d_model")
    if "Pooling" not in modules:
        if not pooling:
            pooling = "last" if model.is_a("ForCausalLM") else "mean"
            log.warning("%s names no pooling, so it is '%s'. --pooling chooses another.", model.source, pooling)
        return Usage(pooling, size=size)
    config = model.read_json(f"{modules['Pooling']}/config.json") or {}
    modes = config.get("pooling_mode") or [name[13:] for name, on in config.items() if "_mode_" in name and on]
    modes = [pooling] if pooling else [modes] if isinstance(modes, str) else modes
    size = (
        model.read_json(f"{modules['Dense']}/config.json")["out_features"] if "Dense" in modules else size * len(modes)
    )
    extras = model.read_json("config_sentence_transformers.json") or {}
    named = extras.get("prompts") or {}
    prompts: dict[str | None, str] = {None: named.get(extras.get("default_prompt_name"), "")}
    for kind, names in _PROMPT_NAMES.items():
        prompts[kind] = next((named[name] for name in names if named.get(name)), prompts[None])
    reading = model.read_json("sentence_bert_config.json") or {}
    others = [f"{name} layer" for name in modules if name not in ("Transformer", "Pooling", "Normalize")]
    if config.get("include_prompt") is False and any(prompts.values()):
        others.append("pooling without its prompt")
    return Usage(
        pooling="+".join(_POOLINGS.get(mode, mode) for mode in modes),
        normalises="Normalize" in modules,
        size=size,
        max_tokens=reading.get("max_seq_length"),
        prompts=prompts,
        lower_case=bool(reading.get("do_lower_case")),
        beyond_pooling=next(iter(others), None),
    )


class Texts:
    """For models that read a text whole. It is cut to fit only where the request says so."""

    def __init__(self, engine: str, tokenizer: Any, usage: Usage, *limits: int | None) -> None:
        self._engine, self.tokenizer, self._usage = engine, tokenizer, usage
        self.limit = min(filter(None, (usage.max_tokens, tokenizer.model_max_length, *limits)))

    def prompt_for(self, options: Row) -> str:
        return self._usage.prompts.get(options.get("input_type"), "")

    def encode(self, text: str, options: Row) -> list[int]:
        sampling.check_names(self._engine, options, ("truncate", "input_type", "dimensions"))
        if options.get("dimensions", self._usage.size) != self._usage.size:
            raise RowError(f"dimensions cannot be honoured: this model's vectors have {self._usage.size}.")
        text = self.prompt_for(options) + text
        text = text.lower() if self._usage.lower_case else text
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
