"""One file of an input, and reads of it that are verified against the hash that it had when the run began."""

import functools
import hashlib
import io
import posixpath
import zlib
from dataclasses import dataclass, field
from typing import IO, Annotated, Any, ClassVar
from urllib.parse import unquote

import pyarrow as pa
import pydantic

from raybatch import storage
from raybatch.datatypes import Fields
from raybatch.errors import JobFailed
from raybatch.inputs import formats

_CODECS = {".gz": "gzip", ".zst": "zstd"}

_BLOCK_BYTES = 1 << 20
_HASHED_AT_ONCE = 8 * _BLOCK_BYTES


@dataclass(frozen=True)
class ParserSettings:
    """How one attempt at a run parses its documents."""

    timeout: float | None = None  # in seconds, for each
    store: Any = None  # the handle of a TextStore


@dataclass
class InputFile:
    """One file of an input: where it is, what identifies its bytes, and how it is read. Run records store it."""

    __pydantic_config__: ClassVar[Fields] = formats.stored_as(etag="stamp", max_rows="most_rows")

    url: str
    name: str  # within the input, so that it survives a copy
    size: int
    etag: str  # changes with every write, and spares an untouched file from being read again
    format: str
    codec: str | None = None
    digest: str = ""
    partition: dict[str, str | None] = field(default_factory=dict)
    dialect: Fields = field(default_factory=dict)  # how to read it: from the job, from its table, and from its scan
    max_rows: int | None = None  # that a scan needs to see
    parser: Annotated[ParserSettings | None, pydantic.Field(exclude=True)] = field(default=None, compare=False)

    @property
    def kind(self) -> formats.InputFormat:
        return formats.by_name()[self.format]

    def open(self) -> IO[bytes]:
        """Open the file, decompressed. A read raises InputChanged if its bytes are not those that were hashed."""
        stored = self._open_stored()
        return io.BufferedReader(pa.CompressedInputStream(stored, self.codec), 1 << 16) if self.codec else stored

    def _open_stored(self) -> IO[bytes]:
        ahead = 8 << 20 if self.digest and "://" in self.url else 1 << 18
        verified = VerifiedFile(self.url, self.size, self.etag, self.digest)
        return io.BufferedReader(verified, max(1, min(ahead, self.size)))

    def fetched(self) -> "InputFile":
        """Return the same file, held in memory."""
        with self._open_stored() as stream:
            return _InMemoryFile(**vars(self), content=stream.read())

    def read_digest(self) -> str:
        """Read the whole file, and return its hash."""
        digest, size, _ = hashes_of(self.url)
        if size != self.size:
            raise InputChanged(self.url)
        return digest

    def has_changed(self) -> bool:
        """Return whether the file has changed since it was hashed. A file that has gone has not."""
        now = storage.stat(*storage.locate(self.url))
        if now is None or (self.etag and storage.etag_of(now) == self.etag):
            return False
        return now["size"] != self.size or hashes_of(self.url)[0] != self.digest


@dataclass
class _InMemoryFile(InputFile):
    """An input file whose bytes have already been read."""

    content: bytes = b""

    def _open_stored(self) -> IO[bytes]:
        return io.BytesIO(self.content)


def describe_file(url: str, name: str, info: storage.FileInfo) -> InputFile:
    """Return a listed file, with the format, the codec and the Hive partition that its name shows."""
    suffix, codec = suffix_of(name)
    kind = formats.by_suffix().get(suffix, "")
    kind = "" if codec and kind and not formats.by_name()[kind].may_be_compressed else kind
    folders = (folder.partition("=") for folder in name.split("/")[:-1])
    partition = {
        unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        for key, equals, value in folders
        if equals
    }
    return InputFile(url, name, info["size"], storage.etag_of(info), kind, codec, partition=partition)


def suffix_of(name: str) -> tuple[str, str | None]:
    """Return the suffix that names a file's format, and the codec that a suffix after it names."""
    stem, suffix = posixpath.splitext(name.lower())
    codec = _CODECS.get(suffix)
    return posixpath.splitext(stem)[1] if codec else suffix, codec


class InputChanged(JobFailed):
    """An input file no longer has the bytes that were hashed."""

    def __init__(self, url: str) -> None:
        super().__init__(f"The input changed during the run: {url}.")

    def __reduce__(self) -> tuple[object, ...]:
        return JobFailed, self.args


def hashes_of(url: str) -> tuple[str, int, list[int]]:
    """Return the hash of a file as it is now, its size, and a checksum for each block."""
    fs, path = storage.locate(url)
    digest = hashlib.sha256()
    size = storage.info(fs, path)["size"]
    checksums = []
    for start in range(0, size, _HASHED_AT_ONCE):
        data = storage.read(fs, path, start, min(size, start + _HASHED_AT_ONCE))
        digest.update(data)
        checksums += _checksums(data)
    return digest.hexdigest(), size, checksums


def _checksums(data: bytes) -> list[int]:
    view = memoryview(data)
    return [zlib.crc32(view[start : start + _BLOCK_BYTES]) for start in range(0, len(data), _BLOCK_BYTES)]


@functools.lru_cache(64)
def _known_checksums(url: str, digest: str) -> list[int]:
    """Return the checksums of a file's blocks, provided that it still has this hash."""
    found, _, checksums = hashes_of(url)
    if found != digest:
        raise InputChanged(url)
    return checksums


class VerifiedFile(storage.RangeReader):
    """A file's bytes as they were when it was hashed. Each range is checked after it is read, before anyone sees it.

    While the etag is the same, so are the bytes. Where it is not, or there is none, checksums of the blocks decide.
    """

    def __init__(self, url: str, size: int, etag: str, digest: str) -> None:
        super().__init__(*storage.locate(url), size)
        self._url = url
        self._etag = etag
        self._digest = digest

    def _range(self, start: int, end: int) -> bytes:
        if not self._digest:  # a first look, from which no row comes
            return self._fetch(start, end)
        if self._etag:
            data = self._fetch(start, end)
            if storage.etag_of(storage.info(self._fs, self._path)) == self._etag:
                return data
            self._etag = ""
        first = start // _BLOCK_BYTES
        last = -(-end // _BLOCK_BYTES)
        expected = _known_checksums(self._url, self._digest)[first:last]
        data = self._fetch(first * _BLOCK_BYTES, min(self._size, last * _BLOCK_BYTES))
        if _checksums(data) != expected:
            raise InputChanged(self._url)
        return data[start - first * _BLOCK_BYTES : end - first * _BLOCK_BYTES]

    def _fetch(self, start: int, end: int) -> bytes:
        try:
            data = storage.read(self._fs, self._path, start, end)
        except OSError as error:
            if isinstance(error, storage.Outage) or storage.info(self._fs, self._path)["size"] == self._size:
                raise
            raise InputChanged(self._url) from None  # a store refuses a range past the end
        if len(data) > end - start:
            raise OSError("the server does not give ranges of a file")
        if len(data) < end - start:
            raise InputChanged(self._url)
        return data
