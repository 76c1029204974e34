"""A cache across runs. Requests are counted at the server, and most cases share one session, whose runs are quick."""

import itertools
import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
import ray

import raybatch
from raybatch import cli
from raybatch.engines.contract import EngineSpec
from raybatch.job.resources import GpuDemand
from tests.support.helpers import ROOT, WEATHER, batch_line, numbered, picture, read_rows, write_jsonl
from tests.support.openai_server import text_of

pytestmark = pytest.mark.slow
ROWS = [{"id": index, "text": f"row {index}"} for index in range(1000)]
FEW = ROWS[:10]


class Bench:
    """Each answer is one of a kind. `asked` holds the texts of the last run's requests."""

    def __init__(self, server, llm, folder):
        self.server, self.llm, self.folder, self.cache = server, llm, folder, folder / "cache"
        self.job, self._counter = {"model": "echo", "endpoint": server.url}, itertools.count()
        server.answer, server.fault = lambda body: f"{text_of(body)} #{next(self._counter)}", lambda body: None

    def __call__(self, rows, output=None, run=None, **fields):
        self.server.bodies.clear()
        output = self.folder / (output or f"out-{next(self._counter)}")
        self.status = (run or self.llm.run)(rows, output, **self.job | {"cache": self.cache} | fields)
        return raybatch.results(output).to_pylist()

    @property
    def asked(self):
        return sorted(map(str, self.server.texts))

    @property
    def files(self):
        return sorted(self.cache.glob("*/*.parquet"))


@pytest.fixture
def bench(echo_session, tmp_path):
    return Bench(*echo_session, tmp_path)


def answers(rows):
    return [row["response"] for row in rows]


def test_first_rows_a_shuffled_copy_and_an_edited_one(bench, tmp_path, monkeypatch, capsys):
    source = numbered(tmp_path / "in.jsonl", 1000)
    first_rows = bench(source, limit=20)
    assert len(bench.asked) == 20
    assert raybatch.plan(source, **bench.job, cache=bench.cache).completion_tokens == 980 * 512
    whole = bench(source, "whole.jsonl", raybatch.run)
    assert len(bench.asked) == 980 and whole[:20] == first_rows
    assert (bench.status.rows_from_cache, bench.status.completion_tokens) == (20, 2 * 980)
    assert "20 row(s) came from the cache" in capsys.readouterr().err
    cli.main(["status", str(tmp_path / "whole.jsonl"), "--json"])
    assert json.loads(capsys.readouterr().out)["rows_from_cache"] == 20

    edited = [row | {"text": f"new {row['id']}"} if row["id"] % 100 == 7 else row for row in ROWS]
    edited[500:500] = [{"id": -index, "text": f"added {index}"} for index in range(10)]
    bench(edited)
    assert bench.asked == sorted(row["text"] for row in edited if not row["text"].startswith("row"))

    monkeypatch.setattr("raybatch.runner.pool.choose", lambda settings: pytest.fail("an engine was asked for"))
    monkeypatch.setenv("RAYBATCH_CACHE", str(bench.cache))
    pd.DataFrame(ROWS).assign(more=1).sample(frac=1, random_state=0).to_csv(tmp_path / "in.csv", index=False)
    shuffled = bench(tmp_path / "in.csv", run=raybatch.run, cache=None)
    assert not bench.asked and answers(shuffled) == [whole[int(row["id"])]["response"] for row in shuffled]
    forecast = raybatch.plan(source, **bench.job, tokens_per_second=10)
    assert (forecast.rows_from_cache, forecast.seconds) == (1000, 0) and "No engine" in str(forecast)


def test_another_postprocess_and_one_that_had_failed(bench):
    with pytest.raises(raybatch.JobFailed, match="postprocess failed on each"):
        bench(ROWS[:100], "out", postprocess=lambda row: row["respons"])
    paid = bench.asked
    fixed = bench(ROWS[:100], "out", postprocess=lambda row: {"upper": row["response"].upper()})
    assert len(paid) >= 20 and sorted(paid + bench.asked) == sorted(row["text"] for row in ROWS[:100])

    def other(row):
        return {"upper": row["generated_text"].upper()}

    with pytest.raises(raybatch.Refused, match="--overwrite --cache"):
        bench(ROWS[:100], "out", postprocess=other)
    assert bench(ROWS[:100], "out", postprocess=other, overwrite=True) == fixed and not bench.asked


