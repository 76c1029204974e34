"""Rerunning the command is the resume, and results of different jobs never mix."""

import dataclasses
import json
import os
import shutil
import subprocess
import sys

import pytest

import raybatch
from raybatch import models
from raybatch.datatypes import Answer, Item, Result
from raybatch.job.fields import load_job
from raybatch.output.folder import OutputFolder
from raybatch.pipeline.resolved_job import resolve_job
from raybatch.runner import plan as planning
from raybatch.runner.plan import recognise_input
from raybatch.user_code import code_digest
from tests.support.helpers import by_id, numbered, read_rows, write_jsonl
from tests.support.openai_server import text_of


@pytest.fixture
def interrupted(run, server, tmp_path):
    """Runs a job of 20 rows that was stopped after 8."""
    source = numbered(tmp_path / "in.jsonl", 20)
    (tmp_path / "hooks.py").write_text("def preprocess(row):\n    return {}\n")

    def rerun(source=source, **changes):
        fields = {"hooks": tmp_path / "hooks.py", "prompt": "{{ text }}", "temperature": 0.5, "seed": 3}
        return run(source, "out", **fields | changes)

    server.fault = lambda body: (401, {}, "stop") if len(server.bodies) > 8 else None
    with pytest.raises(raybatch.JobFailed):
        rerun(batch_size=1)
    server.delay(0)
    return rerun


def test_a_changed_job_is_refused_by_name_and_an_unchanged_one_goes_on(interrupted, server, tmp_path, capsys):
    source, other = tmp_path / "in.jsonl", tmp_path / "other.py"
    other.write_text("def preprocess(row):\n    return {'a': 1}\n")
    changes = {
        "temperature was 0.5 and is now 0.7": {"temperature": 0.7},
        "max_tokens was 512 and is now 9": {"max_tokens": 9},
        "model was echo and is now other": {"model": "other"},
        "prompt was": {"prompt": "Say {{ text }}"},
        "system was not set": {"system": "Be brief."},
        "seed was 3": {"seed": 4},
        r"hooks \(preprocess\) changed": {"hooks": other},
        "output_schema was not set": {"postprocess": dict, "output_schema": {"id": "int64"}},
        "format was 'parquet'": {"format": "jsonl"},
        "engine setting dtype": {"engine_kwargs": {"dtype": "half"}},
    }
    for message, change in changes.items():
        with pytest.raises(raybatch.Refused, match=message):
            interrupted(**change)

    before, text = source.stat(), source.read_text()
    source.write_text(text.replace("row 1", "ROW 1"))
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(raybatch.Refused, match=r"the input changed \(in.jsonl\)"):
        interrupted()

    source.write_text(text)
    copy = shutil.move(source, tmp_path / "renamed.jsonl")
    server.bodies.clear()
    left = set(range(20)) - by_id(read_rows(tmp_path / "out")).keys()
    assert sorted(by_id(interrupted(copy, concurrency=2, batch_size=5, part_rows=4))) == list(range(20))
    assert sorted(server.texts) == sorted(f"row {index}" for index in left) and len(left) == 12

    server.bodies.clear()
    capsys.readouterr()
    assert len(interrupted(copy)) == 20
    assert "Nothing to do" in capsys.readouterr().err and not server.bodies


@pytest.mark.slow
def test_a_rows_seed_follows_from_its_position_alone(interrupted, run, server, tmp_path):
    interrupted()
    resumed = {text_of(body): body["seed"] for body in server.bodies}
    server.bodies.clear()
    rows = [{"text": f"row {index}"} for index in range(19)] + [{"text": "row 19", "sampling_params": {"seed": 0}}]
    run(write_jsonl(tmp_path / "again.jsonl", rows), seed=3, batch_size=7)
    assert {text_of(body): body["seed"] for body in server.bodies} == resumed | {"row 19": 0}
    assert len(set(resumed.values())) == 20 and resumed["row 0"] == 1968966532


