"""`raybatch check --namespace`: tries what a first submission needs, without taking a GPU."""

import copy
import html
import math
import re
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

import tenacity

from raybatch import storage
from raybatch.datatypes import Row
from raybatch.errors import RaybatchError, Refused, suggest
from raybatch.remote.kube import manifest, pods, project, rayjobs, s3_probe
from raybatch.remote.kube.api import KUEUE, RAY, Forbidden, KubeApi, NotFound, condition_of, name_of, right_to
from raybatch.remote.kube.diagnostics import remedy_for, without_preemption
from raybatch.remote.kube.project import KEY_VARIABLE, secret_values
from raybatch.remote.options import ClusterSpec
from raybatch.remote.submission import Package, environment_values
from raybatch.runtime.credentials import scrub
from raybatch.sizing.hardware import WorkerNeeds, format_quantity


@dataclass
class ProjectCheckResult:
    """The outcome of one check of a project."""

    name: str
    outcome: str  # passed, warning, failed or skipped
    detail: str
    remedy: str | None = None


@dataclass(repr=False)
class ProjectReport:
    """The outcomes of a project's checks. It holds no secret, so that it can be sent to an administrator."""

    namespace: str
    steps: list[ProjectCheckResult] = field(default_factory=list)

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


class CheckFailed(Exception):
    """A check has found what would stop the job."""

    outcome = "failed"

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause)
        self.remedy = remedy


class CheckWarning(CheckFailed):
    """A check has found what may stop or delay the job."""

    outcome = "warning"


class CheckSkipped(CheckFailed):
    """A check could not be made."""

    outcome = "skipped"


def run_check(name: str, step: Callable[[], str]) -> ProjectCheckResult:
    """Run one check, which returns what it saw or raises, and return its finding."""
    try:
        return ProjectCheckResult(name, "passed", step())
    except Forbidden as error:  # the step on rights has named those that a job needs
        return ProjectCheckResult(name, "skipped", str(error))
    except CheckFailed as error:
        return ProjectCheckResult(
            name, error.outcome, scrub(str(error)), error.remedy or remedy_for(str(error)) or None
        )
    except RaybatchError as error:
        return ProjectCheckResult(name, "failed", scrub(str(error)), remedy_for(str(error)) or None)


_FOR_A_PRIVATE_CA = f"Ask for the store's CA to be added to the ConfigMap {pods.CA_CONFIG_MAPS[-1]}."
_FOR_KEYS = "Give an S3 connection's name as --secrets. 'oc get secrets -l opendatahub.io/dashboard' lists them."


def check_secrets(api: KubeApi, package: Package, rayjob: Row) -> str:
    """Check that the Secrets, ConfigMaps and claims of the pods exist, and that a job on S3 has keys."""
    own = {("secrets", name) for name in manifest.secret_names(package.submission.id)}
    wanted = sorted({each for pod in pods.templates_of(rayjob).values() for each in _references_of(pod)} - own)
    for kind, name in wanted:
        if not api.get(kind, name):
            nearest = suggest(name, map(name_of, api.all_if_allowed(kind)))
            raise CheckFailed(
                f"'{name}' is not among the project's {kind}.{nearest}", "Create it, or correct its name."
            )
    lacks_keys = project.s3_urls(package) and KEY_VARIABLE not in _heads_variables(api, package, rayjob)
    if lacks_keys and not project.has_iam_role(api, rayjob):
        raise CheckFailed("The job uses S3, and its pods would have no keys.", _FOR_KEYS)
    return f"Found {', '.join(name for _, name in wanted)}." if wanted else "The job names none."


