"""The interface between a job handle and the cluster that runs its job: a Ray dashboard, or Kubernetes."""

import re
from dataclasses import dataclass
from typing import Protocol

from raybatch.errors import MAX_COST_EXIT_STATUS, JobFailed, Refused
from raybatch.remote.submission import Submission

ACTIVE = ("pending", "running")


class Unreachable(JobFailed):
    """The cluster does not answer at the moment, which says nothing about the job."""


class LoginRejected(Refused):
    """The cluster rejected the user's token. It may have expired, and may be renewed while a client waits."""


class NoSuchJob(Refused):
    """The cluster knows no job with that id."""


@dataclass(frozen=True)
class JobState:
    """A submitted job's state, as its cluster reports it."""

    submission: Submission
    state: str  # pending, running, paused, evicted, failed or finished
    message: str | None = None  # why it waits, or why it has stopped
    resubmissions: int = 0
    exit_code: int | None = None


def paused_at_max_cost(submission: Submission, log: str | None, resubmissions: int) -> JobState:
    """Return the state of a job that max_cost has paused. Its cluster reports such a job as failed."""
    figures = re.findall(r"Paused at .*?, and max_cost is [\d,.]*\d", log or "") or ["Paused at its max_cost"]
    message = f"{figures[-1]}. Submit it again with a higher --max-cost, and without --overwrite, to go on."
    return JobState(submission, "paused", message, resubmissions, MAX_COST_EXIT_STATUS)


class Backend(Protocol):
    """The operations on submitted jobs that each kind of cluster provides."""

    deletes_only_stopped_jobs: bool

    def get_state(self, job_id: str) -> JobState:
        """Return a job's state. Raises NoSuchJob for an id that is not known."""

    def list_states(self) -> list[JobState]:
        """Return the state of every raybatch job on the cluster."""

    def logs(self, job_id: str) -> str:
        """Return the job's log, as far as the cluster still has it."""

    def pause(self, job_id: str) -> None:
        """Ask the cluster to stop the job, without waiting for it."""

    def resume(self, job_id: str) -> None:
        """Start a stopped job again."""

    def delete(self, job_id: str) -> None:
        """Remove the job from the cluster."""
