"""The command reference. As a program, it rewrites docs/commands.md."""

import argparse

from tests.support.helpers import ROOT
from tests.support.interface import all_commands

PAGE = ROOT / "docs/commands.md"
_TOP = """# Commands

`python -m tests.support.reference` generates this page from the code. A flag such as `--max-tokens` is also the YAML
key and the Python keyword `max_tokens`.
"""


def _row(action):
    value = "|".join(action.choices) if action.choices else action.metavar if action.nargs != 0 else ""
    name = f"{', '.join(action.option_strings)} {value}".strip()
    return "| " + " | ".join(each.replace("|", "\\|") for each in (f"`{name}`", action.help.replace("<", "\\<"))) + " |"


def text():
    sections, of_run = [_TOP], []
    for parser in all_commands():
        if parser.prog == "python -m raybatch.submit":  # which is raybatch submit
            continue
        listed = (each for each in parser._actions if each.help not in (None, argparse.SUPPRESS))
        rows = [_row(each) for each in listed if each.dest not in ("help", "version")]
        summary = parser.description
        if parser.prog == "raybatch run":
            of_run = rows
        elif len(own := [row for row in rows if row not in of_run]) < len(rows) - 20:
            rows, summary = own, f"{summary} It also takes the flags of `raybatch run`."
        if rows:
            sections.append(
                "\n".join([f"## {parser.prog}\n\n{summary}\n", "| Argument | Meaning |\n|---|---|", *rows, ""])
            )
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(text())