def check_storage(api: KubeApi, package: Package, rayjob: Row) -> str:
    """Check that the output outlasts its pod, and that the pods' keys can use the job's URLs on S3."""
    output = package.submission.output
    urls = project.s3_urls(package)
    if output and "://" not in output and not pods.is_on_persistent_volume(rayjob, output):
        raise CheckFailed(f"{output} is a path on a pod, and would be lost with it.", "Use s3://, or --volumes.")
    if not urls:
        raise CheckSkipped(f"{output} can be tried only on the cluster." if output else "Give a job, or --output.")
    variables = _heads_variables(api, package, rayjob)
    if KEY_VARIABLE not in variables:
        raise CheckSkipped("It needs the pods' keys.")
    where = storage.s3_endpoint(variables) or "Amazon S3"
    if cause := s3_probe.failure_with(api, variables, urls):
        remedy = f"Check the name, and that the Secret's keys may use it at {where}."
        raise CheckFailed(cause, _FOR_A_PRIVATE_CA if "CERTIFICATE_VERIFY_FAILED" in cause else remedy)
    fields = ", ".join(dict.fromkeys(field for field, _ in urls))
    return f"The pods' keys and CAs serve the job's {fields}, at {where}."


def _references_of(pod: Row) -> Iterator[tuple[str, str]]:
    """Yield the kind and name of each Secret, ConfigMap and volume claim that a pod requires."""
    yield from (("secrets", each["name"]) for each in pod["spec"].get("imagePullSecrets", ()))
    sources = list(pod["spec"].get("volumes", ()))
    for container in pods.containers_of(pod):
        sources += container.get("envFrom", ())
        sources += [each.get("valueFrom", {}) for each in container.get("env", ())]
    for key, reference in (each for source in sources for each in source.items()):
        if key.startswith(("secret", "configMap", "persistentVolumeClaim")) and not reference.get("optional"):
            kind = key.removesuffix("Ref").removesuffix("Key").lower() + "s"
            yield kind, reference.get("name") or reference.get("secretName") or reference.get("claimName", "")


def _heads_variables(api: KubeApi, package: Package, rayjob: Row) -> dict[str, str]:
    ray = pods.head_of(rayjob)["containers"][0]
    return _variables_of(api, ray) | environment_values(package.submission.env)


def _variables_of(api: KubeApi, container: Row) -> dict[str, str]:
    """Return a container's environment variables, as far as their Secrets and ConfigMaps exist."""

    def values(reference: Row, is_secret: bool) -> dict[str, str]:
        found = api.get("secrets" if is_secret else "configmaps", reference["name"]) or {}
        return secret_values(found) if is_secret else dict(found.get("data", {}))

    variables: dict[str, str] = {}
    for source in container.get("envFrom", ()):
        given = values(source.get("secretRef") or source["configMapRef"], "secretRef" in source)
        variables |= {source.get("prefix", "") + name: value for name, value in given.items()}
    for each in container.get("env", ()):
        source = each.get("valueFrom", {})
        if reference := source.get("secretKeyRef") or source.get("configMapKeyRef"):
            variables[each["name"]] = values(reference, "secretKeyRef" in source).get(reference["key"], "")
        elif "value" in each:
            variables[each["name"]] = each["value"]
    return variables


_SCHEDULER_SECONDS = 30
# The scheduler tests affinity to other pods last, so the nodes that fail at that have passed everything else.
_PASSED_ALL_ELSE = re.compile(r"(\d+) node\(s\) didn't match pod affinity rules")
_ONLY_BUSY = "No preemption victims found"  # said of a node that would hold the pod if it were empty
_INIT_CONTAINER_RESOURCES = {"cpu": "200m", "memory": "256Mi"}


class _Verdict(NamedTuple):
    """The scheduler's answer about a pod: how many nodes would take it, and its message."""

    nodes: int
    message: str
    has_busy_nodes: bool


def pod_of(role: str, template: Row) -> Row:
    """Return a pod as KubeRay would make it, but without the job's labels, so that nothing takes it for the job's."""
    spec = copy.deepcopy(template["spec"])
    if role == "worker":
        like_rays = {key: spec["containers"][0].get(key) for key in ("image", "securityContext")}
        resources = dict.fromkeys(("requests", "limits"), _INIT_CONTAINER_RESOURCES)
        spec.setdefault("initContainers", []).append(like_rays | {"name": "wait-gcs-ready", "resources": resources})
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"generateName": "raybatch-check-"}, "spec": spec}


