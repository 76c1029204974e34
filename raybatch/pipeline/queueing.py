"""A lock that goes to the lowest number that waits. Ray starts an actor's calls in any order."""

import asyncio
import heapq
import itertools
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class RankedLock:
    def __init__(self) -> None:
        self._waiting: list[tuple[int, int, asyncio.Future[None]]] = []
        self._arrivals, self._is_held = itertools.count(), False

    @asynccontextmanager
    async def at(self, rank: int) -> AsyncIterator[None]:
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (rank, next(self._arrivals), turn))
        if not self._is_held:
            self._pass_on()
        try:
            await turn
            yield
        finally:
            if turn.done() and not turn.cancelled():
                self._pass_on()

    def _pass_on(self) -> None:
        self._is_held = False
        while self._waiting and not self._is_held:
            if not (turn := heapq.heappop(self._waiting)[2]).cancelled():
                turn.set_result(None)
                self._is_held = True
