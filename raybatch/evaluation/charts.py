"""Charts a run's answers by their labels, lengths or values, in bounded memory."""

import decimal
import math
from collections import Counter
from dataclasses import dataclass, field

from raybatch import tasks
from raybatch.datatypes import Row
from raybatch.evaluation.scored_rows import parse_batch_response
from raybatch.excerpts import shorten
from raybatch.output.find_result_columns import ColumnPath, value_at
from raybatch.output.reader import OutputReader
from raybatch.tasks import VECTOR
from raybatch.tasks.openai_batch import is_batch_run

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
        if (label := shorten(label, 200)) in self._counts or len(self._counts) < _MAX_LABELS:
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
        """Return each bin's label and count. A bin's width is 1, 2 or 5 times a power of ten."""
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


_LABEL = "label"


class AnswerChart:
    """Charts a run's good rows by their labels, lengths or values. An embedding counts by the length of its text."""

    def __init__(self, reader: OutputReader) -> None:
        fingerprint = reader.fingerprint
        results = reader.result_columns
        sample = reader.sample_row
        task_column = tasks.by_name()[fingerprint["task"]].columns[0]
        is_vector = task_column.type == VECTOR
        self._is_batch_output = is_batch_run(fingerprint)
        self._answer = [] if self._is_batch_output else results.path("prompt_tokens" if is_vector else task_column.name)
        self._is_task_column = self._is_batch_output or value_at(sample, self._answer) is not None
        if not self._is_task_column:
            self._answer = _last_scalar_result(reader)

        constraint = fingerprint.get("sampling structured_outputs") or {}
        has_choices = "choice" in constraint or "sampling scores" in fingerprint
        self._are_labels = self._is_task_column and (task_column.name == _LABEL or has_choices)
        self._is_vector = self._is_task_column and is_vector
        self._calls = results.path("tool_calls")
        tokens = results.path("completion_tokens")
        has_one_answer = not value_at(sample, results.path("responses"))
        self._tokens = tokens if self._is_task_column and has_one_answer and value_at(sample, tokens) else []

        self._labels = LabelCounts()
        self._lengths = Histogram()
        self._numbers = Histogram()
        self.empty = 0  # how many answers are blank

    @property
    def paths(self) -> list[ColumnPath]:
        """The columns that `add` reads."""
        return [self._answer, self._tokens, self._calls]

    def add(self, row: Row) -> None:
        answer, calls = self._answer_in(row)
        if calls and not answer:
            answer = f"A call of {value_at(calls, ['0', 'name'])}"
        if isinstance(answer, str):
            self.empty += self._is_task_column and not answer.strip()
            self._lengths.add(value_at(row, self._tokens) if self._tokens else len(answer))
        else:
            self._numbers.add(answer)
        if isinstance(answer, str | int) and not self._is_vector:
            self._labels.add(str(answer))

    def _answer_in(self, row: Row) -> tuple[object, object]:
        """Return a row's answer and its tool calls."""
        if not self._is_batch_output:
            return value_at(row, self._answer), value_at(row, self._calls)
        if self._is_vector:
            return value_at(row, ["response", "body", "usage", "prompt_tokens"]), None
        reply = parse_batch_response(row["response"])
        calls = (
            [each for each in reply.full_answer if isinstance(each, dict)]
            if isinstance(reply.full_answer, list)
            else None
        )
        return reply.text, calls

    def title_and_bars(self) -> tuple[str, Bars]:
        """Return the chart that suits the answers: of labels, lengths or values."""
        column = ".".join(self._answer) or "the answers"
        unit = "tokens" if self._tokens else "characters"
        if self._is_vector:
            return "Lengths of the texts, in tokens", self._numbers.bars()
        if (self._are_labels or self._labels.are_few) and (labels := self._labels.bars()):
            return f"Label counts: {column}", labels
        if lengths := self._lengths.bars():
            return f"{'Answer lengths' if self._is_task_column else f'Lengths of {column}'}, in {unit}", lengths
        return f"Values of {column}", self._numbers.bars()


def _last_scalar_result(reader: OutputReader) -> ColumnPath:
    """Return the last result that is a text or a number.

    Postprocess and predictors name their columns as they like, and mostly put an id first.
    """
    sample = reader.sample_row
    paths = [[name] for name in sample] if reader.plan.has_postprocess else []
    paths += reader.result_columns.paths.values()
    return next((path for path in reversed(paths) if isinstance(value_at(sample, path), str | int | float)), [])