def check_nodes(api: KubeApi, rayjob: Row, is_queued: bool) -> str:
    """Check that some node has room for each kind of pod, and that all workers can be placed."""
    made = {role: pod_of(role, template) for role, template in pods.templates_of(rayjob).items()}
    counts = {role: _nodes_for(api, role, pod, is_queued) for role, pod in made.items()}
    workers = pods.workers_of(rayjob)["replicas"]
    if not _can_share(api, made["worker"], workers, counts["worker"]):
        raise CheckWarning(
            f"{counts['worker']} node(s) have room for a worker, and may not have the GPUs for all {workers}.",
            "KubeRay starts a job once all its workers are placed. Lower concurrency, and give max_concurrency.",
        )
    return f"Nodes with room: {', '.join(f'{count} for a {role}' for role, count in counts.items())}."


def _nodes_for(api: KubeApi, role: str, pod: Row, is_queued: bool) -> int:
    """Return how many nodes would take a pod. If none would, raise with the reason and a remedy."""
    verdict = _ask_scheduler(api, pod)
    if verdict.nodes:
        return verdict.nodes
    remedy = remedy_for(verdict.message.replace("untolerated taint", "")) or "Ask for a smaller pod, or wait."
    with suppress(Refused):  # a project may allow only some tolerations
        if _ask_scheduler(api, pod | {"spec": pod["spec"] | {"tolerations": [{"operator": "Exists"}]}}).nodes:
            unless = ", unless the queue's flavor adds one" if is_queued else ""
            remedy = "Only a node with an untolerated taint has room. If that node is meant for you, ask an "
            remedy += f"administrator for its taint, and add a toleration with --pod-template{unless}."
    if verdict.has_busy_nodes:
        raise CheckWarning(f"The {role} pod would wait for a node that is busy: {verdict.message}", remedy)
    raise CheckFailed(f"No node takes the {role} pod: {verdict.message}", remedy)


def _can_share(api: KubeApi, worker: Row, workers: int, nodes: int) -> bool:
    """Return whether that many nodes have the GPUs for all the workers."""
    each = math.ceil(workers / nodes)
    pod = copy.deepcopy(worker)
    resources = pod["spec"]["containers"][0]["resources"]
    if each == 1 or pods.GPU not in resources["limits"]:
        return True
    gpus = {pods.GPU: each * int(resources["limits"][pods.GPU])}
    resources.update({side: resources.get(side, {}) | gpus for side in ("requests", "limits")})
    with suppress(Refused):  # by the quota, which has a step of its own
        return _ask_scheduler(api, pod).nodes * each >= workers
    return True


def _ask_scheduler(api: KubeApi, wanted: Row) -> _Verdict:
    """Create a probe pod, read the scheduler's verdict on it, and delete it.

    The pod has an affinity to one that does not exist, so it is never bound.
    """
    pod = copy.deepcopy(wanted)
    nobody = {"matchLabels": {"raybatch/nobody": uuid.uuid4().hex}}
    beside = [{"labelSelector": nobody, "topologyKey": "raybatch/nowhere"}]
    pod["spec"].setdefault("affinity", {})["podAffinity"] = {"requiredDuringSchedulingIgnoredDuringExecution": beside}
    admitted = api.create("pods", pod, is_dry_run=True)["spec"]
    if admitted.get("schedulingGates") or admitted.get("nodeName"):  # Kueue would reserve quota for it
        raise CheckSkipped("A single pod does not go straight to the scheduler here.")
    retrying = partial(
        tenacity.Retrying, wait=tenacity.wait_fixed(0.2), stop=tenacity.stop_after_delay(_SCHEDULER_SECONDS)
    )
    name = name_of(api.create("pods", pod))
    try:
        message = retrying(retry=tenacity.retry_if_result(lambda message: not message))(_scheduler_message, api, name)
    except tenacity.RetryError:
        raise CheckSkipped(f"The scheduler said nothing in {_SCHEDULER_SECONDS} s.") from None
    finally:
        api.delete("pods", name, gracePeriodSeconds=0)
    with suppress(tenacity.RetryError):  # a quota counts a deleted pod for a moment longer
        retrying(retry=tenacity.retry_if_exception_type(Refused))(api.create, "pods", pod, is_dry_run=True)
    passed = _PASSED_ALL_ELSE.search(without_preemption(message))
    return _Verdict(int(passed[1]) if passed else 0, without_preemption(message), _ONLY_BUSY in message)


