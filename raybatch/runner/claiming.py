"""A replica's side of claims.py: it takes no more rows than it will soon finish."""

import asyncio
import itertools
import time
import uuid
from collections import deque
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import ray

from raybatch.pipeline.packets import with_duplicates
from raybatch.records import Item
from raybatch.runner.claims import BEAT_SECONDS, Report
from raybatch.runner.inbox import Address

_LOT_SECONDS = 0.2  # of work, beyond what the engine has room for
_PACE_SECONDS = 60  # over which the pace is taken
_IDLE_SECONDS = 3  # after which a replica that was told to leave its rows takes them after all


class Claimant:
    def __init__(self, inbox: Address, most_packets: int) -> None:
        self._packets, self._arrivals, self._most_packets = 0, 0, most_packets
        self._inbox, self._name = inbox, uuid.uuid4().hex
        self._actor = ray.get_runtime_context().get_actor_id() or self._name
        self._begun = self._ended = self._depth = self._capacity = 0
        self._is_feeding = False
        self._progress: deque[tuple[float, int]] = deque()
        self._was_hungry, self._beat_at = True, 0.0
        inbox.beat.remote(self._report(is_hungry=True))

    @contextmanager
    def holding_a_packet(self) -> Iterator[None]:
        self._packets += 1
        self._arrivals += 1
        try:
            yield
        finally:
            self._packets -= 1

    def count(self, item: Item) -> None:
        self._ended += not item.is_duplicate

    def beat(self) -> None:
        """Call this several times a second."""
        now, is_hungry = time.monotonic(), self._is_hungry
        if self._progress and is_hungry and self._begun == self._ended:  # time without work says nothing of its pace
            self._progress = deque((at + now - self._progress[-1][0], ended) for at, ended in self._progress)
        elif self._progress:
            self._progress.append((now, self._ended))
            if now - self._progress[0][0] > _PACE_SECONDS:
                self._progress.popleft()
        if is_hungry != self._was_hungry or now - self._beat_at >= BEAT_SECONDS:
            self._was_hungry, self._beat_at = is_hungry, now
            self._inbox.beat.remote(self._report(is_hungry))

    async def lots(self, items: Iterable[Item], capacity: int, slots: asyncio.Semaphore) -> AsyncIterator[list[Item]]:
        """Each is claimed only when it is asked for, and one of the engine's `slots` is free."""
        self._capacity, remaining = capacity, iter(items)
        self._is_feeding = True
        for first in remaining:
            async with slots:
                lot = [first, *itertools.islice(remaining, max(0, self._room - 1, int(self._pace * _LOT_SECONDS)))]
            granted = await self._granted(lot)
            self._progress = self._progress or deque([(time.monotonic(), 0)])
            self._begun += len(granted)
            self._depth = min(capacity, max(self._depth, self._begun - self._ended))
            yield granted
        self._is_feeding = False

    async def _granted(self, lot: list[Item]) -> list[Item]:
        positions, busy_at = np.array([item.position for item in with_duplicates(lot)]), time.monotonic()
        while True:
            may_refuse = time.monotonic() - busy_at < _IDLE_SECONDS
            self._was_hungry, self._beat_at = False, time.monotonic()  # a claim counts as a beat
            if (is_granted := await self._inbox.claim.remote(self._report(), positions, may_refuse)) is not None:
                break
            await asyncio.sleep(_LOT_SECONDS)
            busy_at = time.monotonic() if self._begun > self._ended else busy_at
        if is_granted.all():
            return lot
        own = set(positions[is_granted].tolist())
        return [item for item in lot if any(each.position in own for each in (item, *item.duplicates))]

    @property
    def _room(self) -> int:
        return self._capacity - (self._begun - self._ended)

    @property
    def _is_hungry(self) -> bool:
        """With all its packets still at work, Ray Data could send it none."""
        return not self._is_feeding and self._packets < self._most_packets and (self._room > 0 or not self._begun)

    @property
    def _pace(self) -> float:
        if not self._progress:
            return 0
        since, ended = self._progress[0]
        return (self._ended - ended) / max(1, time.monotonic() - since)

    def _report(self, is_hungry: bool = False) -> Report:
        return Report(self._name, self._actor, self._pace, self._depth, is_hungry, self._arrivals)
