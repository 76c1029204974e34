"""One job description behind its three spellings: YAML keys, flags and Python keywords."""

import json
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, Literal, TypeVar
from urllib.parse import urlsplit

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from raybatch.errors import Refused, describe, suggest
from raybatch.records import JSON_TEXT, Task

JOB_FILE_SUFFIXES = (".yaml", ".yml")
MAX_JOB_FILE_BYTES = 1 << 20
PATH_FIELDS = ("input", "output", "hooks", "predictor", "json_schema", "tools")
HOOK_FIELDS = ("preprocess", "postprocess")
WINDOW_ROWS = 10_000
_Fields = TypeVar("_Fields", bound=BaseModel)


class ModelFields(BaseModel):
    """A model and its replicas."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)

    model: str = Field(min_length=1, description="A hub id, a folder or s3://; with an endpoint, its name there.")
    revision: str | None = Field(None, description="A hub model's branch, tag or commit.")
    engine: Literal["auto", "vllm", "transformers"] = Field(
        "auto", description="auto is vLLM where it can run, and otherwise transformers."
    )
    task: Task = Field("generate", description="What the model does; with a predictor, classify unless given.")
    pooling: Literal["cls", "mean", "last"] | None = Field(None, description="Overrides an embedding model's own.")
    concurrency: int = Field(1, ge=1, le=4096, description="Replicas of the model.")
    batch_size: int = Field(32, ge=1, description="Rows in a batch; with an endpoint, a replica's open requests.")
    tensor_parallel_size: int | None = Field(None, ge=1, description="GPUs for each replica of vLLM.")
    gpus_per_replica: float | None = Field(
        None, ge=0, description="GPUs for a replica of another engine, such as 0.25."
    )
    engine_kwargs: dict[str, Any] = Field({}, repr=False, description="Anything else for the engine or the predictor.")

    @field_validator("input", "output", "model", "hooks", "predictor", "data_dir", mode="before", check_fields=False)
    @classmethod
    def _path_as_text(cls, value: Any) -> Any:
        return os.path.expanduser(value) if isinstance(value, str | os.PathLike) else value


class Work(ModelFields):
    """What is done to each row."""

    endpoint: str | None = Field(
        None, repr=False, description="An OpenAI-compatible server's URL, ending in /v1. The key is OPENAI_API_KEY."
    )
    predictor: str | type | None = Field(
        None, description="A Python file whose class Predictor loads --model, such as a .pt file, and predicts."
    )
    prompt: str | None = Field(
        None, description="A Jinja template over the row. By default the messages, prompt or text column is used."
    )
    system: str | None = Field(None, description="A system message for rows that have none.")
    image_column: str | None = Field(None, description="A column of images, as paths, URLs or bytes.")
    hooks: str | None = Field(None, description="A Python file that defines preprocess, postprocess or both.")
    preprocess: Callable[..., Any] | None = None
    postprocess: Callable[..., Any] | None = None
    output_schema: dict[str, Any] | None = Field(
        None, description='The types of the columns of postprocess, such as {"id": "int64", "tags": "list<string>"}.'
    )
    row_timeout: float | None = Field(
        None, gt=0, description="Seconds after which a hook or predictor that is stuck on a row makes it an error."
    )
    max_tokens: int | None = Field(None, ge=1, description="The longest answer, in tokens; 512 by default.")
    temperature: float | None = Field(None, ge=0, description="0 is greedy; 1 by default.")
    sampling_params: dict[str, Any] = Field({}, description="Other sampling defaults, such as top_p, stop or n.")
    chat_template_kwargs: dict[str, Any] = Field({}, description="Switches for the model's chat template.")
    json_schema: Any = Field(None, description="A file with the JSON schema that every answer follows.")
    choices: Any = Field(None, description="The only answers, as in yes,no.")
    tools: Any = Field(None, description="A JSON file of tool definitions, for rows that have none.")
    truncate: bool = Field(False, description="Cut a text that is too long to embed or classify.")
    input_type: Literal["query", "passage"] | None = Field(None, description="Picks an embedding model's own prompt.")
    order: Literal["window", "global", "input"] = Field(
        "window", description="Bring rows that share a prefix together within a window, over all the input, or not."
    )
    order_window: int = Field(WINDOW_ROWS, ge=1, description="Rows within which prefixes and repeats are found.")
    ask_once: bool = Field(True, description="Compute identical greedy or seeded requests once.")

    @model_validator(mode="before")
    @classmethod
    def _a_predictor_classifies(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return {"task": "classify"} | fields if fields.get("predictor") else fields

    @field_validator("json_schema", "tools")
    @classmethod
    def _json_value(cls, value: Any) -> Any:
        """From a Pydantic model, a file, JSON text, or the value itself."""
        if hasattr(value, "model_json_schema"):
            return value.model_json_schema()
        if not isinstance(value, str | os.PathLike):
            return value
        try:
            return json.loads(str(value) if _is_json_text(value) else _read_small(Path(value).expanduser()))
        except (OSError, ValueError, RecursionError) as error:
            raise ValueError(f"cannot read {value!s:.200}: {describe(error).rstrip('.')}") from None

    @field_validator("choices")
    @classmethod
    def _list_of_texts(cls, value: Any) -> list[str] | None:
        if value is None:
            return None
        choices = [each.strip() for each in value.split(",")] if isinstance(value, str) else value
        if not isinstance(choices, list | tuple) or not choices or any(isinstance(each, bool) for each in choices):
            raise ValueError("it must be a list of texts. In YAML, put quotes around yes, no, true and false")
        return [str(each) for each in choices]

    @field_validator("output_schema", mode="before")
    @classmethod
    def _arrow_schema_as_mapping(cls, value: Any) -> Any:
        if not hasattr(value, "types"):
            return value
        return {each.name: "json" if each.metadata == JSON_TEXT else each.type for each in value}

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


class Job(Work):
    """Work from file to file."""

    input: str = Field(min_length=1, description="A file, folder or glob; local or s3://.")
    output: str = Field(
        min_length=1, description="A .jsonl or .parquet file, in input order, or else a folder of parts."
    )
    format: Literal["parquet", "jsonl"] | None = Field(None, description="A folder's parts; parquet by default.")
    quoting: Literal["csv", "none"] | None = Field(
        None, description="Whether quotes enclose a TSV's cells, where the file does not show it."
    )
    seed: int | None = Field(None, description="Gives each row a seed, from this one and the row's position.")
    served_model_name: str | None = Field(None, description="Another name by which batch lines may ask for the model.")
    gpu_hour_price: float | None = Field(None, ge=0, description="The price of a GPU for an hour, to report cost.")
    part_rows: int = Field(10_000, ge=1, description="The most rows in one committed part.")
    max_error_rate: float | None = Field(None, ge=0, le=1, description="Stop when a larger share of rows fails.")
    retry_failed: bool = Field(False, description="Redo the rows that failed.")
    overwrite: bool = Field(False, description="Remove what raybatch wrote to the output, and start again.")
    verbose: bool = Field(False, description="Show the logs of Ray, the engine and the hooks.")


def _is_json_text(value: object) -> bool:
    return isinstance(value, str) and value.lstrip().startswith(("{", "[")) and value.rstrip().endswith(("}", "]"))


def _read_small(path: Path) -> bytes:
    with path.open("rb") as file:
        data = file.read(MAX_JOB_FILE_BYTES + 1)
    if len(data) > MAX_JOB_FILE_BYTES:
        raise Refused("it is larger than the limit of 1 MiB.")
    return data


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
            raise Refused(f"The job has no {name}: give --{name.replace('_', '-')}{in_file}.") from None
        raise Refused(f"Bad value for {name}: {problem['msg'].removeprefix('Value error, ')}.") from None


def load_job(fields: dict[str, Any], also_known: Collection[str] = ()) -> Job:
    """Make a job from fields. When `input` names a YAML file, the other fields override that file's."""
    if is_job_file(fields.get("input")):
        overrides = dict(fields)
        fields = read_job_file(Path(overrides.pop("input")).expanduser()) | overrides
    job = validated(Job, fields, also_known)
    if job.overwrite and job.retry_failed:
        raise Refused("--overwrite removes the rows that --retry-failed would redo. Give only one of them.")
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
        loaded = yaml.load(_read_small(path), _NoAliases)
    except (OSError, ValueError, yaml.YAMLError, RecursionError) as error:
        hints = {"unhashable": " Put quotes around a prompt that starts with {{.", "escape": " Write paths with /."}
        hint = next((text for sign, text in hints.items() if sign in str(error)), "")
        raise Refused(f"Cannot read the job file {path}: {describe(error)}{hint}") from None
    if not isinstance(loaded, dict):
        raise Refused(f"{path} must hold 'name: value' lines, such as 'input: rows.jsonl'.")
    fields = {str(name).replace("-", "_"): value for name, value in loaded.items() if value is not None}
    for name in PATH_FIELDS:
        value = fields.get(name)
        if isinstance(value, str) and "://" not in value and not _is_json_text(value):
            fields[name] = _beside(path, value)
    if isinstance(model := fields.get("model"), str) and os.path.exists(_beside(path, model)):
        fields["model"] = _beside(path, model)
    return fields


def _beside(job_file: Path, written: str) -> str:
    """A file saved on Windows has backslashes in its paths."""
    return os.path.normpath(job_file.parent / os.path.expanduser(written.replace("\\", "/")))
