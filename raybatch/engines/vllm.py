"""vLLM, started and placed by Ray Data LLM's engine stage."""

import asyncio
import dataclasses
import os
import re
import secrets
import subprocess
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

from raybatch import upstream
from raybatch.cluster import Demand
from raybatch.engines import constraints, embedding, images, messages, options, sampling, tool_calls
from raybatch.engines.contract import EngineSpec, OnText, Settings, cores_for_one_of
from raybatch.engines.prompts import Prompts
from raybatch.errors import Refused, RowError, describe
from raybatch.extras import require
from raybatch.records import Answer, Request, Result, Row

_STREAMED_FORMATS = ("runai_streamer", "runai_streamer_sharded")
CPU_DEFAULTS = {"dtype": "float32", "enforce_eager": True, "max_num_batched_tokens": 1024, "block_size": 32}
CPU_DEFAULTS["kv_cache_memory_bytes"] = 2 << 30  # left alone, the cache would claim most of the machine's memory
# As on the embedded engine. Given the choice, a small model writes blank space until it is cut off.
_CONSTRAINTS = {"backend": "guidance", "disable_any_whitespace": True}
_SET_BY_RAYBATCH = ("model", "runner", "convert", "enable_log_requests", "enable_lora", "skip_tokenizer_init")


def specify(settings: Settings, on_cpu: bool) -> EngineSpec:
    require("vllm", "vllm")
    from vllm import AsyncEngineArgs

    understood = [field.name for field in dataclasses.fields(AsyncEngineArgs) if field.name not in _SET_BY_RAYBATCH]
    engine_kwargs = options.take("vllm", settings.engine_kwargs, understood)
    usage = None
    if settings.task == "embed":
        usage = embedding.usage_of(settings.model, settings.pooling)
        if usage.pooling not in ("cls", "mean", "last"):
            raise Refused(f"The vllm engine cannot honour the pooling '{usage.pooling}'. Use --engine transformers.")
        # For a plain encoder, vLLM would choose otherwise than sentence-transformers.
        pooler = {"seq_pooling_type": usage.pooling.upper(), "use_activation": usage.normalises}
        engine_kwargs["pooler_config"] = pooler | engine_kwargs.get("pooler_config", {})
    else:
        defaults = {name: value for name, value in settings.sampling.items() if name not in tool_calls.SETTINGS}
        sampling.for_the_job(_sampling_params, defaults)
        if "structured_outputs" in defaults and "structured_outputs_config" not in engine_kwargs:
            sampling.for_the_job(constraints.grammar, defaults["structured_outputs"])
        engine_kwargs.setdefault("structured_outputs_config", _CONSTRAINTS)
    return place(dataclasses.replace(settings, engine_kwargs=engine_kwargs), on_cpu, usage)


def place(settings: Settings, on_cpu: bool, usage: embedding.Usage | None = None) -> EngineSpec:
    """Have Ray Data LLM lay out the replicas."""
    from ray.data.llm import vLLMEngineProcessorConfig

    model, engine_kwargs, config = settings.model, dict(settings.engine_kwargs), dict(settings.ray_config)
    tensor, pipeline = options.parallel_sizes(engine_kwargs)
    if (heads := model.attention_heads) and heads % tensor:
        raise Refused(f"tensor_parallel_size {tensor} does not divide the {heads} attention heads of {model.source}.")
    if model.commit:
        engine_kwargs["revision"] = model.commit
        if "tokenizer" not in engine_kwargs:
            engine_kwargs.setdefault("tokenizer_revision", model.commit)

    if on_cpu:
        engine_kwargs = CPU_DEFAULTS | engine_kwargs
        if engine_kwargs["dtype"] == "auto":
            engine_kwargs["dtype"] = "float32"
        engine_kwargs["distributed_executor_backend"] = "uni" if tensor * pipeline == 1 else "mp"
        config["placement_group_config"] = {"bundle_per_worker": {"CPU": 0, "GPU": 0}}
    elif not config.get("placement_group_config") and tensor > 1 and pipeline == 1:
        # Ray Data LLM would let a tensor-parallel replica straddle nodes.
        engine_kwargs.setdefault("distributed_executor_backend", "mp")
        if engine_kwargs["distributed_executor_backend"] == "ray":
            config["placement_group_config"] = {"bundle_per_worker": {"GPU": 1}, "strategy": "STRICT_PACK"}

    ray_config = vLLMEngineProcessorConfig(
        **config,
        # Given a bucket, Ray would fetch the tokenizer with an S3 client of its own.
        model_source=model.local_source(weights=False),
        engine_kwargs=engine_kwargs,
        task_type=settings.task,
        batch_size=settings.batch_size,
        concurrency=(settings.replicas, settings.replicas),
        chat_template_stage=False,
        tokenize_stage=False,
        detokenize_stage=False,
    )
    stage_class, arguments, actor_options = upstream.vllm_stage(ray_config)
    for replaced in ("compute", "batch_size", "max_concurrency", "zero_copy_batch"):
        actor_options.pop(replaced, None)
    actor_options.setdefault("num_cpus", 0)
    cpu_workers = settings.replicas * tensor * pipeline if on_cpu else 0
    start = partial(VllmEngine, stage_class, arguments, settings, cpu_workers, usage)
    demand = _demand(settings, config, tensor * pipeline, pipeline == 1)
    return EngineSpec("vllm", start, demand, actor_options, usage.size if usage else None)


