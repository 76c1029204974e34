"""What one pass over a run's rows finds: its errors by cause, a chart of its answers, and a few whole rows."""

import math
from dataclasses import dataclass, field

from raybatch.evaluation.answer_chart import AnswerChart
from raybatch.evaluation.answers import reply_in
from raybatch.evaluation.charts import Bars
from raybatch.evaluation.metrics import as_text
from raybatch.excerpts import clipped
from raybatch.output import positions
from raybatch.output.causes import Cause, Causes
from raybatch.output.columns import ColumnPath, value_at
from raybatch.output.prompts import KEPT_PROMPTS, read_prompts
from raybatch.output.records import Part
from raybatch.output.results import OutputReader
from raybatch.records import Row
from raybatch.steps.columns import OWN
from raybatch.tasks.batch_lines import is_batch_run

SHOWN_CAUSES = 20
_RESULT_CHARACTERS = 3000
_CUT_OFF = "answer was cut off"  # as every error of that cause says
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
    failed_cut_off: int = 0  # which a status does not count as cut off
    examples: list[Example] = field(default_factory=list)


def findings_in(
    runs: list[OutputReader], most_bytes: float, of_errors: bool = True, of_answers: bool = True
) -> Findings:
    """Each of `runs` has asked again what failed in the one before. Past `most_bytes`, only some parts are read."""
    found, causes = Findings(), Causes[int]()
    runs = [each for each in runs if each.parts]
    best = max(runs, key=lambda run: run.totals["rows_done"] - run.totals["rows_failed"], default=None)
    answers = AnswerChart(best) if best and of_answers else None
    for run in runs:
        error = _error_path(run)
        has_errors = of_errors and run is runs[-1]
        parts = [part for part in run.parts if answers or (has_errors and part.counts["rows_failed"])]
        chosen = _spread(parts, most_bytes)
        found.rows += run.totals["rows_done"]
        found.rows_read += run.totals["rows_done"] - _rows_in(parts) + _rows_in(chosen)
        for part in chosen:
            for position, has_failed, row in run.rows_in_part(
                part.number, [error, *(answers.paths if answers else ())]
            ):
                if has_failed and run is runs[-1]:
                    message = str(
                        value_at(row, [*error, "message"]) or value_at(row, error)
                    )  # a batch line's error is a mapping
                    found.failed_cut_off += _CUT_OFF in message[:100]
                    if has_errors:
                        causes.add(message, position)
                elif answers and not has_failed:
                    answers.add(row)
    if found_causes := causes.commonest_first():
        failed = runs[-1].rows_at(cause.example for cause in found_causes[:SHOWN_CAUSES])
        found.causes = found_causes
        found.failed_rows = {position: _shown(row, runs[-1], has_failed=True) for position, row in failed.items()}
    if best and answers:
        (found.chart, found.bars), found.empty_answers = answers.drawn(), answers.empty
        found.examples = _examples(best)
    return found


def _error_path(run: OutputReader) -> ColumnPath:
    """Return the path of a row's error. A batch file's lines have theirs in "error", even if the input has one too."""
    return run.result_columns.path("error", or_from_the_input=True)


def _rows_in(parts: list[Part]) -> int:
    return sum(part.counts["rows_done"] for part in parts)


def _spread(parts: list[Part], most_bytes: float) -> list[Part]:
    """With the part that has the most errors, since a few of them may well lie together."""
    chosen = parts[:: max(1, math.ceil(sum(part.size for part in parts) / most_bytes))]
    worst = max(parts, key=lambda part: part.counts["rows_failed"], default=None)
    return [*chosen, worst] if worst and worst.counts["rows_failed"] and worst not in chosen else chosen


def _examples(run: OutputReader) -> list[Example]:
    prompts = {each.position: each.text for each in read_prompts(run.folder, run.plan.id)}
    rows = run.rows_at(prompts) or run.rows_at(positions.decode(run.parts[0].positions)[:KEPT_PROMPTS])
    return [Example(position, _shown(rows[position], run), prompts.get(position)) for position in sorted(rows)]


def _shown(row: Row, run: OutputReader, has_failed: bool = False) -> Values:
    """The results first. Of a failed row, which has its error beside it, the input first."""
    results = {".".join(path): value_at(row, path) for path in run.result_columns.paths.values()}
    own = {path[0] for path in run.result_columns.paths.values()}
    given = {name: value for name, value in row.items() if name not in own}
    if is_batch_run(run.plan.fingerprint):
        given, results = {"custom_id": row["custom_id"]}, {"response": reply_in(row["response"]).whole}
        results["error"] = value_at(row, ["error", "message"])
    if has_failed:
        results.pop(".".join(_error_path(run)), None)
    values = given | results if has_failed else results | given
    return [
        (name, clipped(as_text(value), _RESULT_CHARACTERS if name in results and isinstance(value, str) else 400))
        for name, value in values.items()
        if (value is not None or (has_failed and name in given)) and not name.startswith(OWN)
    ]
