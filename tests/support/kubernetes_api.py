"""A real Kubernetes API server on loopback, with no operator, scheduler or nodes."""

import json
import subprocess

import psutil
import trustme
from kubernetes import client, config

from tests.support.helpers import SERVERS, free_port, kill_tree, wait_for

TOKEN = "a-token-for-tests"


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
        autoscalerOptions=_record(upscalingMode="string", idleTimeoutSeconds="integer", resources=_ANYTHING),
        headGroupSpec=_record(serviceType="string", enableIngress="boolean", **_GROUP),
        workerGroupSpecs={"type": "array", "items": _record(groupName="string", **_COUNTS, **_GROUP)},
    ),
)


class KubernetesApi:
    def __init__(self, folder):
        authority, port, store = trustme.CA(), free_port(), f"http://127.0.0.1:{free_port()}"
        authority.cert_pem.write_to_path(folder / "ca.pem")
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(key := folder / "key.pem")
        (folder / "tokens").write_text(f'{TOKEN},tester,1,"system:masters"\n')
        etcd = {"data-dir": folder / "etcd", "listen-client-urls": store, "advertise-client-urls": store}
        etcd["listen-peer-urls"] = f"http://127.0.0.1:{free_port()}"
        server = {"etcd-servers": store, "secure-port": port, "token-auth-file": folder / "tokens", "cert-dir": folder}
        server |= dict.fromkeys(("bind-address", "advertise-address"), "127.0.0.1")
        server |= dict.fromkeys(("tls-cert-file", "tls-private-key-file"), key)
        server |= dict.fromkeys(("service-account-key-file", "service-account-signing-key-file"), key)
        server |= {"service-account-issuer": "https://127.0.0.1", "endpoint-reconciler-type": "none"}
        server |= {"disable-admission-plugins": "ServiceAccount", "authorization-mode": "RBAC"}
        with (folder / "log").open("w") as log:
            self._processes = [
                psutil.Popen(
                    [str(SERVERS / name), *(f"--{flag}={value}" for flag, value in flags.items())],
                    stdout=log,
                    stderr=subprocess.STDOUT,
                )
                for name, flags in (("etcd", etcd), ("kube-apiserver", server))
            ]
        self.kubeconfig = folder / "kubeconfig"
        where = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(folder / "ca.pem")}
        settings = {"clusters": [{"name": "c", "cluster": where}], "users": [{"name": "u", "user": {"token": TOKEN}}]}
        settings |= {"contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}], "current-context": "x"}
        self.kubeconfig.write_text(json.dumps(settings))
        self.api = config.new_client_from_config(str(self.kubeconfig))
        self.core, self.objects = client.CoreV1Api(self.api), client.CustomObjectsApi(self.api)
        try:
            wait_for(lambda: _works(self.core.create_namespace, {"metadata": {"name": "team"}}))
            self.define("ray.io", "v1", "RayJob", _RAYJOB)
        except BaseException:
            self.close()
            raise

    def define(self, group, version, kind, spec=_ANYTHING):
        plural = f"{kind.lower()}s"
        served = {"name": version, "served": True, "storage": True, "subresources": {"status": {}}}
        served["schema"] = {"openAPIV3Schema": _record(spec=spec, status=_ANYTHING)}
        definition = {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}}
        client.ApiextensionsV1Api(self.api).create_custom_resource_definition(
            {"metadata": {"name": f"{plural}.{group}"}, "spec": definition | {"versions": [served]}}
        )
        wait_for(lambda: _works(self.objects.list_namespaced_custom_object, group, version, "team", plural))

    def close(self):
        for process in reversed(self._processes):
            kill_tree(process)


def _works(call, *arguments):
    try:
        return call(*arguments)
    except Exception:
        return False
