"""How far the run at an output is."""

import os
from dataclasses import dataclass, field

from raybatch.errors import JobFailed, Refused
from raybatch.output.attempts import rates, read_attempts
from raybatch.output.folder import Folder
from raybatch.output.parts import PartLog
from raybatch.output.records import RunRecord
from raybatch.records import Location, Row
from raybatch.runtime.progress import Counts


@dataclass(frozen=True)
class Status:
    """The state and the totals of a run, over all its attempts. `rows_done` includes `rows_failed`."""

    output: str
    state: str  # running, paused, interrupted, failed or finished
    model: str
    model_commit: str | None
    format_version: int
    rows_total: int
    rows_done: int = 0
    rows_failed: int = 0
    rows_cut_off: int = 0
    rows_merged: int = 0  # which got the answer of an identical request
    prompt_tokens: int = 0  # like the other counts, of the requests that an engine got, so not of merged or cached rows
    completion_tokens: int = 0
    cached_tokens: int = 0  # prompt tokens that were not computed
    seconds: float = 0.0
    tokens_per_second: float | None = None  # prompt and completion, from the first replica's start
    cost_per_1000_rows: float | None = None  # given gpu_hour_price, with the time to start
    message: str | None = None  # why the last attempt stopped
    attempts: list[Row] = field(default_factory=list, repr=False)
    rows_from_cache: int = 0

    def __str__(self) -> str:
        lines = [
            f"{self.state.capitalize()}: {self.rows_done:,} of {self.rows_total:,} rows, {self.rows_failed:,} failed, "
            f"in {self.output}",
            f"{self.prompt_tokens:,} prompt tokens ({self.cached_tokens:,} cached), "
            f"{self.completion_tokens:,} completion tokens, {self.rows_merged:,} merged rows, "
            f"{self.tokens_per_second or 0:,.0f} tokens/s, "
            f"in {self.seconds:,.0f} s and {len(self.attempts)} attempt(s)",
        ]
        if self.rows_from_cache:
            lines.append(f"{self.rows_from_cache:,} row(s) came from the cache")
        if self.cost_per_1000_rows is not None:
            lines.append(f"1,000 rows cost {self.cost_per_1000_rows:.4g}")
        if self.rows_cut_off:
            lines.append(f"{self.rows_cut_off:,} answer(s) were cut off at the token limit (--max-tokens)")
        causes = (attempt.get("commonest_error") for attempt in reversed(self.attempts))
        if self.rows_failed and not self.message and (cause := next(filter(None, causes), None)):
            lines.append(f"The commonest error: {cause}")
        return "\n".join([*lines, self.message] if self.message else lines)


def status(output: Location) -> Status:
    """Read a run's record, also while it runs. This does not start Ray."""
    folder = Folder(os.path.expanduser(output))
    with folder.errors_as(Refused):
        plan = folder.plan()
        if plan is None:
            raise Refused(f"There is no raybatch run at {folder.url}.")
        finished = folder.is_finished()  # before the parts are read, so that a finished run has them all
        try:
            parts = PartLog(folder, plan.id, plan.format).load(thorough=False)
        except JobFailed:  # another run has taken its place meanwhile
            return status(output)
        return summarise(folder, plan, parts, finished)


def counts_at(output: str) -> Counts | None:
    """None for a run that has not begun, or whose store cannot be read from here."""
    try:
        found = status(output)
    except Refused:
        return None
    return Counts(found.rows_total, found.rows_done, found.rows_failed)


def summarise(folder: Folder, plan: RunRecord, parts: PartLog, finished: bool) -> Status:
    attempts, totals = read_attempts(folder, plan), parts.totals()
    stop = attempts[-1] if attempts and attempts[-1].state in ("paused", "failed") else None
    if finished and totals["rows_done"] == plan.rows:
        state = "finished"
    elif any(attempt.state == "running" for attempt in attempts):
        state = "running"
    else:
        state = stop.state if stop else "interrupted"
    return Status(
        output=folder.url,
        state=state,
        model=plan.model.source,
        model_commit=plan.model.commit,
        format_version=plan.format_version,
        rows_total=plan.rows,
        seconds=round(sum(attempt.seconds for attempt in attempts), 1),
        message=stop.message if stop and stop.state == state else None,
        attempts=[attempt.as_stored() for attempt in attempts],
        **rates(attempts, totals["rows_done"]),
        **totals,
    )
