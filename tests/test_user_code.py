"""Hooks and predictors that raise, crash or hang, on real Ray."""

import ctypes
import json
import os
import re
import subprocess
import sys
import time

import pytest
import ray

import raybatch
from tests.support.helpers import ROOT, by_id, command, numbered, read_rows, started, wait_for
from tests.support.stand_in import JOB, standing_in

pytestmark = pytest.mark.slow


def misbehaving(how):
    """Made here, so that it travels by value."""

    def act(row):
        if row["id"] == 7:
            ways = {"exit": lambda: os._exit(3), "segfault": lambda: ctypes.string_at(0)}
            ways |= {"sleep": lambda: time.sleep(9999), "regex": lambda: re.match("(a+)+$", "a" * 99 + "b")}
            ways[how]()
        return row

    return act


@pytest.mark.parametrize(
    ("declared", "line"), [(None, 'row["nothing"]'), ({"id": "bool"}, None)], ids=["raises", "misfit"]
)
def test_a_postprocess_that_fails_on_every_row_stops_the_job_after_a_few(run, server, tmp_path, declared, line):
    (tmp_path / "hooks.py").write_text(f"def postprocess(row):\n    return {{'id': {line or 1}}}\n")
    shown = r'hooks\.py, line 2: return \{.id.: row\["nothing"\]\} Its text: echo: row \d' if line else "is not a bool"
    with pytest.raises(raybatch.JobFailed, match=shown):
        run(numbered(tmp_path / "in.jsonl", 2000), hooks=tmp_path / "hooks.py", output_schema=declared)
    assert len(server.bodies) == 20


def test_a_postprocess_that_fails_on_the_first_rows_only_keeps_their_answers_and_goes_on(run, tmp_path):
    rows = run(numbered(tmp_path / "in.jsonl", 150), postprocess=lambda row: {"n": 1 / (row["id"] >= 60)})
    assert [row["error"] and row["error"].partition("Its text: ")[2] for row in rows] == [
        f"echo: row {n}" if n < 60 else None for n in range(150)
    ]


@pytest.mark.parametrize(
    ("hook", "how", "cause"),
    [
        ("preprocess", "exit", r"preprocess crashed its process \(exit status 3\)"),
        (
            "postprocess",
            "segfault",
            r"postprocess crashed its process \(SIGSEGV, in .*test_user_code.*Its text: echo: row 7",
        ),
        ("preprocess", "regex", r"preprocess timed out after 2 s.* in match"),
        ("postprocess", "sleep", r"postprocess timed out after 2 s.*test_user_code.*Its text: echo: row 7"),
    ],
)
def test_a_row_that_crashes_or_hangs_a_hook_fails_alone_and_nothing_is_asked_twice(
    run, server, tmp_path, hook, how, cause
):
    timeout = {"row_timeout": 2} if "timed" in cause else {}
    rows = run(numbered(tmp_path / "in.jsonl", 40), **{hook: misbehaving(how)} | timeout)
    assert [row["id"] for row in rows if row["error"]] == [7] and re.search(cause, rows[7]["error"])
    assert len(rows) == 40 and len(server.texts) == len(set(server.texts))


@pytest.mark.usefixtures("local_ray")
def test_a_row_that_crashes_a_hook_of_a_processor_fails_alone(server):
    processor = raybatch.build_processor(model="echo", endpoint=server.url, preprocess=misbehaving("exit"))
    rows = processor(ray.data.from_items([{"id": n, "text": "a"} for n in range(9)], override_num_blocks=1)).take_all()
    assert len(rows) == 9 and [row["id"] for row in rows if row["error"]] == [7]


@pytest.mark.usefixtures("local_ray")
def test_rows_that_crash_hang_or_poison_a_predictor_fail_alone(tmp_path):
    class Fragile:
        def __init__(self, path):
            self.is_poisoned = False

        def predict(self, rows):
            ids = [row["id"] for row in rows]
            self.is_poisoned |= 5 in ids
            if self.is_poisoned:
                raise RuntimeError("CUDA error: device-side assert triggered")
            return [os.abort() if n == 3 else time.sleep(9999) if n == 9 else n for n in ids]

    source = numbered(tmp_path / "in.jsonl", 12)
    raybatch.run(source, tmp_path / "out.jsonl", model=source, predictor=Fragile, row_timeout=2)
    errors = {row["id"]: row["error"] for row in read_rows(tmp_path / "out.jsonl") if row["label"] != str(row["id"])}
    assert (
        list(errors) == [3, 5, 9] and "SIGABRT" in errors[3] and "CUDA error" in errors[5] and "timed out" in errors[9]
    )


