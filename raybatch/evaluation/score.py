"""Scores an output against a reference column, for `raybatch eval`."""

import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from raybatch.datatypes import Location, Row
from raybatch.errors import Refused
from raybatch.evaluation import metrics
from raybatch.evaluation.confusion import ConfusionCounter, Matrix, figures_by_label, label_of
from raybatch.evaluation.html_pages import render_html
from raybatch.evaluation.metrics import RunningMean
from raybatch.evaluation.options import MEAN, EvalOptions
from raybatch.evaluation.scored_rows import ScoredOutput, open_scored_output
from raybatch.excerpts import shorten
from raybatch.inputs.in_memory import Table
from raybatch.job.fields import validate_fields
from raybatch.output.find_result_columns import value_at

MAX_LABELS = 1000
_SHOWN_LABELS = 20
_SHOWN_MISTAKES = 10


@dataclass(frozen=True)
class Score:
    """The score of an output, overall and by label.

    Failed and cut-off rows, and those without a reference, all count in `rows`.
    """

    output: str
    metric: str
    rows: int
    correct: float  # a count or, where the metric gives numbers, their sum
    accuracy: float  # or their mean
    confidence_interval: tuple[float, float] | None  # at 95%: Wilson's for a count, and Student's for a mean of several
    rows_failed: int
    rows_cut_off: int
    rows_without_reference: int
    rows_missing: int  # of an unfinished run, and not in `rows`
    by_label: dict[str, Row] = field(repr=False)  # commonest first; empty past 1,000 labels
    is_mean: bool = False  # whether the metric gave numbers other than 0 and 1, or is the mean
    mean: float = 0  # the same as `accuracy`
    rows_without_value: int = 0  # failed or null, which the metric mean leaves out
    confusion: Matrix | None = field(default=None, repr=False)  # where the references are labels
    macro_f1: float | None = None  # the mean over those labels
    reduce: str | None = None  # how each row's list of answers was scored

    def _format(self, share: float) -> str:
        return f"{share:.4g}" if self.is_mean else f"{share:.1%}"

    def _format_interval(self, interval: tuple[float, float] | None) -> str:
        return " to ".join(map(self._format, interval)) if interval else "unknown"

    @property
    def _summary(self) -> list[str]:
        mean = f"Mean {self.accuracy:.4g}: over"
        share = f"Accuracy {self.accuracy:.1%}: {self.correct:,} of"
        reduced = f", with --reduce {self.reduce}" if self.reduce else ""
        lines = [
            f"{mean if self.is_mean else share} {self.rows - self.rows_without_value:,} rows, "
            f"by the metric {self.metric}{reduced} (95% interval {self._format_interval(self.confidence_interval)})",
            f"Among these, {self.rows_failed:,} failed, {self.rows_cut_off:,} were cut off, "
            f"and {self.rows_without_reference:,} have no reference.",
        ]
        if self.metric == MEAN:
            left_out = f"{self.rows_without_value:,} of {self.rows:,} rows have no value, and are left out"
            lines[1] = f"{left_out}: {self.rows_failed:,} of them failed."
        if self.macro_f1 is not None:
            lines.append(f"Macro F1 {self.macro_f1:.3f}, over {len(self.confusion or ()):,} labels.")
        if self.rows_missing:
            lines.append(f"The run is not finished: {self.rows_missing:,} more rows are to come.")
        return lines

    @property
    def _labels(self) -> list[tuple[str, Row]]:
        """The labels that are shown: the commonest, or none where most rows have a label of their own."""
        return list(self.by_label.items())[:_SHOWN_LABELS] if _are_labels(len(self.by_label), self.rows) else []

    @property
    def _grid(self) -> tuple[list[str], list[tuple[str, list[int]]]]:
        """The confusion matrix of the commonest labels: its columns, and its rows, which end with the other answers."""
        rows = list((self.confusion or {}).items())[:_SHOWN_LABELS]
        columns = [label for label, _ in rows]
        cells = [[answers.get(column, 0) for column in columns] for _, answers in rows]
        return columns, [
            (label, [*counts, sum(answers.values()) - sum(counts)])
            for (label, answers), counts in zip(rows, cells, strict=True)
        ]

    @property
    def _mistakes(self) -> list[tuple[int, str, str]]:
        """The commonest mistakes, each as its rows, the reference and the answer."""
        rows = (self.confusion or {}).items()
        wrong = [(count, label, answer) for label, each in rows for answer, count in each.items() if answer != label]
        return sorted(wrong, key=lambda mistake: -mistake[0])[:_SHOWN_MISTAKES]

    def __str__(self) -> str:
        def basis(each: Row) -> str:
            if self.is_mean:
                return f"{self._format_interval(each['confidence_interval']):>20}  over {each['rows']:<7,}"
            more = f" precision {each['precision']:>6.1%}  F1 {each['f1']:.3f} " if "f1" in each else ""
            return f"{each['correct']:>7,} of {each['rows']:<7,}{more}"

        labels = [
            f"{self._format(each['accuracy']):>7}  {basis(each)} {shorten(repr(label), 60)}"
            for label, each in self._labels
        ]
        mistakes = [
            f"{count:>7,}  {shorten(repr(label), 60)} got {shorten(repr(answer), 60)}"
            for count, label, answer in self._mistakes
        ]
        return "\n".join([*self._summary, *labels, *(["The commonest mistakes:", *mistakes] if mistakes else [])])

    def _repr_html_(self) -> str:
        return render_html(
            "score.html",
            summary=self._summary,
            labels=self._labels,
            shown=self._format,
            range=self._format_interval,
            is_mean=self.is_mean,
            grid=self._grid,
            mistakes=self._mistakes,
        )


