"""The processor that other Ray jobs import: a lazy Dataset -> Dataset."""

import dataclasses
import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import ray
from ray.data import Dataset

from raybatch import models
from raybatch.column_types import declared_schema, table
from raybatch.engines.choose import choose
from raybatch.engines.contract import Settings
from raybatch.errors import Refused
from raybatch.processor import hook_columns
from raybatch.processor.finish import (
    DETAIL_COLUMNS,
    RAY_COLUMNS,
    RESULT_COLUMNS,
    Finisher,
    announce_renamed,
    result_names,
)
from raybatch.processor.hooks import Hook
from raybatch.processor.ordering import SORT_KEY, SORTED_ITEM, WINDOW_ROWS, Arranger, sortable, sorted_items
from raybatch.processor.prepare import Preparer
from raybatch.processor.replica import MAX_WORKER_LOSSES, Replica, on_replicas, pack, unpack
from raybatch.records import Item, Row

if TYPE_CHECKING:
    from ray.data.llm import vLLMEngineProcessorConfig

log = logging.getLogger(__name__)

_FOR_RAY_DATA_LLM = (
    "accelerator_type",
    "runtime_env",
    "max_pending_requests",
    "max_concurrent_batches",
    "log_engine_metrics",
    "placement_group_config",
)
_COLUMNS = RESULT_COLUMNS | DETAIL_COLUMNS | RAY_COLUMNS


def build_llm_processor(
    config: "vLLMEngineProcessorConfig",
    preprocess: Hook | None = None,
    postprocess: Hook | None = None,
    preprocess_map_kwargs: dict[str, Any] | None = None,
    postprocess_map_kwargs: dict[str, Any] | None = None,
    builder_kwargs: dict[str, Any] | None = None,
    *,
    output_schema: pa.Schema | dict[str, Any] | None = None,
    engine: str = "auto",
    order: str = "window",
    order_window: int = WINDOW_ROWS,
    ask_once: bool = True,
) -> Callable[[Dataset], Dataset]:
    """Give each row of a dataset one answer, or an `error` that names the cause.

    The positional arguments are those of Ray's build_processor. `output_schema` fixes the columns of `postprocess`.
    `engine` is "vllm", "transformers", or "auto" for vLLM where it can run. `order`, `order_window` and `ask_once`
    are those of `raybatch run`; in a dataset that has Ray's preserve_order set, they are off.
    """
    if order not in ("window", "global", "input") or order_window < 1:
        raise Refused("order must be 'window', 'global' or 'input', and order_window 1 or more.")
    chat = _stage(config.chat_template_stage)
    switches = chat.get("chat_template_kwargs") or (builder_kwargs or {}).get("chat_template_kwargs") or {}
    _refuse_unsupported(config, builder_kwargs or {}, engine)
    if output_schema is not None and not postprocess:
        raise Refused("output_schema describes the rows of postprocess, and there is no postprocess.")
    declared = None if output_schema is None else declared_schema(output_schema)

    engine_kwargs = {name: value for name, value in config.engine_kwargs.items() if name != "task_type"}
    model = models.resolve(config.model_source, engine_kwargs.pop("revision", None))
    # Ray would start with one replica and add the others slowly.
    pool = (config.concurrency,) * 2 if isinstance(config.concurrency, int) else config.concurrency
    if not ray.is_initialized():
        ray.init(runtime_env=config.runtime_env)
    settings = Settings(
        model,
        replicas=pool[0],
        batch_size=config.batch_size,
        engine_kwargs=engine_kwargs,
        chat_template=chat.get("chat_template") or config.chat_template,
        ray_config={name: getattr(config, name) for name in _FOR_RAY_DATA_LLM},
    )
    spec = choose(settings, engine)
    preparer = Preparer(preprocess, template_kwargs=switches, as_chat=chat["enabled"])

    def process(dataset: Dataset) -> Dataset:
        options = {"batch_size": None, "batch_format": "pyarrow", "max_retries": MAX_WORKER_LOSSES}
        may_move = not dataset.context.execution_options.preserve_order
        by_prefix, merges, size = may_move and order != "input", may_move and ask_once, config.batch_size
        arranger = Arranger(by_prefix, merges, order_window, pool[1], smallest=size, largest=size)
        window = options | {"batch_size": order_window if by_prefix or merges else None}
        if by_prefix and order == "global":
            keyed = dataset.map_batches(partial(_keyed, preparer), **options | (preprocess_map_kwargs or {}))
            packets = keyed.sort(SORT_KEY).map_batches(partial(_pack_sorted, arranger), **window)
        else:
            prepare = partial(_prepare_block, preparer, arranger)
            packets = dataset.map_batches(prepare, **window | (preprocess_map_kwargs or {}))
        packets = packets.repartition(target_num_rows_per_block=1)
        packets_each = config.max_tasks_in_flight_per_actor or config.max_concurrent_batches
        answered = on_replicas(packets, _PacketReplica, spec, pool=pool, packets_each=packets_each)
        finish = partial(_finish_block, postprocess, declared)
        return answered.map_batches(finish, **options | (postprocess_map_kwargs or {}))

    return process


