"""Reports a job's progress: as a bar for people, and as log lines for the programs that follow it."""

import json
import re
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy
from tqdm import tqdm

_LINE_SECONDS = 10
_MARK = "raybatch-progress "
_REPORT = re.compile(_MARK + r"(\{.*\})\r?\n?")


class Counts(NamedTuple):
    """How many rows a job has, and how many are done and have failed."""

    total: int
    done: int  # with the failed ones
    failed: int
    step: str | None = None  # whose rows these are, in a job of steps


@dataclass
class ProgressReporter:
    """Passes a job's counts on: at its start, every so many `seconds`, and at its end."""

    report: Callable[[Counts], None]
    seconds: float = _LINE_SECONDS
    _last: float = -float("inf")

    def __call__(self, counts: Counts) -> None:
        if time.monotonic() - self._last >= self.seconds:
            self._last = time.monotonic()
            self.report(counts)


def write_to_log(counts: Counts) -> None:
    """Print the counts as a marked line. A remote job's log is all that its cluster gives back."""
    print(f"{_MARK}{json.dumps(counts._asdict())}\n", end="", flush=True)


def last_counts_in(log: str) -> Counts | None:
    """Return the last counts in a log, if it has any."""
    reports = _REPORT.findall(log)
    return Counts(**json.loads(reports[-1])) if reports else None


def without_reports(log: str) -> str:
    """Return a log without its lines of counts."""
    return _REPORT.sub("", log)


def format_cost(amount: float) -> str:
    """Format a cost with two decimals or, below 10, with four significant digits."""
    return f"{amount:,.2f}" if amount >= 10 else numpy.format_float_positional(amount, 4, fractional=False, trim="-")


class ProgressBar:
    """A progress bar on a terminal or in a notebook, and elsewhere a plain line now and then."""

    def __init__(self, total: int, done: int) -> None:
        self._total = total
        self._done_at_start = done
        self._working_since: float | None = None
        self._last_line = time.monotonic()
        is_live = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._bar = tqdm(total=total, initial=done, bar_format="{percentage:3.0f}% |{bar}| {desc}") if is_live else None

    def show(self, done: int, failed: int, tokens: int, waiting_for: str | None, cost: float | None = None) -> None:
        """Update the bar, or without one print a line now and then."""
        now = time.monotonic()
        text = f"{done:,}/{self._total:,} rows" + (f", {failed:,} failed" if failed else "")
        text += "" if cost is None else f", cost {format_cost(cost)}"
        if waiting_for:
            text += f", waiting for {waiting_for}"
        else:
            self._working_since = self._working_since or now
            if done > self._done_at_start and (seconds := now - self._working_since) > 0:
                left = seconds * (self._total - done) / (done - self._done_at_start)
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

    def restart_speed_at(self, done: int) -> None:
        """Measure the speed from this count on, since the rows before it say nothing about the others."""
        self._done_at_start = done
        self._working_since = None

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
