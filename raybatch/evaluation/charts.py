"""Counts labels and numbers for bar charts, in bounded memory."""

import decimal
import math
from collections import Counter
from dataclasses import dataclass, field

from raybatch.excerpts import clipped

_MAX_LABELS = 10_000
_SHOWN_LABELS = 20
_MAX_BINS = 12
_MAX_EXACT_INTEGER = 100_000  # larger integers are rounded, as floats are, to bound the memory
_ROUND_DOWN = decimal.Context(prec=4, rounding=decimal.ROUND_FLOOR)  # so that a value stays within its bin
Bars = list[tuple[str, int]]  # each bar's label and count


@dataclass
class LabelCounts:
    """Counts how often each label occurs."""

    _counts: Counter[str] = field(default_factory=Counter)
    _total: int = 0

    def add(self, label: str) -> None:
        self._total += 1
        if (label := clipped(label, 200)) in self._counts or len(self._counts) < _MAX_LABELS:
            self._counts[label] += 1

    @property
    def are_few(self) -> bool:
        """True if the values are so few, and so often the same, that they look like labels."""
        return len(self._counts) <= min(_SHOWN_LABELS, self._total // 3)

    def bars(self) -> Bars:
        """Return a bar for each of the commonest labels, and one for all others."""
        commonest = self._counts.most_common(_SHOWN_LABELS)
        rest = self._total - sum(count for _, count in commonest)
        return commonest + [("All others", rest)] * bool(rest)


@dataclass
class Histogram:
    """Counts numbers in bins of a round width. Other values are ignored."""

    _counts: Counter[float] = field(default_factory=Counter)
    _are_integers: bool = True

    def add(self, value: object) -> None:
        if isinstance(value, int) and abs(value) < _MAX_EXACT_INTEGER:
            self._counts[value] += 1
        elif isinstance(value, int | float) and math.isfinite(value):
            self._are_integers = False
            self._counts[float(_ROUND_DOWN.create_decimal(repr(value))) if abs(value) > 1e-9 else 0.0] += 1

    def bars(self) -> Bars:
        if not self._counts:
            return []
        low, high = min(self._counts), max(self._counts)
        are_integers = self._are_integers
        min_width = max((high - low) / (_MAX_BINS - 1), 1 if are_integers else max(abs(low), abs(high), 1e-6) / 1000)
        power = 10 ** math.floor(math.log10(min_width))
        width = next(step * power for step in (1, 2, 5, 10) if step * power >= min_width)
        bins = Counter[int]()
        for value, count in self._counts.items():
            bins[math.floor(round(value / width, 9))] += count

        def name(start: float) -> str:
            if not are_integers:
                return f"{start:,.6g} to {start + width:,.6g}"
            return f"{start:,.0f}" if width == 1 else f"{start:,.0f} to {start + width - 1:,.0f}"

        return [(name(index * width), bins[index]) for index in range(min(bins), max(bins) + 1)]
