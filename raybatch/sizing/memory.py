"""Estimates the memory that a model takes in an engine, from its config and the headers of its weight files."""

import math
import re
from dataclasses import dataclass

from raybatch.job.resources import dtype_in
from raybatch.models import Model
from raybatch.models.weights import bytes_of, tensors_of
from raybatch.records import Fields

GIB = 1 << 30
RESERVED_BYTES = 2 * GIB  # on each GPU, for activations and CUDA graphs
_CAST_ON_LOAD = ("F64", "F32", "F16", "BF16")
_NOT_LOADED = (".attn.bias", ".attn.masked_bias", ".inv_freq")  # buffers that old checkpoints hold


@dataclass(frozen=True)
class Footprint:
    """The memory of a model's weights and of its KV cache."""

    weight_bytes: int | None  # None without safetensors files
    kv_bytes_per_token: int | None
    heads: int
    kv_heads: int

    def bytes_on_each_gpu(self, tensor: int, pipeline: int, context: int) -> float:
        """Return the memory on each GPU, with room for one full context, without which vLLM does not start."""
        cache = (self.kv_bytes_per_token or 0) * context / min(tensor, self.kv_heads)  # a KV head is never split
        return ((self.weight_bytes or 0) / tensor + cache) / pipeline + RESERVED_BYTES

    def smallest_tensor_parallel_size(self, usable_bytes: float, pipeline: int, context: int) -> int | None:
        """Return the fewest GPUs over which the model can be split and fits, or None."""
        for size in range(1, self.heads + 1):
            is_valid = self.heads % size == 0 and 0 in (self.kv_heads % size, size % self.kv_heads)
            if is_valid and self.bytes_on_each_gpu(size, pipeline, context) <= usable_bytes:
                return size
        return None


def dtype_of(model: Model, engine_kwargs: Fields, on_gpu: bool) -> str:
    """Return the dtype in which an engine will load the model."""
    if (asked := dtype_in(engine_kwargs)) != "auto":
        return asked
    stored = model.setting("dtype", "torch_dtype")
    return "float32" if not on_gpu else stored if stored in ("float16", "bfloat16") else "bfloat16"


def footprint(model: Model, dtype: str, kv_cache_dtype: str = "auto") -> Footprint:
    width = bytes_of(dtype)
    tensors = {name: each for name, each in tensors_of(model).items() if not name.endswith(_NOT_LOADED)}
    has_embedding = any(re.search(r"(embed_tokens|wte|word_embeddings)\.weight$", name) for name in tensors)
    if has_embedding and model.setting("tie_word_embeddings"):
        tensors.pop("lm_head.weight", None)
    weights = sum(
        math.prod(shape) * (width if kind in _CAST_ON_LOAD else bytes_of(kind)) for kind, shape in tensors.values()
    )

    heads = model.attention_heads or 1
    kv_heads = (
        1
        if model.setting("multi_query")
        else model.setting("num_key_value_heads", "num_kv_heads", "n_kv_heads") or heads
    )
    head_size = model.setting("head_dim") or (model.setting("hidden_size", "n_embd", "dim") or 0) // heads
    values = 2 * kv_heads * head_size
    if rank := model.setting("kv_lora_rank"):  # latent attention keeps one vector for all heads
        kv_heads = 1
        values = rank + model.setting("qk_rope_head_dim")
    kinds = model.setting("layer_types") or [""] * (model.setting("num_hidden_layers", "n_layer", "n_layers") or 0)
    layers = sum(kind not in ("linear_attention", "mamba") for kind in kinds)
    cache_width = width if kv_cache_dtype == "auto" else bytes_of(kv_cache_dtype)
    return Footprint(weights or None, layers * values * cache_width or None, heads, kv_heads)
