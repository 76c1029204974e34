"""Runs `python -m raybatch.submit`, which is the same as `raybatch submit`."""

import sys
from collections.abc import Sequence

from raybatch.cli.flags import Parser
from raybatch.cli.remote_jobs import SUBMIT_SUMMARY, add_submit_arguments
from raybatch.runtime.console import exit_status


def build_parser() -> Parser:
    parser = Parser(prog="python -m raybatch.submit", description=SUBMIT_SUMMARY)
    add_submit_arguments(parser)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    arguments = build_parser().parse_args(argv)
    return exit_status(lambda: arguments.handler(arguments))


if __name__ == "__main__":
    sys.exit(main())
