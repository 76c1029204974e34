"""What an embedding model's own files say about its use."""

import logging
from dataclasses import dataclass, field

from raybatch.models import Model

log = logging.getLogger(__name__)

_POOLINGS = {"cls_token": "cls", "mean_tokens": "mean", "lasttoken": "last"}
_PROMPT_NAMES = {"query": ("query",), "passage": ("passage", "document", "corpus")}


@dataclass(frozen=True)
class EmbeddingConfig:
    pooling: str = "mean"
    normalises: bool = False
    size: int | None = None
    max_tokens: int | None = None
    prompts: dict[str | None, str] = field(default_factory=dict)  # by input_type
    lower_case: bool = False
    beyond_pooling: str | None = None  # a step that only sentence-transformers takes


def embedding_config(model: Model, pooling: str | None) -> EmbeddingConfig:
    """Reads the files of sentence-transformers. `pooling` overrides the model's own."""
    modules = {each["type"].rpartition(".")[2]: each["path"] for each in model.read_json("modules.json") or ()}
    size = model.setting("hidden_size", "dim", "n_embd", "d_model")
    if "Pooling" not in modules:
        if not pooling:
            pooling = "last" if model.is_a("ForCausalLM") else "mean"
            log.warning("%s names no pooling, so it is '%s'. --pooling chooses another.", model.source, pooling)
        return EmbeddingConfig(pooling, size=size)
    config = model.read_json(f"{modules['Pooling']}/config.json") or {}
    modes = config.get("pooling_mode") or [name[13:] for name, on in config.items() if "_mode_" in name and on]
    modes = [pooling] if pooling else [modes] if isinstance(modes, str) else modes
    dense = model.read_json(f"{modules['Dense']}/config.json") if "Dense" in modules else None
    size = dense["out_features"] if dense else size * len(modes)
    extras = model.read_json("config_sentence_transformers.json") or {}
    named = extras.get("prompts") or {}
    prompts: dict[str | None, str] = {None: named.get(extras.get("default_prompt_name"), "")}
    for kind, names in _PROMPT_NAMES.items():
        prompts[kind] = next((named[name] for name in names if named.get(name)), prompts[None])
    reading = model.read_json("sentence_bert_config.json") or {}
    others = [f"{name} layer" for name in modules if name not in ("Transformer", "Pooling", "Normalize")]
    if config.get("include_prompt") is False and any(prompts.values()):
        others.append("pooling without its prompt")
    return EmbeddingConfig(
        pooling="+".join(_POOLINGS.get(mode, mode) for mode in modes),
        normalises="Normalize" in modules,
        size=size,
        max_tokens=reading.get("max_seq_length"),
        prompts=prompts,
        lower_case=bool(reading.get("do_lower_case")),
        beyond_pooling=next(iter(others), None),
    )
