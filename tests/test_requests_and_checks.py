"""The model is asked what the user meant, and an answer with no error has passed every check that the job names."""

import base64
import datetime
import json
import random
import shutil
import time
import uuid
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal

import pytest
import ray
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

import raybatch
from raybatch.datatypes import Answer, Item, Result
from raybatch.job.fields import load_job
from raybatch.pipeline.resolved_job import resolve_job
from raybatch.pipeline.result_names import ResultNames
from raybatch.pipeline.row_processing import finish_row, prepare_row
from raybatch.runtime.isolation import InProcessCaller
from tests.support.helpers import WEATHER, batch_line, numbered, picture, read_rows, write_jsonl
from tests.support.openai_server import text_of

STORED = Path(__file__).parent / "stored"
JOB = {"model": "echo", "endpoint": "http://127.0.0.1:9/v1"}


@pytest.fixture
def echo(echo_session):
    server, session = echo_session
    usage, answer, fault = server.usage, server.answer, server.fault
    server.bodies.clear()
    yield server, session
    server.usage, server.answer, server.fault = usage, answer, fault


def resolved_job_of(**fields):
    return resolve_job(load_job({"input": "in", "output": "out"} | JOB | fields))


def prepared(row, **fields):
    return prepare_row(resolved_job_of(**fields).task, None, Item(0, row))


def finished(task, answer, row=None):
    """Return the output of a row that got this answer."""
    item = prepare_row(task, None, Item(0, row or {"text": "Hi"}))
    item.result = Result([answer if isinstance(answer, Answer) else Answer(answer, "stop")], 1, 1)
    return finish_row(task, None, ResultNames([]), item).output


# What is asked


@pytest.mark.parametrize(
    ("prompt", "row", "is_asked"),
    [
        ("Summarise: {{ text }}", {"id": "Total", "text": ""}, False),
        ("{{ a | trim }} and {{ row['b c'] }}", {"a": " \t", "b c": "\u00a0\n"}, False),
        ("Summarise: {{ meta.title }}", {"meta": {"title": " "}}, False),
        ("Summarise: {{ text | tojson }}", {"text": ""}, False),
        ("{{ 'Summarise' }}: {{ text }}", {"text": ""}, False),
        ("{{ a }} and {{ b }}", {"a": "", "b": "x"}, True),
        ("Is {{ a }} even?", {"a": 0}, True),
        ("Tell a joke. {{ topic | default('') }}", {"topic": None}, True),
    ],
)
def test_a_row_whose_printed_values_are_all_blank_is_not_asked(prompt, row, is_asked):
    item = prepared(row, prompt=prompt)
    assert bool(item.request) == is_asked and (is_asked or "blank" in item.error)


def test_a_blank_text_or_query_is_not_embedded_or_ranked():
    assert "blank" in prepared({"text": ""}, task="embed", prompt="passage: {{ text }}").error
    assert "blank" in prepared({"text": "a", "q": ""}, task="rerank", query="Find {{ q }}").error


@pytest.mark.parametrize(
    ("fields", "own", "temperature"),
    [
        ({}, None, 0),
        ({"seed": 1}, {"max_tokens": 5}, 0),
        ({"temperature": 0.7}, None, 0.7),
        ({"sampling_params": {"top_p": 0.9}}, None, None),
        ({"sampling_params": {"n": 3}}, None, None),
        ({}, {"top_k": 5}, None),
        ({}, {"temperature": 1}, 1),
    ],
)
def test_choices_are_greedy_unless_sampling_is_asked_for(fields, own, temperature):
    request = prepared({"text": "Hi", "sampling_params": own}, choices="yes,no", **fields).request
    assert request.sampling.get("temperature") == temperature


@pytest.mark.slow
@pytest.mark.parametrize("name", ["plain", "steps"])
def test_a_stored_run_goes_on_with_its_sampled_choices_and_its_literal_texts(echo, tmp_path, name):
    server, session = echo
    server.answer = lambda body: "yes"
    shutil.copytree(STORED / "literal-texts-2", tmp_path, dirs_exist_ok=True)
    job = json.loads((tmp_path / f"{name}.json").read_text())
    assert session.run(tmp_path / "in.jsonl", tmp_path / name, **job).rows_done == 3
    assert len(server.bodies) == {"plain": 2, "steps": 5}[name]
    for body in server.bodies:
        assert "temperature" not in body and body["messages"][0]["content"] == "Customer {{ id"
        assert text_of(body).startswith("Say {text}")
    with pytest.raises(raybatch.Refused, match="system"):
        session.run(tmp_path / "in.jsonl", tmp_path / "new", **job)