@pytest.mark.slow
def test_overwrite_removes_only_raybatchs_files_and_only_once_the_job_is_sound(interrupted, tmp_path):
    (tmp_path / "out/_notes.txt").write_text("mine")
    with pytest.raises(raybatch.Refused, match="typo"):
        interrupted(overwrite=True, engine_kwargs={"typo": 1})
    assert len(read_rows(tmp_path / "out")) == 8
    rows = interrupted(overwrite=True, prompt="new {{ id }}")
    assert sorted(row["response"] for row in rows) == sorted(f"echo: new {index}" for index in range(20))
    assert (tmp_path / "out/_notes.txt").read_text() == "mine"


@pytest.mark.slow
def test_a_job_that_committed_nothing_can_be_corrected_without_overwrite(run, server, tmp_path):
    server.fault = lambda body: (404, {}, "no such model") if body["model"] == "typo" else None
    with pytest.raises(raybatch.JobFailed, match="no such model"):
        run(numbered(tmp_path / "in.jsonl", 2), model="typo")
    assert len(run(tmp_path / "in.jsonl")) == 2


@pytest.mark.parametrize("output", ["out", "out.jsonl"])
@pytest.mark.slow
def test_retry_failed_redoes_the_failed_rows_only(run, server, tmp_path, output):
    source = numbered(tmp_path / "in.jsonl", 12)
    server.fault = lambda body: (413, {}, "no") if text_of(body) in ("row 1", "row 6", "row 7") else None
    first = by_id(run(source, output, part_rows=4))
    server.fault = lambda body: (413, {}, "still no") if text_of(body) == "row 7" else None
    server.answer = lambda body: "second"
    server.bodies.clear()
    second = by_id(run(source, output, retry_failed=True))
    assert sorted(server.texts) == ["row 1", "row 6", "row 7"]
    assert [key for key in sorted(first) if first[key] != second[key]] == [1, 6, 7]
    assert second[1]["response"] == "second" and "still no" in second[7]["error"]
    done = raybatch.status(tmp_path / output)
    assert (done.state, done.rows_done, done.rows_failed) == ("finished", 12, 1)


@pytest.mark.slow
def test_a_damaged_part_is_named_and_deleting_it_mends_the_run(run, tmp_path):
    source = numbered(tmp_path / "in.jsonl", 6)
    run(source, "out", part_rows=2)
    part = tmp_path / "out/part-000001.parquet"
    part.write_bytes(part.read_bytes()[:50])
    with pytest.raises(raybatch.Refused, match=r"part-000001.parquet is not as raybatch wrote it"):
        run(source, "out")
    part.unlink()
    assert sorted(by_id(run(source, "out"))) == list(range(6))


