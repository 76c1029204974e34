"""Checks that optional dependencies are installed, and says how to install them."""

import importlib.metadata
import importlib.util
import json
import shlex
import sys

from raybatch.errors import Refused


def require(extra: str, *modules: str) -> None:
    """Refuse unless these modules are installed, with the command that installs the extra."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise Refused(f"This needs {module}, which is not installed. Run: {_command(extra)}")


def require_to_read(extra: str, module: str) -> None:
    """Refuse unless an input's reader is installed. The advice covers a submitted job too."""
    if importlib.util.find_spec(module) is None:
        ways = f"For a submitted job, give --requirements {module}. Otherwise run: {_command(extra)}"
        raise Refused(f"This input needs {module}, which is not installed. {ways}")


def _command(extra: str) -> str:
    """Return the command that installs an extra.

    It names the place that this copy came from, because the name on PyPI is another project's.
    """
    records = (each.read_text("direct_url.json") for each in importlib.metadata.distributions(name="raybatch"))
    origin = json.loads(next(filter(None, records), "{}"))
    url = origin.get("url")
    if "vcs_info" in origin:
        url = f"{origin['vcs_info']['vcs']}+{url}@{origin['vcs_info']['commit_id']}"
    extras = f"[{extra}]" if extra else ""
    has_pip = importlib.util.find_spec("pip") is not None
    with_uv = ["uv", "pip", "install", "--python", sys.executable]
    installer = [sys.executable, "-m", "pip", "install"] if has_pip else with_uv
    return shlex.join([*installer, f"raybatch{extras} @ {url}" if url else f".{extras}"])
