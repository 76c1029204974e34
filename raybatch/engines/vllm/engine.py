"""Runs vLLM's asynchronous engine in a replica, and explains its failures with their remedies."""

import asyncio
import math
import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import ClassVar, TypeVar

from raybatch.datatypes import Fields
from raybatch.engines.contract import EngineSettings
from raybatch.engines.vllm import startup
from raybatch.errors import EngineFailed, JobFailed, RowError, describe
from raybatch.runtime import gpu_info
from raybatch.runtime.cluster import cores_for_one_of
from raybatch.runtime.console import notice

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
    r"exceeds available Mamba cache blocks \((\d+)\)": (
        r"Beside the model, the memory holds the state of only \1 requests. Set max_num_seqs in engine_kwargs to "
        r"at most that."
    ),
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
# A smaller batch may cure these. It cannot free memory that another process holds, so that error is not among them.
OUT_OF_MEMORY = re.compile(
    r"out of memory|OutOfMemoryError|No available memory for the cache blocks|estimated maximum model length"
    r"|exceeds available Mamba cache blocks"
)
BACKEND_REFUSED = re.compile(r"Selected backend \S+ is not valid")
# What vLLM's CPU build dies with when it spreads the prompt of a seeded request over two steps.
SPLIT_SEEDED_PROMPT = re.compile("CPU Generator does not use offset")


class ErrorLog:
    """Reads errors from the replica's log, where vLLM's own processes print why they died."""

    def __init__(self) -> None:
        files = (Path(f"/proc/self/fd/{descriptor}") for descriptor in (1, 2))
        self._starts = {file: file.stat().st_size for file in files if file.is_file()}

    def errors(self) -> list[str]:
        """Return the errors that were logged since this reader was made."""
        found = []
        for path, start in self._starts.items():
            with path.open("rb") as file:
                file.seek(max(start, path.stat().st_size - 200_000))
                found += errors_in(file.read().decode(errors="replace"))
        return found


def errors_in(log: str) -> list[str]:
    """Return the lines of a log that name an exception, apart from those that only point at another."""
    found = re.findall(r"\b([\w.]*(?:Error|Exception): .+)", log)
    return [line for line in found if "root cause" not in line and "EngineDeadError" not in line]


def with_remedy(causes: list[str]) -> str:
    """Return a plain line with a remedy for the last cause that is known, or else the last cause itself."""
    for cause in reversed(causes):
        for sign, remedy in _REMEDIES.items():
            if found := re.search(sign, cause):
                return found.expand(remedy)
    return causes[-1]


_Result = TypeVar("_Result")
_BATCH_SIZES = {"max_num_seqs", "max_num_batched_tokens"}


class VllmEngine:
    """Starts vLLM's asynchronous engine in a replica. A subclass answers one kind of request."""

    _past_errors: ClassVar[list[str]] = []  # of this process's engines, which the next start avoids where it can

    def __init__(self, settings: EngineSettings, engine_kwargs: Fields, cpu_workers: int) -> None:
        if cpu_workers:
            os.environ.update(
                startup.cpu_environment(), OMP_NUM_THREADS=str(cores_for_one_of(cpu_workers))
            )  # Ray sets 1
            defaults = {}
            if self._has_failed_with(SPLIT_SEEDED_PROMPT):
                defaults = {"enable_chunked_prefill": False}
                if "max_num_batched_tokens" not in settings.job.engine_settings:  # a batch must now hold any prompt
                    engine_kwargs = engine_kwargs | {"max_num_batched_tokens": None}
        else:
            os.environ.update(startup.gpu_environment() | startup.loading_threads())
            defaults = startup.gpu_defaults(settings.model, engine_kwargs, self._has_failed_with(BACKEND_REFUSED))
        with_small_batches = self._has_failed_with(OUT_OF_MEMORY)
        startup.end_children_with_this_process()
        core = startup.EngineCoreLauncher(engine_kwargs)
        source = startup.source_of(settings.model, engine_kwargs)
        self._log = ErrorLog()
        try:
            defaults |= self._before_start(settings, engine_kwargs)
            with core.loading(partial(self._while_loading, settings, source, engine_kwargs)):
                self._engine = startup.start_async_engine(settings, source, engine_kwargs, defaults, with_small_batches)
        except JobFailed:
            raise
        except Exception as error:
            logged = self._log.errors()
            own = [describe(error)]
            self._past_errors.extend(logged + own)
            if not cpu_workers and (problem := gpu_info.too_old_message(gpu_info.visible())):
                raise EngineFailed(problem, is_final=True) from error
            causes = own + logged if "root cause" in own[0] else logged + own
            raise EngineFailed(with_remedy(causes)) from error
        config = self._engine.vllm_config
        if with_small_batches and not engine_kwargs.keys() >= _BATCH_SIZES:
            notice.warning(
                "vLLM ran out of memory, so a replica now runs smaller batches: at most %d requests and %d tokens. "
                "To choose their size, set max_num_seqs and max_num_batched_tokens in engine_kwargs.",
                config.scheduler_config.max_num_seqs,
                config.scheduler_config.max_num_batched_tokens,
            )
        self._context: int = config.model_config.max_model_len
        self._tokenizer_thread = ThreadPoolExecutor(1)  # one thread keeps the requests in order
        schedulers = config.parallel_config.pipeline_parallel_size * engine_kwargs.get("data_parallel_size", 1)
        self.slots: int = config.scheduler_config.max_num_seqs * schedulers
        if (pending := settings.ray_config.get("max_pending_requests")) is None:  # a long queue slows vLLM down
            pending = math.ceil(1.1 * self.slots)
        self.capacity: int = pending if pending > 0 else 1 << 20

    def _has_failed_with(self, error: re.Pattern[str]) -> bool:
        return any(map(error.search, self._past_errors))

    def _before_start(self, settings: EngineSettings, engine_kwargs: Fields) -> Fields:
        """Return more defaults for the engine."""
        return {}

    def _while_loading(self, settings: EngineSettings, source: str, engine_kwargs: Fields) -> None:
        """Do, while the model loads, what would otherwise hold up the first request."""

    async def _in_tokenizer_thread(self, work: Callable[..., _Result], *arguments: object) -> _Result:
        return await asyncio.get_running_loop().run_in_executor(self._tokenizer_thread, work, *arguments)

    @contextmanager
    def _classifying_errors(self, what: str = "vLLM rejected the request") -> Iterator[None]:
        """Turn an error in this block into a RowError or, if the engine has died, into EngineFailed."""
        try:
            yield
        except Exception as error:
            if self._engine.errored:
                causes = self._log.errors() or [describe(error)]
                self._past_errors.extend(set(causes).difference(self._past_errors))  # each open request comes here
                raise EngineFailed(with_remedy(causes[-1:])) from error
            if isinstance(error, EngineFailed):
                raise
            raise RowError(f"{what}: {describe(error.__cause__ or error)}") from None

    async def close(self) -> None:
        self._engine.shutdown()
