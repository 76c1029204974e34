"""Finds a LoRA adapter, as peft saves it, and checks that it fits its base model."""

import os
import re
from collections import defaultdict
from contextlib import suppress
from functools import cached_property

from raybatch import models, storage
from raybatch.errors import Refused, describe
from raybatch.models import ResolvedModel, weights

_LORA_WEIGHT = re.compile(r"(?<=\.)(\d+)\.(.+)\.lora_([AB])\.weight$")  # the layer, the module, and which half
_WEIGHT = re.compile(r"(?:^|(?<=\.))(\d+)\.(.+)\.(q?weight|weight_packed)$")
_MISTRALS_OWN_NAME = "attention.wq"  # of a layout whose names no adapter has
_UNPACKED = ("F32", "F16", "BF16")


def rank_of(adapter: ResolvedModel) -> int:
    """Return the largest rank among an adapter's layers."""
    return int(max([adapter.config["r"], *(adapter.config.get("rank_pattern") or {}).values()]))


class AdapterResolver:
    """Finds adapters for one model. A relative path starts in `folder` or, failing that, in the current one."""

    def __init__(self, base: ResolvedModel, folder: str = "") -> None:
        self._base = base
        self._folder = folder

    def find(self, name: str, commit: str | None = None) -> ResolvedModel:
        """Return the adapter of this name, checked against the base model.

        Raises Refused for a bad adapter. Any other exception is an outage, which says nothing of the adapter.
        """
        beside = os.path.join(self._folder, name)
        source = beside if "://" not in beside and os.path.exists(beside) else name
        try:
            if models.is_folder(source):
                adapter = models.resolve_folder(source, is_adapter=True)
            else:
                adapter = models.resolve_on_hub(source, commit, is_adapter=True)
            if adapter.config.get("peft_type") != "LORA" or rank_of(adapter) < 1:
                raise Refused("it is not a LoRA adapter.")
            tensors = weights.tensors_in(adapter.local_source() if adapter.commit else adapter.source)
            self._check_fit(tensors, bool(adapter.config.get("fan_in_fan_out")) or self._base.is_a("GPT2LMHeadModel"))
        except Exception as error:
            if _is_an_outage(error):
                raise
            raise Refused(f"Cannot use the adapter {name:.300}: {describe(error, 300)}") from None
        return adapter

    @cached_property
    def _layers(self) -> dict[str, dict[str, list[list[int]]]]:
        """The shapes of the base model's weights, by module and layer.

        Checkpoints differ in what comes before the layer in a weight's name, so that is left out.
        """
        found: dict[str, dict[str, list[list[int]]]] = defaultdict(lambda: defaultdict(list))
        with suppress(Refused):  # then the engine is the first to know
            for name, (kind, shape) in weights.tensors_of(self._base).items():
                if match := _WEIGHT.search(name):
                    is_plain = kind in _UNPACKED and len(shape) == 2 and name.endswith(".weight")
                    found[match[2]][match[1]].append(shape if is_plain else [])  # quantised ones say nothing
        return {} if _MISTRALS_OWN_NAME in found else found

    def _check_fit(self, tensors: weights.Tensors, is_transposed: bool) -> None:
        """Refuse an adapter of another model. vLLM skips a layer that the model lacks, and may die of a wrong shape."""
        halves = [(match, shape) for name, (_, shape) in tensors.items() if (match := _LORA_WEIGHT.search(name))]
        halves = [each for each in halves if "experts" not in each[0][2]]  # which have several layouts
        known = [(match, shape) for match, shape in halves if match[2] in self._layers and len(shape) == 2]
        misfits = [match.string for match, _ in halves] if self._layers and not known else []
        for match, shape in known:
            layer, module, half = match.groups()
            axis = int(half == "A")  # of the inputs
            widths = [
                each[axis ^ is_transposed] if each else shape[axis] for each in self._layers[module].get(layer, ())
            ]
            misfits += [] if shape[axis] in widths else [match.string]
        if misfits:
            raise Refused(f"it was made for another model than {self._base.source} (see {misfits[0]}).")


def _is_an_outage(error: Exception) -> bool:
    is_of_a_download = type(error).__module__.startswith(("http", "requests", "urllib3"))
    return models.is_hub_unreachable(error) or is_of_a_download or isinstance(error, storage.Outage)
