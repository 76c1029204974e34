"""Estimates the hardware that a job needs: a model's GPU memory, and its workers' number, CPUs, memory and disk."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import SupportsFloat

from raybatch import models
from raybatch.datatypes import Fields
from raybatch.engines.vllm import startup
from raybatch.errors import Refused, describe
from raybatch.job.fields import NO_MODEL, Job
from raybatch.job.resources import dtype_in, gpu_demand, parallel_sizes
from raybatch.models import ResolvedModel, weights
from raybatch.models.weights import bytes_of, tensors_of
from raybatch.sizing.options import WorkerSpec, bytes_in

GIB = 1 << 30
RESERVED_BYTES = 2 * GIB  # on each GPU, for activations and CUDA graphs
_CAST_ON_LOAD = ("F64", "F32", "F16", "BF16")
_NOT_LOADED = (".attn.bias", ".attn.masked_bias", ".inv_freq")  # buffers that old checkpoints hold


@dataclass(frozen=True)
class ModelMemory:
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


def dtype_of(model: ResolvedModel, engine_kwargs: Fields, on_gpu: bool) -> str:
    """Return the dtype in which an engine will load the model."""
    if (asked := dtype_in(engine_kwargs)) != "auto":
        return asked
    stored = model.setting("dtype", "torch_dtype")
    return "float32" if not on_gpu else stored if stored in ("float16", "bfloat16") else "bfloat16"


def model_memory(model: ResolvedModel, dtype: str, kv_cache_dtype: str = "auto") -> ModelMemory:
    """Estimate the bytes of a model's weights, and of its KV cache for one token."""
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
    return ModelMemory(weights or None, layers * values * cache_width or None, heads, kv_heads)


CPU, MEMORY, DISK = "cpu", "memory", "ephemeral-storage"  # Kubernetes' names
RESOURCE_FIELDS = {CPU: "worker_cpus", MEMORY: "worker_memory", DISK: "worker_disk"}
HUB_CACHE, OWN_CACHE = "hub", "raybatch"  # where the hub's models are kept, and where a store's
Resources = dict[str, float]  # CPUs or bytes, by those names

_CPUS_FOR_A_PROCESS = 2  # vLLM wants a physical core for each, and a pod's CPU is usually half of one
_RAY_MEMORY = 4 * GIB  # Ray's own processes, and the tasks that read
_PROCESS_MEMORY = 2 * GIB  # one that has imported torch
_GPU_WORKER_MEMORY = 6 * GIB  # one that also holds CUDA's libraries, and compiles
SPARE_DISK = 10 * GIB  # logs, compiled kernels and adapters
_CONSEQUENCES = {
    CPU: "its GPUs may wait for them",
    MEMORY: "it may be killed",
    DISK: "it may be evicted",
}


@dataclass(frozen=True)
class ClusterLayout:
    """How many workers a cluster starts with and may grow to, and the GPUs of each."""

    workers: int
    max_workers: int
    gpus: int  # of each


@dataclass
class WorkerNeeds:
    """What one worker needs."""

    resources: Resources
    unknown_models: list[str] = field(default_factory=list)  # a line for each whose size could not be read

    def defaults(self, spec: WorkerSpec) -> Resources:
        """Return what a worker gets of each resource that the spec does not give."""
        least = resources_in(spec)
        left_open = [name for name, key in RESOURCE_FIELDS.items() if key not in spec.model_fields_set]
        return {name: max(self.resources[name], least.get(name, 0)) for name in left_open}

    def shortfalls(self, given: Mapping[str, float]) -> list[str]:
        """Return a line for each of these amounts that is too small."""
        return [
            f"A worker has {format_quantity(name, amount)} {name} "
            f"and needs about {format_quantity(name, self.resources[name])}, so "
            f"{_CONSEQUENCES[name]}. Raise --{RESOURCE_FIELDS[name].replace('_', '-')}."
            for name, amount in given.items()
            if 0 < amount < self.resources[name]
        ]


def format_quantity(name: str, amount: SupportsFloat) -> str:
    """Return an amount of a resource as Kubernetes writes it."""
    return f"{float(amount) / GIB:g}Gi" if name.endswith(("memory", "storage")) else f"{float(amount):g}"


def resources_in(spec: WorkerSpec) -> Resources:
    found: Resources = {CPU: spec.worker_cpus, MEMORY: bytes_in(spec.worker_memory)}
    return found | ({DISK: bytes_in(spec.worker_disk)} if spec.worker_disk else {})


