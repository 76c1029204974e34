"""truncate for generation: the longest value is cut, and the text around it survives."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import raybatch
from raybatch.datatypes import Item, Request
from raybatch.engines.tokenization import PromptTokenizer
from raybatch.request.truncation import Truncator, texts_of
from tests.support.helpers import CHAT_MODEL, read_rows, settings_of, write_jsonl

LONG = " ".join(f"word{number}" for number in range(3000))
CONTEXT = 128


@pytest.fixture(scope="module")
def prompts():
    from transformers import AutoTokenizer

    return PromptTokenizer(AutoTokenizer.from_pretrained(CHAT_MODEL), CONTEXT, None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fields", "row", "returned", "survivors"),
    [
        (
            {"prompt": "{{ title }}: {{ text }}\nAsk: {{ q }}"},
            {"title": "T", "q": "Why is that so? " * 3},
            None,
            ["T: word0 ", "\nAsk: " + "Why is that so? " * 3],
        ),
        ({"prompt": "{{ text | upper | tojson }} The end."}, {}, None, ["WORD0 ", " The end."]),
        (
            {"prompt": "A: {{ text }} B: {{ other }} Compare."},
            {"other": f"x {LONG}"},
            None,
            ["A: word0 ", " B: x word0 ", " Compare."],
        ),
        ({"system": "Be brief, and be kind to the reader."}, {}, None, ["kind to the reader.", "word0 "]),
        (
            {},
            {"messages": [{"role": "system", "content": LONG}, {"role": "user", "content": "And so?"}]},
            None,
            ["And so?"],
        ),
        (
            {},
            {},
            {"messages": [{"role": "user", "content": f"Read: {LONG} Now answer."}]},
            ["Read: word0 ", " Now answer."],
        ),
    ],
)
def test_the_prompt_fills_its_room_and_keeps_what_is_around_the_value(prompts, fields, row, returned, survivors):
    task = settings_of(CHAT_MODEL, truncate=True, max_tokens=16, **fields).task
    request, is_truncated = prompts.apply_prompt_settings(
        task.prepare(Item(0, {"text": LONG} | row, hook_keys=returned))
    )
    assert is_truncated and CONTEXT - 16 - 4 <= len(prompts.encode(request)) <= CONTEXT - 16
    assert all(each in prompts.render(request)[0] for each in survivors)


@given(st.lists(st.text("ab ", max_size=200), min_size=1, max_size=3), st.integers(1, 400))
def test_a_cut_fits_wherever_one_can_and_a_prompt_that_fits_is_left_alone(values, room):
    def length(request):
        return len(texts_of(request)[0])

    whole = Request(prompt=f"<{'|'.join(values)}>", values=values)
    cut = Truncator(whole).to_fit(room + 1, 1, length)
    assert cut is None or (length(whole) > room and cut.prompt.count("|") == len(values) - 1 and cut.prompt[-1] == ">")
    if length(Truncator(whole).cut(1)) <= room:
        assert length(cut or whole) <= room


def test_a_long_fixed_text_costs_the_answer_some_room_and_not_the_value():
    request = Request(prompt="f" * 2200 + "v" * 100, values=["v" * 100])
    assert Truncator(request).to_fit(4096, 2048, lambda each: len(each.prompt)) is None


@pytest.mark.slow
@pytest.mark.model
def test_a_job_and_its_plan_say_which_rows_were_cut(local_ray, tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", [{"text": LONG}, {"text": "Short."}])
    job = {"model": CHAT_MODEL, "prompt": "{{ text }}\n\nWhat is the capital of France?", "truncate": True}
    job |= {"max_tokens": 8, "temperature": 0, "engine_kwargs": {"max_model_len": CONTEXT}}
    raybatch.run(source, tmp_path / "out.parquet", **job)
    rows, forecast = read_rows(tmp_path / "out.parquet"), raybatch.plan(source, **job)
    assert [(row["truncated"], row["error"]) for row in rows] == [(True, None), (False, None)]
    assert (forecast.rows_too_long, forecast.prompt_tokens) == (0, sum(row["prompt_tokens"] for row in rows))


def test_for_an_endpoint_the_value_is_cut_until_the_server_takes_it(run, server, tmp_path):
    refusal = (400, {}, "This model's maximum context length is 200 tokens.")
    server.fault = lambda body: refusal if len(body["messages"][0]["content"]) > 800 else None
    source = write_jsonl(tmp_path / "in.jsonl", [{"text": LONG}, {"text": "Short."}])
    cut, whole = run(source, prompt="{{ text }} The end.", truncate=True)
    assert cut["truncated"] and cut["response"].endswith(" The end.") and len(cut["response"]) > 600
    assert not whole["truncated"] and len(server.bodies) < 7 and not any("truncate" in body for body in server.bodies)
