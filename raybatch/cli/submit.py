"""Sends a job file or a script to a cluster, for `raybatch submit`."""

import argparse
import sys

from raybatch.cli.flags import Parser, add_cluster_flags, add_flags, client_of, given_fields
from raybatch.job.fields import Job
from raybatch.remote.options import ClusterSpec, Options

SUBMIT_SUMMARY = "Submit a job file or a script to a Ray cluster, or to a cluster made for it. Prints the job's id."
SUBMIT_FIELD_GROUPS = (Options, ClusterSpec, Job)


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
