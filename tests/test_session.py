"""Tables in and out, and a model that stays loaded."""

import contextlib
import datetime
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pytest
from PIL import Image

import raybatch
from tests.support.helpers import ROOT, numbered, picture, started, wait_for, wait_until_gone
from tests.support.stand_in import JOB, standing_in

pytestmark = pytest.mark.slow
RESULTS = ["response", "finish_reason", "prompt_tokens", "completion_tokens", "error"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("session")


@pytest.fixture(scope="module")
def llm(local_ray, folder):
    held = {"held": str(folder / "go"), "waits": str(folder / "stop waiting")}
    options = {"journal": str(folder / "journal"), "held": held, "capacity": 4}
    with standing_in(**options):
        session = raybatch.session(**JOB, max_tokens=9)
    with session:
        yield session
    assert (folder / "journal").read_text().splitlines().count("start") == 1


def said(answers):
    return [each.partition("|")[0] for each in answers]


def test_a_pandas_frame_keeps_its_index_and_its_columns(llm):
    index = pd.MultiIndex.from_tuples([("b", 2), ("a", 1), ("a", 1), ("c", 0)], names=["x", "y"])
    columns = {
        "text": ["one", "two", None, "four"],
        "mixed": [1, "a", {"b": 2}, object()],
        "kind": pd.Categorical(list("uvuv")),
        "when": pd.date_range("2024-01-01", periods=4, tz="Europe/Oslo"),
        7: np.arange(4, dtype=np.int8),
    }
    frame = pd.DataFrame(columns, index=index)
    out = llm.apply(frame, prompt="{{ text }} {{ kind }}")
    pd.testing.assert_frame_equal(out.iloc[:, :5], frame)
    assert list(out)[5:] == RESULTS and list(frame) == list(columns)
    assert said(out["response"].dropna()) == ["one u", "two v", "four v"] and "text" in out["error"].iloc[2]
    assert out["prompt_tokens"].dtype.kind == "i"

    some = llm.apply(frame, where="kind = 'v'", columns=["kind"], postprocess=lambda row: {"tags": [row["text"]]})
    assert list(some.index) == [("a", 1), ("c", 0)] and some["tags"].tolist() == [["two"], ["four"]]
    assert list(some) == ["kind", "tags", "error"]


def test_the_other_kinds_of_table_come_back_as_they_went(llm):
    import datasets
    import polars

    rows = [{"text": f"row {index}", "day": datetime.date(2024, 1, index + 1)} for index in range(6)]
    images = datasets.Dataset.from_list([row | {"image": picture("red")} for row in rows])
    tables = [
        (pa.Table.from_pylist(rows), pa.Table.to_pylist),
        (polars.DataFrame(rows), polars.DataFrame.to_dicts),
        (images.cast_column("image", datasets.Image()).select(range(5, -1, -1)).select(range(5, -1, -1)), list),
        (rows, list),
    ]
    for table, as_rows in tables:
        out = llm.apply(table, where="day(day) > 2")
        found = as_rows(out)
        assert type(out) is type(table) and said(row["response"] for row in found) == [f"row {n}" for n in range(2, 6)]
        assert [{name: row[name] for name in row if name not in RESULTS} for row in found] == as_rows(table)[2:]


def test_a_list_keeps_each_rows_own_keys_and_numbers(llm):
    rows = [{"n": 1, "own": {"a": 1}}, {"n": 1.5, "own": {"b": b"\xff"}, "response": "mine"}]
    out = llm.apply(rows, prompt="{{ n }} {{ own | length }}")
    assert said(row["raybatch_response"] for row in out) == ["1 1", "1.5 1"]
    assert all(row.items() <= each.items() for row, each in zip(rows, out, strict=True)) and "response" not in out[0]


def test_awkward_columns_reach_the_prompt_and_where_as_a_person_sees_them(llm):
    frame = pd.DataFrame({"n": [1, 5, 9], "month": pd.period_range("2020-01", periods=3, freq="M")})
    frame = frame.assign(band=pd.cut(frame["n"], [0, 4, 10]), day=pd.to_datetime(["2020-01-01", None, "2020-01-03"]))
    for table in (frame, frame.to_dict("records")):
        out = pd.DataFrame(llm.apply(table, prompt="{{ month }} {{ band }} {{ 'yes' if day else 'no' }}"))
        assert said(out["response"]) == ["2020-01 (0, 4] yes", "2020-02 (4, 10] no", "2020-03 (4, 10] yes"]
    rows = [{"text": "a", "s": s, "d": Decimal(str(s * 5))} for s in (1, 0.6, 1.4, 10)]
    assert [row["s"] for row in llm.apply(rows, where="s >= 1 and d < 20")] == [1, 1.4]


def test_without_a_session_and_with_an_image_in_a_list(local_ray, server, capsys):
    parts = [{"type": "image", "image": Image.new("RGB", (2, 2))}, {"type": "text", "text": "What?"}]
    [row] = raybatch.apply([{"messages": [{"role": "user", "content": parts}]}], model="echo", endpoint=server.url)
    assert not row["error"] and server.texts[0][0]["image_url"]["url"].startswith("data:image/png")
    assert "raybatch-" not in capsys.readouterr().err


def test_a_run_on_a_table_resumes_and_any_output_is_read_in_order(llm, tmp_path):
    frame = pd.DataFrame({"text": [f"{index % 7:<100} {index}" for index in range(1100)]})
    assert llm.run(frame, tmp_path / "parts", part_rows=100).rows_done == 1100
    assert len(llm.run(frame.copy(), tmp_path / "parts").attempts) == 1
    with pytest.raises(raybatch.Refused, match="the input changed"):
        llm.run(frame[1:], tmp_path / "parts")
    llm.run(frame, tmp_path / "lines", format="jsonl", part_rows=10, limit=50)
    llm.run(frame, tmp_path / "one.parquet", limit=50)
    (tmp_path / "copy.parquet").write_bytes((tmp_path / "one.parquet").read_bytes())
    for name, count in {"parts": 1100, "lines": 50, "one.parquet": 50, "copy.parquet": 50}.items():
        assert said(raybatch.results(tmp_path / name)["response"].to_pylist()) == list(frame["text"][:count])


def test_an_interrupt_leaves_the_session_usable_and_its_engine_free(llm, folder):
    def interrupt():
        wait_for(lambda: "before" in (folder / "journal").read_text())
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        llm.apply([{"text": "before"}] + [{"text": "held"}] * 20, order="input")
    assert said(row["response"] for row in llm.apply([{"text": "after"}])) == ["after"]
    (folder / "go").touch()
    llm.apply([{"text": "later"}])
    assert "held" not in (folder / "journal").read_text()


def test_rows_are_finished_in_the_models_process_also_beside_another_threads_job(llm, folder):
    def postprocess(row):
        return {"by": os.getppid(), "response": row["response"]}

    rows = [{"text": f"many {n}"} for n in range(1200)]
    with ThreadPoolExecutor() as pool:
        other = pool.submit(llm.apply, [{"text": "waits"}, {"text": "of the other"}])
        try:
            wait_for(lambda: "of the other" in (folder / "journal").read_text())
            out = llm.apply(rows, postprocess=postprocess)
        finally:
            (folder / "stop waiting").touch()
        assert said(row["response"] for row in other.result()) == ["waits", "of the other"]
    assert said(row["response"] for row in out) == [row["text"] for row in rows]
    assert all(row["response"].split("|")[1] == str(row["by"]) for row in out)
    assert (folder / "journal").read_text().count("many ") == 1200


@pytest.mark.parametrize(
    ("table", "fields", "message"),
    [
        ([{"text": "a"}], {"model": "other"}, "model is fixed for a session"),
        ([{"text": "a"}], {"concurrency": 2}, "concurrency is fixed"),
        ([{"text": "a"}], {"output": "x"}, "output cannot be honoured by apply"),
        ([{"text": "a"}], {"promt": "x"}, "Did you mean 'prompt'"),
        ([{"text": "a"}], {"prompt": "{{ body }}"}, "uses 'body'"),
        (["a"], {}, "its element 0 is of type str"),
        ([], {}, "the table is empty"),
        ({"text": ["a"]}, {}, "this is of type dict"),
        (pd.DataFrame([["a", "b"]], columns=["text", "text"]), {}, "two columns named 'text'"),
    ],
)
def test_refusals(llm, table, fields, message):
    with pytest.raises(raybatch.Refused, match=message):
        llm.apply(table, **fields)


PREDICTOR = """
import os

class Predictor:
    def __init__(self, path):
        pass

    def predict(self, rows):
        return [{"label": str(os.getpid()), "gpu": os.environ["CUDA_VISIBLE_DEVICES"]} for row in rows]
"""
NOTEBOOK = """
import os, signal, sys, psutil, pytest, ray, raybatch
from raybatch.private_apis import without_api_server
from tests.support.helpers import wait_for

with without_api_server():
    ray.init(num_cpus=2, num_gpus=2, log_to_driver=False)
job, rows = dict(model="in.jsonl", predictor="own.py", concurrency=2), [{"n": n} for n in range(40)]
with raybatch.session(**job) as first:
    try:
        raybatch.session(**job)
    except raybatch.Refused as error:
        print(error, flush=True)
    wait_for(lambda: len({row["gpu"] for row in first.apply(rows)}) == 2)
wait_for(lambda: ray.available_resources().get("GPU") == 2)

with raybatch.session(**job | {"concurrency": 1}) as other:  # so the processor's replicas share the last GPU
    processor = raybatch.build_processor(**job, cache="cache", batch_size=2)
    [label] = {row["label"] for row in processor(ray.data.from_items(rows)).take_all()}
    open("own.py", "a").write("#")
    with pytest.raises(raybatch.Refused, match="The predictor.*has changed"):
        other.apply(rows)
    os.truncate("own.py", os.path.getsize("own.py") - 1)
wait_for(lambda: ray.available_resources().get("GPU") == 2)
second = raybatch.session(**job, cache="cache")
assert {row["label"] for row in second.apply(rows)} == {label} and ray.available_resources()["GPU"] == 2
[before] = second.apply([{"n": -1}])
signal.signal(signal.SIGINT, lambda *_: None)
os.killpg(0, signal.SIGINT)  # as Jupyter does
assert before["label"] in {row["label"] for row in second.apply(rows, cache="")}
replica = psutil.Process(int(before["label"])).parent()
assert "ReplicaActor" in replica.cmdline()[0]
replica.kill()
after = {row["label"]: row["error"] for row in second.apply(rows, cache="")}
assert before["label"] not in after and not any(after.values())
print(next(iter(after)), flush=True)
sys.stdin.read()
"""


def test_a_session_holds_its_gpus_until_it_is_closed_or_its_process_dies(tmp_path):
    numbered(tmp_path / "in.jsonl", 1)
    (tmp_path / "own.py").write_text(PREDICTOR)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ["PYTHONPATH"]])}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with started([sys.executable, "-c", NOTEBOOK], cwd=tmp_path, env=environment, **pipes) as notebook:
        assert "held by your session" in notebook.stdout.readline()
        model = psutil.Process(next(int(line) for line in notebook.stdout if line.strip().isdigit()))  # Ray prints too
        everything = notebook.children(recursive=True)
        notebook.kill()
        try:
            wait_until_gone([model], 120)
        finally:
            for each in everything:
                with contextlib.suppress(psutil.Error):
                    each.kill()


@pytest.mark.usefixtures("local_ray")
@pytest.mark.parametrize("rows", [0, 1, 3000], ids=["as it opens", "in a small call", "in a large call"])
def test_what_an_engine_says_at_its_start_reaches_the_sessions_user(rows, tmp_path, capsys):
    loads_later = {"cache": str(tmp_path)} if rows else {}
    with (
        standing_in(says="It runs smaller batches."),
        raybatch.session(**JOB, **loads_later) as session,
    ):
        if rows:
            session.apply([{"text": f"row {index}"} for index in range(rows)])
    assert capsys.readouterr().err.count("It runs smaller batches.") == 1