def test_system_is_a_template():
    row = {"id": 7, "text": "Hi"}
    assert prepared(row, system="Customer {{ id }}").request.messages[0]["content"] == "Customer 7"
    assert "null" in prepared(row | {"id": None}, system="Customer {{ id }}").error
    example = 'Answer as in {"a": {"b": 1}}\n'
    assert prepared(row, system=example).request.messages[0]["content"] == example


@pytest.mark.slow
def test_system_is_filled_in_a_run_in_steps_and_in_a_processor(echo, tmp_path):
    server, session = echo
    table, job = [{"id": 7, "text": "Hi"}], {"system": "Customer {{ id }}", "prompt": "{{ text }}"}
    session.apply(table, **job)
    session.apply(table, steps=[{"name": "first"}], **job)
    raybatch.build_processor(model="echo", endpoint=server.url, **job)(ray.data.from_items(table)).take_all()
    assert [body["messages"][0]["content"] for body in server.bodies] == ["Customer 7"] * 3


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prompt": "Say {text}"}, r"has \{text\}.*Write \{\{ text \}\}"),
        ({"prompt": "{{ id }}: {Text!r}"}, "sent as it stands"),
        ({"prompt": "Say {text}", "preprocess": dict}, "sent as it stands"),
        ({"system": "Customer {id}"}, "The system has"),
        ({"system": "Customer {{ di }}"}, "The system uses 'di'"),
        ({"task": "rerank", "query": "Find {id}"}, "The query has"),
        ({"steps": [{"name": "a"}, {"name": "b", "prompt": "Check {a.response}"}]}, "Step b: The prompt has"),
    ],
)
def test_a_column_in_single_braces_is_refused(echo, tmp_path, fields, message):
    server, _ = echo
    with pytest.raises(raybatch.Refused, match=message):
        raybatch.run(numbered(tmp_path / "in.jsonl", 1), tmp_path / "out", model="echo", endpoint=server.url, **fields)


def test_a_processor_refuses_single_braces_and_a_broken_system(echo):
    job = {"model": "echo", "endpoint": echo[0].url}
    with pytest.raises(raybatch.Refused, match="system"):
        raybatch.build_processor(system="Customer {{ id", **job)
    with pytest.raises(raybatch.Refused, match="sent as it stands"):
        raybatch.build_processor(prompt="Say {text}", **job)(ray.data.from_items([{"text": "Hi"}]))


@pytest.mark.parametrize("text", ['{"text": "..."}', r"\boxed{text}", "{other}", "{% raw %}{text}{% endraw %}"])
def test_other_braces_are_text(text):
    assert prepared({"text": "Hi"}, prompt="{{ text }} " + text).request


@pytest.mark.slow
@pytest.mark.parametrize("fields", [{}, {"steps": [{"name": "first"}]}, {"cache": "cache", "order": "global"}])
def test_a_relative_image_path_starts_at_the_rows_own_file(echo, tmp_path, monkeypatch, fields):
    server, session = echo
    server.answer = lambda body: "fine"
    monkeypatch.chdir(tmp_path)
    colours = {"train": "red", "test": "blue"}
    for split, colour in colours.items():
        write_jsonl(tmp_path / "in" / split / "metadata.jsonl", [{"file_name": "a.png", "text": colour}])
        (tmp_path / "in" / split / "a.png").write_bytes(picture(colour))
    summary = session.run("in", "out", image_column="file_name", prompt="{{ text }}", **fields)
    assert (summary.rows_done, summary.rows_failed) == (2, 0)
    for image, text in server.texts:
        assert base64.b64decode(image["image_url"]["url"].partition(",")[2]) == picture(text["text"])


# What is checked


class Line(BaseModel):
    model_config = ConfigDict(extra="forbid")

    sku: Annotated[str, Field(pattern=r"^[A-Z]\d$", alias="SKU")]
    count: int = 1


