"""Model folders with random weights, around a tokenizer that the user gives."""

import hashlib
import json
import math
import os
import re
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.contenders import Row

_CHAT_TEMPLATE = "{% for each in messages %}{{ each.role }}: {{ each.content }}\n{% endfor %}assistant:"
# With these, vLLM and raybatch both take the mean of the tokens, and normalise it.
_POOLING_FILES = {
    "modules.json": [
        {"path": "", "type": "sentence_transformers.models.Transformer"},
        {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
        {"path": "2_Normalize", "type": "sentence_transformers.models.Normalize"},
    ],
    "1_Pooling/config.json": {"pooling_mode_mean_tokens": True},
}


def model_folder(config: Row, tokenizer: Path, home: Path) -> Path:
    """Return the folder of a model with this config. It is made once, and then kept in `home`."""
    resolved = json.dumps([config, str(tokenizer.resolve()), Path(__file__).read_text()])
    folder = home / f"{config['model_type']}-{hashlib.sha256(resolved.encode()).hexdigest()[:8]}"
    if not folder.exists():
        home.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=home) as unfinished:
            _make(config, tokenizer, Path(unfinished, "model"))
            Path(unfinished, "model").rename(folder)
    return folder


def _make(fields: Row, tokenizer_folder: Path, folder: Path) -> None:
    import torch
    from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder)
    tokenizer.chat_template = tokenizer.chat_template or _CHAT_TEMPLATE
    tokenizer.model_max_length = fields["max_position_embeddings"]
    tokenizer.save_pretrained(folder)

    is_encoder = fields["model_type"] == "bert"
    special = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    vocabulary = max(fields.get("vocab_size", 0), len(tokenizer))
    config = AutoConfig.for_model(**fields | special | {"vocab_size": vocabulary})
    with torch.device("meta"):
        model = (AutoModel if is_encoder else AutoModelForCausalLM).from_config(config, dtype=torch.bfloat16)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    for name, content in _POOLING_FILES.items() if is_encoder else ():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))

    shards: dict[str, dict[str, Any]] = defaultdict(dict)  # one for each layer, so that threads fill them together
    for name, parameter in model.named_parameters():
        layer = re.search(r"\.(\d+)\.", name)
        shards[layer[1] if layer else name.split(".")[0]][name] = parameter.shape
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        paths = [folder / f"model-{name}.safetensors" for name in shards]
        list(pool.map(_write_shard, paths, shards.values(), [len(tokenizer)] * len(paths)))


def _write_shard(path: Path, shapes: dict[str, Any], known_tokens: int) -> None:
    import torch
    from safetensors.torch import save_file

    generator = torch.Generator().manual_seed(int.from_bytes(hashlib.sha256(path.name.encode()).digest()[:4]))
    tensors = {}
    for name, shape in shapes.items():
        tensor = tensors[name] = torch.empty(shape, dtype=torch.bfloat16)
        if len(shape) == 1:
            tensor.fill_(0 if name.endswith("bias") else 1)
        else:
            bound = math.sqrt(3 / shape[1])  # so that a layer's output is as large as its input
            tensor.uniform_(-bound, bound, generator=generator)
        if name.endswith(("lm_head.weight", "embed_tokens.weight")):
            tensor[known_tokens:] = 0  # an unknown token would cost nothing to decode, so none may be the likeliest
    save_file(tensors, path, metadata={"format": "pt"})
