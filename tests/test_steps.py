"""Jobs of several steps, on an echo server. Most go through one session, whose runs start at once."""

import json
import os
import signal
import threading
from collections import Counter

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray

import raybatch
from raybatch.cli import main
from raybatch.pipeline import explode
from tests.support.helpers import picture, read_rows, wait_for, write_jsonl
from tests.support.openai_server import text_of

QUESTIONS = {"type": "object", "properties": {"questions": {"type": "array", "items": {"type": "string"}}}}
QUIZ = [
    {"name": "quiz", "prompt": "quiz {{ text }} {{ n }}", "json_schema": QUESTIONS},
    {"name": "answer", "for_each": "quiz.parsed.questions", "prompt": "answer {{ item }}"},
    {"name": "check", "follows": "answer", "prompt": "Sure?"},
    {"name": "expert", "when": "check.response like '%1'", "prompt": "expert {{ item }} {{ answer.response }}"},
]
DOCUMENTS = [
    {"id": index, "text": text, "n": n} for index, (text, n) in enumerate(zip("abcd", (2, 0, 3, 1), strict=True))
]


def answer(body):
    match text_of(body).split() if isinstance(text_of(body), str) else []:
        case ["quiz", text, count]:
            return json.dumps({"questions": [f"{text}{index}" for index in range(int(count))]})
        case ["Sure?"]:
            return f"sure of {body['messages'][-2]['content']}"
    return f"echo: {text_of(body)}"


@pytest.fixture
def server(echo_session):
    echo, _ = echo_session
    echo.bodies, echo.answer, echo.fault = [], answer, lambda body: None
    return echo


@pytest.fixture
def run(echo_session, server, tmp_path):
    def run(steps=QUIZ, rows=DOCUMENTS, output="out.jsonl", **fields):
        server.bodies = []
        source = write_jsonl(tmp_path / "in.jsonl", rows) if isinstance(rows, list) else rows
        echo_session[1].run(source, tmp_path / output, steps=steps, **fields)
        return (
            read_rows(tmp_path / output)
            if output.endswith(".jsonl")
            else raybatch.results(tmp_path / output).to_pylist()
        )

    return run


def failing(server, *texts):
    server.fault = lambda body: text_of(body) in texts and (413, {}, "no")


def outline(rows):
    return [(row["id"], row["item"], row["check"] and row["check"]["response"], row["error"]) for row in rows]


def test_a_job_file_fans_out_follows_and_passes_rows_through(local_ray, server, tmp_path, capsys):
    write_jsonl(tmp_path / "in.jsonl", DOCUMENTS)
    (tmp_path / "questions.json").write_text(json.dumps(QUESTIONS))
    steps = [QUIZ[0] | {"json_schema": "questions.json", "system": None}, *QUIZ[1:]]
    job = {"input": "in.jsonl", "output": "out", "model": "echo", "endpoint": server.url, "system": "Be brief."}
    (tmp_path / "job.yaml").write_text(json.dumps(job | {"steps": steps}))
    assert main(["run", str(tmp_path / "job.yaml"), "--gpu-hour-price=3600", "--json"]) == 0
    rows, summary = raybatch.results(tmp_path / "out").to_pylist(), json.loads(capsys.readouterr().out)
    assert list(rows[0]) == ["id", "text", "n", "quiz", "item", "item_index", "answer", "check", "expert", "error"]
    assert [row["item"] for row in rows] == ["a0", "a1", None, "c0", "c1", "c2", "d0"]
    assert [row["id"] for row in rows if row["expert"]] == [0, 2] and not any(row["error"] for row in rows)
    assert rows[1]["expert"]["response"] == "echo: expert a1 echo: answer a1" and rows[1]["expert"]["error"] is None
    assert rows[2]["quiz"]["parsed"] == {"questions": []} and rows[2]["answer"] is rows[2]["check"] is None
    chats = [[(each["role"], each["content"]) for each in body["messages"]] for body in server.bodies]
    turns = [("system", "Be brief."), ("user", "answer a0"), ("assistant", "echo: answer a0"), ("user", "Sure?")]
    assert turns in chats and [("user", "quiz a 2")] in chats and len(chats) == 4 + 6 + 6 + 2
    assert len(pq.read_table(tmp_path / "out")) == summary["rows_done"] == summary["rows_total"] == 7
    steps = [(each["name"], each["state"], each["rows_done"], each["prompt_tokens"]) for each in summary["steps"]]
    assert steps == [(step["name"], "finished", n, 3 * n) for step, n in zip(QUIZ, (4, 6, 6, 2), strict=True)]
    assert summary["cost"] == pytest.approx(sum(each["seconds"] for each in summary["steps"])) and summary["cost"]
    assert "Step expert: finished, 2 of 2 rows, 0 failed, 10 tokens" in str(raybatch.status(tmp_path / "out"))

    (tmp_path / "out/part-000000.parquet").unlink()
    assert raybatch.run(tmp_path / "job.yaml").state == "finished" and len(server.bodies) == 2 * len(chats)
    assert raybatch.results(tmp_path / "out").to_pylist() == rows
    mean = raybatch.evaluate(tmp_path / "out", column="expert.prompt_tokens", by="text")
    assert (mean.mean, mean.rows_without_value, list(mean.by_label)) == (3, 5, ["a", "c"])


