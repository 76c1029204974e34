"""The raybatch command."""

import argparse
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from typing import Any

import raybatch
from raybatch.commands import Parser, add_cluster_flags, add_flags, client_of, exit_status, given_fields, print_json
from raybatch.job import Job
from raybatch.remote import job_commands
from raybatch.sizing.assumptions import Assumptions

_INPUT = "A file, folder or glob of JSONL, Parquet or CSV, or a JOB.yaml."


def build_parser() -> Parser:
    parser = Parser(prog="raybatch", description=raybatch.__doc__)
    parser.add_argument("--version", action="version", version=raybatch.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND", parser_class=Parser)

    def command(name: str, handler: Callable[[argparse.Namespace], Any], summary: str) -> Parser:
        added = commands.add_parser(name, help=summary, description=summary)
        added.set_defaults(handler=lambda arguments: _report(handler, arguments))
        added.add_argument("--json", action="store_true", help="Print the result as JSON, to standard output.")
        return added

    run = command("run", _run, "Give each row of a dataset an answer. Run it again to resume.")
    run.add_argument("input", metavar="INPUT", help=_INPUT)
    add_flags(run, Job)

    plan = command("plan", _plan, "Say what a job needs and will cost, without loading its weights.")
    plan.add_argument("input", metavar="INPUT", help=_INPUT)
    add_flags(plan, Assumptions)
    add_cluster_flags(plan)
    add_flags(plan, Job)

    status = command("status", lambda given: raybatch.status(given.output), "Say how far a run is, also while it runs.")
    status.add_argument("output", metavar="OUTPUT", help="The output of the run.")

    copy = command("copy-model", _copy_model, "Copy a hub model to S3 or a folder, at one commit, which is printed.")
    copy.add_argument("model", metavar="MODEL", help="A hub id.")
    copy.add_argument("target", metavar="TARGET", help="An empty prefix or folder.")
    copy.add_argument("--revision", metavar="TEXT", help="A branch, tag or commit.")

    summary = "List, follow, pause, resume and delete submitted jobs, and fetch their results."
    job_commands.add_to(commands.add_parser("jobs", help=summary, description=summary))
    return parser


def _report(handler: Callable[[argparse.Namespace], Any], arguments: argparse.Namespace) -> None:
    with redirect_stdout(sys.stderr):  # libraries and hooks print too, and standard output is for the result
        result = handler(arguments)
    if arguments.json:
        print_json(result)
    elif handler is not _run:  # which has shown its summary already
        print(result)


def _run(arguments: argparse.Namespace) -> Any:
    return raybatch.run(**given_fields(arguments, Job))


def _plan(arguments: argparse.Namespace) -> Any:
    asked: dict[str, Any] = {"cluster_gpus": client_of(arguments).gpu_count()} if arguments.address else {}
    return raybatch.plan(**asked | given_fields(arguments, Job, Assumptions))


def _copy_model(arguments: argparse.Namespace) -> str:
    from raybatch.console import messages
    from raybatch.model_copy import copy_model

    with messages(verbose=False):
        return copy_model(arguments.model, arguments.target, arguments.revision)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    return exit_status(lambda: arguments.handler(arguments))
