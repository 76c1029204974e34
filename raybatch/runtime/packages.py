"""Checks the installed packages: that optional ones are there, and that Ray and vLLM have tested versions."""

import importlib.metadata
import importlib.util
import json
import logging
import re
import shlex
import sys
from contextlib import suppress

from raybatch.errors import Refused

log = logging.getLogger(__name__)


def require(extra: str, *modules: str) -> None:
    """Refuse unless these modules are installed, with the command that installs the extra."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise Refused(f"This needs {module}, which is not installed. Run: {_install_command(extra)}")


def require_for_agreement(has_embeddings: bool) -> None:
    """Refuse unless the proxy's packages are installed, with one command for all of them."""
    if has_embeddings:
        require("agreement", "sklearn", "scipy")
    else:
        require("agreement,embedded", "sklearn", "scipy", "sentence_transformers")


def require_for_files(side: str, extra: str, *modules: str) -> None:
    """Refuse unless what reads the input, or writes the output, is installed. The advice covers a submitted job too."""
    if missing := [module for module in modules if importlib.util.find_spec(module) is None]:
        flags = " ".join(f"--requirements {module}" for module in missing)
        ways = f"For a submitted job, give {flags}. Otherwise run: {_install_command(extra)}"
        raise Refused(f"This {side} needs {missing[0]}, which is not installed. {ways}")


def _install_command(extra: str) -> str:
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


TESTED_VERSIONS = {"Ray": ("2.55.1", "2.61"), "vLLM": ("0.19", "0.29")}


def installed_versions(*names: str) -> dict[str, str]:
    """Return the version that an import would get of each package that is installed. This imports none."""
    found = {}
    for name in names:
        with suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def is_at_least(name: str, oldest: str) -> bool:
    """Return whether a package is installed, at that version or a later one."""
    return _version_numbers(installed_versions(name).get(name, "")) >= _version_numbers(oldest)


def _version_numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def warn_if_untested(product: str, version: str) -> None:
    """Log a warning if this version of Ray or vLLM is outside the tested range."""
    oldest, newest, given = map(_version_numbers, (*TESTED_VERSIONS[product], version))
    if given < oldest or given[: len(newest)] > newest:
        log.warning(
            "%s %s is outside the tested range, %s to %s. Going on regardless.",
            product,
            version,
            *TESTED_VERSIONS[product],
        )
