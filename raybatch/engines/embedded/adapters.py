"""LoRA adapters on the embedded engine, through peft. Rows with different ones share a batch."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from raybatch.engines.adapters import NamedAdapters
from raybatch.errors import RowError, describe

NO_ADAPTER = "__base__"  # peft's word
_MAX_UNUSED_ADAPTERS = 16


def merged(model: Any, folder: str) -> Any:
    """Return the model with an adapter merged into its weights."""
    from peft import PeftModel

    return PeftModel.from_pretrained(model, folder).merge_and_unload()


class MixedAdapters:
    """Runs a batch whose rows have different LoRA adapters. One thread steps the model, and others load into it."""

    def __init__(self, model: Any, fetcher: NamedAdapters) -> None:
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
