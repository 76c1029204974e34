"""The arithmetic of the rate limiter, with the time passed in."""

import math
from dataclasses import dataclass, field

from raybatch.engines.endpoint.found_rate import MINUTE, SHARE, FoundRate

_CATCH_UP_SECONDS = 0.01  # seconds by which a late request does not put off the later ones
_TOKEN_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Size:
    """The size of a request, in tokens."""

    prompt: float  # a guess from its length
    longest_answer: int


@dataclass(frozen=True)
class Turn:
    """Permission to send one request."""

    number: int
    at: float
    size: Size
    tokens: float  # for which it was counted


@dataclass
class _TokenRate:
    """A limit on tokens a minute.

    A request counts as earlier ones turned out, and the difference is settled when its own usage is known.
    """

    per_minute: float = math.inf
    _free_at: float = 0
    _recent: dict[int, tuple[float, float]] = field(default_factory=dict)  # each permit's time and tokens
    _total: float = 0
    _prompt_correction: float = 1
    _mean_answer_tokens: float | None = None

    def expected(self, size: Size) -> float:
        """Return the tokens that a request is likely to use."""
        return size.prompt * self._prompt_correction + min(
            size.longest_answer, math.inf if self._mean_answer_tokens is None else self._mean_answer_tokens
        )

    def free_at(self, now: float, tokens: float) -> float:
        """Return the time from which a request of so many tokens may be sent."""
        while self._recent and (first := next(iter(self._recent.items())))[1][0] <= now - MINUTE - 1:
            self._total -= self._recent.pop(first[0])[1]
        is_too_much = self._recent and self._total + tokens > self.per_minute  # as one large request can be
        return max(self._free_at, now + _TOKEN_POLL_SECONDS if is_too_much else 0)

    def take(self, permit: Turn) -> None:
        self._free_at = max(self._free_at, permit.at - _CATCH_UP_SECONDS)
        self._recent[permit.number] = permit.at, 0
        self._add(permit, permit.tokens)

    def settle(self, permit: Turn, prompt: int, answer: int) -> None:
        """Replace a permit's expected tokens with those that its request has used."""
        self._add(permit, prompt + answer - permit.tokens)
        if prompt:
            weight = 1 if self._mean_answer_tokens is None else 0.05
            self._prompt_correction += weight * (prompt / max(1, permit.size.prompt) - self._prompt_correction)
            self._mean_answer_tokens = (self._mean_answer_tokens or 0) + weight * (
                answer - (self._mean_answer_tokens or 0)
            )

    def _add(self, permit: Turn, tokens: float) -> None:
        self._free_at += tokens * MINUTE / (SHARE * self.per_minute)
        if permit.number in self._recent:
            self._recent[permit.number] = permit.at, self._recent[permit.number][1] + tokens
            self._total += tokens


class Pace:
    """Says when a job may send its next request, by the limits that it was given and those that the provider shows.

    Requests are spread evenly, because providers enforce a minute's limit over as little as a second. This is the
    arithmetic alone, with the time passed in.
    """

    def __init__(self, now: float, requests_per_minute: float | None, tokens_per_minute: float | None) -> None:
        self._interval = MINUTE / (SHARE * requests_per_minute) if requests_per_minute else 0
        self._tokens = _TokenRate(tokens_per_minute or math.inf)
        self._adaptive = FoundRate(now)
        self._is_configured = bool(requests_per_minute), bool(tokens_per_minute)
        self._next_permit = 0
        self._last_sent_at = -math.inf
        self._in_debt_until = -math.inf
        self._has_met_a_limit = False

    def wait(self, now: float, size: Size) -> float:
        """Return the seconds until a request may go. Ask again after any reply."""
        tokens_free_at = self._tokens.free_at(now, self._tokens.expected(size))
        return max(self._due(now), self._in_debt_until, self._adaptive.resumed_at, tokens_free_at) - now

    def _due(self, now: float) -> float:
        return self._last_sent_at + max(self._interval, self._adaptive.interval(now, self._next_permit))

    def take(self, now: float, size: Size) -> Turn:
        """Grant the next permit. Call it once `wait` has returned no more than zero."""
        permit = Turn(self._next_permit, now, size, self._tokens.expected(size))
        self._last_sent_at = min(now, max(self._due(now), now - _CATCH_UP_SECONDS))
        self._next_permit = self._next_permit + 1
        self._tokens.take(permit)
        self._adaptive.take(now)
        return permit

    def answered(self, permit: Turn, prompt_tokens: int, completion_tokens: int) -> None:
        """Record the tokens that an answered request has used."""
        self._tokens.settle(permit, prompt_tokens, completion_tokens)

    def count_unpermitted(self, at: float, tokens: int, requests_per_minute: float | None) -> None:
        """Count a request that went without a permit, as they do before the first reply names the limits."""
        if not self._has_met_a_limit:  # whose pause settles the debt
            minutes = max(1 / (requests_per_minute or math.inf), tokens / self._tokens.per_minute)
            self._in_debt_until = max(self._in_debt_until, at) + minutes * MINUTE / SHARE

    def refused(self, now: float, permit: Turn | None, wait: float | None) -> None:
        """Record a 429, which may say how long to wait."""
        self._in_debt_until = -math.inf
        self._has_met_a_limit = True
        if permit:
            self._tokens.settle(permit, 0, 0)
            self._adaptive.refused(now, permit.number, permit.at, self._next_permit, wait)

    def adopt_limits(self, requests_per_minute: float | None, tokens_per_minute: float | None) -> None:
        """Adopt the limits in a reply's headers.

        One provider's limit of requests is for a day, so it is only a start.
        """
        if requests_per_minute and not self._is_configured[0]:
            self._adaptive.suggest(requests_per_minute / MINUTE)
        if tokens_per_minute and not self._is_configured[1]:
            self._tokens.per_minute = tokens_per_minute
