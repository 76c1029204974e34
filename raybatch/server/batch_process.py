"""Runs one batch, in a process of its own so that a signal can pause it. It reports in JSON lines."""

import json
import os
import signal
import sys
import threading

from raybatch.entry_point import run_any
from raybatch.errors import RaybatchError, Refused
from raybatch.inputs import jsonl
from raybatch.inputs.files import InputFile
from raybatch.inputs.formats import Split
from raybatch.inputs.source import files_of
from raybatch.job.fields import Job, validate_fields
from raybatch.runtime.progress import Counts, ProgressReporter
from raybatch.server.batch_results import request_counts
from raybatch.tasks.openai_batch import first_lines

_REPORT_SECONDS = 0.25
_NEEDED = ("custom_id", "url", "body")
_OF_EVERY_BATCH = {
    "cache": None,  # one client's answers are not another's
    # The server's port and its model's name may differ at each start. It compares the model itself.
    "accept_changes": ["endpoint", "model"],
}


def main() -> None:
    """Run the job in the first argument, and report its counts and any error on standard output."""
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
        job = validate_fields(Job, json.loads(sys.argv[1]) | _OF_EVERY_BATCH)
        # The rows of a plain table could name local files.
        if not first_lines(file := files_of(job.input)[0]):
            raise Refused(
                f"{_first_fault(file)} This is not a batch file: "
                "each line must be a JSON object with custom_id, url and body."
            )
        run_any(job, watch=ProgressReporter(report_counts, _REPORT_SECONDS))
    except RaybatchError as error:
        report(error=str(error), is_refusal=isinstance(error, Refused))


def _first_fault(file: InputFile) -> str:
    """Return a sentence that says why a file is not a batch file."""
    if file.kind is not jsonl.FORMAT:
        return f"{file.url} does not hold JSON lines."
    if not (first := next(jsonl.read(file, Split(start=0)), None)):
        return f"{file.url} has only blank lines."
    lacking = " and no ".join(name for name in _NEEDED if name not in first.row)
    return first.error or f"{file.name}, line {next(jsonl.line_numbers(file))} has no {lacking}."


if __name__ == "__main__":
    main()
