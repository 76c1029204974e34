"""`raybatch check --namespace`: what a first submission needs, tried without taking a GPU."""

import html
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from raybatch import storage
from raybatch.errors import RaybatchError, suggest
from raybatch.records import Row
from raybatch.remote.kube import causes, job_secrets, manifest, parking, placement, pods, project, quota, store_trial
from raybatch.remote.kube.api import KUEUE, RAY, Absent, Api, Forbidden, conditions_of, name_of, right_to
from raybatch.remote.options import ClusterSpec
from raybatch.remote.submission import Package, environment
from raybatch.runtime.credentials import scrub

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
_FOR_A_PRIVATE_CA = f"Ask for the store's CA to be added to the ConfigMap {pods.CA_CONFIG_MAPS[-1]}."


@dataclass
class Finding:
    name: str
    outcome: str  # passed, failed or skipped
    detail: str
    remedy: str | None = None


@dataclass(repr=False)
class ProjectReport:
    """Holds no secret, so that it can be sent to an administrator."""

    namespace: str
    steps: list[Finding] = field(default_factory=list)

    @property
    def exit_status(self) -> int:
        return int(any(step.outcome == "failed" for step in self.steps))

    def __repr__(self) -> str:
        lines = [f"A cluster for one job, in {self.namespace}", ""]
        for step in self.steps:
            lines.append(f"{step.outcome:<8}{step.name:<10}{step.detail}")
            lines += [" " * 18 + step.remedy] if step.remedy else []
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return f'<pre style="white-space: pre-wrap">{html.escape(str(self))}</pre>'


class _Failed(Exception):
    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause)
        self.remedy = remedy or causes.remedy_for(cause)


class _Skipped(Exception):
    pass


def check(api: Api, package: Package, cluster: ClusterSpec) -> ProjectReport:
    steps, report = _Steps(api, package, cluster), ProjectReport(api.namespace)
    report.steps.append(_taken("login", steps.login))
    if not report.exit_status:
        named = {"KubeRay": steps.kuberay, "rights": steps.rights, "queue": steps.queue, "quota": steps.quota}
        named |= {"manifest": steps.manifest, "nodes": steps.nodes, "Secrets": steps.secrets, "output": steps.output}
        report.steps += [_taken(*each) for each in named.items()]
    return report


def _taken(name: str, step: Callable[[], str]) -> Finding:
    try:
        return Finding(name, "passed", step())
    except (_Skipped, placement.NotAsked, Forbidden) as error:  # the step on rights has named those that a job needs
        return Finding(name, "skipped", str(error))
    except (_Failed, RaybatchError) as error:
        remedy = error.remedy if isinstance(error, _Failed) else causes.remedy_for(str(error))
        return Finding(name, "failed", scrub(str(error)), remedy or None)


