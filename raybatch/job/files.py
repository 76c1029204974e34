"""Job files, and the small JSON files that a job names."""

import io
import json
import os
from pathlib import Path

import yaml

from raybatch.datatypes import Fields, without_nulls
from raybatch.errors import Refused, describe
from raybatch.user_code.pydantic_schema import ModelSchema

MAX_FILE_BYTES = 1 << 20
_PATH_FIELDS = ("input", "output", "hooks", "predictor", "json_schema", "tools", "cache", "steps", "pod_template")
_PATHS_OR_HUB_IDS = ("model", "lora", "proxy_model")
# A job file may describe the job's own cluster too. It runs anywhere else without them.
CLUSTER_KEYS = (
    *("image", "workers", "worker_gpus", "worker_cpus", "worker_memory", "worker_disk", "shared_memory"),
    *("secrets", "volumes", "queue", "priority_class", "pod_template"),
)


def is_job_file(path: object) -> bool:
    return str(path).lower().endswith((".yaml", ".yml"))


def expand_user(given: object) -> object:
    """Return a path with ~ expanded, and any other value as it is."""
    return os.path.expanduser(given) if isinstance(given, str | os.PathLike) else given


def not_blank(value: str | None) -> str | None:
    """Return a text as it is, or raise ValueError if it is blank."""
    if value is not None and not value.strip():
        raise ValueError("it is empty")
    return value


def load_json_value(given: object) -> object:
    """Return a JSON value, given as a Pydantic model, a file, JSON text, or the value itself."""
    if hasattr(given, "model_json_schema"):
        return ModelSchema(given if isinstance(given, type) else type(given))
    if not isinstance(given, str | os.PathLike):
        return given
    try:
        return json.loads(str(given) if _is_json_text(given) else _read_small(Path(given).expanduser()))
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(f"cannot read {given!s:.200}: {describe(error).rstrip('.')}") from None


def _is_json_text(value: object) -> bool:
    return isinstance(value, str) and value.lstrip().startswith(("{", "[")) and value.rstrip().endswith(("}", "]"))


def _read_small(path: Path) -> bytes:
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise Refused("it is larger than the limit of 1 MiB.")
    return data


class _NoAliases(yaml.SafeLoader):
    """A YAML loader that refuses aliases.

    A few nested aliases can stand for gigabytes, and a job has no use for them.
    """

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        if self.check_event(yaml.AliasEvent):
            raise yaml.YAMLError("aliases (*name) are not supported")
        return super().compose_node(parent, index)


def read_yaml(path: Path) -> object:
    """Return the value in a small YAML file that has no aliases."""
    # From a stream, an error names its line and does not quote it, as it may hold a secret.
    return yaml.load(io.BytesIO(_read_small(path)), _NoAliases)


def read_job_file(path: Path) -> Fields:
    """Return a job file's fields, with its paths taken as relative to the file."""
    try:
        loaded = read_yaml(path)
    except (OSError, ValueError, yaml.YAMLError, RecursionError) as error:
        hints = {"unhashable": " Put quotes around a prompt that starts with {{.", "escape": " Write paths with /."}
        hint = next((text for sign, text in hints.items() if sign in str(error)), "")
        raise Refused(f"Cannot read the job file {path}: {describe(error)}{hint}") from None
    if not isinstance(loaded, dict):
        raise Refused(f"{path} must hold 'name: value' lines, such as 'input: rows.jsonl'.")
    fields = without_nulls(_with_resolved_paths(path, loaded))
    if isinstance(steps := fields.get("steps"), list):  # where a null takes a default away
        fields["steps"] = [_with_resolved_paths(path, each) if isinstance(each, dict) else each for each in steps]
    return fields


def _with_resolved_paths(path: Path, given: Fields) -> Fields:
    fields = {str(name).replace("-", "_"): value for name, value in given.items()}
    for name in _PATH_FIELDS:
        value = fields.get(name)
        if isinstance(value, str) and value and "://" not in value and not _is_json_text(value):
            fields[name] = _relative_to(path, value)
    for name in _PATHS_OR_HUB_IDS:
        if isinstance(value := fields.get(name), str) and value and os.path.exists(_relative_to(path, value)):
            fields[name] = _relative_to(path, value)
    return fields


def _relative_to(job_file: Path, written: str) -> str:
    """Resolve a path against the job file's folder. A file saved on Windows has backslashes in its paths."""
    return os.path.normpath(job_file.parent / os.path.expanduser(written.replace("\\", "/")))
