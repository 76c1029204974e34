"""vLLM as the driver sees it: which settings it takes, and where its replicas go.

Importing vLLM takes many seconds, for which the GPUs may already be billed. The driver does so only for unusual jobs.
"""

import dataclasses
from functools import partial

from raybatch import upstream
from raybatch.engines import embedding
from raybatch.engines.contract import EngineSpec, Settings
from raybatch.engines.vllm.engine import VllmEngine, sampling_params
from raybatch.errors import Refused
from raybatch.job import engine_options
from raybatch.records import Row
from raybatch.request import constraints, sampling, tool_calls
from raybatch.runtime.cluster import Demand
from raybatch.runtime.extras import require

CPU_DEFAULTS = {"dtype": "float32", "enforce_eager": True, "max_num_batched_tokens": 1024, "block_size": 32}
CPU_DEFAULTS["kv_cache_memory_bytes"] = 2 << 30  # left alone, the cache would claim most of the machine's memory
# As on the embedded engine. Given the choice, a small model writes blank space until it is cut off.
_CONSTRAINTS = {"backend": "guidance", "disable_any_whitespace": True}
_SET_BY_RAYBATCH = ("model", "runner", "convert", "enable_log_requests", "enable_lora", "skip_tokenizer_init")
USUAL_SETTINGS = {
    *("dtype", "max_model_len", "trust_remote_code", "quantization", "kv_cache_dtype", "load_format", "enforce_eager"),
    *("gpu_memory_utilization", "kv_cache_memory_bytes", "block_size", "max_num_seqs", "max_num_batched_tokens"),
    *("enable_prefix_caching", "tensor_parallel_size", "pipeline_parallel_size", "distributed_executor_backend"),
}
# For these, vLLM takes every value that sampling.normalise does, up to this temperature.
USUAL_SAMPLING = {"max_tokens", "temperature", "top_p", "top_k", "min_p", "seed", "stop", "repetition_penalty"}
HOTTEST = 2
_MOST_RUNNING = 1024  # vLLM's largest default for max_num_seqs


def specify(settings: Settings, on_cpu: bool) -> EngineSpec:
    require("vllm", "vllm")
    understood = USUAL_SETTINGS if settings.engine_kwargs.keys() <= USUAL_SETTINGS else all_settings()
    engine_kwargs = engine_options.take("vllm", settings.engine_kwargs, understood)
    usage = None
    if settings.task == "embed":
        usage = embedding.usage_of(settings.model, settings.pooling)
        if usage.pooling not in ("cls", "mean", "last"):
            raise Refused(f"The vllm engine cannot honour the pooling '{usage.pooling}'. Use --engine transformers.")
        if usage.beyond_pooling:
            raise Refused(
                f"The vllm engine cannot honour the {usage.beyond_pooling} of {settings.model.source}, so its vectors "
                "would not be the model's. Use --engine transformers."
            )
        # For a plain encoder, vLLM would choose otherwise than sentence-transformers.
        pooler = {"seq_pooling_type": usage.pooling.upper(), "use_activation": usage.normalises}
        engine_kwargs["pooler_config"] = pooler | engine_kwargs.get("pooler_config", {})
    else:
        defaults = {name: value for name, value in settings.sampling.items() if name not in tool_calls.SETTINGS}
        if not defaults.keys() <= USUAL_SAMPLING or defaults.get("temperature", 1) > HOTTEST:
            sampling.for_the_job(sampling_params, defaults)
        if "structured_outputs" in defaults and "structured_outputs_config" not in engine_kwargs:
            sampling.for_the_job(constraints.grammar, defaults["structured_outputs"])
        engine_kwargs.setdefault("structured_outputs_config", _CONSTRAINTS)
    return place(dataclasses.replace(settings, engine_kwargs=engine_kwargs), on_cpu, usage)


def all_settings() -> set[str]:
    from vllm import AsyncEngineArgs

    return {field.name for field in dataclasses.fields(AsyncEngineArgs) if field.name not in _SET_BY_RAYBATCH}


def place(settings: Settings, on_cpu: bool, usage: embedding.Usage | None = None) -> EngineSpec:
    model, engine_kwargs, config = settings.model, dict(settings.engine_kwargs), dict(settings.ray_config)
    tensor, pipeline = engine_options.parallel_sizes(engine_kwargs)
    if (heads := model.attention_heads) and heads % tensor:
        raise Refused(f"tensor_parallel_size {tensor} does not divide the {heads} attention heads of {model.source}.")
    if model.commit:
        engine_kwargs["revision"] = model.commit
        if "tokenizer" not in engine_kwargs:
            engine_kwargs.setdefault("tokenizer_revision", model.commit)

    workers = tensor * pipeline
    if on_cpu:
        engine_kwargs = CPU_DEFAULTS | engine_kwargs
        if engine_kwargs["dtype"] == "auto":
            engine_kwargs["dtype"] = "float32"
        engine_kwargs["distributed_executor_backend"] = "uni" if workers == 1 else "mp"
        config["placement_group_config"] = {"bundle_per_worker": {"CPU": 0, "GPU": 0}}
    elif not config.get("placement_group_config") and tensor > 1 and pipeline == 1:
        # Ray Data LLM would let a tensor-parallel replica straddle nodes.
        engine_kwargs.setdefault("distributed_executor_backend", "mp")
        if engine_kwargs["distributed_executor_backend"] == "ray":
            config["placement_group_config"] = {"bundle_per_worker": {"GPU": 1}, "strategy": "STRICT_PACK"}
    backend = engine_kwargs.setdefault("distributed_executor_backend", "uni" if workers == 1 else "ray")

    demand = _demand(settings, config, workers, pipeline == 1)
    is_one_actor = backend != "ray" and not settings.ray_config
    settings = dataclasses.replace(settings, engine_kwargs=engine_kwargs, ray_config=config)
    actor_options = {"num_cpus": 0} | ({"num_gpus": demand.gpus_each} if is_one_actor else _as_ray_places(settings))
    start = partial(VllmEngine, settings, settings.replicas * workers if on_cpu else 0, usage)
    asked = engine_kwargs.get("max_num_seqs")
    most_running = asked * pipeline if isinstance(asked, int) else 0 if on_cpu else _MOST_RUNNING
    return EngineSpec("vllm", start, demand, actor_options, usage.size if usage else None, most_running)


def _as_ray_places(settings: Settings) -> Row:
    from ray.data.llm import vLLMEngineProcessorConfig

    config = vLLMEngineProcessorConfig(
        **settings.ray_config,
        # Given a bucket, Ray would fetch the tokenizer with an S3 client of its own.
        model_source=settings.model.local_source(weights=False),
        engine_kwargs=dict(settings.engine_kwargs),
        task_type=settings.task,
        batch_size=settings.batch_size,
        concurrency=(settings.replicas, settings.replicas),
        chat_template_stage=False,
        tokenize_stage=False,
        detokenize_stage=False,
    )
    return upstream.vllm_actor_options(config)


def _demand(settings: Settings, config: Row, workers: int, one_node: bool) -> Demand:
    group = config.get("placement_group_config")
    if not group:
        return Demand(settings.replicas, workers, one_node)
    bundles = group.get("bundles") or [group["bundle_per_worker"]] * workers
    gpus = sum(bundle.get("GPU", 0) for bundle in bundles)
    return Demand(settings.replicas, gpus, one_node=group.get("strategy") == "STRICT_PACK")
