"""Runs one batch, in a process of its own so that a signal can pause it. It reports in JSON lines."""

import json
import os
import signal
import sys
import threading
import time
from typing import Any

from raybatch.errors import RaybatchError, Refused
from raybatch.inputs.source import files_of
from raybatch.job import Job, validated
from raybatch.runner.intake import batch_lines_at_the_top
from raybatch.runner.run import run_job

_REPORT_SECONDS = 0.25


def main() -> None:
    reports = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # libraries print too
    last = 0.0

    def report(**facts: Any) -> None:
        if not orphaned.is_set():
            print(json.dumps(facts), file=reports)

    def watch(total: int, done: int, failed: int) -> None:
        nonlocal last
        if time.monotonic() - last >= _REPORT_SECONDS:
            last = time.monotonic()
            report(counts={"total": total, "completed": done - failed, "failed": failed})

    def pause_when_the_server_ends() -> None:
        os.read(0, 1)
        orphaned.set()
        os.kill(os.getpid(), signal.SIGTERM)

    orphaned = threading.Event()
    threading.Thread(target=pause_when_the_server_ends, daemon=True).start()
    try:
        job = validated(Job, json.loads(sys.argv[1]))
        # The rows of a plain table could name local files.
        if not batch_lines_at_the_top(files_of(job.input)[0]):
            raise Refused("This is not a batch file: each line must be a JSON object with custom_id, url and body.")
        run_job(job, watch=watch)
    except RaybatchError as error:
        report(error=str(error), is_refusal=isinstance(error, Refused))


if __name__ == "__main__":
    main()
