"""`raybatch check --namespace`: tries what a first submission needs, without taking a GPU."""

from contextlib import suppress
from functools import cached_property

from raybatch.errors import RaybatchError, suggest
from raybatch.records import Row
from raybatch.remote.kube import access, job_secrets, manifest, parking, placement, pods, project, quota, worker_size
from raybatch.remote.kube.api import KUEUE, RAY, Absent, Api, Forbidden, condition_of, name_of, right_to
from raybatch.remote.kube.report import Failed, ProjectReport, Skipped, Warned, taken
from raybatch.remote.options import ClusterSpec
from raybatch.remote.submission import Package
from raybatch.sizing.workers import Needs, shown

_RIGHTS = {
    "to submit": [("create", "rayjobs"), ("create", "secrets")],
    "to follow a job": [("get", "rayjobs"), ("list", "rayjobs")],
    "to stop a job": [("patch", "rayjobs"), ("delete", "rayjobs")],
    "to read its log, and say why it waits": [("list", "pods"), ("get", "pods/log"), ("list", "events")],
}
_RIGHTS_WITH_KUEUE = {
    "to see its queue": [("list", "localqueues"), ("list", "workloads")],
    "to pause a job in a queue": parking.RIGHTS,
}


def check(api: Api, package: Package, cluster: ClusterSpec) -> ProjectReport:
    """Run every check of a project, and return the report. After a failed login, the others are left out."""
    checks = _Checks(api, package, cluster)
    report = ProjectReport(api.namespace)
    report.steps.append(taken("login", checks.login))
    if not report.exit_status:
        named = {"KubeRay": checks.kuberay, "rights": checks.rights, "size": checks.size, "queue": checks.queue}
        named |= {"quota": checks.quota, "manifest": checks.manifest, "nodes": checks.nodes}
        named |= {"Secrets": checks.secrets, "output": checks.output}
        report.steps += [taken(*each) for each in named.items()]
    return report


class _Checks:
    """The checks of a project, one to a method. Each returns what it saw, or raises CheckFailed."""

    def __init__(self, api: Api, package: Package, cluster: ClusterSpec) -> None:
        self._api = api
        self._package = package
        self._cluster = cluster
        self._are_pods_admitted = False

    @cached_property
    def _needs(self) -> Needs:
        return worker_size.needs_of(self._package, self._cluster)

    @cached_property
    def _rayjob(self) -> Row:
        return project.fitted(self._api, self._package, self._cluster, self._needs)

    @property
    def _queue(self) -> str | None:
        return self._rayjob["metadata"]["labels"].get(manifest.QUEUE_LABEL)  # type: ignore[no-any-return]

    def login(self) -> str:
        user = "A user"
        with suppress(Absent):  # before Kubernetes 1.28
            user = self._api.create("selfsubjectreviews", {})["status"]["userInfo"]["username"]
        return f"{user}, at {self._api.login.settings.host}."

    def kuberay(self) -> str:
        if not self._api.has(RAY):
            remedy = "Ask an administrator to install it: in OpenShift AI, it is the component ray."
            raise Failed("KubeRay is not installed on this cluster.", remedy)
        return "It is installed."

    def rights(self) -> str:
        needed = _RIGHTS | (_RIGHTS_WITH_KUEUE if self._api.has(KUEUE) else {})
        lacking = {
            aim: [right_to(*each) for each in rights if not self._api.may(*each)] for aim, rights in needed.items()
        }
        if missing := [f"{', '.join(rights)} ({aim})" for aim, rights in lacking.items() if rights]:
            remedy = f"Check the project's name. {self._api.how_to_get_rights()}"
            raise Failed(f"In {self._api.namespace} you may not {'; '.join(missing)}.", remedy)
        return "You may submit, follow, pause and delete a job."

    def size(self) -> str:
        if lines := worker_size.warnings_about(self._rayjob, self._cluster, self._needs):
            raise Warned(" ".join(lines))
        amounts = [f"{shown(name, amount)} {name}" for name, amount in worker_size.resources_of(self._rayjob).items()]
        return f"A worker has what it needs: {', '.join(amounts)}."

    def queue(self) -> str:
        if not self._api.has(KUEUE):
            if self._queue:
                raise Failed("Kueue is not installed, so the job would wait in no queue.", "Leave out --queue.")
            return "Kueue is not installed, so a job starts at once."
        queues = {name_of(each): each for each in self._api.all("localqueues")}
        choice = (
            f"Give --queue with one of: {', '.join(queues)}." if queues else "Ask an administrator for a LocalQueue."
        )
        if not self._queue:
            if queues:
                raise Failed("The project has queues, and none is its default.", choice)
            return "The project has no LocalQueue, so a job starts at once."
        if self._queue not in queues:
            raise Failed(f"There is no LocalQueue {self._queue}.{suggest(self._queue, queues)}", choice)
        if active := condition_of(queues[self._queue], "Active", False):
            cause = f"The LocalQueue {self._queue} is not active: {active.get('message')} ({active.get('reason')})."
            raise Failed(cause, "Ask an administrator to start it, or give another --queue.")
        with suppress(Forbidden):
            if (name := self._cluster.priority_class) and not self._api.get("workloadpriorityclasses", name):
                raise Failed(f"There is no WorkloadPriorityClass {name}.", "Correct --priority-class, or leave it out.")
        if not (behind := self._api.get_if_allowed("clusterqueues", queues[self._queue]["spec"]["clusterQueue"])):
            return f"{self._queue} is active. Its own quota cannot be read with your rights."
        if lines := list(quota.shortfalls_in_a_queue(self._rayjob, behind)):
            raise Failed(" ".join(lines), "Ask for less, for another --queue, or for more quota.")
        return f"{self._queue} is active, and its quota could hold the job."

    def quota(self) -> str:
        if lines := list(quota.shortfalls(self._rayjob, self._api.all("resourcequotas"))):
            raise Failed(" ".join(lines))
        return f"The project has room for {quota.summary(self._rayjob)}."

    def manifest(self) -> str:
        for role, template in pods.templates_of(self._rayjob).items():
            try:
                with suppress(Forbidden):  # KubeRay makes the pods, so the user need not be allowed to
                    self._api.create("pods", placement.pod_of(role, template), is_trial=True)
                    self._are_pods_admitted = role == "submitter"
            except RaybatchError as error:
                raise Failed(f"The {role} pod would be turned down. {error}") from None
        self._api.create("rayjobs", self._rayjob, is_trial=True)
        for secret in job_secrets.of(self._package, self._api.namespace):
            self._api.create("secrets", secret, is_trial=True)
        return f"The RayJob {'and its three kinds of pod are' if self._are_pods_admitted else 'is'} admitted."

    def nodes(self) -> str:
        if not self._are_pods_admitted:
            raise Skipped("It needs pods that are admitted.")
        return placement.check_nodes(self._api, self._rayjob, is_queued=bool(self._queue))

    def secrets(self) -> str:
        return access.check_secrets(self._api, self._package, self._rayjob)

    def output(self) -> str:
        return access.check_places(self._api, self._package, self._rayjob)