@pytest.mark.slow
def test_mended_rows_go_through_the_later_steps_and_no_other_is_asked_again(run, server, tmp_path):
    whole = run(output="whole.jsonl", seed=5)
    seeds = {json.dumps(body["messages"]): body["seed"] for body in server.bodies}
    assert len(set(seeds.values())) == len(seeds)

    failing(server, "quiz c 3", "answer a1")
    rows = run(seed=5)
    assert [row["item"] for row in rows] == ["a0", "a1", None, None, "d0"]
    assert rows[1]["error"] == f"Step answer: {rows[1]['answer']['error']}" and rows[1]["check"] is None
    assert rows[3]["error"].startswith("Step quiz: ") and rows[3]["answer"] is None
    assert run(seed=5) == rows and not server.bodies

    failing(server, "answer a1", "answer c1")
    assert [row["item"] for row in run(seed=5, retry_failed=True) if row["error"]] == ["a1", "c1"]
    found = raybatch.status(tmp_path / "out.jsonl")
    assert (found.rows_total, found.rows_failed, len(server.bodies)) == (7, 2, 1 + 4 + 2)
    assert [(each.rows_done, each.rows_failed) for each in found.steps] == [(4, 0), (6, 2), (4, 0), (0, 0)]
    failing(server)
    assert run(seed=5, retry_failed=True) == whole and len(server.bodies) == 2 * 3
    assert all(seeds[json.dumps(body["messages"])] == body["seed"] for body in server.bodies)
    assert run(seed=5, retry_failed=True) == whole and not server.bodies
    assert not list(tmp_path.glob(".out.jsonl.raybatch/_raybatch/journal/*/*"))  # which only failed rows need


@pytest.mark.slow
def test_a_changed_step_is_refused_and_with_a_cache_only_it_is_paid_for(run, server, tmp_path):
    steps = [*QUIZ[:2], QUIZ[1] | {"name": "second", "for_each": None}, QUIZ[3] | {"when": None}]
    cache, draws = {"cache": tmp_path / "cache"}, iter(range(100))
    server.answer = lambda body: answer(body) + ("" if "quiz" in text_of(body) else f" {next(draws)}")
    before = run(steps, **cache)
    assert before[0]["answer"]["response"] != before[0]["second"]["response"]  # each step has its own samples
    edited = [*steps[:3], steps[3] | {"prompt": "other {{ item }}"}]
    for other, message in (
        (edited, "in the step expert, the prompt was"),
        (steps[:3], "the step expert is gone"),
        ([*steps, {"name": "more"}], "the step more is new"),
        (None, "it had steps"),
    ):
        with pytest.raises(raybatch.Refused, match=message):
            run(other, **cache)
    with pytest.raises(raybatch.Refused, match="the input changed"):
        run(steps, DOCUMENTS[:2])
    after = run(edited, overwrite=True, **cache)
    assert sorted(server.texts) == [f"other {row['item']}" for row in after if row["item"]]
    assert [row["second"] for row in after] == [row["second"] for row in before]
    assert raybatch.status(tmp_path / "out.jsonl").rows_from_cache == 4 + 6 + 6
    assert run(None, overwrite=True)[0]["response"] and not list(tmp_path.glob(".out*/_raybatch/steps/**/*.*"))


