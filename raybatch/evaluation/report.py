"""Renders the report of a run, for `raybatch status --html` and for a Status in a notebook."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

from raybatch.datatypes import Location, Row
from raybatch.errors import RaybatchError, Refused
from raybatch.evaluation.charts import AnswerChart, Bars
from raybatch.evaluation.html_pages import check_page_name, render_html, write_page
from raybatch.evaluation.metrics import as_text
from raybatch.evaluation.scored_rows import parse_batch_response
from raybatch.excerpts import shorten
from raybatch.output.agreement_text import describe_agreement, label_estimates
from raybatch.output.error_causes import ErrorCause, ErrorCauses
from raybatch.output.find_result_columns import ColumnPath, value_at
from raybatch.output.folder import OutputFolder
from raybatch.output.metadata import PartRecord
from raybatch.output.reader import OutputReader
from raybatch.output.request_log import KEPT_PROMPTS, read_prompts
from raybatch.output.status import Status
from raybatch.output.status import status as read_status
from raybatch.runtime.progress import format_cost
from raybatch.tasks.openai_batch import is_batch_run

SHOWN_CAUSES = 20
_RESULT_CHARACTERS = 3000
_CUT_OFF = "answer was cut off"  # as every error of that cause says
ShownColumns = list[tuple[str, str]]  # the name and the shortened text of each column of a row


@dataclass
class ExampleRow:
    """One row as the report shows it."""

    position: int
    values: ShownColumns
    prompt: str | None = None


@dataclass
class RowSummary:
    """What one pass over a run's rows finds: its errors by cause, a chart of its answers, and a few whole rows."""

    rows: int = 0  # that are committed
    rows_read: int = 0
    causes: list[ErrorCause[int]] = field(default_factory=list)  # each with a row's position
    failed_rows: dict[int, ShownColumns] = field(default_factory=dict)  # those of the causes that are shown
    chart_title: str = ""
    bars: Bars = field(default_factory=list)
    empty_answers: int = 0
    failed_cut_off: int = 0  # rows that failed for being cut off, which a status counts only as failed
    examples: list[ExampleRow] = field(default_factory=list)


def summarise_rows(
    run: OutputReader, max_bytes: float, with_errors: bool = True, with_answers: bool = True
) -> RowSummary:
    """Summarise the rows of a run, or one step's results in them. Past `max_bytes`, only some parts are read."""
    summary = RowSummary()
    if not run.parts_with_rows:
        return summary
    causes = ErrorCauses[int]()
    chart = AnswerChart(run) if with_answers else None
    error = _error_path(run)
    paths = [error, *(chart.paths if chart else ())]
    parts = [part for part in run.parts_with_rows if chart or part.counts["rows_failed"]]
    chosen = _sample_parts(parts, max_bytes)
    summary.rows = run.totals["rows_done"]
    summary.rows_read = summary.rows - _rows_in(parts) + _rows_in(chosen)
    for part in chosen:
        for position, has_failed, row in _distinct_results(run, run.rows_in_part(part.number, paths)):
            # A batch line's error is a mapping. A program's other rows of a failed input row have none.
            if message := has_failed and (value_at(row, [*error, "message"]) or value_at(row, error)):
                summary.failed_cut_off += _CUT_OFF in str(message)[:100]
                if with_errors:
                    causes.add(str(message), position)
            elif chart:
                chart.add(row)

    summary.causes = causes.commonest_first()
    failed = run.rows_at((cause.example for cause in summary.causes[:SHOWN_CAUSES]), lambda row: value_at(row, error))
    summary.failed_rows = {position: _shown_columns(row, run, has_failed=True) for position, row in failed.items()}
    if chart:
        summary.chart_title, summary.bars = chart.title_and_bars()
        summary.empty_answers = chart.empty
        summary.examples = _examples(run)
    return summary


def _distinct_results(run: OutputReader, rows: Iterable[tuple[int, bool, Row]]) -> Iterator[tuple[int, bool, Row]]:
    """Yield the rows. For a step, leave out those that it has not asked, and those that a later step has multiplied."""
    steps = run.plan.steps.steps if run.plan.steps and run.step else []
    later = itertools.dropwhile(lambda step: step.name != run.step, steps)
    multiplying = ("for_each", "chunk", "hooks (program)")
    is_multiplied = any(step.fingerprint.get(name) for step in list(later)[1:] for name in multiplying)
    last = None
    for position, has_failed, row in rows:
        if not run.step or (row.get(run.step) and not (is_multiplied and last == (position, row[run.step]))):
            yield position, has_failed, row
        last = position, row.get(run.step or "")


def _error_path(run: OutputReader) -> ColumnPath:
    """Return the path of a row's error. A batch file's lines have theirs in "error", even if the input has one too."""
    return run.result_columns.path("error", or_from_the_input=True)


