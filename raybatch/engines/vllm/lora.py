"""LoRA adapters on vLLM: which it can take, and the settings that they need."""

from typing import Any

from raybatch import private_apis
from raybatch.datatypes import Fields
from raybatch.engines.contract import EngineSettings
from raybatch.errors import Refused, describe
from raybatch.models import ResolvedModel
from raybatch.models.adapters import rank_of

_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # that vLLM has room for
_RANK_FOR_UNKNOWN_ADAPTERS = 64
_DEFAULT_MAX_LORAS = 4  # in one batch. Each takes GPU memory, and rows come grouped by their adapter
_UNSUPPORTED = {
    "use_dora": "DoRA",
    "bias": "a trained bias",
    **{name: name for name in ("modules_to_save", "trainable_token_indices", "alpha_pattern", "rank_pattern")},
}


def engine_kwargs_for(settings: EngineSettings, given: Fields) -> Fields:
    """Return vLLM's LoRA settings for a job, and refuse a job's adapter that vLLM would not take."""
    job = settings.job
    adapters = settings.adapters
    if not (job.lora or job.lora_column):
        return {}
    ranks = [rank for each in adapters.values() if (rank := rank_of(each)) <= _RANKS[-1]]
    may_be_others = job.lora_column and (not adapters or job.preprocess or job.hooks)
    needed = max(*ranks, 1, _RANK_FOR_UNKNOWN_ADAPTERS if may_be_others else 1)
    rank = given.get("max_lora_rank") or max_lora_rank_for(needed)
    if job.lora:
        check_adapter(adapters[job.lora], rank)
    max_loras = given.get("max_loras") or (
        _DEFAULT_MAX_LORAS if may_be_others else min(_DEFAULT_MAX_LORAS, len(adapters))
    )
    extension = f"{__name__}.{LoraWorkerExtension.__name__}"
    return {"enable_lora": True, "max_lora_rank": rank, "max_loras": max_loras, "worker_extension_cls": extension}


def max_lora_rank_for(rank: int) -> int:
    """Return the smallest max_lora_rank that holds this rank."""
    return next((each for each in _RANKS if each >= rank), _RANKS[-1])


def check_adapter(adapter: ResolvedModel, max_rank: int) -> None:
    """Refuse an adapter that has a feature which vLLM lacks, or too high a rank."""
    config = adapter.config
    rank = rank_of(adapter)
    config = config | {"bias": config.get("bias", "none") != "none"}
    features = [name for key, name in _UNSUPPORTED.items() if config.get(key)]
    if features:
        problem = f"vLLM cannot honour {features[0]}. Merge it into its model, or use --engine transformers."
    elif rank > max_rank:
        problem = (
            f"its rank is {rank}, and max_lora_rank is {max_rank}. In engine_kwargs, that can be up to {_RANKS[-1]}."
        )
    else:
        return
    raise Refused(f"Cannot use the adapter {adapter.source}: {problem}")


def request_for(number: int, folder: str) -> Any:
    """Return vLLM's LoRARequest for the adapter in this folder."""
    return private_apis.from_vllm("LoRARequest")(str(number), number, folder)


class LoraWorkerExtension:
    """An extension of vLLM's workers that tries to load an adapter.

    It returns its error. Were several workers to raise, vLLM would take their errors for answers to later calls.
    """

    def try_adapter(self: Any, number: int, folder: str) -> str | None:
        """Load an adapter, and return what went wrong or None."""
        try:
            self.add_lora(request_for(number, folder))
        except Exception as error:
            self.remove_lora(number)
            return describe(error, 300)
        return None