def test_the_run_record_holds_the_facts_and_no_secret(run, server, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-very-secret")
    server.fault = lambda body: (413, {}, "sk-very-secret may not") if text_of(body) == "row 0" else None
    run(numbered(tmp_path / "in.jsonl", 3), "out", format="jsonl")
    assert server.headers[0]["Authorization"] == "Bearer sk-very-secret"
    assert not any(b"very-secret" in file.read_bytes() for file in (tmp_path / "out").rglob("*") if file.is_file())
    plan = json.loads((tmp_path / "out/_raybatch/plan.json").read_text())
    assert (plan["format_version"], plan["job"]["model"], len(plan["input"]["files"][0]["digest"])) == (1, "echo", 64)
    [attempt] = raybatch.status(tmp_path / "out").attempts
    assert (attempt["state"], attempt["completion_tokens"], attempt["hardware"]["cpus"]) == ("finished", 4, 2)
    assert attempt["versions"]["ray"] and attempt["seconds"] > 0
    job = load_job({"input": "a", "output": "b", "model": "m", "engine_kwargs": {"hf_token": "hf_secret"}})
    assert "hf_secret" not in f"{job!r} {resolve_job(job).job_record()} {resolve_job(job).fingerprint()}"


def planned(tmp_path, **fields):
    """Plans a job, and leaves a part so that the run counts as begun."""
    job = load_job({"input": numbered(tmp_path / "in.jsonl", 1), "output": tmp_path / "out"} | fields)
    folder = OutputFolder(job.output)
    plan = planning.make_plan(*recognise_input(job), folder)
    if not plan.is_stored:
        planning.store_plan(plan, folder)
        (tmp_path / "out/part-000000.parquet").touch()
    return plan


def test_an_object_among_the_settings_is_stored_without_what_its_repr_hides(tmp_path):
    kind = dataclasses.make_dataclass("Config", [("api_key", str, dataclasses.field(repr=False))])
    planned(tmp_path, model="echo", endpoint="http://127.0.0.1:9/v1", engine_kwargs={"config": kind("very-secret")})
    stored = (tmp_path / "out/_raybatch/plan.json").read_text()
    assert "Config()" in stored and "very-secret" not in stored


def test_a_run_keeps_its_commit_when_the_branch_moves(tmp_path, monkeypatch):
    branches = {None: "a" * 40, "v1": "a" * 40, "v2": "c" * 40}

    def download(name, file, revision):
        path = tmp_path / branches.get(revision, revision) / file
        write_jsonl(path, [{}])
        return path

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert planned(tmp_path, model="org/m").model.commit == "a" * 40
    branches[None] = "b" * 40
    assert planned(tmp_path, model="org/m").model.commit == "a" * 40
    assert planned(tmp_path, model="org/m", revision="v1").is_stored
    with pytest.raises(raybatch.Refused, match=r"commit was a{40} and is now c{40}"):
        planned(tmp_path, model="org/m", revision="v2")


def test_a_model_folder_may_move_but_not_be_retrained(tmp_path):
    write_jsonl(tmp_path / "model/config.json", [{}])
    (tmp_path / "model/model.safetensors").write_bytes(b"a" * (20 << 20))
    planned(tmp_path, model=tmp_path / "model")
    moved = shutil.copytree(tmp_path / "model", tmp_path / "moved")
    assert planned(tmp_path, model=moved).model == models.resolve(str(moved))
    (tmp_path / "model/model.safetensors").write_bytes(b"a" * (15 << 20) + b"b" * (5 << 20))
    with pytest.raises(raybatch.Refused, match="model's files changed"):
        planned(tmp_path, model=tmp_path / "model")


PROGRAM = """
from raybatch.user_code.code_digest import digest
LABELS, PREFIX = {"a", "b", "c"}, %r
def helper(text):
    return %s + text
print(digest(lambda row: {"prompt": helper(row["text"]), "known": [x for x in row if x in LABELS]}))
"""


def test_a_functions_digest_follows_its_helpers_and_constants_and_nothing_else():
    def digest(prefix, expression, comment=""):
        return subprocess.check_output([sys.executable, "-c", comment + PROGRAM % (prefix, expression)])

    original = digest("Say ", "PREFIX")
    assert original == digest("Say ", "PREFIX", "# moved down a line\n")
    assert original not in (digest("Shout ", "PREFIX"), digest("Say ", "PREFIX.lower()"))
    assert code_digest.digest(None) is None


def test_a_run_of_scores_that_began_without_the_column_confidence_goes_on_without_it(tmp_path, monkeypatch):
    download = lambda name, file, revision: write_jsonl(tmp_path / "main" / file, [{}])  # noqa: E731
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    job = {"model": "org/m", "choices": "yes,no", "scores": True}
    assert "confidence" in planned(tmp_path, **job).resolved.task.columns.names
    record = tmp_path / "out/_raybatch/plan.json"
    record.write_text(record.read_text().replace('"fingerprint version": 4', '"fingerprint version": 3'))
    resumed = planned(tmp_path, **job)
    result = Result([Answer("no", "stop")], 1, 1, prediction={"scores": {"yes": 0.25, "no": 0.75}})
    values = resumed.resolved.task.results(Item(0, {}), result)
    assert resumed.is_stored and list(values) == resumed.resolved.task.columns.names and "confidence" not in values
