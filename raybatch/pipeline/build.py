"""The processors that other Ray jobs import: each a lazy Dataset -> Dataset."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import ray
from ray.data import Dataset

from raybatch.engines.choose import choose
from raybatch.errors import Refused
from raybatch.job import Work, validated
from raybatch.pipeline.dataset import process
from raybatch.pipeline.ordering import PACKETS_PER_REPLICA
from raybatch.pipeline.recipe import make_recipe, with_preparer
from raybatch.records import Row, without_nulls
from raybatch.runtime import cluster
from raybatch.user_code.hooks import Hook

if TYPE_CHECKING:
    from ray.data.llm import vLLMEngineProcessorConfig

_FOR_RAY_DATA_LLM = (
    "accelerator_type",
    "runtime_env",
    "max_pending_requests",
    "max_concurrent_batches",
    "log_engine_metrics",
    "placement_group_config",
)
_PACKETS_EACH = 8


def build_processor(**fields: Any) -> Callable[[Dataset], Dataset]:
    """Give each row of a dataset one result, or an `error` that names the cause.

    `fields` are those of `run`, apart from the ones about files, resuming and the job's seed.
    """
    recipe = make_recipe(validated(Work, without_nulls(fields)))
    settings = recipe.settings(recipe.resolve_model())
    if not ray.is_initialized():
        cluster.starting(ray.init)
    engine = choose(settings, recipe.work.engine, recipe.work.endpoint)
    # Of several replicas, the first to start could take the whole of a small dataset.
    most = 64 if settings.replicas == 1 else PACKETS_PER_REPLICA
    packets_each = min(most, max(_PACKETS_EACH, 2 * engine.most_running // settings.batch_size))
    return lambda dataset: process(dataset, recipe, engine, (settings.replicas,) * 2, packets_each)


def build_llm_processor(
    config: "vLLMEngineProcessorConfig",
    preprocess: Hook | None = None,
    postprocess: Hook | None = None,
    preprocess_map_kwargs: dict[str, Any] | None = None,
    postprocess_map_kwargs: dict[str, Any] | None = None,
    builder_kwargs: dict[str, Any] | None = None,
    *,
    output_schema: pa.Schema | dict[str, Any] | None = None,
    **fields: Any,
) -> Callable[[Dataset], Dataset]:
    """`build_processor` with the positional arguments of Ray's own, and with Ray's result columns too.

    `fields` are those of `build_processor` that the config has no place for, such as `engine` or `json_schema`.
    """
    chat = _stage(config.chat_template_stage)
    _refuse_unsupported(config, builder_kwargs or {})
    # Ray would start with one replica and add the others slowly.
    pool = (config.concurrency,) * 2 if isinstance(config.concurrency, int) else config.concurrency
    switches = chat.get("chat_template_kwargs") or (builder_kwargs or {}).get("chat_template_kwargs")
    configured = {
        "model": config.model_source,
        "task": config.task_type,
        "concurrency": pool[0],
        "batch_size": config.batch_size,
        "engine_kwargs": {name: value for name, value in config.engine_kwargs.items() if name != "task_type"},
    } | ({"chat_template_kwargs": switches} if switches else {})
    if twice := configured.keys() & fields:
        raise Refused(f"{min(twice)} comes from the config. Set it there.")
    hooks = {"preprocess": preprocess, "postprocess": postprocess, "output_schema": output_schema}
    recipe = with_preparer(make_recipe(validated(Work, configured | hooks | fields)), as_chat=chat["enabled"])
    settings = dataclasses.replace(
        recipe.settings(recipe.resolve_model()),
        chat_template=chat.get("chat_template") or config.chat_template,
        ray_config={name: getattr(config, name) for name in _FOR_RAY_DATA_LLM},
    )
    if not ray.is_initialized():
        cluster.starting(ray.init, runtime_env=config.runtime_env)
    engine = choose(settings, recipe.work.engine, recipe.work.endpoint)
    packets_each = config.max_tasks_in_flight_per_actor or config.max_concurrent_batches
    map_kwargs = (preprocess_map_kwargs or {}, postprocess_map_kwargs or {})
    return lambda dataset: process(dataset, recipe, engine, pool, packets_each, map_kwargs, with_ray_columns=True)


def _stage(setting: Any) -> Row:
    """Ray takes a stage's settings as a bool, a dict or a model."""
    return {"enabled": setting} if isinstance(setting, bool) else {"enabled": True} | dict(setting)


def _refuse_unsupported(config: Any, builder_kwargs: Row) -> None:
    unsupported = {
        f"task_type '{config.task_type}'": config.task_type not in ("generate", "embed", "classify"),
        "dynamic_lora_loading_path": config.dynamic_lora_loading_path,
    }
    for name in ("chat_template_stage", "tokenize_stage", "detokenize_stage"):
        source = _stage(getattr(config, name)).get("model_source")
        unsupported[f"another model_source in {name}"] = source not in (None, config.model_source)
    unsupported |= {f"builder_kwargs '{name}'": name != "chat_template_kwargs" for name in builder_kwargs}
    for name, asked in unsupported.items():
        if asked:
            raise Refused(f"raybatch cannot honour {name}.")
