"""Reads the names, types and shapes of a model's weights from the headers of its safetensors files."""

import json
import math
import re
from pathlib import Path

from raybatch import storage
from raybatch.datatypes import Row
from raybatch.errors import Refused, refusing
from raybatch.models import ResolvedModel

Tensors = dict[str, tuple[str, list[int]]]
_MAX_HEADER_BYTES = 100 << 20  # the limit of the safetensors format


def tensors_of(model: ResolvedModel) -> Tensors:
    """Return the type and shape of each of a model's tensors, or none if it has no safetensors files."""
    with refusing(f"Cannot read the headers of the weights of {model.source}"):
        folder = hub_cache_folder(model) if model.commit else model.source
        return tensors_in(folder) if folder else _on_the_hub(model)


def largest_tensor_bytes(model: ResolvedModel) -> int:
    """Return the stored size of the model's largest tensor, or 0 if it has no safetensors files."""
    return max((math.prod(shape) * bytes_of(kind) for kind, shape in tensors_of(model).values()), default=0)


def bytes_of(dtype: str) -> int:
    """Return the size of one value, for a type's name in torch or in a safetensors file."""
    bits = re.search(r"\d+", dtype)
    return max(1, int(bits[0]) // 8) if bits else 1


def tensors_in(folder: str) -> Tensors:
    """Return the type and shape of each tensor in a folder's safetensors files."""
    fs, root = storage.locate(folder)
    files = storage.list_files(fs, root, recursive=False)
    names = [name for name in files if name.endswith(".safetensors")]
    found: Tensors = {}
    for name in [name for name in names if name.startswith("model")] or names:  # some folders hold a second layout
        size = min(_MAX_HEADER_BYTES, int.from_bytes(storage.read(fs, f"{root}/{name}", 0, 8), "little"))
        header = json.loads(storage.read(fs, f"{root}/{name}", 8, 8 + size))
        header.pop("__metadata__", None)
        if any(8 + size + each["data_offsets"][1] > files[name]["size"] for each in header.values()):
            raise Refused(f"{folder}/{name} is cut short.")
        found |= {key: (each["dtype"], each["shape"]) for key, each in header.items()}
    return found


def hub_cache_folder(model: ResolvedModel) -> str | None:
    """Return the model's folder in the hub's local cache, if that has all the weights.

    A cluster may have a cache and no way to the hub.
    """
    from huggingface_hub import try_to_load_from_cache

    if not isinstance(config := try_to_load_from_cache(model.source, "config.json", revision=model.commit), str):
        return None
    folder = Path(config).parent
    index = folder / "model.safetensors.index.json"
    names = set(json.loads(index.read_bytes())["weight_map"].values()) if index.exists() else {"model.safetensors"}
    return str(folder) if all((folder / name).exists() for name in names) else None


def optional_file(model: ResolvedModel, name: str) -> bytes | None:
    """Return a file that a model need not have. Without the hub, a cached model has all that an engine will see."""
    try:
        return model.read(name) if model.commit or model.digest else None
    except Refused:
        if model.commit and hub_cache_folder(model):
            return None
        raise


def optional_json(model: ResolvedModel, name: str) -> Row:
    """Return the settings in an `optional_file`, or none."""
    data = optional_file(model, name)
    with refusing(f"Cannot read {name} of the model {model.source}"):
        return dict(json.loads(data or "{}"))


def _on_the_hub(model: ResolvedModel) -> Tensors:
    from huggingface_hub import get_safetensors_metadata
    from huggingface_hub.errors import NotASafetensorsRepoError

    try:
        files = get_safetensors_metadata(model.source, revision=model.commit).files_metadata
    except NotASafetensorsRepoError:
        return {}
    return {name: (each.dtype, each.shape) for file in files.values() for name, each in file.tensors.items()}