def test_a_higher_limit_asks_again_for_greedy_rows_that_were_cut_off_and_for_all_sampled_ones(bench):
    def answer(body):
        is_cut = body["max_tokens"] < (9 if int(text_of(body)[4:]) % 2 else 3)
        return {"message": {"content": f"within {body['max_tokens']}"}, "finish_reason": "length" if is_cut else "stop"}

    bench.server.answer, odd = answer, [row["text"] for row in FEW[1::2]]
    for chance in ({"temperature": 0}, {"seed": 1}):
        counts = [len(bench(FEW, max_tokens=most, **chance)) and bench.asked for most in (5, 5, 9, 500, 1)]
        assert counts[1:4] == [[], odd, []] and len(counts[0]) == len(counts[4]) == 10
    assert answers(bench(FEW, max_tokens=5, temperature=0.0)) == ["within 5", "within 9"] * 5
    assert [len(bench(FEW, max_tokens=most)) and len(bench.asked) for most in (5, 9, 5)] == [10, 10, 0]


def test_equal_sampled_rows_keep_their_own_samples_in_their_places(bench):
    eight = [{"text": "same"}] * 8
    first = answers(bench(eight))
    assert len(set(first)) == len(bench.asked) == 8
    assert answers(bench(eight)) == first and not bench.asked
    more = answers(bench([{"text": "other"}, *eight, {"text": "same"}]))
    assert more[1:9] == first and bench.asked == ["other", "same"]


def test_with_a_cache_a_seed_follows_from_the_request_also_at_a_resume_without_it(bench):
    bench.server.answer = lambda body: str(body["seed"])
    rows = [{"text": "same"}] * 4 + FEW
    seeds = answers(bench(rows, seed=3))
    assert len(set(seeds)) == 14
    assert answers(bench([{"text": "first"}, *rows], seed=3, cache=bench.folder / "new"))[1:] == seeds
    assert not set(answers(bench(rows, seed=4))) & set(seeds)
    by_position = answers(bench(rows, seed=3, cache=""))
    for output, first, then, expected in [("a", "empty", "", seeds), ("b", "", "empty", by_position)]:
        bench.server.fault = lambda body: (413, {}, "no") if str(body["seed"]) in expected[2::3] else None  # noqa: B023
        bench(rows, output, seed=3, cache=first and bench.folder / first)
        bench.server.delay(0)
        assert answers(bench(rows, output, seed=3, cache=then and bench.folder / then, retry_failed=True)) == expected


def test_a_hook_that_picks_by_chance_gives_no_two_rows_one_seed(bench):
    bench.server.answer = lambda body: str(body["seed"])
    rows = bench([{"text": "same"}] * 30, seed=1, preprocess=lambda row: {"prompt": str(random.randrange(3))})
    assert len(set(answers(rows))) == 30


def test_what_changes_an_answer_is_asked_again(bench):
    image = bench.folder / "a.png"
    image.write_bytes(picture("red"))
    rows, bench.server.answer = [row | {"image": str(image)} for row in FEW], lambda body: '{"city": "Oslo"}'
    changes = [{}, {"system": "Hi."}, {"json_schema": WEATHER}, {"temperature": 0.5}, {"image_column": "image"}]
    for change in changes:
        assert [len(bench(rows, **change)) and len(bench.asked) for _ in range(2)] == [10, 0], change
    image.write_bytes(picture("blue"))
    assert len(bench(rows, image_column="image")) == len(bench.asked) == 10
    assert len(bench(rows, run=raybatch.run, model="other")) == len(bench.asked) == 10


def test_engine_errors_are_not_kept_and_a_retry_draws_a_sample_that_fails_again(bench):
    bench.server.fault = lambda body: (413, {}, "no") if text_of(body) == "row 1" else None
    bench.server.answer = lambda body: "oops" if text_of(body) == "row 2" else '{"city": "Oslo"}'
    rows = [*FEW, {"id": 10, "text": None}]
    bench(rows, "out", json_schema=WEATHER)
    assert bench.status.rows_failed == 3
    bench.server.fault, bench.server.answer = lambda body: None, lambda body: '{"city": "Paris"}'
    mended = bench(rows, "out", json_schema=WEATHER, retry_failed=True)
    assert bench.asked == ["row 1", "row 2"] and bench.status.rows_failed == 1
    assert bench(rows, json_schema=WEATHER) == mended and not bench.asked


