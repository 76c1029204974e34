"""Counts as the bars of a chart, gathered in bounded memory."""

import decimal
import math
from collections import Counter
from dataclasses import dataclass, field

from raybatch.excerpts import clipped

_MOST_LABELS, _SHOWN_LABELS, _MOST_BINS = 10_000, 20, 12
_MOST_EXACT = 100_000
_DOWN = decimal.Context(prec=4, rounding=decimal.ROUND_FLOOR)  # so that a value stays within its bin
Bars = list[tuple[str, int]]


@dataclass
class Labels:
    _counts: Counter[str] = field(default_factory=Counter)
    _total: int = 0

    def add(self, label: str) -> None:
        self._total += 1
        if (label := clipped(label, 200)) in self._counts or len(self._counts) < _MOST_LABELS:
            self._counts[label] += 1

    @property
    def are_few(self) -> bool:
        """So few, and so often the same, that the answers are labels."""
        return len(self._counts) <= min(_SHOWN_LABELS, self._total // 3)

    def bars(self) -> Bars:
        commonest = self._counts.most_common(_SHOWN_LABELS)
        rest = self._total - sum(count for _, count in commonest)
        return commonest + [("All others", rest)] * bool(rest)


@dataclass
class Histogram:
    _counts: Counter[float] = field(default_factory=Counter)
    _are_whole: bool = True

    def add(self, value: object) -> None:
        if isinstance(value, int) and abs(value) < _MOST_EXACT:
            self._counts[value] += 1
        elif isinstance(value, int | float) and math.isfinite(value):
            self._are_whole = False
            self._counts[float(_DOWN.create_decimal(repr(value))) if abs(value) > 1e-9 else 0.0] += 1

    def bars(self) -> Bars:
        if not self._counts:
            return []
        low, high, are_whole = min(self._counts), max(self._counts), self._are_whole
        least = max((high - low) / (_MOST_BINS - 1), 1 if are_whole else max(abs(low), abs(high), 1e-6) / 1000)
        power = 10 ** math.floor(math.log10(least))
        width = next(step * power for step in (1, 2, 5, 10) if step * power >= least)
        bins = Counter[int]()
        for value, count in self._counts.items():
            bins[math.floor(round(value / width, 9))] += count

        def name(start: float) -> str:
            if not are_whole:
                return f"{start:,.6g} to {start + width:,.6g}"
            return f"{start:,.0f}" if width == 1 else f"{start:,.0f} to {start + width - 1:,.0f}"

        return [(name(index * width), bins[index]) for index in range(min(bins), max(bins) + 1)]
