"""Follows the manual's examples as a reader would, and compares what they print with what it shows.

An example is a `console` block, or a `python` block with a `text` block right after it. A block that follows the words
"as `NAME`:" is saved as that file. In an output, "..." stands for anything, and lines may be left out.
"""

import math
import os
import re
import subprocess
import sys

from tests.support.helpers import ROOT

_BLOCK = re.compile(r"(?:as `([\w./-]+)`:\n\n)?```(\w+)\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)
_BY_THE_CLOCK = re.compile(r"[\d,]+ tokens/s|[\d,]+ s\b|\b[\d.]+[KM]B\b")
_DECIMAL = r"-?\d+\.\d+"
ON_A_CLUSTER, HOSTED = "recipes: S3 on OpenShift AI", "recipes: A hosted model on a budget"


def _sections():
    """Each recipe must work alone, and so must each other page."""
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        text = page.read_text()
        parts = re.findall(r"^## (.*?)\n(.*?)(?=^## |\Z)", text, re.DOTALL | re.MULTILINE)
        named = {f"recipes: {title}": part for title, part in parts} if page.stem == "recipes" else {page.stem: text}
        yield from ((name, part) for name, part in named.items() if re.search(r"```console|```\n\n```text", part))


SECTIONS = dict(_sections())


def follow(text, folder, replacing=None):
    folder.mkdir(exist_ok=True)
    (folder / "jobs").symlink_to(ROOT / "jobs")
    for theirs, ours in (replacing or {}).items():
        text = text.replace(theirs, ours)
    for name, kind, code, shown in _BLOCK.findall(text):
        if name:
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(code)
        elif kind == "python" and shown:
            (folder / "example.py").write_text(code)
            _run("python example.py", shown, folder, errors=subprocess.PIPE)
        elif kind == "console":
            for entry in re.split(r"^\$ ", code.replace("\\\n", ""), flags=re.MULTILINE)[1:]:
                _run(*entry.split("\n", 1), folder, errors=subprocess.STDOUT)


def _run(command, shown, folder, errors):
    variables = os.environ | {"PATH": f"{sys.prefix}/bin:{os.environ['PATH']}"}
    done = subprocess.run(
        command, shell=True, cwd=folder, env=variables, stdout=subprocess.PIPE, stderr=errors, text=True
    )
    print(f"$ {command}\n{done.stdout}")
    assert done.returncode in ((0, 3) if "Paused" in shown else (0,)), done.stderr
    printed = iter(done.stdout.splitlines())
    for line in filter(str.strip, shown.splitlines()):
        assert any(_is_like(line, each) for each in printed), f"{command} did not print: {line}"


def _is_like(shown, printed):
    """Processors round differently."""
    shown, printed = (" ".join(_BY_THE_CLOCK.sub("", each).lstrip("\ufeff").split()) for each in (shown, printed))
    pattern = ".*".join(f"({_DECIMAL})".join(map(re.escape, re.split(_DECIMAL, part))) for part in shown.split("..."))
    found = re.fullmatch(pattern, printed)
    pairs = zip(re.findall(_DECIMAL, shown), found.groups(), strict=True) if found else ()
    return bool(found) and all(math.isclose(float(a), float(b), rel_tol=0.03) for a, b in pairs)
