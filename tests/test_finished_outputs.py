"""A good output is never destroyed, a bad one is never called finished, and it holds only what it was told to keep."""

import itertools
import json
import os
import random
import shutil
import threading
from datetime import UTC, datetime
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raybatch
from raybatch import cli
from raybatch.output import status
from raybatch.output.folder import OutputFolder
from raybatch.runner import finalizing
from tests.support.helpers import by_id, numbered, read_rows, wait_for, write_jsonl
from tests.support.openai_server import text_of
from tests.support.stand_in import JOB
from tests.test_commit_protocol import ROWS, Session, killed_at

pytestmark = pytest.mark.slow
STEPS = [{"name": "first", "prompt": "{{ text }}"}, {"name": "second", "prompt": "On {{ first.response }}"}]


@pytest.fixture
def echo(echo_session):
    server, session = echo_session
    server.fault = lambda body: None
    server.bodies.clear()
    return server, session


def expired_key(*spared):
    return lambda body: None if text_of(body) in spared else (401, {}, "The key has expired.")


def responses(output):
    return raybatch.results(output)["response"].to_pylist()


@pytest.mark.parametrize(("store", "name"), [("disk", "out"), ("disk", "out.csv"), ("s3", "out"), ("s3", "out.jsonl")])
def test_a_finished_output_stays_until_its_replacement_is_complete(request, echo, tmp_path, store, name):
    server, session = echo
    output = f"{request.getfixturevalue('s3') if store == 's3' else tmp_path}/{name}"
    fs, path = raybatch.storage.locate(output)
    source = numbered(tmp_path / "in.jsonl", 4)

    def visible():
        return {each: fs.cat_file(each) for each in fs.find(path) if "/_raybatch/" not in each}

    session.run(source, output, prompt="old {{ id }}")
    before = visible()
    server.fault = expired_key()
    with pytest.raises(raybatch.JobFailed, match="expired") as failure:
        session.run(source, output, prompt="new {{ id }}", overwrite=True)
    assert visible() == before and responses(output) == [f"echo: old {index}" for index in range(4)]
    found = raybatch.status(output)
    assert (found.state, found.replacement.state, failure.value.status.state) == ("finished", "failed", "failed")
    assert "A replacement is under way" in str(found) and "expired" in str(found)
    assert "It is failed, with 0 of 4 rows" in found._repr_html_()

    assert session.run(source, output, prompt="old {{ id }}").state == "finished" and visible() == before
    with pytest.raises(raybatch.Refused, match="different job"):
        session.run(source, output, prompt="third {{ id }}")

    server.fault = lambda body: None
    done = session.run(source, output, prompt="new {{ id }}")
    assert (done.state, done.replacement, len(done.attempts)) == ("finished", None, 2)
    assert responses(output) == [f"echo: new {index}" for index in range(4)]
    assert not any(b"old 1" in data for data in visible().values())
    assert not [each for each in fs.find(path.rpartition("/")[0]) if "/replacements/" in each]


@pytest.mark.parametrize("name", ["out", "out.jsonl"])
def test_a_kill_at_any_write_while_a_replacement_takes_over_leaves_one_whole_output(echo, tmp_path, name):
    from raybatch.runner import output_replacement

    _, session = echo
    source, start = numbered(tmp_path / "in.jsonl", 3), tmp_path / "start"
    old, new = ([f"echo: {word} {index}" for index in range(3)] for word in ("old", "new"))
    session.run(source, start / name, prompt="old {{ id }}", part_rows=2)
    with mock.patch.object(output_replacement, "install"):
        session.run(source, start / name, prompt="new {{ id }}", part_rows=2, overwrite=True)
    for step in itertools.count():
        output, was_killed = shutil.copytree(start, tmp_path / str(step)) / name, True
        with killed_at(step):
            output_replacement.install(OutputFolder(str(output)))
            was_killed = False
        assert responses(output) in (old, new)
        if output.suffix or (output / "_SUCCESS").exists():
            assert sorted(row["response"] for row in read_rows(output)) in (old, new)
        output_replacement.install(OutputFolder(str(output)))
        assert sorted(row["response"] for row in read_rows(output)) == new
        assert raybatch.status(output).state == "finished"
        if not was_killed:
            break
    assert step > 20


