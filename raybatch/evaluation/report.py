"""Renders the report of a run, for `raybatch status --html` and for a Status in a notebook."""

import math
from dataclasses import dataclass, field
from datetime import UTC, datetime

from raybatch.datatypes import Location, Row
from raybatch.errors import RaybatchError, Refused
from raybatch.evaluation.charts import AnswerChart, Bars
from raybatch.evaluation.html_pages import check_page_name, render_html, write_page
from raybatch.evaluation.metrics import as_text
from raybatch.evaluation.scored_rows import parse_batch_response
from raybatch.excerpts import shorten
from raybatch.output import positions
from raybatch.output.agreement_text import describe_agreement, label_estimates
from raybatch.output.error_causes import ErrorCause, ErrorCauses
from raybatch.output.find_result_columns import ColumnPath, value_at
from raybatch.output.folder import OutputFolder, StepsFolder
from raybatch.output.metadata import PartRecord
from raybatch.output.reader import OutputReader
from raybatch.output.request_log import KEPT_PROMPTS, read_prompts
from raybatch.output.status import Status
from raybatch.output.status import status as read_status
from raybatch.runtime.progress import format_cost
from raybatch.steps.internal_columns import RESERVED_PREFIX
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
    runs: list[OutputReader], max_bytes: float, with_errors: bool = True, with_answers: bool = True
) -> RowSummary:
    """Summarise the rows of a run and of its retries, each of which did again what failed in the one before.

    Of a run that is larger than `max_bytes`, only some parts are read.
    """
    summary = RowSummary()
    causes = ErrorCauses[int]()
    runs = [each for each in runs if each.parts]
    best = max(runs, key=lambda run: run.totals["rows_done"] - run.totals["rows_failed"], default=None)
    chart = AnswerChart(best) if best and with_answers else None

    for run in runs:
        error = _error_path(run)
        paths = [error, *(chart.paths if chart else ())]
        has_errors = with_errors and run is runs[-1]
        parts = [part for part in run.parts if chart or (has_errors and part.counts["rows_failed"])]
        chosen = _sample_parts(parts, max_bytes)
        summary.rows += run.totals["rows_done"]
        summary.rows_read += run.totals["rows_done"] - _rows_in(parts) + _rows_in(chosen)
        for part in chosen:
            for position, has_failed, row in run.rows_in_part(part.number, paths):
                if has_failed and run is runs[-1]:
                    # A batch line's error is a mapping.
                    message = str(value_at(row, [*error, "message"]) or value_at(row, error))
                    summary.failed_cut_off += _CUT_OFF in message[:100]
                    if has_errors:
                        causes.add(message, position)
                elif chart and not has_failed:
                    chart.add(row)

    summary.causes = causes.commonest_first()
    if summary.causes:
        failed = runs[-1].rows_at(cause.example for cause in summary.causes[:SHOWN_CAUSES])
        summary.failed_rows = {
            position: _shown_columns(row, runs[-1], has_failed=True) for position, row in failed.items()
        }
    if best and chart:
        summary.chart_title, summary.bars = chart.title_and_bars()
        summary.empty_answers = chart.empty
        summary.examples = _examples(best)
    return summary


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
    prompts = {each.position: each.text for each in read_prompts(run.folder, run.plan.id)}
    rows = run.rows_at(prompts) or run.rows_at(positions.decode(run.parts[0].positions)[:KEPT_PROMPTS])
    return [
        ExampleRow(position, _shown_columns(rows[position], run), prompts.get(position)) for position in sorted(rows)
    ]


def _shown_columns(row: Row, run: OutputReader, has_failed: bool = False) -> ShownColumns:
    """Return a row's columns for the report: the results first or, of a failed row, the input first."""
    results = {".".join(path): value_at(row, path) for path in run.result_columns.paths.values()}
    own = {path[0] for path in run.result_columns.paths.values()}
    inputs = {name: value for name, value in row.items() if name not in own}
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
        if (value is not None or (has_failed and name in inputs)) and not name.startswith(RESERVED_PREFIX)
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
    """Return the job's section, and then one for each step.

    Until a job of steps has its output, only the steps know the errors.
    """
    folder = OutputFolder(job.output)
    with folder.errors_as(Refused):
        if not (plan := folder.plan()):
            raise Refused(f"There is no raybatch run at {folder.url}.")
        reader = OutputReader(folder, plan, verify_at_once=False)
        if not plan.steps:
            return [ReportSection(job, summarise_rows([reader], max_bytes))]
        steps = StepsFolder(folder, plan.steps.id)
        rounds = steps.rounds()
        share = max_bytes / (len(job.steps) + 1)
        is_written = job.state == "finished"
        sections = [ReportSection(job, summarise_rows([reader] if is_written else [], share, with_answers=False))]
        for index, step in enumerate(job.steps):
            runs = (steps.run_of(tables[index]) for tables in rounds if index < len(tables))
            readers = [OutputReader(run, record, verify_at_once=False) for run in runs if (record := run.plan())]
            sections.append(ReportSection(step, summarise_rows(readers, share, with_errors=not is_written)))
        sections[0].summary.failed_cut_off = sum(each.summary.failed_cut_off for each in sections[1:])
        return sections


def _render_report(sections: list[ReportSection], problem: str | None = None) -> str:
    values: Row = {"problem": problem, "money": format_cost, "max_causes": SHOWN_CAUSES, "time": datetime.now(UTC)}
    values |= {"describe_agreement": describe_agreement, "label_estimates": label_estimates}
    return render_html("report.html", sections=sections, **values)
