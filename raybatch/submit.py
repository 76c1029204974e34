"""Submit a job file or a script to a Ray cluster, or to a cluster made for it. Prints the job's id."""

import argparse
import sys
from collections.abc import Sequence

from raybatch.cli.flags import Parser, add_cluster_flags, add_flags, client_of, given_fields
from raybatch.job.fields import Job
from raybatch.remote.options import ClusterSpec, Options
from raybatch.runtime.console import exit_status


def build_parser() -> Parser:
    parser = Parser(prog="python -m raybatch.submit", description=__doc__)
    parser.add_argument("source", metavar="JOB.yaml|INPUT|SCRIPT.py", help="A script's own arguments follow '--'.")
    add_cluster_flags(parser)
    parser.add_argument("--wait", action="store_true", help="Show the job's log until it ends, and exit as it does.")
    parser.add_argument("--manifest", action="store_true", help="With --namespace, print the YAML and submit nothing.")
    for fields in (Options, ClusterSpec, Job):
        add_flags(parser, fields)
    return parser


def _submit(arguments: argparse.Namespace, script_arguments: list[str]) -> None:
    fields = given_fields(arguments, Options, ClusterSpec, Job) | {"args": script_arguments or None}
    client = client_of(arguments)
    if arguments.manifest:
        print(client.manifest(arguments.source, **fields), end="")
        return
    job = client.submit(arguments.source, **fields)
    print(job.id, flush=True)
    if arguments.wait:
        print(job.wait(logs=sys.stderr), file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    end = words.index("--") if "--" in words else len(words)
    arguments = build_parser().parse_args(words[:end])
    return exit_status(lambda: _submit(arguments, words[end + 1 :]))


if __name__ == "__main__":
    sys.exit(main())