@pytest.mark.usefixtures("local_ray")
def test_a_hook_may_use_rays_objects_and_actors(tmp_path):
    class Greeter:
        def greet(self):
            return "Hello"

    shared, actor = ray.put("there"), ray.remote(num_cpus=0)(Greeter).options(name="greeter").remote()

    def postprocess(row):
        return {
            "id": row["id"],
            "said": ray.get([actor.greet.remote(), ray.get_actor("greeter").greet.remote(), shared]),
        }

    with standing_in():
        raybatch.run(numbered(tmp_path / "in.jsonl", 1), tmp_path / "out", postprocess=postprocess, **JOB)
    assert read_rows(tmp_path / "out") == [{"id": 0, "said": ["Hello", "Hello", "there"], "error": None}]


HANGS = """
import re

def postprocess(row):
    if row["id"] == 7:
        re.match("(a+)+$", "a" * 99 + "b")
    return {}
"""


def test_a_hook_that_hangs_is_named_with_its_row_and_stack_and_dies_with_the_job(server, tmp_path):
    (tmp_path / "hooks.py").write_text(HANGS)
    # A minute takes two seconds in every process of this job.
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nif 'default_worker' in ' '.join(sys.orig_argv):\n"
        "    from raybatch.runtime import isolation\n    isolation.WARNING_SECONDS = 2\n"
    )
    flags = ["--model", "echo", "--endpoint", server.url, "--hooks", tmp_path / "hooks.py"]
    words = command("run", numbered(tmp_path / "in.jsonl", 9), "-o", tmp_path / "out", *flags)
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}
    with (log := tmp_path / "log").open("w") as file, started(words, stderr=file, env=environment) as driver:
        line = wait_for(lambda: re.search("postprocess has been at .*", log.read_text()))[0]
        assert re.search(r"row 8 \(.*'row 7'.*hooks\.py\", line 6 in postprocess.*--row-timeout", line)
        [stuck] = [each for each in driver.children(recursive=True) if "serve()" in " ".join(each.cmdline())]
        stuck.parent().kill()
        wait_for(lambda: not stuck.is_running() or stuck.status() == "zombie")


SCRIPT = """
import functools, json, logging, sys, threading, warnings
import raybatch, raybatch.runner.run, ray

@functools.cache
def steps(n):
    return n and 1 + steps(n - 1)

def preprocess(row):
    return {"text": f"{steps(row['id'])} steps"}

def state():
    own = logging.getLogger("raybatch")
    levels = [logging.getLogger(name).level for name in ("", "ray", "raybatch")]
    return [repr(logging.getLogRecordFactory()), len(own.handlers), own.propagate, levels, len(warnings.filters)]

def job(name):
    done = raybatch.run(f"{name}.jsonl", name, model="echo", endpoint=sys.argv[1], preprocess=preprocess)
    outcomes[name] = done.state

before, outcomes = state(), {}
threads = [threading.Thread(target=job, args=[name]) for name in ("short", "long")]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
    open("joined", "w").close()
print(json.dumps([outcomes, before, state(), ray.is_initialized()]))
"""


def test_a_script_runs_two_jobs_in_threads_with_a_cached_helper_and_its_process_is_as_it_was(server, tmp_path):
    numbered(tmp_path / "short.jsonl", 1)
    numbered(tmp_path / "long.jsonl", 3)
    (tmp_path / "script.py").write_text(SCRIPT)
    # The long job outlives the thread that may have started Ray.
    server.fault = lambda body: "2 steps" in str(body) and not wait_for((tmp_path / "joined").exists)
    printed = subprocess.check_output([sys.executable, "script.py", server.url], cwd=tmp_path, timeout=300)
    outcomes, before, after, has_ray = json.loads(printed.splitlines()[-1])
    assert outcomes == {"short": "finished", "long": "finished"} and before == after and not has_ray
    assert by_id(read_rows(tmp_path / "long"))[2]["response"] == "echo: 2 steps"
