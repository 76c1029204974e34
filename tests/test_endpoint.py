import asyncio
import email.utils
import threading
import time

import pytest

from raybatch import JobFailed
from raybatch.datatypes import Request
from raybatch.engines.endpoint import EndpointEngine
from raybatch.errors import RowError
from tests.support.helpers import free_port, numbered
from tests.support.openai_server import text_of


def ask(url, text="hi", timeout=30, max_retries=1):
    async def once():
        engine = EndpointEngine(url, "echo", 1, timeout, max_retries)
        try:
            return await engine.answer(Request([{"role": "user", "content": text}]))
        finally:
            await engine.close()

    return asyncio.run(once()).answers[0].text


@pytest.mark.parametrize("as_date", [False, True])
def test_a_retry_waits_as_long_as_the_server_asks(server, as_date):
    times = []

    def fault(body):
        times.append(time.monotonic())
        wait = email.utils.formatdate(time.time() + 3, usegmt=True) if as_date else 2
        return (429, {"Retry-After": wait}, "slow down") if len(times) == 1 else None

    server.fault = fault
    assert ask(server.url) == "echo: hi"
    assert times[1] - times[0] >= 1.9


def test_a_400_is_the_rows_error_and_is_not_retried(server):
    server.fault = lambda body: (400, {}, "too long")
    with pytest.raises(RowError, match="HTTP 400: too long"):
        ask(server.url)
    assert len(server.bodies) == 1


def test_a_401_is_the_jobs_and_does_not_show_the_key(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-very-secret")
    server.fault = lambda body: (401, {}, "bad key sk-very-secret")
    with pytest.raises(JobFailed, match=r"HTTP 401: bad key \[hidden\]. Check OPENAI_API_KEY"):
        ask(server.url)
    assert [each["Authorization"] for each in server.headers] == ["Bearer sk-very-secret"]


def test_a_dead_server_is_the_jobs():
    with pytest.raises(JobFailed, match=r"not answering.*after 2 tries"):
        ask(f"http://127.0.0.1:{free_port()}/v1")


@pytest.mark.parametrize("hangs", [False, True], ids=["500", "timeout"])
def test_one_request_that_chokes_the_server_is_told_from_an_outage(server, request, hangs):
    def trouble():
        return not ended.wait() if hangs else (500, {}, "boom")

    request.addfinalizer((ended := threading.Event()).set)
    server.fault = lambda body: trouble() if text_of(body) == "poison" else None
    with pytest.raises(RowError, match="answers other rows"):
        ask(server.url, "poison", timeout=1, max_retries=0)
    server.fault = lambda body: trouble()
    with pytest.raises(JobFailed):
        ask(server.url, timeout=1, max_retries=0)


@pytest.mark.slow
def test_open_requests_are_bounded_by_replicas_times_batch_size(run, server, tmp_path):
    server.delay(0.1)
    assert len(run(numbered(tmp_path / "in.jsonl", 60), concurrency=2, batch_size=3)) == 60
    assert 3 <= server.max_open_requests <= 6


@pytest.mark.slow
def test_a_failure_of_the_job_marks_no_row_and_the_rerun_completes(run, server, tmp_path):
    server.fault = lambda body: (401, {}, "expired") if len(server.bodies) > 10 else None
    source = numbered(tmp_path / "in.jsonl", 30)
    with pytest.raises(JobFailed, match=r"expired[\s\S]*10 of 30 rows are committed"):
        run(source, batch_size=1)
    assert not (tmp_path / "out.jsonl").exists()
    server.delay(0)
    server.bodies.clear()
    assert [row["response"] for row in run(source)] == [f"echo: row {index}" for index in range(30)]
    assert len(server.bodies) == 20
