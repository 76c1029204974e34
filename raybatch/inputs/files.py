"""Which files an input names, and what identifies each of them."""

import io
import logging
import posixpath
import re
from dataclasses import dataclass, field
from typing import IO
from urllib.parse import unquote

import pyarrow as pa

from raybatch import storage
from raybatch.errors import Refused, refusing
from raybatch.inputs import formats
from raybatch.inputs.steady import InputChanged, SteadyFile, hashes_of
from raybatch.records import Fields

log = logging.getLogger(__name__)

_CODECS = {".gz": "gzip", ".zst": "zstd"}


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
    dialect: Fields = field(default_factory=dict)
    most_rows: int | None = None  # that a scan needs to see

    @property
    def kind(self) -> formats.Format:
        return formats.by_name()[self.format]

    def open(self) -> IO[bytes]:
        """The file's bytes, decompressed. Reading raises InputChanged before it gives any that `digest` is not of."""
        stored = self._open_stored()
        return io.BufferedReader(pa.CompressedInputStream(stored, self.codec), 1 << 16) if self.codec else stored

    def _open_stored(self) -> IO[bytes]:
        ahead = 8 << 20 if self.digest and "://" in self.url else 1 << 18
        steady = SteadyFile(self.url, self.size, self.stamp, self.digest)
        return io.BufferedReader(steady, max(1, min(ahead, self.size)))

    def fetched(self) -> "InputFile":
        """The same file, held in memory."""
        with self._open_stored() as stream:
            return _HeldFile(**vars(self), content=stream.read())

    def read_digest(self) -> str:
        digest, size, _ = hashes_of(self.url)
        if size != self.size:
            raise InputChanged(self.url)
        return digest

    def has_changed(self) -> bool:
        """Since it was hashed. A file that has gone has not."""
        now = storage.look(*storage.locate(self.url))
        if now is None or (self.stamp and storage.stamp_of(now) == self.stamp):
            return False
        return now["size"] != self.size or hashes_of(self.url)[0] != self.digest


@dataclass
class _HeldFile(InputFile):
    content: bytes = b""

    def _open_stored(self) -> IO[bytes]:
        return io.BytesIO(self.content)


def find_files(source: str) -> list[InputFile]:
    """The files of a file, folder or glob, in the order in which their rows are numbered."""
    fs, path = storage.locate(source)
    with refusing(f"Cannot read the input {source}"):
        # A name that exists is never a pattern, so "rows [1].csv" is just a file.
        if storage.is_file(fs, path):
            root = posixpath.dirname(path)
            found = {posixpath.basename(path): storage.info(fs, path)}
        else:
            root, found = _expand(fs, path)
    if not found:
        raise Refused(f"The input {source} does not exist, or holds no files.")
    urls = {name: storage.url_of(fs, posixpath.join(root, name)) for name in sorted(found, key=_natural)}
    files = [describe_file(url, name, found[name]) for name, url in urls.items()]
    for file in files:
        # Without an extension it may stand for a folder, as on a share that is not mounted.
        if found[file.name]["type"] == "lost" and (file.format or not posixpath.splitext(file.name)[1]):
            raise Refused(f"Cannot read the input {file.url}: it is a link to something that is not there.")
    # Images are rows only where there is no table, which would list them.
    known = [file for file in files if file.format]
    tables = [file for file in known if not file.kind.is_one_image]
    if not (readable := tables or known):
        endings = ", ".join(_formats_by_suffix(with_images=False))
        raise Refused(
            f"Cannot tell the format of {files[0].url}. The name must end in {endings} or an image's extension; "
            "text may also be .gz or .zst."
        )
    if not any(file.size for file in readable):
        raise Refused(f"The input has no rows: {source} is empty.")
    if skipped := [file.name for file in files if not file.format and file.size]:
        log.warning(
            "Skipping %d file(s) that are not JSONL, Parquet, CSV or images, such as %s.", len(skipped), skipped[0]
        )
    return [file for file in readable if file.size or not tables]


def _expand(fs: storage.FileSystem, path: str) -> tuple[str, dict[str, storage.Details]]:
    magic = re.search(r"[*?\[]", path)
    if not magic or storage.look(fs, path):
        return path, storage.list_files(fs, path, hidden=False)
    root = posixpath.dirname(path[: magic.start()])
    return root, storage.glob(fs, root, posixpath.relpath(path, root))


def describe_file(url: str, name: str, info: storage.Details) -> InputFile:
    stem, suffix = posixpath.splitext(name.lower())
    codec = _CODECS.get(suffix)
    suffix = posixpath.splitext(stem)[1] if codec else suffix
    kind = _formats_by_suffix(with_images=not codec).get(suffix, "")
    folders = (folder.partition("=") for folder in name.split("/")[:-1])
    partition = {
        unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        for key, equals, value in folders
        if equals
    }
    return InputFile(url, name, info["size"], storage.stamp_of(info), kind, codec, partition=partition)


def _formats_by_suffix(with_images: bool) -> dict[str, str]:
    kinds = {name: kind for name, kind in formats.by_name().items() if with_images or not kind.is_one_image}
    return {suffix: name for name, kind in kinds.items() for suffix in kind.suffixes}


def _natural(name: str) -> tuple[list[int | str], str]:
    """Sorts shard-2 before shard-10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))], name