class Invoice(BaseModel):
    total: int
    due: datetime.date
    share: Annotated[float, Field(ge=0, le=1)]
    currency: Literal["EUR", "USD"] = "EUR"
    lines: list[Line] = Field(default_factory=list)
    paid_at: datetime.datetime | None = None
    number: uuid.UUID | None = None
    price: Decimal | None = None
    name: str = "none"

    @field_validator("total")
    @classmethod
    def positive(cls, value):
        if value <= 0:
            raise ValueError("it must be positive")
        return value

    @field_validator("name")
    @classmethod
    def in_capitals(cls, value):
        return value.upper()

    @model_validator(mode="after")
    def dollars_have_lines(self):
        assert self.currency == "EUR" or self.lines
        return self


GOOD = {"total": 5, "due": "2031-02-28", "share": 0.5}
CANDIDATES = {
    "total": [5, -5, 0, "7", 2.0, 2.5, None, True],
    "due": ["2032-02-29", "2031-02-31", "tomorrow", "20310228", 3],
    "share": [0, 1, 1.5, float("nan"), float("inf"), "0.25", "NaN"],
    "currency": ["EUR", "USD", "eur"],
    "lines": [[], [{"SKU": "A1"}], [{"SKU": "a1"}], [{"sku": "A1"}], [{"SKU": "A1", "other": 1}], {}],
    "paid_at": [None, "2031-02-28T10:00:00Z", "2031-02-28 10:00", "2031-02-28T25:00:00Z"],
    "number": [str(uuid.UUID(int=7)), uuid.UUID(int=7).hex, "7"],
    "price": ["1.10", 1.5, "cheap"],
    "name": ["ada", 3],
    "unknown": [1],
}


def test_pydantics_own_verdict_holds_for_every_answer():
    task, chance, accepted = resolved_job_of(json_schema=Invoice).task, random.Random(0), 0
    for _ in range(500):
        changes = {name: chance.choice(CANDIDATES[name]) for name in chance.sample(sorted(CANDIDATES), 2)}
        output = finished(task, text := json.dumps(GOOD | changes))
        try:
            expected = Invoice.model_validate_json(text).model_dump(mode="json", by_alias=True)
        except ValidationError:
            expected = None
        assert (output["parsed"], output["response"], not output["error"]) == (expected, text, bool(expected)), text
        accepted += bool(expected)
    assert 50 < accepted < 450


@pytest.mark.slow
def test_the_class_judges_in_a_run_in_steps_from_a_cache_and_in_a_processor(echo, tmp_path):
    server, session = echo
    server.answer = text_of
    changes = ({}, {"total": -5}, {"due": "2031-02-31"}, {"share": float("nan")})
    table = [{"text": json.dumps(GOOD | each)} for each in changes]
    job = {"json_schema": Invoice, "temperature": 0}
    processor = raybatch.build_processor(model="echo", endpoint=server.url, **job)
    by_text = {row["text"]: row for row in processor(ray.data.from_items(table)).take_all()}
    for good, *bad in (
        [by_text[row["text"]] for row in table],
        session.apply(table, cache=tmp_path / "cache", **job),
        session.apply(table, cache=tmp_path / "cache", **job),
        [row["first"] for row in session.apply(table, steps=[{"name": "first"} | job])],
    ):
        assert (good["error"], good["parsed"]["currency"], good["parsed"]["lines"]) == (None, "EUR", [])
        assert all(row["error"] and row["parsed"] is None for row in bad)


def test_a_changed_validator_is_another_job():
    def model_with(least):
        class Total(BaseModel):
            total: int

            @field_validator("total")
            @classmethod
            def large(cls, value):
                assert value >= least
                return value

        return Total

    first, same, other = (resolved_job_of(json_schema=model_with(least)).fingerprint() for least in (1, 1, 2))
    assert first == same != other


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("date", "2032-02-29", "2031-02-31"),
        ("date-time", "2031-02-28T10:00:00+01:00", "2031-02-31T10:00:00Z"),
        ("time", "10:00:00Z", "25:00:00Z"),
        ("duration", "P1DT2H", "1 day"),
        ("email", "ada@example.org", "ada@"),
        ("hostname", "example.org", "-example.org"),
        ("ipv4", "127.0.0.1", "127.0.0.256"),
        ("uri", "https://example.org/a?b=1", "not a link"),
        ("uuid", str(uuid.UUID(int=7)), "7"),
    ],
)
def test_a_plain_schemas_format_is_checked(name, good, bad):
    task = resolved_job_of(json_schema={"type": "string", "format": name}).task
    assert finished(task, json.dumps(good))["parsed"] == good
    assert name in finished(task, json.dumps(bad))["error"]


