"""A recipe as the stages of a user's own Ray dataset."""

import dataclasses
from collections.abc import Iterator
from functools import partial

import pyarrow as pa
from ray.data import Dataset

from raybatch.column_types import table
from raybatch.engines.contract import EngineSpec
from raybatch.inputs.arrow_rows import Converter
from raybatch.pipeline.guard import Guard
from raybatch.pipeline.ordering import Arranger
from raybatch.pipeline.outline import Outline
from raybatch.pipeline.prepare import Preparer
from raybatch.pipeline.recipe import Recipe
from raybatch.pipeline.replica import MAX_WORKER_LOSSES, Replica, on_replicas, pack, unpack
from raybatch.pipeline.sorting import SORT_KEY, SORTED_ITEM, sortable, sorted_items
from raybatch.records import Item, Row, weight

_ROWS_AT_ONCE = 64


def process(
    dataset: Dataset,
    recipe: Recipe,
    engine: EngineSpec,
    pool: tuple[int, int],
    packets_each: int,
    map_kwargs: tuple[Row, Row] = ({}, {}),
    with_ray_columns: bool = False,
) -> Dataset:
    work, (before, after) = recipe.work, map_kwargs
    options = {"batch_size": None, "batch_format": "pyarrow", "max_retries": MAX_WORKER_LOSSES}
    may_move = not dataset.context.execution_options.preserve_order
    by_prefix, merges, size = may_move and work.order != "input", may_move and recipe.asks_once, work.batch_size
    arranger = Arranger(by_prefix, merges, work.order_window, pool[1], smallest=size, largest=size)
    window = options | {"batch_size": work.order_window if by_prefix or merges else None}
    if by_prefix and work.order == "global":
        keyed = dataset.map_batches(partial(_keyed, recipe.before, recipe.preparer), **options | before)
        packets = keyed.sort(SORT_KEY).map_batches(partial(_pack_sorted, arranger), **window)
    else:
        packets = dataset.map_batches(
            partial(_prepare_block, recipe.before, recipe.preparer, arranger), **window | before
        )
    packets = packets.repartition(target_num_rows_per_block=1)
    answered = on_replicas(packets, _PacketReplica, engine, pool=pool, packets_each=packets_each)
    finish = partial(_finish_block, recipe.for_workers(), with_ray_columns, engine.embedding_size or -1)
    return answered.map_batches(finish, **options | after)


def _items(block: pa.Table) -> Iterator[Item]:
    """Bit by bit, so that no more than a window of the rows are Python objects at once."""
    convert = Converter(block.schema)
    for start in range(0, len(block), _ROWS_AT_ONCE):
        for item in convert(block.slice(start, _ROWS_AT_ONCE), start):
            item.size = weight(item.row)
            yield item


def _prepare_block(guard: Guard, preparer: Preparer, arranger: Arranger, block: pa.Table) -> Iterator[pa.Table]:
    yield from _packets(arranger, block, guard.map(preparer, _items(block)))


def _keyed(guard: Guard, preparer: Preparer, block: pa.Table) -> pa.Table:
    for name, column in sortable(list(guard.map(preparer, _items(block)))).items():
        block = block.append_column(name, column)
    return block


def _pack_sorted(arranger: Arranger, block: pa.Table) -> Iterator[pa.Table]:
    if block.num_rows:
        items = (dataclasses.replace(item, position=index) for index, (item, _) in enumerate(sorted_items(block)))
        yield from _packets(arranger, block.drop_columns([SORT_KEY, SORTED_ITEM]), items)


def _packets(arranger: Arranger, block: pa.Table, items: Iterator[Item]) -> Iterator[pa.Table]:
    """Each holds its rows as Arrow too, which keeps the types of the user's columns."""
    # A dataset does not tell how many rows are to come. After a full window there are likely to be several more.
    rows_left = len(block) * (4 if len(block) >= arranger.window_rows else 1)
    for packet in arranger.packets(((item, item.size) for item in items), rows_left):
        yield pack((block.take([item.position for item in _with_twins(packet)]), packet))


def _with_twins(items: list[Item]) -> list[Item]:
    return [each for item in items for each in (item, *item.twins)]


class _PacketReplica(Replica):
    async def __call__(self, packets: pa.Table) -> pa.Table:
        [(inputs, items)] = unpack(packets)
        everyone = _with_twins(items)
        await self.answer(items)
        return pack((inputs, everyone))


def _finish_block(recipe: Recipe, with_ray_columns: bool, size: int, packets: pa.Table) -> Iterator[pa.Table]:
    for inputs, items in unpack(packets):
        outline = Outline(recipe, inputs.schema, with_ray_columns, size)
        items = list(recipe.after.map(recipe.finisher(outline.names, with_ray_columns), items))
        schema = outline.schema(items)
        made = table(outline.rows(items, schema), schema)
        if recipe.postprocess:
            yield made
        else:
            yield pa.table([*inputs.columns, *made.columns], schema=pa.schema([*inputs.schema, *schema]))
