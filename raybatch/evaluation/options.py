"""What `eval` and `compare` take."""

from collections.abc import Callable
from pathlib import Path

from raybatch.job.fields import Group, flag

MEAN = "mean"


class Scoring(Group):
    reference: str | None = flag(None, "The column with the right answers.")
    column: str | None = flag(None, "The answers, as in parsed.label; by default response or label.")
    metric: str | Callable[..., object] = flag(
        "exact", "exact, normalised, number (the last in the text), a file with score(answer, reference), or mean."
    )

    @property
    def is_of_values(self) -> bool:
        """Whether the column holds the numbers, of which the mean is wanted."""
        return self.metric == MEAN


class EvalOptions(Scoring):
    by: str | None = flag(None, "The column of the breakdown; by default the reference.")


class CompareOptions(Scoring):
    id_column: str | None = flag(
        None, "The column that joins the runs, or several; by default id, or a batch's custom_id."
    )
    html: str | Path | None = flag(None, "Write a page with a chart and the changed answers to this file.")
