"""Finds a model on the hub or in a folder, and identifies its exact version, without loading its weights."""

import copy
import functools
import hashlib
import json
import os
import posixpath
import re
import shutil
import uuid
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from raybatch import storage
from raybatch.datatypes import Row
from raybatch.errors import JobFailed, Refused, describe, refusing
from raybatch.runtime.cache_folders import cache_folder

_MODEL_FILES = (".json", ".safetensors", ".bin", ".pt", ".pth", ".model", ".txt", ".jinja", ".py", ".tiktoken")
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth")
_MISTRAL_TOKENIZER = re.compile(r"tokenizer\.model\.v\w+")  # stored digests leave it out
CONFIGS = ("config.json", "params.json")  # the second is all that some of Mistral's models have
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_DEFINITE_HUB_STATUSES = (400, 401, 403, 404)
_HUB_SECONDS = 10
_WHOLE_FILE_BYTES = 16 << 20
_QUICK_TO_READ_BYTES = 1 << 30
_SAMPLES, _SAMPLE_BYTES = 64, 16 << 10


@dataclass(frozen=True)
class ResolvedModel:
    """An exact version of a model or an adapter: its source, its commit or digest, and its config."""

    source: str
    commit: str | None = None  # of a hub model
    digest: str | None = None  # of a folder
    config: Row = field(default_factory=dict, repr=False)
    is_own: bool = False  # any file or folder, which the user's predictor loads
    is_adapter: bool = False

    @property
    def is_remote_folder(self) -> bool:
        return "://" in self.source

    @functools.cached_property
    def identity(self) -> str:
        """The model's identity in cache keys.

        The digest only samples large files, which is not enough for a cache. This may tell a copy of them from the
        original.
        """
        if not self.digest:
            return f"{self.source}@{self.commit}"
        fs = storage.locate(self.source)[0]
        root, sizes = _model_files(self.source, self.is_own)
        digest = hashlib.sha256(self.digest.encode())
        is_quick_to_read = storage.is_local(fs) and sum(sizes.values()) <= _QUICK_TO_READ_BYTES
        for name, size in sizes.items():
            if size > _WHOLE_FILE_BYTES or _MISTRAL_TOKENIZER.fullmatch(name):
                details = storage.info(fs, path := f"{root}/{name}")
                mark = _sha256_of(path) if is_quick_to_read else details.get("ETag") or details.get("mtime")
                digest.update(str(mark or uuid.uuid4()).encode())
        return digest.hexdigest()[:32]

    def setting(self, *names: str) -> Any:
        """Return the first of these settings that the config has, preferring that of the language model."""
        scopes = (self.config.get("text_config") or {}, self.config)
        return next((scope[name] for scope in scopes for name in names if scope.get(name)), None)

    @property
    def context(self) -> int | None:
        return self.setting("max_position_embeddings", "n_positions")  # type: ignore[no-any-return]

    @property
    def attention_heads(self) -> int | None:
        return self.setting("num_attention_heads", "n_head", "n_heads")  # type: ignore[no-any-return]

    @property
    def reads_images(self) -> bool:
        return "vision_config" in self.config or "vision_encoder" in self.config

    @property
    def may_be_mistral(self) -> bool:
        """Whether this may be a Mistral model, with its own kind of tokenizer. Their own layout names no type."""
        return "tral" in self.config.get("model_type", "mistral")

    def is_a(self, *endings: str) -> bool:
        """Return whether one of the model's architectures has one of these endings."""
        return any(name.endswith(endings) for name in self.config.get("architectures") or ())

    def with_defaults(self) -> "ResolvedModel":
        """Return the model with the defaults that its text_config leaves out. This imports transformers."""
        if text := self.config.get("text_config"):
            with suppress(ImportError, ValueError, TypeError):  # as for a model with code of its own
                from transformers import AutoConfig

                whole = AutoConfig.for_model(**copy.deepcopy(self.config)).get_text_config().to_dict()
                return replace(self, config=self.config | {"text_config": whole | text})
        return self

    def read_json(self, name: str) -> Any:
        data = self.read(name)
        with refusing(f"Cannot read {name} of the model {self.source}"):
            return data and json.loads(data)

    def read(self, name: str) -> bytes | None:
        """Return one of the model's files, or None if it has no such file."""
        from huggingface_hub import errors, hf_hub_download

        try:
            url = hf_hub_download(self.source, name, revision=self.commit) if self.commit else f"{self.source}/{name}"
            return storage.read(*storage.locate(str(url)))
        except Exception as error:
            if isinstance(error, errors.EntryNotFoundError | FileNotFoundError) and not is_hub_unreachable(error):
                return None
            raise Refused(f"Cannot read {name} of the model {self.source}: {describe(error)}") from None

    def local_source(self, weights: bool = True) -> str:
        """Return the path or hub id that from_pretrained can load. A remote folder is copied once to each node."""
        if self.is_own and self.commit:
            from huggingface_hub import snapshot_download

            return str(snapshot_download(self.source, revision=self.commit))
        if self.is_adapter and self.commit:
            _first_on_hub(self.source, (ADAPTER_CONFIG,), self.commit)
            return str(_first_on_hub(self.source, ADAPTER_WEIGHTS, self.commit).parent)
        if not self.is_remote_folder:
            if weights and self.digest and not self.is_own:  # a predictor may keep files of its own there
                self._check(self.source)
            return self.source
        from filelock import FileLock

        fs, path = storage.locate(self.source)
        root, sizes = _model_files(self.source, self.is_own)
        folder = cache_folder() / "models" / str(self.digest)
        folder.mkdir(parents=True, exist_ok=True)
        local = str(folder / posixpath.relpath(path, root))
        with FileLock(f"{folder}.lock"):
            for name, size in sizes.items():
                target = folder / name
                if not target.exists() and (weights or not name.endswith(_WEIGHTS)):
                    unfinished = folder / ".partial"
                    storage.download(fs, f"{root}/{name}", size, str(unfinished))
                    target.parent.mkdir(parents=True, exist_ok=True)
                    shutil.move(unfinished, target)
            if weights and self.digest and not (checked := folder / ".checked").exists():
                try:
                    self._check(local)
                except JobFailed:
                    shutil.rmtree(folder)  # other jobs would take it for the model with this digest
                    raise
                checked.touch()
        return local

    def _check(self, folder: str) -> None:
        """Fail if the files no longer have the digest. A replica may load the model hours after the job began."""
        if resolve_folder(folder, self.is_own, self.is_adapter).digest != self.digest:
            raise JobFailed(f"The model's files changed during the run: {self.source}.")


