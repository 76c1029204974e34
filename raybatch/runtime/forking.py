"""Processes whose imports are done before they are needed. The fork server imports this module first."""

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


class _Process(ForkServerProcess):
    """Has its parent's environment as that is now, and not as the fork server got it."""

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
    """When an actor ends, Ray kills only its own children, and this is the fork server's."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGKILL)


class _Context(ForkServerContext):
    Process = _Process


def importing_meanwhile(*modules: str) -> ForkServerContext:
    """Returns at once. The context's processes begin with these modules, which are imported beside the caller."""
    context = _Context()
    context.set_forkserver_preload([__name__, *modules])
    multiprocessing.forkserver.ensure_running()
    return context
