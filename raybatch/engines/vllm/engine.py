"""vLLM in a replica, through its own asynchronous engine. A subclass does one kind of request."""

import asyncio
import math
import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import ClassVar, TypeVar

from raybatch.engines.contract import Settings
from raybatch.engines.vllm import failures, start
from raybatch.errors import EngineFailed, JobFailed, RowError, describe
from raybatch.records import Fields
from raybatch.runtime import gpus
from raybatch.runtime.cluster import cores_for_one_of
from raybatch.runtime.console import notice

_Result = TypeVar("_Result")
_BATCH_SIZES = {"max_num_seqs", "max_num_batched_tokens"}


class VllmEngine:
    """Starts vLLM's asynchronous engine in a replica. A subclass answers one kind of request."""

    _past_errors: ClassVar[list[str]] = []  # of this process's engines, which the next start avoids where it can

    def __init__(self, settings: Settings, engine_kwargs: Fields, cpu_workers: int) -> None:
        if cpu_workers:
            os.environ.update(start.cpu_environment(), OMP_NUM_THREADS=str(cores_for_one_of(cpu_workers)))  # Ray sets 1
            defaults = {"enable_chunked_prefill": False} if self._has_failed_with(failures.SPLIT_SEEDED_PROMPT) else {}
        else:
            os.environ.update(start.gpu_environment() | start.loading_threads())
            defaults = start.gpu_defaults(
                settings.model, engine_kwargs, self._has_failed_with(failures.BACKEND_REFUSED)
            )
        with_small_batches = self._has_failed_with(failures.OUT_OF_MEMORY)
        start.end_children_with_this_process()
        core = start.Core(engine_kwargs)
        source = start.source_of(settings.model, engine_kwargs)
        self._log = failures.Log()
        try:
            defaults |= self._before_start(settings, engine_kwargs)
            with core.loading(partial(self._while_loading, settings, source, engine_kwargs)):
                self._engine = start.started(settings, source, engine_kwargs, defaults, with_small_batches)
        except JobFailed:
            raise
        except Exception as error:
            logged = self._log.errors()
            own = [describe(error)]
            self._past_errors.extend(logged + own)
            if not cpu_workers and (problem := gpus.too_old(gpus.visible())):
                raise EngineFailed(problem, is_final=True) from error
            causes = own + logged if "root cause" in own[0] else logged + own
            raise EngineFailed(failures.with_remedy(causes)) from error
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
        self.places: int = config.scheduler_config.max_num_seqs * schedulers
        if (pending := settings.ray_config.get("max_pending_requests")) is None:  # a long queue slows vLLM down
            pending = math.ceil(1.1 * self.places)
        self.capacity: int = pending if pending > 0 else 1 << 20

    def _has_failed_with(self, error: re.Pattern[str]) -> bool:
        return any(map(error.search, self._past_errors))

    def _before_start(self, settings: Settings, engine_kwargs: Fields) -> Fields:
        """Return more defaults for the engine."""
        return {}

    def _while_loading(self, settings: Settings, source: str, engine_kwargs: Fields) -> None:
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
                raise EngineFailed(failures.with_remedy(causes[-1:])) from error
            if isinstance(error, EngineFailed):
                raise
            raise RowError(f"{what}: {describe(error.__cause__ or error)}") from None

    async def close(self) -> None:
        self._engine.shutdown()
