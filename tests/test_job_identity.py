"""Two different jobs never count as one, and an account's failure is no row's."""

import importlib
import io
import itertools
import json
import random
import subprocess
import sys
import zipfile

import pyarrow as pa
import pytest
import ray.cloudpickle
import ray.data
from deltalake import write_deltalake

import raybatch
from raybatch import cli
from raybatch.remote.submission import pack
from raybatch.user_code.pickling import UserCode
from tests.support.helpers import numbered, picture, read_rows, write_jsonl
from tests.support.openai_server import EchoServer, text_of
from tests.test_hosted_endpoints import ask
from tests.test_resume import planned

ROWS = [{"id": index, "text": f"row {index}"} for index in range(12)]
BILLING = 400, {}, "billing limit reached"
slow = pytest.mark.slow
plain_or_steps = pytest.mark.parametrize("has_steps", [False, True], ids=["plain", "steps"])


class Jobs:
    """Runs in a session. Each answer is one of a kind, and ends in the name that its reply gives the model."""

    def __init__(self, server, llm, folder):
        self.server, self.llm, self.folder, self.cache = server, llm, folder, folder / "cache"
        self._counter = itertools.count()
        self.server.delay(0)
        self.name(None)

    def name(self, name):
        self.server.model = name if callable(name) else lambda body: name
        self.server.answer = lambda body: f"{text_of(body)} #{next(self._counter)} {name}"

    def run(self, rows=ROWS, output="out", has_steps=False, **fields):
        self.server.bodies.clear()
        if has_steps:
            fields["steps"] = [{"name": "first", "prompt": "{{ text }}"}]
        self.status = self.llm.run(rows, self.folder / output, **fields)
        return [row.get("first", row)["response"] for row in raybatch.results(self.folder / output).to_pylist()]

    def interrupt(self, rows=ROWS, **fields):
        """Leave a run with half of its rows."""
        self.server.fault = lambda body: (401, {}, "stop") if len(self.server.bodies) > len(ROWS) // 2 else None
        with pytest.raises(raybatch.JobFailed, match="stop"):
            self.run(rows, **fields)
        self.server.delay(0)


@pytest.fixture(scope="module")
def one_at_a_time(local_ray):
    server = EchoServer()
    with raybatch.session(model="echo", endpoint=server.url, batch_size=1) as session:
        yield server, session
    server.close()


@pytest.fixture
def jobs(one_at_a_time, tmp_path):
    return Jobs(*one_at_a_time, tmp_path)


@slow
def test_a_billing_limit_fails_the_job_and_no_row(jobs):
    jobs.server.fault = lambda body: BILLING if len(jobs.server.bodies) > 10 else None
    with pytest.raises(raybatch.JobFailed, match="billing limit reached"):
        jobs.run()
    stopped = raybatch.status(jobs.folder / "out")
    assert (stopped.rows_done, stopped.rows_failed) == (10, 0) and not (jobs.folder / "out/_SUCCESS").exists()
    with pytest.raises(raybatch.JobFailed, match="billing limit reached"):  # with an engine that has had no answer
        jobs.server.fault = lambda body: BILLING
        jobs.run()
    jobs.server.delay(0)
    assert all(jobs.run()) and len(jobs.server.bodies) == 2


@pytest.mark.parametrize("status", [400, 422])
def test_a_rejection_is_the_rows_only_while_other_requests_pass(server, status):
    server.fault = lambda body: (status, {}, "no") if text_of(body) == "bad" else None
    assert [each[:5] for each in ask(server, "bad", "good", "bad")] == ["error", "echo:", "error"]
    server.bodies.clear()
    server.fault = lambda body: (status, {}, f"no credit, id {len(server.bodies)}") if server.bodies[1:] else None
    for cause in ("had answered before", "greeting"):
        with pytest.raises(raybatch.JobFailed, match=f"no credit.*{cause}"):
            ask(server, "a", "b")


