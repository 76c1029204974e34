"""Chooses and fills the chart that suits a run's answers."""

from raybatch import tasks
from raybatch.evaluation.answers import parse_batch_response
from raybatch.evaluation.charts import Bars, Histogram, LabelCounts
from raybatch.output.columns import ColumnPath, value_at
from raybatch.output.results import OutputReader
from raybatch.records import Row
from raybatch.tasks.base import VECTOR
from raybatch.tasks.batch_lines import is_batch_run

_LABEL = "label"


class AnswerChart:
    """Charts a run's good rows by their labels, lengths or values. An embedding counts by the length of its text."""

    def __init__(self, reader: OutputReader) -> None:
        fingerprint = reader.plan.fingerprint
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
