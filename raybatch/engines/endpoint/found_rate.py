"""A provider's limit, as its 429s show it.

A limit pauses the job. What was let through from the end of one pause to the end of the next is the rate. The job then
goes just below that, and slowly faster, since the limit may be raised or someone else's traffic may end.
"""

import math
from collections import deque
from contextlib import suppress
from dataclasses import dataclass

SHARE = 0.95  # of a limit. The rest is for requests that the network brings closer together
MINUTE = 60
_FEWEST_CHECKS, _MOST_CHECKS = 2, 8
_FIRST_PAUSE, _BRIEF_PAUSE, _LONGEST_PAUSE = 0.1, 0.6, 5
_STEADY_TURNS, _ENOUGH_TO_TRUST = 8, 100  # between two pauses
_FASTEST_CREEP = 8


@dataclass
class _Check:
    """After a 429, a few requests go at once. A limit refuses nearly all of them, and a busy server only some."""

    turns: range
    refusals: int = 0

    @property
    def shows_a_limit(self) -> bool:
        return self.refusals >= len(self.turns) - 1


@dataclass(frozen=True)
class _Rate:
    per_second: float = math.inf
    creep_seconds: float = MINUTE  # after which the job goes a tenth faster

    def after(self, seconds: float) -> float:
        return SHARE * self.per_second * math.exp(min(100, 0.1 * (max(0, seconds) / self.creep_seconds) ** 2))


_SEARCH = _Rate(8, 2)  # a hundred times as fast after a quarter of a minute


class FoundRate:
    """Requests are known by the numbers of their turns."""

    def __init__(self, now: float) -> None:
        self.resumed_at = self._measured_from = now
        self._rate = self._former = _Rate()
        self._speed_at_the_limit = 0.0  # where the job had been going evenly
        self._let_through: deque[float] = deque()  # times
        self._first = 0  # the turn after the latest pause
        self._pause = self._refusal_seconds = 0.0
        self._check: _Check | None = None
        self._checks = _FEWEST_CHECKS

    def suggest(self, per_second: float) -> None:
        if self._rate.per_second == math.inf:
            self._rate = _Rate(per_second, 5 * MINUTE)

    def interval(self, now: float, turn: int) -> float:
        """Since the turn before. After a pause, and after a check, the next waits for as long as a 429 takes."""
        if (check := self._check) and turn in check.turns:
            return 0
        awaits_news = turn == self._first + 1 or (check and turn == check.turns.stop and self._checks == _FEWEST_CHECKS)
        return max(1 / self._rate.after(now - self.resumed_at), 2 * self._refusal_seconds if awaits_news else 0)

    def take(self, now: float) -> None:
        self._let_through.append(now)
        while self._let_through[0] < now - 2 * MINUTE:
            self._let_through.popleft()

    def refused(self, now: float, turn: int, sent_at: float, next_turn: int, wait: float | None) -> None:
        with suppress(ValueError):
            self._let_through.remove(sent_at)
        self._refusal_seconds = min(1, now - sent_at)
        was_too_short = turn == self._first and self._pause > 0
        if was_too_short or (turn >= self._first and self._is_of_a_limit(turn, next_turn)):
            if not was_too_short:
                self._begin_a_pause(now, next_turn)
            self._pause = min(_LONGEST_PAUSE, max(_FIRST_PAUSE, 2 * self._pause))
            self.resumed_at, self._first, self._check = now + max(self._pause, wait or 0), next_turn, None
            if self.resumed_at - now > 2 or self._pause > _BRIEF_PAUSE:  # so it is not a limit for each second
                self._speed_at_the_limit = 0
        if now < self.resumed_at:
            self._rate = self._measured()

    def _is_of_a_limit(self, turn: int, next_turn: int) -> bool:
        check = self._check
        if check and turn < check.turns.stop:
            check.refusals += turn in check.turns
            self._checks = max(_FEWEST_CHECKS, self._checks - check.shows_a_limit)
            return check.shows_a_limit
        if check:  # which found none. So a limit needs more proof, and the last one may have been none either
            self._checks = min(_MOST_CHECKS, self._checks + 1)
            self._rate = _Rate(1.25 * self._rate.per_second, self._rate.creep_seconds)
        self._check = _Check(range(next_turn, next_turn + self._checks))
        return False

    def _begin_a_pause(self, now: float, next_turn: int) -> None:
        was_steady = next_turn - self._first > _STEADY_TURNS
        if was_steady or self._former.per_second == math.inf:  # or there is too little to measure by itself
            self._measured_from = self.resumed_at
        self._speed_at_the_limit = self._rate.after(now - self.resumed_at) if was_steady else 0
        is_a_first_burst = not self._first and now - self.resumed_at < MINUTE
        self._former, self._pause = _Rate() if is_a_first_burst else self._rate, 0

    def _measured(self) -> _Rate:
        start = max(self._measured_from, self.resumed_at - MINUTE - self._pause - 1)
        count = sum(at >= start for at in self._let_through)
        if not count or self._former.per_second == math.inf:  # a first burst shows only what had been saved up
            return _Rate(min(_SEARCH.per_second, self._former.per_second), _SEARCH.creep_seconds)
        measured = count / (self.resumed_at - start)
        # A limit for each second stops a job as soon as it is too fast, and saves nothing up during a pause.
        rate = max(measured, min(self._speed_at_the_limit, 1.6 * measured))
        # The surer the rate is, the longer the job keeps to it.
        agrees = 3 / 4 < rate / self._former.per_second < 4 / 3
        seconds = 2 * (self.resumed_at - self._measured_from) if agrees or count >= _ENOUGH_TO_TRUST else 0
        seconds = max(seconds, 5 * self._former.creep_seconds if agrees else 0)
        return _Rate(rate, max(_FASTEST_CREEP, min(seconds, max(MINUTE, 2 * _ENOUGH_TO_TRUST / rate))))
