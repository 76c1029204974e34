"""Kills the orphan processes of a local Ray. The watcher that does so runs this file, which imports no raybatch.

After a SIGKILL, Ray's agents wait a minute for the head that is gone, and a worker that was starting half of one.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil


@contextmanager
def killed_on_exit(raylet: psutil.Process, pid_variable: str) -> Iterator[None]:
    """End the raylet's present children, and those that name it as theirs, when the block or this process ends."""
    agents = [child.pid for child in raylet.children()]
    # -P keeps this package's modules from hiding the standard ones, and a session keeps a group's signal away.
    command = [sys.executable, "-P", __file__, pid_variable, *map(str, [os.getsid(0), raylet.pid, *agents])]
    watcher = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
    try:
        yield
    finally:
        watcher.communicate(b"\n")


def _watch(pid_variable: str, session: str, raylet: str, *pids: str) -> None:
    """Wait for a line or the end of standard input, and then kill the raylet's agents and workers."""
    agents = [each for each in psutil.process_iter() if str(each.pid) in pids]
    sys.stdin.readline()
    for process in agents:
        with suppress(psutil.Error):
            process.kill()
    for _ in range(2):  # a worker between its fork and its exec has no environment of its own yet
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                # The session spares what a hook has detached on purpose.
                if os.getsid(process.pid) == int(session) and process.environ().get(pid_variable) == raylet:
                    process.kill()


if __name__ == "__main__":
    _watch(*sys.argv[1:])
