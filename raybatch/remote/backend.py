"""What a job handle needs from the place where its job runs."""

import re
from dataclasses import dataclass
from typing import Protocol

from raybatch.errors import AT_THE_BUDGET, JobFailed, Refused
from raybatch.remote.submission import Submission

ACTIVE = ("pending", "running")


class Unreachable(JobFailed):
    """The cluster does not answer at the moment, which says nothing about the job."""


class LoginRejected(Refused):
    """It may have expired, and a new one may come while a client waits."""


class NoSuchJob(Refused):
    pass


@dataclass(frozen=True)
class JobState:
    submission: Submission
    state: str  # pending, running, paused, evicted, failed or finished
    message: str | None = None  # why it waits, or why it has stopped
    resubmissions: int = 0
    exit_code: int | None = None


def at_the_budget(submission: Submission, log: str | None, resubmissions: int) -> JobState:
    """To its cluster, a job that max_cost has paused has failed."""
    figures = re.findall(r"Paused at .*?, and max_cost is [\d,.]*\d", log or "") or ["Paused at its max_cost"]
    message = f"{figures[-1]}. Submit it again with a higher --max-cost, and without --overwrite, to go on."
    return JobState(submission, "paused", message, resubmissions, AT_THE_BUDGET)


class Backend(Protocol):
    deletes_only_stopped_jobs: bool

    def look(self, job_id: str) -> JobState:
        """Raises NoSuchJob for an id that is not known."""

    def look_at_all(self) -> list[JobState]: ...

    def logs(self, job_id: str) -> str: ...

    def pause(self, job_id: str) -> None: ...

    def resume(self, job_id: str) -> None: ...

    def delete(self, job_id: str) -> None: ...