def test_a_replacement_of_steps_goes_on_where_it_stopped_and_can_be_retried(echo, tmp_path):
    server, session = echo
    source, output = numbered(tmp_path / "in.jsonl", 3), tmp_path / "out.jsonl"
    session.run(source, output)
    before = output.read_bytes()
    expired = expired_key("row 0", "row 1", "row 2")
    all_in_the_second_step = threading.Barrier(3)

    def expired_once_the_first_step_is_answered(body):
        if fault := expired(body):
            all_in_the_second_step.wait(60)
        return fault

    server.fault = expired_once_the_first_step_is_answered
    with pytest.raises(raybatch.JobFailed, match=r"Step second.*expired"):
        session.run(source, output, steps=STEPS, overwrite=True)
    assert output.read_bytes() == before
    assert [step.state for step in raybatch.status(output).replacement.steps] == ["failed", "failed"]

    server.bodies.clear()
    server.fault = lambda body: (413, {}, "Not this one.") if text_of(body) == "On echo: row 1" else None
    assert session.run(source, output, steps=STEPS).rows_failed == 1
    assert all(text.startswith("On") for text in server.texts)
    server.fault = lambda body: None
    done = session.run(source, output, steps=STEPS, retry_failed=True)
    assert [step.rows_done for step in done.steps] == [3, 3]
    assert [row["second"]["response"] for row in read_rows(output)] == [f"echo: On echo: row {n}" for n in range(3)]


def test_a_replacement_in_which_most_rows_fail_replaces_nothing(echo, tmp_path):
    _, session = echo
    source, output = numbered(tmp_path / "in.jsonl", 30), tmp_path / "out.parquet"
    session.run(source, output)
    before = output.read_bytes()
    write_jsonl(source, ({"text": None if index else "one"} for index in range(30)))
    with pytest.raises(raybatch.JobFailed, match="29 of 30"):
        session.run(source, output, overwrite=True)
    assert output.read_bytes() == before and raybatch.status(output).state == "finished"


@pytest.mark.parametrize("name", ["out", "out.parquet"])
def test_an_empty_input_never_replaces_results(tmp_path, capsys, name):
    (tmp_path / "in").mkdir()
    source, output = numbered(tmp_path / "in/a.jsonl", ROWS), tmp_path / name
    Session(source.parent, output).complete(random.Random(0), "kept")
    source.unlink()
    flags = [f"--{name}={value}" for name, value in JOB.items()]
    assert cli.main(["run", str(source.parent), "-o", str(output), "--overwrite", "--allow-empty", *flags]) == 0
    assert "these results are kept" in capsys.readouterr().err
    assert responses(output) == ["kept"] * ROWS and raybatch.status(output).state == "finished"


def test_a_job_that_fails_or_pauses_gives_its_status(echo, tmp_path, capsys):
    server, session = echo
    source = numbered(tmp_path / "in.jsonl", 3)
    with pytest.raises(raybatch.Paused) as pause:
        session.run(source, tmp_path / "paused", token_prices="1,1", max_cost=0)
    assert (pause.value.status.state, pause.value.status.rows_total) == ("paused", 3)
    server.fault = expired_key()
    words = ["run", str(source), "-o", str(tmp_path / "out"), "--model=echo", f"--endpoint={server.url}", "--json"]
    assert cli.main(words) == 1
    printed = json.loads(capsys.readouterr().out)
    assert (printed["state"], printed["rows_total"], printed["rows_done"]) == ("failed", 3, 0)
    assert "The key has expired" in printed["message"]


