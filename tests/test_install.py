"""Each way to install, in a clean environment outside the checkout."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.helpers import BASE_MODEL, ROOT, numbered, read_rows

pytestmark = [pytest.mark.slow, pytest.mark.model]
UV = Path(sys.executable).with_name("uv")
# Installing reaches the package index.
ONLINE = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "http_proxy")}
LOCKED = {"UV_CONSTRAINT": str(ROOT / "requirements/dev.lock")}


def execute(*words, **environment):
    subprocess.run(list(map(str, words)), check=True, env=ONLINE | environment)


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    shutil.copytree(ROOT / "raybatch", "source/raybatch", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", "environment.yml"):
        shutil.copy(ROOT / name, "source")
    numbered(tmp_path / "in.jsonl", 2)
    return tmp_path / "source"


def installed(requirement):
    execute(UV, "venv", "--quiet", "--python", sys.executable, "env")
    execute(UV, "pip", "install", "--quiet", "--python", "env", requirement, **LOCKED)


def raybatch(*words):
    return subprocess.run(["env/bin/raybatch", *map(str, words)], capture_output=True, text=True)


def assert_a_real_model_answers():
    done = raybatch("run", "in.jsonl", "-o", "real.jsonl", "--model", BASE_MODEL, "--max-tokens=2", "--temperature=0")
    assert done.returncode == 0, done.stderr
    assert [row["completion_tokens"] for row in read_rows("real.jsonl")] == [2, 2]


@pytest.mark.parametrize("adds_torch", [False, pytest.param(True, marks=pytest.mark.release)])
def test_the_wheel_needs_no_torch_for_an_endpoint_and_names_the_command_that_adds_it(source, server, adds_torch):
    execute(UV, "build", "--quiet", "--wheel", "--out-dir", "dist", source)
    [wheel] = Path("dist").absolute().glob("*.whl")
    assert {"raybatch/py.typed", "raybatch/server/static/page.js"} <= set(zipfile.ZipFile(wheel).namelist())
    installed(wheel)
    assert not list(Path("env").glob("lib/*/site-packages/torch"))
    done = raybatch("run", "in.jsonl", "-o", "out.jsonl", "--model=echo", "--endpoint", server.url)
    assert done.returncode == 0, done.stderr
    assert [row["response"] for row in read_rows("out.jsonl")] == ["echo: row 0", "echo: row 1"]
    assert json.loads(raybatch("compare", "out.jsonl", "out.jsonl", "--json", "--html=a.html").stdout)["same"] == 2

    assert "raybatch[server] @ " in raybatch("serve", "--model=m", "--data-dir=d").stderr
    refused = raybatch("run", "in.jsonl", "-o", "real.jsonl", "--model", BASE_MODEL)
    assert refused.returncode == 2 and "raybatch[embedded] @ " in refused.stderr
    if adds_torch:
        execute(*shlex.split(refused.stderr.partition("Run: ")[2]), PATH=f"{UV.parent}:{ONLINE['PATH']}", **LOCKED)
        assert_a_real_model_answers()


@pytest.mark.release
def test_from_a_git_url(source):
    for words in (
        ["init", "-q"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test", "commit", "-qm", "All"],
    ):
        execute("git", "-C", source, *words)
    installed(f"raybatch[embedded] @ git+{source.as_uri()}")
    assert_a_real_model_answers()
    assert f"raybatch[vllm] @ git+{source.as_uri()}@" in raybatch("check").stderr


@pytest.mark.release
def test_from_environment_yml(source, tmp_path):
    conda = shutil.which("micromamba") or shutil.which("mamba") or shutil.which("conda")
    execute(
        conda, "env", "create", "--quiet", "--yes", "--prefix", tmp_path / "env", "--file", source / "environment.yml"
    )
    assert_a_real_model_answers()
