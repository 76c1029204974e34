"""Explains from pods and events why a job's cluster is not up. What the user may not read is skipped."""

import re
from collections.abc import Iterator

from raybatch.datatypes import Row
from raybatch.remote.kube import pods, project
from raybatch.remote.kube.api import KubeApi, condition_of, is_terminating, name_of

_NORMAL_WAITING_REASONS = ("ContainerCreating", "PodInitializing")
_MAX_LINES = 6
# What Kubernetes says, and what to do about it. The first that fits holds.
_REMEDIES = {
    r"exceeded quota|and the quota \S+ allows": (
        "Lower concurrency, --worker-cpus or --worker-memory, end other work in the project, or ask for more quota."
    ),
    r"ephemeral-storage unavailable in ClusterQueue": "The queue has no quota for disk. Submit with --worker-disk 0.",
    r"low on resource: ephemeral-storage|ephemeral local storage usage exceeds": (
        "Its disk filled up. Raise --worker-disk, or stream the model from S3 with load_format runai_streamer."
    ),
    r"> maximum capacity": "If no flavor could hold it, it waits for ever. Ask for less, or another --queue.",
    r"LocalQueue \S+ doesn't exist": "Delete it, and submit it with another --queue.",
    r"must specify (limits|requests)": (
        "The platform adds a container without resources. Ask for a LimitRange with defaults in this project."
    ),
    r"usage per (Container|Pod) is|ratio per (Container|Pod) is": (
        "The project's LimitRange forbids this size. Change --worker-cpus or --worker-memory or, with --pod-template, "
        "the resources of ray-head or ray-job-submitter."
    ),
    r"violates PodSecurity|security context constraint": "Take that setting out of --pod-template.",
    r"will run as root|non-numeric user": "Use an image with a numeric USER, as that of deploy/Containerfile.",
    r"ErrImagePull|ImagePullBackOff|InvalidImageName": (
        "The image cannot be pulled. Check its name; a private one needs imagePullSecrets in --pod-template."
    ),
    r"OOMKilled|low on resource: memory": (
        "It was killed for memory. Raise --worker-memory or, with --pod-template, the memory of ray-head."
    ),
    r'(secret|persistentvolumeclaim|serviceaccount) "[^"]+" not found': "Create it, or correct its name.",
    # Every cluster has tainted nodes, and a newer scheduler does not say which taints it met.
    r"nodes are available.*untolerated taint": (
        "Either the nodes that it needs have a taint, and it needs a toleration in --pod-template, or none of them "
        "fits or is free. 'raybatch check --namespace', with the job's flags, tells which."
    ),
    r"Insufficient nvidia\.com/gpu": "No node has that many GPUs free. Wait, or ask for fewer in each worker.",
    r"Insufficient ephemeral-storage": (
        "No node has that much disk free. Lower --worker-disk, or stream the model from S3 with load_format "
        "runai_streamer."
    ),
    r"didn't match Pod's node affinity/selector": "Check the selectors in --pod-template.",
    r"untolerated taint": "Add a toleration of it with --pod-template.",
}


def remedy_for(cause: str) -> str:
    """Return advice for a message from Kubernetes, or ""."""
    return next((remedy for sign, remedy in _REMEDIES.items() if re.search(sign, cause)), "")


def with_remedy(cause: str) -> str:
    return f"{cause} {remedy_for(cause)}".strip()


def pods_of(api: KubeApi, rayjob: Row) -> list[Row]:
    """Return a RayJob's pods. Those of a job from an earlier release have only KubeRay's and Kubernetes' labels."""
    selectors = [f"{pods.LABEL}={name_of(rayjob)}", f"job-name={name_of(rayjob)}"]
    selectors += [f"ray.io/cluster={cluster}"] if (cluster := _cluster_of(rayjob)) else []
    found = {name_of(pod): pod for each in selectors for pod in api.all_if_allowed("pods", labelSelector=each)}
    return list(found.values())


def problems_of(api: KubeApi, rayjob: Row, is_starting: bool) -> list[str]:
    """Return a line, with a remedy, for each problem of the job's cluster."""
    present = [pod for pod in pods_of(api, rayjob) if not is_terminating(pod) or condition_of(pod, "DisruptionTarget")]
    cluster_problems = list(_cluster_problems(api, rayjob))
    found = [line for pod in present for line in _pod_problems(pod)] + cluster_problems
    if is_starting:
        found += _event_problems(api, rayjob, present, has_cluster_cause=bool(cluster_problems))
        if not (found or present) and api.may("list", "pods"):  # or its own pods would count against it
            found += project.quota_shortfalls(rayjob, api.all_if_allowed("resourcequotas"))
    if not any("OOMKilled" in line for line in found):
        found += _earlier_oom_kills(api, rayjob)
    return list(map(with_remedy, dict.fromkeys(found)))[:_MAX_LINES]


def without_preemption(message: str) -> str:
    """Return a scheduler's message without its ending, which says that preemption would not help."""
    return re.split(r"\s+(?:no new claims to deallocate|preemption:)", message)[0]


