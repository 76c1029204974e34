"""The guarantee: how many rows to draw, where to cut, and what the sample shows of each label.

At most `budget` rows may get another label than the model's. A uniform sample of the rows that are left is labelled by
the model, and the rows are cut at its (k + 1)-th disagreement, counted from the surest row. That leaves more than
`budget` wrong rows above the cut only if at most k of the `budget` + 1 + k surest disagreements were drawn, and the
chance of that is hypergeometric. It holds for any proxy, provided that neither it nor the sample's size depends on the
sample's labels.
"""

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from raybatch.output.metadata import LabelAgreement

Mask = NDArray[np.bool_]
Floats = NDArray[np.floating]

_FEWEST_TOLERATED = 3  # with fewer, one unlucky row of the sample would cost most of the saving
_MAX_SAMPLE_ROWS = 200_000
_SAMPLE_SIZES_TRIED = 16
_QUANTILES = np.linspace(0.025, 0.975, 20)  # of the cut's position, over which its cost is averaged
_INTERVAL = 0.95


@dataclass(frozen=True)
class Guarantee:
    """The promise that a share `agreement` of all `rows` gets the model's label, with this confidence."""

    rows: int
    agreement: float
    confidence: float

    @property
    def budget(self) -> int:
        """The most rows that may get another label than the model's."""
        return math.floor((1 - Fraction(str(self.agreement))) * self.rows)

    def tolerated(self, rows_left: int, sample_rows: int) -> int:
        """Return k, the most disagreements of the sample that may lie above the cut, or -1 if no cut is safe."""
        at_most = min(sample_rows, rows_left - self.budget)
        low, high = -1, at_most  # `low` is safe or -1, and `high` is not safe
        while high - low > 1:
            k = (low + high) // 2
            risk = stats.hypergeom.cdf(k, rows_left, self.budget + 1 + k, sample_rows)
            low, high = (k, high) if risk <= 1 - self.confidence else (low, k)
        return low

    def smallest_sample(self, rows_left: int) -> int:
        """Return the fewest rows that are worth drawing. A large input can afford more, for a steadier cut."""
        if not self.budget:
            return rows_left
        rate = self.budget / self.rows
        enough = stats.gamma.ppf(self.confidence, _FEWEST_TOLERATED + 1) * rows_left / self.budget
        return min(rows_left, math.ceil(max(enough, min(rows_left / 50, 40 / rate))))

    def best_sample(self, error_chances: Floats, weights: Floats) -> tuple[int, int]:
        """Return the sample size at which the model is asked least, and how many entries then lie below the cut.

        Each entry stands for `weights` of the rows that are left, and the surest comes first.
        """
        rows_above = np.concatenate([[0], weights.cumsum()])
        errors_above = (weights * error_chances).cumsum()
        rows_left = round(rows_above[-1])
        smallest = self.smallest_sample(rows_left)
        largest = max(smallest, min(rows_left // 2, _MAX_SAMPLE_ROWS))
        options = []
        for size in np.unique(np.geomspace(smallest, largest, _SAMPLE_SIZES_TRIED).round().astype(int)).tolist():
            k = self.tolerated(rows_left, size)
            errors_at_the_cut = stats.gamma.ppf(_QUANTILES, k + 1) * rows_left / size if k >= 0 else np.zeros(1)
            cuts = errors_above.searchsorted(errors_at_the_cut)
            saved = rows_above[cuts].mean() * (1 - size / rows_left)
            options.append((-saved, size, len(weights) - int(np.median(cuts))))
        _, size, below = min(options)
        return size, below


def above_the_cut(margins: Floats, tie_breaks: Floats, disagreeing: NDArray[np.int64], tolerated: int) -> Mask:
    """Return a mask of the rows that are surer than the sample's first disagreement beyond those that are tolerated.

    `disagreeing` has the positions of the sample's disagreements. A row without an embedding has a margin of -inf.
    """
    if tolerated < 0:
        return np.zeros(len(margins), bool)
    is_above = margins > -np.inf
    if len(disagreeing) > tolerated:
        surest_first = np.lexsort((-tie_breaks[disagreeing], -margins[disagreeing]))
        cut = disagreeing[surest_first[tolerated]]
        is_above &= (margins > margins[cut]) | ((margins == margins[cut]) & (tie_breaks > tie_breaks[cut]))
    return is_above


def label_agreement(known: int, drawn: int, missed: int, sample_rows: int, undrawn_rows: int) -> LabelAgreement:
    """Estimate which share of the rows to which the model would give one label has that label in the output.

    The model gave it to `known` rows outside the sample, and to `drawn` rows of the sample. The proxy would have given
    `missed` of those another label. The undrawn rows are taken to be like the sample's.
    """

    def agreement(share_of_the_label: float, miss_rate: float) -> float:
        undrawn = share_of_the_label * undrawn_rows
        return round(1 - miss_rate * undrawn / (known + drawn + undrawn), 4)

    fewest, most = _exact_interval(drawn, sample_rows)
    best, worst = _exact_interval(missed, drawn)
    return LabelAgreement(
        sample_rows=drawn,
        agreement=agreement(drawn / sample_rows, missed / drawn) if drawn else None,
        confidence_interval=(agreement(most, worst), agreement(fewest, best)),
    )


def _exact_interval(count: int, trials: int) -> tuple[float, float]:
    """Return the Clopper-Pearson interval of a share."""
    return tuple(map(float, stats.binomtest(count, trials).proportion_ci(_INTERVAL))) if trials else (0, 1)  # type: ignore[return-value]