def _demand(settings: Settings, config: Row, workers: int, one_node: bool) -> Demand:
    group = config.get("placement_group_config")
    if not group:
        return Demand(settings.replicas, workers, one_node)
    bundles = group.get("bundles") or [group["bundle_per_worker"]] * workers
    gpus = sum(bundle.get("GPU", 0) for bundle in bundles)
    return Demand(settings.replicas, gpus, one_node=group.get("strategy") == "STRICT_PACK")


def cpu_environment() -> dict[str, str]:
    """vLLM's own binding leaves no core on a small machine, and it would give one worker a process of its own."""
    return {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"} | dict(os.environ)


class VllmEngine:
    def __init__(
        self, stage_class: type, arguments: Row, settings: Settings, cpu_workers: int, usage: embedding.Usage | None
    ) -> None:
        if cpu_workers:
            os.environ.update(cpu_environment(), OMP_NUM_THREADS=str(cores_for_one_of(cpu_workers)))  # Ray sets 1
        model = settings.model
        streamed = model.is_remote_folder and settings.engine_kwargs.get("load_format") in _STREAMED_FORMATS
        # vLLM's default of 0 would give every replica and every resume the same samples.
        arguments = arguments | {"engine_kwargs": {"seed": secrets.randbits(31)} | _typed(arguments["engine_kwargs"])}
        _end_children_with_this_process()
        try:
            self._stage = stage_class(**arguments | {"model": model.source if streamed else model.local_source()})
        except RuntimeError as error:
            raise RuntimeError(_root_cause() or str(error)) from error
        self._engine, pending = upstream.vllm_parts(self._stage)
        self.capacity = pending if pending > 0 else 1 << 20
        context = self._engine.model_config.max_model_len
        tokenizer = self._engine.get_tokenizer()
        processor = _processor(settings) if model.reads_images and not usage else None
        self._prompts = Prompts(tokenizer, context, settings.chat_template, processor)
        self._texts = embedding.Texts("vllm", tokenizer, usage, context) if usage else None
        self._tokenizing = ThreadPoolExecutor(1)  # one thread keeps the requests in order
        if processor:
            self.capacity = min(self.capacity, 2 * settings.batch_size)  # a waiting image takes megabytes

    async def answer(self, request: Request, on_text: OnText | None = None) -> Result:
        if self._texts:
            return await self._embed(self._texts, request)
        params = _sampling_params(tool_calls.sampling_for(request), is_streamed=bool(on_text))
        ids = await self._tokenized(self._prompts.encode, request)
        pictures = [
            await asyncio.to_thread(images.load, each["url"]) for each in messages.image_slots(request.messages)
        ]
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

    async def _embed(self, texts: embedding.Texts, request: Request) -> Result:
        from vllm import PoolingParams

        async def vector(ids: list[int]) -> Any:
            prompt, params = {"type": "token", "prompt_token_ids": ids}, PoolingParams(task="embed")
            with self._blaming():
                outputs = [output async for output in self._engine.encode(prompt, params, uuid.uuid4().hex)]
            return outputs[-1].outputs.data.float().numpy()

        encoded = [await self._tokenized(texts.encode, text, request.sampling) for text in request.inputs or ()]
        return Result([], sum(map(len, encoded)), None, embeddings=await asyncio.gather(*map(vector, encoded)))

    async def _tokenized(self, encode: Callable[..., list[int]], *arguments: Any) -> list[int]:
        return await asyncio.get_running_loop().run_in_executor(self._tokenizing, encode, *arguments)

    @contextmanager
    def _blaming(self) -> Iterator[None]:
        """An error is the row's, unless the engine has died."""
        try:
            yield
        except Exception as error:
            if self._engine.errored:
                raise RuntimeError(_root_cause() or describe(error)) from error
            raise RowError(f"vLLM rejected the request: {describe(error.__cause__ or error)}") from None

    async def close(self) -> None:
        self._engine.shutdown()


def _typed(engine_kwargs: Row) -> Row:
    """vLLM takes these two only as instances."""
    from vllm.config import PoolerConfig, StructuredOutputsConfig

    kinds = {"pooler_config": PoolerConfig, "structured_outputs_config": StructuredOutputsConfig}
    given = {name: value for name, value in engine_kwargs.items() if name in kinds and isinstance(value, dict)}
    return engine_kwargs | {name: kinds[name](**value) for name, value in given.items()}


def _processor(settings: Settings) -> Any:
    from transformers import AutoProcessor

    model, trusted = settings.model, bool(settings.engine_kwargs.get("trust_remote_code"))
    return AutoProcessor.from_pretrained(model.local_source(False), revision=model.commit, trust_remote_code=trusted)


def _sampling_params(params: Row, is_streamed: bool = False) -> Any:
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
        logprobs = [
            entry(step[token]) | {"top_logprobs": [entry(each) for each in sorted(step.values(), key=_rank)[:top]]}
            for token, step in zip(output.token_ids, output.logprobs, strict=True)
        ]
    return Answer(output.text, output.finish_reason, list(output.token_ids), logprobs)


def _rank(logprob: Any) -> float:
    return float(-logprob.logprob)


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