def _scheduler_message(api: KubeApi, name: str) -> str:
    verdict = condition_of(api.get("pods", name) or {}, "PodScheduled", False) or {}
    return str(verdict.get("message", ""))


_RIGHTS = {
    "to submit": [("create", "rayjobs"), ("create", "secrets")],
    "to follow a job": [("get", "rayjobs"), ("list", "rayjobs")],
    "to stop a job": [("patch", "rayjobs"), ("delete", "rayjobs")],
    "to read its log, and say why it waits": [("list", "pods"), ("get", "pods/log"), ("list", "events")],
}
_RIGHTS_WITH_KUEUE = {
    "to see its queue": [("list", "localqueues"), ("list", "workloads")],
    "to pause a job in a queue": rayjobs.RIGHTS_TO_SAVE,
}


def check_project(api: KubeApi, package: Package, cluster: ClusterSpec) -> ProjectReport:
    """Run every check of a project, and return the report. After a failed login, the others are left out."""
    checks = _Checks(api, package, cluster)
    report = ProjectReport(api.namespace)
    report.steps.append(run_check("login", checks.login))
    if not report.exit_status:
        named = {"KubeRay": checks.kuberay, "rights": checks.rights, "size": checks.size, "queue": checks.queue}
        named |= {"quota": checks.quota, "manifest": checks.manifest, "nodes": checks.nodes}
        named |= {"Secrets": checks.secrets, "output": checks.output}
        report.steps += [run_check(*each) for each in named.items()]
    return report


