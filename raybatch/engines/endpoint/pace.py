"""When a job may send its next request: by the limits that it was given, and by what the provider shows of its own.

Requests are spread evenly, because providers enforce a minute's limit over as little as a second. This is the
arithmetic alone, with the time passed in. pacing.py shares it among replicas.
"""

import math
from dataclasses import dataclass, field

from raybatch.engines.endpoint.found_rate import MINUTE, SHARE, FoundRate

_CATCH_UP = 0.01  # seconds by which a late request does not put off the later ones
_LOOK_AGAIN = 0.1


@dataclass(frozen=True)
class Size:
    """Of a request, in tokens."""

    prompt: float  # a guess from its length
    longest_answer: int


@dataclass(frozen=True)
class Turn:
    number: int
    at: float
    size: Size
    tokens: float  # for which it was counted


@dataclass
class _TokenRate:
    """A request counts as earlier ones turned out, and the difference is settled when its own usage is known."""

    per_minute: float = math.inf
    _free_at: float = 0
    _recent: dict[int, tuple[float, float]] = field(default_factory=dict)  # each turn's time and tokens
    _total: float = 0
    _per_guess: float = 1
    _answer: float | None = None

    def expected(self, size: Size) -> float:
        return size.prompt * self._per_guess + min(
            size.longest_answer, math.inf if self._answer is None else self._answer
        )

    def free_at(self, now: float, tokens: float) -> float:
        while self._recent and (first := next(iter(self._recent.items())))[1][0] <= now - MINUTE - 1:
            self._total -= self._recent.pop(first[0])[1]
        is_too_much = self._recent and self._total + tokens > self.per_minute  # as one large request can be
        return max(self._free_at, now + _LOOK_AGAIN if is_too_much else 0)

    def take(self, turn: Turn) -> None:
        self._free_at = max(self._free_at, turn.at - _CATCH_UP)
        self._recent[turn.number] = turn.at, 0
        self._add(turn, turn.tokens)

    def settle(self, turn: Turn, prompt: int, answer: int) -> None:
        self._add(turn, prompt + answer - turn.tokens)
        if prompt:
            weight = 1 if self._answer is None else 0.05
            self._per_guess += weight * (prompt / max(1, turn.size.prompt) - self._per_guess)
            self._answer = (self._answer or 0) + weight * (answer - (self._answer or 0))

    def _add(self, turn: Turn, tokens: float) -> None:
        self._free_at += tokens * MINUTE / (SHARE * self.per_minute)
        if turn.number in self._recent:
            self._recent[turn.number] = turn.at, self._recent[turn.number][1] + tokens
            self._total += tokens


class Pace:
    def __init__(self, now: float, requests_per_minute: float | None, tokens_per_minute: float | None) -> None:
        self._interval = MINUTE / (SHARE * requests_per_minute) if requests_per_minute else 0
        self._tokens, self._found = _TokenRate(tokens_per_minute or math.inf), FoundRate(now)
        self._is_told = bool(requests_per_minute), bool(tokens_per_minute)
        self._number, self._last = 0, -math.inf
        self._in_debt_until, self._has_met_a_limit = -math.inf, False

    def wait(self, now: float, size: Size) -> float:
        """Seconds until a request may go. Ask again after any news."""
        tokens_free_at = self._tokens.free_at(now, self._tokens.expected(size))
        return max(self._due(now), self._in_debt_until, self._found.resumed_at, tokens_free_at) - now

    def _due(self, now: float) -> float:
        return self._last + max(self._interval, self._found.interval(now, self._number))

    def take(self, now: float, size: Size) -> Turn:
        turn = Turn(self._number, now, size, self._tokens.expected(size))
        self._last, self._number = min(now, max(self._due(now), now - _CATCH_UP)), self._number + 1
        self._tokens.take(turn)
        self._found.take(now)
        return turn

    def answered(self, turn: Turn, prompt_tokens: int, completion_tokens: int) -> None:
        self._tokens.settle(turn, prompt_tokens, completion_tokens)

    def went_unasked(self, at: float, tokens: int, requests_per_minute: float | None) -> None:
        """Before the first reply names the limits, requests go without a turn. They count against those too."""
        if not self._has_met_a_limit:  # whose pause settles the debt
            minutes = max(1 / (requests_per_minute or math.inf), tokens / self._tokens.per_minute)
            self._in_debt_until = max(self._in_debt_until, at) + minutes * MINUTE / SHARE

    def refused(self, now: float, turn: Turn | None, wait: float | None) -> None:
        """With a 429, which may say how long to wait."""
        self._in_debt_until, self._has_met_a_limit = -math.inf, True
        if turn:
            self._tokens.settle(turn, 0, 0)
            self._found.refused(now, turn.number, turn.at, self._number, wait)

    def hear(self, requests_per_minute: float | None, tokens_per_minute: float | None) -> None:
        """What a reply's headers say. One provider's limit of requests is for a day, so it is only a start."""
        if requests_per_minute and not self._is_told[0]:
            self._found.suggest(requests_per_minute / MINUTE)
        if tokens_per_minute and not self._is_told[1]:
            self._tokens.per_minute = tokens_per_minute
