"""The backend for Kubernetes, where each job is a RayJob with a cluster of its own.

Under Kueue, an ordinary user can free a job's GPUs only by deleting its RayJob, so a pause saves it in a ConfigMap
first. Meanwhile the ConfigMap owns the job's Secrets. They have an owner at every step, so a client may die at any.
"""

import copy
import json
import logging
import re
from contextlib import suppress

import tenacity

from raybatch.datatypes import Row
from raybatch.errors import MAX_COST_EXIT_STATUS, JobFailed, RaybatchError, Refused
from raybatch.remote.backend import JobState, LoginRejected, NoSuchJob, Unreachable, paused_at_max_cost
from raybatch.remote.kube import diagnostics, kueue, manifest, pods, project
from raybatch.remote.kube.api import KUEUE, RAY, AlreadyExists, Forbidden, KubeApi, NotFound, is_terminating, name_of
from raybatch.remote.options import ClusterSpec
from raybatch.remote.submission import Package, Submission
from raybatch.runtime.console import notice
from raybatch.runtime.progress import without_reports

log = logging.getLogger(__name__)

_ENDED = ("Complete", "Failed", "ValidationFailed")
_NOT_RETRIED = ("JobStatusCheckTimeoutExceeded", "DeadlineExceeded")


class RayJobBackend:
    """Runs jobs as RayJobs in one namespace."""

    deletes_only_stopped_jobs = False

    def __init__(self, namespace: str) -> None:
        self.api = KubeApi(namespace)

    def submit(self, package: Package, cluster: ClusterSpec) -> None:
        """Create the job's RayJob and then its Secrets. If either fails, the job is deleted."""
        api = self.api
        submission = package.submission
        secrets = manifest.secrets_of(package, api.namespace)
        needs = project.worker_needs(package, cluster)
        rayjob = project.fitted_rayjob(api, package, cluster, needs)
        for line in project.worker_size_warnings(rayjob, cluster, needs):
            log.warning("%s", line)
        if project.s3_urls(package) and not project.may_have_keys(api, package, rayjob):
            log.warning("The job uses S3, and its pods get no keys. Give an S3 connection's name as --secrets.")
        owner = None
        try:
            owner = owner_reference(api.create("rayjobs", rayjob))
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
        return None if not rayjob or is_terminating(rayjob) else rayjob

    def _not_found(self, job_id: str) -> NoSuchJob:
        advice = "" if self.api.has(RAY) else " KubeRay is not installed on this cluster."
        return NoSuchJob(f"The job {job_id} was not found in {self.api.namespace}.{advice}")

    def get_state(self, job_id: str) -> JobState:
        if rayjob := self._live(job_id):
            return self._state_of(rayjob)
        if rayjob := saved_rayjob(self.api, job_id):
            return JobState(_submission_of(rayjob), "paused", self._remaining_pods_message(rayjob))
        if rayjob := self._live(job_id):  # another handle has just resumed it
            return self._state_of(rayjob)
        raise self._not_found(job_id)

    def list_states(self) -> list[JobState]:
        saved = {name_of(each): JobState(_submission_of(each), "paused") for each in saved_rayjobs(self.api)}
        live = (each for each in self.api.all("rayjobs", labelSelector=pods.LABEL) if not is_terminating(each))
        return list((saved | {name_of(each): self._state_of(each) for each in live}).values())

    def _state_of(self, rayjob: Row) -> JobState:
        submission = _submission_of(rayjob)
        status = rayjob.get("status", {})
        has_ended = status.get("jobDeploymentStatus") in _ENDED
        state, lines = self._ended_state(rayjob) if has_ended else self._active_state(rayjob)
        failures = status.get("failed", 0) - (status.get("jobDeploymentStatus") == "Failed")  # the last had no retry
        message = "\n".join(filter(None, lines)) or None
        codes = re.findall(r"failed with exit code (\d+)", status.get("message") or "")  # any others are in its log
        if state == "failed" and not submission.is_script and codes[:1] == [str(MAX_COST_EXIT_STATUS)]:
            return paused_at_max_cost(submission, message, 0)
        return JobState(submission, state, message, max(0, min(failures, submission.max_resubmissions)))

    def _ended_state(self, rayjob: Row) -> tuple[str, list[str | None]]:
        """Return the state of a RayJob that has ended, and the lines that explain it."""
        status = rayjob["status"]
        if status.get("jobStatus") == "SUCCEEDED":
            return "finished", []
        lines = [without_reports(status.get("message") or status.get("reason") or f"It is {status.get('jobStatus')}.")]
        if status.get("reason") in _NOT_RETRIED:
            lines.append(f"KubeRay does not retry after {status['reason']}. Resume the job to go on from its output.")
        return "failed", [*lines, *diagnostics.problems_of(self.api, rayjob, is_starting=False)]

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
            return "pending", ["Waiting for its queue.", *map(diagnostics.with_remedy, in_the_queue)]
        is_starting = stage != "Running" or not status.get("jobStatus")
        problems = diagnostics.problems_of(self.api, rayjob, is_starting)
        if stage == "Running" and not (is_starting and problems):
            return "running", [*in_the_queue, *problems]
        again = stage == "Retrying" and f"KubeRay is starting it again, after: {status.get('message')}"
        return "pending", ["Waiting for its cluster.", without_reports(again or ""), *problems]

    def _remaining_pods_message(self, rayjob: Row) -> str | None:
        """Return a line about the pods of a paused job that still run, if there are any."""
        left = [
            pod for pod in diagnostics.pods_of(self.api, rayjob) if pod["status"]["phase"] in ("Pending", "Running")
        ]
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
                save_and_delete(self.api, rayjob)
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
            save_and_delete(self.api, rayjob)  # KubeRay restarts no job that has ended
        if not restore_rayjob(self.api, job_id):
            raise self._not_found(job_id)

    def _set_paused(self, job_id: str, paused: str | None, **spec: bool) -> None:
        """Set or remove the annotation of a paused job, and patch these fields of its spec."""
        self.api.patch("rayjobs", job_id, {"metadata": {"annotations": {manifest.PAUSED: paused}}, "spec": spec})

    def delete(self, job_id: str) -> None:
        if rayjob := self._live(job_id):
            delete_rayjob(self.api, rayjob)
        elif not saved_rayjob(self.api, job_id):
            raise self._not_found(job_id)
        if delete_saved_rayjob(self.api, job_id) and (rayjob := self._live(job_id)):  # resumed meanwhile
            delete_rayjob(self.api, rayjob)


