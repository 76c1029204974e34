"""The processors that other Ray jobs import: the pipeline as a lazy Dataset -> Dataset."""

import asyncio
import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import ray
from ray.data import Dataset

from raybatch import registry, upstream
from raybatch.cache.entries import entries_of, restore
from raybatch.cache.keys import Keys
from raybatch.cache.scope import scope_of
from raybatch.cache.shelf import Shelf
from raybatch.column_types import table
from raybatch.engines.choose import choose
from raybatch.engines.contract import EngineSpec
from raybatch.errors import Refused
from raybatch.inputs.arrow_rows import Converter
from raybatch.inputs.row_filter import SKIPPED, filter_block
from raybatch.job.fields import Job, Work, validated
from raybatch.pipeline import visiting
from raybatch.pipeline.columns import OutputColumns
from raybatch.pipeline.explode import explode_block
from raybatch.pipeline.nesting import check_free
from raybatch.pipeline.ordering import PACKETS_PER_REPLICA, Packer
from raybatch.pipeline.packets import BlockRows, opened, pack, unpack, with_duplicates
from raybatch.pipeline.recalling import StreamedCache, Writer
from raybatch.pipeline.recipe import Recipe, kept_columns, make_recipe
from raybatch.pipeline.replica import Launch, Replica, ReplicaPool, pass_on
from raybatch.pipeline.stages import TASK_OPTIONS, Pipeline, Stage
from raybatch.pipeline.tally import Tally
from raybatch.pipeline.trial import Trial
from raybatch.records import Fields, Item, Request, without_nulls
from raybatch.request.template import spelled_as
from raybatch.runtime import cluster
from raybatch.user_code.hooks import Code

if TYPE_CHECKING:
    from ray.data.llm import vLLMEngineProcessorConfig

_PACKETS_EACH = 8
_NEEDS_OF_A_HOOK = ("num_gpus", "resources", "accelerator_type", "runtime_env", "label_selector")  # of Ray's options


