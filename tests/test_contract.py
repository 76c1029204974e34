"""One suite for all three engines, each on the same real model. One job answers every case.

On vLLM that job is killed once and run again, so that the two share the engine's starts.
"""

import contextlib
import json
import math
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
from transformers import AutoTokenizer

import raybatch
from raybatch.engines.vllm.startup import cpu_environment
from raybatch.private_apis import VLLM_CORE_MODULE
from tests.support.helpers import (
    CHAT_MODEL,
    TOOLS,
    WEATHER,
    by_id,
    cli,
    command,
    commit_of,
    free_port,
    is_listening,
    read_rows,
    rows_done,
    started,
    wait_for,
    wait_until_gone,
)
from tests.support.helpers import write_jsonl as write
from tests.support.pages import words_of
from tests.support.questions import MAX_TOKENS, QUESTIONS, QUICK_START

pytestmark = [pytest.mark.slow, pytest.mark.model]

CONTEXT = QUICK_START["max_model_len"]
QUESTION = "What is the capital of France?"
CITIES = ["Lima", "New York"]
COUNT = "Count from 1 to 100, with commas."

SENTENCES = [f"The capital is {city}, as everybody knows." for city in ("Oslo", "Paris", "Pisa")]


def case(content=QUESTION, **sampling):
    return {"messages": [{"role": "user", "content": content}], "sampling_params": sampling}


CASES = {
    "plain": case(),
    "parts": case([{"type": "text", "text": QUESTION}]),
    "raw": {"raw": "The capital of France is", "sampling_params": {"max_tokens": 3}},
    "cut off": case(COUNT, max_tokens=5),
    "other spelling": case(COUNT, max_completion_tokens=5),
    "longer than 16": case(COUNT),
    "stop string": case(stop=" is"),
    "stop list": case(stop=["nowhere", "Fran"]),
    "two answers": case(COUNT, n=2, temperature=1.5, seed=1, max_tokens=8, logprobs=1),
    "logprobs": case(logprobs=2, max_tokens=3),
    "seed a": case(COUNT, temperature=1.5, seed=7, max_tokens=8),
    "seed b": case(COUNT, temperature=1.5, seed=7, max_tokens=8),
    "seed c": case(COUNT, temperature=1.5, seed=8, max_tokens=8),
    "top_k of one": case(temperature=2, top_k=1),
    "min_tokens": case(min_tokens=12, max_tokens=12),
    "too long": case("word " * CONTEXT),
    "empty": case(""),
    "bad setting": case(top_p=3),
    "bad type": case(stop_token_ids="x"),
    **{f"json {n}": case(structured_outputs={"json": WEATHER}, temperature=1.5, seed=n) for n in range(8)},
    **{f"choice {n}": case(structured_outputs={"choice": CITIES}, temperature=1.5, seed=n) for n in range(4)},
    "greedy choice": case(structured_outputs={"choice": SENTENCES}),
    "greedy choice, whole": case(structured_outputs={"choice": SENTENCES}, logprobs=0),
    "choice logprobs": case(structured_outputs={"choice": CITIES}, logprobs=20),
    "json cut off": case(structured_outputs={"json": WEATHER}, max_tokens=2),
    "forced call": case(tool_choice={"type": "function", "function": {"name": "weather"}}) | {"tools": TOOLS},
}
ASKED = {question: case(question, max_tokens=MAX_TOKENS) for question in QUESTIONS}
HOOKS = """
import os

def preprocess(row):
    if row["id"] == os.environ.get("ENDLESS_ROW"):
        return {"sampling_params": {"n": 100, "temperature": 1, "ignore_eos": True, "max_tokens": 150}}
    return {"prompt": row["raw"]} if "raw" in row else {}
"""