def _stage(setting: Any) -> Row:
    """Ray takes a stage's settings as a bool, a dict or a model."""
    return {"enabled": setting} if isinstance(setting, bool) else {"enabled": True} | dict(setting)


def _refuse_unsupported(config: Any, builder_kwargs: Row, engine: str) -> None:
    unsupported = {
        f"task_type '{config.task_type}'": config.task_type != "generate",
        "dynamic_lora_loading_path": config.dynamic_lora_loading_path,
        "prepare_multimodal_stage": _stage(config.prepare_multimodal_stage)["enabled"],
        f"engine '{engine}'": engine not in ("auto", "vllm", "transformers"),
    }
    for name in ("chat_template_stage", "tokenize_stage", "detokenize_stage"):
        source = _stage(getattr(config, name)).get("model_source")
        unsupported[f"another model_source in {name}"] = source not in (None, config.model_source)
    unsupported |= {f"builder_kwargs '{name}'": name != "chat_template_kwargs" for name in builder_kwargs}
    for name, asked in unsupported.items():
        if asked:
            raise Refused(f"raybatch cannot honour {name}.")


def _prepared(preparer: Preparer, block: pa.Table) -> list[Item]:
    return [preparer(Item(index, row)) for index, row in enumerate(block.to_pylist())]


def _prepare_block(preparer: Preparer, arranger: Arranger, block: pa.Table) -> Iterator[pa.Table]:
    yield from _packets(arranger, block, _prepared(preparer, block))


def _keyed(preparer: Preparer, block: pa.Table) -> pa.Table:
    for name, column in sortable(_prepared(preparer, block)).items():
        block = block.append_column(name, column)
    return block


def _pack_sorted(arranger: Arranger, block: pa.Table) -> Iterator[pa.Table]:
    if block.num_rows:
        items = [dataclasses.replace(item, position=index) for index, (item, _) in enumerate(sorted_items(block))]
        yield from _packets(arranger, block.drop_columns([SORT_KEY, SORTED_ITEM]), items)


def _packets(arranger: Arranger, block: pa.Table, items: list[Item]) -> Iterator[pa.Table]:
    """Each holds its rows as Arrow too, which keeps the types of the user's columns."""
    size = block.nbytes // max(1, len(items))
    for packet in arranger.packets(((item, size) for item in items), len(items)):
        yield pack((block.take([item.position for item in _with_twins(packet)]), packet))


def _with_twins(items: list[Item]) -> list[Item]:
    return [each for item in items for each in (item, *item.twins)]


class _PacketReplica(Replica):
    async def __call__(self, packets: pa.Table) -> pa.Table:
        [(inputs, items)] = unpack(packets)
        everyone = _with_twins(items)
        await self.answer(items)
        return pack((inputs, everyone))


def _finish_block(postprocess: Hook | None, declared: pa.Schema | None, packets: pa.Table) -> Iterator[pa.Table]:
    for inputs, items in unpack(packets):
        names = result_names(inputs.column_names)
        announce_renamed(names, _COLUMNS)
        finisher = Finisher(names, postprocess, with_ray_columns=True)
        items = [finisher(item) for item in items]
        if postprocess:
            columns = declared or hook_columns.infer(items, inputs.schema) or inputs.schema
            schema = hook_columns.with_error(columns, names["error"])
            yield table(hook_columns.rows(items, schema, names["error"]), schema)
        else:
            results = pa.schema((names[name], kind) for name, kind in _COLUMNS.items())
            made = table([item.output or {names["error"]: item.error} for item in items], results)
            yield pa.table([*inputs.columns, *made.columns], schema=pa.schema([*inputs.schema, *results]))
