"""Which rows the replicas have begun. The inbox keeps this for an execution that has several.

Ray Data gives each replica the same number of packets, and never takes one back. So a replica claims its rows just
before it begins them. Those that nobody has claimed can then be read and sent a second time, past a slow or lost
replica, and none is computed twice.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from raybatch.output.positions import Bitmap, Positions

BEAT_SECONDS = 1
LOST_SECONDS = 10  # of silence, after which a replica's rows are for the others
_IN_TRANSIT_SECONDS = 0.5  # from a reader, or from Ray Data's queue, to a replica with room
_STALLED_SECONDS = 5  # without an arrival, after which packets that are still on their way may never come
_REVIEW_SECONDS = 0.2
_SLOW = 0.5  # of the best replica's pace


@dataclass(frozen=True)
class Report:
    """What a replica says of itself."""

    name: str
    actor: str  # which its successor has too
    pace: float = 0  # rows a second
    depth: int = 0  # the most rows that its engine has had at once
    is_hungry: bool = False  # with room in its engine, and no row that waits
    packets: int = 0  # that have reached it so far


@dataclass
class _Holder:
    report: Report
    heard_at: float
    hungry_since: float = math.inf
    begun: Positions = field(default_factory=lambda: np.zeros(0, np.int64))


@dataclass
class _Sent:
    positions: Positions
    overdue_at: float


class Claims:
    def __init__(self, done: Bitmap, delivered: Bitmap, clock: Callable[[], float] = time.monotonic) -> None:
        self._taken, self._untaken, self._delivered, self._clock = done, done.missing, delivered, clock
        self._holders: dict[str, _Holder] = {}
        self._sent: list[_Sent] = []
        self._has_lost_all = False
        self._on_their_way = 0  # packets
        self._resending_at = self._reviewed_at = self._arrived_at = -math.inf

    @property
    def are_all_begun(self) -> bool:
        """By replicas that are still there."""
        doubtful = (each for each in self._holders.values() if self._clock() - each.heard_at > 2 * BEAT_SECONDS)
        return not self._untaken and not any(len(self._undelivered(each)) for each in doubtful)

    def note_sent(self, positions: Positions) -> None:
        self._sent.append(_Sent(positions, self._clock() + _IN_TRANSIT_SECONDS))
        self._resending_at = -math.inf
        self._on_their_way += 1

    def hear(self, report: Report) -> _Holder:
        if report.name not in self._holders:
            self._release(lambda holder: holder.report.actor == report.actor)
        holder = self._holders.setdefault(report.name, _Holder(Report(report.name, report.actor), 0))
        if arrivals := report.packets - holder.report.packets:
            self._on_their_way, self._arrived_at = self._on_their_way - arrivals, self._clock()
        holder.report, holder.heard_at = report, self._clock()
        holder.hungry_since = min(holder.hungry_since, holder.heard_at) if report.is_hungry else math.inf
        return holder

    def claim(self, report: Report, positions: Positions, may_refuse: bool) -> NDArray[np.bool_] | None:
        """Which of these rows are the replica's. None if the others would finish the job before it would these."""
        holder, is_new = self.hear(report), ~self._taken.has(positions)
        if may_refuse and is_new.any() and self._would_be_last(report):
            return None
        self._taken.add(positions)
        self._untaken -= int(is_new.sum())
        is_granted = is_new & ~self._delivered.has(positions)
        holder.begun = np.concatenate([self._undelivered(holder), positions[is_granted]])
        return is_granted

    def review(self, can_resend: bool) -> tuple[int, Positions | None]:
        """How many replicas there are, and any rows to send again."""
        now = self._clock()
        if now - self._reviewed_at < _REVIEW_SECONDS:
            return len(self._holders), None
        self._reviewed_at = now
        if self._release(lambda holder: now - holder.heard_at > LOST_SECONDS) and not self._holders:
            self._has_lost_all = True  # but for any that has never had a packet, and so says nothing
        self._sent = [each for each in self._sent if not self._taken.has(each.positions).all()]
        return len(self._holders), self._overdue(now) if can_resend else None

    def _overdue(self, now: float) -> Positions | None:
        if now - self._resending_at < LOST_SECONDS or not (self._has_lost_all or self._has_taker(now)):
            return None
        self._has_lost_all = False
        due = [each.positions for each in self._sent if each.overdue_at <= now]
        if not due:
            return None
        positions = np.unique(np.concatenate(due))
        self._give_up_on_packets()
        self._resending_at = now  # until the first of them is sent, which may take a long read
        for each in self._sent:
            if each.overdue_at <= now:
                each.overdue_at = now + 2 * LOST_SECONDS  # its copy is overdue in its place
        return positions[~self._taken.has(positions)]

    def _has_taker(self, now: float) -> bool:
        """A replica that has nothing to do, and nothing to expect. Copies would only slow down a busy Ray Data."""
        fresh = (each for each in self._holders.values() if now - each.heard_at <= 2 * BEAT_SECONDS)
        hungry_since = min((each.hungry_since for each in fresh), default=math.inf)
        if self._on_their_way > 0:
            return now - max(hungry_since, self._arrived_at) >= _STALLED_SECONDS
        return now - hungry_since >= _IN_TRANSIT_SECONDS

    def _give_up_on_packets(self) -> None:
        """Those for a lost replica never arrive, and must not hold up every later sending."""
        self._on_their_way = min(self._on_their_way, 0)

    def _would_be_last(self, report: Report) -> bool:
        paces = [each.report.pace for each in self._holders.values()]
        if not 0 < report.pace < _SLOW * max(paces):
            return False
        left = self._untaken + sum(len(self._undelivered(each)) for each in self._holders.values())
        return report.depth / report.pace > left / sum(paces)

    def _undelivered(self, holder: _Holder) -> Positions:
        holder.begun = holder.begun[~self._delivered.has(holder.begun)]
        return holder.begun

    def _release(self, is_gone: Callable[[_Holder], bool]) -> bool:
        gone = [name for name, holder in self._holders.items() if is_gone(holder)]
        for name in gone:
            begun = self._undelivered(self._holders.pop(name))
            self._taken.discard(begun)
            self._untaken += len(begun)
            self._sent.append(_Sent(begun, 0))
            self._give_up_on_packets()
        return bool(gone)