def _sha256_of(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_hub_unreachable(error: Exception) -> bool:
    """Return whether the hub failed to answer. Its client says the same of a mirror that answers with a bare 404."""
    from huggingface_hub import constants, errors

    if (status := getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)) is not None:
        return status not in _DEFINITE_HUB_STATUSES
    return isinstance(error, errors.LocalEntryNotFoundError) and not constants.HF_HUB_OFFLINE


def is_folder(source: str) -> bool:
    """Return whether a source is a path or a URL, and not a hub id."""
    return "://" in source or os.path.exists(source) or source.startswith((".", "/")) or source.endswith(_WEIGHTS)


def resolve(source: str, revision: str | None = None, is_own: bool = False) -> ResolvedModel:
    """Return the exact model that a hub id, a path or a URL names now, or refuse."""
    if not is_folder(source):
        return _resolve_hub(source, revision, is_own)
    if revision:
        raise Refused(f"revision cannot be honoured: {source} is a folder, not a hub model.")
    with refusing(f"Cannot read the model {source}"):
        return resolve_folder(source, is_own)


def _first_on_hub(name: str, files: tuple[str, ...], revision: str | None) -> Path:
    """Download the first of these files that a hub model has, and return its path."""
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, files[0], revision=revision))
    except errors.EntryNotFoundError as error:
        if files[1:]:
            with suppress(errors.EntryNotFoundError):
                return _first_on_hub(name, files[1:], revision)
        raise error


def resolve_on_hub(name: str, revision: str | None, is_adapter: bool = False) -> ResolvedModel:
    """Return a hub model or adapter, pinned to its commit."""
    path = _first_on_hub(name, (ADAPTER_CONFIG,) if is_adapter else CONFIGS, revision)
    # The hub's cache keeps each file in a folder named after its commit.
    return ResolvedModel(name, commit=path.parent.name, config=json.loads(path.read_bytes()), is_adapter=is_adapter)


