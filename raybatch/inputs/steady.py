"""A file's bytes as they were when it was hashed. Each range is checked after it is read, and before anyone sees it."""

import functools
import hashlib
import io
import zlib
from typing import Any

from raybatch import storage
from raybatch.errors import JobFailed

_BLOCK_BYTES = 1 << 20
_HASHED_AT_ONCE = 8 * _BLOCK_BYTES


class InputChanged(JobFailed):
    def __init__(self, url: str) -> None:
        super().__init__(f"The input changed during the run: {url}.")

    def __reduce__(self) -> tuple[object, ...]:
        return JobFailed, self.args


def hashes_of(url: str) -> tuple[str, int, list[int]]:
    """The hash of a file as it is now, its size, and a checksum for each block."""
    fs, path = storage.locate(url)
    digest, size, checksums = hashlib.sha256(), storage.info(fs, path)["size"], []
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
    found, _, checksums = hashes_of(url)
    if found != digest:
        raise InputChanged(url)
    return checksums


class SteadyFile(io.RawIOBase):
    """While the stamp is the same, so are the bytes. Where it is not, or there is none, the bytes decide."""

    def __init__(self, url: str, size: int, stamp: str, digest: str) -> None:
        self._url, self._size, self._stamp, self._digest = url, size, stamp, digest
        self._fs, self._path = storage.locate(url)
        self._offset = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._offset = max(0, offset + (0, self._offset, self._size)[whence])
        return self._offset

    def readinto(self, buffer: Any) -> int:
        data = self._range(self._offset, min(self._size, self._offset + len(buffer)))
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)

    def readall(self) -> bytes:
        start, self._offset = self._offset, self._size
        return self._range(start, self._size)

    def _range(self, start: int, end: int) -> bytes:
        if start >= end:
            return b""
        if not self._digest:  # a first look, from which no row comes
            return self._fetch(start, end)
        if self._stamp:
            data = self._fetch(start, end)
            if storage.stamp_of(storage.info(self._fs, self._path)) == self._stamp:
                return data
            self._stamp = ""
        first, last = start // _BLOCK_BYTES, -(-end // _BLOCK_BYTES)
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
