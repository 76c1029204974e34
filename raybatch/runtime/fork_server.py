"""A fork server, which does the slow imports of child processes before they are needed.

It imports this module first.
"""

import gc
import multiprocessing.forkserver
import os
import signal
import sys
import threading
from multiprocessing.context import ForkServerContext, ForkServerProcess

_USUAL_THRESHOLD = gc.get_threshold()
if "multiprocessing.forkserver" in " ".join(sys.orig_argv[:8]):
    gc.set_threshold(1_000_000)  # a fifth of the time of large imports goes into collecting


class _ForkedProcess(ForkServerProcess):
    """A forked process with its parent's present environment, and not the one that the fork server got."""

    def start(self) -> None:
        self._environment = dict(os.environ)
        super().start()

    def run(self) -> None:
        # Only what differs, since a process can take a title only while its first variables are in place.
        for name in os.environ.keys() - self._environment.keys():
            del os.environ[name]
        os.environ.update(self._environment.items() - os.environ.items())
        threading.Thread(target=_end_with_the_parent, daemon=True).start()
        gc.freeze()
        gc.set_threshold(*_USUAL_THRESHOLD)
        super().run()


def _end_with_the_parent() -> None:
    """Kill this process when its parent ends.

    When an actor ends, Ray kills only its own children, and this process is a child of the fork server.
    """
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGKILL)


class _Context(ForkServerContext):
    """The multiprocessing context that makes such processes."""

    Process = _ForkedProcess


def start(*modules: str) -> ForkServerContext:
    """Start a fork server that imports these modules in the background, and return its context at once."""
    context = _Context()
    context.set_forkserver_preload([__name__, *modules])
    multiprocessing.forkserver.ensure_running()
    return context