def _rows_in(parts: list[PartRecord]) -> int:
    return sum(part.counts["rows_done"] for part in parts)


def _sample_parts(parts: list[PartRecord], max_bytes: float) -> list[PartRecord]:
    """Return evenly spaced parts of about `max_bytes`, and the one with the most errors, which may lie together."""
    chosen = parts[:: max(1, math.ceil(sum(part.size for part in parts) / max_bytes))]
    worst = max(parts, key=lambda part: part.counts["rows_failed"], default=None)
    return [*chosen, worst] if worst and worst.counts["rows_failed"] and worst not in chosen else chosen


def _examples(run: OutputReader) -> list[ExampleRow]:
    """Return the rows whose prompts were stored, or else the first few."""
    prompts = {
        each.position: each.text for each in read_prompts(run.folder, run.plan.id) if each.step == (run.step or "")
    }
    rows = run.rows_at(prompts, run.has_answer)
    rows = rows or run.rows_at(run.parts_with_rows[0].row_positions[:KEPT_PROMPTS], run.has_answer)
    rows = {position: row for position, row in rows.items() if not run.step or row.get(run.step)}
    return [
        ExampleRow(position, _shown_columns(rows[position], run), prompts.get(position)) for position in sorted(rows)
    ]


def _shown_columns(row: Row, run: OutputReader, has_failed: bool = False) -> ShownColumns:
    """Return a row's columns for the report: the results first or, of a failed row, the input first."""
    results = {".".join(path): value_at(row, path) for path in run.result_columns.paths.values()}
    own = {path[0] for path in run.result_columns.paths.values()}
    steps = [step.name for step in run.plan.steps.steps] if run.plan.steps and run.step else []
    hidden = [*steps[steps.index(run.step) :], "error"] if run.step else []  # what came after that step
    inputs = {name: value for name, value in row.items() if name not in own and name not in hidden}
    if is_batch_run(run.plan.fingerprint):
        inputs = {"custom_id": row["custom_id"]}
        results = {"response": parse_batch_response(row["response"]).full_answer}
        results["error"] = value_at(row, ["error", "message"])
    if has_failed:
        results.pop(".".join(_error_path(run)), None)
    values = inputs | results if has_failed else results | inputs
    return [
        (name, shorten(as_text(value), _RESULT_CHARACTERS if name in results and isinstance(value, str) else 400))
        for name, value in values.items()
        if (value is not None or (has_failed and name in inputs))
    ]


NOTEBOOK_BYTES = 256 << 20  # a cell that ends in a run must not download all of a large one


@dataclass
class ReportSection:
    """The report on a job or on one of its steps."""

    status: Status
    summary: RowSummary = field(default_factory=RowSummary)


def status(output: Location, html: Location | None = None) -> Status:
    """Read a run's record, also while it runs. This does not start Ray.

    `html` names a file for a page with the run's errors by cause, a chart of its answers, and a few of its rows.
    """
    check_page_name(html)
    found = read_status(output)
    if html:
        write_page(html, "raybatch status", _render_report(_sections(found, math.inf)))
    return found


def in_a_notebook(earlier: Status) -> str:
    """Return the report of the run as it is now. If its rows cannot be read, show `earlier` with the reason."""
    try:
        now = read_status(earlier.output)
        runs = {attempt.get("run") for each in (now, *now.steps) for attempt in each.attempts}
        if earlier.attempts and earlier.attempts[-1].get("run") not in runs:
            raise Refused(f"Another run has taken this one's place at {earlier.output}.")
        return _render_report(
            [each for each in _sections(now, NOTEBOOK_BYTES) if earlier.name in (None, each.status.name)]
        )
    except RaybatchError as error:
        return _render_report([ReportSection(earlier)], problem=str(error))


def _sections(job: Status, max_bytes: float) -> list[ReportSection]:
    """Return the job's section, which has the errors, and then one for each step."""
    folder = OutputFolder(job.output)
    with folder.errors_as(Refused):
        if not (plan := folder.plan()):
            raise Refused(f"There is no raybatch run at {folder.url}.")
        reader = OutputReader(folder, plan, verify_at_once=False)
        if not (plan.steps and plan.steps.steps[0].name):
            return [ReportSection(job, summarise_rows(reader, max_bytes))]
        share = max_bytes / (len(job.steps) + 1)
        sections = [ReportSection(job, summarise_rows(reader, share, with_answers=False))]
        for step in job.steps:
            sections.append(
                ReportSection(step, summarise_rows(replace(reader, step=step.name), share, with_errors=False))
            )
        return sections


def _render_report(sections: list[ReportSection], problem: str | None = None) -> str:
    values: Row = {"problem": problem, "money": format_cost, "max_causes": SHOWN_CAUSES, "time": datetime.now(UTC)}
    values |= {"describe_agreement": describe_agreement, "label_estimates": label_estimates}
    return render_html("report.html", sections=sections, **values)
