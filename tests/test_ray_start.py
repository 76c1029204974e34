"""A local Ray's start on a machine that is too busy for Ray's own deadline, and its end."""

import json
import os
import re
import subprocess
from contextlib import suppress

import psutil
import pytest
import ray

import raybatch
from tests.support.helpers import (
    by_id,
    is_alive,
    numbered,
    read_rows,
    started,
    wait_for,
    wait_until_gone,
)
from tests.support.stand_in import JOB, stand_in_command

# The first agent to start loads for as long as its raylet waits for it.
LATE_AGENT = """
import os, sys, time
from pathlib import Path
if "dashboard/agent.py" in " ".join(sys.orig_argv[:3]) and not (seen := Path(__file__).with_name("late")).exists():
    raylet = os.getppid()
    seen.touch()
    while os.getppid() == raylet:
        time.sleep(0.1)
    os._exit(0)
"""
# Once the job's engine has started, the next worker takes its title, as Ray's do before they join, and never joins.
STUCK_WORKER = """
import sys, time
from pathlib import Path
if "default_worker.py" in " ".join(sys.orig_argv[:2]) and Path(__file__).with_name("journal").exists():
    from ray._raylet import setproctitle
    setproctitle("ray::IDLE")
    Path(__file__).with_name("stuck").touch()
    time.sleep(900)
"""


def kill_workers(driver):
    """Idle ones too, or the replica would start again in one of those."""
    for worker in driver.children(recursive=True):
        with suppress(psutil.Error):
            if worker.name().startswith(("ray::ReplicaActor", "ray::IDLE")) and worker.num_threads() > 10:
                worker.kill()


@pytest.mark.slow
def test_a_killed_driver_leaves_no_agent_and_no_worker_that_was_starting(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(STUCK_WORKER)
    options = json.dumps({"seconds": 600, "journal": str(tmp_path / "journal")})
    words = stand_in_command(numbered(tmp_path / "in.jsonl", 5), "-o", tmp_path / "out.jsonl")
    with started(words, env=os.environ | {"PYTHONPATH": str(tmp_path), "STAND_IN": options}) as driver:
        wait_for((tmp_path / "journal").exists)
        wait_for(lambda: kill_workers(driver) or (tmp_path / "stuck").exists())
        descendants = driver.children(recursive=True)
        titles = " ".join(word for each in descendants if is_alive(each) for word in each.cmdline()[:3])
        assert not re.search("monitor.py|StatsActor|LocationTracker|Coordinator", titles)  # a private Ray needs none
        driver.kill()
        wait_until_gone(descendants, 30)


@pytest.mark.release
def test_a_start_that_timed_out_is_cleared_away_and_tried_again(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(LATE_AGENT)
    words = stand_in_command(numbered(tmp_path / "in.jsonl", 5), "-o", tmp_path / "out.jsonl")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    with started(words, env=environment, stderr=subprocess.PIPE, text=True) as driver:
        wait_for((tmp_path / "late").exists)
        of_first_start = driver.children()
        assert "Ray timed out as it started. Trying again.\n" in driver.stderr
        assert len(of_first_start) > 1 and not any(map(is_alive, of_first_start))
        assert driver.wait() == 0, driver.stderr.read()
    assert sorted(by_id(read_rows(tmp_path / "out.jsonl"))) == list(range(5))


@pytest.mark.parametrize(
    ("error", "starts", "message"),
    [
        (Exception("The current node timed out during startup."), 3, "^Ray timed out in each of 3 starts.*raylet.err"),
        (ConnectionError("no such head"), 1, "^Cannot reach Ray.*no such head"),
    ],
)
def test_a_ray_that_never_starts_is_a_clear_refusal(tmp_path, monkeypatch, error, starts, message):
    calls = []

    def init(**options):
        calls.append(options)
        raise error

    monkeypatch.setattr(ray, "init", init)
    with pytest.raises(raybatch.Refused, match=message):
        raybatch.run(numbered(tmp_path / "in.jsonl", 5), tmp_path / "out", **JOB)
    assert len(calls) == starts
