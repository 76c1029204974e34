"""Items as two columns, by which Ray Data can sort them over the whole input."""

import zlib
from collections.abc import Iterator

import pyarrow as pa
import ray.cloudpickle

from raybatch.datatypes import Item, chunked
from raybatch.pipeline.batch import RowStream
from raybatch.pipeline.ordering import MAX_BATCH_ROWS, prompt_text, size_with_prompt

KEY, _ITEM = "__raybatch_key", "__raybatch_item"
_STEP = 256  # bytes of a prompt for each checksum in its key
_SIZE_BYTES = 8
_LOT_BYTES = 16 << 20


def with_keys(batch: RowStream) -> Iterator[pa.Table]:
    for items in chunked(batch.items, size_with_prompt, _LOT_BYTES, MAX_BATCH_ROWS):
        keys, packed = pa.array(map(_key, items), pa.large_string()), pa.array(map(_packed, items), pa.large_binary())
        if batch.table is None:
            yield pa.table({KEY: keys, _ITEM: packed})
        else:
            rows = batch.table.take([item.position for item in items])
            yield rows.append_column(KEY, keys).append_column(_ITEM, packed)


def stream_of(block: pa.Table, rows_left: int) -> RowStream:
    table = block.drop_columns([KEY, _ITEM]) if block.num_columns > 2 else None

    def items() -> Iterator[Item]:
        for index, cell in enumerate(block[_ITEM]):
            packed = cell.as_py()
            size = int.from_bytes(packed[:_SIZE_BYTES], "big")
            item = ray.cloudpickle.loads(pa.decompress(packed[_SIZE_BYTES:], size, "zstd", asbytes=True))
            item.size, item.position = size, item.position if table is None else index
            yield item

    return RowStream(items(), rows_left, table=table)


def _packed(item: Item) -> bytes:
    """Ray's sort keeps three copies of an item, which may itself hold a text as its line, its row and its request."""
    data = ray.cloudpickle.dumps(item)
    return len(data).to_bytes(_SIZE_BYTES, "big") + bytes(pa.compress(data, "zstd"))


def _key(item: Item) -> str:
    """Far shorter than the prompt, and yet two keys begin alike where their prompts do."""
    text = prompt_text(item.request).encode(errors="replace")
    # An encoder cares only for length. The longest go first, so that they leave no tail.
    length = f"{2**36 - 1 - len(text):09x}" if item.request and item.request.inputs else ""
    sums = "".join([f"{zlib.crc32(text[start : start + _STEP]):08x}" for start in range(0, len(text), _STEP)])
    return f"{length}{sums} {item.position:x}"  # Ray would put all equal keys into one block
