"""What a release has promised. Nothing in tests/stored is ever changed or removed; a new format gets a new folder."""

import asyncio
import json
import shutil
import sqlite3
import sys
from contextlib import closing
from functools import partial

import pytest
import ray

import raybatch
from raybatch.output.folder import FORMAT_VERSION, PROGRAM_FORMAT_VERSION
from raybatch.server.batch_queue import BatchQueue
from raybatch.server.options import ServeOptions
from raybatch.server.store import SCHEMA_VERSION, ServerStore
from tests.support import interface
from tests.support.helpers import ROOT, by_id, read_rows

STORED = ROOT / "tests/stored"
JOB = {"model": "echo", "prompt": "Say {{ text }}", "seed": 1, "max_tokens": 9}


def test_every_public_name_flag_and_route_is_still_there_and_a_new_one_is_pinned():
    pinned = json.loads(interface.PINNED.read_text())
    for kind, names in interface.current().items():
        assert not set(pinned[kind]) - interface.kept_by(names), "this breaks a promise"
        assert not names - set(pinned[kind]), "to promise these too, run: python -m tests.support.interface"


def test_todays_formats_have_their_fixtures():
    assert (STORED / f"runs-{FORMAT_VERSION}").is_dir() and (STORED / f"server-{SCHEMA_VERSION}").is_dir()
    assert (STORED / f"programs-{PROGRAM_FORMAT_VERSION}").is_dir()


@pytest.fixture(params=sorted(STORED.glob("runs-*")), ids=lambda path: path.name)
def runs(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "runs")


def test_a_finished_run_opens_and_has_nothing_to_do(runs, server):
    before = read_rows(runs / "finished.parquet")
    done = raybatch.run(runs / "in.jsonl", runs / "finished.parquet", endpoint=server.url, **JOB)
    assert (done.state, done.rows_done, done.rows_failed, done.prompt_tokens) == ("finished", 6, 1, 15)
    assert read_rows(runs / "finished.parquet") == before and not server.bodies
    assert raybatch.compare(runs / "finished.parquet", runs / "interrupted").same == 3


def test_an_interrupted_run_resumes_with_its_hooks_and_seeds(runs, server, local_ray):
    assert raybatch.status(runs / "interrupted").state == "interrupted"
    server.answer = lambda body: f"{body['messages'][0]['content']} {body['seed']}"
    raybatch.run(runs / "in.jsonl", runs / "interrupted", endpoint=server.url, hooks=runs / "hooks.txt", **JOB)
    expected = {key: row["response"] for key, row in by_id(read_rows(runs / "finished.parquet")).items()}
    assert {key: row["response"] for key, row in by_id(read_rows(runs / "interrupted")).items()} == expected
    assert len(server.bodies) == 3


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="to a function's digest, another Python is a change")
def test_a_run_with_function_hooks_and_a_doubled_prefix_resumes_and_then_has_nothing_to_do(server, local_ray, tmp_path):
    folder = shutil.copytree(STORED / "function-hooks-1", tmp_path / "run")

    def rerun(text):
        exec(compile(text, "program", "exec"), program := {"__name__": "__main__"})
        hooks = {name: program[name] for name in ("preprocess", "postprocess")}
        job = {"model": "echo", "endpoint": server.url, "format": "jsonl"}
        return raybatch.run(folder / "in.jsonl", folder / "interrupted", **job | hooks)

    text = (folder / "program.txt").read_text()
    with pytest.raises(raybatch.Refused, match=r"hooks \(preprocess\) changed"):
        rerun(text.replace("Say", "Shout"))
    assert rerun(text).state == rerun(text).state == "finished" and len(server.bodies) == 3
    answers = {key: row["answer"] for key, row in by_id(read_rows(folder / "interrupted")).items()}
    assert answers == {n: f"> echo: Say ROW {n}!" for n in range(6)}


@pytest.mark.slow
def test_a_job_of_steps_that_was_paused_in_its_second_resumes(server, local_ray, tmp_path):
    folder = shutil.copytree(STORED / "steps-1", tmp_path / "job")
    assert [step.rows_done for step in raybatch.status(folder / "paused").steps] == [3, 1]
    with raybatch.session(model="echo", endpoint=server.url) as session:
        assert session.run(folder / "job.yaml").rows_failed == 1
        session.run(folder / "job.yaml", retry_failed=True)
    asked = [(len(body["messages"]), body["seed"]) for body in server.bodies]
    assert len(asked) == 3 and asked[:2] == [(3, 257898820), (1, 1951591764)]
    answers = [each and each["response"] for each in raybatch.results(folder / "paused")["then"].to_pylist()]
    assert answers == ["echo: Why a?", "echo: Why b?", None, "echo: Why c?"]


