"""Sequences that share each step of the model. Unlike in generate(), they join and leave one by one."""

import inspect
from functools import partial
from typing import Any

import torch
from torch.nn.functional import pad
from transformers import DynamicLayer

from raybatch.engines.embedded.adapters import MixedAdapters
from raybatch.engines.embedded.sequence import Sequence
from raybatch.records import Row


class Passes:
    """A model's forward passes over rows that are padded on the left."""

    def __init__(self, model: Any, adapters: MixedAdapters | None, has_images: bool) -> None:
        self._model = model
        self._adapters = adapters
        self._has_images = has_images
        # transformers is renaming this argument, and a model with its own code may have either name.
        self._cache_name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"

    def run(
        self, ids: torch.Tensor, mask: torch.Tensor, cache: Any, adapters: list[str], images: Row, kept: int = 1
    ) -> tuple[torch.Tensor, Any]:
        """Return the logits of the last `kept` tokens, and the cache."""
        inputs = {name: value.to(ids.device) for name, value in images.items()}
        inputs |= {"input_ids": ids, "attention_mask": mask, self._cache_name: cache}
        if not self._has_images:  # for which some models count positions in a way of their own
            inputs["position_ids"] = (mask.cumsum(-1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        forward = partial(self._adapters.forward, adapters) if self._adapters else self._model
        output = forward(**inputs, use_cache=True, logits_to_keep=kept)
        return output.logits[:, -kept:], getattr(output, self._cache_name)


def padded_prompts(prompts: list[list[int]], device: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the prompts' tokens, padded on the left, and their attention mask."""
    longest = max(map(len, prompts))
    ids = [[0] * (longest - len(each)) + each for each in prompts]
    mask = [[0] * (longest - len(each)) + [1] * len(each) for each in prompts]
    return torch.tensor(ids, device=device), torch.tensor(mask, device=device)


def is_plain(cache: Any) -> bool:
    """True if a KV cache holds just each token's keys and values, and so can be padded, cut and joined."""
    return all(type(layer) is DynamicLayer for layer in getattr(cache, "layers", [None]))


class Batch:
    """Sequences that share each step of the model. Unlike in generate(), they join and leave one by one.

    Making one prefills the prompts, and picks each first token.
    """

    def __init__(self, model: Any, sequences: list[Sequence], adapters: MixedAdapters | None = None) -> None:
        self._passes = Passes(model, adapters, bool(sequences[0].image_inputs))
        self.sequences = sequences
        self._cache: Any = None
        self._ids, self._mask = padded_prompts([each.prompt for each in sequences], model.device)
        self.step(sequences[0].image_inputs)

    def _tensor(self, values: list[Any]) -> torch.Tensor:
        return torch.tensor(values, device=self._mask.device)

    @property
    def is_plain(self) -> bool:
        return is_plain(self._cache)

    def step(self, images: Row | None = None) -> None:
        """Run one forward pass, pick each sequence's next token, and drop the sequences that have ended."""
        names = [each.adapter for each in self.sequences]
        logits, self._cache = self._passes.run(self._ids, self._mask, self._cache, names, images or {})
        logits = logits[:, -1].float().cpu()
        tokens = [each.step(row) for each, row in zip(self.sequences, logits, strict=True)]
        unfinished = [index for index, token in enumerate(tokens) if token is not None]
        self.sequences = [self.sequences[index] for index in unfinished]
        if not unfinished:
            return
        if len(unfinished) < len(tokens):
            self._keep_rows(self._tensor(unfinished))
        self._ids = self._tensor([[tokens[index]] for index in unfinished])
        self._mask = pad(self._mask, (0, 1), value=1)

    def _keep_rows(self, rows: torch.Tensor) -> None:
        self._mask = self._mask[rows]
        if self.is_plain and (unused := int(self._mask.any(0).int().argmax())):
            self._mask = self._mask[:, unused:]
            for layer in self._cache.layers:
                layer.keys, layer.values = layer.keys[:, :, unused:], layer.values[:, :, unused:]
        self._cache.reorder_cache(rows)

    def merge(self, others: "list[Batch]") -> None:
        """Take over the sequences and the KV caches of other batches."""
        batches = [self, *others]
        self.sequences = [each for batch in batches for each in batch.sequences]
        self._ids = torch.cat([batch._ids for batch in batches])
        self._mask = _concatenate_padded([batch._mask for batch in batches], axis=1)
        for layers in zip(*(batch._cache.layers for batch in batches), strict=True):
            layers[0].keys = _concatenate_padded([layer.keys for layer in layers], axis=2)
            layers[0].values = _concatenate_padded([layer.values for layer in layers], axis=2)


def _concatenate_padded(tensors: list[torch.Tensor], axis: int) -> torch.Tensor:
    """Return the rows of all, with zeros before those that are shorter along the axis of tokens."""
    shape = list(max(tensors, key=lambda each: each.shape[axis]).shape)
    whole = tensors[0].new_zeros([sum(map(len, tensors)), *shape[1:]])
    for rows, each in zip(whole.split(list(map(len, tensors))), tensors, strict=True):
        rows.narrow(axis, shape[axis] - each.shape[axis], each.shape[axis]).copy_(each)
    return whole
