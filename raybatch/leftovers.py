"""Ends the processes of a local Ray that would outlive it. The one that ends them runs this file.

After a SIGKILL, Ray's agents wait a minute for the head that is gone, and a worker that was starting half of one.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil


def raylets() -> set[psutil.Process]:
    """Those that this process has started."""
    everyone = psutil.process_iter(["name", "ppid"])
    return {each for each in everyone if each.info == {"name": "raylet", "ppid": os.getpid()}}


@contextmanager
def ended_afterwards(raylet: psutil.Process, node_id: str) -> Iterator[None]:
    """They are ended when the block ends or this process dies."""
    agents = [str(child.pid) for child in raylet.children()]
    # -P keeps this package's modules from hiding the standard ones, and a session keeps a group's signal away.
    watcher = subprocess.Popen(
        [sys.executable, "-P", __file__, node_id, *agents], stdin=subprocess.PIPE, start_new_session=True
    )
    try:
        yield
    finally:
        watcher.communicate(b"\n")


def _watch(node_id: str, *pids: str) -> None:
    agents = [each for each in psutil.process_iter() if str(each.pid) in pids]
    sys.stdin.readline()
    everyone = psutil.process_iter(["cmdline"])
    starting = [each for each in everyone if f"--node-id={node_id}" in (each.info["cmdline"] or ())]
    for process in agents + starting:
        with suppress(psutil.Error):
            process.kill()


if __name__ == "__main__":
    _watch(*sys.argv[1:])
