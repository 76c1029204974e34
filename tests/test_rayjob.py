"""A cluster for one job: its manifest, on a real control plane and as an ordinary user."""

import base64
import io
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import yaml

import raybatch
from raybatch import cli
from raybatch.job.fields import load_job
from raybatch.job.files import CLUSTER_KEYS
from raybatch.remote.kube import pods
from raybatch.remote.options import ClusterSpec
from raybatch.server.options import ServeOptions
from tests.support.helpers import ROOT, wait_for
from tests.support.kubernetes_api import KUEUE, TEAM_TAINT
from tests.support.pod import Pod

pytestmark = pytest.mark.slow
JOB_FILE = ROOT / "jobs/large-model-from-s3.yaml"
GIB = 1 << 30


def manifest(source=JOB_FILE, **fields):
    return list(yaml.safe_load_all(raybatch.Client(namespace="team").manifest(source, image="raybatch", **fields)))[-1]


def workers_of(rayjob):
    return rayjob["spec"]["rayClusterSpec"]["workerGroupSpecs"][0]


def names_in(secret):
    text = base64.b64decode(secret["data"]["working_dir.zip"])
    return zipfile.ZipFile(io.BytesIO(base64.b64decode(text))).namelist()


def test_the_servers_route_leads_to_its_service_and_the_router_is_let_in(project):
    service, route, policy = yaml.safe_load_all((ROOT / "deploy/server.yaml").read_text())
    service, policy = (project.user.apply(each, dryRun="All") for each in (service, policy))
    [port], [rule] = service["spec"]["ports"], policy["spec"]["ingress"]
    assert route["spec"]["to"]["name"] == service["metadata"]["name"]
    assert route["spec"]["port"]["targetPort"] == port["name"]
    assert (
        [port["targetPort"]] == [each["port"] for each in rule["ports"]] == [ServeOptions.model_fields["port"].default]
    )
    assert policy["spec"]["podSelector"]["matchLabels"] == service["spec"]["selector"]
    assert {"namespaceSelector": {"matchLabels": {"policy-group.network.openshift.io/ingress": ""}}} in rule["from"]


def test_replicas_with_a_fraction_of_a_gpu_share_a_worker():
    fields = {"model": "org/m", "concurrency": 6, "gpus_per_replica": 0.25, "tensor_parallel_size": 1}
    assert workers_of(manifest(**fields))["replicas"] == 2
    assert workers_of(manifest(max_concurrency=17, **fields))["maxReplicas"] == 5


