"""A worker pod's CPUs, memory and disk: in a manifest, in a real project, and in `plan` and `check`."""

import json
import re

import pytest
import yaml

import raybatch
from raybatch import cli, models
from raybatch.models import ResolvedModel, weights
from raybatch.remote.kube import pods
from tests.support.helpers import BASE_MODEL, ROOT, copy_model, numbered

pytestmark = pytest.mark.slow
GIB = 1 << 30
LARGE = {"model": "org/large", "input": "s3://data/in", "output": "s3://data/out", "image": "raybatch"}
HF_HOME = {"containers": [{"env": [{"name": "HF_HOME", "value": "/models/hf"}]}]}
STREAMED = {"model": "s3://data/large", "engine_kwargs": {"load_format": "runai_streamer"}}


@pytest.fixture
def large_models(monkeypatch, tmp_path):
    """Every model has 136 GiB, and a largest tensor of 2 GiB."""

    def stored_size(source, revision, is_own):
        return ResolvedModel(source, commit=None if models.is_folder(source) else "commit"), 136 * GIB

    monkeypatch.setattr(models, "stored_size", stored_size)
    monkeypatch.setattr(weights, "largest_tensor_bytes", lambda model: 2 * GIB)
    monkeypatch.chdir(tmp_path)


def requests_of(rayjob):
    requests = pods.templates_of(rayjob)["worker"]["spec"]["containers"][0]["resources"]["requests"]
    return [requests.get(name) for name in ("cpu", "memory", "ephemeral-storage")]


def in_a_manifest(source=None, **fields):
    return requests_of(list(yaml.safe_load_all(raybatch.Client(namespace="team").manifest(source, **fields)))[-1])


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, ["6", "32Gi", "146Gi"]),
        ({"tensor_parallel_size": 8}, ["20", "60Gi", "146Gi"]),
        ({"concurrency": 4, "worker_gpus": 4}, ["24", "48Gi", "146Gi"]),
        ({"tensor_parallel_size": 4} | STREAMED, ["12", "60Gi", "10Gi"]),
        ({"engine_kwargs": {"data_parallel_size": 2}}, ["12", "32Gi", "146Gi"]),
        ({"engine_kwargs": {"cpu_offload_gb": 40}}, ["6", "58Gi", "146Gi"]),
        ({"engine": "transformers"}, ["4", "146Gi", "146Gi"]),
        ({"worker_gpus": 0}, ["4", "282Gi", "146Gi"]),
        ({"model": "/models/large"}, ["6", "32Gi", "10Gi"]),
        ({"volumes": {"/home/ray/.cache": "models"}}, ["6", "32Gi", "10Gi"]),
        ({"volumes": {"/models": "models"}, "pod_template": HF_HOME}, ["6", "32Gi", "10Gi"]),
        ({"volumes": {"/models": "models"}, "pod_template": HF_HOME, "model": "s3://data/m"}, ["6", "32Gi", "146Gi"]),
        ({"pod_template": HF_HOME}, ["6", "32Gi", "146Gi"]),
        ({"endpoint": "http://127.0.0.1:9/v1"}, ["4", "32Gi", "10Gi"]),
        ({"steps": [{"name": "a"}, {"name": "b"}, {"name": "c", "model": "org/other"}]}, ["6", "32Gi", "282Gi"]),
        ({"worker_disk": "0"}, ["6", "32Gi", None]),
    ],
)
def test_a_workers_size_follows_from_its_gpus_replicas_and_model(large_models, capsys, fields, expected):
    assert in_a_manifest(**LARGE | fields) == expected
    assert "worker" not in capsys.readouterr().err


def test_given_sizes_stay_and_those_that_are_too_small_are_named(large_models, capsys):
    given = {"worker_cpus": 4, "worker_memory": "32Gi", "worker_disk": "100Gi"}
    assert in_a_manifest(**LARGE, tensor_parallel_size=8, **given) == ["4", "32Gi", "100Gi"]
    said = re.findall(r"has (\w+) \S+ and needs about (\w+),.*Raise (\S+)\.", capsys.readouterr().err)
    assert said == [
        ("4", "20", "--worker-cpus"),
        ("32Gi", "60Gi", "--worker-memory"),
        ("100Gi", "146Gi", "--worker-disk"),
    ]


