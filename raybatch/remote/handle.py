"""`JobHandle` and `JobStatus`, with which a user follows, pauses, resumes and reads a submitted job."""

import html
import logging
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TextIO

import pyarrow as pa

from raybatch import storage
from raybatch.errors import MAX_COST_EXIT_STATUS, JobFailed, Paused, RaybatchError, Refused, refusing
from raybatch.output.reader import latest_results, results
from raybatch.output.status import progress_at, status
from raybatch.remote.backend import ACTIVE, Backend, JobState, LoginRejected, NoSuchJob, Unreachable
from raybatch.runtime import progress
from raybatch.runtime.console import messages, notice

log = logging.getLogger(__name__)

POLL_SECONDS = 2.0
MAX_OUTAGE_SECONDS = 900  # long enough for a head's pod to be replaced, or a login renewed
_MAX_PAUSE_SECONDS = 90
_STILL_HELD = "Its GPUs are still held."


@dataclass(frozen=True)
class JobStatus:
    """A submitted job's state and progress. The counts of rows are None for a script, and until a job has begun."""

    id: str
    name: str
    state: str  # pending, running, paused, evicted, failed or finished
    output: str
    rows_done: int | None = None
    rows_total: int | None = None
    rows_failed: int | None = None
    resubmissions: int = 0
    message: str | None = None
    step: str | None = None  # whose rows those are, while a job of steps runs

    @property
    def headline(self) -> str:
        rows = f", {self.rows_done:,} of {self.rows_total:,} rows" if self.rows_total else ""
        rows += f", {self.rows_failed:,} failed" if self.rows_failed else ""
        rows += f" in step {self.step}" if self.step else ""
        again = f", resubmitted {self.resubmissions} time(s)" if self.resubmissions else ""
        return f"{self.id} ({self.name}): {self.state}{rows}{again}"

    def __str__(self) -> str:
        return "\n".join(filter(None, [self.headline, f"Output: {self.output}", self.message]))

    def _repr_html_(self) -> str:
        done, total = (self.rows_done, self.rows_total) if self.rows_total else (int(self.state == "finished"), 1)
        return (
            f'<div><progress value="{done}" max="{total}"></progress> <b>{html.escape(self.headline)}</b><br>'
            f"Output: <code>{html.escape(self.output)}</code>"
            + (f"<pre>{html.escape(self.message)}</pre></div>" if self.message else "</div>")
            + self._report()
        )

    def _report(self) -> str:
        """Return the HTML report of a finished run, or "" if there is none or it cannot be read from here."""
        with suppress(Refused):
            if self.state == "finished" and self.rows_total:
                return status(self.output)._repr_html_()
        return ""


