"""Real signals and real failures of storage, against the command line."""

import json
import os
import random
import signal
import subprocess
import sys
import time

import pytest

import raybatch
from raybatch import storage
from tests.support.helpers import (
    HANG_SECONDS,
    by_id,
    numbered,
    replicas_under,
    rows_done,
    started,
    wait_for,
    wait_until_gone,
)
from tests.support.s3_server import Relay
from tests.support.stand_in import JOB, stand_in_command, standing_in

pytestmark = pytest.mark.slow
ROWS = 400


@pytest.fixture
def job(tmp_path):
    source = numbered(tmp_path / "in.jsonl", ROWS)

    def job(output, *flags, seconds=0.1, wrapper=(), **environment):
        options = json.dumps({"seconds": seconds, "capacity": 2, "journal": str(tmp_path / "journal")})
        words = [*wrapper, *stand_in_command(source, "-o", output, "--format", "jsonl", *flags)]
        environment = os.environ | {"STAND_IN": options} | environment
        return started(words, env=environment, stderr=subprocess.PIPE, text=True, start_new_session=True)

    return job


def stored_rows(output):
    fs, path = storage.locate(str(output))
    return by_id([json.loads(line) for part in fs.glob(f"{path}/part-*") for line in fs.cat_file(part).splitlines()])


@pytest.fixture
def complete(local_ray, tmp_path):
    """The rerun, which goes in this process and on its Ray. Returns the rows that were there before."""

    def complete(output, **fields):
        before = stored_rows(output)
        with standing_in(journal=tmp_path / "journal"):
            raybatch.run(tmp_path / "in.jsonl", output, format="jsonl", **JOB, **fields)
        after = stored_rows(output)
        assert sorted(after) == list(range(ROWS)) and after | before == after
        assert not any(row["error"] for row in after.values())
        return before

    return complete


@pytest.mark.parametrize(("store", "victims"), [("disk", ["driver", "replica"]), ("s3", ["group", "driver"])])
def test_sigkill_at_seeded_moments(job, complete, request, tmp_path, store, victims):
    output = request.getfixturevalue("s3") if store == "s3" else tmp_path / "out"
    rng, kept = random.Random(store), {}
    for victim in victims:
        with job(output, "--part-rows", rng.randint(1, 9), "--concurrency", rng.randint(1, 2)) as driver:
            wait_for(lambda kept=kept: rows_done(output) > len(kept) + 10)
            time.sleep(rng.random())
            if victim == "replica":
                replicas_under(driver)[0].kill()
                time.sleep(rng.random() * 2)
            descendants = driver.children(recursive=True)
            os.killpg(driver.pid, signal.SIGKILL) if victim == "group" else driver.kill()
            wait_until_gone(descendants, 30)
        now = stored_rows(output)
        assert now | kept == now and len(now) < ROWS
        assert raybatch.status(output).state == "interrupted"
        kept = now
    (tmp_path / "journal").unlink()
    complete(output, concurrency=3)
    asked = [line for line in (tmp_path / "journal").read_text().splitlines() if line != "start"]
    assert sorted(asked) == sorted(f"row {index}" for index in range(ROWS) if index not in kept)


@pytest.mark.parametrize(
    ("number", "whole_group"),
    [(signal.SIGTERM, False), (signal.SIGINT, True), pytest.param(signal.SIGTERM, True, marks=pytest.mark.release)],
)
def test_a_pause_commits_what_is_finished_and_leaves_no_process(job, complete, tmp_path, number, whole_group):
    output, journal = tmp_path / "out", tmp_path / "journal"
    with job(output) as driver:
        wait_for(lambda: journal.exists() and journal.read_text().count("row") >= 40)
        descendants = driver.children(recursive=True)
        (os.killpg if whole_group else os.kill)(driver.pid, number)
        assert driver.wait(30) == 128 + number
        wait_until_gone(descendants, 10)
        message = driver.stderr.read()
    assert "Run the same command again" in message and "Traceback" not in message
    assert raybatch.status(output).state == "paused"
    assert len(complete(output)) >= 30


def test_two_drivers_never_double_a_row(job, tmp_path):
    output = tmp_path / "out"
    with job(output, "--part-rows", 5) as first, job(output, "--part-rows", 7) as second:
        statuses = [first.wait(HANG_SECONDS), second.wait(HANG_SECONDS)]
        assert sorted(statuses) == [0, 1]
        assert "Another driver" in (first if statuses[0] else second).stderr.read()
    assert sorted(stored_rows(output)) == list(range(ROWS))


FULL_DISK = """
import errno, os, runpy, sys
sync, calls = os.fsync, iter(range(60))
def full(descriptor):
    if next(calls, None) is None:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    sync(descriptor)
os.fsync, sys.argv = full, sys.argv[2:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_a_full_disk_is_a_clear_error_and_the_rerun_completes(job, complete, tmp_path):
    output = tmp_path / "out"
    with job(output, "--part-rows", 5, seconds=0.01, wrapper=[sys.executable, "-c", FULL_DISK]) as driver:
        assert driver.wait(HANG_SECONDS) == 1
        message = driver.stderr.read()
    assert "No space left on device" in message and "a rerun goes on" in message and "Traceback" not in message
    assert 0 < len(complete(output)) < ROWS


def test_an_s3_outage_that_does_not_end_is_a_clear_error_and_the_rerun_completes(job, complete, s3, s3_server):
    relay = Relay(s3_server.port)
    with job(s3, "--part-rows", 5, AWS_ENDPOINT_URL=relay.url, RAYBATCH_STORE_PATIENCE="3") as driver:
        wait_for(lambda: rows_done(s3) >= 10)
        relay.is_cut = True
        assert driver.wait(400) == 1
        message = driver.stderr.read()
    assert f"Cannot use the output {s3}" in message and "a rerun goes on" in message and "Traceback" not in message
    assert 0 < len(complete(s3)) < ROWS
