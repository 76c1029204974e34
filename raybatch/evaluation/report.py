"""Renders the report of a run, for `raybatch status --html` and for a Status in a notebook."""

import math
from dataclasses import dataclass, field
from datetime import UTC, datetime

from raybatch.errors import RaybatchError, Refused
from raybatch.evaluation.findings import SHOWN_CAUSES, RowSummary, summarise_rows
from raybatch.evaluation.pages import check_page_name, render_html, write_page
from raybatch.output.folder import Folder
from raybatch.output.results import OutputReader
from raybatch.output.status import Status
from raybatch.output.status import status as read_status
from raybatch.output.steps import StepFolder
from raybatch.records import Location
from raybatch.runtime.progress import money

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
    folder = Folder(job.output)
    with folder.errors_as(Refused):
        if not (plan := folder.plan()):
            raise Refused(f"There is no raybatch run at {folder.url}.")
        reader = OutputReader(folder, plan, verify_at_once=False)
        if not plan.steps:
            return [ReportSection(job, summarise_rows([reader], max_bytes))]
        steps = StepFolder(folder, plan.steps.id)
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
    values = {"problem": problem, "money": money, "max_causes": SHOWN_CAUSES, "time": datetime.now(UTC)}
    return render_html("report.html", sections=sections, **values)