@pytest.mark.slow
def test_a_paused_job_resumes_and_a_step_without_answers_may_be_edited(run, server, tmp_path):
    reached, go = threading.Event(), threading.Event()
    server.fault = lambda body: text_of(body) == "answer c1" and (reached.set() or go.wait(120)) and None

    def pause():
        reached.wait(120)
        wait_for(lambda: raybatch.status(tmp_path / "out").steps[1].rows_done == 3)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=pause).start()
    steps = [*QUIZ[:2], {"name": "last", "where": "item = 'none'"}]
    with pytest.raises(raybatch.Paused, match="Paused at 3 of 4"):
        run(steps, output="out", part_rows=1)
    go.set()
    found = raybatch.status(tmp_path / "out")
    assert [each.state for each in (found, *found.steps)] == ["paused"] * 4
    assert not len(raybatch.results(tmp_path / "out"))
    with pytest.raises(raybatch.JobFailed, match=r"Step last: where .* matches none"):
        run(steps, output="out")
    assert server.texts == ["answer c1"]
    with pytest.raises(raybatch.JobFailed, match="Step last: Every row failed"):
        run([*QUIZ[:2], {"name": "last", "where": "item > 'c'", "prompt": "{{ n / 0 }}"}], output="out")
    assert raybatch.status(tmp_path / "out").state == "failed"
    rows = run([*QUIZ[:2], {"name": "last", "where": "item > 'c'", "prompt": "{{ item }}"}], output="out")
    assert [row["item"] for row in rows] == sorted(server.texts) == ["c0", "c1", "c2", "d0"]


@pytest.mark.slow
@pytest.mark.parametrize("output", ["out.jsonl", "out.parquet"])
def test_values_reach_each_step_as_they_were_written(run, server, tmp_path, output):
    rows = [
        {"id": 0, "x": 1, "sizes": [1, 2.5], "error": "mine", "any": ["p", {"q": 1}]},
        {"id": 1, "x": 0.5, "sizes": [1] * (explode.MAX_ELEMENTS + 1)},
        {"id": 2, "x": 2, "sizes": [7], "any": "no list"},
    ]
    source = write_jsonl(tmp_path / "in.jsonl", rows)
    source.write_text(source.read_text() + "{broken\n")
    steps = [
        {"name": "order", "for_each": "sizes", "prompt": "{{ x }} {{ item }}", "json_schema": {"type": "object"}},
        {
            "name": "then",
            "for_each": "any",
            "when": "order.parsed.n = 1",
            "prompt": "{{ order.parsed.n }} {{ order_item }} {{ item }}",
        },
    ]
    server.answer = lambda body: '{"n": 1}' if "response_format" in body else text_of(body)
    found = run(steps, source, output)
    said = [row["then"]["response"] for row in found[:4]]
    assert said == ["1 1 p", "1 1 {'q': 1}", "1 2.5 p", "1 2.5 {'q': 1}"] and "1 1" in server.texts
    assert found[0]["error"] == "mine" and found[0]["order"]["parsed"] in ({"n": 1}, '{"n": 1}')
    causes = ["Step order: sizes has 10,001 elements, and the limit", "Step then: for_each needs a list", "line 4"]
    assert all(cause in row["raybatch_error"] for cause, row in zip(causes, found[4:], strict=True))
    assert ("any" in found[4]) == (output == "out.parquet")


@pytest.mark.slow
def test_hooks_and_embeddings_whose_columns_show_only_in_a_retry(local_ray, server, tmp_path):
    def scored(row):
        return {"stars": len(row["response"])}

    steps = [
        {"name": "judge", "when": "id = 1", "postprocess": scored},
        {"name": "vector", "task": "embed", "when": "judge.stars > 0", "prompt": "{{ judge.stars }}"},
    ]
    job = {"model": "echo", "endpoint": server.url, "max_tokens": 5, "steps": steps}
    failing(server, "b")
    assert raybatch.run(DOCUMENTS, tmp_path / "out.parquet", **job).rows_failed == 1
    failing(server)
    assert raybatch.run(DOCUMENTS, tmp_path / "out.parquet", retry_failed=True, **job).rows_failed == 0
    rows = read_rows(tmp_path / "out.parquet")
    assert [row["judge"] for row in rows] == [None, {"stars": 7, "error": None}, None, None]
    assert [row["vector"] and row["vector"]["embedding"] for row in rows] == [None, [1, 1], None, None]


