"""Items as two columns, by which Ray Data can sort them over the whole input."""

import zlib
from collections.abc import Iterator

import pyarrow as pa
import ray.cloudpickle

from raybatch.pipeline.ordering import prompt_text
from raybatch.records import Item

SORT_KEY, SORTED_ITEM = "__raybatch_key", "__raybatch_item"
_STEP = 256  # bytes of a prompt for each checksum in its key
_SIZE_BYTES = 8


def sortable(items: list[Item]) -> dict[str, pa.Array]:
    return {
        SORT_KEY: pa.array(map(_key, items), pa.large_string()),
        SORTED_ITEM: pa.array(map(_packed, items), pa.large_binary()),
    }


def sorted_items(block: pa.Table) -> Iterator[tuple[Item, int]]:
    for cell in block[SORTED_ITEM] if block.num_rows else ():
        packed = cell.as_py()
        size = int.from_bytes(packed[:_SIZE_BYTES], "big")
        yield ray.cloudpickle.loads(pa.decompress(packed[_SIZE_BYTES:], size, "zstd", asbytes=True)), size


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
