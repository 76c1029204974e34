"""Ends the processes of a local Ray that would outlive it. The one that ends them runs this file.

After a SIGKILL, Ray's agents wait a minute for the head that is gone, and a worker that was starting half of one.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil


@contextmanager
def ended_afterwards(raylet: psutil.Process, worker_flag: str) -> Iterator[None]:
    """When the block ends or this process dies, end the raylet's present children and the workers with that flag."""
    agents = [str(child.pid) for child in raylet.children()]
    # -P keeps this package's modules from hiding the standard ones, and a session keeps a group's signal away.
    words = [sys.executable, "-P", __file__, worker_flag, *agents]
    watcher = subprocess.Popen(words, stdin=subprocess.PIPE, start_new_session=True)
    try:
        yield
    finally:
        watcher.communicate(b"\n")


def _watch(worker_flag: str, *pids: str) -> None:
    agents = [each for each in psutil.process_iter() if str(each.pid) in pids]
    sys.stdin.readline()
    others = (each for each in psutil.process_iter(["cmdline"]) if each.pid != os.getpid())  # this one has the flag too
    starting = [each for each in others if worker_flag in (each.info["cmdline"] or ())]
    for process in agents + starting:
        with suppress(psutil.Error):
            process.kill()


if __name__ == "__main__":
    _watch(*sys.argv[1:])
