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


def _rows(actions):
    listed = (each for each in actions if each.help not in (None, argparse.SUPPRESS))
    return [_row(each) for each in listed if each.dest not in ("help", "version")]


def _table(heading, rows):
    return "\n".join([f"{heading}\n", "| Argument | Meaning |\n|---|---|", *rows, ""])


def text():
    sections, of_run = [_TOP], []
    for parser in all_commands():
        if parser.prog == "python -m raybatch.submit":  # which is raybatch submit
            continue
        rows = _rows(parser._actions)
        summary = parser.description
        if parser.prog == "raybatch run":
            of_run, grouped = rows, {title: _rows(each._group_actions) for title, each in parser.sections.items()}
            own = [row for row in rows if not any(row in each for each in grouped.values())]
            sections.append(_table(f"## {parser.prog}\n\n{summary}", own))
            sections += [_table(f"### {title}", each) for title, each in grouped.items()]
            continue
        if len(own := [row for row in rows if row not in of_run]) < len(rows) - 20:
            rows, summary = own, f"{summary} It also takes the flags of `raybatch run`."
        if rows:
            sections.append(_table(f"## {parser.prog}\n\n{summary}", rows))
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(text())