def _submission_of(rayjob: Row) -> Submission:
    return Submission(**json.loads(rayjob["metadata"]["annotations"][manifest.ANNOTATION]))


RIGHTS_TO_SAVE = [("create", "configmaps"), ("get", "configmaps"), ("list", "configmaps"), ("delete", "configmaps")]
RIGHTS_TO_SAVE += [
    ("patch", "secrets"),
    ("delete", "secrets"),
]  # OpenShift asks for the second of whoever changes an owner
_SAVED_RAYJOB_KEY = "rayjob.json"
_ADDED_AT_ADMISSION = ("workload", "podset", "local-queue-name", "cluster-queue-name", "workload-slice-name")
_ADDED_TO_THE_JOB = ("raycluster-podset-replica-sizes", "raycluster-generation")
_DELETION_SECONDS = 300


def owner_reference(thing: Row) -> Row:
    """Return an owner reference to an object."""
    kind = {key: thing[key] for key in ("apiVersion", "kind")}
    return kind | {"name": name_of(thing), "uid": thing["metadata"]["uid"]}


def delete_rayjob(api: KubeApi, rayjob: Row) -> None:
    """Delete a RayJob with its pods.

    In the foreground the pods go at once, even while an operator that is down keeps its finalizer on the RayJob.
    """
    policy = "Foreground" if rayjob["metadata"].get("finalizers") else "Background"
    api.delete("rayjobs", name_of(rayjob), propagationPolicy=policy)


def save_and_delete(api: KubeApi, rayjob: Row) -> None:
    """Save a RayJob in a ConfigMap, hand its Secrets to that, and delete the RayJob."""
    name = name_of(rayjob)
    workloads = kueue.all_workloads_of(api, rayjob)
    record = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name, "labels": {pods.LABEL: name}}}
    with suppress(AlreadyExists):  # by a try that was cut off
        api.create("configmaps", record | {"data": {_SAVED_RAYJOB_KEY: json.dumps(_as_submitted(rayjob, workloads))}})
    if config_map := api.get("configmaps", name):
        _set_secrets_owner(api, config_map)
        delete_rayjob(api, rayjob)