@contextlib.contextmanager
def vllm_server(log):
    port = free_port()
    words = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", f"--model={CHAT_MODEL}", f"--port={port}"]
    words += ["--host=127.0.0.1", "--max-num-batched-tokens=1024", "--tool-call-parser=hermes"]
    words += ["--enable-auto-tool-choice", "--log-error-stack", f"--revision={commit_of(CHAT_MODEL)}"]
    as_local_engines = {"backend": "guidance", "disable_any_whitespace": True, "disable_additional_properties": True}
    words += [f"--structured-outputs-config={json.dumps(as_local_engines)}"]
    words += ["--dtype=float32", "--enforce-eager", f"--max-model-len={CONTEXT}", "--generation-config=vllm"]
    words += ["--no-enable-chunked-prefill"]  # on a CPU, a seeded prompt that is split ends the server
    environment = cpu_environment() | {"VLLM_CPU_KVCACHE_SPACE": "1"}
    environment["VLLM_ENFORCE_STRICT_TOOL_CALLING"] = "0"  # whose grammars crash vLLM's own guidance backend
    with log.open("w") as file, started(words, env=environment, stdout=file, stderr=subprocess.STDOUT) as process:
        wait_for(lambda: is_listening(port) or process.poll() is not None, 600)
        assert process.poll() is None, log.read_text()[-3000:]
        yield ["--endpoint", f"http://127.0.0.1:{port}/v1"]


def arguments(folder, cases, **engine_kwargs):
    source = write(folder / "in.jsonl", ({"id": name} | row for name, row in cases.items()))
    (folder / "hooks.py").write_text(HOOKS)
    words = ["run", source, "-o", folder / "out.parquet", "--model", CHAT_MODEL, "--hooks", folder / "hooks.py"]
    return [*words, "--temperature=0", "--max-tokens=24", "--json", "--engine-kwargs", json.dumps(engine_kwargs)]


@pytest.fixture(scope="module")
def killed_and_resumed(tmp_path_factory):
    folder, cases = tmp_path_factory.mktemp("vllm"), ASKED | CASES
    output, slowly = folder / "out.parquet", arguments(folder, cases, **QUICK_START, max_num_seqs=1)
    # One row keeps the engine at work. On a slow disk it would answer them all, and end, before the second commit.
    environment = os.environ | {"ENDLESS_ROW": "longer than 16"}
    with started(command(*slowly, "--part-rows=1", "--order=input"), env=environment) as driver:
        wait_for(lambda: rows_answered(output) >= 2 or driver.poll() is not None, 800)
        descendants = driver.children(recursive=True)
        had_an_engine = any(map(is_engine_core, descendants))
        driver.send_signal(signal.SIGKILL)
        wait_until_gone(descendants, 60)
    kept = raybatch.status(output).rows_done
    return SimpleNamespace(
        output=output,
        had_an_engine=had_an_engine,
        kept=kept,
        done=cli(*arguments(folder, cases, **QUICK_START, enable_chunked_prefill=False)),  # which spares a restart
    )


