"""What a job asks of the hardware: its GPUs, and the engine_kwargs that change only speed or placement."""

import logging
import math
from collections.abc import Collection
from dataclasses import dataclass

from raybatch.datatypes import Fields
from raybatch.errors import Refused, suggest
from raybatch.job.fields import NO_MODEL, Job

log = logging.getLogger(__name__)

# These may be ignored by another engine, or changed at a resume.
SPEED_ONLY = frozenset(
    {
        # vLLM
        "async_scheduling",
        "attention_backend",
        "block_size",
        "compilation_config",
        "cpu_offload_gb",
        "disable_custom_all_reduce",
        "disable_log_stats",
        "distributed_executor_backend",
        "download_dir",
        "enable_chunked_prefill",
        "enable_expert_parallel",
        "enable_prefix_caching",
        "enforce_eager",
        "gpu_memory_utilization",
        "kv_cache_memory_bytes",
        "load_format",
        "max_cpu_loras",
        "max_lora_rank",
        "max_loras",
        "max_num_batched_tokens",
        "max_num_seqs",
        "model_loader_extra_config",
        "num_gpu_blocks_override",
        "pipeline_parallel_size",
        "scheduling_policy",
        "speculative_config",
        "swap_space",
        "tensor_parallel_size",
        # the embedded engine
        "attn_implementation",
        "device",
        # an endpoint
        "max_retries",
        "timeout",
    }
)
# vLLM's settings that scripts spell out, each with the value at which it asks for nothing.
_OFF: Fields = {
    **dict.fromkeys(("enable_lora", "enable_log_requests", "enable_prompt_embeds", "skip_tokenizer_init"), False),
    **dict.fromkeys(("kv_cache_dtype", "tokenizer_mode", "runner", "convert"), "auto"),
    "quantization": None,
    "data_parallel_size": 1,
}
# A longer context only lets in rows that had failed or were cut off, which is what --retry-failed is for.
FREE_AT_RESUME = SPEED_ONLY | {"max_model_len", "trust_remote_code", "hf_token"}
# Values of load_format that read the same weights. Others do not: dummy's are random, and bitsandbytes quantises.
_PLAIN_LOAD_FORMATS = (
    *("auto", "hf", "safetensors", "pt", "npcache", "fastsafetensors", "instanttensor", "tensorizer"),
    *("sharded_state", "runai_streamer", "runai_streamer_sharded"),
)


def changes_answers(name: str, value: object) -> bool:
    """True unless an engine's setting is known to change only its speed or its permissions."""
    if name == "load_format":
        return str(value).lower() not in _PLAIN_LOAD_FORMATS
    return name == "max_model_len" or name not in FREE_AT_RESUME


def active_settings(engine_kwargs: Fields) -> Fields:
    """Return the settings without those that are turned off, such as enable_lora=False."""
    return {name: value for name, value in engine_kwargs.items() if name not in _OFF or value != _OFF[name]}


def select_settings(engine: str, engine_kwargs: Fields, understood: Collection[str]) -> Fields:
    """Return the settings that this engine understands. Others are refused, unless they only tune another's speed."""
    foreign = [name for name in active_settings(engine_kwargs) if name not in understood]
    for name in foreign:
        if name not in SPEED_ONLY:
            raise Refused(f"The {engine} engine cannot honour the setting '{name}'.{suggest(name, understood)}")
    if foreign:
        log.warning("Ignored by the %s engine, as they only tune another's speed: %s.", engine, ", ".join(foreign))
    return {name: value for name, value in engine_kwargs.items() if name in understood}


def dtype_in(engine_kwargs: Fields) -> str:
    """Return the dtype among engine settings by its usual name, such as float16."""
    asked = str(engine_kwargs.get("dtype", "auto")).removeprefix("torch.")
    return {"half": "float16", "float": "float32"}.get(asked, asked)


def parallel_sizes(engine_kwargs: Fields) -> tuple[int, int, int]:
    """Return the sizes of tensor, pipeline and data parallelism."""
    sizes = {kind: engine_kwargs.get(f"{kind}_parallel_size", 1) for kind in ("tensor", "pipeline", "data")}
    for kind, size in sizes.items():
        if not (isinstance(size, int) and size >= 1):
            raise Refused(f"{kind}_parallel_size must be a whole number, 1 or more.")
    return sizes["tensor"], sizes["pipeline"], sizes["data"]


@dataclass(frozen=True)
class GpuDemand:
    """The replicas that a job needs, and the GPUs of each."""

    replicas: int
    gpus_each: float
    nodes_each: int = 1  # over which a replica's GPUs may spread

    def replicas_on(self, gpus_per_node: list[float]) -> float:
        """Return how many replicas such nodes can hold."""
        if not self.gpus_each:
            return math.inf if gpus_per_node else 0
        return sum(gpus // self.gpus_each for gpus in (gpus_per_node if self.nodes_each == 1 else [sum(gpus_per_node)]))

    @property
    def billed_units(self) -> float:
        """Return what a price for an hour applies to: the GPUs or, where there are none, the replicas."""
        return self.replicas * (self.gpus_each or 1)


def gpu_demand(job: Job, engine_kwargs: Fields, has_gpus: bool) -> GpuDemand:
    """Return a job's replicas and their GPUs. `engine_kwargs` are those that the engine takes."""
    if job.gpus_per_replica is not None:
        return GpuDemand(job.concurrency, job.gpus_per_replica)
    if job.endpoint or job.model == NO_MODEL or not has_gpus:
        return GpuDemand(job.concurrency, 0)
    tensor, pipeline, data = (1, 1, 1) if job.predictor else parallel_sizes(engine_kwargs)
    return GpuDemand(job.concurrency, tensor * pipeline * data, pipeline if data == 1 else 1)