@pytest.fixture
def echo(echo_session):
    """The shared server and session, with no request counted yet."""
    echo_session[0].bodies = []
    return echo_session


@pytest.mark.slow
@pytest.mark.parametrize("output", ["finished", "finished.jsonl"])
def test_a_finished_job_of_steps_opens_and_its_failed_row_is_retried(echo, tmp_path, output):
    server, session = echo
    folder = shutil.copytree(STORED / "finished-steps-1", tmp_path / "job")
    run = partial(session.run, folder / "job.yaml", folder / output)
    before = raybatch.results(folder / output).to_pylist()
    assert [(step.rows_done, step.rows_failed) for step in run().steps] == [(3, 0), (3, 1)] and not server.bodies
    assert raybatch.results(folder / output).to_pylist() == before and before[1]["error"]
    assert "Step then: finished" in raybatch.status(folder / output)._repr_html_()
    assert run(retry_failed=True).rows_failed == 0 and server.texts == ["Why b?"]
    after = raybatch.results(folder / output).to_pylist()
    assert after.pop(1)["then"]["response"] == "echo: Why b?" and after == [before[0], *before[2:]]


@pytest.mark.slow
def test_the_rows_that_a_finished_job_has_dropped_are_not_asked_again(echo, tmp_path):
    server, session = echo
    folder = shutil.copytree(STORED / "finished-steps-1", tmp_path / "job")
    assert session.run(folder / "dropping.yaml", folder / "dropping", retry_failed=True).rows_failed == 0
    assert server.texts == ["Why b?"] and raybatch.results(folder / "dropping")["item"].to_pylist() == ["b", "c"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["steps", "program"])
def test_a_job_that_was_paused_within_a_row_resumes_from_its_journal(echo, tmp_path, name):
    server, session = echo
    folder = shutil.copytree(STORED / "programs-2", tmp_path / "job")
    shutil.copy(folder / "program.txt", folder / "program.py")
    assert raybatch.status(folder / name).state == "paused"
    done = session.run(folder / f"{name}.yaml", max_cost=100, accept_changes=["endpoint"])  # whose port has changed
    assert done.cost == pytest.approx(6)
    answers = [each and each["response"] for each in raybatch.results(folder / name)["then"].to_pylist()]
    assert list(filter(None, answers)) == [f"echo: Why {part}?" for part in "abc"] and len(server.bodies) == 2


def work_off(store, url, until):
    """The server's own scheduler, with the echo server in the place of its replicas."""

    async def watch():
        job = {"model": "echo", "endpoint": url, "batch_size": 1, "max_error_rate": 1}
        environment = {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
        options = ServeOptions(model="echo", data_dir=str(store.folder))
        running = asyncio.create_task(BatchQueue(store, options, "version", job, environment).run())
        while not until():
            await asyncio.sleep(0.1)
        running.cancel()
        await asyncio.wait([running])

    asyncio.run(asyncio.wait_for(watch(), 120))


@pytest.mark.slow
@pytest.mark.parametrize("stored", sorted(STORED.glob("server-*")), ids=lambda path: path.name)
def test_a_servers_data_folder_opens_and_its_batch_resumes(stored, server, local_ray, tmp_path):
    with closing(ServerStore(shutil.copytree(stored, tmp_path / "data"))) as store:
        assert [each["status"] for each in store.listed("batch", 9, None)] == ["in_progress", "completed"]
        work_off(store, server.url, lambda: not store.active_batches())
        for batch in store.listed("batch", 9, None):
            assert batch["request_counts"] == {"total": 4, "completed": 4, "failed": 0}
            rows = read_rows(store.path_of_file(store.get("file", batch["output_file_id"])["id"]))
            assert sorted(row["custom_id"] for row in rows) == list("abcd")
    assert sorted(server.texts) == ["b", "d"]


def test_a_newer_data_folder_is_refused_plainly(tmp_path):
    with closing(sqlite3.connect(tmp_path / "server.db")) as database:
        database.execute(f"PRAGMA user_version = {SCHEMA_VERSION + 1}")
    with pytest.raises(raybatch.Refused, match="Upgrade raybatch"):
        ServerStore(tmp_path)
