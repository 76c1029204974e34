"""A session and a cache on each real engine, in a process that is interrupted and killed as a notebook's is."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import made_models
from tests.support.helpers import CHAT_MODEL, ROOT, started, wait_until_gone
from tests.support.questions import QUICK_START

pytestmark = [pytest.mark.slow, pytest.mark.model, pytest.mark.release, pytest.mark.timeout(1800)]
NOTEBOOK = """
import json, os, shutil, signal, sys, threading, pytest, raybatch
from tests.support.helpers import WEATHER, wait_for
from tests.support.questions import QUESTIONS

llm = raybatch.session(**json.loads(sys.argv[1]), lora_column="adapter", cache="cache", temperature=0, max_tokens=12)
rows = [{"text": text, "adapter": adapter} for text in QUESTIONS[:6] for adapter in (None, "first")]

def run(**fields):
    done = llm.run(rows, "out", overwrite=True, **fields)
    return done.rows_total - done.rows_from_cache, raybatch.results("out").to_pylist()

asked, short = run()
assert asked == 12 and [row["response"] for row in short[::2]] != [row["response"] for row in short[1::2]]
asked, long = run(max_tokens=24)
assert 0 < asked == sum(row["finish_reason"] == "length" for row in short) < 12
assert run(max_tokens=24, cache="") == (12, long) and run() == (0, short)
assert all(row["parsed"]["city"] for row in llm.apply(rows[:2], json_schema=WEATHER, max_tokens=40))

def interrupt():
    wait_for(lambda: os.path.exists("answered"))
    os.killpg(0, signal.SIGINT)

threading.Thread(target=interrupt).start()
endless = [rows[0] | {"sampling_params": {"max_tokens": 1 + 400 * n, "ignore_eos": True}} for n in (0, 1, 1, 1)]
with pytest.raises(KeyboardInterrupt):
    llm.apply(endless, temperature=1, postprocess=lambda row: open("answered", "w").close() or {})
assert run(cache="") == (12, short)

shutil.copytree("second", "first", dirs_exist_ok=True)
with pytest.raises(raybatch.JobFailed, match="has changed since it was loaded"):
    run()
print("done", flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize(
    "fields",
    [
        pytest.param({"engine": "transformers"}, id="transformers"),
        pytest.param({"engine": "vllm", "engine_kwargs": QUICK_START}, id="vllm", marks=pytest.mark.vllm),
    ],
)
def test_one_load_serves_limits_schemas_and_adapters_through_an_interrupt(tmp_path, fields):
    for seed, name in enumerate(("first", "second")):
        made_models.adapter(CHAT_MODEL, tmp_path / name, seed)
    words = [sys.executable, "-c", NOTEBOOK, json.dumps(fields | {"model": CHAT_MODEL})]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ["PYTHONPATH"]])}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with started(words, cwd=tmp_path, env=environment, **pipes) as notebook:
        assert "done\n" in notebook.stdout
        everything = notebook.children(recursive=True)
        notebook.kill()
        wait_until_gone(everything, 120)