class _Checks:
    """The checks of a project, one to a method. Each returns what it saw, or raises CheckFailed."""

    def __init__(self, api: KubeApi, package: Package, cluster: ClusterSpec) -> None:
        self._api = api
        self._package = package
        self._cluster = cluster
        self._are_pods_admitted = False

    @cached_property
    def _needs(self) -> WorkerNeeds:
        return project.worker_needs(self._package, self._cluster)

    @cached_property
    def _rayjob(self) -> Row:
        return project.fitted_rayjob(self._api, self._package, self._cluster, self._needs)

    @property
    def _queue(self) -> str | None:
        return self._rayjob["metadata"]["labels"].get(manifest.QUEUE_LABEL)  # type: ignore[no-any-return]

    def login(self) -> str:
        user = "A user"
        with suppress(NotFound):  # before Kubernetes 1.28
            user = self._api.create("selfsubjectreviews", {})["status"]["userInfo"]["username"]
        return f"{user}, at {self._api.login.settings.host}."

    def kuberay(self) -> str:
        if not self._api.has(RAY):
            remedy = "Ask an administrator to install it: in OpenShift AI, it is the component ray."
            raise CheckFailed("KubeRay is not installed on this cluster.", remedy)
        return "It is installed."

    def rights(self) -> str:
        needed = _RIGHTS | (_RIGHTS_WITH_KUEUE if self._api.has(KUEUE) else {})
        lacking = {
            aim: [right_to(*each) for each in rights if not self._api.may(*each)] for aim, rights in needed.items()
        }
        if missing := [f"{', '.join(rights)} ({aim})" for aim, rights in lacking.items() if rights]:
            remedy = f"Check the project's name. {self._api.how_to_get_rights()}"
            raise CheckFailed(f"In {self._api.namespace} you may not {'; '.join(missing)}.", remedy)
        return "You may submit, follow, pause and delete a job."

    def size(self) -> str:
        if lines := project.worker_size_warnings(self._rayjob, self._cluster, self._needs):
            raise CheckWarning(" ".join(lines))
        amounts = [
            f"{format_quantity(name, amount)} {name}" for name, amount in project.worker_resources(self._rayjob).items()
        ]
        return f"A worker has what it needs: {', '.join(amounts)}."

    def queue(self) -> str:
        """Check that the job's Kueue queue exists, is active, and has the quota for it."""
        if not self._api.has(KUEUE):
            if self._queue:
                raise CheckFailed("Kueue is not installed, so the job would wait in no queue.", "Leave out --queue.")
            return "Kueue is not installed, so a job starts at once."
        queues = {name_of(each): each for each in self._api.all("localqueues")}
        choice = (
            f"Give --queue with one of: {', '.join(queues)}." if queues else "Ask an administrator for a LocalQueue."
        )
        if not self._queue:
            if queues:
                raise CheckFailed("The project has queues, and none is its default.", choice)
            return "The project has no LocalQueue, so a job starts at once."
        if self._queue not in queues:
            raise CheckFailed(f"There is no LocalQueue {self._queue}.{suggest(self._queue, queues)}", choice)
        if active := condition_of(queues[self._queue], "Active", False):
            cause = f"The LocalQueue {self._queue} is not active: {active.get('message')} ({active.get('reason')})."
            raise CheckFailed(cause, "Ask an administrator to start it, or give another --queue.")
        with suppress(Forbidden):
            if (name := self._cluster.priority_class) and not self._api.get("workloadpriorityclasses", name):
                raise CheckFailed(
                    f"There is no WorkloadPriorityClass {name}.", "Correct --priority-class, or leave it out."
                )
        if not (behind := self._api.get_if_allowed("clusterqueues", queues[self._queue]["spec"]["clusterQueue"])):
            return f"{self._queue} is active. Its own quota cannot be read with your rights."
        if lines := list(project.queue_shortfalls(self._rayjob, behind)):
            raise CheckFailed(" ".join(lines), "Ask for less, for another --queue, or for more quota.")
        return f"{self._queue} is active, and its quota could hold the job."

    def quota(self) -> str:
        if lines := list(project.quota_shortfalls(self._rayjob, self._api.all("resourcequotas"))):
            raise CheckFailed(" ".join(lines))
        return f"The project has room for {project.requests_summary(self._rayjob)}."

    def manifest(self) -> str:
        """Check by dry runs that the cluster would admit the RayJob, its pods and its Secrets."""
        for role, template in pods.templates_of(self._rayjob).items():
            try:
                with suppress(Forbidden):  # KubeRay makes the pods, so the user need not be allowed to
                    self._api.create("pods", pod_of(role, template), is_dry_run=True)
                    self._are_pods_admitted = role == "submitter"
            except RaybatchError as error:
                raise CheckFailed(f"The {role} pod would be turned down. {error}") from None
        self._api.create("rayjobs", self._rayjob, is_dry_run=True)
        for secret in manifest.secrets_of(self._package, self._api.namespace):
            self._api.create("secrets", secret, is_dry_run=True)
        return f"The RayJob {'and its three kinds of pod are' if self._are_pods_admitted else 'is'} admitted."

    def nodes(self) -> str:
        if not self._are_pods_admitted:
            raise CheckSkipped("It needs pods that are admitted.")
        return check_nodes(self._api, self._rayjob, is_queued=bool(self._queue))

    def secrets(self) -> str:
        return check_secrets(self._api, self._package, self._rayjob)

    def output(self) -> str:
        return check_storage(self._api, self._package, self._rayjob)
