"""What a run shows: raybatch's own messages and one progress bar, in place of Ray's and vLLM's logs."""

import logging
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

_LINE_SECONDS = 10
_NOISY_LOGGERS = (
    "ray",
    "vllm",
    "transformers",
    "huggingface_hub",
    "torch",
    "s3fs",
    "fsspec",
    "codeflare_sdk",
    "asyncio",
)


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(record.getMessage(), file=sys.stderr)


@contextmanager
def messages(verbose: bool) -> Iterator[None]:
    own, handler = logging.getLogger("raybatch"), _AboveTheBar()
    level, propagate, make_record = own.level, own.propagate, logging.getLogRecordFactory()
    own.addHandler(handler)
    own.setLevel(logging.INFO)
    own.propagate = False

    def demoted(name: str, *arguments: object, **keywords: object) -> logging.LogRecord:
        # These libraries set their own levels as they are imported, so a level set here would not last.
        record = make_record(name, *arguments, **keywords)
        if name and name.partition(".")[0] in _NOISY_LOGGERS:
            record.levelno = -1
        return record

    try:
        with warnings.catch_warnings():
            if not verbose:
                warnings.simplefilter("ignore")
                logging.setLogRecordFactory(demoted)
            yield
    finally:
        logging.setLogRecordFactory(make_record)
        own.removeHandler(handler)
        own.setLevel(level)
        own.propagate = propagate


class Progress:
    """A bar on a terminal or in a notebook, and otherwise a plain line now and then."""

    def __init__(self, total: int, done: int) -> None:
        self._total, self._first = total, done
        self._working_since: float | None = None
        self._last_line = time.monotonic()
        is_live = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._bar = tqdm(total=total, initial=done, bar_format="{percentage:3.0f}% |{bar}| {desc}") if is_live else None

    def show(self, done: int, failed: int, tokens: int, waiting_for: str | None) -> None:
        now = time.monotonic()
        text = f"{done:,}/{self._total:,} rows" + (f", {failed:,} failed" if failed else "")
        if waiting_for:
            text += f", waiting for {waiting_for}"
        else:
            self._working_since = self._working_since or now
            if done > self._first and (seconds := now - self._working_since) > 0:
                left = seconds * (self._total - done) / (done - self._first)
                text += f", {tokens / seconds:,.0f} tokens/s, {tqdm.format_interval(left)} left"
        if self._bar is not None:
            self._bar.n = done
            self._bar.set_description_str(text, refresh=False)
            if now - self._last_line >= 0.2 or done == self._total:
                self._last_line = now
                self._bar.refresh()
        elif now - self._last_line >= _LINE_SECONDS:
            self._last_line = now
            print(text, file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