def test_the_rayjobs_pods_are_admitted_and_bound_to_the_right_nodes(project, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf-very-secret")
    shape = {"secrets": ["s3-keys"], "queue": "batch", "priority_class": "low"}
    job = project.client.submit(JOB_FILE, image="raybatch", env=["HF_TOKEN"], requirements=["emoji"], **shape)
    rayjob = project.rayjob(job)
    assert "very-secret" not in json.dumps(rayjob) and "emoji" in rayjob["spec"]["runtimeEnvYAML"]
    labels = rayjob["metadata"]["labels"]
    assert (labels[f"{KUEUE}/queue-name"], labels[f"{KUEUE}/priority-class"]) == ("batch", "low")
    [container] = workers_of(rayjob)["template"]["spec"]["containers"]
    assert (workers_of(rayjob)["replicas"], container["resources"]["limits"]["nvidia.com/gpu"]) == (2, 4)
    assert [each["secretRef"]["name"] for each in container["envFrom"]] == ["s3-keys", f"{job.id}-env"]
    assert project.start(job) == {"head": ["cpu"], "submitter": ["cpu"], "worker": ["l4-a", "l4-b"]}
    assert (job.status().state, job.status().message) == ("running", None)

    files = project.user.get("Secret", f"{job.id}-files")
    assert files["metadata"]["ownerReferences"][0]["uid"] == rayjob["metadata"]["uid"]
    assert "raybatch/remote/launch.py" in names_in(files)


def test_the_project_turns_down_a_pod_as_codeflare_lays_it_out(project):
    """Or the other tests would prove nothing."""
    for field, cause in (("resources", "must specify limits.cpu"), ("securityContext", "violates PodSecurity")):
        pod = manifest()["spec"]["submitterPodTemplate"]
        del pod["spec"]["initContainers"][0][field]
        assert cause in project.user.try_to_make("Pod", "bare", **pod).text
    assert project.user.send("PATCH", "Workload", "any", {}).status_code == 403


def test_a_pod_template_in_a_job_file_takes_every_pod_to_a_reserved_node(project, tmp_path):
    project.user.make("ServiceAccount", "runner")
    spec = {"nodeSelector": {"nvidia.com/gpu.product": "H100"}, "tolerations": [TEAM_TAINT]}
    spec |= {"serviceAccountName": "runner", "imagePullSecrets": [{"name": "registry"}]}
    spec["containers"] = [{"env": [{"name": "HF_ENDPOINT", "value": "https://mirror"}]}]
    (tmp_path / "pods.yaml").write_text(yaml.safe_dump({"metadata": {"labels": {"cost": "nlp"}}, "spec": spec}))
    (tmp_path / "job.yaml").write_text(
        JOB_FILE.read_text() + "image: raybatch\npod_template: pods.yaml\nsecrets: keys\n"
    )
    job = project.client.submit(tmp_path / "job.yaml")
    assert project.start(job) == {"head": ["h100"], "submitter": ["h100"], "worker": ["h100", "h100"]}
    for pod in project.pods(job):
        assert (pod["spec"]["serviceAccountName"], pod["metadata"]["labels"]["cost"]) == ("runner", "nlp")
        assert pod["spec"]["imagePullSecrets"] == spec["imagePullSecrets"]
        assert spec["containers"][0]["env"][0] in pod["spec"]["containers"][0]["env"]
    assert set(CLUSTER_KEYS) == ClusterSpec.model_fields.keys()


PATCHES = [
    {"tolerations": [TEAM_TAINT], "nodeSelector": {"a": "b"}, "securityContext": {"runAsNonRoot": None, "fsGroup": 5}},
    {"volumes": [{"name": "shared-memory", "emptyDir": {"sizeLimit": "1Gi"}}, {"name": "tmp", "emptyDir": {}}]},
    {"containers": [{"name": "ray-head", "env": [{"name": "RAY_USAGE_STATS_ENABLED", "$patch": "delete"}]}]},
    {"containers": [{"name": "ray-head", "env": [{"$patch": "replace"}, {"name": "A", "value": "1"}], "args": ["x"]}]},
    {"containers": [{"name": "ray-head", "volumeMounts": [{"mountPath": "/dev/shm", "readOnly": True}]}]},
    {"containers": [{"name": "ray-head", "ports": [{"containerPort": 8265, "name": "web"}, {"containerPort": 80}]}]},
    {"containers": [{"name": "ray-head", "resources": {"$patch": "replace", "limits": {"cpu": "1"}}}]},
    {"containers": [{"name": "side", "image": "side"}], "initContainers": [{"name": "first", "image": "first"}]},
    {"hostAliases": [{"ip": "10.0.0.1", "hostnames": ["s3"]}], "imagePullSecrets": [{"name": "registry"}]},
]


def test_a_template_is_merged_as_the_api_server_merges_it(project):
    def in_any_order(value):
        if isinstance(value, dict):
            return {key: in_any_order(inner) for key, inner in sorted(value.items())}
        return sorted(map(in_any_order, value), key=json.dumps) if isinstance(value, list) else value

    head = pods.templates_of(manifest(pod_template={"tolerations": [{"key": "old"}]}))["head"]
    project.admin.make("PodTemplate", "head", template=head)
    for patch in PATCHES:
        merged = pods.merge_template(head, pods.load_template(patch))
        ours = {"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": "ours"}, "template": merged}
        theirs = project.admin.merge("PodTemplate", "head", {"template": {"spec": patch}})
        assert in_any_order(project.admin.apply(ours, dryRun="All")["template"]) == in_any_order(theirs["template"]), (
            patch
        )
        assert merged["spec"]["containers"][0]["name"] == "ray-head"


def test_a_template_keeps_the_jobs_secrets_and_a_named_container_stays_in_its_pod():
    small = {"limits": {"cpu": "1500m", "memory": "6Gi"}, "requests": {"cpu": "1", "memory": "6Gi"}}
    containers = [{"envFrom": [{"configMapRef": {"name": "proxy"}}]}, {"name": "ray-head", "resources": small}]
    containers += [{"name": "ray-worker", "workingDir": "/w"}, {"name": "side", "image": "side"}]
    template = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "x"}, "spec": {"containers": containers}}
    rayjob = manifest(secrets=["keys"], volumes={"/data": "claim"}, pod_template=template)
    head, worker, submitter = (each["spec"]["containers"] for each in pods.templates_of(rayjob).values())
    assert [each[0].get("workingDir") for each in (head, worker, submitter)] == [None, "/w", None]
    assert worker[0]["envFrom"] == [{"configMapRef": {"name": "proxy"}}, {"secretRef": {"name": "keys"}}]
    assert {"/dev/shm", "/data"} <= {mount["mountPath"] for mount in worker[0]["volumeMounts"]}
    assert head[0]["resources"] == small and head[1]["resources"]["limits"] and head[1]["securityContext"]
    start = rayjob["spec"]["rayClusterSpec"]["headGroupSpec"]["rayStartParams"]
    assert (start["num-cpus"], int(start["object-store-memory"])) == ("2", 6 * GIB * 3 // 10)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("nodeselector: {a: b}", "no field 'nodeselector'. Did you mean 'nodeSelector'"),
        ("spec:\n  imagePullSecrets: [registry]", "imagePullSecrets must be a list, whose items begin as in '- name: "),
        ("tolerations: {key: a}", "tolerations must be a list"),
        ("containers: [{name: main, env: []}]", "'main' is new, and has no image"),
        ("containers: [{env: [{name: HF_TOKEN, value: hf-abc}]}]", "holds the value of HF_TOKEN"),
        ("containers: [{resources: {limits: {memory: 8 GB}}}]", "Cannot size the job's pods"),
        ("containers: [{env: [{name: GITHUB_TOKEN, value: abc}]}]", "holds the value of GITHUB_TOKEN"),
        ("containers: [{resources: {limits: {nvidia.com/gpu: 1}}}]", "GPUs to every pod"),
        ("affinity: gpu", "Cannot use the pod template"),
        ("- a", "must hold 'name: value' lines"),
        ("a: [", "Cannot use the pod template .*pods.yaml.*line 1"),
    ],
)
def test_a_bad_template_is_refused_with_its_cause(tmp_path, text, message):
    (tmp_path / "pods.yaml").write_text(text, "utf-8-sig")
    with pytest.raises(raybatch.Refused, match=message):
        manifest(pod_template=str(tmp_path / "pods.yaml"))


