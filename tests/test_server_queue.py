"""What the server says of a batch beside OpenAI's fields."""

import asyncio
from contextlib import closing

import pytest

from raybatch.cli import main
from raybatch.openai_format import failed_line
from raybatch.server import batch_queue
from raybatch.server.batch_queue import BatchQueue
from raybatch.server.http_helpers import ApiError
from raybatch.server.options import ServeOptions
from raybatch.server.store import ServerStore
from tests.support.helpers import write_jsonl


@pytest.fixture
def store(tmp_path):
    with closing(ServerStore(str(tmp_path))) as opened:
        yield opened


def add(store, key, **fields):
    usual = {"input_file_id": f"/in/{key}.jsonl", "status": "validating", "paused": False, "expires_at": 2**40}
    store.put("batch", {"id": key, "model_version": None} | usual | fields)


def described(store, until=None):
    """By id, once a queue has worked `until` then."""
    queue = BatchQueue(store, ServeOptions(model="m", data_dir=str(store.folder)), "version", {}, {})

    def now():
        return {each["id"]: each for each in queue.described(store.listed("batch", 9, None))}

    async def watch():
        running = asyncio.create_task(queue.run())
        while not until(now()):
            await asyncio.sleep(0.05)
        running.cancel()

    if until:
        asyncio.run(asyncio.wait_for(watch(), 120))
    return now()


def test_nothing_waits_behind_a_batch_that_is_paused(store):
    for key, fields in {"a": {"paused": True}, "b": {"status": "cancelling"}, "c": {}, "d": {}}.items():
        add(store, key, **fields)
    behind = [{"batches_ahead": ahead, "behind": {"id": "b", "input_filename": "/in/b.jsonl"}} for ahead in (1, 2)]
    assert [described(store)[key]["waiting"] for key in "abcd"] == [None, None, *behind]


def test_a_batch_whose_store_is_down_says_so(store, monkeypatch):
    def down(given, roots):
        raise ApiError(503, f"Cannot read {given}.")

    monkeypatch.setattr(batch_queue, "check_input_path", down)
    add(store, "a")
    assert "Cannot read /in/a.jsonl." in described(store, lambda now: now["a"]["held_up_by"])["a"]["held_up_by"]


def test_a_batch_that_an_earlier_release_cancelled_gets_its_count_of_lines_not_run(store):
    lines = [failed_line(0, "Bad."), *(failed_line(n, "Cancelled.", "batch_cancelled") for n in (1, 2))]
    write_jsonl(store.path_of_file("file-errors"), lines)
    add(store, "a", status="cancelled", error_file_id="file-errors")
    assert described(store, lambda now: now["a"]["not_run"])["a"]["not_run"] == 2


def test_a_key_that_no_client_can_send_is_refused(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("RAYBATCH_API_KEY", "ключ")
    assert main(["serve", "--model=m", f"--data-dir={tmp_path}"]) == 2 and "Latin-1" in capsys.readouterr().err
