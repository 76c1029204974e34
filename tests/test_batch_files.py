"""OpenAI batch files in `raybatch run`."""

import json
import subprocess
import sys

import pytest
from openai.types import Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

import raybatch
from raybatch.engines.vllm import CPU_DEFAULTS
from raybatch.engines.vllm.startup import cpu_environment
from tests.support.helpers import CHAT_MODEL, TOOLS, WEATHER, batch_line, cli, commit_of, read_rows, write_jsonl
from tests.support.questions import MAX_TOKENS, QUESTIONS


def body_of(line):
    assert line["error"] is None and line["response"]["status_code"] == 200, line
    return line["response"]["body"]


def test_each_route_gives_openais_shape_also_as_other_platforms_write_it(run, server, tmp_path):
    call = {"id": "c", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    echo = server.answer
    server.answer = lambda body: (
        {"message": {"tool_calls": [call]}, "finish_reason": "tool_calls"} if "tools" in body else echo(body)
    )
    said = [{"role": "user", "content": [{"type": "input_text", "text": "c"}]}]
    wanted = {"format": {"type": "json_schema", "name": "w", "schema": WEATHER}}
    lines = [
        batch_line("chat", "a", model="echo", n=2, user="u", extra_body={"top_k": 3}),
        {"custom_id": 7, "model": "echo", "url": "v1/completions", "body": {"prompt": "b"}},
        {
            "custom_id": "r",
            "url": "/v1/responses",
            "body": {"input": said, "instructions": "Be brief.", "text": wanted},
        },
        batch_line("tools", tools=TOOLS),
        {
            "custom_id": "rt",
            "url": "/v1/responses",
            "body": {"input": "d", "tools": [TOOLS[0]["function"] | {"type": "function"}]},
        },
    ]
    oslo = '{"city": "Oslo"}'
    server.answer = lambda body, answer=server.answer: oslo if "response_format" in body else answer(body)
    rows = run(write_jsonl(tmp_path / "in.jsonl", lines), max_tokens=9)
    assert [row["custom_id"] for row in rows] == ["chat", 7, "r", "tools", "rt"]
    kinds = (ChatCompletion, Completion, Response, ChatCompletion, Response)
    chat, completion, response, called, responded = (
        k.model_validate(body_of(r)) for k, r in zip(kinds, rows, strict=True)
    )
    assert [each.message.content for each in chat.choices] == ["echo: a"] * 2 and chat.usage.total_tokens == 5
    assert (completion.choices[0].text, response.output_text) == ("echo: b", oslo)
    assert called.choices[0].message.tool_calls[0].function.name == responded.output[0].name == "weather"
    assert {
        "model": "echo",
        "messages": lines[0]["body"]["messages"],
        "max_tokens": 9,
        "n": 2,
        "top_k": 3,
    } in server.bodies
    [constrained] = [body for body in server.bodies if "response_format" in body]
    assert constrained["messages"][0] == {"role": "system", "content": "Be brief."}


def test_a_line_that_cannot_be_honoured_gets_an_error_under_its_custom_id(run, server, tmp_path):
    image = [{"type": "image_url", "image_url": {"url": str(tmp_path / "a.png")}}]
    lines = {
        "stream": batch_line(0, stream=True),
        "/v1/audio": batch_line(1) | {"url": "/v1/audio"},
        "gpt-4o": batch_line(2, model="gpt-4o"),
        "GET": batch_line(3) | {"method": "GET"},
        "task embed": batch_line(4) | {"url": "/v1/embeddings"},
        "beside the body": batch_line(8) | {"temperature": 0},
        "store": batch_line(5, store=True),
        "data URL": batch_line(6, image),
        "JSON objects": batch_line(7) | {"body": "text"},
        "custom_id": batch_line(None),
    }
    source = write_jsonl(tmp_path / "in.jsonl", [*lines.values(), batch_line("good")])
    source.write_text(source.read_text() + '{"custom_id": "cut')
    *bad, good, cut = run(source)
    for (cause, line), row in zip(lines.items(), bad, strict=True):
        assert row["custom_id"] == line["custom_id"] and cause in row["error"]["message"] and row["response"] is None
    assert body_of(good) and "line 12" in cut["error"]["message"] and len(server.bodies) == 1


@pytest.mark.slow
def test_embedding_lines_pick_their_task_and_take_lists(run, server, tmp_path):
    body = {"input": ["a", "bcd"], "extra_body": {"input_type": "query"}}
    [row] = run(write_jsonl(tmp_path / "in.jsonl", [{"custom_id": 1, "url": "v1/embeddings", "body": body}]), "out")
    assert [each.embedding for each in CreateEmbeddingResponse.model_validate(body_of(row)).data] == [[1, 1], [3, 1]]
    assert server.bodies[0]["input_type"] == "query"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "'7' is given twice: at in.jsonl, line 1, and at in.jsonl, line 4"),
        ({"output": "out.parquet"}, "gives JSON lines"),
        ({"system": "Be brief."}, "system cannot be honoured"),
    ],
)
def test_what_concerns_the_whole_file_is_refused(tmp_path, monkeypatch, fields, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.jsonl").write_text("{}\n\n{}\n{}\n".format(*(json.dumps(batch_line(key)) for key in (7, 8, 7))))
    with pytest.raises(raybatch.Refused, match=message):
        raybatch.run(
            **{"input": "in.jsonl", "output": "out", "model": "m", "endpoint": "http://127.0.0.1:9/v1"} | fields
        )


@pytest.mark.vllm
@pytest.mark.release
def test_greedy_answers_and_token_counts_equal_those_of_vllm_run_batch(tmp_path):
    """The command cannot find the version of the CPU build, so this runs its module."""
    lines = [
        batch_line(f"q{n}", text, model=CHAT_MODEL, temperature=0, max_tokens=MAX_TOKENS)
        for n, text in enumerate(QUESTIONS)
    ]
    source, theirs, ours = write_jsonl(tmp_path / "in.jsonl", lines), tmp_path / "theirs.jsonl", tmp_path / "ours.jsonl"
    flags = [
        f"--{name.replace('_', '-')}{'' if value is True else f'={value}'}" for name, value in CPU_DEFAULTS.items()
    ]
    words = [
        sys.executable,
        "-m",
        "vllm.entrypoints.openai.run_batch",
        "-i",
        source,
        "-o",
        theirs,
        "--model",
        CHAT_MODEL,
        f"--revision={commit_of(CHAT_MODEL)}",
    ]
    subprocess.run([*words, *flags], env=cpu_environment(), check=True)
    done = cli("run", source, "-o", ours, "--model", CHAT_MODEL, "--engine", "vllm")
    assert done.returncode == 0, done.stderr

    def essence(path):
        replies = {row["custom_id"]: ChatCompletion.model_validate(body_of(row)) for row in read_rows(path)}
        return {
            key: (
                each.choices[0].message.content,
                each.choices[0].finish_reason,
                each.usage.prompt_tokens,
                each.usage.completion_tokens,
            )
            for key, each in replies.items()
        }

    assert essence(ours) == essence(theirs) and len(essence(ours)) == len(QUESTIONS)
