"""The chart that suits a run's answers: the counts of its labels, their lengths, or their values."""

from raybatch import tasks
from raybatch.evaluation.answers import at, reply_in
from raybatch.evaluation.charts import Bars, Histogram, Labels
from raybatch.evaluation.stored_rows import Path, StoredRows
from raybatch.records import Row
from raybatch.tasks.base import VECTOR
from raybatch.tasks.batch_lines import is_batch_run

_LABEL = "label"


class AnswerChart:
    """Sees each good row. A vector is charted by the length of its text."""

    def __init__(self, stored: StoredRows) -> None:
        fingerprint = stored.plan.fingerprint
        first = tasks.by_name()[fingerprint["task"]].columns[0]
        self._are_replies, is_vector = is_batch_run(fingerprint), first.type == VECTOR
        self._answer = stored.path("prompt_tokens" if is_vector else first.name)
        self._is_the_tasks = self._are_replies or bool(self._answer and at(stored.typical, self._answer) is not None)
        if not self._is_the_tasks:
            self._answer = stored.last_plain_result()
        constraint = fingerprint.get("sampling structured_outputs") or {}
        has_choices = "choice" in constraint or "sampling scores" in fingerprint
        self._are_labels = self._is_the_tasks and (first.name == _LABEL or has_choices)
        self._is_vector, self._calls = self._is_the_tasks and is_vector, stored.path("tool_calls")
        tokens = stored.path("completion_tokens")
        has_one_answer = not (stored.path("responses") and at(stored.typical, stored.path("responses")))
        self._tokens = tokens if self._is_the_tasks and has_one_answer and tokens and at(stored.typical, tokens) else []
        self._labels, self._lengths, self._numbers, self.empty = Labels(), Histogram(), Histogram(), 0

    @property
    def paths(self) -> list[Path]:
        return [self._answer, self._tokens, self._calls]

    def add(self, row: Row) -> None:
        answer, calls = self._answer_in(row)
        if calls and not answer:
            answer = f"A call of {at(calls, ['0', 'name'])}"
        if isinstance(answer, str):
            self.empty += self._is_the_tasks and not answer.strip()
            self._lengths.add(at(row, self._tokens) if self._tokens else len(answer))
        else:
            self._numbers.add(answer)
        if isinstance(answer, str | int) and not self._is_vector:
            self._labels.add(str(answer))

    def _answer_in(self, row: Row) -> tuple[object, object]:
        """With its tool calls."""
        if not self._are_replies:
            return at(row, self._answer) if self._answer else None, at(row, self._calls) if self._calls else None
        if self._is_vector:
            return at(row, ["response", "body", "usage", "prompt_tokens"]), None
        reply = reply_in(row["response"])
        return reply.text, isinstance(reply.whole, list) and [each for each in reply.whole if isinstance(each, dict)]

    def drawn(self) -> tuple[str, Bars]:
        column, unit = ".".join(self._answer) or "the answers", "tokens" if self._tokens else "characters"
        if self._is_vector:
            return "Lengths of the texts, in tokens", self._numbers.bars()
        if (self._are_labels or self._labels.are_few) and (labels := self._labels.bars()):
            return f"Label counts: {column}", labels
        if lengths := self._lengths.bars():
            return f"{'Answer lengths' if self._is_the_tasks else f'Lengths of {column}'}, in {unit}", lengths
        return f"Values of {column}", self._numbers.bars()
