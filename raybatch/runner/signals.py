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
    """Until `defer` is called a signal raises at once; after it, the run looks between two commits."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self._deferred = False

    def listen(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                signal.signal(number, self._on_signal)

    def defer(self) -> None:
        self._deferred = True
        self.listen()  # a library that calls ray.init again puts Ray's own handler back

    def stop_deferring(self) -> None:
        self._deferred = False
        self.raise_if_asked()

    def raise_if_asked(self, done: str = "") -> None:
        if self.signal:
            raise Paused(f"Paused{done}. Run the same command again, without --overwrite, to go on.", 128 + self.signal)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        is_impatient = self.signal == number == signal.SIGINT
        self.signal = number
        storage.shorten_retries()
        if is_impatient or not self._deferred:
            self.raise_if_asked()


@contextmanager
def pause_on_signals() -> Iterator[PauseRequest]:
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
