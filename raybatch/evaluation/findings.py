"""What one pass over a run's rows finds: its errors by cause, a chart of its answers, and a few whole rows."""

import math
from dataclasses import dataclass, field

from raybatch import tasks
from raybatch.evaluation.answers import at, reply_in
from raybatch.evaluation.charts import Bars, Histogram, Labels
from raybatch.evaluation.metrics import as_text
from raybatch.evaluation.stored_rows import Path, StoredRows
from raybatch.excerpts import clipped
from raybatch.output import positions
from raybatch.output.causes import Cause, Causes
from raybatch.output.prompts import KEPT_PROMPTS, read_prompts
from raybatch.output.records import Part
from raybatch.records import Row
from raybatch.steps.columns import OWN
from raybatch.tasks.base import VECTOR
from raybatch.tasks.batch_lines import is_batch_run

SHOWN_CAUSES = 20
_LABEL, _RESULT_CHARACTERS = "label", 3000
Values = list[tuple[str, str]]  # a row's columns, as they are shown


@dataclass
class Example:
    position: int
    values: Values
    prompt: str | None = None


@dataclass
class Findings:
    rows: int = 0  # that are committed
    rows_read: int = 0
    causes: list[Cause[int]] = field(default_factory=list)  # each with a row's position
    failed_rows: dict[int, Values] = field(default_factory=dict)  # those of the causes that are shown
    chart: str = ""
    bars: Bars = field(default_factory=list)
    empty_answers: int = 0
    examples: list[Example] = field(default_factory=list)


class _Answers:
    """Sees each good row."""

    def __init__(self, stored: StoredRows) -> None:
        fingerprint = stored.plan.fingerprint
        first = tasks.by_name()[fingerprint["task"]].columns[0]
        self._are_replies, self._is_vector = is_batch_run(fingerprint), first.type == VECTOR
        self._answer = [] if self._are_replies else stored.path("prompt_tokens" if self._is_vector else first.name)
        constraint = fingerprint.get("sampling structured_outputs") or {}
        has_choices = "choice" in constraint or "sampling scores" in fingerprint
        self._are_labels = bool(self._answer) and (first.name == _LABEL or has_choices)
        tokens = stored.path("completion_tokens") if self._answer and not stored.path("responses") else []
        self._tokens = tokens if tokens and at(stored.typical, tokens) else []
        self._answer = self._answer or (stored.first_plain_result() if stored.has_postprocess else [])
        self._labels, self._lengths, self._numbers, self.empty = Labels(), Histogram(), Histogram(), 0

    @property
    def paths(self) -> list[Path]:
        return [self._answer, self._tokens]

    def add(self, row: Row) -> None:
        if self._are_replies:
            reply = reply_in(row["response"])
            answer = at(row, ["response", "body", "usage", "prompt_tokens"]) if self._is_vector else reply.text
        else:
            answer = at(row, self._answer) if self._answer else None
        if isinstance(answer, str):
            self.empty += not answer.strip()
            self._lengths.add(at(row, self._tokens) if self._tokens else len(answer))
        else:
            self._numbers.add(answer)
        if isinstance(answer, str | int) and not self._is_vector:
            self._labels.add(str(answer))

    def chart(self) -> tuple[str, Bars]:
        column = ".".join(self._answer) or "the answers"
        if self._is_vector:
            return "Lengths of the texts, in tokens", self._numbers.bars()
        if (self._are_labels or self._labels.are_few) and (labels := self._labels.bars()):
            return f"Label counts: {column}", labels
        if lengths := self._lengths.bars():
            return f"Answer lengths, in {'tokens' if self._tokens else 'characters'}", lengths
        return f"Values of {column}", self._numbers.bars()


def findings_in(runs: list[StoredRows], most_bytes: float, of_errors: bool = True, of_answers: bool = True) -> Findings:
    """Each of `runs` has asked again what failed in the one before. Past `most_bytes`, only some parts are read."""
    found, causes, runs = Findings(), Causes[int](), [each for each in runs if each.parts]
    best = max(runs, key=lambda run: run.totals["rows_done"] - run.totals["rows_failed"], default=None)
    answers = _Answers(best) if best and of_answers else None
    for run in runs:
        error, has_errors = run.path("error"), of_errors and run is runs[-1]
        parts = [part for part in run.parts if answers or (has_errors and part.counts["rows_failed"])]
        chosen = _spread(parts, most_bytes)
        found.rows += run.totals["rows_done"]
        found.rows_read += run.totals["rows_done"] - _rows_in(parts) + _rows_in(chosen)
        for part in chosen:
            for position, has_failed, row in run.of_a_part(part, [error, *(answers.paths if answers else ())]):
                if has_failed and has_errors:
                    message = at(row, error)
                    causes.add(str(message["message"] if isinstance(message, dict) else message), position)
                elif answers and not has_failed:
                    answers.add(row)
    if found_causes := causes.commonest_first():
        failed = runs[-1].at(cause.example for cause in found_causes[:SHOWN_CAUSES])
        found.causes = found_causes
        found.failed_rows = {position: _shown(row, runs[-1], has_failed=True) for position, row in failed.items()}
    if best and answers:
        (found.chart, found.bars), found.empty_answers = answers.chart(), answers.empty
        found.examples = _examples(best)
    return found


def _rows_in(parts: list[Part]) -> int:
    return sum(part.counts["rows_done"] for part in parts)


def _spread(parts: list[Part], most_bytes: float) -> list[Part]:
    """With the part that has the most errors, since a few of them may well lie together."""
    chosen = parts[:: max(1, math.ceil(sum(part.size for part in parts) / most_bytes))]
    worst = max(parts, key=lambda part: part.counts["rows_failed"], default=None)
    return [*chosen, worst] if worst and worst.counts["rows_failed"] and worst not in chosen else chosen


def _examples(stored: StoredRows) -> list[Example]:
    prompts = {each.position: each.text for each in read_prompts(stored.folder, stored.plan.id)}
    rows = stored.at(prompts) or stored.at(positions.decode(stored.parts[0].positions)[:KEPT_PROMPTS])
    return [Example(position, _shown(rows[position], stored), prompts.get(position)) for position in sorted(rows)]


def _shown(row: Row, stored: StoredRows, has_failed: bool = False) -> Values:
    """The results first. Of a failed row, which has its error beside it, the input first."""
    results = {".".join(path): at(row, path) for path in stored.results.values()}
    own = {path[0] for path in stored.results.values()}
    given = {name: value for name, value in row.items() if name not in own}
    if is_batch_run(stored.plan.fingerprint):
        given, results = {"custom_id": row["custom_id"]}, {"response": reply_in(row["response"]).whole}
        results["error"] = at(row, ["error", "message"])
    if has_failed:
        results.pop(".".join(stored.path("error")), None)
    values = given | results if has_failed else results | given
    return [
        (name, clipped(as_text(value), _RESULT_CHARACTERS if name in results and isinstance(value, str) else 400))
        for name, value in values.items()
        if value is not None and not name.startswith(OWN)
    ]
