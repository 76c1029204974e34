"""`raybatch eval`."""

import os
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from raybatch.errors import Refused
from raybatch.evaluation import metrics, pages
from raybatch.evaluation.answers import Answers, at
from raybatch.evaluation.options import EvalOptions
from raybatch.job import validated

MAX_LABELS = 1000
_SHOWN_LABELS = 20


@dataclass(frozen=True)
class Score:
    """Failed and cut-off rows, and those without a reference, all count in `rows`."""

    output: str
    metric: str
    rows: int
    correct: int
    accuracy: float
    confidence_interval: tuple[float, float]  # Wilson's, at 95%
    rows_failed: int
    rows_cut_off: int
    rows_without_reference: int
    rows_missing: int  # of an unfinished run, and not in `rows`
    by_label: dict[str, dict[str, float]] = field(repr=False)  # commonest first; empty past 1,000 labels

    @property
    def _summary(self) -> list[str]:
        low, high = self.confidence_interval
        lines = [
            f"Accuracy {self.accuracy:.1%}: {self.correct:,} of {self.rows:,} rows, by the metric {self.metric} "
            f"(95% interval {low:.1%} to {high:.1%})",
            f"Among these, {self.rows_failed:,} failed, {self.rows_cut_off:,} were cut off, "
            f"and {self.rows_without_reference:,} have no reference.",
        ]
        return lines + [f"The run is not finished: {self.rows_missing:,} more rows are to come."] * bool(
            self.rows_missing
        )

    @property
    def _labels(self) -> list[tuple[str, dict[str, float]]]:
        """None are shown where most rows have a label of their own."""
        is_telling = len(self.by_label) <= max(_SHOWN_LABELS, self.rows // 2)
        return list(self.by_label.items())[:_SHOWN_LABELS] if is_telling else []

    def __str__(self) -> str:
        labels = [
            f"{each['accuracy']:>7.1%}  {each['correct']:>7,} of {each['rows']:<7,} {label!r:.60}"
            for label, each in self._labels
        ]
        return "\n".join([*self._summary, *labels])

    def _repr_html_(self) -> str:
        return pages.render("score.html", summary=self._summary, labels=self._labels)


def evaluate(output: str | os.PathLike[str], reference: str | None = None, **fields: Any) -> Score:
    """Score an output against its `reference` column. `fields` are the flags of `raybatch eval`.

    `metric` may be a function of the answer and the reference that says whether the answer is right.
    """
    options = validated(EvalOptions, fields | ({"reference": reference} if reference else {}))
    answers = Answers(output, options)
    by = answers.path(options.by or options.reference)
    counts, rows, correct = Counter[str](), Counter[str](), Counter[str]()
    for each in answers:
        counts["rows"] += 1
        counts["correct"] += each.is_correct
        counts["rows_failed"] += each.error is not None
        counts["rows_cut_off"] += each.is_cut_off
        counts["rows_without_reference"] += each.reference is None
        if len(rows) <= MAX_LABELS:
            rows[label := metrics.as_text(at(each.row, by))[:200]] += 1
            correct[label] += each.is_correct
    counts["rows_cut_off"] += answers.rows_cut_off_unseen
    if counts["rows_without_reference"] == counts["rows"]:
        raise Refused(f"No row of {answers.url} has a value at '{options.reference}'.")
    return Score(
        output=answers.url,
        metric=getattr(options.metric, "__name__", str(options.metric)),
        accuracy=counts["correct"] / counts["rows"],
        confidence_interval=metrics.wilson_interval(counts["correct"], counts["rows"]),
        rows_missing=answers.rows_missing,
        by_label={
            label: {"rows": count, "correct": correct[label], "accuracy": correct[label] / count}
            for label, count in (rows.most_common() if len(rows) <= MAX_LABELS else ())
        },
        **counts,
    )
