"""One job description behind its three spellings: YAML keys, flags and Python keywords."""

import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, Literal, TypeVar
from urllib.parse import urlsplit

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from raybatch.errors import Refused, describe, suggest

JOB_FILE_SUFFIXES = (".yaml", ".yml")
MAX_JOB_FILE_BYTES = 1 << 20
PATH_FIELDS = ("input", "output", "hooks")
HOOK_FIELDS = ("preprocess", "postprocess")
_Fields = TypeVar("_Fields", bound=BaseModel)


class Job(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)

    input: str = Field(min_length=1, description="A file, folder or glob of JSONL, Parquet or CSV; local or s3://.")
    output: str = Field(
        min_length=1, description="A .jsonl or .parquet file, in input order, or else a folder of parts."
    )
    model: str = Field(min_length=1, description="A hub id, a folder or s3://; with an endpoint, its name there.")
    revision: str | None = Field(None, description="A hub model's branch, tag or commit.")
    engine: Literal["auto", "vllm", "transformers"] = Field(
        "auto", description="auto is vLLM where it can run, and otherwise transformers."
    )
    endpoint: str | None = Field(
        None, repr=False, description="An OpenAI-compatible server's URL, ending in /v1. The key is OPENAI_API_KEY."
    )
    task: Literal["generate"] = Field("generate", description="What the model does.")
    format: Literal["parquet", "jsonl"] | None = Field(None, description="A folder's parts; parquet by default.")
    prompt: str | None = Field(
        None, description="A Jinja template over the row. By default the messages, prompt or text column is used."
    )
    system: str | None = Field(None, description="A system message for rows that have none.")
    hooks: str | None = Field(None, description="A Python file that defines preprocess, postprocess or both.")
    preprocess: Callable[..., Any] | None = None
    postprocess: Callable[..., Any] | None = None
    output_schema: dict[str, Any] | None = Field(
        None, description='The types of the columns of postprocess, such as {"id": "int64", "tags": "list<string>"}.'
    )
    max_tokens: int | None = Field(None, ge=1, description="The longest answer, in tokens; 512 by default.")
    temperature: float | None = Field(None, ge=0, description="0 is greedy; 1 by default.")
    seed: int | None = Field(None, description="Gives each row a seed, from this one and the row's position.")
    sampling_params: dict[str, Any] = Field({}, description="Other sampling defaults, such as top_p, stop or n.")
    chat_template_kwargs: dict[str, Any] = Field({}, description="Switches for the model's chat template.")
    concurrency: int = Field(1, ge=1, le=4096, description="Replicas of the model.")
    batch_size: int = Field(32, ge=1, description="Rows in a batch; with an endpoint, a replica's open requests.")
    tensor_parallel_size: int | None = Field(None, ge=1, description="GPUs for each replica.")
    engine_kwargs: dict[str, Any] = Field({}, repr=False, description="Anything else for the engine.")
    order: Literal["window", "global", "input"] = Field(
        "window", description="Bring rows that share a prefix together within a window, over all the input, or not."
    )
    order_window: int = Field(10_000, ge=1, description="Rows within which prefixes and repeats are found.")
    ask_once: bool = Field(True, description="Compute identical greedy or seeded requests once.")
    gpu_hour_price: float | None = Field(None, ge=0, description="The price of a GPU for an hour, to report cost.")
    part_rows: int = Field(10_000, ge=1, description="The most rows in one committed part.")
    max_error_rate: float | None = Field(None, ge=0, le=1, description="Stop when a larger share of rows fails.")
    retry_failed: bool = Field(False, description="Redo the rows that failed.")
    overwrite: bool = Field(False, description="Remove what raybatch wrote to the output, and start again.")
    verbose: bool = Field(False, description="Show the logs of Ray, the engine and the hooks.")

    @field_validator("input", "output", "model", "hooks", mode="before")
    @classmethod
    def _path_as_text(cls, value: Any) -> Any:
        return os.path.expanduser(value) if isinstance(value, str | os.PathLike) else value

    @field_validator("output_schema", mode="before")
    @classmethod
    def _arrow_schema_as_mapping(cls, value: Any) -> Any:
        return dict(zip(value.names, value.types, strict=True)) if hasattr(value, "types") else value

    @field_validator("endpoint")
    @classmethod
    def _plain_url(cls, value: str | None) -> str | None:
        if value is None:
            return None
        url = urlsplit(value)
        if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
            raise ValueError("it must be a URL such as https://host/v1")
        if url.username or url.password or url.query:
            raise ValueError("it must hold no credentials and no query; set OPENAI_API_KEY instead")
        return value.rstrip("/")

    @property
    def sampling(self) -> dict[str, Any]:
        """The sampling defaults of the job, apart from its seed."""
        named = {"max_tokens": self.max_tokens, "temperature": self.temperature}
        return self.sampling_params | {name: value for name, value in named.items() if value is not None}


