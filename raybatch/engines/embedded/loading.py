"""Loads a model onto its device with transformers, and its LoRA adapters with peft."""

import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from raybatch.engines.contract import EngineSettings
from raybatch.engines.lora_adapters import AdapterFetcher
from raybatch.errors import EngineFailed, RowError, describe
from raybatch.job import resources
from raybatch.runtime import gpu_info
from raybatch.runtime.cluster import cores_for_one_of


class ModelLoader:
    """Picks the replica's device and dtype, and loads a model and its tokenizer or processor."""

    def __init__(self, settings: EngineSettings) -> None:
        chosen = settings.job.engine_settings
        self.device = chosen.get("device") or ("cuda" if torch.cuda.is_available() else "cpu")
        if "device" not in chosen and self.device == "cpu" and os.environ.get("CUDA_VISIBLE_DEVICES"):
            _refuse_unusable_gpu()
        dtype = resources.dtype_in(chosen)
        if self.device == "cpu":
            dtype = "float32" if dtype == "auto" else dtype
            torch.set_num_threads(cores_for_one_of(settings.job.max_replicas))
        self.source = settings.model.local_source()
        self.hub_kwargs = {
            "revision": settings.model.commit,
            "trust_remote_code": bool(chosen.get("trust_remote_code")),
        }
        self.model_kwargs = {"dtype": dtype, "attn_implementation": chosen.get("attn_implementation")}
        self.context = chosen.get("max_model_len") or settings.model.with_defaults().context

    def load_preprocessor(self, kind: Any) -> Any:
        """Load the model's tokenizer or processor with this Auto class of transformers."""
        return kind.from_pretrained(self.source, **self.hub_kwargs)

    def load_model(self, kind: Any) -> Any:
        """Load the model onto the device with this Auto class of transformers."""
        return kind.from_pretrained(self.source, **self.hub_kwargs, **self.model_kwargs).to(self.device).eval()


def _refuse_unusable_gpu() -> None:
    """Raise EngineFailed if the replica has a GPU that torch cannot use.

    torch only warns of that, and the job would pay for the GPU while running on the CPU.
    """
    if given := gpu_info.visible():
        problem = gpu_info.too_old_message(given) or f"torch cannot use the {given[0]}. Install a build of it for CUDA."
        raise EngineFailed(problem, is_final=True)


NO_ADAPTER = "__base__"  # peft's word
_MAX_UNUSED_ADAPTERS = 16


def merge_adapter(model: Any, folder: str) -> Any:
    """Return the model with an adapter merged into its weights."""
    from peft import PeftModel

    return PeftModel.from_pretrained(model, folder).merge_and_unload()


class MultiLoraModel:
    """Runs a batch whose rows have different LoRA adapters. One thread steps the model, and others load into it."""

    def __init__(self, model: Any, fetcher: AdapterFetcher) -> None:
        self._model = model
        self._fetcher = fetcher
        self._peft: Any = None
        self._users: Counter[str] = Counter()  # by peft's name for an adapter
        self._lock = threading.Lock()

    def forward(self, adapters: list[str], **inputs: object) -> Any:
        """Run a forward pass in which each row has its own adapter."""
        with self._lock:
            return self._peft(adapter_names=adapters, **inputs) if self._peft else self._model(**inputs)

    def acquire(self, name: str) -> str:
        """Load an adapter, and return peft's name for it. It stays loaded until it is released."""
        number, folder = self._fetcher.fetch(name)
        with self._lock:
            if (key := f"adapter{number}") not in self._users:
                with self._as_row_error(name):
                    self._load(key, folder)
            self._users[key] += 1
            for unused in [each for each, users in self._users.items() if not users][:-_MAX_UNUSED_ADAPTERS]:
                self._peft.delete_adapter(unused)
                del self._users[unused]
        return key

    def release(self, key: str) -> None:
        """Give back an acquired adapter, so that it may be unloaded."""
        if key != NO_ADAPTER:
            self._users[key] -= 1

    def _load(self, key: str, folder: str) -> None:
        from peft import PeftConfig, get_peft_model

        config = PeftConfig.from_pretrained(folder)
        if config.use_dora or config.modules_to_save or config.bias != "none":
            raise RowError("with DoRA, a bias or modules_to_save it can only be the whole job's, as --lora.")
        if self._peft is None:
            self._peft = get_peft_model(self._model, config, key)
        self._peft.load_adapter(folder, key)
        self._peft.eval()

    @contextmanager
    def _as_row_error(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if "CUDA" in str(error):
                raise
            raise RowError(f"Cannot use the adapter {name:.300}: {describe(error, 300)}") from None
