"""A real Kubernetes control plane on loopback. Its nodes are only objects, and no operator runs."""

import json
import os
import subprocess

import psutil
import requests
import trustme

from tests.support.helpers import FRUGAL_GO, SERVERS, free_port, kill_tree, wait_for

KUEUE = "kueue.x-k8s.io"
# Each user's token is its name, with this before it.
TOKEN = "sha256~"
USERS = ("admin", "dana", "guest")
GPU_TAINT = {"key": "nvidia.com/gpu", "value": "true", "effect": "NoSchedule"}
TEAM_TAINT = {"key": "dedicated", "value": "research", "effect": "NoSchedule"}
# Each with its labels, its taints and its GPUs. The last is the only one with 8.
NODES = {
    "control": ({}, [{"key": "node-role.kubernetes.io/master", "effect": "NoSchedule"}], 0),
    "cpu": ({}, [], 0),
    "l4-a": ({"nvidia.com/gpu.product": "L4"}, [GPU_TAINT], 4),
    "l4-b": ({"nvidia.com/gpu.product": "L4"}, [GPU_TAINT], 4),
    "h100": ({"nvidia.com/gpu.product": "H100"}, [GPU_TAINT, TEAM_TAINT], 8),
}
_READ = ["get", "list", "watch"]
_WRITE = [*_READ, "create", "delete", "patch", "update"]
# What KubeRay and Kueue publish for users: a group, its resources and their verbs.
ROLES = {
    "rayjob-editor-role": [("ray.io", ["rayjobs"], _WRITE), ("ray.io", ["rayjobs/status"], ["get"])],
    "kueue-batch-user-role": [
        ("ray.io", ["rayjobs", "rayclusters"], _WRITE),
        (KUEUE, ["localqueues", "workloads"], _READ),
    ],
}
_API_VERSIONS = dict.fromkeys(("RayJob", "RayCluster"), "ray.io/v1") | dict.fromkeys(("Job", "CronJob"), "batch/v1")
_API_VERSIONS |= dict.fromkeys(("Workload", "LocalQueue", "ClusterQueue"), f"{KUEUE}/v1beta2")
_API_VERSIONS |= dict.fromkeys(
    ("ClusterRole", "ClusterRoleBinding", "Role", "RoleBinding"), "rbac.authorization.k8s.io/v1"
)
_API_VERSIONS |= {"CustomResourceDefinition": "apiextensions.k8s.io/v1", "NetworkPolicy": "networking.k8s.io/v1"}
_API_VERSIONS |= dict.fromkeys(
    ("ValidatingAdmissionPolicy", "ValidatingAdmissionPolicyBinding"), "admissionregistration.k8s.io/v1"
)
_CONTROLLERS = "garbagecollector,resourcequota,serviceaccount,job,cronjob,clusterrole-aggregation"


def _record(**fields):
    def schema(kind):
        return {"type": kind} if isinstance(kind, str) else kind

    return {"type": "object", "properties": {name: schema(kind) for name, kind in fields.items()}}


_ANYTHING = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
_TEXTS = {"type": "object", "additionalProperties": {"type": "string"}}
_GROUP = {"rayStartParams": _TEXTS, "template": _ANYTHING}
_COUNTS = dict.fromkeys(("replicas", "minReplicas", "maxReplicas"), "integer")
# The fields of KubeRay's CRD that a manifest may use, with their types there. The tests check pod templates as Pods.
_RAYJOB = _record(
    **dict.fromkeys(("entrypoint", "runtimeEnvYAML"), "string"),
    **dict.fromkeys(("entrypointNumCpus", "entrypointNumGpus"), "number"),
    **dict.fromkeys(("backoffLimit", "ttlSecondsAfterFinished"), "integer"),
    **dict.fromkeys(("shutdownAfterJobFinishes", "suspend"), "boolean"),
    submitterPodTemplate=_ANYTHING,
    rayClusterSpec=_record(
        rayVersion="string",
        enableInTreeAutoscaling="boolean",
        autoscalerOptions=_record(
            upscalingMode="string", idleTimeoutSeconds="integer", resources=_ANYTHING, securityContext=_ANYTHING
        ),
        headGroupSpec=_record(serviceType="string", enableIngress="boolean", **_GROUP),
        workerGroupSpecs={"type": "array", "items": _record(groupName="string", **_COUNTS, **_GROUP)},
    ),
)