@pytest.mark.slow
def test_a_conversation_keeps_its_image_and_its_store_may_be_s3(echo_session, server, s3, tmp_path):
    (tmp_path / "red.png").write_bytes(picture("red"))
    steps = [{"name": "first", "prompt": "What?"}, {"name": "second", "follows": "first", "prompt": "Why?"}]
    done = echo_session[1].run(tmp_path / "*.png", f"{s3}/out.jsonl", steps=steps, cache=f"{s3}/cache")
    assert done.state == "finished"
    first, second = (body["messages"] for body in server.bodies)
    assert second[0] == first[0] and "image_url" in first[0]["content"][0] and second[2]["content"] == "Why?"
    assert raybatch.results(f"{s3}/out.jsonl")["second"][0].as_py()["response"] == "echo: Why?"


def test_a_name_for_each_and_when_without_steps(echo_session, server, run, tmp_path):
    failing(server, "b")
    first = run(None, name="first", output="first.parquet")
    assert list(first[0]) == ["id", "text", "n", "first", "error"] and first[0]["first"]["response"] == "echo: a"
    assert first[1]["error"] == f"Step first: {first[1]['first']['error']}"
    second = run(None, tmp_path / "first.parquet", name="second", prompt="{{ first.response | default('-') }}")
    assert list(second[1])[4:] == ["error", "second"] and second[1]["second"]["response"] == "echo: -"
    assert raybatch.evaluate(tmp_path / "out.jsonl", "text").rows_failed == 0

    frame = pd.DataFrame({"parts": [["x", "y"], [], ["z"]]}, index=list("pqr"))
    out = echo_session[1].apply(frame, for_each="parts", when="item != 'y'", prompt="{{ item }}")
    assert list(out.index) == list("ppqr") and out["response"].dropna().tolist() == ["echo: x", "echo: z"]
    table = echo_session[1].apply(pa.table({"parts": frame["parts"]}), for_each="parts", prompt="{{ item }}")
    assert table["item"].to_pylist() == ["x", "y", None, "z"] and len(table["parts"][1]) == 2


@pytest.mark.slow
def test_a_processor_takes_them_too(local_ray, server):
    fields = {"name": "said", "for_each": "parts", "when": "item != 'y'", "prompt": "{{ item }}"}
    processor = raybatch.build_processor(model="echo", endpoint=server.url, **fields)
    rows = processor(ray.data.from_arrow(pa.table({"parts": [["x", "y"], [], ["z"]]}))).take_all()
    found = {row["item"]: row["said"] and row["said"]["response"] for row in rows if row["error"] is None}
    assert found == {"x": "echo: x", "y": None, None: None, "z": "echo: z"}
    with pytest.raises(raybatch.Refused, match="A processor is one step"):
        raybatch.build_processor(model="echo", steps=QUIZ)