@pytest.mark.parametrize("has_rows_to_ask", [True, False])
def test_a_driver_that_assembles_a_file_is_seen_running_from_elsewhere(echo, tmp_path, monkeypatch, has_rows_to_ask):
    _, session = echo
    source, output, states = numbered(tmp_path / "in.jsonl", 2), tmp_path / "out.jsonl", []
    if not has_rows_to_ask:
        session.run(source, output)
        output.unlink()
    monkeypatch.setattr(status, "HEARTBEAT_SECONDS", 0.05, raising=False)
    assemble, clock = finalizing.write_single_file, mock.Mock(wraps=datetime)
    clock.now.side_effect = lambda zone: datetime.now(UTC).replace(year=2100)

    def much_later(parts):
        with mock.patch.object(status, "datetime", clock), mock.patch("socket.gethostname", lambda: "elsewhere"):
            states.append(wait_for(lambda: raybatch.status(output).state == "running", 30))
        assemble(parts)

    monkeypatch.setattr(finalizing, "write_single_file", much_later)
    assert len(session.run(source, output).attempts) == 1 and states == [True]
    wait_for(lambda: not any(thread.name == "raybatch-heartbeat" for thread in threading.enumerate()))


def everything_in(folder):
    """The text of every file, with tables decoded."""
    found = []
    for path in (each for each in folder.rglob("*") if each.is_file()):
        if path.suffix == ".parquet":
            found.append(str(pq.read_table(path).to_pylist()))
        elif path.suffix == ".arrows":
            found.append(str(pa.ipc.open_stream(path.read_bytes()).read_all().to_pylist()))
        else:
            found.append(os.fsdecode(path.read_bytes()))
    return "\n".join(found)


PRIVATE = {
    "columns": {"columns": ["id"]},
    "postprocess": {"postprocess": lambda row: {"id": row["id"], "answer": row["response"]}},
    "steps": {"columns": ["id"], "steps": [STEPS[0], {"name": "second", "prompt": "{{ id }} {{ ssn }}"}]},
    "for_each": {"columns": ["id"], "for_each": "tags", "prompt": "{{ item }} {{ text }}"},
    "follows": {"columns": ["id"], "steps": [STEPS[0], {"name": "second", "follows": "first", "prompt": "{{ id }}"}]},
}


@pytest.mark.parametrize("case", PRIVATE)
def test_a_finished_output_holds_nothing_of_a_dropped_column(echo, tmp_path, monkeypatch, case):
    server, session = echo
    monkeypatch.setattr(server, "answer", lambda body: "fine")
    rows = [{"id": n, "text": f"private text {n}", "ssn": f"private ssn {n}", "tags": ["a", "b"]} for n in range(3)]
    source, output = write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / "outputs/out.jsonl"
    server.fault = lambda body: (413, {}, "Not this one.") if "1" in text_of(body) else None
    assert session.run(source, output, **PRIVATE[case]).rows_failed
    assert "fine" in (stored := everything_in(output.parent)) and "private" not in stored

    refused = {text for text in server.texts if "1" in text}
    server.fault = lambda body: None
    server.bodies.clear()
    assert not session.run(source, output, **PRIVATE[case], retry_failed=True).rows_failed
    assert refused <= set(server.texts) and all("1" in text for text in server.texts)
    assert "private" not in everything_in(output.parent)


def test_prompts_are_kept_when_they_read_no_dropped_column(echo, tmp_path):
    _, session = echo
    source = write_jsonl(tmp_path / "in.jsonl", [{"id": 0, "text": "public", "ssn": "private"}])
    session.run(source, tmp_path / "out", prompt="Say {{ text }}", columns="id,text")
    assert "user: Say public" in everything_in(tmp_path / "out") and "private" not in everything_in(tmp_path / "out")
    assert list(by_id(read_rows(tmp_path / "out"))) == [0]
    for name, hook in (("whole", dict), ("redacted", lambda row: row | {"text": "x", "response": "y"})):
        session.run(source, tmp_path / name, prompt="Say {{ text }}", postprocess=hook)
        assert ("user: Say public" in everything_in(tmp_path / name)) == (name == "whole")


def test_a_value_that_postprocess_drops_from_some_rows_stays_in_no_prompt(echo, tmp_path):
    def postprocess(row):
        return {"id": row["id"]} | ({} if row["id"] else {"text": row["text"]})

    source = write_jsonl(tmp_path / "in.jsonl", [{"id": 0, "text": "public"}, {"id": 1, "text": "private"}])
    echo[1].run(source, tmp_path / "out", postprocess=postprocess)
    assert "public" in everything_in(tmp_path / "out") and "private" not in everything_in(tmp_path / "out")