@slow
def test_a_finished_job_is_refused_once_its_delta_table_is_overwritten(jobs):
    def write(text):
        write_deltalake(table, pa.table({"text": [f"{text} {each}" for each in range(4)]}), mode="overwrite")

    table = jobs.folder / "table"
    write("first")
    jobs.run(table)
    write("second")
    with pytest.raises(raybatch.Refused, match="input changed"):
        jobs.run(table)
    jobs.server.fault = lambda body: (401, {}, "stop") if jobs.server.bodies[2:] else None
    with pytest.raises(raybatch.JobFailed, match="stop"):
        jobs.run(table, overwrite=True)
    jobs.server.delay(0)
    write("third")
    assert [each[:8] for each in jobs.run(table)] == [f"second {each}" for each in range(4)]


@slow
@plain_or_steps
def test_another_endpoint_is_refused_unless_that_is_accepted(jobs, server, has_steps):
    source, output = numbered(jobs.folder / "in.jsonl", 12), jobs.folder / "out"
    jobs.interrupt(source, has_steps=has_steps)
    job = {"input": str(source), "output": str(output), "model": "echo", "endpoint": server.url}
    job |= {"steps": [{"name": "first", "prompt": "{{ text }}"}]} if has_steps else {}
    with pytest.raises(raybatch.Refused, match=r"the endpoint was[\s\S]*--accept-changes endpoint"):
        raybatch.run(**job)
    with pytest.raises(raybatch.Refused, match="temperature was"):
        raybatch.run(**job, accept_changes="endpoint", temperature=0.1)
    assert raybatch.plan(**job, accept_changes=["endpoint"]).rows == 12
    (file := jobs.folder / "job.yaml").write_text(json.dumps(job))
    assert cli.main(["run", str(file), "--accept-changes", "endpoint"]) == 0 and len(server.bodies) == 6
    [accepted] = json.loads((output / "_raybatch/plan.json").read_text())["accepted_changes"]
    assert accepted["name"] == "endpoint" and server.url in accepted["description"]
    assert raybatch.run(**job).state == "finished"


@plain_or_steps
def test_a_submitted_job_takes_its_accepted_changes_along(tmp_path, has_steps):
    job = {"output": "s3://b/out", "model": "org/m", "accept_changes": "endpoint", "working_dir": tmp_path}
    job |= {"steps": [{"name": "first"}]} if has_steps else {}
    package = pack(str(numbered(tmp_path / "in.jsonl", 1)), job)
    sent = json.loads(zipfile.ZipFile(io.BytesIO(package.archive)).read("_raybatch/instructions.json"))
    assert sent["job"]["accept_changes"] == ["endpoint"]


@slow
@plain_or_steps
def test_a_resume_is_refused_once_replies_name_another_model(jobs, has_steps):
    jobs.name("m-2024")
    jobs.interrupt(has_steps=has_steps)
    jobs.name("m-2025")
    with pytest.raises(raybatch.Refused, match=r"m-2024 and now name m-2025[\s\S]*--accept-changes model"):
        jobs.run(has_steps=has_steps)
    assert raybatch.status(jobs.folder / "out").rows_done == 6
    names = [each.split()[-1] for each in jobs.run(has_steps=has_steps, accept_changes="model")]
    assert sorted(names) == ["m-2024"] * 6 + ["m-2025"] * 6


@slow
def test_a_retry_of_a_step_is_refused_once_replies_name_another_model(jobs):
    jobs.name("m-2024")
    jobs.server.fault = lambda body: (400, {}, "too long") if text_of(body) == "row 3" else None
    jobs.run(has_steps=True)
    jobs.server.delay(0)
    jobs.name("m-2025")
    with pytest.raises(raybatch.Refused, match="m-2024 and now name m-2025"):
        jobs.run(has_steps=True, retry_failed=True)


