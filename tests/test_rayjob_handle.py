"""An ordinary user follows and stops a job that has its own cluster. The tests play KubeRay and Kueue."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import raybatch
from raybatch import cli
from raybatch.remote.kube.api import KubeApi
from tests.support.helpers import HANG_SECONDS, ROOT, wait_for
from tests.support.kubernetes_api import KUEUE, TOKEN, write_kubeconfig

pytestmark = pytest.mark.slow
JOB_FILE = ROOT / "jobs/large-model-from-s3.yaml"
READS_JOBS = ("ray.io", ["rayjobs"], ["get", "list"])
NO_QUOTA = "couldn't assign flavors to pod set workers: insufficient unused quota for nvidia.com/gpu in flavor l4"


@pytest.fixture
def submit(project, tmp_path):
    return lambda **fields: project.client.submit(JOB_FILE, **{"image": "raybatch", "output": tmp_path} | fields)


def says(job, pattern, state="pending"):
    """Once the real controllers have had their say."""
    status = wait_for(lambda: re.search(pattern, (seen := job.status()).message or "", re.DOTALL) and seen, 60)
    assert status.state == state, status
    return status.message


def test_status_suspend_resume_and_delete(project, submit):
    job = submit()
    assert (job.status().state, job.status().message) == ("pending", "Waiting for its cluster.")
    project.operate(job, jobDeploymentStatus="Running")
    assert {each.id: each.state for each in project.client.jobs()} == {job.id: "running"}
    assert job.pause().state == "paused" and project.rayjob(job)["spec"]["suspend"]
    assert project.client.job(job.id).resume().status().state == "running"
    assert not project.rayjob(job)["spec"]["suspend"]
    project.operate(job, jobDeploymentStatus="Failed", jobStatus="FAILED", message="The engine failed to start.")
    with pytest.raises(raybatch.JobFailed, match="The engine failed to start"):
        job.wait(10)
    job.delete()
    with pytest.raises(raybatch.Refused, match="not found"):
        job.status()


def test_a_user_who_may_change_workloads_pauses_a_job_through_its_own(project, submit):
    job = submit(queue="batch")
    project.admit(job)
    client = project.log_in_with(("ray.io", ["rayjobs"], ["get", "patch"]), (KUEUE, ["workloads"], ["list", "patch"]))
    for act, state, active in (
        (client.job(job.id).pause, "paused", False),
        (client.job(job.id).resume, "pending", True),
    ):
        act()
        assert project.admin.get("Workload", f"rayjob-{job.id}")["spec"]["active"] is active
        assert job.status().state == state


def test_an_ordinary_user_pauses_a_job_in_a_queue_and_it_comes_back_as_it_was(project, submit, monkeypatch, capsys):
    monkeypatch.setenv("HF_TOKEN", "hf-very-secret")
    job = submit(queue="batch", env="HF_TOKEN")
    submitted = project.rayjob(job)
    project.admit(job, flavor={"nvidia.com/gpu.product": "L4"})
    project.start(job)
    paused = job.pause()
    assert paused.state == "paused" and "4 of its pods have yet to end" in paused.message
    project.wait_until_freed(job)  # though KubeRay is down, and keeps its finalizer
    wait_for(lambda: not project.admin.all("Workload"))
    assert cli.main(["jobs", "list", f"--namespace={project.name}"]) == 0
    assert ": paused" in capsys.readouterr().out and job.status().message is None
    assert "very-secret" not in json.dumps(project.user.all("ConfigMap"))
    with pytest.raises(raybatch.Paused):
        job.wait()

    with ThreadPoolExecutor() as threads:
        resuming = [threads.submit(raybatch.Client(namespace=project.name).job(job.id).resume) for _ in range(2)]
        project.finalize(job)
        assert [each.result().status().state for each in resuming] == ["pending"] * 2
    again = project.rayjob(job)
    for pod in (again["spec"]["rayClusterSpec"]["headGroupSpec"]["template"], again["spec"]["submitterPodTemplate"]):
        assert not pod["metadata"].pop("annotations")
    assert not again["spec"]["rayClusterSpec"]["workerGroupSpecs"][0]["template"]["metadata"].pop("annotations")
    assert (again["spec"], again["metadata"]["labels"]) == (submitted["spec"], submitted["metadata"]["labels"])
    owners = [each["metadata"]["ownerReferences"][0]["uid"] for each in project.user.all("Secret")]
    assert owners == [again["metadata"]["uid"]] * 3 and not project.user.all("ConfigMap")

    job.pause()  # before Kueue has seen it
    assert not project.rayjob(job)
    job.delete()
    wait_for(lambda: not project.user.all("Secret") and not project.user.all("ConfigMap"))
    assert not project.client.jobs()


def test_a_client_that_dies_at_any_step_of_a_pause_or_a_resume_loses_nothing(project, submit, monkeypatch):
    job, send, writes_left = submit(queue="batch"), KubeApi._send, -1

    def dying(api, method, *arguments):
        nonlocal writes_left
        reply = send(api, method, *arguments)
        writes_left -= method != "GET"
        if method != "GET" and not writes_left:
            raise KeyboardInterrupt
        return reply

    monkeypatch.setattr(KubeApi, "_send", dying)
    for writes in (1, 2, 3, 4):
        for act, state in ((job.pause, "paused"), (job.resume, "pending")):
            writes_left = writes
            with pytest.raises(KeyboardInterrupt):
                act()
            act()
            owners = [each["metadata"]["ownerReferences"] for each in project.user.all("Secret")]
            assert job.status().state == state and len(owners) == 2
            for [owner] in owners:
                assert project.user.get(owner["kind"], job.id)["metadata"]["uid"] == owner["uid"]


def test_delete_needs_no_other_right_and_frees_the_gpus(project, submit):
    job = submit(queue="batch")
    project.admit(job)
    project.start(job)
    project.log_in_with(("ray.io", ["rayjobs"], ["get", "delete"]))
    assert cli.main(["jobs", "delete", job.id, f"--namespace={project.name}"]) == 0
    project.wait_until_freed(job)
    wait_for(lambda: not project.admin.all("Secret") and not project.admin.all("Workload"))


@pytest.mark.parametrize(
    ("action", "queue", "rights", "lacking"),
    [
        ("pause", None, READS_JOBS, "patch rayjobs.ray.io"),
        ("pause", "batch", ("ray.io", ["rayjobs"], ["get", "patch", "delete"]), "create configmaps.*Or delete the job"),
        ("delete", None, READS_JOBS, "delete rayjobs.ray.io"),
        ("delete", None, ("", ["pods"], ["list"]), "get rayjobs.ray.io"),
    ],
)
def test_a_stop_that_cannot_be_done_names_the_right_and_the_gpus(
    project, submit, capsys, action, queue, rights, lacking
):
    job = submit(queue=queue)
    project.operate(job, jobDeploymentStatus="Running")
    project.log_in_with(rights)
    assert cli.main(["jobs", action, job.id, f"--namespace={project.name}"]) == 2
    assert re.search(f"guest lacks the right to {lacking}.*Its GPUs are still held", capsys.readouterr().err)
    assert job.status().state == "running"


def test_a_job_whose_files_cannot_be_stored_is_taken_back(project):
    client = project.log_in_with(("ray.io", ["rayjobs"], ["get", "create", "delete"]))
    with pytest.raises(raybatch.Refused, match="lacks the right to create secrets"):
        client.submit(JOB_FILE, image="raybatch")
    assert not project.admin.all("RayJob")


def test_a_queued_job_says_what_kueue_says_and_a_deactivated_one_can_be_resumed(project, submit, capsys):
    job = submit(queue="batch")
    project.enqueue(job, ("QuotaReserved", "False", "Pending", NO_QUOTA))
    says(job, f"Waiting for its queue.\nKueue has no quota for it: {NO_QUOTA}")
    for flags in (["wait", "--timeout=0.1"], ["status"]):
        cli.main(["jobs", *flags, job.id, f"--namespace={project.name}"])
        assert NO_QUOTA in "".join(capsys.readouterr())
    project.set_workload(job, ("Evicted", "True", "Preempted", "Preempted to accommodate a workload (UID: 7)"))
    says(job, "Kueue has preempted it: Preempted to accommodate")
    project.set_workload(job, ("Evicted", "False", "QuotaReserved", "Previously: Preempted to accommodate"))
    assert job.status().message == "Waiting for its queue."

    cause = "The workload is deactivated due to exceeding the maximum execution time"
    project.set_workload(job, ("Evicted", "True", "Deactivated", cause))
    project.admin.patch("Workload", f"rayjob-{job.id}", spec={"active": False})
    with pytest.raises(raybatch.Paused, match=cause):
        job.wait(HANG_SECONDS)
    before = project.rayjob(job)["metadata"]["uid"]
    assert job.resume().status().state == "pending" and project.rayjob(job)["metadata"]["uid"] != before


@pytest.mark.parametrize("has_conditions", [True, False], ids=["from a condition", "from an event"])
def test_a_quota_that_is_too_small_is_named(project, submit, has_conditions):
    project.set_quota({"requests.nvidia.com/gpu": "4"})
    job = submit()
    says(job, "needs 8 requests.nvidia.com/gpu, and the quota team allows 4. Lower concurrency")
    project.start_cluster(job, has_conditions)
    message = says(job, "exceeded quota: team, requested: requests.nvidia.com/gpu=4.* Lower concurrency")
    assert len(message.splitlines()) == 2


def test_a_submitter_that_is_over_the_quota_is_named_until_it_is_made(project, submit):
    project.set_quota({"pods": "3"})
    job = submit()
    project.start_cluster(job)
    project.start_submitter(job)
    says(job, "The submitter pod cannot be made: .*exceeded quota: team, requested: pods=1")
    project.set_quota({"pods": "4"})
    wait_for(lambda: job.status().state == "running" and not job.status().message)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (
            {"concurrency": 1, "tensor_parallel_size": 8},
            r"untolerated taint.*Insufficient nvidia.com/gpu.* a toleration",
        ),
        ({"pod_template": {"nodeSelector": {"nvidia.com/gpu.product": "A100"}}}, "didn't match Pod's node affinity"),
    ],
)
def test_a_worker_that_no_node_takes_says_why(project, submit, fields, cause):
    job = submit(**fields)
    project.start_cluster(job)
    assert "preemption" not in says(job, f"A worker pod has no node: 0/5 nodes are available: .*{cause}")


def test_what_a_kubelet_says_of_a_pod_is_passed_on(project, submit):
    def container(**fields):
        usual = {"name": "machine-learning", "image": "raybatch", "imageID": "", "ready": False, "restartCount": 0}
        project.set_pod(job, "worker", containerStatuses=[usual | fields])

    job = submit()
    project.start_cluster(job)
    wait_for(lambda: all("nodeName" in pod["spec"] for pod in project.pods(job)))
    container(state={"waiting": {"reason": "ContainerCreating"}})
    worker = project.pods(job, "worker")[0] | {"kind": "Pod"}
    project.report(worker, "0/5 nodes are available", reason="FailedScheduling")  # before it was bound
    assert job.status().message == "Waiting for its cluster."
    project.report(worker, 'MountVolume.SetUp failed: secret "keys" not found')
    says(job, "A worker pod waits: MountVolume.SetUp failed.* Create it")
    container(state={"waiting": {"reason": "ImagePullBackOff", "message": 'Back-off pulling image "raybatch"'}})
    assert "MountVolume" not in says(
        job, 'Back-off pulling image "raybatch". The image cannot be pulled.*imagePullSecrets'
    )
    project.operate(job, jobDeploymentStatus="Running", jobStatus="RUNNING")
    container(state={"terminated": {"reason": "OOMKilled", "exitCode": 137}})
    says(job, "OOMKilled. It was killed for memory. Raise --worker-memory", "running")
    preempted = {
        "type": "DisruptionTarget",
        "status": "True",
        "reason": "PreemptionByScheduler",
        "message": "to make room",
    }
    project.set_pod(job, "head", conditions=[preempted])
    says(job, "A head pod was stopped: PreemptionByScheduler: to make room", "running")


def test_a_pod_that_was_killed_for_memory_is_named_after_kuberay_has_deleted_it(project, submit):
    job = submit()
    project.start(job)
    said = (
        "Deleted worker Pod a/b; Pod status: Failed; Ray container terminated status: {ExitCode:137,Reason:OOMKilled}"
    )
    project.report(project.admin.all("RayCluster")[0], said, type="Normal")
    project.operate(job, jobDeploymentStatus="Failed", jobStatus="FAILED", message="A worker kept dying.")
    with pytest.raises(raybatch.JobFailed, match=r"A worker pod has ended earlier: OOMKilled.*--worker-memory"):
        job.wait(HANG_SECONDS)


def test_a_job_that_is_deleted_while_a_resume_waits_does_not_come_back(project, submit):
    job = submit(queue="batch")
    project.start_cluster(job)
    job.pause()
    with ThreadPoolExecutor() as threads:
        resuming = threads.submit(job._backend.resume, job.id)
        job.delete()
        project.wait_until_freed(job)
        project.finalize(job)
        with pytest.raises(raybatch.Refused, match="not found"):
            resuming.result()
    assert not project.rayjob(job)


def test_logs_that_are_missing_or_forbidden_never_break_the_handle(project, submit, caplog):
    job = submit()
    project.start(job)
    project.set_pod(job, "submitter", phase="Running")
    assert job.logs() == "" and job.status().state == "running"  # its node does not answer
    project.serve_log('raybatch-progress {"total": 9, "done": 4, "failed": 0}\nEngine: vLLM, für\n')
    assert job.logs() == "Engine: vLLM, für\n" and job.status().rows_done == 4
    blind = project.log_in_with(READS_JOBS).job(job.id)
    assert blind.logs() == "" and blind.status().state == "running" and "lacks the right to list pods" in caplog.text
    project.admin.delete("Job", job.id)
    project.admin.delete("Pod")
    project.operate(job, jobDeploymentStatus="Complete", jobStatus="SUCCEEDED")
    assert [each.wait(HANG_SECONDS).state for each in (job, blind)] == ["finished"] * 2


def test_a_job_that_max_cost_has_stopped_is_paused_and_not_failed(project, submit):
    log = "Paused at 3 of 6 rows: the job has cost 1.5, and max_cost is 1.5. Run it again."
    message = f"Job entrypoint command failed with exit code 3, last available logs:\n{log}"
    project.operate(job := submit(), jobDeploymentStatus="Failed", jobStatus="FAILED", message=message)
    with pytest.raises(raybatch.Paused, match=r"max_cost is 1\.5\. Submit it again"):
        job.wait()


def test_a_failure_that_kuberay_does_not_retry_says_so_and_can_be_resumed(project, submit):
    job = submit(queue="batch")
    project.admit(job, flavor={"flavor": "spot"})
    project.operate(job, jobDeploymentStatus="Retrying", failed=1, reason="AppFailed", message="The driver died.")
    says(job, "starting it again, after: The driver died")
    project.set_workload(job, ("Finished", "True", "Failed", "Job status checks fail"))
    reason = "JobStatusCheckTimeoutExceeded"
    project.operate(job, jobDeploymentStatus="Failed", failed=2, reason=reason, message="Job status checks fail")
    with pytest.raises(raybatch.JobFailed, match=f"does not retry after {reason}. Resume the job"):
        job.wait(HANG_SECONDS)
    assert job.status().resubmissions == 1 and job.resume().status().state == "pending"
    assert "status" not in project.rayjob(job) and project.user.get("Secret", f"{job.id}-files")
    assert "spot" not in json.dumps(project.rayjob(job))


def test_a_waiting_client_outlasts_an_expired_login_and_takes_the_new_one(project, submit, capsys):
    job = submit()
    login = project.client._backend.api.login
    has_looked, look = threading.Event(), job._backend.logs
    job._backend.logs = lambda job_id: has_looked.set() or look(job_id)
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(job.wait, HANG_SECONDS)
        wait_for(has_looked.is_set)
        project.cluster.log_in(project.kubeconfig, "expired")
        login.settings = raybatch.Client(namespace=project.name)._backend.api.login.settings
        wait_for(lambda: "Run 'oc login'. The job goes on" in capsys.readouterr().err)
        with pytest.raises(raybatch.Refused, match=r"Run 'oc login'.*GPUs are still held"):
            job.delete()
        write_kubeconfig(project.kubeconfig, "https://127.0.0.1:9", TOKEN + "dana")  # another cluster's
        with pytest.raises(raybatch.Refused, match="Run 'oc login'"):
            job.wait()
        project.operate(job, jobDeploymentStatus="Complete", jobStatus="SUCCEEDED")
        project.cluster.log_in(project.kubeconfig, "dana")
        assert waiting.result().state == "finished"
