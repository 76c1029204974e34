"""Runs one batch, in a process of its own so that a signal can pause it. It reports in JSON lines."""

import json
import os
import signal
import sys
import threading

from raybatch.errors import RaybatchError, Refused
from raybatch.inputs.source import files_of
from raybatch.job.fields import Job, validated
from raybatch.runtime.progress import Counts, Watcher
from raybatch.server.batch_files import request_counts
from raybatch.steps.run import run_any
from raybatch.tasks.batch_lines import first_lines

_REPORT_SECONDS = 0.25


def main() -> None:
    reports = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # libraries print too

    def report(**facts: object) -> None:
        if not orphaned.is_set():
            print(json.dumps(facts), file=reports)

    def report_counts(counts: Counts) -> None:
        report(counts=request_counts(counts))

    def pause_when_the_server_ends() -> None:
        os.read(0, 1)
        orphaned.set()
        os.kill(os.getpid(), signal.SIGTERM)

    orphaned = threading.Event()
    threading.Thread(target=pause_when_the_server_ends, daemon=True).start()
    try:
        job = validated(Job, json.loads(sys.argv[1]) | {"cache": None})  # one client's answers are not another's
        # The rows of a plain table could name local files.
        if not first_lines(files_of(job.input)[0]):
            raise Refused("This is not a batch file: each line must be a JSON object with custom_id, url and body.")
        run_any(job, watch=Watcher(report_counts, _REPORT_SECONDS))
    except RaybatchError as error:
        report(error=str(error), is_refusal=isinstance(error, Refused))


if __name__ == "__main__":
    main()
