"""The backend for a running Ray cluster, and the HTTP connection to its dashboard."""

import json
import logging
import os
import re
import shutil
import ssl
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import requests
import tenacity
from ray.exceptions import AuthenticationError
from ray.job_submission import JobDetails

from raybatch import private_apis
from raybatch.datatypes import Row
from raybatch.errors import MAX_COST_EXIT_STATUS, JobFailed, Refused, describe, refusing, reported_as
from raybatch.remote.backend import JobState, LoginRejected, NoSuchJob, Unreachable, paused_at_max_cost
from raybatch.remote.kube.api import KubeLogin
from raybatch.remote.launch import ENTRYPOINT
from raybatch.remote.submission import Package, Submission, environment_values
from raybatch.runtime import packages
from raybatch.runtime.cache_folders import cache_folder
from raybatch.runtime.credentials import is_loopback
from raybatch.runtime.progress import without_reports

log = logging.getLogger(__name__)

_Result = TypeVar("_Result")
_TRIES = 5
_TIMEOUTS = (10, 120)  # to connect, and between two bytes
_WORTH_A_RETRY = (429, 502, 503, 504)
_OVERRIDING_VARIABLES = ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS")


class _TransientError(Exception):
    """A request failed in a way that is worth a retry."""


class DashboardConnection:
    """CodeFlare's RayJobClient for one dashboard, with the time-outs, retries and plain errors that it lacks."""

    def __init__(self, address: str, token: str | None, verify: str | bool) -> None:
        url = urlsplit(address)
        if url.scheme not in ("http", "https") or not url.hostname or url.username or url.query:
            raise Refused("The address must be the URL of a Ray dashboard, such as https://host, with no credentials.")
        self.address = address.partition("#")[0].rstrip("/")  # a browser's bar shows /#/overview
        token = (token or "").strip().removeprefix("Bearer ")
        if not (token.isascii() and token.isprintable()):
            raise Refused("The token holds a line break or another character that no token has.")
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._login = KubeLogin.for_token(token)
        self._verify = verify
        if isinstance(verify, str):
            with refusing(f"Cannot use {verify} as a CA certificate", OSError):
                ssl.create_default_context(cafile=verify)
        if verify is False:
            log.warning("TLS verification is off: anyone on the way to %s can read the token.", self.address)
        if token and url.scheme == "http" and not is_loopback(url.hostname):
            log.warning("The token goes to %s unencrypted. Use https://.", self.address)

    def get(self, route: str) -> Any:
        """Return the JSON at one of the dashboard's routes."""
        send = partial(requests.get, self.address + route, verify=self._verify)
        try:
            return self._send(send).json()
        except requests.JSONDecodeError:
            raise Refused(f"{self.address} does not answer as a Ray dashboard does.") from None

    @cached_property
    def jobs(self) -> Any:
        """The RayJobClient, with its requests routed through this connection."""
        client = self._retried(self._connect)
        private_apis.route_requests(client, self._send)
        return client

    def _connect(self) -> object:
        self.get("/api/version")  # the constructor asks too, with no time-out and no plain error
        # These would get the job and the token instead.
        hidden = {name: os.environ.pop(name) for name in _OVERRIDING_VARIABLES if name in os.environ}
        try:
            return private_apis.codeflare().RayJobClient(self.address, headers=dict(self._headers), verify=self._verify)
        except OSError as error:
            raise _TransientError(describe(error)) from None
        finally:
            os.environ.update(hidden)

    def _send(self, send: Callable[..., requests.Response]) -> requests.Response:
        """Send a request with retries. If the token is rejected, try once more with a renewed login."""
        try:
            return self._retried(partial(self._send_once, send))
        except LoginRejected:
            if not (self._login and self._login.renew()):
                raise
        self._headers = self._login.headers()
        return self._retried(partial(self._send_once, send))

    def _add_token(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        request.headers.update(self._headers)
        return request

    def _retried(self, call: Callable[[], _Result]) -> _Result:
        is_transient = tenacity.retry_if_exception_type(_TransientError)
        stop = tenacity.stop_after_attempt(_TRIES)
        retrying = tenacity.Retrying(retry=is_transient, wait=tenacity.wait_exponential(0.5), stop=stop, reraise=True)
        try:
            return retrying(call)
        except _TransientError as cause:
            raise Unreachable(f"Cannot reach {self.address}: {cause}, after {_TRIES} tries.") from None

    def _send_once(self, send: Callable[..., requests.Response]) -> requests.Response:
        try:
            response = send(timeout=_TIMEOUTS, allow_redirects=False, auth=self._add_token if self._headers else None)
        except AuthenticationError:
            raise self._not_authenticated("it refused the request") from None
        except requests.RequestException as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                advice = "Give its CA's file as --ca-cert."
                raise Refused(f"The TLS certificate of {self.address} is not trusted. {advice}") from None
            raise _TransientError(type(error).__name__) from None
        if response.status_code in _WORTH_A_RETRY:
            raise _TransientError(f"HTTP {response.status_code}")
        if response.status_code in (401, 403) or response.is_redirect:
            raise self._not_authenticated(f"HTTP {response.status_code}")
        if response.ok and "text/html" in response.headers.get("Content-Type", ""):
            raise self._not_authenticated("it sent a web page, such as a login form")
        return response

    def _not_authenticated(self, sign: str) -> LoginRejected:
        advice = "The token may have expired; get a new one" if self._headers else "Set RAYBATCH_TOKEN"
        return LoginRejected(f"Authentication failed at {self.address} ({sign}). {advice}, as from 'oc whoami -t'.")


PAUSE_SECONDS = 30
_AGENT_SECONDS = 180
_WATCHED_SECONDS = 4  # after a job's end. Ray's monitor would list one that is deleted meanwhile again, as failed
_STATES = {"PENDING": "pending", "RUNNING": "running", "STOPPED": "paused", "SUCCEEDED": "finished", "FAILED": "failed"}
_KILLED = (-9, -15, 137, 143)
_LOST = ("JOB_SUPERVISOR_ACTOR_DIED", "JOB_SUPERVISOR_ACTOR_UNKNOWN_FAILURE")


class DashboardBackend:
    """Runs jobs through Ray's Jobs API. Each attempt at one is a Ray job of its own, named ID, ID-2 and so on."""

    deletes_only_stopped_jobs = True

    def __init__(self, connection: DashboardConnection) -> None:
        self._connection = connection

    def gpu_count(self) -> int:
        nodes = self._connection.get("/api/v0/nodes?limit=10000")["data"]["result"]["result"]
        return int(sum(node["resources_total"].get("GPU", 0) for node in nodes if node["state"] == "ALIVE"))

    def submit(self, package: Package) -> None:
        """Keep a local copy of the package, and start the job's first attempt."""
        version = str(self._connection.get("/api/version").get("ray_version"))
        if package.steps:
            packages.warn_if_untested("Ray", version)
        # Ray drops an upload ten minutes after its job ends, and forgets all jobs with its head.
        folder = _local_folder(package.submission.id)
        folder.mkdir(mode=0o700, parents=True)
        (folder / "files.zip").write_bytes(package.archive)
        self._start(package.submission, attempt=1, resubmissions=0, earlier={})

    def _start(self, submission: Submission, attempt: int, resubmissions: int, earlier: Row) -> None:
        """Submit one attempt. `earlier` is the runtime environment of the attempt before it."""
        folder = _local_folder(submission.id)
        variables = environment_values(submission.env, earlier.get("env_vars"))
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
                runtime_env["working_dir"] = private_apis.upload_archive(
                    self._connection.jobs, str(folder / "files.zip")
                )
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

    def get_state(self, job_id: str) -> JobState:
        return _state_of(*self._latest(job_id))

    def list_states(self) -> list[JobState]:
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
    if state == "failed" and code == MAX_COST_EXIT_STATUS and not submission.is_script:
        return paused_at_max_cost(submission, details.message, resubmissions)
    if state in ("pending", "failed", "evicted"):
        log = without_reports(details.message or "")
        lines = re.sub(r"(?s)^.*?Running entrypoint for job .*?\n", "", log).strip().splitlines()
        message = "\n".join(lines[-20:]) or f"It ended with exit status {code}."
    return JobState(submission, state, message, resubmissions, code)
