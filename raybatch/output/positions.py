"""Holds sets of row positions compactly: as text in a record, and as a bitmap in memory."""

import base64
import zlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Positions = NDArray[np.int64]


def encode(numbers: Sequence[int] | Positions) -> str:
    """Return numbers, such as ascending positions, as text: their deltas, compressed and in base64."""
    deltas = np.diff(np.asarray(numbers, np.int64), prepend=0)
    return base64.b64encode(zlib.compress(deltas.astype("<i8").tobytes())).decode()


def decode(text: str) -> Positions:
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), "<i8").cumsum()


class Bitmap:
    """A set of positions, with one bit for each row of the input."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._bytes = np.zeros((size + 7) // 8, np.uint8)

    def add(self, positions: Positions) -> None:
        np.bitwise_or.at(self._bytes, positions >> 3, (1 << (positions & 7)).astype(np.uint8))

    def discard(self, positions: Positions) -> None:
        np.bitwise_and.at(self._bytes, positions >> 3, ~(1 << (positions & 7)).astype(np.uint8))

    def has(self, positions: Positions) -> NDArray[np.bool_]:
        """Return for each position whether it is in the set."""
        return np.asarray((self._bytes[positions >> 3] >> (positions & 7)) & 1, bool)

    def positions(self) -> Positions:
        """Return the positions in the set, in ascending order."""
        return np.flatnonzero(np.unpackbits(self._bytes, count=self._size, bitorder="little"))

    def __or__(self, other: "Bitmap") -> "Bitmap":
        return self._with_bits(self._bytes | other._bytes)

    def __invert__(self) -> "Bitmap":
        return self._with_bits(~self._bytes)

    def _with_bits(self, bits: NDArray[np.uint8]) -> "Bitmap":
        made = Bitmap(self._size)
        made._bytes = bits
        return made

    @property
    def missing(self) -> int:
        """The number of rows that are not in the set."""
        return self.section(0, self._size).missing

    def section(self, start: int, count: int) -> "BitmapSection":
        """Return a copy of `count` bits from the position `start` on."""
        return BitmapSection(
            start >> 3 << 3, start, count, self._bytes[start >> 3 : (start + count + 7) >> 3].tobytes()
        )


class BitmapSection:
    """A copy of one range of a bitmap, to send to a worker."""

    def __init__(self, origin: int, start: int, count: int, bits: bytes) -> None:
        self._origin = origin  # the position of the first bit: `start`, rounded down to a whole byte
        self._bits = bits
        within = int.from_bytes(bits, "little") >> (start - origin) & ((1 << count) - 1)
        self.missing = count - within.bit_count()

    def __contains__(self, position: int) -> bool:
        offset = position - self._origin
        return bool(self._bits[offset >> 3] >> (offset & 7) & 1)