class _Steps:
    """Each returns what it saw, or raises."""

    def __init__(self, api: Api, package: Package, cluster: ClusterSpec) -> None:
        self._api, self._package, self._cluster = api, package, cluster
        self._are_pods_admitted = False

    @cached_property
    def _rayjob(self) -> Row:
        return project.fitted(self._api, self._package, self._cluster)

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
            raise _Failed("KubeRay is not installed on this cluster.", remedy)
        return "It is installed."

    def rights(self) -> str:
        needed = _RIGHTS | (_RIGHTS_WITH_KUEUE if self._api.has(KUEUE) else {})
        lacking = {
            aim: [right_to(*each) for each in rights if not self._api.may(*each)] for aim, rights in needed.items()
        }
        if missing := [f"{', '.join(rights)} ({aim})" for aim, rights in lacking.items() if rights]:
            remedy = f"Check the project's name. {self._api.how_to_get_rights()}"
            raise _Failed(f"In {self._api.namespace} you may not {'; '.join(missing)}.", remedy)
        return "You may submit, follow, pause and delete a job."

    def queue(self) -> str:
        if not self._api.has(KUEUE):
            if self._queue:
                raise _Failed("Kueue is not installed, so the job would wait in no queue.", "Leave out --queue.")
            return "Kueue is not installed, so a job starts at once."
        queues = {name_of(each): each for each in self._api.all("localqueues")}
        choice = (
            f"Give --queue with one of: {', '.join(queues)}." if queues else "Ask an administrator for a LocalQueue."
        )
        if not self._queue:
            if queues:
                raise _Failed("The project has queues, and none is its default.", choice)
            return "The project has no LocalQueue, so a job starts at once."
        if self._queue not in queues:
            raise _Failed(f"There is no LocalQueue {self._queue}.{suggest(self._queue, queues)}", choice)
        if (active := conditions_of(queues[self._queue].get("status")).get("Active", {})).get("status") == "False":
            cause = f"The LocalQueue {self._queue} is not active: {active.get('message')} ({active.get('reason')})."
            raise _Failed(cause, "Ask an administrator to start it, or give another --queue.")
        with suppress(Forbidden):
            if (name := self._cluster.priority_class) and not self._api.get("workloadpriorityclasses", name):
                raise _Failed(
                    f"There is no WorkloadPriorityClass {name}.", "Correct --priority-class, or leave it out."
                )
        with suppress(Forbidden):
            if behind := self._api.get("clusterqueues", queues[self._queue]["spec"]["clusterQueue"]):
                if lines := list(quota.shortfalls_in_a_queue(self._rayjob, behind)):
                    raise _Failed(" ".join(lines), "Ask for less, for another --queue, or for more quota.")
                return f"{self._queue} is active, and its quota could hold the job."
        return f"{self._queue} is active. Its own quota cannot be read with your rights."

    def quota(self) -> str:
        if lines := list(quota.shortfalls(self._rayjob, self._api.all("resourcequotas"))):
            raise _Failed(" ".join(lines))
        return f"The project has room for {quota.summary(self._rayjob)}."

    def manifest(self) -> str:
        for role, template in pods.templates_of(self._rayjob).items():
            try:
                with suppress(Forbidden):  # KubeRay makes the pods, so the user need not be allowed to
                    self._api.create("pods", placement.pod_of(template), is_trial=True)
                    self._are_pods_admitted = role == "submitter"
            except RaybatchError as error:
                raise _Failed(f"The {role} pod would be turned down. {error}") from None
        self._api.create("rayjobs", self._rayjob, is_trial=True)
        for secret in job_secrets.of(self._package, self._api.namespace):
            self._api.create("secrets", secret, is_trial=True)
        return f"The RayJob {'and its three kinds of pod are' if self._are_pods_admitted else 'is'} admitted."

    def nodes(self) -> str:
        if not self._are_pods_admitted:
            raise _Skipped("It needs pods that are admitted.")
        counts = []
        for role, template in pods.templates_of(self._rayjob).items():
            count, words = placement.nodes_for(self._api, template)
            if not count:
                raise _Failed(f"No node takes the {role} pod now: {words}", self._to_find_a_node(template, words))
            counts.append(f"{count} for the {role}" if role != "worker" else f"{count} for a worker")
        return f"Nodes with room: {', '.join(counts)}."

    def _to_find_a_node(self, template: Row, words: str) -> str:
        with suppress(RaybatchError):  # a project may allow only some tolerations
            if "taint" in words and not placement.nodes_for(self._api, template, tolerates_all=True)[0]:
                words = words.replace("untolerated taint", "")
            elif "taint" in words:
                unless = ", unless the queue's flavor adds one" if self._queue else ""
                return (
                    "Only a node with an untolerated taint has room. If that node is meant for you, ask an "
                    f"administrator for its taint, and add a toleration with --pod-template{unless}."
                )
        return causes.remedy_for(words) or "Ask for a smaller pod, or wait: the cluster may get or free a node."

    def secrets(self) -> str:
        own = job_secrets.names_for(self._package.submission.id)
        wanted = sorted(set(self._references()) - {("secrets", name) for name in own})
        for kind, name in wanted:
            if not self._api.get(kind, name):
                nearest = suggest(name, map(name_of, self._api.all_if_allowed(kind)))
                raise _Failed(
                    f"'{name}' is not among the project's {kind}.{nearest}", "Create it, or correct its name."
                )
        if project.uses_s3(self._package) and not self._has_own_access and project.KEY_VARIABLE not in self._variables:
            remedy = (
                "Give an S3 connection's name as --secrets. 'oc get secrets -l opendatahub.io/dashboard' lists them."
            )
            raise _Failed("The job uses S3, and its pods would have no keys.", remedy)
        return f"Found {', '.join(name for _, name in wanted)}." if wanted else "The job names none."

    def _references(self) -> Iterator[tuple[str, str]]:
        for pod in pods.templates_of(self._rayjob).values():
            yield from (("secrets", each["name"]) for each in pod["spec"].get("imagePullSecrets", ()))
            sources = list(pod["spec"].get("volumes", ()))
            for container in pods.containers_of(pod):
                sources += [
                    *container.get("envFrom", ()),
                    *(each.get("valueFrom", {}) for each in container.get("env", ())),
                ]
            for key, reference in (each for source in sources for each in source.items()):
                if key.startswith(("secret", "configMap", "persistentVolumeClaim")) and not reference.get("optional"):
                    kind = key.removesuffix("Ref").removesuffix("Key").lower() + "s"
                    yield kind, reference.get("name") or reference.get("secretName") or reference["claimName"]

    @property
    def _head(self) -> Row:
        return dict(pods.templates_of(self._rayjob)["head"]["spec"])

    @property
    def _has_own_access(self) -> bool:
        """A cloud's role may come with a service account."""
        return "serviceAccountName" in self._head and project.KEY_VARIABLE not in self._variables

    @cached_property
    def _variables(self) -> dict[str, str]:
        return store_trial.variables_of(self._api, self._head["containers"][0]) | environment(
            self._package.submission.env
        )

    def output(self) -> str:
        output, source = self._package.submission.output, next((step.input for step in self._package.steps), "")
        if not output:
            raise _Skipped("Give a job, or --output.")
        if "://" not in output and not pods.outlasts_its_pod(self._rayjob, output):
            raise _Failed(f"{output} is a path on a pod, and would be lost with it.", "Use s3://, or --volumes.")
        places = [place if place.startswith("s3://") else None for place in (output, source)]
        if not any(places) or project.KEY_VARIABLE not in self._variables:
            raise _Skipped(
                f"{output} can be tried only on the cluster." if not places[0] else "It needs the pods' keys."
            )
        where = storage.s3_endpoint(self._variables) or "Amazon S3"
        if cause := store_trial.failure_with(self._api, self._variables, *places):
            remedy = f"Check the bucket's name, and that the Secret's keys may use it at {where}."
            raise _Failed(cause, _FOR_A_PRIVATE_CA if "CERTIFICATE_VERIFY_FAILED" in cause else remedy)
        done = " and ".join(f"{verb} {place}" for verb, place in zip(("write", "list"), places, strict=True) if place)
        return f"The pods' keys and CAs can {done}, at {where}."
