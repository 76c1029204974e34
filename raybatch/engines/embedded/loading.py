"""A model on its device."""

import os
from typing import Any

import torch

from raybatch.engines.contract import Settings
from raybatch.errors import EngineFailed
from raybatch.job import resources
from raybatch.runtime import gpus
from raybatch.runtime.cluster import cores_for_one_of


class Loader:
    """Picks the replica's device and dtype, and loads a model and its tokenizer or processor."""

    def __init__(self, settings: Settings) -> None:
        chosen = settings.job.engine_settings
        self.device = chosen.get("device") or ("cuda" if torch.cuda.is_available() else "cpu")
        if "device" not in chosen and self.device == "cpu" and os.environ.get("CUDA_VISIBLE_DEVICES"):
            _refuse_unusable_gpu()
        dtype = resources.dtype_in(chosen)
        if self.device == "cpu":
            dtype = "float32" if dtype == "auto" else dtype
            torch.set_num_threads(cores_for_one_of(settings.job.most_replicas))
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
    if given := gpus.visible():
        problem = gpus.too_old(given) or f"torch cannot use the {given[0]}. Install a build of it for CUDA."
        raise EngineFailed(problem, is_final=True)