def _cluster_of(rayjob: Row) -> str | None:
    return rayjob.get("status", {}).get("rayClusterName")  # type: ignore[no-any-return]


def _role_of(pod: Row) -> str:
    labels = pod["metadata"].get("labels", {})
    return str(labels.get("ray.io/node-type", "submitter" if "job-name" in labels else "job's"))


def _pod_problems(pod: Row) -> Iterator[str]:
    """Yield the problems in a pod's status."""
    status = pod.get("status", {})
    whose = f"A {_role_of(pod)} pod"
    if scheduled := condition_of(pod, "PodScheduled", False):
        yield _line(f"{whose} has no node", without_preemption(scheduled.get("message") or scheduled["reason"]))
    if stopped := condition_of(pod, "DisruptionTarget") or (status.get("reason") and status):
        yield _line(f"{whose} was stopped", stopped.get("reason"), stopped.get("message"))
    for container in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        waiting = container.get("state", {}).get("waiting")
        if waiting and waiting.get("reason") not in _NORMAL_WAITING_REASONS:
            yield _line(f"{whose} cannot start", waiting.get("reason"), waiting.get("message"))
        for ended in (container.get(when, {}).get("terminated") for when in ("state", "lastState")):
            if ended and ended.get("reason") == "OOMKilled":
                yield _line(f"{whose} has ended", "OOMKilled")
            elif ended and ended.get("exitCode") and _role_of(pod) != "submitter":  # which ends as the job does
                yield _line(f"{whose} has ended", f"{container['name']} gave the exit status {ended['exitCode']}")


def _cluster_problems(api: KubeApi, rayjob: Row) -> Iterator[str]:
    """Yield the RayCluster's failure to make a pod. An older KubeRay does not copy it to a starting RayJob."""
    cluster = api.get_if_allowed("rayclusters", name) if (name := _cluster_of(rayjob)) else {}
    status = cluster.get("status") or rayjob.get("status", {}).get("rayClusterStatus")
    if failure := condition_of({"status": status}, "ReplicaFailure"):
        yield _line("KubeRay cannot make a pod", failure.get("message"))


def _event_problems(api: KubeApi, rayjob: Row, present: list[Row], has_cluster_cause: bool) -> Iterator[str]:
    """Yield the problems that warning events report.

    An event outlives its cause, so only the latest about each thing that is still awaited counts.
    """
    name = name_of(rayjob)
    roles = list(map(_role_of, present))
    expected = 1 + pods.workers_of(rayjob)["replicas"]
    awaited = {("Pod", name_of(pod)): f"A {_role_of(pod)} pod waits" for pod in present if _is_silently_pending(pod)}
    if "submitter" not in roles:
        awaited["Job", name] = "The submitter pod cannot be made"
    if len(roles) - roles.count("submitter") < expected and not has_cluster_cause:
        awaited["RayCluster", _cluster_of(rayjob) or ""] = "KubeRay cannot make a pod"
    if not present:
        awaited["RayJob", name] = "The RayJob cannot start"
    latest = {}
    for event in sorted(api.all_if_allowed("events", fieldSelector="type=Warning"), key=_time_of):
        about = event["involvedObject"]
        is_over = event.get("reason") == "FailedScheduling" or _time_of(event) < _start_of(rayjob)
        if (key := (about.get("kind"), about.get("name"))) in awaited and not is_over:
            latest[key] = _line(awaited[key], event.get("message"))
    yield from latest.values()


def _earlier_oom_kills(api: KubeApi, rayjob: Row) -> Iterator[str]:
    """Yield a line for each of the job's pods that was killed for memory and is gone.

    KubeRay deletes such a pod at once. Only its event about that, on any of the job's clusters, keeps the cause.
    """
    for event in api.all_if_allowed("events", fieldSelector="involvedObject.kind=RayCluster"):
        killed = re.match(r"Deleted (\w+) Pod.*OOMKilled", event.get("message", ""))
        is_ours = event["involvedObject"]["name"].startswith(name_of(rayjob))
        if killed and is_ours and _time_of(event) >= rayjob["metadata"]["creationTimestamp"]:
            yield _line(f"A {killed[1]} pod has ended earlier", "OOMKilled")


def _is_silently_pending(pod: Row) -> bool:
    return pod.get("status", {}).get("phase") == "Pending" and "nodeName" in pod["spec"] and not any(_pod_problems(pod))


def _start_of(rayjob: Row) -> str:
    return str(rayjob.get("status", {}).get("startTime") or rayjob["metadata"]["creationTimestamp"])


def _time_of(event: Row) -> str:
    return str(event.get("lastTimestamp") or event["metadata"]["creationTimestamp"])


def _line(start: str, *parts: str | None) -> str:
    # Each try at a pod has a name of its own, which would make one cause look like many.
    text = re.sub(r'pods "[^"]*" is forbidden: ', "", ": ".join(filter(None, parts)))
    return f"{start}: {' '.join(text.split())[:600].rstrip('.')}."