class Objects:
    """One user's view of a namespace or, without one, of the cluster."""

    def __init__(self, cluster, user, namespace=None):
        self._cluster, self._user, self.namespace = cluster, user, namespace

    def send(self, method, kind, name="", body=None, patch="merge-patch", **query):
        version, plural = (
            _API_VERSIONS.get(kind, "v1"),
            kind.lower().removesuffix("y") + ("ies" if kind[-1] == "y" else "s"),
        )
        steps = ["api" if version == "v1" else "apis", version, self.namespace and f"namespaces/{self.namespace}"]
        headers = {"Authorization": f"Bearer {TOKEN}{self._user}"}
        headers |= {"Content-Type": f"application/{patch}+json"} if method == "PATCH" else {}
        url = "/".join(filter(None, [self._cluster.url, *steps, plural, name]))
        return requests.request(method, url, json=body, params=query, headers=headers, verify=self._cluster.ca_cert)

    def _checked(self, *arguments, **query):
        reply = self.send(*arguments, **query)
        assert reply.ok, reply.text
        return reply.json()

    def try_to_make(self, kind, name, labels=None, owner=None, **fields):
        metadata = fields.get("metadata", {}) | {"name": name}
        metadata["labels"] = metadata.get("labels", {}) | (labels or {})
        if owner:
            reference = {"apiVersion": _API_VERSIONS[owner["kind"]], "kind": owner["kind"], "blockOwnerDeletion": True}
            metadata["ownerReferences"] = [reference | {key: owner["metadata"][key] for key in ("name", "uid")}]
        body = {"apiVersion": _API_VERSIONS.get(kind, "v1"), "kind": kind} | fields | {"metadata": metadata}
        return self.send("POST", kind, body=body, fieldValidation="Strict")

    def make(self, kind, name, **fields):
        reply = self.try_to_make(kind, name, **fields)
        assert reply.ok, reply.text
        return reply.json()

    def apply(self, thing, **query):
        return self._checked("POST", thing["kind"], "", thing, fieldValidation="Strict", **query)

    def get(self, kind, name):
        reply = self.send("GET", kind, name)
        assert reply.ok or reply.status_code == 404, reply.text
        return reply.json() if reply.ok else None

    def all(self, kind, labels=""):
        return self._checked("GET", kind, labelSelector=labels)["items"]

    def patch(self, kind, name, **changes):
        return self._checked("PATCH", kind, f"{name}/status" if "status" in changes else name, changes)

    def merge(self, kind, name, changes):
        """What a strategic merge would give."""
        return self._checked("PATCH", kind, name, changes, "strategic-merge-patch", dryRun="All")

    def delete(self, kind, name=""):
        self.send("DELETE", kind, name, {"gracePeriodSeconds": 0, "propagationPolicy": "Background"})


