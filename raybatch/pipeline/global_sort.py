"""Encodes items as a key column and a value column, so that Ray Data can sort the whole input."""

import zlib
from collections.abc import Iterator

import pyarrow as pa

from raybatch.datatypes import Item, chunked
from raybatch.pipeline.batch import RowStream, decode_item, encode_item
from raybatch.pipeline.ordering import MAX_BATCH_ROWS, prompt_text, size_with_prompt

KEY = "__raybatch_key"
_ITEM = "__raybatch_item"
_BYTES_PER_CHECKSUM = 256  # bytes of a prompt for each checksum in its key
_SIZE_BYTES = 8
_BLOCK_BYTES = 16 << 20


def with_keys(batch: RowStream) -> Iterator[pa.Table]:
    """Yield the rows as tables with a sort key and the encoded item."""
    for items in chunked(batch.items, size_with_prompt, _BLOCK_BYTES, MAX_BATCH_ROWS):
        keys = pa.array(map(_key, items), pa.large_string())
        packed = pa.array(map(_encoded, items), pa.large_binary())
        if batch.table is None:
            yield pa.table({KEY: keys, _ITEM: packed})
        else:
            rows = batch.table.take([item.position for item in items])
            yield rows.append_column(KEY, keys).append_column(_ITEM, packed)


def stream_of(block: pa.Table, rows_left: int) -> RowStream:
    """Decode a sorted block into its items."""
    table = block.drop_columns([KEY, _ITEM]) if block.num_columns > 2 else None

    def items() -> Iterator[Item]:
        for index, cell in enumerate(block[_ITEM]):
            packed = cell.as_py()
            size = int.from_bytes(packed[:_SIZE_BYTES], "big")
            item = decode_item(pa.decompress(packed[_SIZE_BYTES:], size, "zstd", asbytes=True))
            item.size = size
            item.position = item.position if table is None else index
            yield item

    return RowStream(items(), rows_left, table=table)


def _encoded(item: Item) -> bytes:
    """Return an item pickled and compressed.

    Ray's sort keeps three copies of an item, which may itself hold a text as its line, its row and its request.
    """
    data = encode_item(item)
    return len(data).to_bytes(_SIZE_BYTES, "big") + bytes(pa.compress(data, "zstd"))


def _key(item: Item) -> str:
    """Return an item's sort key. It is far shorter than the prompt, yet two keys begin alike where their prompts do."""
    text = prompt_text(item.request).encode(errors="replace")
    # An encoder cares only for length. The longest go first, so that they leave no tail.
    length = f"{2**36 - 1 - len(text):09x}" if item.request and item.request.inputs else ""
    starts = range(0, len(text), _BYTES_PER_CHECKSUM)
    sums = "".join([f"{zlib.crc32(text[start : start + _BYTES_PER_CHECKSUM]):08x}" for start in starts])
    return f"{length}{sums} {item.position:x}"  # Ray would put all equal keys into one block