def saved_rayjob(api: KubeApi, job_id: str) -> Row | None:
    """Return a job's saved RayJob, or None."""
    config_map = api.get_if_allowed("configmaps", job_id)  # a user who may not read one has parked none
    return json.loads(config_map["data"][_SAVED_RAYJOB_KEY]) if config_map else None


def saved_rayjobs(api: KubeApi) -> list[Row]:
    return [
        json.loads(each["data"][_SAVED_RAYJOB_KEY])
        for each in api.all_if_allowed("configmaps", labelSelector=pods.LABEL)
    ]


def restore_rayjob(api: KubeApi, name: str) -> bool:
    """Create a saved RayJob again. Returns False if the job has been deleted, also meanwhile."""
    until_gone = tenacity.Retrying(
        retry=tenacity.retry_if_result(lambda found: bool(found and is_terminating(found))),
        wait=tenacity.wait_fixed(0.5),
        stop=tenacity.stop_after_delay(_DELETION_SECONDS),
    )
    try:
        until_gone(api.get, "rayjobs", name)
    except tenacity.RetryError:
        raise JobFailed(f"The earlier cluster of {name} is still being deleted. Resume it once that is gone.") from None
    if rayjob := saved_rayjob(api, name):
        with suppress(AlreadyExists):  # by another handle
            api.create("rayjobs", rayjob)
    if not (made := api.get("rayjobs", name)):
        return False
    if not _set_secrets_owner(api, made) and not saved_rayjob(
        api, name
    ):  # it would hold GPUs, and wait for its files for ever
        delete_rayjob(api, made)
        return False
    delete_saved_rayjob(api, name)
    return True


def delete_saved_rayjob(api: KubeApi, job_id: str) -> bool:
    """Delete a job's ConfigMap, and return whether there was one."""
    if was_saved := bool(saved_rayjob(api, job_id)):
        api.delete("configmaps", job_id)
    return was_saved


def _set_secrets_owner(api: KubeApi, thing: Row) -> bool:
    """Make an object the owner of its job's Secrets, and return whether there are any."""
    found = False
    for name in manifest.secret_names(name_of(thing)):
        with suppress(NotFound):
            api.patch("secrets", name, {"metadata": {"ownerReferences": [owner_reference(thing)]}})
            found = True
    return found


def _as_submitted(rayjob: Row, workloads: list[Row]) -> Row:
    """Return a RayJob without what Kueue has added to it.

    Kueue has written the nodes that it chose into the pods' templates. Its first Workload has them as they were.
    """
    metadata = {key: rayjob["metadata"][key] for key in ("name", "namespace", "labels", "annotations")}
    fresh = copy.deepcopy({"apiVersion": "ray.io/v1", "kind": "RayJob", "metadata": metadata, "spec": rayjob["spec"]})
    fresh["spec"].pop("suspend", None)
    fresh["metadata"]["annotations"].pop(manifest.PAUSED, None)
    _remove_kueue_metadata(fresh["metadata"], _ADDED_TO_THE_JOB)
    pod_sets = workloads[0]["spec"].get("podSets", ()) if workloads else ()
    before = {each["name"]: each["template"] for each in pod_sets}
    group = pods.workers_of(fresh)["groupName"]
    for role, pod in pods.templates_of(fresh).items():
        _remove_kueue_metadata(pod.get("metadata", {}), _ADDED_AT_ADMISSION)
        if original := before.get(group.lower() if role == "worker" else role):
            for field in ("nodeSelector", "tolerations", "schedulingGates"):
                pod["spec"].pop(field, None)
                pod["spec"].update({field: original["spec"][field]} if field in original["spec"] else {})
    return dict(fresh)


def _remove_kueue_metadata(metadata: Row, names: tuple[str, ...]) -> None:
    for notes in (metadata.get("labels", {}), metadata.get("annotations", {})):
        for name in names:
            notes.pop(f"{KUEUE}/{name}", None)
