"""One file of an input, and what identifies it."""

import io
import posixpath
from dataclasses import dataclass, field
from typing import IO
from urllib.parse import unquote

import pyarrow as pa

from raybatch import storage
from raybatch.inputs import formats
from raybatch.inputs.steady import InputChanged, SteadyFile, hashes_of
from raybatch.records import Fields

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
    dialect: Fields = field(default_factory=dict)  # how to read it: from the job, from its table, and from its scan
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


def describe_file(url: str, name: str, info: storage.Details) -> InputFile:
    suffix, codec = suffix_of(name)
    kind = formats.by_suffix().get(suffix, "")
    kind = "" if codec and kind and not formats.by_name()[kind].may_be_packed else kind
    folders = (folder.partition("=") for folder in name.split("/")[:-1])
    partition = {
        unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        for key, equals, value in folders
        if equals
    }
    return InputFile(url, name, info["size"], storage.stamp_of(info), kind, codec, partition=partition)


def suffix_of(name: str) -> tuple[str, str | None]:
    """The one that names its format, and the codec that any after it names."""
    stem, suffix = posixpath.splitext(name.lower())
    codec = _CODECS.get(suffix)
    return posixpath.splitext(stem)[1] if codec else suffix, codec