def build_processor(config: "vLLMEngineProcessorConfig | None" = None, *arguments: Any, **fields: Any) -> Stage:
    """Give each row of a dataset one result, or an `error` that names the cause.

    `fields` are those of `run`, apart from the ones about files, resuming and the job's seed.
    With Ray Data LLM's `config`, it takes the `arguments` of Ray's own function, as `build_llm_processor` does.
    """
    if config is not None:
        return build_llm_processor(config, *arguments, **fields)
    recipe = _recipe(without_nulls(fields))
    job, (engine, cache) = recipe.job, _engine(recipe, {})
    # Of several replicas, the first to start could take the whole of a small dataset.
    most = 64 if job.most_replicas == 1 else PACKETS_PER_REPLICA
    packets_each = min(most, max(_PACKETS_EACH, 2 * engine.most_running // job.batch_size))
    return partial(_process, recipe, _pool(engine, job, packets_each, cache), cache, {}, {})


def build_llm_processor(
    config: "vLLMEngineProcessorConfig",
    preprocess: Code | None = None,
    postprocess: Code | None = None,
    preprocess_map_kwargs: Fields | None = None,
    postprocess_map_kwargs: Fields | None = None,
    builder_kwargs: Fields | None = None,
    *,
    output_schema: pa.Schema | Fields | None = None,
    **fields: object,
) -> Stage:
    """`build_processor` with the positional arguments of Ray's own, and with Ray's result columns too.

    `fields` are those of `build_processor` that the config has no place for, such as `engine` or `json_schema`.
    """
    if not hasattr(config, "placement_group_config"):
        raise Refused(f"config must be a vLLMEngineProcessorConfig, not a {type(config).__name__}.")
    chat = _stage(config.chat_template_stage)
    _refuse_unsupported(config, builder_kwargs or {})
    # Ray would start with one replica and add the others slowly.
    fewest, most = (config.concurrency, None) if isinstance(config.concurrency, int) else config.concurrency
    switches = chat.get("chat_template_kwargs") or (builder_kwargs or {}).get("chat_template_kwargs")
    configured = {
        "model": config.model_source,
        "task": config.task_type,
        "concurrency": fewest,
        "batch_size": config.batch_size,
        "engine_kwargs": {name: value for name, value in config.engine_kwargs.items() if name != "task_type"},
    } | ({"chat_template_kwargs": switches} if switches else {})
    configured |= {"max_concurrency": most} if most else {}
    if twice := configured.keys() & fields:
        raise Refused(f"{min(twice)} comes from the config. Set it there.")
    hooks = {"preprocess": preprocess, "postprocess": postprocess, "output_schema": output_schema}
    recipe = _recipe(configured | hooks | fields)
    recipe.task.as_chat, recipe.task.adds_ray_columns = chat["enabled"], True
    placement = ("accelerator_type", "runtime_env", "placement_group_config")
    ray_config = {name: getattr(config, name) for name in (*placement, "max_pending_requests")}
    ray_config |= config.model_dump(include={"log_engine_metrics"}, exclude_unset=True)  # Ray's default costs speed
    older_place = getattr(config, "chat_template", None)  # which Ray 2.61 no longer has
    engine, cache = _engine(recipe, ray_config, chat.get("chat_template") or older_place)
    in_flight = getattr(config, "experimental", {}) | without_nulls(dict(config))  # Ray 2.55 has it in the first
    packets_each = in_flight.get("max_tasks_in_flight_per_actor") or config.max_concurrent_batches
    replicas = _pool(engine, recipe.job, packets_each, cache)
    return partial(_process, recipe, replicas, cache, preprocess_map_kwargs or {}, postprocess_map_kwargs or {})


def _recipe(fields: Fields) -> Recipe:
    if fields.get("steps") or fields.get("follows"):
        raise Refused("A processor is one step, so it takes neither steps nor follows. Chain processors with names.")
    recipe = make_recipe(Job.without_files(validated(Work, fields)))
    recipe.task.check_templates(columns=())
    return recipe


def _stage(setting: bool | Fields) -> Fields:
    """Ray takes a stage's settings as a bool, a dict or a model."""
    return {"enabled": setting} if isinstance(setting, bool) else {"enabled": True} | dict(setting)


def _refuse_unsupported(config: "vLLMEngineProcessorConfig", builder_kwargs: Fields) -> None:
    unsupported = {
        f"task_type '{config.task_type}'": config.task_type not in registry.TASKS,
        "dynamic_lora_loading_path": config.dynamic_lora_loading_path,
    }
    for name in ("chat_template_stage", "tokenize_stage", "detokenize_stage"):
        source = _stage(getattr(config, name)).get("model_source")
        unsupported[f"another model_source in {name}"] = source not in (None, config.model_source)
    unsupported |= {f"builder_kwargs '{name}'": name != "chat_template_kwargs" for name in builder_kwargs}
    for name, asked in unsupported.items():
        if asked:
            raise Refused(f"raybatch cannot honour {name}.")


def _engine(
    recipe: Recipe, ray_config: Fields, chat_template: str | None = None
) -> tuple[EngineSpec, StreamedCache | None]:
    settings = recipe.settings(ray_config, chat_template)
    if not ray.is_initialized():
        cluster.starting(ray.init, runtime_env=ray_config.get("runtime_env"))
    if not recipe.job.cache:
        return choose(settings), None
    engine = visiting.on_demand(choose(settings, checks_room=False), settings)
    return engine, StreamedCache.at(Shelf(recipe.job.cache, scope_of(settings)), Keys(settings))


def _pool(engine: EngineSpec, job: Job, packets_each: int, cache: StreamedCache | None) -> ReplicaPool:
    return ReplicaPool(
        engine,
        job.concurrency,
        packets_each,
        _PacketReplica,
        is_lazy=bool(cache),
        grows_to=job.max_concurrency,
    )


def _process(
    recipe: Recipe, replicas: ReplicaPool, cache: StreamedCache | None, before: Fields, after: Fields, dataset: Dataset
) -> Dataset:
    job, may_move = recipe.job, not dataset.context.execution_options.preserve_order
    if isinstance(known := getattr(dataset.schema(fetch_if_missing=False), "base_schema", None), pa.Schema):
        for block in explode_block(known.empty_table(), job.for_each) if job.for_each else [known.empty_table()]:
            _check_names(job, filter_block(block, job.where, job.when)[0].column_names)  # before a model loads
        recipe.task.check_templates(known.names)
    if job.for_each:
        dataset = dataset.map_batches(explode_block, fn_args=[job.for_each], **TASK_OPTIONS)
    if cache and cache.keys.is_sampled(Request(sampling=recipe.task.sampling)):
        dataset = upstream.with_its_own_context(dataset)
        dataset.context.execution_options.preserve_order = True  # in which equal rows get their samples
    order, asks_once = job.order if may_move else "input", may_move and recipe.asks_once
    packer = Packer(order, asks_once, job.order_window, job.most_replicas, job.batch_size, job.batch_size)
    window = {"batch_size": job.order_window if packer.needs_windows else None}
    pipeline = DatasetPipeline(recipe, packer, before if packer.sorts_everything else window | before, window, cache)
    columns_for = partial(OutputColumns, recipe, vector_size=replicas.engine.embedding_size or -1)
    canary = _Canary(pipeline, columns_for, after) if recipe.postprocess and pipeline.tally else None
    answered = pipeline.run(dataset, dataclasses.replace(replicas, arguments=(cache, canary)))
    return answered.map_batches(pipeline.finish_block, fn_args=[columns_for], **TASK_OPTIONS | after)


def _check_names(job: Job, columns: list[str]) -> None:
    """Refuse `columns` that a dataset lacks, and a `name` that one of its kept columns has."""
    if columns:  # Ray Data's empty block has none
        kept = kept_columns(job.columns, columns)
        if job.name:
            check_free(job.name, columns if kept is None else kept)


class DatasetPipeline(Pipeline):
    def __init__(
        self, recipe: Recipe, packer: Packer, reading: Fields, ordering: Fields, cache: StreamedCache | None
    ) -> None:
        super().__init__(recipe, packer, reading, ordering, cache.keys if cache else None)
        self._cache = cache
        self._filter = partial(filter_block, where=recipe.job.where, when=recipe.job.when)
        self._job = recipe.job
        self.tally = None if recipe.job.max_error_rate == 1 else Tally(recipe.job.max_error_rate)

    def read(self, block: pa.Table) -> BlockRows:
        if self._cache:
            self._cache.credentials.apply()  # for images
        block, errors = self._filter(block)
        _check_names(self._job, block.column_names)
        items = _with_errors(Converter(block.schema).items(block), errors)
        if (column := self.task.adapter_column) and not (self._preprocess or spelled_as(column, block.schema.names)):
            error = f"lora_column uses '{column}', which the dataset lacks."  # and not a null in every row
            items = (dataclasses.replace(item, error=error) for item in items)
        if self.tally:
            self.tally.count(rows=len(block))
        return BlockRows(items, self._packer.rows_left_at(len(block)), table=block)

    def answer(self, packets: Dataset, replicas: ReplicaPool) -> Dataset:
        packets = self._cache.look_up(packets) if self._cache else packets
        return super().answer(packets.repartition(target_num_rows_per_block=1), replicas)

    def finish_block(self, block: pa.Table, columns_for: Callable[[pa.Schema], OutputColumns]) -> Iterator[pa.Table]:
        for index in range(len(block)):
            inputs, items = unpack(block.slice(index, 1))
            columns = columns_for(inputs.schema)
            items = self.finish(items, columns.names)
            is_passed = [item.error == SKIPPED for item in items]
            for item in itertools.compress(items, is_passed):
                item.error = None
            schema = columns.schema(items)
            made = table(columns.rows(items, schema), schema)
            if self.tally and made[columns.error].null_count < len(made):
                self.tally.count(errors=made[columns.error].drop_null().to_pylist())
            if columns.nest:
                made = columns.nest.table(made, is_passed)
            if columns.has_postprocess and not columns.nest:
                yield made
            else:
                kept = inputs if columns.kept == inputs.schema else inputs.select(columns.kept.names)
                yield pa.table([*kept.columns, *made.columns], schema=pa.schema([*kept.schema, *made.schema]))


def _with_errors(items: Iterable[Item], errors: list[str | None]) -> Iterator[Item]:
    """Yield the items, each with the error that the row filter gave it, unless it has one of its own."""
    for item, error in zip(items, errors, strict=True):
        item.error = item.error or error
        yield item


@dataclasses.dataclass
class _Canary:
    """Runs postprocess for a replica's first rows. The stage that does so for the others gets only whole packets."""

    pipeline: DatasetPipeline
    columns_for: Callable[[pa.Schema], OutputColumns]
    map_kwargs: Fields

    def finish(self, item: Item, inputs: pa.Schema) -> Item:
        """Return a finished copy of the row."""
        arguments = [copy.copy(item)], self.columns_for(inputs).names
        if needs := {name: value for name, value in self.map_kwargs.items() if name in _NEEDS_OF_A_HOOK}:
            [item] = ray.get(ray.remote(num_cpus=0, **needs)(DatasetPipeline.finish).remote(self.pipeline, *arguments))
        else:
            [item] = self.pipeline.finish(*arguments)
        return item


class _PacketReplica(Replica):
    def __init__(self, launch: Launch, cache: StreamedCache | None, canary: _Canary | None) -> None:
        super().__init__(launch)
        self._writer = Writer(cache) if cache else None
        self._reply_models: set[str] = set()
        self._canary, self._hook_lock = canary, asyncio.Lock()
        self._trial = Trial(canary.pipeline.tally.pass_trial) if canary and canary.pipeline.tally else None

    async def __call__(self, packet: pa.Table) -> pa.Table:
        items, inputs = opened(packet)
        everyone = with_duplicates(items)
        hits = []
        for item in items:
            if item.stored:
                restore(item, item.stored)
                item.stored = None
                hits.append(item)
        finished: dict[int, Item] = {}  # by position, so that postprocess is called once for each row
        try:
            await self._ask_for_the_rest(items, inputs, finished)
            if outdated := [item for item in hits if self._is_of_another_model(item)]:
                for item in outdated:
                    item.result, item.is_from_cache = None, False
                await self._ask_for_the_rest(outdated, inputs, finished)
        finally:
            if self._writer and (entries := entries_of(items)) is not None:
                await self._writer.keep(entries)
        for item in hits:
            pass_on(item)
        return pack((inputs, [finished.get(item.position, item) for item in everyone] if finished else everyone))

    async def _ask_for_the_rest(self, items: list[Item], inputs: Any, finished: dict[int, Item]) -> None:
        if asked := [item for item in items if item.request and not item.result]:
            ask = partial(self._answer_on_trial, inputs, finished)
            await (self._trial.answer(asked, ask) if self._trial else self.answer(asked))
            if self._writer:
                self._reply_models.update(item.result.model for item in asked if item.result and item.result.model)

    def _is_of_another_model(self, hit: Item) -> bool:
        """True if the endpoint's replies have named models, and none of them that of this cached answer."""
        name = hit.result and hit.result.model
        return bool(name and self._reply_models) and name not in self._reply_models

    async def _answer_on_trial(self, inputs: Any, finished: dict[int, Item], items: Iterable[Item]) -> None:
        trial, canary = self._trial, self._canary
        assert trial and canary

        async def try_one(item: Item) -> None:
            await self.answer([item])
            async with self._hook_lock:
                if item.result and not trial.has_passed:
                    finished[item.position] = await asyncio.to_thread(canary.finish, item, inputs.schema)
                    trial.witness([finished[item.position].error])

        await (self.answer(items) if trial.has_passed else asyncio.gather(*map(try_one, items)))