def is_engine_core(process):
    """True by its title or by its fork server. It gets no title if its first environment variable has been changed."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return "EngineCor" in process.name() or VLLM_CORE_MODULE in " ".join(process.parent().cmdline())


def rows_answered(output):
    return rows_done(output) and (found := raybatch.status(output)).rows_done - found.rows_failed


@pytest.fixture(
    scope="module",
    params=[
        "transformers",
        pytest.param("vllm", marks=[pytest.mark.vllm, pytest.mark.timeout(1500)]),
        pytest.param("endpoint", marks=[pytest.mark.vllm, pytest.mark.release]),
    ],
)
def rows(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    output = folder / "out.parquet"
    if request.param == "vllm":
        resumed = request.getfixturevalue("killed_and_resumed")
        output, done = resumed.output, resumed.done
    elif request.param == "endpoint":
        with vllm_server(folder / "log") as endpoint:
            done = cli(*arguments(folder, CASES), *endpoint)
    else:
        done = cli(*arguments(folder, CASES, max_model_len=CONTEXT))
    assert done.returncode == 0, done.stderr
    assert f"Engine: {request.param}, 1 replica(s), no GPU." in done.stderr
    assert len([line for line in done.stderr.splitlines() if " rows" not in line]) <= 4, "a log has leaked"
    assert_that_the_report_has_the_prompts(output, is_templated=request.param != "endpoint")
    return by_id(read_rows(output))


def assert_that_the_report_has_the_prompts(output, is_templated):
    words = words_of(raybatch.status(output)._repr_html_())
    assert ("Prompt <|im_start|>system You are a helpful AI assistant" if is_templated else "Prompt user: ") in words


def results(row):
    return [row[name] for name in ("response", "finish_reason", "prompt_tokens", "completion_tokens", "error")]


def test_a_greedy_answer_with_its_counts(rows):
    tokenizer = AutoTokenizer.from_pretrained(CHAT_MODEL)
    prompt = tokenizer.apply_chat_template(CASES["plain"]["messages"], add_generation_prompt=True, return_dict=False)
    text = "The capital of France is Paris."
    assert results(rows["plain"]) == [text, "stop", len(prompt), len(tokenizer.encode(text)) + 1, None]
    assert results(rows["parts"]) == results(rows["top_k of one"]) == results(rows["plain"])


def test_raw_text_gets_no_template(rows):
    assert rows["raw"]["prompt_tokens"] == 5 and rows["raw"]["response"].startswith(" Paris")


def test_token_limits(rows):
    assert (rows["cut off"]["finish_reason"], rows["cut off"]["completion_tokens"]) == ("length", 5)
    assert results(rows["other spelling"]) == results(rows["cut off"])
    assert (rows["longer than 16"]["completion_tokens"], rows["min_tokens"]["completion_tokens"]) == (24, 12)


def test_a_stop_string_is_not_in_the_text(rows):
    assert results(rows["stop string"])[:2] == ["The capital of France", "stop"]
    assert results(rows["stop list"])[:2] == ["The capital of ", "stop"]


def test_n_answers_come_back_in_full(rows):
    row = rows["two answers"]
    first, second = row["responses"]
    assert first["text"] == row["response"] != second["text"]
    assert len(first["logprobs"]) + len(second["logprobs"]) == row["completion_tokens"]


def test_logprobs_come_back_in_full(rows):
    steps = rows["logprobs"]["logprobs"]
    assert [step["token"] for step in steps] == ["The", " capital", " of"]
    for step in steps:
        best, runner_up = step["top_logprobs"]
        assert 0 > step["logprob"] == best["logprob"] > runner_up["logprob"]
    assert rows["plain"]["logprobs"] is None


def test_under_a_constraint_logprobs_are_among_the_tokens_that_it_allows(rows):
    likeliest = rows["choice logprobs"]["logprobs"][0]["top_logprobs"]
    assert sum(math.exp(each["logprob"]) for each in likeliest) == pytest.approx(1, abs=0.001)


def test_a_seed_decides_a_sampled_answer(rows):
    assert rows["seed a"]["response"] == rows["seed b"]["response"] != rows["seed c"]["response"]


def test_constraints_are_enforced_during_decoding(rows):
    assert all(json.loads(rows[f"json {n}"]["response"])["city"] in ("Paris", "Oslo") for n in range(8))
    assert all(rows[f"choice {n}"]["response"] in CITIES for n in range(4))
    assert "cut off" in rows["json cut off"]["error"] and rows["json cut off"]["response"].startswith("{")


def test_a_greedy_choice_ends_at_the_token_that_decides_it(rows, request):
    early, whole = rows["greedy choice"], rows["greedy choice, whole"]
    assert (early["response"], early["finish_reason"]) == (whole["response"], "stop") and early["response"] in SENTENCES
    is_local = request.node.callspec.params["rows"] != "endpoint"
    assert (early["completion_tokens"] < whole["completion_tokens"] - 4) == is_local


def test_a_tool_call_can_be_forced(rows):
    [call] = rows["forced call"]["tool_calls"]
    assert call["name"] == "weather" and json.loads(call["arguments"])["city"] in ("Paris", "Oslo")


def test_only_the_bad_rows_fail_and_each_names_its_cause(rows):
    causes = {"too long": str(CONTEXT), "empty": "empty", "bad setting": "top_p", "bad type": "stop_token_ids"}
    assert {name for name, row in rows.items() if row["error"]} == {*causes, "json cut off"}
    for name, cause in causes.items():
        assert cause in rows[name]["error"] and results(rows[name])[:4] == [None] * 4


@pytest.mark.vllm
@pytest.mark.timeout(1500)
def test_a_killed_run_leaves_no_engine_and_resumes_to_the_uninterrupted_result(killed_and_resumed, llm_chat):
    run, total = killed_and_resumed, len(ASKED | CASES)
    assert run.had_an_engine and 2 <= run.kept < total
    assert run.done.returncode == 0, run.done.stderr
    assert json.loads(run.done.stdout)["attempts"][1]["rows_done"] == total - run.kept
    found = by_id(read_rows(run.output))
    assert len(found) == total and [results(found[question])[:4] for question in QUESTIONS] == llm_chat
