"""Steps on two local models, for which the stand-in engine answers, and the order in which a replica makes calls."""

import asyncio
import shutil
import sys
from collections import Counter
from functools import partial
from types import SimpleNamespace

import pytest
import ray

import raybatch
from raybatch.datatypes import Answer, Item, Request, Result
from raybatch.pipeline.failure_limits import Progress
from raybatch.pipeline.programs.calls import CallTarget
from raybatch.pipeline.programs.runner import ProgramRunner, ProgramSpec
from raybatch.pipeline.replica import Replica
from raybatch.steps.segment import _why_a_step_stops
from tests.support.helpers import read_rows, write_jsonl
from tests.support.stand_in import standing_in

ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])


@pytest.fixture
def run(local_ray, tmp_path):
    """Run a job whose second model checks the first one's answers, and return the prompts that were asked."""
    for name in ("small", "large"):
        write_jsonl(tmp_path / name / "config.json", [{}])
        (tmp_path / name / "model.safetensors").touch()

    def check(row):
        if (tmp_path / f"fail {row['item']}").exists():
            raise ValueError("not yet")
        return {"said": row["each"]["response"].split("|")[0]}

    steps = [
        {"name": "each", "model": str(tmp_path / "small"), "for_each": "parts", "prompt": "small {{ item }}"},
        {"name": "check", "program": check},
        {"name": "last", "model": str(tmp_path / "large"), "prompt": "large {{ check.said }}"},
    ]
    source = write_jsonl(tmp_path / "in.jsonl", [{"parts": ["a", "b"]}, {"parts": []}, {"parts": ["c"]}])

    def run(steps=steps, **fields):
        (asked := tmp_path / "asked").write_text("")
        with standing_in(journal=str(asked)), standing_in("raybatch.steps.driver"):
            raybatch.run(source, tmp_path / "out", steps=steps, part_rows=1, **fields)
        return [line for line in asked.read_text().splitlines() if line != "start"]

    return run


def answers(output):
    rows = raybatch.results(output).to_pylist()
    return [row["last"] and row["last"]["response"].split("|")[0] for row in rows]


WHOLE = ["large small a", "large small b", None, "large small c"]


@pytest.mark.slow
def test_the_second_model_starts_after_the_first_and_a_retry_goes_through_both(run, tmp_path):
    (fault := tmp_path / "fail b").touch()
    asked = run()
    assert sorted(asked[:3]) == ["small a", "small b", "small c"] and sorted(asked[3:]) == [WHOLE[0], WHOLE[3]]
    assert [bool(row["error"]) for row in raybatch.results(tmp_path / "out").to_pylist()] == [0, 1, 0, 0]
    fault.unlink()
    assert run(retry_failed=True) == ["large small b"] and answers(tmp_path / "out") == WHOLE
    done = raybatch.status(tmp_path / "out")
    assert [(step.rows_failed, step.prompt_tokens) for step in done.steps] == [(0, 9), (0, 0), (0, 9)]
    assert run() == [] and not list(tmp_path.glob("out/**/journal/*/*"))


@pytest.mark.slow
def test_a_deleted_part_or_journal_costs_only_its_own_answers(run, tmp_path):
    (tmp_path / "fail b").touch()
    run()
    [part] = [path for path in tmp_path.glob("out/part-*") if [row["item"] for row in read_rows(path)] == ["c"]]
    part.unlink()
    assert run() == ["small c", "large small c"]
    shutil.rmtree(tmp_path / "out/_raybatch/journal")
    (tmp_path / "fail b").unlink()
    assert sorted(run(retry_failed=True)) == [*WHOLE[:2], "small a", "small b"]
    assert answers(tmp_path / "out") == WHOLE


class EngineWithAKvCache:
    """Notes how many documents are between their first call and their last."""

    capacity = 64
    kv_cache_tokens = 5000

    def __init__(self, open_documents, counts):
        self._open, self._counts = open_documents, counts

    async def answer(self, request, on_text=None):
        document, number = request.prompt
        self._open.add(document)
        self._counts.append(len(self._open))
        await asyncio.sleep(0)
        if number == 2:
            self._open.remove(document)
        return Result([Answer("", "stop")], 990, 10)

    async def close(self):
        pass


class ThreeCalls:
    keeps_all_answers = False

    def __init__(self, callers):
        [self._caller] = callers

    async def run(self, row):
        for number in range(3):
            await self._caller.answer(row, Item(0, {}, request=Request(prompt=(row.item.position, number))), "1")

    def close(self):
        pass


def test_a_replica_opens_as_many_rows_as_its_kv_cache_holds():
    async def answer():
        replica = Replica(partial(EngineWithAKvCache, set(), counts))
        runner = ProgramRunner(ProgramSpec(ThreeCalls, [CallTarget()]), replica)
        await runner.answer(Item(position, {}, size=4000) for position in range(40))

    counts = []
    asyncio.run(answer())
    assert len(counts) == 120 and max(counts) == 4  # of 1,000 tokens each, with a tenth of the cache to spare


def test_a_step_is_not_stopped_for_failures_that_the_rows_to_come_may_outweigh():
    step = SimpleNamespace(job=SimpleNamespace(max_error_rate=None, where=None))
    assert not _why_a_step_stops(step, Progress(80, 48, 48, 48, Counter()), reached=48, asked=24, failed=24)
    assert "24 of 40" in _why_a_step_stops(step, Progress(80, 80, 80, 80, Counter()), reached=80, asked=40, failed=24)


@pytest.mark.release
def test_another_model_gathers_the_elements_and_a_retry_asks_only_for_the_failed_one(run, tmp_path):
    def check(row):
        if (tmp_path / f"fail {row['item']}").exists():
            raise ValueError("not yet")
        return {"said": row["each"]["response"].split("|")[0]}

    joining = "large {{ check | map(attribute='said') | join(', ') }}"
    steps = [
        {"name": "each", "model": str(tmp_path / "small"), "for_each": "parts", "prompt": "small {{ item }}"},
        {"name": "check", "program": check},
        {"name": "last", "model": str(tmp_path / "large"), "gather": "each", "prompt": joining},
    ]
    (fault := tmp_path / "fail b").touch()
    assert sorted(run(steps)) == ["large small c", "small a", "small b", "small c"]
    fault.unlink()
    assert run(steps, retry_failed=True) == ["large small a, small b"]
    assert answers(tmp_path / "out") == ["large small a, small b", None, "large small c"]
