"""vLLM, started and placed by Ray Data LLM's engine stage."""

import asyncio
import dataclasses
import os
import re
import secrets
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

from raybatch import upstream
from raybatch.cluster import Demand
from raybatch.engines import options, sampling
from raybatch.engines.contract import EngineSpec, Settings, cores_for_one_of
from raybatch.engines.prompts import Prompts
from raybatch.errors import Refused, RowError, describe
from raybatch.extras import require
from raybatch.records import Answer, Request, Result, Row

_STREAMED_FORMATS = ("runai_streamer", "runai_streamer_sharded")
_CPU_DEFAULTS = {"dtype": "float32", "enforce_eager": True, "max_num_batched_tokens": 1024, "block_size": 32}
_SET_BY_RAYBATCH = ("model", "runner", "convert", "enable_log_requests", "enable_lora", "skip_tokenizer_init")


def specify(settings: Settings, on_cpu: bool) -> EngineSpec:
    require("vllm", "vllm")
    from vllm import AsyncEngineArgs

    understood = [field.name for field in dataclasses.fields(AsyncEngineArgs) if field.name not in _SET_BY_RAYBATCH]
    engine_kwargs = options.take("vllm", settings.engine_kwargs, understood)
    sampling.for_the_job(_sampling_params, settings.sampling)
    return place(dataclasses.replace(settings, engine_kwargs=engine_kwargs), on_cpu)


def place(settings: Settings, on_cpu: bool) -> EngineSpec:
    """Have Ray Data LLM lay out the replicas."""
    from ray.data.llm import vLLMEngineProcessorConfig

    model, engine_kwargs, config = settings.model, dict(settings.engine_kwargs), dict(settings.ray_config)
    tensor, pipeline = (engine_kwargs.get(f"{kind}_parallel_size", 1) for kind in ("tensor", "pipeline"))
    if not all(isinstance(size, int) and size >= 1 for size in (tensor, pipeline)):
        raise Refused("tensor_parallel_size and pipeline_parallel_size must be whole numbers, 1 or more.")
    if (heads := model.attention_heads) and heads % tensor:
        raise Refused(f"tensor_parallel_size {tensor} does not divide the {heads} attention heads of {model.source}.")
    if model.commit:
        engine_kwargs["revision"] = model.commit
        if "tokenizer" not in engine_kwargs:
            engine_kwargs.setdefault("tokenizer_revision", model.commit)

    if on_cpu:
        engine_kwargs = _CPU_DEFAULTS | engine_kwargs
        if engine_kwargs["dtype"] == "auto":
            engine_kwargs["dtype"] = "float32"
        # Left alone, the cache would claim most of the machine's memory.
        engine_kwargs.setdefault("kv_cache_memory_bytes", 2 << 30)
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
    start = partial(VllmEngine, stage_class, arguments, settings, cpu_workers)
    return EngineSpec("vllm", start, _demand(settings, config, tensor * pipeline, pipeline == 1), actor_options)


def _demand(settings: Settings, config: Row, workers: int, one_node: bool) -> Demand:
    group = config.get("placement_group_config")
    if not group:
        return Demand(settings.replicas, workers, one_node)
    bundles = group.get("bundles") or [group["bundle_per_worker"]] * workers
    gpus = sum(bundle.get("GPU", 0) for bundle in bundles)
    return Demand(settings.replicas, gpus, one_node=group.get("strategy") == "STRICT_PACK")


class VllmEngine:
    def __init__(self, stage_class: type, arguments: Row, settings: Settings, cpu_workers: int) -> None:
        if cpu_workers:
            # Ray gives an actor one thread, and vLLM's own binding leaves none on a small machine.
            os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
            os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")  # or one worker gets a process of its own
            os.environ["OMP_NUM_THREADS"] = str(cores_for_one_of(cpu_workers))
        model = settings.model
        streamed = model.is_remote_folder and settings.engine_kwargs.get("load_format") in _STREAMED_FORMATS
        # vLLM's default of 0 would give every replica and every resume the same samples.
        arguments = arguments | {"engine_kwargs": {"seed": secrets.randbits(31)} | arguments["engine_kwargs"]}
        _end_children_with_this_process()
        try:
            self._stage = stage_class(**arguments | {"model": model.source if streamed else model.local_source()})
        except RuntimeError as error:
            raise RuntimeError(_root_cause() or str(error)) from error
        self._engine, pending = upstream.vllm_parts(self._stage)
        self.capacity = pending if pending > 0 else 1 << 20
        context = self._engine.model_config.max_model_len
        self._prompts = Prompts(self._engine.get_tokenizer(), context, settings.chat_template)
        self._tokenizing = ThreadPoolExecutor(1)  # one thread keeps the requests in order

    async def generate(self, request: Request) -> Result:
        params = _sampling_params(request.sampling)
        ids = await asyncio.get_running_loop().run_in_executor(self._tokenizing, self._prompts.encode, request)
        try:
            prompt = {"type": "token", "prompt_token_ids": ids}
            outputs = [output async for output in self._engine.generate(prompt, params, uuid.uuid4().hex)]
        except Exception as error:
            if self._engine.errored:
                raise RuntimeError(_root_cause() or describe(error)) from error
            raise RowError(f"vLLM rejected the request: {describe(error.__cause__ or error)}") from None
        final = outputs[-1]
        if any(each.finish_reason in ("abort", "error") for each in final.outputs):
            raise RuntimeError("vLLM gave up a request")
        answers = [_answer(each, params.logprobs) for each in sorted(final.outputs, key=lambda each: each.index)]
        generated = sum(len(each.token_ids) for each in final.outputs)
        return Result(answers, len(ids), generated, final.num_cached_tokens or 0)

    async def close(self) -> None:
        self._engine.shutdown()


def _sampling_params(params: Row) -> Any:
    import msgspec
    from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

    hidden = ("output_kind", "flat_logprobs", "detokenize")
    understood = [name for name in SamplingParams.__struct_fields__ if name[0] != "_" and name not in hidden]
    sampling.check_names("vllm", params, understood)
    try:
        if "structured_outputs" in params:
            params = params | {"structured_outputs": StructuredOutputsParams(**params["structured_outputs"])}
        if "logit_bias" in params:
            params = params | {"logit_bias": {int(token): bias for token, bias in params["logit_bias"].items()}}
        # The engine's process decodes these by type, and one that it cannot decode would end it.
        for name, value in params.items():
            try:
                msgspec.convert(value, SamplingParams.__annotations__[name])
            except msgspec.ValidationError as error:
                raise RowError(f"{name}: {error}") from None
        return SamplingParams(**params, output_kind=RequestOutputKind.FINAL_ONLY)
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
