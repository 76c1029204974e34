"""What travels to a cluster, and what is refused before it does. No cluster here."""

import functools
import io
import json
import os
import re
import runpy
import subprocess
import sys
import threading
import xml.etree.ElementTree
import zipfile
from textwrap import shorten as short

import pytest

from raybatch import JobStatus, Refused
from raybatch.job.fields import load_job
from raybatch.pipeline.resolved_job import resolve_job
from raybatch.remote import launch
from raybatch.remote.hook_source import as_file
from raybatch.remote.submission import pack
from raybatch.steps.definition import steps_of
from tests.support.helpers import ROOT, numbered

LABELS, DIGITS, LOCK = {"b": (1, 2.5), "a": {"x", "y"}}, re.compile(r"\d+"), threading.Lock()
JOB = {"output": "s3://b/out", "model": "org/m"}


def helper(text: threading.Lock, width=20, *, mark=LABELS["b"]):
    return f"{short(DIGITS.sub('#', text), width)}{mark[1]}"


@functools.cache
def cached(text):
    return text


def test_hooks_travel_with_their_imports_functions_and_constants(tmp_path):
    suffix = "!"

    def preprocess(row):
        return {"prompt": helper(xml.etree.ElementTree.fromstring(row["text"]).text) + suffix}

    _, postprocess = lambda row: {"wrong": 1}, lambda row: {"labels": [(lambda x: x)(name) for name in LABELS]}
    (tmp_path / "hooks.py").write_text(as_file({"preprocess": preprocess, "postprocess": postprocess}))
    code = "from hooks import *; print(preprocess({'text': '<a>row 12</a>'}), postprocess({}))"
    printed = subprocess.check_output([sys.executable, "-S", "-c", code], cwd=tmp_path, text=True)
    assert printed == "{'prompt': 'row #2.5!'} {'labels': ['b', 'a']}\n"


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (lambda row: LOCK, "uses 'LOCK', which is a lock"),
        (lambda row: cached(row), "uses 'cached'"),
        (functools.partial(dict), "is a partial"),
        (eval("lambda row: row"), "source of preprocess cannot be found"),
    ],
)
def test_anything_else_is_refused_by_name(hook, message):
    with pytest.raises(Refused, match=message):
        as_file({"preprocess": hook})


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = [".git/objects/pack", ".env", "env/pyvenv.cfg", "env/lib.py", "helper.py", "secret.json", "model.pt"]
    for name in [*names, "notes.md", "a.ipynb", "data/keep.txt", "data/drop.txt", "script.py"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    os.truncate(tmp_path / ".git/objects/pack", 1 << 30)
    (tmp_path / ".gitignore").write_text("helper.py\nsecret.json\n")
    return tmp_path


def contents(source, **fields):
    archive = zipfile.ZipFile(io.BytesIO(pack(source, fields).archive))
    assert "raybatch/remote/launch.py" in archive.namelist()
    names = {name for name in archive.namelist() if not name.startswith("raybatch/") and name != launch.INSTRUCTIONS}
    return names, json.loads(archive.read(launch.INSTRUCTIONS))


def test_the_working_folder(folder, caplog):
    usual = {"helper.py", "notes.md", "data/keep.txt", "script.py"}
    assert contents("script.py", exclude="drop.*")[0] == usual
    assert "model.pt, secret.json" in caplog.text
    assert contents("script.py", exclude=["data/", "*.pt"], include=["*.pt", "keep.txt"])[0] == usual | {"model.pt"}


def test_a_small_input_travels_and_a_large_one_is_the_clusters(folder, tmp_path_factory, caplog):
    source = numbered(tmp_path_factory.mktemp("elsewhere") / "in.jsonl", 1)
    names, instructions = contents(str(source), **JOB)
    assert f"{instructions['job']['input']}/in.jsonl" in names
    os.truncate(source, 51 << 20)
    assert contents(str(source), **JOB)[1]["job"]["input"] == str(source) and "does not travel" in caplog.text


@pytest.mark.parametrize(
    ("source", "fields", "message"),
    [
        ("nope.py", {}, "no script"),
        ("nope.jsonl", JOB, "does not exist"),
        ("script.py", {"model": "m"}, "takes no 'model'"),
        ("script.py", {"env": ["NOT_SET_ANYWHERE"]}, "NOT_SET_ANYWHERE"),
        ("script.py", {"include": ["*.onnx"]}, "matches no file"),
        ("script.py", {"include": ["big"]}, "limit is 95. The largest are big"),
        ("script.py", {"memory": 16}, "needs a unit"),
        ("s3://b/in", JOB | {"gpus": 1}, "gpus is for a script"),
        ("s3://b/in", JOB | {"requirement": "x"}, "Did you mean 'requirements'"),
        ("s3://b/in", JOB | {"engine_kwargs": {"hf_token": "x"}}, "holds 'hf_token'"),
    ],
)
def test_mistakes_are_refused_before_submission(folder, source, fields, message):
    with open("big", "wb") as file:
        file.truncate(200 << 20)
    with pytest.raises(Refused, match=message):
        pack(source, dict(fields))


def test_another_python_on_the_cluster_is_explained():
    assert not launch.python_mismatch("3.12")
    assert "runs Python 3.9" in launch.python_mismatch("3.9")


def test_a_pod_with_an_arbitrary_user_and_a_read_only_home_gets_writable_caches(tmp_path):
    code = (
        "import os; os.getuid = lambda: 1000770000\n"
        "import raybatch, getpass, huggingface_hub.constants as hub\n"
        "os.makedirs(hub.HF_HOME); print(hub.HF_HOME, getpass.getuser())"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", code], env={"HOME": "/proc", "TMPDIR": tmp_path}, text=True
    )
    assert printed.split() == [f"{tmp_path}/raybatch-1000770000/huggingface", "user-1000770000"]


def test_a_remote_error_stays_text_in_a_notebook():
    page = JobStatus("id", "<b>.yaml", "failed", "s3://<i>", message="<script>alert(1)</script>")._repr_html_()
    assert "&lt;script&gt;" in page and "<script>" not in page and "<i>" not in page


@pytest.mark.parametrize("path", sorted((ROOT / "jobs").glob("*.*")), ids=lambda path: path.name)
def test_every_file_in_jobs_loads(path):
    if path.suffix == ".yaml":
        assert all(resolve_job(step).fingerprint() for step in steps_of(load_job({"input": path})))
    elif path.suffix == ".py":
        assert any(map(callable, runpy.run_path(path).values()))
    elif path.suffix == ".json":
        assert json.loads(path.read_text())
    else:
        assert path.suffix == ".jsonl" and [json.loads(line) for line in path.read_text().splitlines()]
