"""A real S3 server that falters. Where the length of an outage matters, the clock of the retries is a stand-in."""

import json
import random
import socket
import threading
import time

import pytest
import ray

import raybatch
from raybatch import models, storage
from raybatch.request import images
from tests.support.helpers import numbered, picture, wait_for
from tests.support.s3_proxy import RESET, cut_short, error
from tests.support.stand_in import JOB, standing_in
from tests.support.store_chaos import StoreChaos
from tests.test_commit_protocol import ROWS, Session
from tests.test_lost_results import answers_on, finished

FAULTS = {
    "503": lambda call: error(503, "ServiceUnavailable"),
    "reset": lambda call: RESET,
    "lost reply": lambda call: call.forward() and RESET,
    "half a reply": lambda call: cut_short(call.forward()) if call.kind in ("GET", "LIST") else RESET,
}


@pytest.fixture
def clock(monkeypatch):
    """Seconds that the retries have slept, in no time."""

    class Clock:
        now = 0

        def monotonic(self):
            return self.now

        def sleep(self, seconds):
            self.now += seconds

    monkeypatch.setattr("tenacity.time", made := Clock())
    monkeypatch.setattr("tenacity.nap.time", made)
    return made


@pytest.mark.slow
@pytest.mark.usefixtures("local_ray")
def test_a_run_outlasts_an_outage_with_its_engine_and_says_so(s3, s3_server, faulty, tmp_path, capsys):
    s3_server.fs.put_file(str(numbered(tmp_path / "in.jsonl", 200)), f"{s3}/in.jsonl")
    is_over, said, chance = threading.Event(), [], random.Random(0)

    def outage(call):
        said.append(capsys.readouterr().err)
        if "store is not answering" in "".join(said):
            is_over.set()
        if call.kind == "PUT" and "part-000002" in call.key and not is_over.is_set():
            return chance.choice([FAULTS["503"], FAULTS["reset"]])(call)

    faulty.fault = outage
    with standing_in(journal=tmp_path / "journal"):
        raybatch.run(f"{s3}/in.jsonl", f"{s3}/out", format="jsonl", part_rows=20, **JOB)
    asked = (tmp_path / "journal").read_text().splitlines()
    assert is_over.is_set() and len(asked) == len(set(asked)) == 201 and len(answers_on(s3_server, f"{s3}/out")) == 200


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_every_kind_of_call_gets_through_a_fault(s3, s3_server, faulty, tmp_path, clock, fault):
    s3_server.fs.put_file(str(numbered(tmp_path / "in.jsonl", ROWS)), source := f"{s3}/in.jsonl")
    struck = set()

    def once_each(call):
        if (call.kind, call.key) not in struck:
            struck.add((call.kind, call.key))
            return FAULTS[fault](call)

    faulty.fault = once_each
    with storage.job_retries():
        for fields in ({"failing": {1}}, {"retry_failed": True}, {"overwrite": True}):
            struck.clear()
            finished(source, f"{s3}/out.jsonl", **fields)
            lines = list(map(json.loads, s3_server.fs.cat_file(f"{s3}/out.jsonl").splitlines()))
            assert [row["id"] for row in lines] == list(range(ROWS))
            assert [row["id"] for row in lines if row["error"]] == list(fields.get("failing", ()))
    assert {kind for kind, _ in struck} == {"GET", "HEAD", "LIST", "PUT", "DELETE"}