class KubernetesApi:
    def __init__(self, folder):
        self._folder, self._processes = folder, []
        authority, port, store = trustme.CA(), free_port(), f"http://127.0.0.1:{free_port()}"
        self.url, self.ca_cert, self.key = f"https://127.0.0.1:{port}", str(folder / "ca.pem"), folder / "key.pem"
        authority.cert_pem.write_to_path(self.ca_cert)
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(self.key)
        lines = [f"{TOKEN}{user},{user},{user},{'system:masters' if user == 'admin' else 'people'}" for user in USERS]
        (folder / "tokens").write_text("\n".join(lines))
        etcd = {"data-dir": folder / "etcd", "listen-client-urls": store, "advertise-client-urls": store}
        etcd |= {"listen-peer-urls": f"http://127.0.0.1:{free_port()}", "unsafe-no-fsync": "true"}
        server = {"etcd-servers": store, "secure-port": port, "token-auth-file": folder / "tokens", "cert-dir": folder}
        server |= dict.fromkeys(("bind-address", "advertise-address"), "127.0.0.1")
        server |= dict.fromkeys(("tls-cert-file", "tls-private-key-file"), self.key)
        server |= dict.fromkeys(("service-account-key-file", "service-account-signing-key-file"), self.key)
        server |= {"service-account-issuer": "https://127.0.0.1", "endpoint-reconciler-type": "none"}
        server |= {"authorization-mode": "RBAC", "disable-admission-plugins": "TaintNodesByCondition"}
        server |= {"enable-admission-plugins": "OwnerReferencesPermissionEnforcement"}  # as OpenShift has it
        self.admin = Objects(self, "admin")
        try:
            self._start("etcd", etcd)
            self._start("kube-apiserver", server)
            wait_for(lambda: _works(self.admin.get, "ClusterRole", "edit"))
            self._furnish()
            shared = {"kubeconfig": self.log_in(folder / "admin", "admin"), "leader-elect": "false", "secure-port": 0}
            self._start("kube-controller-manager", shared | {"controllers": _CONTROLLERS})
            self._start("kube-scheduler", shared)
            wait_for(lambda: "secrets" in str(self.admin.get("ClusterRole", "edit")))
        except BaseException:
            self.close()
            raise

    def _start(self, name, flags):
        with (self._folder / f"{name}.log").open("w") as log:
            words = [str(SERVERS / name), *(f"--{flag}={value}" for flag, value in flags.items())]
            self._processes.append(
                psutil.Popen(words, stdout=log, stderr=subprocess.STDOUT, env=os.environ | FRUGAL_GO)
            )

    def _furnish(self):
        """Before the controllers start, which look for new kinds of object only twice a minute."""
        for kind in ("RayJob", "RayCluster", "Workload", "LocalQueue", "ClusterQueue"):
            (group, version), plural = _API_VERSIONS[kind].split("/"), f"{kind.lower()}s"
            served = {"name": version, "served": True, "storage": True, "subresources": {"status": {}}}
            schema = _record(spec=_RAYJOB if kind == "RayJob" else _ANYTHING, status=_ANYTHING)
            spec = {"group": group, "scope": "Cluster" if kind == "ClusterQueue" else "Namespaced"}
            spec |= {
                "names": {"kind": kind, "plural": plural},
                "versions": [served | {"schema": {"openAPIV3Schema": schema}}],
            }
            self.admin.make("CustomResourceDefinition", f"{plural}.{group}", spec=spec)
        for kind in ("RayJob", "RayCluster", "Workload", "LocalQueue", "ClusterQueue"):
            wait_for(lambda kind=kind: self.admin.send("GET", kind).ok)
        for name, rules in ROLES.items():
            self.admin.make("ClusterRole", name, rules=rules_of(rules))
        for name, (labels, taints, gpus) in NODES.items():
            room = {"cpu": "64", "memory": "512Gi", "ephemeral-storage": "400Gi", "pods": "100"}
            room |= {"nvidia.com/gpu": str(gpus)} if gpus else {}
            self.admin.make("Node", name, labels=labels, spec={"taints": taints}, status={"capacity": room})

    def log_in(self, kubeconfig, user):
        return write_kubeconfig(kubeconfig, self.url, TOKEN + user, self.ca_cert)

    def close(self):
        for process in reversed(self._processes):
            kill_tree(process)


def write_kubeconfig(path, server, token, ca_cert=None):
    """As 'oc login' would."""
    where = {"server": server} | ({"certificate-authority": ca_cert} if ca_cert else {})
    settings = {"clusters": [{"name": "c", "cluster": where}], "users": [{"name": "u", "user": {"token": token}}]}
    settings |= {"contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}], "current-context": "x"}
    path.write_text(json.dumps(settings))
    return path


def rules_of(rules):
    return [{"apiGroups": [group], "resources": kinds, "verbs": verbs} for group, kinds, verbs in rules]


def _works(call, *arguments):
    try:
        return call(*arguments)
    except Exception:
        return False
