"""Brings short messages from workers, whose logs nobody sees, to the driver. They go through Ray's key-value store."""

import logging
import threading
import time
import uuid
from contextlib import suppress

from raybatch import private_apis
from raybatch.runtime import cluster
from raybatch.runtime.console import notice, past_notices
from raybatch.runtime.credentials import scrub

ADVICE = "advice"  # the topic of advice on the prompt. Any other topic is the name of a logger
_FORWARDED_LOGGERS = ("raybatch.storage", "raybatch.runtime.isolation", notice.name)
_POLL_SECONDS = 1


def send(channel: str, topic: str, text: str) -> None:
    """Send a message from a worker. No result depends on one, so a failure is ignored."""
    with suppress(Exception):
        private_apis.kv_put(f"{channel}/{time.time_ns()}/{topic}", scrub(text).encode(errors="backslashreplace"))


class _Forwarder(logging.Handler):
    """Sends a worker's log records to its driver."""

    channel = ""

    def emit(self, record: logging.LogRecord) -> None:
        send(self.channel, record.name, record.getMessage())


_FORWARDER = _Forwarder()


def forward_notices(channel: str) -> None:
    """Send this worker's notices, and what it says that it waits for, to the driver from now on."""
    if not _FORWARDER.channel:  # a session's engine starts before any job
        for line in past_notices():
            send(channel, notice.name, line)
    _FORWARDER.channel = channel
    for name in _FORWARDED_LOGGERS:
        logging.getLogger(name).addHandler(_FORWARDER)


class MessageReceiver:
    """Logs what a run's workers send, until it is closed."""

    def __init__(self) -> None:
        self.channel = f"raybatch/{uuid.uuid4().hex}"
        self.advice: str | None = None
        self._receiving = threading.Lock()
        self._is_closed = threading.Event()
        self._thread = threading.Thread(target=self._poll, daemon=True)
        self._thread.start()

    def _poll(self) -> None:
        while not self._is_closed.wait(_POLL_SECONDS):
            self._receive()

    def _receive(self) -> None:
        with self._receiving, suppress(Exception):  # Ray itself may be gone
            for key, value in private_apis.kv_take(self.channel):
                if (topic := key.rpartition("/")[2]) == ADVICE:
                    self.advice = value.decode()
                else:
                    logging.getLogger(topic).warning("%s", value.decode())

    def close(self) -> None:
        """Receive the last messages."""
        if not self._is_closed.is_set():
            self._is_closed.set()
            cluster.briefly(self._receive)
