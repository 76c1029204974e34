"""A program on each local engine, and the example jobs that have one."""

import json
import runpy

import pytest
from transformers import AutoTokenizer

from tests.support.helpers import CHAT_MODEL, ROOT, cli, read_rows, write_jsonl
from tests.support.questions import QUICK_START

pytestmark = [pytest.mark.slow, pytest.mark.model]

TEXT = "The capital of France is Paris. " * 6
PROGRAM = """
import asyncio

import pydantic

import raybatch


class Never(pydantic.BaseModel):
    yes: bool

    @pydantic.model_validator(mode="after")
    def refuse(self):
        raise ValueError("think again")


async def program(row, llm):
    chunks = llm.split(row["text"], tokens=16)
    first = await llm.chat(row["text"] + "What is the capital of France?")
    city = await llm.chat(f"{first.response} Name that city.", choices=["Paris", "Lima"], scores=True)
    try:
        await llm.chat("Is it large?", json_schema=Never, repair=1)
    except raybatch.CallFailed as error:
        refusal = str(error)
    return [{"chunk": each, "first": first.response, "p": city.scores["Paris"], "refusal": refusal} for each in chunks]
"""


@pytest.mark.parametrize(
    "engine", ["transformers", pytest.param("vllm", marks=[pytest.mark.vllm, pytest.mark.release])]
)
def test_a_program_chats_scores_repairs_and_splits_by_the_models_tokens(tmp_path, engine):
    (tmp_path / "program.py").write_text(PROGRAM)
    flags = ["--model", CHAT_MODEL, "--engine", engine, "--hooks", tmp_path / "program.py"]
    flags += ["--temperature=0", "--max-tokens=12"]
    flags += ["--engine-kwargs", json.dumps(QUICK_START)] if engine == "vllm" else []
    done = cli("run", write_jsonl(tmp_path / "in.jsonl", [{"text": TEXT}]), "-o", tmp_path / "out.jsonl", *flags)
    assert done.returncode == 0 and "4 call(s)" in done.stderr, done.stderr
    rows = read_rows(tmp_path / "out.jsonl")
    chunks = [row["chunk"] for row in rows]
    tokens = AutoTokenizer.from_pretrained(CHAT_MODEL)(chunks, add_special_tokens=False)["input_ids"]
    assert "".join(chunks) == TEXT and len(chunks) == 3 and max(map(len, tokens)) <= 16
    assert "Paris" in rows[0]["first"] and rows[0]["p"] > 0.5 and "think again" in rows[0]["refusal"]


def example(name, tmp_path):
    done = cli("run", ROOT / f"jobs/{name}.yaml", "-o", tmp_path / "out.jsonl")
    assert done.returncode == 0, done.stderr
    return read_rows(tmp_path / "out.jsonl")


@pytest.mark.release
def test_the_example_keeps_only_correct_solutions_in_a_fine_tuning_file(tmp_path):
    last_number = runpy.run_path(ROOT / "jobs/correct_solutions.py")["last_number"]
    answers = {row["question"]: row["answer"] for row in read_rows(ROOT / "jobs/word-problems.jsonl")}
    rows = example("correct-solutions", tmp_path)
    assert rows and all(list(row) == ["messages", "error"] and not row["error"] for row in rows)
    for question, solution in (row["messages"] for row in rows):
        assert last_number(solution["content"]) == last_number(answers[question["content"]])


@pytest.mark.release
def test_the_example_extracts_orders_that_add_up(tmp_path):
    good = [row for row in example("extract-and-repair", tmp_path) if not row.get("error")]
    assert len(good) >= 3 and all(row["quantity"] * row["unit_price"] == row["total"] for row in good)
