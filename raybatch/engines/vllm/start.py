"""Starting vLLM in a replica's process, and saying why it did not start."""

import dataclasses
import os
import re
import secrets
import shutil
import subprocess
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from raybatch import storage, upstream
from raybatch.engines.contract import Settings
from raybatch.models import Model
from raybatch.records import Fields
from raybatch.runtime import cluster, forking, gpus

STREAMED_FORMATS = ("runai_streamer", "runai_streamer_sharded")
# Each of these would compile with nvcc at its first use, and has a stand-in that comes compiled or needs only Triton.
_WITHOUT_NVCC = ("VLLM_USE_DEEP_GEMM", "VLLM_ALLREDUCE_USE_FLASHINFER", "VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER")
_LESS_MEMORY = "Use a larger tensor_parallel_size, a larger GPU or a quantised model"
# What vLLM, torch or Triton says, and the same with its remedy.
_REMEDIES = {
    r"Free memory on device \S* ?\(([\d.]+)/([\d.]+) GiB\)": (
        r"Only \1 of the GPU's \2 GiB are free. End what else uses it, or lower gpu_memory_utilization."
    ),
    r"estimated maximum model length is (\d+)": (
        r"Beside the model, the memory holds a context of only \1 tokens. Set max_model_len in engine_kwargs to "
        r"at most that, or use a larger tensor_parallel_size."
    ),
    r"No available memory for the cache blocks": f"The model leaves no memory for its cache. {_LESS_MEMORY}.",
    r"CUDA out of memory|OutOfMemoryError": f"The GPU's memory ran out. {_LESS_MEMORY}, or lower max_num_seqs.",
    r"driver on your system is too old|driver version is insufficient|unsupported toolchain": (
        "The NVIDIA driver is too old for this build of vLLM. One for CUDA 13 needs driver 580 or later: update it."
    ),
    r"no kernel image is available": "The GPU is too old for this build of vLLM. Use a T4 or a newer one.",
    r"Bfloat16 is only supported on GPUs": "The GPU is too old for bfloat16. Set dtype to float16 in engine_kwargs.",
    r"Failed to find C compiler|Python\.h: No such file": (
        "Triton needs a C compiler and Python's headers. Install gcc and python3-dev, or use deploy/Containerfile."
    ),
    r"Could not find nvcc|nvcc: not found": (
        "A kernel of this model has to be compiled with nvcc. Install the CUDA toolkit, and set CUDA_HOME."
    ),
    r"cannot import name '(\w+)' from 'transformers": (
        r"This vLLM needs \1, which this transformers lacks. Install an older one: for vLLM 0.26, 'transformers<5.17'."
    ),
}


