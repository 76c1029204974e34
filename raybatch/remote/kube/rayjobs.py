"""The backend for Kubernetes, where each job is a RayJob with a cluster of its own."""

import json
import logging
import re
from contextlib import suppress

from raybatch.errors import AT_THE_BUDGET, RaybatchError, Refused
from raybatch.records import Row
from raybatch.remote.backend import JobState, LoginRejected, NoSuchJob, Unreachable, at_the_budget
from raybatch.remote.kube import causes, job_secrets, kueue, manifest, parking, pods, project, worker_size
from raybatch.remote.kube.api import RAY, Api, Forbidden, is_going, name_of
from raybatch.remote.options import ClusterSpec
from raybatch.remote.submission import Package, Submission
from raybatch.runtime.console import notice
from raybatch.runtime.progress import without_reports

log = logging.getLogger(__name__)

_ENDED = ("Complete", "Failed", "ValidationFailed")
_NOT_RETRIED = ("JobStatusCheckTimeoutExceeded", "DeadlineExceeded")


class RayJobs:
    """Runs jobs as RayJobs in one namespace."""

    deletes_only_stopped_jobs = False

    def __init__(self, namespace: str) -> None:
        self.api = Api(namespace)

    def submit(self, package: Package, cluster: ClusterSpec) -> None:
        """Create the job's RayJob and then its Secrets. If either fails, the job is deleted."""
        api = self.api
        submission = package.submission
        secrets = job_secrets.of(package, api.namespace)
        needs = worker_size.needs_of(package, cluster)
        rayjob = project.fitted(api, package, cluster, needs)
        for line in worker_size.warnings_about(rayjob, cluster, needs):
            log.warning("%s", line)
        if project.places_on_s3(package) and not project.may_have_keys(api, package, rayjob):
            log.warning("The job uses S3, and its pods get no keys. Give an S3 connection's name as --secrets.")
        owner = None
        try:
            owner = parking.owner(api.create("rayjobs", rayjob))
            for secret in secrets:  # a pod waits for these, and they go when their owner does
                secret["metadata"]["ownerReferences"] = [owner]
                api.create("secrets", secret)
        except BaseException as error:
            if owner or not isinstance(error, Refused):  # the reply alone may have been lost
                self._roll_back(submission.id)
            raise

    def _roll_back(self, job_id: str) -> None:
        """Delete a job whose submission has failed, so that no GPU goes to a job that has no files."""
        try:
            with suppress(NoSuchJob):
                self.delete(job_id)
        except RaybatchError as error:
            log.warning("The RayJob %s cannot run, and may hold GPUs until it is deleted. %s", job_id, error)

    def _live(self, job_id: str) -> Row | None:
        """Return a job's RayJob, unless it is absent or being deleted."""
        rayjob = self.api.get("rayjobs", job_id)
        return None if not rayjob or is_going(rayjob) else rayjob

    def _not_found(self, job_id: str) -> NoSuchJob:
        advice = "" if self.api.has(RAY) else " KubeRay is not installed on this cluster."
        return NoSuchJob(f"The job {job_id} was not found in {self.api.namespace}.{advice}")

    def look(self, job_id: str) -> JobState:
        if rayjob := self._live(job_id):
            return self._state_of(rayjob)
        if rayjob := parking.parked(self.api, job_id):
            return JobState(_submission_of(rayjob), "paused", self._remaining_pods_message(rayjob))
        if rayjob := self._live(job_id):  # another handle has just resumed it
            return self._state_of(rayjob)
        raise self._not_found(job_id)

    def look_at_all(self) -> list[JobState]:
        parked = {name_of(each): JobState(_submission_of(each), "paused") for each in parking.all_parked(self.api)}
        live = (each for each in self.api.all("rayjobs", labelSelector=pods.LABEL) if not is_going(each))
        return list((parked | {name_of(each): self._state_of(each) for each in live}).values())

    def _state_of(self, rayjob: Row) -> JobState:
        submission = _submission_of(rayjob)
        status = rayjob.get("status", {})
        has_ended = status.get("jobDeploymentStatus") in _ENDED
        state, lines = self._ended_state(rayjob) if has_ended else self._active_state(rayjob)
        failures = status.get("failed", 0) - (status.get("jobDeploymentStatus") == "Failed")  # the last had no retry
        message = "\n".join(filter(None, lines)) or None
        codes = re.findall(r"failed with exit code (\d+)", status.get("message") or "")  # any others are in its log
        if state == "failed" and not submission.is_script and codes[:1] == [str(AT_THE_BUDGET)]:
            return at_the_budget(submission, message, 0)
        return JobState(submission, state, message, max(0, min(failures, submission.max_resubmissions)))

    def _ended_state(self, rayjob: Row) -> tuple[str, list[str | None]]:
        """Return the state of a RayJob that has ended, and the lines that explain it."""
        status = rayjob["status"]
        if status.get("jobStatus") == "SUCCEEDED":
            return "finished", []
        lines = [without_reports(status.get("message") or status.get("reason") or f"It is {status.get('jobStatus')}.")]
        if status.get("reason") in _NOT_RETRIED:
            lines.append(f"KubeRay does not retry after {status['reason']}. Resume the job to go on from its output.")
        return "failed", [*lines, *causes.troubles_of(self.api, rayjob, is_starting=False)]

    def _active_state(self, rayjob: Row) -> tuple[str, list[str | None]]:
        """Return the state of a RayJob that has not ended, and the lines that explain it."""
        status = rayjob.get("status", {})
        workloads = kueue.workloads_of(self.api, rayjob)
        is_suspended = rayjob["spec"].get("suspend")
        is_marked = manifest.PAUSED in rayjob["metadata"]["annotations"]
        stays_suspended = is_marked and is_suspended and not kueue.manages(self.api, rayjob, workloads)
        if stays_suspended or kueue.are_inactive(workloads):
            return "paused", [
                None if is_marked else kueue.why_inactive(workloads),
                self._remaining_pods_message(rayjob),
            ]
        stage = status.get("jobDeploymentStatus")
        in_the_queue = kueue.why_queued(workloads)
        if is_suspended or (in_the_queue and stage != "Running"):
            return "pending", ["Waiting for its queue.", *map(causes.with_remedy, in_the_queue)]
        is_starting = stage != "Running" or not status.get("jobStatus")
        troubles = causes.troubles_of(self.api, rayjob, is_starting)
        if stage == "Running" and not (is_starting and troubles):
            return "running", [*in_the_queue, *troubles]
        again = stage == "Retrying" and f"KubeRay is starting it again, after: {status.get('message')}"
        return "pending", ["Waiting for its cluster.", without_reports(again or ""), *troubles]

    def _remaining_pods_message(self, rayjob: Row) -> str | None:
        """Return a line about the pods of a paused job that still run, if there are any."""
        left = [pod for pod in causes.pods_of(self.api, rayjob) if pod["status"]["phase"] in ("Pending", "Running")]
        return f"{len(left)} of its pods have yet to end, and hold their GPUs until then." if left else None

    def logs(self, job_id: str) -> str:
        """Return the log of the submitter pod, which follows the driver's. KubeRay deletes it at a retry or a pause."""
        texts = []
        try:
            submitters = self.api.all("pods", labelSelector=f"job-name={job_id}")
        except Forbidden as error:
            notice.warning("The log of %s cannot be read. %s", job_id, error)
            return ""
        for pod in sorted(submitters, key=lambda each: each["metadata"]["creationTimestamp"]):
            try:
                if pod["status"]["phase"] != "Pending":
                    texts.append(self.api.log(name_of(pod), pod["spec"]["containers"][0]["name"]))
            except LoginRejected:
                raise
            except (Refused, Unreachable) as error:  # the pod or its node is gone
                notice.warning("The log of %s cannot be read. %s", job_id, error)
        return "".join(texts)

    def pause(self, job_id: str) -> None:
        """Free the job's GPUs: suspend its RayJob, deactivate its Workloads, or else save and delete the RayJob."""
        if not (rayjob := self._live(job_id)):
            return
        workloads = kueue.workloads_of(self.api, rayjob)
        try:
            if not kueue.manages(self.api, rayjob, workloads):
                self._set_paused(job_id, "true", suspend=True)
            elif kueue.set_active(self.api, workloads, False):
                self._set_paused(job_id, "true")
            else:
                parking.park(self.api, rayjob)
        except Forbidden as error:
            advice = " Or delete the job: submitted again, it goes on." if self.api.may("delete", "rayjobs") else ""
            raise Forbidden(f"{error}{advice}") from None

    def resume(self, job_id: str) -> None:
        if rayjob := self._live(job_id):
            workloads = kueue.workloads_of(self.api, rayjob)
            if rayjob.get("status", {}).get("jobDeploymentStatus") not in _ENDED:
                if not kueue.manages(self.api, rayjob, workloads):
                    return self._set_paused(job_id, None, suspend=False)
                if kueue.set_active(self.api, workloads, True):
                    return self._set_paused(job_id, None)
            parking.park(self.api, rayjob)  # KubeRay restarts no job that has ended
        if not parking.unpark(self.api, job_id):
            raise self._not_found(job_id)

    def _set_paused(self, job_id: str, paused: str | None, **spec: bool) -> None:
        """Set or remove the annotation of a paused job, and patch these fields of its spec."""
        self.api.patch("rayjobs", job_id, {"metadata": {"annotations": {manifest.PAUSED: paused}}, "spec": spec})

    def delete(self, job_id: str) -> None:
        if rayjob := self._live(job_id):
            parking.remove(self.api, rayjob)
        elif not parking.parked(self.api, job_id):
            raise self._not_found(job_id)
        if parking.forget(self.api, job_id) and (rayjob := self._live(job_id)):  # resumed meanwhile
            parking.remove(self.api, rayjob)


def _submission_of(rayjob: Row) -> Submission:
    return Submission(**json.loads(rayjob["metadata"]["annotations"][manifest.ANNOTATION]))