def test_a_file_that_is_cut_changed_or_gone_is_a_miss(bench, capsys):
    expected = [answers(bench(ROWS[start : start + 10])) for start in range(0, 40, 10)]
    cut, changed, gone, whole = sorted(bench.files, key=lambda path: path.stat().st_mtime_ns)
    cut.write_bytes(cut.read_bytes()[:-40])
    data = bytearray(changed.read_bytes())
    data[data.rindex(b"\x28\xb5\x2f\xfd") + 30] ^= 1  # within the results
    changed.write_bytes(data)
    gone.unlink()
    (whole.parent / "notes.txt").write_text("mine")
    again = answers(bench(ROWS[:40]))
    assert bench.asked == sorted(row["text"] for row in ROWS[:30]) and again[30:] == expected[3]
    assert "cannot be read" in capsys.readouterr().err
    assert answers(bench(ROWS[:40])) == again and not bench.asked


def test_two_jobs_at_once_on_s3(bench, s3):
    def run(index):
        rows = random.Random(index).sample(ROWS[:60], 40)
        bench.llm.run(rows, bench.folder / str(index), cache=s3, part_rows=2)
        return rows

    with ThreadPoolExecutor(2) as pool:
        seen = {row["text"] for rows in pool.map(run, range(2)) for row in rows}
    rows = bench(ROWS[:60], cache=s3)
    assert bench.asked == sorted({row["text"] for row in ROWS[:60]} - seen)
    assert all(row["response"].startswith(row["text"] + " #") for row in rows)


def test_embeddings_and_batch_lines(bench):
    vectors = bench(FEW, run=raybatch.run, task="embed")
    assert bench(FEW, run=raybatch.run, task="embed") == vectors and not bench.asked
    lines = write_jsonl(bench.folder / "batch.jsonl", [batch_line(str(row["id"]), row["text"]) for row in FEW])
    expected = answers(bench(FEW))
    bench(lines, "replies.jsonl")
    replies = [line["response"]["body"]["choices"][0] for line in read_rows(bench.folder / "replies.jsonl")]
    assert [each["message"]["content"] for each in replies] == expected and not bench.asked


def test_a_processor_shares_the_cache_and_takes_no_gpu_when_it_lacks_nothing(bench, monkeypatch):
    def processed(rows, **fields):
        bench.server.bodies.clear()
        processor = raybatch.build_processor(**bench.job, cache=bench.cache, batch_size=4, order_window=5, **fields)
        return sorted(processor(ray.data.from_items(rows)).take_all(), key=lambda row: row["id"])

    rows = ROWS[:20] + [{"id": index, "text": "same"} for index in range(20, 32)]
    known = answers(bench(rows[:24]))
    first = answers(processed(rows))
    assert first[:24] == known and len(set(first)) == 32 and bench.asked == ["same"] * 8
    assert answers(bench(rows)) == first and not bench.asked

    on_gpus = EngineSpec("on GPUs that the cluster lacks", lambda: 1 / 0, GpuDemand(1, 8))
    monkeypatch.setattr("raybatch.pipeline.processor.choose", lambda settings, checks_room: on_gpus)
    again = processed(rows, where="id < 28", columns="id")
    assert answers(again) == first[:28] and "text" not in again[0]


def test_a_bad_place_is_refused_before_any_request(bench):
    (bench.folder / "file").touch()
    source = numbered(bench.folder / "in/rows.jsonl", 2).parent
    for cache, message in [("file", "Cannot write to the cache"), ("in/cache", "inside"), ("out/cache", "inside")]:
        with pytest.raises(raybatch.Refused, match=message):
            bench(source, "out", cache=bench.folder / cache)
    assert not bench.asked


def test_a_stored_cache_still_answers(tmp_path, local_ray):
    shutil.copytree(ROOT / "tests/stored/cache-1", tmp_path, dirs_exist_ok=True)
    job = json.loads((tmp_path / "job.json").read_text())
    done = raybatch.run(tmp_path / "in.jsonl", tmp_path / "out.jsonl", cache=tmp_path / "cache", **job)
    assert done.rows_from_cache == done.rows_total and read_rows(tmp_path / "out.jsonl") == read_rows(
        tmp_path / "was.jsonl"
    )
