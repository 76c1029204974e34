"""Defines the options of `raybatch eval` and `raybatch compare`."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal

from raybatch.job.fields import FieldGroup, flag

MEAN = "mean"


class ScoringOptions(FieldGroup):
    """The options that say which answers are scored, and how."""

    reference: str | None = flag(None, "The column with the right answers.")
    column: str | None = flag(None, "The answers, as in parsed.label; by default response or label.")
    metric: str | Callable[..., object] = flag(
        "exact", "exact, normalised, number (the last in the text), a file with score(answer, reference), or mean."
    )
    reduce: Literal["vote", "any", "mean"] | None = flag(
        None, "For a list of answers, as with n: score the commonest, the best (pass@k), or their mean."
    )

    @property
    def is_mean_metric(self) -> bool:
        """True if the column already holds the numbers, of which the mean is wanted."""
        return self.metric == MEAN


class EvalOptions(ScoringOptions):
    """The options of `raybatch eval`."""

    by: str | None = flag(None, "The column of the breakdown; by default the reference.")


class CompareOptions(ScoringOptions):
    """The options of `raybatch compare`."""

    id_column: str | None = flag(
        None, "The column that joins the runs, or several; by default id, or a batch's custom_id."
    )
    html: str | Path | None = flag(None, "Write a page with a chart and the changed answers to this file.")
