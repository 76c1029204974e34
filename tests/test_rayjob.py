"""A cluster for one job, against a real Kubernetes API server. The tests play the operator."""

import base64
import io
import json
import os
import re
import subprocess
import sys
import zipfile

import pytest
import yaml

import raybatch
from raybatch.server.options import ServeOptions
from tests.support.helpers import ROOT
from tests.support.kubernetes_api import KubernetesApi

pytestmark = pytest.mark.slow
JOB_FILE = ROOT / "jobs/large-model-from-s3.yaml"
RAYJOBS = ("ray.io", "v1", "team", "rayjobs")


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory):
    started = KubernetesApi(tmp_path_factory.mktemp("kubernetes"))
    yield started
    started.close()


@pytest.fixture
def client(kubernetes, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(kubernetes.kubeconfig))
    return raybatch.Client(namespace="team")


def test_the_servers_service_is_accepted_and_its_route_leads_to_it(kubernetes):
    service, route = yaml.safe_load_all((ROOT / "deploy/server.yaml").read_text())
    made = kubernetes.core.create_namespaced_service("team", service, dry_run="All", field_validation="Strict")
    [port] = made.spec.ports
    assert (route["spec"]["to"]["name"], route["spec"]["port"]["targetPort"]) == (made.metadata.name, port.name)
    assert port.target_port == ServeOptions.model_fields["port"].default


def test_replicas_with_a_fraction_of_a_gpu_share_a_worker(client):
    fields = {"output": "s3://b/out", "model": "org/m", "concurrency": 6, "gpus_per_replica": 0.25, "image": "raybatch"}
    _, rayjob = yaml.safe_load_all(client.manifest(JOB_FILE, tensor_parallel_size=1, **fields))
    assert rayjob["spec"]["rayClusterSpec"]["workerGroupSpecs"][0]["replicas"] == 2


def test_the_rayjob_is_accepted_and_its_pods_are_valid(client, kubernetes, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf-very-secret")
    shape = {"secrets": ["s3-keys"], "volumes": {"/data": "claim"}, "queue": "batch", "priority_class": "low"}
    job = client.submit(JOB_FILE, image="raybatch", env=["HF_TOKEN"], requirements=["emoji"], **shape)
    rayjob = kubernetes.objects.get_namespaced_custom_object(*RAYJOBS, job.id)
    assert "very-secret" not in json.dumps(rayjob) and "emoji" in rayjob["spec"]["runtimeEnvYAML"]
    labels, cluster = rayjob["metadata"]["labels"], rayjob["spec"]["rayClusterSpec"]
    assert (labels["kueue.x-k8s.io/queue-name"], labels["kueue.x-k8s.io/priority-class"]) == ("batch", "low")
    [workers] = cluster["workerGroupSpecs"]
    [container] = workers["template"]["spec"]["containers"]
    assert (workers["replicas"], container["resources"]["limits"]["nvidia.com/gpu"]) == (2, 4)
    assert [each["secretRef"]["name"] for each in container["envFrom"]] == ["s3-keys", f"{job.id}-env"]
    assert {"/dev/shm", "/data"} <= {mount["mountPath"] for mount in container["volumeMounts"]}
    for template in (workers["template"], cluster["headGroupSpec"]["template"], rayjob["spec"]["submitterPodTemplate"]):
        # The Python client, unlike the server, takes a quantity only as text.
        pod = json.loads(re.sub(r'(cpu|gpu)": (\d+)', r'\1": "\2"', json.dumps(template)))
        pod["metadata"] = {"name": "check"}
        kubernetes.core.create_namespaced_pod("team", pod, dry_run="All", field_validation="Strict")

    files = kubernetes.core.read_namespaced_secret(f"{job.id}-files", "team")
    assert files.metadata.owner_references[0].uid == rayjob["metadata"]["uid"]
    archive = zipfile.ZipFile(io.BytesIO(base64.b64decode(base64.b64decode(files.data["working_dir.zip"]))))
    assert "raybatch/remote/launch.py" in archive.namelist()


def test_status_suspend_resume_and_delete(client, kubernetes, tmp_path):
    job = client.submit(JOB_FILE, image="raybatch", output=tmp_path)

    def operate(**status):
        kubernetes.objects.patch_namespaced_custom_object_status(*RAYJOBS, job.id, {"status": status})

    def is_suspended():
        return kubernetes.objects.get_namespaced_custom_object(*RAYJOBS, job.id)["spec"]["suspend"]

    assert job.status().state == "pending"
    operate(jobDeploymentStatus="Running")
    assert {each.id: each.state for each in client.jobs()}[job.id] == "running"
    assert job.pause().state == "paused" and is_suspended()
    assert client.job(job.id).resume().status().state == "running" and not is_suspended()
    operate(jobDeploymentStatus="Failed", jobStatus="FAILED", message="The engine failed to start.")
    with pytest.raises(raybatch.JobFailed, match="The engine failed to start"):
        job.wait(10)
    job.delete()
    with pytest.raises(raybatch.Refused, match="not found"):
        job.status()


def test_a_job_in_a_kueue_queue_is_paused_through_its_workload(client, kubernetes):
    kubernetes.define("kueue.x-k8s.io", "v1beta1", "Workload")
    job = client.submit(JOB_FILE, image="raybatch", queue="batch", output="/nowhere")
    uid = kubernetes.objects.get_namespaced_custom_object(*RAYJOBS, job.id)["metadata"]["uid"]
    place = ("kueue.x-k8s.io", "v1beta1", "team", "workloads")
    workload = {"apiVersion": "kueue.x-k8s.io/v1beta1", "kind": "Workload", "spec": {"active": True}}
    workload["metadata"] = {"name": "w", "labels": {"kueue.x-k8s.io/job-uid": uid}}
    kubernetes.objects.create_namespaced_custom_object(*place, workload)
    for act, active in ((job.pause, False), (job.resume, True)):
        act()
        assert kubernetes.objects.get_namespaced_custom_object(*place, "w")["spec"]["active"] is active


def test_the_manifest_is_printed_without_a_login_and_can_be_applied(kubernetes, tmp_path):
    words = [sys.executable, "-m", "raybatch.submit", JOB_FILE, "--namespace=team", "--image=raybatch", "--manifest"]
    printed = subprocess.check_output(words, env=os.environ | {"KUBECONFIG": str(tmp_path / "none")})
    secret, rayjob = yaml.safe_load_all(printed)
    kubernetes.core.create_namespaced_secret("team", secret, field_validation="Strict")
    made = kubernetes.objects.create_namespaced_custom_object(*RAYJOBS, rayjob, field_validation="Strict")
    assert list(made["metadata"]["labels"]) == ["raybatch/job"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"image": None}, "give --image"),
        ({"workers": 1}, r"needs 8 GPU\(s\).*1 worker\(s\) with 4 each"),
        ({"worker_gpus": 2}, "needs 8 GPU"),
        ({"queue": "not a label"}, "Kubernetes refused the RayJob.*Invalid value"),
        ({"include": "noise"}, "Secret of at most 1 MiB"),
    ],
)
def test_a_cluster_that_cannot_work_is_refused(client, tmp_path, fields, message):
    if "include" in fields:
        (tmp_path / "noise").write_bytes(os.urandom(1 << 20))
    with pytest.raises(raybatch.Refused, match=message):
        client.submit(JOB_FILE, working_dir=tmp_path, **{"image": "raybatch"} | fields)
