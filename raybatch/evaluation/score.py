"""`raybatch eval`."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from raybatch.errors import Refused
from raybatch.evaluation import metrics, pages
from raybatch.evaluation.answers import Answers, at
from raybatch.evaluation.options import EvalOptions
from raybatch.job.fields import validated
from raybatch.records import Location

MAX_LABELS = 1000
_SHOWN_LABELS = 20


@dataclass(frozen=True)
class Score:
    """Failed and cut-off rows, and those without a reference, all count in `rows`."""

    output: str
    metric: str
    rows: int
    correct: float  # a count or, where the metric gives numbers, their sum
    accuracy: float  # or their mean
    confidence_interval: tuple[float, float]  # at 95%; Wilson's for a count
    rows_failed: int
    rows_cut_off: int
    rows_without_reference: int
    rows_missing: int  # of an unfinished run, and not in `rows`
    by_label: dict[str, dict[str, float]] = field(repr=False)  # commonest first; empty past 1,000 labels
    is_mean: bool = False  # whether the metric gave numbers other than 0 and 1

    def _shown(self, share: float) -> str:
        return f"{share:.4g}" if self.is_mean else f"{share:.1%}"

    @property
    def _summary(self) -> list[str]:
        low, high = self.confidence_interval
        mean, share = f"Mean {self.accuracy:.4g}: over", f"Accuracy {self.accuracy:.1%}: {self.correct:,} of"
        lines = [
            f"{mean if self.is_mean else share} {self.rows:,} rows, by the metric {self.metric} "
            f"(95% interval {self._shown(low)} to {self._shown(high)})",
            f"Among these, {self.rows_failed:,} failed, {self.rows_cut_off:,} were cut off, "
            f"and {self.rows_without_reference:,} have no reference.",
        ]
        if self.rows_missing:
            lines.append(f"The run is not finished: {self.rows_missing:,} more rows are to come.")
        return lines

    @property
    def _labels(self) -> list[tuple[str, dict[str, float]]]:
        """None are shown where most rows have a label of their own."""
        is_telling = len(self.by_label) <= max(_SHOWN_LABELS, self.rows // 2)
        return list(self.by_label.items())[:_SHOWN_LABELS] if is_telling else []

    def __str__(self) -> str:
        labels = [
            f"{self._shown(each['accuracy']):>7}  {round(each['correct'], 2):>7,} of {each['rows']:<7,} {label!r:.60}"
            for label, each in self._labels
        ]
        return "\n".join([*self._summary, *labels])

    def _repr_html_(self) -> str:
        return pages.render("score.html", summary=self._summary, labels=self._labels, shown=self._shown)


def evaluate(output: Location, reference: str | None = None, **fields: object) -> Score:
    """Score an output against its `reference` column. `fields` are the flags of `raybatch eval`.

    `metric` may be a function of the answer and the reference that says whether the answer is right, or scores it.
    """
    options = validated(EvalOptions, fields | ({"reference": reference} if reference else {}))
    answers = Answers(output, options)
    by = answers.path(options.by or options.reference)
    counts, rows, correct = Counter[str](), Counter[str](), defaultdict[str, float](int)
    total: float = 0
    of_squares, is_mean = 0.0, False
    for each in answers:
        counts["rows"] += 1
        total, of_squares = total + each.score, of_squares + each.score**2
        is_mean |= each.score not in (0, 1)
        counts["rows_failed"] += each.error is not None
        counts["rows_cut_off"] += each.is_cut_off
        counts["rows_without_reference"] += each.reference is None
        if len(rows) <= MAX_LABELS:
            rows[label := metrics.as_text(at(each.row, by))[:200]] += 1
            correct[label] += each.score
    counts["rows_cut_off"] += answers.rows_cut_off_unseen
    if counts["rows_without_reference"] == counts["rows"]:
        raise Refused(f"No row of {answers.url} has a value at '{options.reference}'.")
    return Score(
        output=answers.url,
        metric=getattr(options.metric, "__name__", str(options.metric)),
        correct=total if is_mean else int(total),
        accuracy=total / counts["rows"],
        confidence_interval=(
            metrics.mean_interval(total, of_squares, counts["rows"])
            if is_mean
            else metrics.wilson_interval(int(total), counts["rows"])
        ),
        is_mean=is_mean,
        rows_missing=answers.rows_missing,
        by_label={
            label: {"rows": count, "correct": correct[label], "accuracy": correct[label] / count}
            for label, count in (rows.most_common() if len(rows) <= MAX_LABELS else ())
        },
        **counts,
    )
