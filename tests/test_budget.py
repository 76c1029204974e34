"""token_prices and max_cost. The echo server counts 3 prompt tokens and 2 completion tokens for each answer."""

import time

import pytest

import raybatch
from raybatch.runtime.progress import ProgressBar
from tests.support.helpers import by_id, command, numbered, read_rows, started, wait_for

PRICES = "200000,200000"  # at which an answer costs 1


@pytest.fixture
def echo(echo_session, tmp_path):
    server, session = echo_session
    usage, answer = server.usage, server.answer
    server.bodies.clear()

    def run(rows=20, **fields):
        return session.run(numbered(tmp_path / "in.jsonl", rows), tmp_path / "out", **{"token_prices": PRICES} | fields)

    yield server, run
    server.usage, server.answer = usage, answer


def test_the_cost_is_in_the_plan_the_progress_line_and_the_record(echo, tmp_path, capsys):
    server, run = echo
    server.usage = {
        "prompt_tokens": 1000,
        "completion_tokens": 20,
        "total_tokens": 1100,
        "prompt_tokens_details": {"cached_tokens": 400},
    }
    server.answer = lambda body: {"finish_reason": "content_filter"} if "row 3" in str(body) else "fine"
    summary = run(token_prices=[1, 10, 0.5])
    assert summary.rows_failed == 1 and summary.cost == pytest.approx(20 * (600 + 1000 + 200) / 1e6)  # that row too
    assert summary.attempts[0]["cost"] == summary.cost and "The cost is 0.036" in str(summary)
    job = {"model": "echo", "endpoint": server.url, "max_tokens": 100, "token_prices": "1,10", "max_cost": 0.01}
    forecast = raybatch.plan(tmp_path / "in.jsonl", **job)
    assert forecast.cost == pytest.approx((forecast.prompt_tokens + 10 * 2000) / 1e6) and "after 50%" in str(forecast)
    bar = ProgressBar(10, 0)
    bar._last_line = -float("inf")
    bar.show(1, 0, 5, None, 0.00125)
    assert "1/10 rows, cost 0.00125" in capsys.readouterr().err


def test_a_budget_pauses_the_job_and_counts_earlier_attempts(echo, tmp_path):
    server, run = echo
    for budget, asked in ((7, 7), (7, 7), (12.5, 13)):
        with pytest.raises(raybatch.Paused, match=f"Paused at {asked} of 20 rows.*higher --max-cost") as pause:
            run(max_cost=budget)
        status = raybatch.status(tmp_path / "out")
        assert (pause.value.exit_status, status.state, status.cost, len(server.bodies)) == (3, "paused", asked, asked)
    assert run(max_cost=20).state == "finished"
    assert len(server.bodies) == len(by_id(read_rows(tmp_path / "out"))) == 20


@pytest.mark.slow
def test_the_steps_of_a_job_share_its_budget(echo, tmp_path):
    server, run = echo
    steps = [{"name": "first"}, {"name": "second", "prompt": "{{ first.response }}", "token_prices": "400000,400000"}]
    with pytest.raises(raybatch.Paused, match="Paused at 2 of 5 rows: the job has cost 9,") as pause:
        run(5, steps=steps, max_cost=9)
    assert (pause.value.exit_status, raybatch.status(tmp_path / "out").state) == (3, "paused")
    assert run(5, steps=steps, max_cost=100).cost == pytest.approx(15) and len(server.bodies) == 10


@pytest.mark.slow
def test_a_budget_that_cannot_be_kept_is_refused(echo):
    server, run = echo
    with pytest.raises(raybatch.Refused, match="max_cost needs a price"):
        run(max_cost=1, token_prices=None)
    for prices in ("0.15", "0,15,0,60", "-1,2", "$1,$2"):
        with pytest.raises(raybatch.Refused, match="two or three prices"):
            run(token_prices=prices)
    server.usage = None
    with pytest.raises(raybatch.Refused, match="without its usage"):
        run(max_cost=100)
    assert len(server.bodies) == 1


@pytest.mark.slow
def test_a_pause_waits_for_answers_that_are_in_a_slow_postprocess(echo, tmp_path, monkeypatch):
    def postprocess(row):
        time.sleep(5 * (row["id"] == 9))
        return {"id": row["id"]}

    server, run = echo
    monkeypatch.setattr("raybatch.runner.budget._RESULT_WAIT_SECONDS", 2)
    with pytest.raises(raybatch.Paused):
        run(max_cost=12, postprocess=postprocess, order="input")
    assert len(read_rows(tmp_path / "out")) == len(server.bodies) == 12


def test_gpu_time_counts_too(echo):
    server, run = echo
    server.delay(0.5)
    with pytest.raises(raybatch.Paused, match=r"max_cost is 0\.01"):
        run(1000, token_prices=None, gpu_hour_price=3600, max_cost=0.01)
    server.delay(0)


@pytest.mark.release
def test_what_a_killed_attempt_spent_counts_although_it_committed_nothing(local_ray, server, tmp_path):
    server.delay(0.05)
    words = ["run", numbered(tmp_path / "in.jsonl", 200), "-o", tmp_path / "out", "--model=echo", "--concurrency=2"]
    words += [f"--endpoint={server.url}", "--batch-size=2", f"--token-prices={PRICES}", "--max-cost=60"]
    with started(command(*words)):
        wait_for(lambda: len(server.bodies) >= 30)
    job = {"model": "echo", "endpoint": server.url, "batch_size": 4, "token_prices": PRICES, "max_cost": 60}
    with pytest.raises(raybatch.Paused):
        raybatch.run(tmp_path / "in.jsonl", tmp_path / "out", **job)
    # Each attempt may hide or add its requests in flight, and a kill 1% of the budget too.
    assert 60 <= round(raybatch.status(tmp_path / "out").cost) <= len(server.bodies) <= 60 + 4 + 4 + 1
