"""Settings for Run:ai's model streamer, with which vLLM reads weights from a store without a copy on disk."""

import os

from raybatch import storage
from raybatch.models import Model, weights
from raybatch.records import Fields

_FORMATS = ("runai_streamer", "runai_streamer_sharded")
_LIMIT_VARIABLE = "RUNAI_STREAMER_MEMORY_LIMIT"
_COPIED_VARIABLE = "VLLM_RAY_EXTRA_ENV_VARS_TO_COPY"  # names the variables that workers on other nodes get
_USUAL_BUFFER_BYTES = 4 << 30


def is_used(engine_kwargs: Fields) -> bool:
    """True if vLLM is to read the weights with Run:ai's model streamer, without a copy on disk."""
    return engine_kwargs.get("load_format") in _FORMATS


def buffer_bytes(largest_tensor_bytes: int) -> int:
    """Return the size of one GPU's buffer. The streamer's own is 40 GB, and it refuses one that a tensor exceeds."""
    return max(_USUAL_BUFFER_BYTES, largest_tensor_bytes)


def environment(model: Model) -> dict[str, str]:
    """Return the variables that bound the streamer's memory, and point its own S3 client at the model's bucket."""
    wanted = {_LIMIT_VARIABLE: str(buffer_bytes(weights.largest_tensor_bytes(model)))}
    if bundle := os.environ.get("REQUESTS_CA_BUNDLE"):
        wanted["AWS_CA_BUNDLE"] = bundle
    if endpoint := storage.s3_endpoint(os.environ):
        # That client knows no connection's variable, and would take the bucket for a host.
        wanted |= {"AWS_ENDPOINT_URL": endpoint, "RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING": "0"}
    variables = {name: os.environ.get(name) or value for name, value in wanted.items()}
    if model.is_remote_folder and (region := storage.bucket_region(*storage.locate(model.source))):
        variables |= {"AWS_REGION": region, "AWS_DEFAULT_REGION": region}
    copied = {*variables, *os.environ.get(_COPIED_VARIABLE, "").split(",")} - {""}
    return variables | {_COPIED_VARIABLE: ",".join(sorted(copied))}