def test_commits_model_copies_and_images_outlast_ten_minutes_and_not_an_hour(
    s3, s3_server, faulty, clock, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    files = {"m/config.json": b"{}", "m/model.safetensors": b"weights", "a.png": picture("red")}
    s3_server.fs.pipe({f"{s3}/{name}": data for name, data in files.items()})
    model, session = models.resolve(f"{s3}/m"), Session(numbered(tmp_path / "in.jsonl", ROWS), f"{s3}/out")
    monkeypatch.setattr("random.uniform", lambda low, high: high * 20)  # fewer tries in the same time
    with storage.job_retries():
        for work in (model.local_source, lambda: session.answer([0], "a"), lambda: images.load(f"{s3}/a.png")):
            end = clock.now + 660
            faulty.fault = lambda call, end=end: error(503, "ServiceUnavailable") if clock.now < end else None
            work()
            assert clock.now >= end
        faulty.fault, begun = FAULTS["503"], clock.now
        with pytest.raises(
            raybatch.JobFailed, match=r"a\.png: the store has failed for .* \(HTTP 503"
        ):  # no row's error
            images.load(f"{s3}/a.png")
    assert clock.now - begun < 3600


@pytest.mark.slow
def test_a_request_that_hangs_is_sent_again(s3, s3_server, faulty, monkeypatch):
    monkeypatch.setattr("s3fs.S3FileSystem.read_timeout", 1)
    calls = []
    faulty.fault = lambda call: calls.append(call) or (len(calls) == 1 and wait_for(lambda: len(calls) > 1) and None)
    with storage.job_retries():
        storage.replace(*storage.locate(f"{s3}/a"), b"whole")
    assert s3_server.fs.cat_file(f"{s3}/a") == b"whole"


def test_a_model_that_changes_before_it_is_copied_is_not_loaded(s3, s3_server, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    s3_server.fs.pipe({f"{s3}/config.json": b"{}", f"{s3}/model.safetensors": b"first"})
    model = models.resolve(s3)
    s3_server.fs.pipe_file(f"{s3}/model.safetensors", b"later")
    with pytest.raises(raybatch.JobFailed, match="model's files changed during the run"):
        model.local_source()


def test_a_conflict_on_a_part_is_tried_again(s3, s3_server, faulty, tmp_path):
    conflicts = [error(409, "ConditionalRequestConflict")]
    faulty.fault = lambda call: conflicts.pop() if call.kind == "PUT" and "/part-" in call.key and conflicts else None
    finished(numbered(tmp_path / "in.jsonl", ROWS), s3, format="jsonl")
    assert not conflicts and answers_on(s3_server, s3) == ["first"] * ROWS


@pytest.mark.slow
@pytest.mark.usefixtures("local_ray")
@pytest.mark.parametrize("lacks", ["conditions", "checksums"])
def test_an_older_store_works(s3, s3_server, faulty, tmp_path, capsys, lacks):
    unknown = ("if-none-match", "if-match") if lacks == "conditions" else ("x-amz-checksum-", "x-amz-trailer")

    def refuse(call):
        if call.kind == "PUT" and any(name.lower().startswith(unknown) for name in call.headers):
            return error(501, "NotImplemented") if lacks == "conditions" else error(400, "InvalidArgument")

    faulty.fault = refuse
    finished(source := numbered(tmp_path / "in.jsonl", ROWS), s3, failing={1}, format="jsonl")
    with standing_in():
        assert raybatch.run(source, s3, format="jsonl", retry_failed=True, **JOB).rows_failed == 0
    assert ("ignores conditional writes" in capsys.readouterr().err) == (lacks == "conditions")


@pytest.mark.slow
@pytest.mark.usefixtures("local_ray")
def test_seeded_faults_of_the_store_with_kills_second_drivers_retries_and_overwrites(s3_server, tmp_path):
    found = StoreChaos(s3_server, tmp_path, ray.get_runtime_context().gcs_address, seed=1, rounds=1).run(faults=1)
    assert not any(found["harm"].values()), found
    assert sum(found["store faults"].values()) >= 30 and len(found["events"]) == 4


def test_a_refusal_of_the_store_is_not_waited_for(s3, faulty, tmp_path, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: pytest.fail("it waited"))
    faulty.fault = lambda call: error(403, "AccessDenied")
    with pytest.raises(raybatch.Refused, match=r"Cannot use the output.*PermissionError"):
        raybatch.run(numbered(tmp_path / "in.jsonl", 1), s3, **JOB)


@pytest.mark.slow
@pytest.mark.parametrize("write", ["create", "replace", "compare_and_swap", "upload"])
def test_an_upload_that_ends_after_its_headers_leaves_no_empty_file(s3, s3_server, faulty, tmp_path, clock, write):
    fs, path = storage.locate(f"{s3}/file")
    if write != "create":
        s3_server.fs.pipe_file(path, b"old")
    seen = []

    def hang_up_once(call):
        if call.kind == "PUT" and not seen:
            headers = "".join(f"{name}: {value}\r\n" for name, value in call.headers.items() if name != "Expect")
            with socket.create_connection(("127.0.0.1", s3_server.port)) as connection:
                connection.sendall(f"PUT {call.key} HTTP/1.1\r\n{headers}\r\n".encode())
                connection.shutdown(socket.SHUT_WR)
                connection.recv(1)
            seen.append(s3_server.fs.exists(path) and s3_server.fs.cat_file(path))
            return RESET

    faulty.fault = hang_up_once
    (local := tmp_path / "file").write_bytes(b"new")
    arguments = {"compare_and_swap": (path, b"old", b"new"), "upload": (str(local), path)}.get(write, (path, b"new"))
    getattr(storage, write)(fs, *arguments)
    assert seen == [write != "create" and b"old"] and s3_server.fs.cat_file(path) == b"new"
