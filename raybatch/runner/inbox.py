"""Where replicas leave finished rows for the driver.

Ray Data hands over a batch only when its slowest row is done, which with a slow model would leave minutes of work
uncommitted. Rows come through here one by one instead. The driver trusts only its own ledger, so the death of this
actor costs the rows in it and nothing else.
"""

import asyncio
from contextlib import suppress

from raybatch.output.positions import Bitmap, Positions

_MAX_WAITING_BYTES = 4 << 20


class Inbox:
    def __init__(self, rows: int) -> None:
        self._delivered = Bitmap(rows)
        self._waiting: list[bytes] = []
        self._size = 0
        self._changed = asyncio.Condition()
        self._starts = 0

    async def announce_replica(self) -> None:
        self._starts += 1

    async def put(self, positions: Positions, items: bytes) -> None:
        """Waits while the driver is behind, which in turn holds back the replica."""
        async with self._changed:
            await self._changed.wait_for(lambda: self._size < _MAX_WAITING_BYTES)
            self._delivered.add(positions)
            self._waiting.append(items)
            self._size += len(items)
            self._changed.notify_all()

    async def delivered(self, positions: Positions) -> list[bool]:
        return list(self._delivered.has(positions).tolist())

    async def take(self, wait: float) -> tuple[list[bytes], int]:
        """What has arrived, and how often a replica has started."""
        async with self._changed:
            with suppress(TimeoutError):
                async with asyncio.timeout(wait):
                    await self._changed.wait_for(lambda: self._waiting)
            taken, self._waiting, self._size = self._waiting, [], 0
            self._changed.notify_all()
        return taken, self._starts
