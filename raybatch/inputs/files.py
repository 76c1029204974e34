"""Which files an input names, and what identifies each of them."""

import hashlib
import io
import logging
import posixpath
import re
from dataclasses import dataclass, field
from typing import IO, Any
from urllib.parse import unquote

import pyarrow as pa

from raybatch import storage
from raybatch.errors import Refused, describe

log = logging.getLogger(__name__)

_FORMATS = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".csv": "csv",
    ".tsv": "csv",
}
_IMAGES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff")
_CODECS = {".gz": "gzip", ".zst": "zstd"}
_EXPECTED = ".jsonl, .json, .parquet, .csv or an image's extension; text may also be .gz or .zst"


@dataclass
class InputFile:
    url: str
    name: str  # within the input, so that it survives a copy
    size: int
    stamp: str  # changes with every write, and spares an untouched file from being read again
    format: str
    codec: str | None = None
    digest: str = ""
    partition: dict[str, str | None] = field(default_factory=dict)
    dialect: dict[str, Any] = field(default_factory=dict)

    def open(self) -> IO[bytes]:
        """The file's bytes, decompressed."""
        fs, path = storage.locate(self.url)
        raw = fs.open(path, "rb")
        # fsspec's own files cannot limit a readline.
        return io.BufferedReader(pa.CompressedInputStream(raw, self.codec) if self.codec else raw, 1 << 16)

    def read_digest(self) -> str:
        fs, path = storage.locate(self.url)
        digest = hashlib.sha256()
        with fs.open(path, "rb") as raw:
            while block := raw.read(1 << 20):
                digest.update(block)
        return digest.hexdigest()

    def is_untouched(self) -> bool:
        fs, path = storage.locate(self.url)
        return _stamp(storage.info(fs, path)) == self.stamp


def find_files(source: str) -> list[InputFile]:
    """The files of a file, folder or glob, in the order in which their rows are numbered."""
    fs, path = storage.locate(source)
    try:
        # A name that exists is never a pattern, so "rows [1].csv" is just a file.
        if fs.isfile(path):
            root = posixpath.dirname(path)
            found = {posixpath.basename(path): storage.info(fs, path)}
        else:
            root, found = _expand(fs, path)
    except Exception as error:
        raise Refused(f"Cannot read the input {source}: {describe(error)}") from None
    if not found:
        raise Refused(f"The input {source} does not exist, or holds no files.")
    files = [_describe(storage.url_of(fs, f"{root}/{name}"), name, found[name]) for name in sorted(found, key=_natural)]
    # Images are rows only where there is no table, which would list them.
    tables = [file for file in files if file.format not in ("", "image")]
    readable = tables or [file for file in files if file.format]
    if not readable:
        raise Refused(f"Cannot tell the format of {files[0].url}. The name must end in {_EXPECTED}.")
    if not any(file.size for file in readable):
        raise Refused(f"The input has no rows: {source} is empty.")
    if skipped := [file.name for file in files if not file.format and file.size]:
        log.warning(
            "Skipping %d file(s) that are not JSONL, Parquet, CSV or images, such as %s.", len(skipped), skipped[0]
        )
    return [file for file in readable if file.size or not tables]


def _expand(fs: Any, path: str) -> tuple[str, dict[str, dict[str, Any]]]:
    root, found = path, storage.list_files(fs, path)
    if not found and (magic := re.search(r"[*?\[]", path)):
        root = posixpath.dirname(path[: magic.start()])
        for match, info in fs.glob(path, detail=True).items():
            name = posixpath.relpath(match, root)
            info = storage.info(fs, match) if info.get("islink") else info
            if info["type"] == "directory":
                found |= {f"{name}/{inner}": each for inner, each in storage.list_files(fs, match).items()}
            else:
                found[name] = info
    return root, {name: info for name, info in found.items() if not storage.is_hidden(name)}


def _describe(url: str, name: str, info: dict[str, Any]) -> InputFile:
    stem, suffix = posixpath.splitext(name.lower())
    codec = _CODECS.get(suffix)
    kind = _FORMATS.get(posixpath.splitext(stem)[1] if codec else suffix, "image" if suffix in _IMAGES else "")
    folders = (folder.partition("=") for folder in name.split("/")[:-1])
    partition = {
        unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        for key, equals, value in folders
        if equals
    }
    return InputFile(url, name, info["size"], _stamp(info), kind, codec, partition=partition)


def _stamp(info: dict[str, Any]) -> str:
    """Empty where the store offers nothing that tells of a write."""
    marks = [info.get(key) for key in ("ETag", "etag", "mtime", "created", "ino")]
    return ":".join(str(mark) for mark in marks if mark is not None)


def _natural(name: str) -> tuple[list[Any], str]:
    """Sorts shard-2 before shard-10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))], name