class JobHandle:
    """A submitted job. The handle holds only its id, so any process can get it back with `Client.job`."""

    def __init__(self, backend: Backend, job_id: str) -> None:
        self._backend = backend
        self.id = job_id

    def __repr__(self) -> str:
        return f"JobHandle({self.id!r})"

    def _repr_html_(self) -> str:
        return self.status()._repr_html_()

    def status(self) -> JobStatus:
        """Return the job's present state and progress."""
        return self._status(self._backend.get_state(self.id))

    def _status(self, job_state: JobState, logs: str | None = None) -> JobStatus:
        """Return a state with the counts of rows, from the log while the job runs and otherwise from its output."""
        job = job_state.submission
        counts = None
        if not job.is_script and job_state.state != "pending":
            is_running = job_state.state == "running"
            counts = None if is_running else progress_at(job.output)
            logs = "" if counts else self._backend.logs(self.id) if logs is None else logs
            counts = (
                counts
                or progress.last_counts_in(logs)
                or (progress_at(job.output) if is_running and not logs else None)
            )
        total, done, failed, step = counts or (None, None, None, None)
        again = job_state.resubmissions
        return JobStatus(
            job.id, job.name, job_state.state, job.output, done, total, failed, again, job_state.message, step
        )

    def logs(self) -> str:
        """Return the log of all attempts so far."""
        return progress.without_reports(self._backend.logs(self.id))

    def wait(self, timeout: float | None = None, *, logs: TextIO | None = None) -> JobStatus:
        """Follow the job to its end, and submit it again after an eviction. `logs` gets its log as it grows.

        Raises JobFailed or Refused with the remote error, Paused, or TimeoutError, after which the job goes on.
        JobFailed and Paused carry the job's `status`.
        """
        show = _display()
        shown = ""
        with messages(verbose=False):
            for job_state, text in self._watch(timeout):
                status = self._status(job_state, text)
                if logs:
                    text = progress.without_reports(text)
                    print(text.removeprefix(shown), end="", file=logs, flush=True)
                    shown = text or shown
                    if job_state.state in ACTIVE and job_state.message:
                        notice.info("%s", job_state.message)
                else:
                    show(status)
        try:
            self._raise_unless_finished(job_state)
        except (JobFailed, Paused) as error:
            error.status = status
            raise
        return status

    def _wait_for_line(self, start: str, timeout: float) -> str:
        """Wait for a line of the running job's log that begins with `start`, and return it."""
        for job_state, text in self._watch(timeout):
            if job_state.state == "running" and (line := re.search(f"^{start}.*", text, re.MULTILINE)):
                return line[0]
        self._raise_unless_finished(job_state)
        raise JobFailed(f"{self.id} ended before it was ready.")

    def _raise_unless_finished(self, job_state: JobState) -> None:
        if job_state.exit_code == MAX_COST_EXIT_STATUS and job_state.state == "paused":
            raise Paused(f"{self.id}: {job_state.message}", MAX_COST_EXIT_STATUS)
        if job_state.state == "paused":
            raise Paused(" ".join(filter(None, [f"{self.id} is paused.", job_state.message, "Resume it to go on."])))
        if job_state.state == "evicted":
            raise JobFailed(f"{self.id} was evicted, and its {job_state.resubmissions} resubmission(s) are used up.")
        if job_state.state == "failed":
            was_refused = job_state.exit_code == 2 and not job_state.submission.is_script
            raise (Refused if was_refused else JobFailed)(f"{self.id} failed: {job_state.message}")

    def _watch(self, timeout: float | None) -> Iterator[tuple[JobState, str]]:
        """Yield the job's state and log until it ends, and resubmit it after an eviction.

        This polls, because a log stream can end while its job runs on.
        """
        started = answered = time.monotonic()
        job_state = None
        while True:
            try:
                job_state = self._backend.get_state(self.id)
                yield job_state, self._backend.logs(self.id)
                answered = time.monotonic()
                if job_state.state == "evicted" and job_state.resubmissions < job_state.submission.max_resubmissions:
                    log.warning("%s was evicted. Submitting it again.", self.id)
                    self._backend.resume(self.id)
                elif job_state.state not in ACTIVE:
                    return
            except (Unreachable, LoginRejected) as error:
                is_wrong_from_the_start = isinstance(error, LoginRejected) and not job_state
                if is_wrong_from_the_start or time.monotonic() - answered > MAX_OUTAGE_SECONDS:
                    raise
                if isinstance(error, LoginRejected):
                    notice.warning("%s The job goes on, and so does this wait if you log in within 15 minutes.", error)
            left = POLL_SECONDS if timeout is None else started + timeout - time.monotonic()
            if left <= 0:
                raise TimeoutError(f"{self.id} has not ended after {timeout:g} s. It goes on.")
            time.sleep(min(POLL_SECONDS, left))

    def results(self, *, partial: bool = False) -> pa.Table:
        """Return a job's output, read from shared storage. `partial` allows the rows of an unfinished one."""
        job_state = self._backend.get_state(self.id)
        if job_state.submission.is_script:
            raise Refused(f"{self.id} is a script. Name the file that it wrote.")
        if job_state.state != "finished" and not partial:
            raise Refused(f"{self.id} is {job_state.state}, not finished. Wait for it, or ask for partial results.")
        read = results if job_state.state == "finished" else latest_results
        return read(job_state.submission.output)

    def read(self, name: str) -> bytes:
        """Return the bytes of a file that a script wrote below RAYBATCH_OUTPUT."""
        url = f"{self._backend.get_state(self.id).submission.output.rstrip('/')}/{name}"
        fs, path = storage.locate(url)
        with refusing(f"Cannot read {url} from here"):
            return storage.read(fs, path)

    def pause(self) -> JobStatus:
        """Stop the job so that it can be resumed, and return its status.

        This returns once the job has stopped or, in a cluster of its own, once its pods have been told to end.
        """
        deadline = time.monotonic() + _MAX_PAUSE_SECONDS
        with stopping(self.id):
            if self._backend.get_state(self.id).state in ACTIVE:
                self._backend.pause(self.id)
        while (job_state := self._backend.get_state(self.id)).state in ACTIVE:
            if time.monotonic() > deadline:
                raise JobFailed(f"{self.id} was asked to stop, and is still {job_state.state}. {_STILL_HELD}")
            time.sleep(0.5)
        return self._status(job_state)

    def resume(self) -> "JobHandle":
        """Go on with a job that is paused, evicted or failed. For any other, this does nothing."""
        if self._backend.get_state(self.id).state not in (*ACTIVE, "finished"):
            with messages(verbose=False):
                self._backend.resume(self.id)
        return self

    def delete(self) -> None:
        """Stop the job and forget it. Its output stays."""
        if self._backend.deletes_only_stopped_jobs:
            self.pause()
            self._backend.delete(self.id)
        else:
            with stopping(self.id):
                self._backend.delete(self.id)


@contextmanager
def stopping(job_id: str) -> Iterator[None]:
    """Add to any error in this block that the job has not been stopped, and still holds its GPUs."""
    try:
        yield
    except NoSuchJob:
        raise
    except RaybatchError as error:
        error.args = (f"{error} {job_id} has not been stopped. {_STILL_HELD}",)
        raise


def _display() -> Callable[[JobStatus], None]:
    """Return a function that shows a status: as one live bar in a notebook, and elsewhere as a line at each change."""
    if "ipykernel" in sys.modules:
        from IPython.display import HTML, display

        if cell := display(HTML(""), display_id=True):
            return lambda status: cell.update(status)
    last = None

    def show(status: JobStatus) -> None:
        nonlocal last
        lines = [status.headline, status.message if status.state in ACTIVE else None]
        if last != (last := "\n".join(filter(None, lines))):
            print(last, file=sys.stderr, flush=True)

    return show