def changed(index, **fields):
    return [step | fields if place == index else step for place, step in enumerate(QUIZ)]


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (changed(1, prompt="{{ check.response }}"), "Step answer: The prompt uses 'check', which is a later step"),
        (changed(1, prompt="{{ answer | default(1) }}"), "Step answer: .*this very step"),
        (changed(3, prompt="{{ qiz.response }}"), "Step expert: .*Did you mean 'quiz'"),
        (changed(3, prompt="{{ quiz.parsed.question[0] }}"), "Step expert: .*Did you mean 'questions'"),
        (changed(3, prompt="{{ item.text }}"), "Step expert: .*item is a string"),
        (changed(0, prompt="{{ item }}"), "Step quiz: The prompt uses 'item'"),
        (changed(3, when="check.scores.yes < 0.9"), "Step expert: Cannot use when .*scores"),
        (changed(1, where="expert is null"), "Step answer: where uses 'expert'"),
        (changed(3, when="check.response"), "Step expert: .*true or false"),
        (changed(3, name="Quiz"), "Step Quiz: Two steps have this name"),
        (changed(3, name="text"), "Step text: The input already has a column 'text'"),
        ([{"name": "tools"}, {"name": "expert"}], "Step expert: It would take the results of the step tools"),
        (changed(3, name="my step"), "Step my step: Bad value for name"),
        (changed(3, name=None), "Step 4: It has no name"),
        (changed(1, for_each="quiz.response"), "Step answer: for_each needs a list, and quiz.response is a string"),
        (changed(1, for_each="check.parsed"), "Step answer: for_each uses 'check', which is a later step"),
        (changed(1, for_each="quiz.parsed.q"), "Step answer: for_each uses 'quiz.parsed.q'"),
        (changed(2, follows="expert"), "Step check: follows names 'expert', which is no earlier step"),
        (changed(1, task="embed"), "Step check: follows needs a conversation"),
        (changed(2, prompt=None), "Step check: follows needs a prompt"),
        (changed(2, choices="yes,no", scores=True), "Step check: scores cannot be honoured with --endpoint"),
        (changed(3, output="x"), "Step expert: output is for the whole job"),
        (changed(3, promt="x"), "Step expert: Unknown field 'promt'. Did you mean 'prompt'"),
        (changed(3, engine_kwargs={"timeout": 0}), "Step expert: The endpoint's timeout"),
        (changed(3, model="/no/such/model", endpoint=None), "Step expert: .*/no/such/model"),
        (QUIZ * 9, "there are 36, and the limit is 32"),
        ({"name": "one"}, "it must be a list of steps"),
    ],
)
def test_every_step_is_checked_before_the_first_runs(server, tmp_path, steps, message):
    with pytest.raises(raybatch.Refused, match=message):
        raybatch.run(DOCUMENTS, tmp_path / "out", model="echo", endpoint=server.url, steps=steps)
    assert not server.bodies and not (tmp_path / "out").exists()


def test_a_batch_file_takes_no_steps(tmp_path):
    line = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"model": "echo", "prompt": "Hi"}}
    with pytest.raises(raybatch.Refused, match="OpenAI batch file"):
        raybatch.run(write_jsonl(tmp_path / "in.jsonl", [line]), tmp_path / "out", model="echo", name="first")


def test_a_plan_has_each_step_and_a_cluster_the_gpus_of_the_largest(tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", DOCUMENTS)
    job = {"model": "echo", "endpoint": "http://127.0.0.1:9/v1", "max_tokens": 10, "where": "id < 2", "steps": QUIZ}
    plan = raybatch.plan(source, tokens_per_second=1, gpu_hour_price=3600, **job)
    assert [(each.name, each.rows, each.rows_failing) for each in plan.steps] == [
        (step["name"], rows, 0) for step, rows in zip(QUIZ, (2, 6, 6, 6), strict=True)
    ]
    assert plan.completion_tokens == 200 and plan.cost == plan.seconds == plan.prompt_tokens + 200
    assert "assistant: answer answer" in plan.steps[2].prompts[0] and "Step expert:" in str(plan)

    steps = [{"name": "wide", "concurrency": 6}, {"name": "tall", "model": "org/large", "tensor_parallel_size": 4}]
    fields = {
        "output": "s3://data/out",
        "model": "org/small",
        "image": "image",
        "working_dir": tmp_path,
        "steps": steps,
    }
    manifest = raybatch.Client(namespace="team").manifest(source, **fields)
    assert "nvidia.com/gpu: 4" in manifest and " replicas: 2" in manifest


def test_a_long_list_in_a_large_row_is_exploded_in_small_chunks():
    rows = pa.table({"text": ["a", "b" * (1 << 20), "c"], "list": [[1], list(range(200)), None]})
    chunks = list(explode.ForEach("list", rows.schema).explode(rows))
    assert Counter(text[0] for chunk in chunks for text in chunk["text"].to_pylist()) == {"a": 1, "b": 200, "c": 1}
    assert max(chunk.nbytes for chunk in chunks) < 20 << 20
