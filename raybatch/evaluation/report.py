"""`raybatch status --html`, and a Status in a notebook: a look at a run before it is trusted."""

import math
from dataclasses import dataclass, field
from datetime import UTC, datetime

from raybatch.errors import RaybatchError, Refused
from raybatch.evaluation import pages
from raybatch.evaluation.findings import SHOWN_CAUSES, Findings, findings_in
from raybatch.output import status as stored
from raybatch.output.folder import Folder
from raybatch.output.results import OutputReader
from raybatch.output.status import Status
from raybatch.output.steps import StepFolder
from raybatch.records import Location
from raybatch.runtime.progress import money

NOTEBOOK_BYTES = 256 << 20  # a cell that ends in a run must not download all of a large one


@dataclass
class Section:
    status: Status
    found: Findings = field(default_factory=Findings)


def status(output: Location, html: Location | None = None) -> Status:
    """Read a run's record, also while it runs. This does not start Ray.

    `html` names a file for a page with the run's errors by cause, a chart of its answers, and a few of its rows.
    """
    pages.check_name(html)
    found = stored.status(output)
    if html:
        pages.write(html, "raybatch status", _page(_sections(found, math.inf)))
    return found


def in_a_notebook(then: Status) -> str:
    """The run as it is now. Where its rows cannot be read, the figures of `then` with the reason."""
    try:
        now = stored.status(then.output)
        runs = {attempt.get("run") for each in (now, *now.steps) for attempt in each.attempts}
        if then.attempts and then.attempts[-1].get("run") not in runs:
            raise Refused(f"Another run has taken this one's place at {then.output}.")
        return _page([each for each in _sections(now, NOTEBOOK_BYTES) if then.name in (None, each.status.name)])
    except RaybatchError as error:
        return _page([Section(then)], problem=str(error))


def _sections(job: Status, most_bytes: float) -> list[Section]:
    """The job's, and then one for each step. Until a job of steps has its output, only the steps know the errors."""
    folder = Folder(job.output)
    with folder.errors_as(Refused):
        if not (plan := folder.plan()):
            raise Refused(f"There is no raybatch run at {folder.url}.")
        reader = OutputReader(folder, plan, verify_at_once=False)
        if not plan.steps:
            return [Section(job, findings_in([reader], most_bytes))]
        steps, share = StepFolder(folder, plan.steps.id), most_bytes / (len(job.steps) + 1)
        rounds, is_written = steps.rounds(), job.state == "finished"
        sections = [Section(job, findings_in([reader] if is_written else [], share, of_answers=False))]
        for index, step in enumerate(job.steps):
            runs = (steps.run_of(tables[index]) for tables in rounds if index < len(tables))
            readers = [OutputReader(run, record, verify_at_once=False) for run in runs if (record := run.plan())]
            sections.append(Section(step, findings_in(readers, share, of_errors=not is_written)))
        sections[0].found.failed_cut_off = sum(each.found.failed_cut_off for each in sections[1:])
        return sections


def _page(sections: list[Section], problem: str | None = None) -> str:
    values = {"problem": problem, "money": money, "most_causes": SHOWN_CAUSES, "time": datetime.now(UTC)}
    return pages.render("report.html", sections=sections, **values)