def cpu_environment() -> dict[str, str]:
    """vLLM's own binding leaves no core on a small machine, and it would give one worker a process of its own."""
    return {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"} | dict(os.environ)


def gpu_environment() -> dict[str, str]:
    """Even where there is an nvcc, FlashInfer's sampler is not worth the minutes for which it compiles."""
    switched_off = ("VLLM_USE_FLASHINFER_SAMPLER", *(() if has_nvcc() else _WITHOUT_NVCC))
    return dict.fromkeys(switched_off, "0") | dict(os.environ)


def gpu_defaults(model: Model, engine_kwargs: Fields) -> Fields:
    """Where vLLM would choose FlashInfer's attention, which needs nvcc too."""
    if has_nvcc():
        return {}
    defaults = {"gdn_prefill_backend": "triton"} if model.setting("linear_key_head_dim") else {}
    generations = {int(gpu.capability) for gpu in gpus.visible()}
    has_fp8_cache = str(engine_kwargs.get("kv_cache_dtype")).startswith("fp8")
    is_chosen = engine_kwargs.keys() & {"attention_backend", "attention_config"}
    if (10 in generations or (has_fp8_cache and generations - {9})) and not is_chosen:
        defaults["attention_backend"] = "TRITON_MLA" if model.setting("kv_lora_rank") else "TRITON_ATTN"
    return defaults


def has_nvcc() -> bool:
    """Where FlashInfer and DeepGEMM look for it. They do not find the one that pip installs."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    return any(map(shutil.which, [f"{home}/bin/nvcc"] if home else ["nvcc", "/usr/local/cuda/bin/nvcc"]))


def source_of(model: Model, engine_kwargs: Fields) -> str:
    """What vLLM is to open. Workers on other nodes open the same path."""
    if model.is_remote_folder and engine_kwargs.get("load_format") in STREAMED_FORMATS:
        os.environ.update(streamer_environment())
        return cluster.same_on_own_nodes(lambda: model.source)  # which gives each node its file of trusted CAs
    return on_every_node(model)


def streamer_environment() -> dict[str, str]:
    """The streamer has an S3 client of its own, which knows no connection's variable, and takes a bucket for a host."""
    wanted = {"AWS_CA_BUNDLE": os.environ.get("REQUESTS_CA_BUNDLE")}
    if endpoint := storage.s3_endpoint(os.environ):
        wanted |= {"AWS_ENDPOINT_URL": endpoint, "RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING": "0"}
    wanted["VLLM_RAY_EXTRA_ENV_VARS_TO_COPY"] = ",".join(wanted)  # for workers on other nodes
    return {name: value for name, value in wanted.items() if value and not os.environ.get(name)}


def on_every_node(model: Model) -> str:
    is_fetched = model.is_remote_folder or (model.is_adapter and model.commit)
    return cluster.same_on_own_nodes(model.local_source) if is_fetched else model.local_source()


class Core:
    """vLLM's process for the model. Its imports take ten seconds, and run beside those of the replica."""

    def __init__(self, engine_kwargs: Fields) -> None:
        # In an actor, vLLM's first start sets that variable. So after a failure, it has its own way.
        is_left_to_vllm = "numa_bind" in engine_kwargs or "VLLM_WORKER_MULTIPROC_METHOD" in os.environ
        self._context = None if is_left_to_vllm else forking.importing_meanwhile(upstream.VLLM_CORE_MODULE)

    @contextmanager
    def loading(self, meanwhile: Callable[[], object]) -> Iterator[None]:
        """Start vLLM in this block. `meanwhile` may run as the model loads, and may fail."""
        with ThreadPoolExecutor(1) as thread, ExitStack() as stack:
            if self._context:
                with suppress(ImportError, AttributeError):  # then another version of vLLM only starts more slowly
                    stack.enter_context(upstream.vllm_core_from(self._context, partial(thread.submit, meanwhile)))
            yield


def started(settings: Settings, source: str, engine_kwargs: Fields, defaults: Fields, with_small_batches: bool) -> Any:
    """`defaults` hold where this vLLM knows them."""
    from vllm import AsyncEngineArgs, AsyncLLMEngine
    from vllm.config import PoolerConfig, StructuredOutputsConfig
    from vllm.usage.usage_lib import UsageContext

    known = {field.name for field in dataclasses.fields(AsyncEngineArgs)}
    # vLLM's default seed of 0 would give every replica and every resume the same samples.
    defaults = {"seed": secrets.randbits(31), "enable_log_requests": False} | defaults
    has_metrics = settings.ray_config.get("log_engine_metrics", True) and upstream.collects_metrics()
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
        stat_loggers=[upstream.vllm_metrics_for_ray()] if has_metrics else None,
    )


@cache  # holds the pipe open
def end_children_with_this_process() -> subprocess.Popen[bytes]:
    """vLLM's processes outlive a killed parent, and keep their GPUs.

    This process leads a group of its own. A shell in the group waits for the pipe to close, and then ends the group.
    """
    if os.getpgrp() != os.getpid():
        os.setpgrp()
    return subprocess.Popen(["sh", "-c", "trap '' TERM INT; read line; kill -KILL 0"], stdin=subprocess.PIPE)


class Log:
    """vLLM's own processes only print why they died, to the log that they share with this one."""

    def __init__(self) -> None:
        files = (Path(f"/proc/self/fd/{descriptor}") for descriptor in (1, 2))
        self._starts = {file: file.stat().st_size for file in files if file.is_file()}

    def errors(self) -> list[str]:
        """Since this was made."""
        found = []
        for path, start in self._starts.items():
            with path.open("rb") as file:
                file.seek(max(start, path.stat().st_size - 200_000))
                found += errors_in(file.read().decode(errors="replace"))
        return found


def errors_in(log: str) -> list[str]:
    found = re.findall(r"\b([\w.]*(?:Error|Exception): .+)", log)
    return [line for line in found if "root cause" not in line and "EngineDeadError" not in line]


def with_remedy(causes: list[str]) -> str:
    """The last of them, or a plain line for the last that is known."""
    for cause in reversed(causes):
        for sign, remedy in _REMEDIES.items():
            if found := re.search(sign, cause):
                return found.expand(remedy)
    return causes[-1]