def layout_of(steps: list[Job], spec: WorkerSpec, script_gpus: float = 0) -> ClusterLayout:
    """Return workers that hold the job, or each of its steps in turn. A script has no steps."""
    of_a_script = [(math.ceil(script_gpus), 1)]
    needs = [_groups_of_gpus(step, step.concurrency) for step in steps] or of_a_script
    gpus = max(tensor for tensor, _ in needs) if spec.worker_gpus is None else spec.worker_gpus
    workers = spec.workers or _workers_for(needs, gpus)
    for tensor, groups in needs:
        if tensor and (gpus or tensor > 1 or not steps) and workers * (gpus // tensor) < groups:
            raise Refused(
                f"The job needs {groups * tensor} GPU(s), {groups} x {tensor} on one node, "
                f"and its cluster would have {workers} worker(s) with {gpus} each."
            )
    at_most = [_groups_of_gpus(step, step.max_replicas) for step in steps] or of_a_script
    return ClusterLayout(workers, spec.workers or _workers_for(at_most, gpus), gpus)


def _workers_for(needs: list[tuple[int, int]], gpus: int) -> int:
    return max(math.ceil(groups / max(1, gpus // tensor if tensor else 1)) for tensor, groups in needs)


def _groups_of_gpus(job: Job, replicas: int) -> tuple[int, int]:
    """Return how many GPUs must share a node, and how many such groups there are."""
    demand = gpu_demand(job, job.engine_settings, has_gpus=True)
    on_a_node = demand.gpus_each / demand.nodes_each
    sharing_a_gpu = max(1, int(1 / on_a_node)) if on_a_node else replicas
    return math.ceil(on_a_node), math.ceil(replicas * demand.nodes_each / sharing_a_gpu)


def needs_of(
    steps: list[Job], spec: WorkerSpec, layout: ClusterLayout, on_volumes: Collection[str] = ()
) -> WorkerNeeds:
    """Return a worker's needs. Steps take turns at its CPUs and memory, but all their models stay on its disk.

    `on_volumes` names the caches that are not on that disk.
    """
    needs = WorkerNeeds({})
    with_a_model = [step for step in steps if not (step.endpoint or step.model == NO_MODEL)]
    # A script may well run vLLM on its GPUs.
    uses = [_vllm_usage(layout.gpus, cores=1) if layout.gpus and not steps else (0, 0)]
    copies: dict[str, int] = {}
    for step in with_a_model:
        try:
            size = _size_of(step, on_volumes)
        except Exception as error:  # the pods may have keys, or a way to the hub, that this machine lacks
            needs.unknown_models.append(
                f"The size of {step.model} cannot be read from here ({describe(error, 120).rstrip('.')}). "
                "If it is large, give --worker-disk and --worker-memory."
            )
            size = _ModelSize()
        uses.append(_replica_usage(step, size, layout))
        copies[step.model] = max(size.copied_bytes, copies.get(step.model, 0))
    object_store = bytes_in(spec.shared_memory) / 2
    memory = _RAY_MEMORY + object_store + max(memory for _, memory in uses)
    disk = SPARE_DISK + sum(copies.values())
    needs.resources = {CPU: max(cpus for cpus, _ in uses), MEMORY: _whole_gib(memory), DISK: _whole_gib(disk)}
    return needs


def _whole_gib(size: float) -> int:
    return math.ceil(size / GIB) * GIB


@dataclass(frozen=True)
class _ModelSize:
    """The bytes of a model that count towards a worker's memory and disk."""

    stored_bytes: int = 0
    copied_bytes: int = 0  # to a worker's own disk
    largest_tensor_bytes: int = 0  # of a streamed model


def _size_of(job: Job, on_volumes: Collection[str]) -> _ModelSize:
    if not job.model:
        return _ModelSize()
    model, stored = models.stored_size(job.model, job.model_revision, is_own=bool(job.predictor))
    is_streamed = startup.uses_streamer(job.engine_settings)
    if model.commit:
        is_copied = HUB_CACHE not in on_volumes and "download_dir" not in job.engine_settings
    else:
        is_copied = OWN_CACHE not in on_volumes and model.is_remote_folder and not is_streamed
    return _ModelSize(stored, stored if is_copied else 0, weights.largest_tensor_bytes(model) if is_streamed else 0)


def _replica_usage(job: Job, size: _ModelSize, layout: ClusterLayout) -> tuple[int, float]:
    """Return the CPUs and the memory of the job's replicas on one worker."""
    settings = job.engine_settings
    demand = gpu_demand(job, settings, has_gpus=bool(layout.gpus))
    gpus = demand.gpus_each / demand.nodes_each
    if gpus and layout.gpus:
        replicas = min(int(layout.gpus / gpus), job.max_replicas * demand.nodes_each)
    else:
        replicas = math.ceil(job.max_replicas / layout.max_workers)
    if not gpus or job.predictor or job.gpus_per_replica is not None or job.engine == "transformers":
        # Such a replica loads all the weights into its own memory, and on a CPU widens them to float32.
        return replicas, replicas * (_PROCESS_MEMORY + size.stored_bytes * (1 if gpus else 2))
    cpus, memory = _vllm_usage(int(gpus), cores=parallel_sizes(settings)[2])
    memory += gpus * float(settings.get("cpu_offload_gb") or 0) * GIB
    if startup.uses_streamer(settings):  # vLLM copies each tensor out of the buffer
        memory += gpus * (startup.streamer_buffer_bytes(size.largest_tensor_bytes) + size.largest_tensor_bytes)
    return replicas * cpus, replicas * memory


def _vllm_usage(gpus: int, cores: int) -> tuple[int, float]:
    """Return the CPUs and the memory of one replica: its actor, its engine cores, and a worker for each GPU."""
    others = 1 + cores + (1 if cores > 1 else 0)  # several cores also have a coordinator
    return _CPUS_FOR_A_PROCESS * (others + gpus), others * _PROCESS_MEMORY + gpus * _GPU_WORKER_MEMORY