@slow
def test_cached_answers_of_a_model_that_is_gone_miss_once_a_row_is_asked(jobs):
    def night(name, count):
        jobs.name(name)
        return {each.split()[-1] for each in jobs.run(ROWS[:count], f"{name}-{count}", cache=jobs.cache)}

    night("m-2024", 9)
    assert night("m-2024", 10) == {"m-2024"} and jobs.server.texts == ["row 9"]
    assert night("m-2025", 10) == {"m-2024"} and not jobs.server.texts
    assert night("m-2025", 11) == {"m-2025"} and jobs.status.rows_from_cache == 0
    assert night("m-2025", 12) == {"m-2025"} and jobs.server.texts == ["row 11"]


@slow
def test_a_processor_asks_again_for_cached_answers_of_a_model_that_is_gone(jobs):
    jobs.name("m-2024")
    jobs.run(ROWS[:11], cache=jobs.cache)
    jobs.name("m-2025")
    processor = raybatch.build_processor(model="echo", endpoint=jobs.server.url, cache=jobs.cache)
    rows = processor(ray.data.from_items(ROWS, override_num_blocks=1)).take_all()
    assert [row["response"].split()[-1] for row in rows] == ["m-2025"] * 12


@slow
@pytest.mark.parametrize("routes_by", ["chance", "content"])
def test_a_router_that_names_several_models_resumes_and_keeps_its_cache(jobs, routes_by):
    chance = random.Random(0)
    jobs.name(lambda body: chance.choice("abc") if routes_by == "chance" else "ab"[int(text_of(body)[4:]) // 6 % 2])
    jobs.interrupt(cache=jobs.cache)
    answers = jobs.run(cache=jobs.cache)
    assert jobs.run([*ROWS, {"id": 12, "text": "row 12"}], "more", cache=jobs.cache)[:12] == answers


def reading(path):
    return lambda row: {"text": path.read_text() + row["text"]}


@slow
@plain_or_steps
def test_a_resume_is_refused_once_a_file_that_preprocess_reads_has_changed(jobs, has_steps):
    (rules := jobs.folder / "rules.txt").write_text("Be brief. ")
    job = {"preprocess": reading(rules), "has_steps": has_steps}
    jobs.interrupt(**job)
    rules.write_text("Be kind. ")
    with pytest.raises(raybatch.Refused, match=r"preprocess now gives row[\s\S]*--accept-changes requests"):
        jobs.run(**job)
    assert not jobs.server.bodies
    if has_steps:
        rules.write_text("Be brief. ")
    assert len(jobs.run(**job, accept_changes=None if has_steps else "requests")) == len(jobs.run(**job)) == 12


@slow
def test_a_retry_of_a_step_is_refused_once_a_file_that_preprocess_reads_has_changed(jobs):
    (rules := jobs.folder / "rules.txt").write_text("Be brief. ")
    job = {"preprocess": reading(rules), "has_steps": True}
    jobs.server.fault = lambda body: (400, {}, "too long") if text_of(body).endswith(("3", "7")) else None
    jobs.run(**job)
    jobs.server.delay(0)
    rules.write_text("Be kind. ")
    with pytest.raises(raybatch.Refused, match="preprocess now gives row"):
        jobs.run(**job, retry_failed=True)
    rules.write_text("Be brief. ")
    assert all(jobs.run(**job, retry_failed=True))


@slow
@pytest.mark.parametrize("has_cache", [False, True])
def test_a_resume_is_refused_once_one_image_has_changed(jobs, has_cache):
    rows = [row | {"image": str(jobs.folder / f"{row['id']}.png")} for row in ROWS]
    for row in rows:
        (jobs.folder / f"{row['id']}.png").write_bytes(picture("red"))
    job = {"image_column": "image", "cache": jobs.cache if has_cache else None, "seed": 1}
    jobs.interrupt(rows, **job)
    (image := jobs.folder / f"{read_rows(jobs.folder / 'out')[3]['id']}.png").write_bytes(picture("blue"))
    with pytest.raises(raybatch.Refused, match=f"the image of row {int(image.stem) + 1} changed"):
        jobs.run(rows, **job)
    image.write_bytes(picture("red"))
    assert len(jobs.run(rows, **job)) == 12


@slow
@pytest.mark.parametrize(
    "preprocess",
    [lambda row: {"text": random.choice("ab")}, lambda row: {"text": " ".join(set("abcdefgh"))}],
    ids=["by call", "by process"],
)
def test_a_random_hook_resumes(jobs, preprocess):
    jobs.interrupt(preprocess=preprocess)
    assert len(jobs.run(preprocess=preprocess)) == 12


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Imports a new module with this text, and gives it with its file."""

    def imported(text):
        (file := tmp_path / f"mine_{tmp_path.name}.py").write_text(text)
        monkeypatch.syspath_prepend(tmp_path)
        return importlib.import_module(file.stem), file

    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    return imported


MINE = (
    "import threading\nWORD = 'old'\nLOCK = None\ndef preprocess(row):\n    return {'text': WORD, 'lock': bool(LOCK)}\n"
)


@slow
def test_workers_run_the_imported_code_and_not_its_edited_file(server, tmp_path):
    program = f"""
import pathlib, raybatch, mine
pathlib.Path("mine.py").write_text({MINE.replace("old", "newer")!r})
raybatch.run([{{"text": "a"}}], "out", model="echo", endpoint={server.url!r}, preprocess=mine.preprocess)
"""
    (tmp_path / "mine.py").write_text(MINE)
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    assert server.texts == ["old"]


@pytest.mark.parametrize("edit", [("old", "newer"), ("def preprocess", "def renamed"), ("return", "return (")])
def test_a_worker_gets_the_code_that_was_hashed(module, edit):
    mine, file = module(MINE)
    sent = ray.cloudpickle.dumps(UserCode("preprocess", mine.preprocess, None, False))
    file.write_text(MINE.replace(*edit))
    del sys.modules[mine.__name__]
    assert ray.cloudpickle.loads(sent).load()({})["text"] == "old"


def test_edited_code_that_cannot_travel_must_be_reloaded(module):
    mine, file = module(text := MINE.replace("None", "threading.Lock()"))
    sent = ray.cloudpickle.dumps(UserCode("preprocess", mine.preprocess, None, False))
    del sys.modules[mine.__name__]
    assert ray.cloudpickle.loads(sent).load()({})["lock"]
    file.write_text(text.replace("old", "newer"))
    del sys.modules[mine.__name__]
    with pytest.raises(raybatch.JobFailed, match="Reload it"):
        ray.cloudpickle.loads(sent).load()


def test_random_weights_are_another_job_and_another_loader_is_not(tmp_path):
    write_jsonl(tmp_path / "model/config.json", [{}])
    (tmp_path / "model/model.safetensors").write_bytes(b"a")
    planned(tmp_path, model=tmp_path / "model", engine_kwargs={"load_format": "dummy"})
    with pytest.raises(raybatch.Refused, match="load_format was 'dummy'"):
        planned(tmp_path, model=tmp_path / "model")
    planned(tmp_path / "real", model=tmp_path / "model")
    assert planned(tmp_path / "real", model=tmp_path / "model", engine_kwargs={"load_format": "safetensors"}).is_stored


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [("include_headers", True, False), ("token", "[MASK]", "<mask>"), ("headers", ["a"], ["b"]), ("key", "a", "b")],
)
def test_a_predictors_setting_that_only_looks_like_a_credential_counts(tmp_path, name, first, second):
    (tmp_path / "own.py").write_text("class Predictor:\n    pass\n")
    job = {"model": numbered(tmp_path / "weights.pt", 1), "predictor": tmp_path / "own.py"}
    planned(tmp_path, engine_kwargs={name: first}, **job)
    with pytest.raises(raybatch.Refused, match=f"engine setting {name} was"):
        planned(tmp_path, engine_kwargs={name: second}, **job)


@slow
@pytest.mark.parametrize("seed", [None, 1])
def test_equal_rows_of_a_step_keep_their_own_samples_in_a_retry(jobs, seed):
    job = {"rows": [{"text": "same"}] * 10, "has_steps": True, "cache": jobs.cache, "seed": seed}
    jobs.server.fault = lambda body: (400, {}, "too long") if len(jobs.server.bodies) % 2 else None
    assert jobs.run(**job).count(None) == 5
    seeds = [body.get("seed") for body in jobs.server.bodies]
    jobs.server.delay(0)
    samples = jobs.run(**job, retry_failed=True)
    assert len(set(samples)) == 10 and {body.get("seed") for body in jobs.server.bodies} == set(seeds[::2])
    assert jobs.run(output="again", **job) == samples and not jobs.server.bodies


@slow
def test_two_steps_with_equal_requests_have_their_own_samples(jobs):
    steps = [{"name": "first", "prompt": "{{ text }}"}, {"name": "second", "prompt": "{{text}}"}]
    for output, asked in (("out", 4), ("again", 0)):
        jobs.run([{"text": "same"}] * 2, output, steps=steps, cache=jobs.cache)
        rows = read_rows(jobs.folder / output)
        assert len({row[step["name"]]["response"] for row in rows for step in steps}) == 4
        assert len(jobs.server.bodies) == asked


@slow
@plain_or_steps
def test_a_greedy_cached_answer_that_fails_is_asked_again(jobs, has_steps):
    job = {"has_steps": has_steps, "cache": jobs.cache, "temperature": 0, "json_schema": {"type": "integer"}}
    jobs.server.answer = lambda body: "oops" if text_of(body) == "row 2" else "1"
    jobs.run(**job)
    jobs.server.answer = lambda body: "2"
    assert jobs.run(**job, retry_failed=True)[2] == "2" and jobs.server.texts == ["row 2"]


@pytest.mark.parametrize("place", ["in/cache", "out/cache"])
def test_a_steps_own_cache_may_not_lie_in_the_input_or_the_output(tmp_path, place):
    source, steps = numbered(tmp_path / "in/rows.jsonl", 1).parent, [{"name": "a", "cache": tmp_path / place}]
    with pytest.raises(raybatch.Refused, match="lies inside"):
        raybatch.run(source, tmp_path / "out", model="echo", endpoint="http://127.0.0.1:9/v1", steps=steps)


@slow
def test_steps_do_not_mix_cached_answers_with_those_of_another_model(jobs):
    job = {"has_steps": True, "cache": jobs.cache, "temperature": 0}
    jobs.name("old")
    jobs.run(ROWS[:-1], **job)
    jobs.name("new")
    assert len(jobs.run(ROWS[:-1], "again", **job)) == 11 and not jobs.server.bodies
    with pytest.raises(raybatch.Refused, match=r"named the model old and now name new.*another --cache"):
        jobs.run(ROWS, "more", **job)


@slow
def test_a_resume_compares_the_model_of_each_steps_endpoint(local_ray, server, tmp_path):
    steps = [{"name": "writer", "model": "a"}, {"name": "judge", "model": "b", "prompt": "{{ writer.response }}"}]
    job = {"endpoint": server.url, "steps": steps, "token_prices": "200000,200000"}
    server.model = lambda body: body["model"]
    with pytest.raises(raybatch.Paused):
        raybatch.run(ROWS, tmp_path / "out", max_cost=20, **job)
    server.model = lambda body: body["model"].replace("b", "c")
    with pytest.raises(raybatch.Refused, match=r"in the step judge, .* named the model b and now name c"):
        raybatch.run(ROWS, tmp_path / "out", **job)
