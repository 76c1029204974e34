"""Submits jobs to a cluster, and follows and controls them, for `raybatch submit` and `raybatch jobs`."""

import argparse
import sys
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from raybatch.cli.flags import Parser, add_cluster_flags, add_flags, client_of, given_fields, print_json
from raybatch.errors import JobFailed, Refused, refusing
from raybatch.job.fields import Job
from raybatch.remote.options import ClusterSpec, SubmitOptions

if TYPE_CHECKING:
    from raybatch.remote.handle import JobHandle

SUBMIT_SUMMARY = "Submit a job file or a script to a Ray cluster, or to a cluster made for it. Prints the job's id."
SUBMIT_FIELD_GROUPS = (SubmitOptions, ClusterSpec, Job)


def add_submit_arguments(parser: Parser) -> None:
    """Add the arguments of `raybatch submit` to its parser."""
    parser.set_defaults(handler=_submit)
    parser.remainder_field = "args"
    parser.usage = "%(prog)s JOB.yaml|INPUT|SCRIPT.py --address URL|--namespace NAME [FLAG ...]"
    parser.add_argument("source", metavar="JOB.yaml|INPUT|SCRIPT.py", help="A script's own arguments follow '--'.")
    add_cluster_flags(parser)
    parser.add_argument("--wait", action="store_true", help="Show the job's log until it ends, and exit as it does.")
    parser.add_argument("--manifest", action="store_true", help="With --namespace, print the YAML and submit nothing.")
    for fields in SUBMIT_FIELD_GROUPS:
        add_flags(parser, fields)


def _submit(arguments: argparse.Namespace) -> None:
    fields = given_fields(arguments, *SUBMIT_FIELD_GROUPS)
    client = client_of(arguments)
    if arguments.manifest:
        print(client.manifest(arguments.source, **fields), end="")
        return
    job = client.submit(arguments.source, **fields)
    print(job.id, flush=True)
    if arguments.wait:
        print(job.wait(logs=sys.stderr), file=sys.stderr)


_FORMATS_BY_SUFFIX = {
    **dict.fromkeys(("", ".jsonl", ".ndjson", ".txt"), "jsonl"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".csv": "csv",
    ".xlsx": "xlsx",
}


def add_jobs_arguments(parser: Parser) -> None:
    """Add the actions of `raybatch jobs` to its parser."""
    actions = parser.add_subparsers(required=True, metavar="ACTION", parser_class=Parser)

    def action(name: str, act: Callable[["JobHandle", argparse.Namespace], object] | None, summary: str) -> Parser:
        added = actions.add_parser(name, help=summary, description=summary)
        added.set_defaults(handler=_act_on_job if act else _list, act=act, stops=name in ("pause", "delete"))
        if act:
            added.add_argument("id", metavar="ID", help="The id that submitting printed.")
        add_cluster_flags(added)
        added.add_argument("--json", action="store_true", help="Print a status as JSON.")
        return added

    action("list", None, "List the jobs.")
    action("status", lambda job, _: job.status(), "Show a job's state and rows.")
    logs = action("logs", _logs, "Print a job's log.")
    logs.add_argument("--follow", action="store_true", help="Go on until the job ends, and exit as it does.")
    wait = action("wait", _wait, "Wait until a job ends, submitting it again after an eviction, and exit as it does.")
    wait.add_argument("--timeout", type=float, metavar="SECONDS", help="Give up waiting, with exit status 124.")
    results = action("results", _results, "Fetch a job's rows, or a file that a script wrote.")
    results.add_argument("name", nargs="?", metavar="NAME", help="A file below a script's RAYBATCH_OUTPUT.")
    results.add_argument("-o", "--output", metavar="FILE", help="A new file; by default standard output, as JSONL.")
    results.add_argument("--partial", action="store_true", help="Allow the rows of an unfinished job.")
    action("pause", lambda job, _: job.pause(), "Commit the finished rows, and stop.")
    action("resume", lambda job, _: job.resume().status(), "Go on with a paused, evicted or failed job.")
    action("delete", lambda job, _: job.delete(), "Stop a job and forget it. Its output stays.")


def _list(arguments: argparse.Namespace) -> None:
    jobs = client_of(arguments).jobs()
    if arguments.json:
        print_json(jobs)
    else:
        print("\n".join(job.headline for job in jobs) or "No jobs.")


def _act_on_job(arguments: argparse.Namespace) -> None:
    client = client_of(arguments)
    from raybatch.remote.handle import stopping

    with stopping(arguments.id) if arguments.stops else nullcontext():
        job = client.job(arguments.id)
    if status := arguments.act(job, arguments):
        (print_json if arguments.json else print)(status)


def _logs(job: "JobHandle", arguments: argparse.Namespace) -> None:
    if arguments.follow:
        job.wait(logs=sys.stdout)
    else:
        print(job.logs(), end="")


def _wait(job: "JobHandle", arguments: argparse.Namespace) -> object:
    try:
        return job.wait(arguments.timeout)
    except TimeoutError as error:
        timed_out = JobFailed(str(error))
        timed_out.exit_status = 124
        raise timed_out from None


def _results(job: "JobHandle", arguments: argparse.Namespace) -> None:
    from raybatch.output import formats

    if arguments.name:
        data = job.read(arguments.name)
    else:
        kind = _FORMATS_BY_SUFFIX.get(Path(arguments.output or "").suffix.lower())
        if kind is None:
            raise Refused(f"Cannot write {arguments.output}: results go to a .jsonl, .parquet, .csv or .xlsx file.")
        data = formats.export(kind, job.results(partial=arguments.partial))
    if not arguments.output:
        sys.stdout.buffer.write(data)
        return
    with refusing(f"Cannot write {arguments.output}", OSError), Path(arguments.output).open("xb") as file:
        file.write(data)
