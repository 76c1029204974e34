"""Starts vLLM in a replica, with the variables and defaults that suit its device and its weights' source."""

import dataclasses
import os
import secrets
import shutil
import subprocess
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from typing import Any

import psutil

from raybatch import private_apis, storage
from raybatch.datatypes import Fields
from raybatch.engines.contract import EngineSettings
from raybatch.job.resources import dtype_in
from raybatch.models import ResolvedModel, weights
from raybatch.runtime import cluster, fork_server, gpu_info, packages

# Each of these would compile with nvcc at its first use, and has a stand-in that comes compiled or needs only Triton.
_WITHOUT_NVCC = ("VLLM_USE_DEEP_GEMM", "VLLM_ALLREDUCE_USE_FLASHINFER", "VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER")
_HOPPER = 9  # the compute capability of an H100
_BLACKWELL = 10  # and of a B200


def cpu_environment() -> dict[str, str]:
    """Return the variables for vLLM's CPU build.

    Its own binding leaves no core on a small machine, and it would give one worker a process of its own.
    """
    return {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"} | dict(os.environ)


def gpu_environment() -> dict[str, str]:
    """Return the variables that keep vLLM from compiling kernels with nvcc.

    Even where there is an nvcc, FlashInfer's sampler is not worth the minutes for which it compiles.
    """
    switched_off = ("VLLM_USE_FLASHINFER_SAMPLER", *(() if has_nvcc() else _WITHOUT_NVCC))
    return dict.fromkeys(switched_off, "0") | dict(os.environ)


def loading_threads() -> dict[str, str]:
    """Return the variables that let each GPU's worker load its weights on its share of the node's cores.

    Ray gives an actor one thread, which vLLM would take for the user's wish. Before 0.28 vLLM would keep any further
    threads while it answers, where they only take time from its scheduler.
    """
    is_the_users = "OMP_NUM_THREADS" in psutil.Process().environ()  # as the process began, before Ray set it
    if is_the_users or not packages.is_at_least("vllm", "0.28"):
        return {}
    return {"OMP_NUM_THREADS": str(cluster.cores_for_each_gpu())} | private_apis.VLLM_THREADS_ARE_FOR_LOADING


def gpu_defaults(model: ResolvedModel, engine_kwargs: Fields, only_triton: bool = False) -> Fields:
    """Return the engine settings that keep vLLM from FlashInfer's kernels, where there is no nvcc to compile them."""
    if has_nvcc():
        return {}
    defaults = {"gdn_prefill_backend": "triton"} if model.setting("linear_key_head_dim") else {}
    is_chosen = engine_kwargs.keys() & {"attention_backend", "attention_config"}
    if not is_chosen and (backend := _attention_backend(model, engine_kwargs, only_triton)):
        defaults["attention_backend"] = backend
    return defaults


def _attention_backend(model: ResolvedModel, engine_kwargs: Fields, only_triton: bool) -> str | None:
    """Return vLLM's next choice after FlashInfer, or None where FlashInfer is not its first."""
    generations = {int(gpu.capability) for gpu in gpu_info.visible()}
    if model.setting("kv_lora_rank"):  # latent attention has backends of its own
        if _BLACKWELL not in generations:
            return None
        if model.setting("index_topk"):  # sparse attention, which Triton's backend refuses
            return "FLASHMLA_SPARSE"
        return "TRITON_MLA" if only_triton else "CUTLASS_MLA"
    if str(engine_kwargs.get("kv_cache_dtype")).startswith("fp8"):  # which FlashAttention reads only on Hopper
        return "TRITON_ATTN" if generations - {_HOPPER} else None
    if _BLACKWELL not in generations or dtype_in(engine_kwargs) == "float32":
        return None
    return "TRITON_ATTN" if only_triton else "FLASH_ATTN"


def has_nvcc() -> bool:
    """True if nvcc is where FlashInfer and DeepGEMM look. They do not find the one that pip installs."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    return any(map(shutil.which, [f"{home}/bin/nvcc"] if home else ["nvcc", "/usr/local/cuda/bin/nvcc"]))


def source_of(model: ResolvedModel, engine_kwargs: Fields) -> str:
    """Return the path or URL that vLLM is to open. Workers on other nodes open the same one."""
    if uses_streamer(engine_kwargs):
        os.environ.update(streamer_environment(model))
        if model.is_remote_folder:
            return cluster.same_on_own_nodes(lambda: model.source)  # which gives each node its file of trusted CAs
    return fetch_to_every_node(model)


def fetch_to_every_node(model: ResolvedModel) -> str:
    """Fetch a model or an adapter to each of the replica's nodes, and return its path there."""
    is_fetched = model.is_remote_folder or (model.is_adapter and model.commit)
    return cluster.same_on_own_nodes(model.local_source) if is_fetched else model.local_source()


class EngineCoreLauncher:
    """Launches vLLM's engine core, whose imports take ten seconds and run beside those of the replica."""

    def __init__(self, engine_kwargs: Fields) -> None:
        # In an actor, vLLM's first start sets that variable. So after a failure, it has its own way.
        is_left_to_vllm = "numa_bind" in engine_kwargs or "VLLM_WORKER_MULTIPROC_METHOD" in os.environ
        self._context = None if is_left_to_vllm else fork_server.start(private_apis.VLLM_CORE_MODULE)

    @contextmanager
    def loading(self, meanwhile: Callable[[], object]) -> Iterator[None]:
        """Start vLLM in this block. `meanwhile` may run as the model loads, and may fail."""
        with ThreadPoolExecutor(1) as thread, ExitStack() as stack:
            if self._context:
                with suppress(ImportError, AttributeError):  # then another version of vLLM only starts more slowly
                    stack.enter_context(private_apis.vllm_core_from(self._context, partial(thread.submit, meanwhile)))
            yield


def start_async_engine(
    settings: EngineSettings, source: str, engine_kwargs: Fields, defaults: Fields, with_small_batches: bool
) -> Any:
    """Start vLLM's engine and return it. `defaults` hold where this vLLM knows them."""
    from vllm import AsyncEngineArgs, AsyncLLMEngine
    from vllm.config import PoolerConfig, StructuredOutputsConfig
    from vllm.usage.usage_lib import UsageContext

    known = {field.name for field in dataclasses.fields(AsyncEngineArgs)}
    # vLLM's default seed of 0 would give every replica and every resume the same samples.
    defaults = {"seed": secrets.randbits(31), "enable_log_requests": False} | defaults
    has_metrics = _wants_metrics(settings, engine_kwargs)
    defaults["disable_log_stats"] = not (has_metrics or settings.job.verbose)
    arguments = {name: value for name, value in defaults.items() if name in known} | engine_kwargs
    for name, kind in {"pooler_config": PoolerConfig, "structured_outputs_config": StructuredOutputsConfig}.items():
        if isinstance(arguments.get(name), dict):  # vLLM takes these two only as instances
            arguments[name] = kind(**arguments[name])
    # From its use vLLM chooses the batch sizes for the device. Told of none, it runs 128 requests on any GPU.
    use = UsageContext.OPENAI_API_SERVER if settings.is_serving else UsageContext.LLM_CLASS
    return AsyncLLMEngine.from_engine_args(
        AsyncEngineArgs(model=source, **arguments),
        usage_context=UsageContext.ENGINE_CONTEXT if with_small_batches else use,
        stat_loggers=[private_apis.vllm_metrics_for_ray()] if has_metrics else None,
    )


def _wants_metrics(settings: EngineSettings, engine_kwargs: Fields) -> bool:
    """True if the user asked for vLLM's metrics in Ray. Their logger records every token, whatever else is set."""
    if "disable_log_stats" in engine_kwargs:
        return not engine_kwargs["disable_log_stats"] and settings.ray_config.get("log_engine_metrics") is not False
    return bool(settings.ray_config.get("log_engine_metrics"))


@cache  # holds the pipe open
def end_children_with_this_process() -> subprocess.Popen[bytes]:
    """Have vLLM's processes end with this one. They would outlive a killed parent, and keep their GPUs.

    This process leads a group of its own. A shell in the group waits for the pipe to close, and then ends the group.
    """
    if os.getpgrp() != os.getpid():
        os.setpgrp()
    return subprocess.Popen(["sh", "-c", "trap '' TERM INT; read line; kill -KILL 0"], stdin=subprocess.PIPE)


_FORMATS = ("runai_streamer", "runai_streamer_sharded")
_LIMIT_VARIABLE = "RUNAI_STREAMER_MEMORY_LIMIT"
_COPIED_VARIABLE = "VLLM_RAY_EXTRA_ENV_VARS_TO_COPY"  # names the variables that workers on other nodes get
_USUAL_BUFFER_BYTES = 4 << 30


def uses_streamer(engine_kwargs: Fields) -> bool:
    """True if vLLM is to read the weights with Run:ai's model streamer, without a copy on disk."""
    return engine_kwargs.get("load_format") in _FORMATS


def streamer_buffer_bytes(largest_tensor_bytes: int) -> int:
    """Return the size of one GPU's buffer. The streamer's own is 40 GB, and it refuses one that a tensor exceeds."""
    return max(_USUAL_BUFFER_BYTES, largest_tensor_bytes)


def streamer_environment(model: ResolvedModel) -> dict[str, str]:
    """Return the variables that bound the streamer's memory, and point its own S3 client at the model's bucket."""
    wanted = {_LIMIT_VARIABLE: str(streamer_buffer_bytes(weights.largest_tensor_bytes(model)))}
    if bundle := os.environ.get("REQUESTS_CA_BUNDLE"):
        wanted["AWS_CA_BUNDLE"] = bundle
    if endpoint := storage.s3_endpoint(os.environ):
        # That client knows no connection's variable, and would take the bucket for a host.
        wanted |= {"AWS_ENDPOINT_URL": endpoint, "RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING": "0"}
    variables = {name: os.environ.get(name) or value for name, value in wanted.items()}
    if model.is_remote_folder and (region := storage.bucket_region(*storage.locate(model.source))):
        variables |= {"AWS_REGION": region, "AWS_DEFAULT_REGION": region}
    copied = {*variables, *os.environ.get(_COPIED_VARIABLE, "").split(",")} - {""}
    return variables | {_COPIED_VARIABLE: ",".join(sorted(copied))}