@pytest.mark.parametrize(
    ("fields", "shared", "store"),
    [
        ({}, "8Gi", 4 * GIB),
        ({"shared_memory": "30Gi", "worker_memory": "32Gi"}, "30Gi", 96 * GIB // 10),
        ({"worker_memory": "5Gi"}, "5Gi", 1.5 * GIB),
    ],
)
def test_the_object_store_fits_shared_memory_which_fits_the_pod(fields, shared, store):
    workers = workers_of(manifest(**fields))
    assert workers["template"]["spec"]["volumes"][0]["emptyDir"] == {"medium": "Memory", "sizeLimit": shared}
    assert int(workers["rayStartParams"]["object-store-memory"]) == store


def test_a_cluster_follows_max_concurrency_where_its_queue_allows(project, kubernetes, capsys):
    def submitted(**fields):
        job = project.client.submit(JOB_FILE, image="raybatch", concurrency=1, max_concurrency=3, **fields)
        rayjob = project.rayjob(job)
        sizes = [workers_of(rayjob)[key] for key in ("minReplicas", "replicas", "maxReplicas")]
        assert rayjob["spec"]["rayClusterSpec"]["enableInTreeAutoscaling"] == (sizes[0] < sizes[2])
        return job, sizes, f"{KUEUE}/elastic-job" in rayjob["metadata"]["annotations"]

    job, *shape = submitted()
    assert shape == [[1, 1, 3], False] and project.start(job)["head"] == ["cpu"]
    assert submitted(queue="elastic")[1:] == ([1, 1, 3], True) and submitted(workers=2)[1:] == ([2, 2, 2], False)

    # What Kueue's webhook says without its feature gate.
    rule = {"apiGroups": ["ray.io"], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["rayjobs"]}
    only = {"resourceRules": [rule], "objectSelector": {"matchLabels": {f"{KUEUE}/queue-name": "fixed"}}}
    refusal = {"expression": "!object.spec.rayClusterSpec.enableInTreeAutoscaling"}
    refusal["message"] = "a kueue managed job should only use autoscaling when workload slicing is enabled"
    kubernetes.admin.make(
        "ValidatingAdmissionPolicy", "fixed", spec={"matchConstraints": only, "validations": [refusal]}
    )
    kubernetes.admin.make(
        "ValidatingAdmissionPolicyBinding", "fixed", spec={"policyName": "fixed", "validationActions": ["Deny"]}
    )
    growing = manifest(max_concurrency=3)
    growing["metadata"] = {"name": "growing", "labels": {f"{KUEUE}/queue-name": "fixed"}}
    wait_for(lambda: not project.user.send("POST", "RayJob", body=growing, dryRun="All").ok)
    capsys.readouterr()
    assert submitted(queue="fixed")[1:] == ([1, 1, 1], False)
    assert "will not grow to max_concurrency" in capsys.readouterr().err


def test_a_job_file_that_describes_its_cluster_loads_elsewhere_too(tmp_path, caplog):
    (tmp_path / "job.yaml").write_text(JOB_FILE.read_text() + "workers: 3\n")
    assert workers_of(manifest(tmp_path / "job.yaml"))["replicas"] == 3
    assert load_job({"input": tmp_path / "job.yaml"}).concurrency == 2 and "one job: workers." in caplog.text


@pytest.mark.release
def test_the_manifest_of_the_oldest_codeflare_is_admitted_too(project, tmp_path):
    (tmp_path / "pods.yaml").write_text("containers: [{name: ray-worker, workingDir: /tmp}]")
    words = [ROOT / ".venv-oldest/bin/python", "-m", "raybatch", "submit", JOB_FILE, f"--namespace={project.name}"]
    words += ["--image=raybatch", "--max-concurrency=3", f"--pod-template={tmp_path}/pods.yaml"]
    job = project.client.job(subprocess.check_output(words, text=True).strip())
    assert project.start(job) == {"head": ["cpu"], "submitter": ["cpu"], "worker": ["l4-a", "l4-b"]}
    assert len(project.pods(job, "head")[0]["spec"]["containers"]) == 2
    assert project.pods(job, "worker")[0]["spec"]["containers"][0]["workingDir"] == "/tmp"


def test_a_slice_of_a_gpu_counts_as_one():
    slices = {side: {"nvidia.com/gpu": None, "nvidia.com/mig-1g.10gb": 2} for side in ("requests", "limits")}
    workers = workers_of(manifest(pod_template={"containers": [{"name": "ray-worker", "resources": slices}]}))
    assert workers["rayStartParams"]["num-gpus"] == "2" and workers["template"]["spec"]["tolerations"]


def test_the_head_keeps_the_pull_secrets_of_the_account_that_it_may_lose(project):
    project.user.make("Secret", "registry")
    project.user.patch("ServiceAccount", "default", imagePullSecrets=[{"name": "gone"}, {"name": "registry"}])
    rayjob = project.rayjob(project.client.submit(JOB_FILE, image="raybatch"))
    assert pods.templates_of(rayjob)["head"]["spec"]["imagePullSecrets"] == [{"name": "registry"}]


def test_the_default_queue_is_found_by_its_annotation_or_its_name(project):
    def queue():
        job = project.client.submit(JOB_FILE, image="raybatch")
        return project.rayjob(job)["metadata"]["labels"].get(f"{KUEUE}/queue-name")

    project.add_queue("other")
    assert queue() is None
    project.add_queue("default")
    assert queue() == "default"
    project.add_queue("marked", metadata={"annotations": {f"{KUEUE}/default-queue": "true"}})
    assert queue() == "marked"


def test_the_manifest_is_printed_without_a_login_and_can_be_applied(project, tmp_path):
    words = [sys.executable, "-m", "raybatch.submit", JOB_FILE, f"--namespace={project.name}", "--image=raybatch"]
    printed = subprocess.check_output([*words, "--manifest"], env=os.environ | {"KUBECONFIG": str(tmp_path / "none")})
    *secrets, rayjob = map(project.user.apply, yaml.safe_load_all(printed))
    assert {each["kind"] for each in secrets} == {"Secret"} and list(rayjob["metadata"]["labels"]) == ["raybatch/job"]


def test_the_subcommand_submits_a_script_with_its_arguments_and_700_kib_of_files(project, tmp_path, capsys):
    (tmp_path / "noise").write_bytes(os.urandom(700 << 10))
    (tmp_path / "train.py").write_text("pass")
    flags = [f"--namespace={project.name}", "--image=raybatch", "--gpus=1", "-o", "s3://b/out"]
    assert cli.main(["submit", str(tmp_path / "train.py"), *flags, "--", "--image", "x", "--", "y"]) == 0
    printed = capsys.readouterr()
    job = project.client.job(printed.out.strip())
    assert "its pods get no keys" in printed.err and project.start(job)["submitter"] == ["cpu"]
    submitter = Pod(project, project.pods(job, "submitter")[0], tmp_path / "pod")
    submitter.run_init_containers()
    folder = Path(submitter.here("/tmp/rayjob-working-dir"))
    assert (folder / "noise").read_bytes() == (tmp_path / "noise").read_bytes()
    assert (folder / "raybatch/remote/launch.py").exists()
    assert json.loads((folder / "_raybatch/instructions.json").read_text())["args"] == ["--image", "x", "--", "y"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"image": None}, "give --image"),
        ({"workers": 1}, r"needs 8 GPU\(s\).*1 worker\(s\) with 4 each"),
        ({"worker_gpus": 2}, "needs 8 GPU"),
        ({"worker_memory": "64"}, "needs a unit, as in 64Gi"),
        ({"requirements": "own @ https://${TOKEN}@host/own.whl"}, "through a shell"),
        ({"queue": "not a label"}, "Kubernetes refused the RayJob.*Invalid value"),
        ({"include": "noise"}, "Secret of at most 1 MiB"),
    ],
)
def test_a_cluster_that_cannot_work_is_refused(project, tmp_path, fields, message):
    if "include" in fields:
        (tmp_path / "noise").write_bytes(os.urandom(1 << 20))
    with pytest.raises(raybatch.Refused, match=message):
        project.client.submit(JOB_FILE, working_dir=tmp_path, **{"image": "raybatch"} | fields)
    assert not project.user.all("RayJob")