def _resolve_hub(name: str, revision: str | None, is_own: bool) -> ResolvedModel:
    from huggingface_hub import model_info

    try:
        if is_own:  # which need not have a config
            return ResolvedModel(name, commit=model_info(name, revision=revision).sha, is_own=True)
        return resolve_on_hub(name, revision)
    except Exception as error:
        at = f" at revision '{revision}'" if revision else ""
        raise Refused(
            f"The model '{name}'{at} is not a folder, and the hub did not give it ({describe(error, 160)}). "
            "Check the name; a gated or private model needs HF_TOKEN."
        ) from None


def stored_size(source: str, revision: str | None, is_own: bool) -> tuple[ResolvedModel, int]:
    """Return where a model is, and the bytes of the files that a replica loads. This reads none of them."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url, model_info

    if is_folder(source):
        return ResolvedModel(source), sum(_model_files(source, is_own)[1].values())
    info = model_info(source, revision=revision, timeout=_HUB_SECONDS)
    names = [file.rfilename for file in info.siblings]
    urls = [hf_hub_url(source, name, revision=revision) for name in (names if is_own else files_to_load(names))]
    with ThreadPoolExecutor(16) as pool:  # a mirror's listing may have no sizes
        return ResolvedModel(source, commit=info.sha), sum(file.size for file in pool.map(get_hf_file_metadata, urls))


def _model_files(source: str, is_own: bool) -> tuple[str, dict[str, int]]:
    """Return a model's folder, and the sizes of the files in it that a replica loads."""
    fs, root = storage.locate(source)
    if is_own and storage.is_file(fs, root):
        return posixpath.dirname(root), {posixpath.basename(root): storage.info(fs, root)["size"]}
    sizes = {name: info["size"] for name, info in sorted(storage.list_files(fs, root).items())}
    visible = [name for name in sizes if not re.search(r"(^|/)(\.|__pycache__)", name)]
    names = visible if is_own else files_to_load(sizes)
    return root, {name: sizes[name] for name in names}


def files_to_load(names: Iterable[str]) -> list[str]:
    """Return the names of the files that an engine loads, without other layouts of the same weights.

    sentence-transformers keeps its pooling in numbered folders, so those are included.
    """
    names = [name for name in names if name.endswith(_MODEL_FILES) or _MISTRAL_TOKENIZER.fullmatch(name)]
    names = [name for name in names if re.fullmatch(r"(\d+_\w+/)?[^/]+", name)]
    if any(name.endswith(".safetensors") and "/" not in name for name in names):
        return [name for name in names if name.endswith(".safetensors") or not name.endswith(_WEIGHTS)]
    return names


def resolve_folder(source: str, is_own: bool = False, is_adapter: bool = False) -> ResolvedModel:
    """Return the model in a folder, with a digest of its files."""
    fs, path = storage.locate(source)
    root, sizes = _model_files(source, is_own)
    if is_own and not sizes:
        raise Refused(f"There is no model at {source}.")
    config_name = next((name for name in ([ADAPTER_CONFIG] if is_adapter else CONFIGS) if name in sizes), None)
    if is_adapter and not (config_name and sizes.keys() & ADAPTER_WEIGHTS):
        raise Refused(f"it has no {ADAPTER_WEIGHTS[0] if config_name else ADAPTER_CONFIG}.")
    if not (is_own or config_name):
        advice = " A file of weights needs --predictor." if storage.is_file(fs, path) else ""
        advice += " Give an adapter as --lora, and its base as --model." if ADAPTER_CONFIG in sizes else ""
        raise Refused(f"There is no model at {source}: it has no config.json.{advice}")
    if not is_own and not any(name.endswith(_WEIGHTS) for name in sizes):
        raise Refused(f"The model at {source} has no weights, such as model.safetensors.")
    digest = hashlib.sha256()
    for name, size in sizes.items():
        if _MISTRAL_TOKENIZER.fullmatch(name) and not is_own:
            continue
        digest.update(f"{name}:{size}".encode())
        # Reading all the weights would take minutes, and training changes them throughout.
        starts = [0] if size <= _WHOLE_FILE_BYTES else list(range(0, size, size // _SAMPLES))
        ends = [size] if size <= _WHOLE_FILE_BYTES else [min(size, start + _SAMPLE_BYTES) for start in starts]
        with ThreadPoolExecutor(16) as pool:
            for sample in pool.map(partial(storage.read, fs, f"{root}/{name}"), starts, ends) if size else ():
                digest.update(sample)
    config = {} if is_own else json.loads(storage.read(fs, f"{root}/{config_name}"))
    return ResolvedModel(storage.url_of(fs, path), None, digest.hexdigest()[:32], config, is_own, is_adapter)
