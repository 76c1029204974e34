"""vLLM in a replica, through its own asynchronous engine."""

import asyncio
import math
import os
import re
import secrets
import subprocess
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from raybatch import upstream
from raybatch.engines.contract import OnText, Settings
from raybatch.engines.prompts import Prompts, Texts
from raybatch.errors import RowError, describe
from raybatch.models.embedding import EmbeddingConfig
from raybatch.records import Answer, Fields, Request, Result, Row
from raybatch.request import constraints, images, messages, sampling, tool_calls
from raybatch.runtime.cluster import cores_for_one_of

_STREAMED_FORMATS = ("runai_streamer", "runai_streamer_sharded")


def cpu_environment() -> dict[str, str]:
    """vLLM's own binding leaves no core on a small machine, and it would give one worker a process of its own."""
    return {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"} | dict(os.environ)


class VllmEngine:
    _has_failed_to_start = False  # in this process. The next try has small batches, which need less memory
    _needs_whole_prompts = False  # likewise learnt from a failure

    def __init__(
        self, settings: Settings, engine_kwargs: Fields, cpu_workers: int, embedding: EmbeddingConfig | None
    ) -> None:
        if cpu_workers:
            os.environ.update(cpu_environment(), OMP_NUM_THREADS=str(cores_for_one_of(cpu_workers)))  # Ray sets 1
        if self._needs_whole_prompts:
            engine_kwargs = {"enable_chunked_prefill": False} | engine_kwargs
        _end_children_with_this_process()
        try:
            self._engine = _started(settings, engine_kwargs, self._has_failed_to_start)
        except RuntimeError as error:
            VllmEngine._has_failed_to_start = True
            raise RuntimeError(_root_cause() or str(error)) from error
        config, tokenizer = self._engine.vllm_config, self._engine.get_tokenizer()
        context = config.model_config.max_model_len
        processor = _processor(settings) if settings.model.reads_images and not embedding else None
        self._prompts = Prompts(tokenizer, context, settings.chat_template, processor)
        self._texts = Texts("vllm", tokenizer, embedding, context) if embedding else None
        self._tokenizing = ThreadPoolExecutor(1)  # one thread keeps the requests in order
        if (pending := settings.ray_config.get("max_pending_requests")) is None:  # a long queue slows vLLM down
            running = config.scheduler_config.max_num_seqs * config.parallel_config.pipeline_parallel_size
            pending = math.ceil(1.1 * running)
        self.capacity = pending if pending > 0 else 1 << 20
        if processor:
            self.capacity = min(self.capacity, 2 * settings.job.batch_size)  # a waiting image takes megabytes

    async def answer(self, request: Request, on_text: OnText | None = None) -> Result:
        if self._texts:
            return await self._embed(self._texts, request)
        params = sampling_params(tool_calls.sampling_for(request), is_streamed=bool(on_text))
        ids = await self._tokenized(self._prompts.encode, request)
        slots = messages.image_slots(request.messages)
        pictures = [await asyncio.to_thread(images.load, slot["url"]) for slot in slots]
        outputs: dict[int, Any] = {}
        shown: Counter[int] = Counter()
        with self._blaming():
            prompt = {"type": "token", "prompt_token_ids": ids}
            if pictures:
                given = {"prompt_token_ids": ids, "multi_modal_data": {"image": pictures}}
                [prompt] = await self._engine.renderer.render_cmpl_async([given])
            async for final in self._engine.generate(prompt, params, uuid.uuid4().hex):
                for each in final.outputs:
                    outputs[each.index] = each
                    if on_text and len(each.text) > shown[each.index]:
                        on_text(each.index, each.text[shown[each.index] :])
                        shown[each.index] = len(each.text)
        if any(each.finish_reason in ("abort", "error") for each in outputs.values()):
            raise RuntimeError("vLLM gave up a request")
        answers = [tool_calls.extract(_answer(outputs[index], params.logprobs), request) for index in sorted(outputs)]
        generated = sum(len(each.token_ids) for each in outputs.values())
        return Result(answers, len(final.prompt_token_ids), generated, final.num_cached_tokens or 0)

    async def _embed(self, texts: Texts, request: Request) -> Result:
        from vllm import PoolingParams

        async def vector(ids: list[int]) -> Any:
            prompt, params = {"type": "token", "prompt_token_ids": ids}, PoolingParams(task="embed")
            with self._blaming():
                outputs = [output async for output in self._engine.encode(prompt, params, uuid.uuid4().hex)]
            return outputs[-1].outputs.data.float().numpy()

        encoded = [await self._tokenized(texts.encode, text, request.sampling) for text in request.inputs or ()]
        return Result([], sum(map(len, encoded)), None, embeddings=await asyncio.gather(*map(vector, encoded)))

    async def _tokenized(self, encode: Callable[..., list[int]], *arguments: object) -> list[int]:
        return await asyncio.get_running_loop().run_in_executor(self._tokenizing, encode, *arguments)

    @contextmanager
    def _blaming(self) -> Iterator[None]:
        """An error is the row's, unless the engine has died."""
        try:
            yield
        except Exception as error:
            if self._engine.errored:
                cause = _root_cause() or describe(error)
                VllmEngine._needs_whole_prompts |= upstream.SPLIT_SEEDED_PROMPT in cause
                raise RuntimeError(cause) from error
            raise RowError(f"vLLM rejected the request: {describe(error.__cause__ or error)}") from None

    async def close(self) -> None:
        self._engine.shutdown()


def _started(settings: Settings, engine_kwargs: Fields, with_small_batches: bool) -> Any:
    from vllm import AsyncEngineArgs, AsyncLLMEngine
    from vllm.config import PoolerConfig, StructuredOutputsConfig
    from vllm.usage.usage_lib import UsageContext

    # vLLM's default seed of 0 would give every replica and every resume the same samples.
    arguments: Fields = {"seed": secrets.randbits(31), "enable_log_requests": False} | engine_kwargs
    for name, kind in {"pooler_config": PoolerConfig, "structured_outputs_config": StructuredOutputsConfig}.items():
        if isinstance(arguments.get(name), dict):  # vLLM takes these two only as instances
            arguments[name] = kind(**arguments[name])
    model = settings.model
    is_streamed = model.is_remote_folder and arguments.get("load_format") in _STREAMED_FORMATS
    # From its use vLLM chooses the batch sizes for the device. Told of none, it runs 128 requests on any GPU.
    use = UsageContext.OPENAI_API_SERVER if settings.is_serving else UsageContext.LLM_CLASS
    return AsyncLLMEngine.from_engine_args(
        AsyncEngineArgs(model=model.source if is_streamed else model.local_source(), **arguments),
        usage_context=UsageContext.ENGINE_CONTEXT if with_small_batches else use,
        stat_loggers=[upstream.vllm_metrics_for_ray()] if settings.ray_config.get("log_engine_metrics", True) else None,
    )


def _processor(settings: Settings) -> Any:
    from transformers import AutoProcessor

    model, trusted = settings.model, bool(settings.job.engine_kwargs.get("trust_remote_code"))
    return AutoProcessor.from_pretrained(model.local_source(False), revision=model.commit, trust_remote_code=trusted)


def sampling_params(params: Row, is_streamed: bool = False) -> Any:
    import msgspec
    from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

    hidden = ("output_kind", "flat_logprobs", "detokenize")
    understood = [name for name in SamplingParams.__struct_fields__ if name[0] != "_" and name not in hidden]
    sampling.check_names("vllm", params, understood)
    try:
        if "structured_outputs" in params:
            constraint = constraints.for_decoding(params["structured_outputs"])
            params = params | {"structured_outputs": StructuredOutputsParams(**constraint)}
        # The engine's process decodes these by type, and one that it cannot decode would end it.
        for name, value in params.items():
            try:
                msgspec.convert(value, SamplingParams.__annotations__[name])
            except msgspec.ValidationError as error:
                raise RowError(f"{name}: {error}") from None
        kind = RequestOutputKind.CUMULATIVE if is_streamed else RequestOutputKind.FINAL_ONLY
        return SamplingParams(**params, output_kind=kind)
    except Exception as error:
        raise RowError(f"vLLM rejected the sampling settings: {describe(error)}") from None


def _answer(output: Any, top: int | None) -> Answer:
    def entry(found: Any) -> Row:
        return {"token": found.decoded_token, "logprob": found.logprob}

    logprobs = None
    if top is not None:
        logprobs = []
        for token, step in zip(output.token_ids, output.logprobs, strict=True):
            likeliest = sorted(step.values(), key=lambda each: -each.logprob)[:top]
            logprobs.append(entry(step[token]) | {"top_logprobs": list(map(entry, likeliest))})
    return Answer(output.text, output.finish_reason, list(output.token_ids), logprobs)


@cache  # holds the pipe open
def _end_children_with_this_process() -> subprocess.Popen[bytes]:
    """vLLM's processes outlive a killed parent, and keep their GPUs.

    This process leads a group of its own. A shell in the group waits for the pipe to close, and then ends the group.
    """
    if os.getpgrp() != os.getpid():
        os.setpgrp()
    return subprocess.Popen(["sh", "-c", "trap '' TERM INT; read line; kill -KILL 0"], stdin=subprocess.PIPE)


def _root_cause() -> str | None:
    """vLLM's own processes only print why they died, to the log that they share with this one."""
    found = []
    for descriptor in (1, 2):
        log = Path(f"/proc/self/fd/{descriptor}")
        if log.is_file():
            with log.open("rb") as file:
                file.seek(max(0, log.stat().st_size - 200_000))
                found += re.findall(r"\b([\w.]*(?:Error|Exception): .+)", file.read().decode(errors="replace"))
    causes = [line for line in found if "root cause" not in line and "EngineDeadError" not in line]
    return causes[-1] if causes else None
