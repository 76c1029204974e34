"""The backend for a running Ray cluster, reached through its dashboard."""

import json
import re
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import tenacity
from ray.job_submission import JobDetails

from raybatch import upstream
from raybatch.errors import AT_THE_BUDGET, JobFailed, Refused, reported_as
from raybatch.records import Row
from raybatch.remote.backend import JobState, NoSuchJob, at_the_budget
from raybatch.remote.connection import Connection
from raybatch.remote.launch import ENTRYPOINT
from raybatch.remote.submission import Package, Submission, environment
from raybatch.runtime import versions
from raybatch.runtime.caches import cache_folder
from raybatch.runtime.progress import without_reports

PAUSE_SECONDS = 30
_AGENT_SECONDS = 180
_WATCHED_SECONDS = 4  # after a job's end. Ray's monitor would list one that is deleted meanwhile again, as failed
_STATES = {"PENDING": "pending", "RUNNING": "running", "STOPPED": "paused", "SUCCEEDED": "finished", "FAILED": "failed"}
_KILLED = (-9, -15, 137, 143)
_LOST = ("JOB_SUPERVISOR_ACTOR_DIED", "JOB_SUPERVISOR_ACTOR_UNKNOWN_FAILURE")


class Dashboard:
    """Runs jobs through Ray's Jobs API. Each attempt at one is a Ray job of its own, named ID, ID-2 and so on."""

    deletes_only_stopped_jobs = True

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def gpu_count(self) -> int:
        nodes = self._connection.get("/api/v0/nodes?limit=10000")["data"]["result"]["result"]
        return int(sum(node["resources_total"].get("GPU", 0) for node in nodes if node["state"] == "ALIVE"))

    def submit(self, package: Package) -> None:
        """Keep a local copy of the package, and start the job's first attempt."""
        version = str(self._connection.get("/api/version").get("ray_version"))
        if package.steps:
            versions.warn("Ray", version)
        # Ray drops an upload ten minutes after its job ends, and forgets all jobs with its head.
        folder = _local_folder(package.submission.id)
        folder.mkdir(mode=0o700, parents=True)
        (folder / "files.zip").write_bytes(package.archive)
        self._start(package.submission, attempt=1, resubmissions=0, earlier={})

    def _start(self, submission: Submission, attempt: int, resubmissions: int, earlier: Row) -> None:
        """Submit one attempt. `earlier` is the runtime environment of the attempt before it."""
        folder = _local_folder(submission.id)
        variables = environment(submission.env, earlier.get("env_vars"))
        runtime_env = {
            "working_dir": earlier.get("working_dir"),
            "env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": str(PAUSE_SECONDS)} | variables,
        } | ({"pip": submission.requirements} if submission.requirements else {})
        record = {"submission": vars(submission), "attempt": attempt, "resubmissions": resubmissions}
        retrying = tenacity.Retrying(
            # A head that has just started answers before its agent does. The id makes a second job impossible.
            retry=tenacity.retry_if_exception(lambda error: "No available agent" in str(error)),
            wait=tenacity.wait_exponential(0.5, max=10),
            stop=tenacity.stop_after_delay(_AGENT_SECONDS),
            reraise=True,
        )
        try:
            if folder.is_dir():
                runtime_env["working_dir"] = upstream.upload_archive(self._connection.jobs, str(folder / "files.zip"))
            retrying(
                self._connection.jobs.submit_job,
                entrypoint=f"exec {ENTRYPOINT}",
                submission_id=submission.id if attempt == 1 else f"{submission.id}-{attempt}",
                runtime_env=runtime_env,
                metadata={"raybatch": json.dumps(record)},
                **{f"entrypoint_{name}": amount for name, amount in submission.resources.items()},
            )
        except RuntimeError as error:
            # A try whose reply was lost, or another handle, has made this attempt already.
            if "already exists" not in str(error):
                raise Refused(f"The cluster did not take the job: {str(error).strip().splitlines()[-1]}") from None
        if folder.is_dir():
            where = {"address": self._connection.address, "session": self._session()}
            (folder / "record.tmp").write_text(json.dumps(record | where))
            (folder / "record.tmp").replace(folder / "record.json")

    def _session(self) -> object:
        """Return the name of Ray's session, which changes when the head restarts."""
        return self._connection.get("/api/version").get("session_name")

    def _attempts(self) -> dict[str, list[tuple[Row, JobDetails]]]:
        """Return each job's records and Ray's details of them, oldest first."""
        found: dict[str, list[tuple[Row, JobDetails]]] = {}
        for details in sorted(self._call("list_jobs"), key=lambda each: each.start_time or 0):
            if details.submission_id and "raybatch" in (details.metadata or {}):
                record = json.loads(details.metadata["raybatch"])
                found.setdefault(record["submission"]["id"], []).append((record, details))
        return found

    def _latest(self, job_id: str) -> tuple[Row, JobDetails | None]:
        """Return the job's last record, and Ray's details of it unless the cluster has restarted and forgotten it."""
        if attempts := self._attempts().get(job_id):
            return attempts[-1]
        with suppress(FileNotFoundError):
            record = json.loads((_local_folder(job_id) / "record.json").read_bytes())
            if record["address"] == self._connection.address and record["session"] != self._session():
                return record, None
        raise NoSuchJob(f"There is no job {job_id} at {self._connection.address}.")

    def look(self, job_id: str) -> JobState:
        return _state_of(*self._latest(job_id))

    def look_at_all(self) -> list[JobState]:
        return [_state_of(*attempts[-1]) for attempts in self._attempts().values()]

    def logs(self, job_id: str) -> str:
        texts = []
        for _, details in self._attempts().get(job_id, ()):
            with suppress(RuntimeError):  # a log goes with its node
                texts.append(self._connection.jobs.get_job_logs(details.submission_id))
        return "".join(texts)

    def pause(self, job_id: str) -> None:
        if details := self._latest(job_id)[1]:
            self._call("stop_job", details.submission_id)

    def resume(self, job_id: str) -> None:
        record, details = self._latest(job_id)
        job_state = _state_of(record, details)
        resubmissions = job_state.resubmissions + (job_state.state == "evicted")
        self._start(job_state.submission, record["attempt"] + 1, resubmissions, details.runtime_env if details else {})

    def delete(self, job_id: str) -> None:
        for _, details in self._attempts().get(job_id, ()):
            since_its_end = max(0, time.time() - (details.end_time or 0) / 1000)
            time.sleep(max(0, _WATCHED_SECONDS - since_its_end))
            self._call("delete_job", details.submission_id)
        shutil.rmtree(_local_folder(job_id), ignore_errors=True)

    def _call(self, method: str, *arguments: str) -> Any:
        with reported_as(JobFailed, f"{self._connection.address} failed at {method}", RuntimeError):
            return getattr(self._connection.jobs, method)(*arguments)


def _local_folder(job_id: str) -> Path:
    """Return the local folder that keeps a job's files and record, for later attempts."""
    return cache_folder() / "jobs" / job_id


def _state_of(record: Row, details: JobDetails | None) -> JobState:
    submission = Submission(**record["submission"])
    resubmissions = record["resubmissions"]
    if details is None:
        return JobState(submission, "evicted", "The cluster has restarted, and has lost the job.", resubmissions)
    state = _STATES[details.status.value]
    code = details.driver_exit_code
    if state == "failed" and (code in _KILLED or details.error_type in _LOST):
        state = "evicted"
    message = None
    if state == "failed" and code == AT_THE_BUDGET and not submission.is_script:
        return at_the_budget(submission, details.message, resubmissions)
    if state in ("pending", "failed", "evicted"):
        log = without_reports(details.message or "")
        lines = re.sub(r"(?s)^.*?Running entrypoint for job .*?\n", "", log).strip().splitlines()
        message = "\n".join(lines[-20:]) or f"It ended with exit status {code}."
    return JobState(submission, state, message, resubmissions, code)
