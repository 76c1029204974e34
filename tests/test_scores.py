"""`scores` on each real engine, against a plain forward pass."""

import asyncio
import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import raybatch
from raybatch.datatypes import Item
from raybatch.engines.embedded import decoding
from raybatch.engines.embedded.generator import Generator
from raybatch.errors import RowError
from tests.support import made_models
from tests.support.helpers import BASE_MODEL, CHAT_MODEL, ROOT, cli, read_rows, settings_of, write_jsonl
from tests.support.questions import QUESTIONS, QUICK_START

pytestmark = [pytest.mark.slow, pytest.mark.model]
CHOICES = ["positive", "positively not", "Positive", "Positive.", "Negative", "Negative.", "Yes", "très bien"]
REVIEWS = ["Superb.", "It broke in a day, and nobody answered my letters.", "It is a chair. " * 12]
PROMPTS = [f"Review: {text}\nIs it Positive or Negative? Answer in one word." for text in REVIEWS] + QUESTIONS[1:4:2]


def by_a_forward_pass(name, chats, choices):
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    for chat in chats:
        if tokenizer.chat_template:
            prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        else:
            prompt = tokenizer.encode(chat[0]["content"])
        totals = []
        for choice in choices:
            answer = [*tokenizer.encode(choice, add_special_tokens=False), tokenizer.eos_token_id]
            with torch.no_grad():
                logits = model(torch.tensor([prompt + answer]), logits_to_keep=len(answer) + 1).logits[0, :-1]
            totals.append(logits.log_softmax(-1)[range(len(answer)), answer].sum())
        yield dict(zip(choices, torch.stack(totals).softmax(0).tolist(), strict=True))


def asked(prompts):
    return [[{"role": "user", "content": text}] for text in prompts]


def check(found, expected):
    for results, scores in zip(found, expected, strict=True):
        assert results["scores"] == pytest.approx(scores, abs=0.01) and results["scores"] == pytest.approx(
            scores, rel=0.02
        )
        assert results["confidence"] == results["scores"][results["response"]]
        assert results["response"] == max(scores, key=scores.get) and sum(results["scores"].values()) == pytest.approx(
            1
        )


def answered(engine, task, prompts):
    async def answer(text):
        item = Item(0, {"text": text})
        return task.results(item, await engine.answer(task.prepare(item)))

    async def all_of_them():
        return await asyncio.gather(*map(answer, prompts))

    return asyncio.run(all_of_them())


@pytest.mark.parametrize("model", [pytest.param(CHAT_MODEL, marks=pytest.mark.release), BASE_MODEL])
def test_the_embedded_engine_scores_whole_answers(model, monkeypatch):
    settings = settings_of(model, choices=CHOICES, scores=True, temperature=1.5)
    engine, expected = Generator(settings), list(by_a_forward_pass(model, asked(PROMPTS), CHOICES))
    check(answered(engine, settings.task, PROMPTS), expected)
    monkeypatch.setattr(decoding, "_MAX_SCORED_TOKENS", 30)  # a few choices at a time
    monkeypatch.setattr(decoding, "is_plain", lambda cache: False)
    check(answered(engine, settings.task, PROMPTS), expected)
    asyncio.run(engine.close())


def test_the_embedded_engine_scores_only_the_likely_ones_of_many_choices():
    choices = [f" {word} again" for word in ("Paris", "London", "Rome", "Oslo", "cat", "run", "seven", "tree")]
    choices += [f" {number} times over" for number in range(8)]
    prompts = ["The capital of France is", "One, two, three, four, five, six,"]
    settings = settings_of(BASE_MODEL, choices=choices, scores=True)
    found = answered(engine := Generator(settings), settings.task, prompts)
    asyncio.run(engine.close())
    for results, scores in zip(found, by_a_forward_pass(BASE_MODEL, asked(prompts), choices), strict=True):
        assert results["scores"] == pytest.approx(scores, abs=0.01)
        assert results["response"] == max(scores, key=scores.get)


def test_a_model_that_is_about_to_reason_gives_no_scores(tmp_path):
    model = made_models.thinking_model(tmp_path)
    thinking, plain = (
        settings_of(model, choices="yes,no", scores=True, chat_template_kwargs={"enable_thinking": is_on})
        for is_on in (True, False)
    )
    engine = Generator(thinking)
    with pytest.raises(RowError, match="while the model reasons"):
        answered(engine, thinking.task, ["Hi"])
    assert list(answered(engine, plain.task, ["Hi"])[0]["scores"]) == ["yes", "no"]
    asyncio.run(engine.close())


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"choices": None}, "scores needs choices"),
        ({"endpoint": "http://127.0.0.1:9/v1"}, "scores cannot be honoured with --endpoint"),
        ({"sampling_params": {"n": 2}}, "n cannot be honoured with scores"),
        ({"choices": list(range(257))}, "The limit for scores is 256 choices"),
        ({"task": "embed", "choices": None}, "scores cannot be honoured with the task embed"),
    ],
)
def test_refusals(tmp_path, fields, message):
    with pytest.raises(raybatch.Refused, match=message):
        raybatch.run([{"text": "a"}], tmp_path / "out", **{"model": "m", "choices": "a,b", "scores": True} | fields)


@pytest.mark.vllm
@pytest.mark.release
def test_on_vllm_two_turns_and_their_scores_take_one_load(tmp_path):
    rows = [{"turns": [text, "Are you sure? Answer in one word."]} for text in PROMPTS]
    steps = [
        {"name": "label", "prompt": "{{ turns[0] }}", "choices": CHOICES, "scores": True},
        {"name": "first", "prompt": "{{ turns[0] }}", "max_tokens": 12},
        {"name": "second", "follows": "first", "prompt": "{{ turns[1] }}", "choices": ["Yes", "No"], "scores": True},
    ]
    flags = ["--model", CHAT_MODEL, "--temperature=0", "--steps", json.dumps(steps)]
    flags += ["--engine-kwargs", json.dumps(QUICK_START)]
    done = cli("run", write_jsonl(tmp_path / "in.jsonl", rows), "-o", tmp_path / "out.jsonl", *flags)
    assert done.returncode == 0 and done.stderr.count("Engine: vllm") == 1, done.stderr
    found = read_rows(tmp_path / "out.jsonl")
    check([row["label"] for row in found], by_a_forward_pass(CHAT_MODEL, asked(PROMPTS), CHOICES))
    said = [(row["turns"][0], row["first"]["response"], row["turns"][1]) for row in found]
    chats = [
        [{"role": role, "content": text} for role, text in zip(("user", "assistant", "user"), each, strict=True)]
        for each in said
    ]
    check([row["second"] for row in found], by_a_forward_pass(CHAT_MODEL, chats, ["Yes", "No"]))
    tokens = AutoTokenizer.from_pretrained(CHAT_MODEL).apply_chat_template(
        chats, add_generation_prompt=True, return_dict=False
    )
    assert [row["second"]["prompt_tokens"] for row in found] == list(map(len, tokens))


@pytest.mark.release
@pytest.mark.parametrize(
    ("name", "last"),
    [("questions-and-answers", "short"), ("two-turns-and-a-judge", "judge"), ("doubtful-rows", "large")],
)
def test_the_example_jobs_of_steps_run_as_they_stand(tmp_path, name, last):
    done = cli("run", ROOT / f"jobs/{name}.yaml", "-o", tmp_path / "out.jsonl")
    assert done.returncode == 0, done.stderr
    rows = read_rows(tmp_path / "out.jsonl")
    assert not any(row["error"] for row in rows) and any(row[last] and row[last]["response"] for row in rows)
