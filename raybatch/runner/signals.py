"""SIGTERM and Ctrl-C as a request to pause."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from raybatch import storage
from raybatch.errors import Paused

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class PauseRequest:
    """Records a signal, and raises Paused for it.

    Until `defer` is called a signal raises at once. After it, the run checks between two commits.
    """

    def __init__(self) -> None:
        self.signal: int | None = None
        self._deferred = False

    def listen(self) -> None:
        """Install the signal handlers, if this is the main thread."""
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                signal.signal(number, self._on_signal)

    def defer(self) -> None:
        """Only record signals from now on. A second Ctrl-C still raises at once."""
        self._deferred = True
        self.listen()  # a library that calls ray.init again puts Ray's own handler back

    def stop_deferring(self) -> None:
        self._deferred = False
        self.raise_if_asked()

    def raise_if_asked(self, done: str = "") -> None:
        """Raise Paused if a signal has come. `done` says how far the run has got."""
        if self.signal:
            raise Paused(f"Paused{done}. Run the same command again, without --overwrite, to go on.", 128 + self.signal)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        is_second_interrupt = self.signal == number == signal.SIGINT
        self.signal = number
        storage.shorten_retries()
        if is_second_interrupt or not self._deferred:
            self.raise_if_asked()


@contextmanager
def pause_on_signals() -> Iterator[PauseRequest]:
    """Turn SIGTERM and Ctrl-C into Paused in this block, and restore the earlier handlers after it."""
    request = PauseRequest()
    previous = {number: signal.getsignal(number) for number in _SIGNALS}
    request.listen()
    try:
        yield request
    except Exception as error:
        if not isinstance(error, Paused):  # a library may have wrapped it, or died of the same signal
            request.raise_if_asked()
        raise
    finally:
        if threading.current_thread() is threading.main_thread():
            for number, handler in previous.items():
                signal.signal(number, handler or signal.SIG_DFL)