def _are_labels(distinct: int, rows: int) -> bool:
    """True if so many distinct values in so many rows are few enough to be labels."""
    return distinct <= min(MAX_LABELS, max(_SHOWN_LABELS, rows // 2))


def evaluate(output: Location | Table, reference: str | None = None, **fields: object) -> Score:
    """Score an output or a table against its `reference` column. `fields` are the flags of `raybatch eval`.

    `metric` may be a function of the answer and the reference that says whether the answer is right, or scores it.
    The metric "mean" takes the numbers in `column`, and needs no reference.
    """
    fields |= {"reference": reference} if reference else {}
    has_only_a_column = "column" in fields and not fields.keys() & {"reference", "metric"}
    options = validate_fields(EvalOptions, {"metric": MEAN} | fields if has_only_a_column else fields)
    if not (options.reference or options.is_mean_metric):
        raise Refused("There is nothing to score against: give --reference, or --metric mean for a column of numbers.")
    with open_scored_output(output, options) as answers:
        return _total_score(answers, options)


def _total_score(answers: ScoredOutput, options: EvalOptions) -> Score:
    """Add up the rows' scores, overall and by label."""
    by = answers.path(name) if (name := options.by or options.reference) else None
    counts = Counter(dict.fromkeys(("rows", "rows_failed", "rows_cut_off", "rows_without_reference"), 0))
    overall = RunningMean()
    groups = defaultdict[str, RunningMean](RunningMean)
    is_mean = options.is_mean_metric or options.reduce == "mean"
    has_labels = metrics.is_builtin(options.metric) and options.reduce in (None, "vote")
    pairs = ConfusionCounter(metrics.BUILTIN_KEYS[str(options.metric)]) if has_labels else None
    for each in answers:
        if pairs:
            pairs.add(each)
        counts["rows"] += 1
        counts["rows_failed"] += each.error is not None
        counts["rows_cut_off"] += each.is_cut_off
        counts["rows_without_reference"] += each.reference is None and not options.is_mean_metric
        if each.score is not None:
            overall.add(each.score)
            is_mean |= each.score not in (0, 1)
            if by and len(groups) <= MAX_LABELS:
                groups[label_of(value_at(each.row, by))].add(each.score)
    counts["rows_cut_off"] += answers.rows_cut_off_by_record
    if overall.value is None:
        raise Refused(f"No row of {answers.url} has a value at '{options.reference or options.column}'.")

    def figures(of: RunningMean) -> Row:
        interval = of.interval if is_mean else metrics.wilson_interval(int(of.total), of.count)
        correct = of.total if is_mean else int(of.total)
        return {"correct": correct, "accuracy": of.value, "mean": of.value, "confidence_interval": interval}

    def label_figures(group: RunningMean) -> Row:
        found = figures(group)
        shown = ("correct", "accuracy") if metrics.is_builtin(options.metric) and not is_mean else found
        return {"rows": group.count} | {name: found[name] for name in shown}

    commonest = sorted(groups.items(), key=lambda group: -group[1].count) if len(groups) <= MAX_LABELS else []
    matrix = pairs.matrix() if pairs else {}
    of_labels = figures_by_label(matrix) if _are_labels(len(matrix), counts["rows"]) else {}
    of_groups = of_labels if options.by in (None, options.reference) else {}
    return Score(
        output=answers.url,
        metric=getattr(options.metric, "__name__", str(options.metric)),
        is_mean=is_mean,
        reduce=options.reduce,
        rows_missing=answers.rows_missing,
        rows_without_value=counts["rows"] - overall.count,
        by_label={label: label_figures(group) | of_groups.get(label, {}) for label, group in commonest},
        confusion=matrix if of_labels else None,
        macro_f1=statistics.fmean(each["f1"] for each in of_labels.values()) if of_labels else None,
        **figures(overall),
        **dict[str, Any](counts),
    )