def test_a_limit_in_a_pod_template_lowers_a_default_request(large_models, capsys):
    container = {"name": "ray-worker", "resources": {"limits": {"cpu": "4", "ephemeral-storage": "50Gi"}}}
    assert in_a_manifest(**LARGE, pod_template={"containers": [container]}) == ["4", "32Gi", "50Gi"]
    assert "has 50Gi ephemeral-storage and needs about 146Gi" in capsys.readouterr().err


def test_a_model_that_cannot_be_seen_from_here_is_named_and_the_job_goes_on(capsys):
    assert in_a_manifest(ROOT / "jobs/large-model-from-s3.yaml", image="raybatch") == ["12", "52Gi", "10Gi"]
    assert re.search("size of s3://my-bucket/.* cannot be read from here.*credentials", capsys.readouterr().err)


def test_a_models_size_is_the_same_on_the_hub_and_on_s3(s3, s3_server):
    on_s3 = models.stored_size(copy_model(BASE_MODEL, s3_server.fs, s3), None, is_own=False)[1]
    assert models.stored_size(BASE_MODEL, None, is_own=False)[1] == pytest.approx(on_s3, rel=0.001) and on_s3 > 300e6


def test_a_default_yields_to_the_projects_limits_and_check_says_that_it_is_too_small(project, large_models):
    project.admin.make(
        "LimitRange", "disk", spec={"limits": [{"type": "Container", "max": {"ephemeral-storage": "100G"}}]}
    )
    job = LARGE | {"tensor_parallel_size": 8}
    assert requests_of(project.rayjob(project.client.submit(**job))) == ["16", "60Gi", "100000000000"]
    steps = {step.name: step for step in project.client.check(**job).steps}
    assert (steps["size"].outcome, steps["manifest"].outcome) == ("warning", "passed")
    assert "has 16 cpu and needs about 20" in steps["size"].detail and "needs about 146Gi" in steps["size"].detail


def test_a_worker_is_admitted_under_a_projects_default_limit_and_minimum_for_disk(project, large_models):
    limit = {"type": "Container", "default": {"ephemeral-storage": "30Gi"}, "min": {"cpu": "100m"}}
    project.admin.make("LimitRange", "disk", spec={"limits": [limit]})
    steps = {step.name: step.outcome for step in project.client.check(**LARGE).steps}
    assert (steps["size"], steps["manifest"]) == ("passed", "passed")
    project.admin.make("LimitRange", "least", spec={"limits": [{"type": "Pod", "min": {"ephemeral-storage": "20Gi"}}]})
    assert requests_of(project.rayjob(project.client.submit(**LARGE | STREAMED)))[2] == "20Gi"


def test_disk_is_requested_only_from_a_queue_that_has_a_quota_for_it(project, large_models, capsys):
    def disk(**fields):
        return requests_of(project.rayjob(project.client.submit(**LARGE | fields)))[2]

    project.add_queue("default")
    project.add_queue("with-disk")
    for queue, names in {"default": ["cpu"], "with-disk": ["cpu", "ephemeral-storage"]}.items():
        flavors = [{"name": "l4", "resources": [{"name": name, "total": "0"} for name in names]}]
        project.admin.patch("LocalQueue", queue, status={"flavorsReservation": flavors})
    assert (disk(queue="with-disk"), disk(worker_disk="200Gi")) == ("146Gi", "200Gi")
    assert "requests none" not in capsys.readouterr().err
    assert disk() is None and "needs about 146Gi of disk, and requests none" in capsys.readouterr().err


def test_plan_gives_a_workers_needs_and_names_a_size_in_a_flag_or_the_job_file_that_is_too_small(tmp_path, capsys):
    job = {"input": str(numbered(tmp_path / "in.jsonl", 2)), "model": BASE_MODEL, "tensor_parallel_size": 4}
    (tmp_path / "job.yaml").write_text(json.dumps(job | {"worker_memory": "32Gi", "image": "raybatch"}))
    assert cli.main(["plan", str(tmp_path / "job.yaml"), "--cluster-gpus=4", "--worker-cpus=8"]) == 0
    printed = capsys.readouterr()
    assert re.findall(r"^Worker (\w+) +([\d.]+)", printed.out, re.M) == [
        ("CPUs", "12"),
        ("memory", "36.00"),
        ("disk", "11.00"),
    ]
    assert re.findall(r"Raise (\S+)\.", printed.out) == ["--worker-cpus", "--worker-memory"] and not printed.err
    assert not [note for note in raybatch.plan(**job, cluster_gpus=4).notes if "worker" in note]
    assert "would have 1 worker(s) with 2 each" in str(raybatch.plan(**job, cluster_gpus=4, worker_gpus=2, workers=1))
