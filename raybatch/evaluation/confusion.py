"""Counts which answers each reference label got, and computes each label's precision, recall and F1."""

from collections import Counter
from collections.abc import Callable

from raybatch.datatypes import Row
from raybatch.evaluation import metrics
from raybatch.evaluation.scored_rows import ScoredRow
from raybatch.excerpts import shorten

NO_ANSWER = "(no answer)"  # of a row that has failed
_MAX_PAIRS = 100_000  # beyond which the answers are no labels

Matrix = dict[str, dict[str, int]]  # the rows by their reference, and then by their answer


def label_of(value: object) -> str:
    return shorten(metrics.as_text(value), 200)


class ConfusionCounter:
    """Counts pairs of a reference and an answer. Texts with the same `key` are one label, as they are to the metric."""

    def __init__(self, key: Callable[[object], object]) -> None:
        self._key = key
        self._pairs: Counter[tuple[str, str | None]] = Counter()
        self._has_labels = True

    def add(self, row: ScoredRow) -> None:
        if self._has_labels and row.reference is not None:
            reference = label_of(row.reference)
            has_answer = row.error is None and row.answer is not None
            self._pairs[reference, reference if row.score else label_of(row.answer) if has_answer else None] += 1
            self._has_labels = len(self._pairs) <= _MAX_PAIRS and not metrics.is_compound(row.reference)

    def matrix(self) -> Matrix:
        """Return the counts, with the commonest labels first. They are empty if the rows hold no labels."""
        pairs = self._pairs.most_common() if self._has_labels else []
        names: dict[object, str] = {}
        for (reference, _), _ in pairs:
            names.setdefault(self._identity(reference), reference)
        rows: dict[str, Counter[str]] = {name: Counter() for name in names.values()}
        for (reference, answer), count in pairs:
            column = NO_ANSWER if answer is None else names.get(self._identity(answer), answer)
            rows[names[self._identity(reference)]][column] += count
        return {name: dict(row.most_common()) for name, row in sorted(rows.items(), key=lambda pair: -pair[1].total())}

    def _identity(self, text: str) -> object:
        return text if (key := self._key(text)) is None else key


def figures_by_label(matrix: Matrix) -> dict[str, Row]:
    """Return the precision, recall and F1 of each reference label. One that is never given has a precision of 0."""
    given: Counter[str] = Counter()
    for answers in matrix.values():
        given.update(answers)
    figures = {}
    for label, answers in matrix.items():
        right = answers.get(label, 0)
        wanted = sum(answers.values())
        precision = right / given[label] if right else 0.0
        figures[label] = {"precision": precision, "recall": right / wanted, "f1": 2 * right / (wanted + given[label])}
    return figures