@pytest.mark.parametrize(
    ("params", "good", "bad"),
    [
        ({"structured_outputs": {"regex": r"\d{3}|none"}}, "123", "123 or none"),
        ({"structured_outputs": {"regex": r"\d{3}"}}, "123", "123\n"),
        ({"structured_outputs": {"regex": r"(?=1)\d+"}}, "12", "21"),
        ({"guided_regex": r"\d{3}"}, "123", "Sure!"),
        ({"guided_choice": ["yes", "no"]}, "yes", "Sure!"),
        ({"structured_outputs": {"grammar": 'root ::= "a"+ "b"'}}, "aab", "aa"),
        ({"structured_outputs": {"json": {"type": "number", "maximum": 1}}}, "1", "NaN"),
        ({"response_format": {"type": "json_object"}}, "{}", "[]"),
    ],
)
def test_an_answer_that_ignores_its_constraint_is_the_rows_error(params, good, bad):
    of_the_row = resolved_job_of().task, {"text": "Hi", "sampling_params": params}
    for task, row in (of_the_row, (resolved_job_of(sampling_params=params).task, None)):
        assert finished(task, good, row)["error"] is None
        assert (output := finished(task, bad, row))["error"] and output["response"] == bad


def test_an_answer_that_ignores_tool_choice_or_a_strict_function_is_the_rows_error():
    def call(name, arguments):
        return Answer("", "tool_calls", tool_calls=[{"id": "1", "name": name, "arguments": arguments}])

    tools = [{"type": "function", "function": {"name": "weather", "parameters": WEATHER, "strict": True}}]
    forced = {"tool_choice": {"type": "function", "function": {"name": "weather"}}}
    task = resolved_job_of(tools=tools, sampling_params=forced).task
    assert finished(task, call("weather", '{"city": "Oslo"}'))["error"] is None
    for answer in ("It rains.", call("news", "{}"), call("weather", '{"city": "Rome"}')):
        assert finished(task, answer)["error"]


@pytest.mark.slow
def test_a_batch_lines_answer_is_checked(echo, tmp_path):
    server, session = echo
    server.answer = text_of
    lines = [batch_line(text, text, structured_outputs={"regex": r"\d+"}) for text in ("12", "twelve")]
    session.run(write_jsonl(tmp_path / "in.jsonl", lines), tmp_path / "out.jsonl")
    good, bad = read_rows(tmp_path / "out.jsonl")
    assert good["error"] is None and bad["error"]["message"].endswith("match the regex. Its text: twelve")


@pytest.mark.slow
def test_a_request_in_flight_counts_at_its_max_tokens(echo, tmp_path):
    server, session = echo

    def bill(body):
        is_first = len(server.bodies) == 1
        time.sleep(0 if is_first else 0.2)  # in which others may be sent
        server.usage = {"prompt_tokens": 3, "completion_tokens": 1 if is_first else 500}

    server.fault, source = bill, numbered(tmp_path / "in.jsonl", 100)
    with pytest.raises(raybatch.Paused):
        session.run(source, tmp_path / "out", max_tokens=500, token_prices=[0, 1e6], max_cost=1000)
    assert (len(server.bodies), raybatch.status(tmp_path / "out").cost) == (3, pytest.approx(1001))


@pytest.mark.parametrize(
    ("line", "is_isolated"),
    [("# ray.get_gpu_ids is not needed", True), ('"""Not ray.get_gpu_ids."""', True), ("ray.get_gpu_ids()", False)],
)
def test_only_code_turns_crash_isolation_off(tmp_path, line, is_isolated):
    (tmp_path / "hooks.py").write_text(f"import ray\ndef preprocess(row):\n    {line}\n    return row\n")
    process = resolved_job_of(hooks=tmp_path / "hooks.py").preprocess.process("preprocess", 1)
    assert isinstance(process, InProcessCaller) != is_isolated
