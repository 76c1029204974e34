"""A locked-down project. Its methods take the steps that KubeRay, Kueue and a kubelet would, by their sources."""

import copy
import itertools
import ssl
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler

import raybatch
from tests.support.helpers import wait_for
from tests.support.kubernetes_api import KUEUE, ROLES, Objects, rules_of
from tests.support.loopback import LoopbackServer
from tests.support.s3_server import ADMIN

ROOMY = {"requests.cpu": "40", "limits.cpu": "40", "requests.memory": "200Gi", "limits.memory": "200Gi"}
ROOMY |= {"requests.nvidia.com/gpu": "8", "pods": "10"}
_LIMITS = [{"type": "Pod", "max": {"cpu": "16", "memory": "128Gi"}}]  # with no defaults, which would hide a lack
_numbers = itertools.count()


class Project:
    def __init__(self, cluster, folder):
        self.cluster, self.name, self._kubelets = cluster, f"team-{next(_numbers)}", []
        self.admin, self.user = (Objects(cluster, user, self.name) for user in ("admin", "dana"))
        self.kubeconfig = cluster.log_in(folder / "kubeconfig", "dana")
        cluster.admin.make("Namespace", self.name, labels={"pod-security.kubernetes.io/enforce": "restricted"})
        for role in ("edit", *ROLES):
            self.bind("dana", role)
        self.admin.make("LimitRange", "limits", spec={"limits": _LIMITS})
        self.admin.make("ResourceQuota", "team", spec={"hard": ROOMY})
        self.set_quota({})
        wait_for(lambda: self.admin.get("ServiceAccount", "default") and self.user.send("GET", "Workload").ok)
        self.client = raybatch.Client(namespace=self.name)

    def bind(self, user, role, kind="ClusterRole"):
        subjects, group = [{"kind": "User", "name": user}], "rbac.authorization.k8s.io"
        self.admin.make(
            "RoleBinding", f"{user}-{role}", subjects=subjects, roleRef={"apiGroup": group, "kind": kind, "name": role}
        )

    def log_in_with(self, *rules):
        """As another user, who has only these rights. Returns that user's client."""
        self.admin.make("Role", "few", rules=rules_of([*rules, ("", ["limitranges"], ["list"])]))
        self.bind("guest", "few", "Role")
        wait_for(lambda: Objects(self.cluster, "guest", self.name).send("GET", "LimitRange").ok)
        self.cluster.log_in(self.kubeconfig, "guest")
        return raybatch.Client(namespace=self.name)

    def set_quota(self, changes):
        hard = self.admin.patch("ResourceQuota", "team", spec={"hard": changes})["spec"]["hard"]
        wait_for(lambda: self.admin.get("ResourceQuota", "team")["status"].get("hard") == hard)

    def add_queue(self, name="default", **fields):
        self.admin.make("LocalQueue", name, spec={"clusterQueue": self.name}, **fields)

    def add_connection(self, s3_server, name="my-connection", has_ca=True):
        """As OpenShift AI's dashboard and operators make them. Returns the variables of a workbench that has it."""
        values = ADMIN | {"AWS_S3_ENDPOINT": s3_server.secure_host, "AWS_S3_BUCKET": "data", "AWS_DEFAULT_REGION": ""}
        self.user.make("Secret", name, labels={"opendatahub.io/dashboard": "true"}, stringData=values)
        bundles = {"ca-bundle.crt": "", "odh-ca-bundle.crt": s3_server.ca if has_ca else "\n"}
        self.admin.make("ConfigMap", "odh-trusted-ca-bundle", data=bundles)
        return values

    def rayjob(self, job):
        return self.admin.get("RayJob", job.id)

    def operate(self, job, **status):
        self.admin.patch("RayJob", job.id, status=status)

    def enqueue(self, job, *conditions):
        """Kueue suspends a job, and makes its Workload."""
        rayjob = self.admin.patch("RayJob", job.id, spec={"suspend": True})
        pod_sets = [{"name": name, "template": template} for name, template in _templates(rayjob).items()]
        labels = {f"{KUEUE}/job-uid": rayjob["metadata"]["uid"]}
        self.admin.make(
            "Workload", f"rayjob-{job.id}", labels=labels, owner=rayjob, spec={"active": True, "podSets": pod_sets}
        )
        self.set_workload(job, *conditions)

    def set_workload(self, job, *conditions):
        listed = [dict(zip(("type", "status", "reason", "message"), each, strict=True)) for each in conditions]
        self.admin.patch("Workload", f"rayjob-{job.id}", status={"conditions": listed})

    def admit(self, job, flavor=None):
        """Kueue writes its flavor's nodes and its own marks into the templates, and lets the job go."""
        self.enqueue(job, ("QuotaReserved", "True", "QuotaReserved", "Quota reserved"))
        rayjob = self.rayjob(job)
        for name, template in _templates(rayjob).items():
            template["metadata"]["labels"][f"{KUEUE}/podset"] = name
            template["metadata"].setdefault("annotations", {})[f"{KUEUE}/workload"] = f"rayjob-{job.id}"
            if flavor and name not in ("head", "submitter"):
                template["spec"]["nodeSelector"] = template["spec"].get("nodeSelector", {}) | flavor
        self.admin.patch("RayJob", job.id, spec=rayjob["spec"] | {"suspend": False})

    def start_cluster(self, job, has_conditions=True):
        """KubeRay makes the RayCluster and its pods. It reports one that is turned down in two ways."""
        rayjob = self.admin.patch("RayJob", job.id, metadata={"finalizers": ["ray.io/rayjob-finalizer"]})
        name, spec = f"{job.id}-{next(_numbers):05}", rayjob["spec"]["rayClusterSpec"]
        cluster = self.admin.make("RayCluster", name, owner=rayjob, spec=spec)
        self.operate(job, jobDeploymentStatus="Initializing", rayClusterName=name)
        [workers] = spec["workerGroupSpecs"]
        groups = [("head", spec["headGroupSpec"]), *[("worker", workers)] * workers["replicas"]]
        for index, (role, group) in enumerate(groups):
            labels = {"ray.io/cluster": name, "ray.io/node-type": role}
            reply = self.admin.try_to_make(
                "Pod", f"{name}-{role}-{index}", labels, cluster, **_pod_of(role, group, spec)
            )
            if not reply.ok:
                cause = reply.json()["message"]
                self.report(cluster, f"Failed to create {role} Pod for the cluster {self.name}/{name}, {cause}")
                failure = {"type": "ReplicaFailure", "status": "True", "message": f"FailedCreateWorkerPod\n{cause}"}
                self.admin.patch("RayCluster", name, status={"conditions": [failure] if has_conditions else []})
                break

    def start_submitter(self, job):
        """KubeRay makes a Job, whose pod the real controller makes."""
        rayjob = self.rayjob(job)
        self.admin.make("Job", job.id, owner=rayjob, spec={"template": rayjob["spec"]["submitterPodTemplate"]})
        self.operate(job, jobDeploymentStatus="Running")

    def start(self, job):
        """Returns the pods' nodes by their roles, once the real scheduler has bound them."""
        self.start_cluster(job)
        self.start_submitter(job)
        self.operate(job, jobStatus="RUNNING")
        count = 2 + self.rayjob(job)["spec"]["rayClusterSpec"]["workerGroupSpecs"][0]["replicas"]
        wait_for(lambda: sum("nodeName" in pod["spec"] for pod in self.pods(job)) == count, 60)
        return {
            role: sorted(pod["spec"]["nodeName"] for pod in self.pods(job, role))
            for role in ("head", "worker", "submitter")
        }

    def pods(self, job, role=None):
        found = self.admin.all("Pod", f"raybatch/job={job.id}")
        return [pod for pod in found if role in (None, pod["metadata"]["labels"].get("ray.io/node-type", "submitter"))]

    def set_pod(self, job, role, **status):
        self.admin.patch("Pod", self.pods(job, role)[0]["metadata"]["name"], status=status)

    def serve_log(self, text):
        """From the kubelet of the node without GPUs, which the API server asks."""

        class Kubelet(BaseHTTPRequestHandler):
            def do_GET(self):
                self.send_response(200)
                self.end_headers()
                self.wfile.write(text.encode())

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.cluster.key)
        self._kubelets.append(kubelet := LoopbackServer(Kubelet, context))
        status = {"addresses": [{"type": "InternalIP", "address": "127.0.0.1"}]}
        status["daemonEndpoints"] = {"kubeletEndpoint": {"Port": kubelet.server_port}}
        self.cluster.admin.patch("Node", "cpu", status=status)

    def report(self, about, message, **fields):
        subject = {"kind": about["kind"], "name": about["metadata"]["name"], "namespace": self.name}
        now = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
        event = {"involvedObject": subject, "type": "Warning", "message": message, "lastTimestamp": now}
        self.admin.make("Event", f"event-{next(_numbers)}", **event | fields)

    def wait_until_freed(self, job):
        """The real garbage collector tells each pod to end, and a kubelet would then remove it."""

        def end_those_told():
            for pod in (pods := self.pods(job)):
                if "deletionTimestamp" in pod["metadata"]:
                    self.admin.delete("Pod", pod["metadata"]["name"])
            return not pods

        wait_for(end_those_told, 60)

    def finalize(self, job):
        """KubeRay lets a deleted RayJob go."""
        wait_for(lambda: "foregroundDeletion" not in self.rayjob(job)["metadata"]["finalizers"], 60)
        self.admin.patch("RayJob", job.id, metadata={"finalizers": []})

    def close(self):
        for rayjob in self.admin.all("RayJob") if self.admin.send("GET", "RayJob").ok else ():
            self.admin.send("PATCH", "RayJob", rayjob["metadata"]["name"], {"metadata": {"finalizers": []}})
        for kind in ("CronJob", "Job", "Pod"):
            self.admin.delete(kind)
        for kubelet in self._kubelets:
            self.cluster.admin.patch("Node", "cpu", status={"addresses": None})
            kubelet.close()


def _templates(rayjob):
    cluster = rayjob["spec"]["rayClusterSpec"]
    groups = {"head": cluster["headGroupSpec"]} | {each["groupName"]: each for each in cluster["workerGroupSpecs"]}
    return {name: group["template"] for name, group in groups.items()} | {
        "submitter": rayjob["spec"]["submitterPodTemplate"]
    }


def _pod_of(role, group, cluster):
    """With the containers that KubeRay adds."""
    pod = copy.deepcopy(group["template"])
    ray = pod["spec"]["containers"][0]
    if role == "worker":
        waiting = {"name": "wait-gcs-ready", "image": ray["image"], "securityContext": ray.get("securityContext")}
        waiting["resources"] = {side: {"cpu": "200m", "memory": "256Mi"} for side in ("requests", "limits")}
        pod["spec"].setdefault("initContainers", []).append(waiting)
    elif cluster["enableInTreeAutoscaling"]:
        options = {key: cluster["autoscalerOptions"].get(key) for key in ("resources", "securityContext")}
        pod["spec"]["containers"].append({"name": "autoscaler", "image": ray["image"]} | options)
    return pod
