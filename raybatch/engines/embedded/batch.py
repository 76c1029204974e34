"""Sequences that share each step of the model. Unlike in generate(), they join and leave one by one."""

import inspect
from functools import partial
from typing import Any

import torch
from torch.nn.functional import pad
from transformers import DynamicLayer

from raybatch.engines.embedded.adapters import MixedAdapters
from raybatch.engines.embedded.sequence import Sequence


class Batch:
    """Padded on the left. Making one reads the prompts and picks each first token."""

    def __init__(self, model: Any, sequences: list[Sequence], adapters: MixedAdapters | None = None) -> None:
        self._model, self.sequences, self._adapters = model, sequences, adapters
        # transformers is renaming this argument, and a model with its own code may have either name.
        self._cache_name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        self._cache: Any = None
        longest = max(each.length for each in sequences)
        self._ids = self._tensor([[0] * (longest - each.length) + each.prompt for each in sequences])
        self._mask = self._tensor([[0] * (longest - each.length) + [1] * each.length for each in sequences])
        self._has_images = bool(sequences[0].image_inputs)
        self.step(**{name: value.to(model.device) for name, value in sequences[0].image_inputs.items()})

    def _tensor(self, values: list[Any]) -> torch.Tensor:
        return torch.tensor(values, device=self._model.device)

    @property
    def is_plain(self) -> bool:
        """Whether the cache holds just each token's keys and values, and so can be padded, cut and joined."""
        return all(type(layer) is DynamicLayer for layer in getattr(self._cache, "layers", [None]))

    def step(self, **inputs: object) -> None:
        inputs |= {"input_ids": self._ids, "attention_mask": self._mask, self._cache_name: self._cache}
        if not self._has_images:  # for which some models count positions in a way of their own
            inputs["position_ids"] = (self._mask.cumsum(-1) - 1).clamp(min=0)[:, -self._ids.shape[1] :]
        names = [each.adapter for each in self.sequences] if self._adapters else []
        forward = partial(self._adapters.forward, names) if self._adapters else self._model
        output = forward(**inputs, use_cache=True, logits_to_keep=1)
        self._cache = getattr(output, self._cache_name)
        logits = output.logits[:, -1].float().cpu()
        tokens = [each.step(row) for each, row in zip(self.sequences, logits, strict=True)]
        going = [index for index, token in enumerate(tokens) if token is not None]
        self.sequences = [self.sequences[index] for index in going]
        if not going:
            return
        if len(going) < len(tokens):
            self._keep(self._tensor(going))
        self._ids = self._tensor([[tokens[index]] for index in going])
        self._mask = pad(self._mask, (0, 1), value=1)

    def _keep(self, rows: torch.Tensor) -> None:
        self._mask = self._mask[rows]
        if self.is_plain and (unused := int(self._mask.any(0).int().argmax())):
            self._mask = self._mask[:, unused:]
            for layer in self._cache.layers:
                layer.keys, layer.values = layer.keys[:, :, unused:], layer.values[:, :, unused:]
        self._cache.reorder_cache(rows)

    def absorb(self, others: "list[Batch]") -> None:
        batches = [self, *others]
        self.sequences = [each for batch in batches for each in batch.sequences]
        self._ids = torch.cat([batch._ids for batch in batches])
        self._mask = _stacked([batch._mask for batch in batches], axis=1)
        for layers in zip(*(batch._cache.layers for batch in batches), strict=True):
            layers[0].keys = _stacked([layer.keys for layer in layers], axis=2)
            layers[0].values = _stacked([layer.values for layer in layers], axis=2)


def _stacked(tensors: list[torch.Tensor], axis: int) -> torch.Tensor:
    """The rows of all, with zeros before those that are shorter along the axis of tokens."""
    shape = list(max(tensors, key=lambda each: each.shape[axis]).shape)
    whole = tensors[0].new_zeros([sum(map(len, tensors)), *shape[1:]])
    for rows, each in zip(whole.split(list(map(len, tensors))), tensors, strict=True):
        rows.narrow(axis, shape[axis] - each.shape[axis], each.shape[axis]).copy_(each)
    return whole
