"""vLLM in a replica, through its own asynchronous engine. A subclass does one kind of request."""

import asyncio
import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

from raybatch import upstream
from raybatch.engines.contract import Settings
from raybatch.engines.vllm import start
from raybatch.errors import EngineFailed, JobFailed, RowError, describe
from raybatch.records import Fields
from raybatch.runtime import gpus
from raybatch.runtime.cluster import cores_for_one_of

_Made = TypeVar("_Made")


class VllmEngine:
    _has_failed_to_start = False  # in this process. The next try has small batches, which need less memory
    _needs_whole_prompts = False  # likewise learnt from a failure

    def __init__(self, settings: Settings, engine_kwargs: Fields, cpu_workers: int) -> None:
        if cpu_workers:
            os.environ.update(start.cpu_environment(), OMP_NUM_THREADS=str(cores_for_one_of(cpu_workers)))  # Ray sets 1
        else:
            os.environ.update(start.gpu_environment())
        defaults = {} if cpu_workers else start.gpu_defaults(settings.model, engine_kwargs)
        defaults |= {"enable_chunked_prefill": False} if self._needs_whole_prompts else {}
        start.end_children_with_this_process()
        core = start.Core(engine_kwargs)
        source = start.source_of(settings.model, engine_kwargs)
        self._log = start.Log()
        try:
            defaults |= self._before_start(settings, engine_kwargs)
            with core.loading(partial(self._while_loading, settings, source, engine_kwargs)):
                self._engine = start.started(settings, source, engine_kwargs, defaults, self._has_failed_to_start)
        except JobFailed:
            raise
        except Exception as error:
            logged, own = self._log.errors(), [describe(error)]
            VllmEngine._has_failed_to_start |= upstream.FORKED_TOO_LATE not in "".join(logged)
            if not cpu_workers and (problem := gpus.too_old(gpus.visible())):
                raise EngineFailed(problem, is_final=True) from error
            raise EngineFailed(start.with_remedy(own + logged if "root cause" in own[0] else logged + own)) from error
        config = self._engine.vllm_config
        self._context: int = config.model_config.max_model_len
        self._tokenizing = ThreadPoolExecutor(1)  # one thread keeps the requests in order
        schedulers = config.parallel_config.pipeline_parallel_size * engine_kwargs.get("data_parallel_size", 1)
        self.places: int = config.scheduler_config.max_num_seqs * schedulers
        if (pending := settings.ray_config.get("max_pending_requests")) is None:  # a long queue slows vLLM down
            pending = math.ceil(1.1 * self.places)
        self.capacity: int = pending if pending > 0 else 1 << 20

    def _before_start(self, settings: Settings, engine_kwargs: Fields) -> Fields:
        """More defaults for the engine."""
        return {}

    def _while_loading(self, settings: Settings, source: str, engine_kwargs: Fields) -> None:
        """What would otherwise hold up the first request."""

    async def _with_the_tokenizer(self, work: Callable[..., _Made], *arguments: object) -> _Made:
        return await asyncio.get_running_loop().run_in_executor(self._tokenizing, work, *arguments)

    @contextmanager
    def _blaming(self, what: str = "vLLM rejected the request") -> Iterator[None]:
        """An error is the row's, unless the engine has died."""
        try:
            yield
        except Exception as error:
            if self._engine.errored:
                causes = self._log.errors() or [describe(error)]
                VllmEngine._needs_whole_prompts |= any(upstream.SPLIT_SEEDED_PROMPT in each for each in causes)
                raise EngineFailed(start.with_remedy(causes[-1:])) from error
            if isinstance(error, EngineFailed):
                raise
            raise RowError(f"{what}: {describe(error.__cause__ or error)}") from None

    async def close(self) -> None:
        self._engine.shutdown()