def is_job_file(path: object) -> bool:
    return str(path).lower().endswith(JOB_FILE_SUFFIXES)


def validated(kind: type[_Fields], fields: dict[str, Any], also_known: Collection[str] = ()) -> _Fields:
    for name in fields:
        if name not in kind.model_fields:
            raise Refused(f"Unknown field '{name}'.{suggest(name, [*kind.model_fields, *also_known])}")
    try:
        return kind(**fields)
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        if problem["type"] == "missing":
            in_file = f", or '{name}' in the job file" if kind is Job else ""
            raise Refused(f"The job has no {name}: give --{name}{in_file}.") from None
        raise Refused(f"Bad value for {name}: {problem['msg'].removeprefix('Value error, ')}.") from None


def load_job(fields: dict[str, Any], also_known: Collection[str] = ()) -> Job:
    """Make a job from fields. When `input` names a YAML file, the other fields override that file's."""
    if is_job_file(fields.get("input")):
        overrides = dict(fields)
        fields = read_job_file(Path(overrides.pop("input")).expanduser()) | overrides
    job = validated(Job, fields, also_known)
    if job.overwrite and job.retry_failed:
        raise Refused("--overwrite removes the rows that --retry-failed would redo. Give only one of them.")
    if job.endpoint and (job.engine != "auto" or job.revision):
        name = "revision" if job.revision else "engine"
        raise Refused(f"--{name} cannot be honoured with --endpoint: the server decides that.")
    return job


class _NoAliases(yaml.SafeLoader):
    """A few nested aliases can stand for gigabytes, and a job has no use for them."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            raise yaml.YAMLError("aliases (*name) are not supported")
        return super().compose_node(parent, index)


def read_job_file(path: Path) -> dict[str, Any]:
    """A job file's fields, with its paths taken as relative to the file."""
    try:
        if path.stat().st_size > MAX_JOB_FILE_BYTES:
            raise Refused(f"{path} is larger than the limit of 1 MiB for a job file.")
        loaded = yaml.load(path.read_bytes(), _NoAliases)
    except (OSError, ValueError, yaml.YAMLError, RecursionError) as error:
        hint = " Put quotes around a prompt that starts with {{." if "unhashable" in str(error) else ""
        raise Refused(f"Cannot read the job file {path}: {describe(error)}{hint}") from None
    if not isinstance(loaded, dict):
        raise Refused(f"{path} must hold 'name: value' lines, such as 'input: rows.jsonl'.")
    fields = {str(name).replace("-", "_"): value for name, value in loaded.items() if value is not None}
    for name in PATH_FIELDS:
        value = fields.get(name)
        if isinstance(value, str) and "://" not in value:
            fields[name] = os.path.normpath(path.parent / os.path.expanduser(value))
    model = fields.get("model")
    if isinstance(model, str) and (path.parent / model).is_dir():
        fields["model"] = str(path.parent / model)
    return fields
