"""Jobs that each get a cluster of their own, as RayJobs in one Kubernetes namespace."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property

import urllib3
from kubernetes import client, config

from raybatch.errors import Refused, describe
from raybatch.records import Fields, Row
from raybatch.remote import manifest
from raybatch.remote.backend import JobState, Unreachable
from raybatch.remote.options import ClusterSpec
from raybatch.remote.submission import Package, Submission, environment
from raybatch.runtime.progress import without_reports

_KUEUE = "kueue.x-k8s.io"
_LIMITED: Fields = {"_request_timeout": 30}
_STATES = {"Running": "running", "Complete": "finished", "Failed": "failed", "ValidationFailed": "failed"}
_PAUSED = "raybatch/paused"


class RayJobs:
    """CodeFlare's own calls log an API error and return None, so these go to Kubernetes directly."""

    def __init__(self, namespace: str) -> None:
        self.namespace = namespace
        self._place = ("ray.io", "v1", namespace, "rayjobs")

    @cached_property
    def _api(self) -> client.ApiClient:
        with suppress(config.ConfigException):
            return config.new_client_from_config(os.environ.get("KUBECONFIG"))
        settings = client.Configuration()
        try:
            config.load_incluster_config(settings)
        except config.ConfigException:
            raise Refused("There is no Kubernetes login here. Run 'oc login', or set KUBECONFIG.") from None
        return client.ApiClient(settings)

    @contextmanager
    def _calls(self, about: str) -> Iterator[client.CustomObjectsApi]:
        try:
            yield client.CustomObjectsApi(self._api)
        except urllib3.exceptions.HTTPError as error:
            raise Unreachable(f"Cannot reach Kubernetes: {describe(error)}") from None
        except client.ApiException as error:
            cause = error.reason
            with suppress(ValueError, TypeError, KeyError):
                cause = json.loads(error.body)["message"]
            advice = {401: " Authentication failed: run 'oc login'.", 404: " Is it there, and is KubeRay installed?"}
            kind = Unreachable if error.status >= 500 else Refused
            message = f"Kubernetes refused {about} in {self.namespace}: {cause}.{advice.get(error.status, '')}"
            raise kind(message) from None

    def submit(self, package: Package, cluster: ClusterSpec) -> None:
        submission = package.submission
        with self._calls("the RayJob") as objects:
            objects.list_namespaced_custom_object(*self._place, limit=1, **_LIMITED)  # fails early, and plainly
            *secrets, rayjob = manifest.build(package, cluster, self.namespace, self._api)
            if submission.env:
                secrets.append(manifest.secret(f"{submission.id}-env", self.namespace, environment(submission.env)))
            made = objects.create_namespaced_custom_object(*self._place, rayjob, field_validation="Strict", **_LIMITED)
            owner = {"apiVersion": "ray.io/v1", "kind": "RayJob", "name": submission.id, "uid": made["metadata"]["uid"]}
            try:
                for secret in secrets:  # a pod waits for these, and they go when their owner does
                    secret["metadata"]["ownerReferences"] = [owner]
                    client.CoreV1Api(self._api).create_namespaced_secret(self.namespace, secret, **_LIMITED)
            except BaseException:
                self.delete(submission.id)
                raise

    def _read(self, job_id: str) -> Row:
        with self._calls(f"the job {job_id}") as objects:
            return dict(objects.get_namespaced_custom_object(*self._place, job_id, **_LIMITED))

    def look(self, job_id: str) -> JobState:
        return _state_of(self._read(job_id))

    def look_at_all(self) -> list[JobState]:
        with self._calls("the list of jobs") as objects:
            listed = objects.list_namespaced_custom_object(*self._place, label_selector=manifest.LABEL, **_LIMITED)
        return [_state_of(each) for each in listed["items"]]

    def logs(self, job_id: str) -> str:
        """The submitter's pod follows the driver's log, and outlives the cluster."""
        core, texts = client.CoreV1Api(self._api), []
        with self._calls(f"the logs of {job_id}"):
            pods = core.list_namespaced_pod(self.namespace, label_selector=f"job-name={job_id}", **_LIMITED).items
            for pod in sorted(pods, key=lambda each: each.metadata.creation_timestamp):
                if pod.status.phase != "Pending":
                    texts.append(core.read_namespaced_pod_log(pod.metadata.name, self.namespace, **_LIMITED))
        return "".join(texts)

    def pause(self, job_id: str) -> None:
        self._set_paused(job_id, True)

    def resume(self, job_id: str) -> None:
        if self.look(job_id).state == "failed":
            raise Refused("KubeRay does not restart a RayJob that has failed. Submit it again, without --overwrite.")
        self._set_paused(job_id, False)

    def _set_paused(self, job_id: str, paused: bool) -> None:
        metadata = self._read(job_id)["metadata"]
        patch: Row = {"metadata": {"annotations": {_PAUSED: "true" if paused else None}}}
        with self._calls(f"a change to {job_id}") as objects:
            # Kueue owns the suspend field of a job in its queues, and would set it back.
            if not self._set_workloads_active(objects, metadata["uid"], not paused):
                patch["spec"] = {"suspend": paused}
            objects.patch_namespaced_custom_object(*self._place, job_id, patch, **_LIMITED)

    def _set_workloads_active(self, objects: client.CustomObjectsApi, uid: str, active: bool) -> bool:
        groups = client.ApisApi(self._api).get_api_versions(**_LIMITED).groups
        version = next((group.preferred_version.version for group in groups if group.name == _KUEUE), None)
        if version is None:
            return False
        place = (_KUEUE, version, self.namespace, "workloads")
        found = objects.list_namespaced_custom_object(*place, label_selector=f"{_KUEUE}/job-uid={uid}", **_LIMITED)
        for each in found["items"]:
            name = each["metadata"]["name"]
            objects.patch_namespaced_custom_object(*place, name, {"spec": {"active": active}}, **_LIMITED)
        return bool(found["items"])

    def delete(self, job_id: str) -> None:
        with self._calls(f"to delete {job_id}") as objects:
            objects.delete_namespaced_custom_object(*self._place, job_id, **_LIMITED)


def _state_of(rayjob: Row) -> JobState:
    annotations, status = rayjob["metadata"]["annotations"], rayjob.get("status", {})
    state = _STATES.get(status.get("jobDeploymentStatus", ""), "pending")
    if state == "finished" and status.get("jobStatus") != "SUCCEEDED":
        state = "failed"
    if state not in ("finished", "failed") and annotations.get(_PAUSED):
        state = "paused"
    message = None
    if state == "failed" and status.get("message"):
        message = without_reports(status["message"])
    elif state == "pending":
        message = "Waiting for its queue." if rayjob["spec"].get("suspend") else "Waiting for its cluster."
    submission = Submission(**json.loads(annotations[manifest.ANNOTATION]))
    return JobState(submission, state, message, min(status.get("failed", 0), submission.max_resubmissions))
