"""A broken engine ends the job, and a slow row holds up nothing. The Ray here has two CPUs."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray

import raybatch
from tests.support.helpers import by_id, numbered, read_rows, rows_done, wait_for
from tests.support.stand_in import JOB, standing_in

pytestmark = [pytest.mark.slow, pytest.mark.new_replicas, pytest.mark.usefixtures("local_ray")]


@pytest.mark.parametrize(("fail_at", "what"), [(0, "failed to start"), (32, "failed")])
def test_an_engine_that_keeps_failing_ends_the_job_with_its_cause(tmp_path, fail_at, what):
    source, journal = numbered(tmp_path / "in.jsonl", 200), tmp_path / "journal"
    failing = standing_in(fail_at=fail_at, journal=journal)
    with failing, pytest.raises(raybatch.JobFailed, match=f"engine {what}, after 3 tries: RuntimeError: CUDA error"):
        raybatch.run(source, tmp_path / "out", **JOB)
    assert journal.read_text().count("start") == 3
    stopped = raybatch.status(tmp_path / "out")
    assert (stopped.state, stopped.rows_done, stopped.rows_failed) == ("failed", 3 * fail_at, 0)
    with standing_in():
        raybatch.run(source, tmp_path / "out", **JOB)
    assert len(by_id(read_rows(tmp_path / "out"))) == 200


@pytest.mark.parametrize("where", ["engine start", "second batch", "preprocess"])
def test_a_process_that_keeps_dying_is_not_retried_for_ever(tmp_path, where):
    fail_at = {"engine start": 0, "second batch": 32}.get(where)
    hooks = {"preprocess": lambda row: os._exit(1)} if where == "preprocess" else {}
    with standing_in(fail_at=fail_at, how="exit"), pytest.raises(raybatch.JobFailed, match="kept dying"):
        raybatch.run(numbered(tmp_path / "in.jsonl", 2000), tmp_path / "out", **JOB, **hooks)
    assert raybatch.status(tmp_path / "out").rows_failed == 0


def test_a_replica_needs_nothing_of_preprocess(tmp_path):
    class OnlyForReaders:
        def __call__(self, row):
            return {}

        def __reduce__(self):
            def load():
                assert not ray.get_runtime_context().get_actor_id(), "a replica has loaded preprocess"
                return lambda row: {"prompt": None, "messages": [{"role": "user", "content": "from the hook"}]}

            return load, ()

    with standing_in():
        raybatch.run(numbered(tmp_path / "in.jsonl", 1), tmp_path / "out", preprocess=OnlyForReaders(), **JOB)
    assert read_rows(tmp_path / "out")[0]["response"].startswith("from the hook|")


def test_results_that_cannot_be_written_end_the_job_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr("raybatch.runner.worker_reports.partial", lambda *_, **__: lambda items: 1 / 0)  # finish_rows
    with standing_in(seconds=1, capacity=1), pytest.raises(raybatch.JobFailed, match="Cannot write the results: Zero"):
        raybatch.run(numbered(tmp_path / "in.jsonl", 4000), tmp_path / "out", **JOB)
    assert raybatch.status(tmp_path / "out").rows_done == 0


def test_two_replicas_share_a_small_file_and_a_slow_row_holds_up_no_other(tmp_path):
    source, output = numbered(tmp_path / "in.jsonl", 24), tmp_path / "out"
    with standing_in(seconds=0.3, capacity=2, held={"row 0": tmp_path / "go"}), ThreadPoolExecutor() as pool:
        job = pool.submit(raybatch.run, source, output, concurrency=2, part_rows=1, **JOB)
        wait_for(lambda: rows_done(output) >= 23 or job.done())
        done, state = sorted(by_id(read_rows(output))), raybatch.status(output).state
        (tmp_path / "go").touch()
        assert (done, state) == (list(range(1, 24)), "running")
        assert job.result().state == "finished"
    assert len({row["response"].split("|")[1] for row in read_rows(output)}) == 2


def test_a_slow_model_is_committed_by_the_clock_and_not_by_the_batch(tmp_path, monkeypatch):
    monkeypatch.setattr("raybatch.runner.checkpoint.COMMIT_SECONDS", 1)
    with standing_in(seconds=0.15, capacity=1):
        raybatch.run(numbered(tmp_path / "in.jsonl", 32), tmp_path / "out", **JOB)
    assert len(list((tmp_path / "out").glob("part-*"))) >= 3
