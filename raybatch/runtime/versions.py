"""Reads the versions of installed packages, and warns of a Ray or a vLLM that raybatch has not been tested with."""

import importlib.metadata
import logging
import re
from contextlib import suppress

log = logging.getLogger(__name__)

TESTED = {"Ray": ("2.55.1", "2.61"), "vLLM": ("0.19", "0.29")}


def installed(*names: str) -> dict[str, str]:
    """Return the version that an import would get of each package that is installed. This imports none."""
    found = {}
    for name in names:
        with suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def is_at_least(name: str, oldest: str) -> bool:
    """Return whether a package is installed, at that version or a later one."""
    return _numbers(installed(name).get(name, "")) >= _numbers(oldest)


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def warn(product: str, version: str) -> None:
    """Log a warning if this version of Ray or vLLM is outside the tested range."""
    oldest, newest, given = map(_numbers, (*TESTED[product], version))
    if given < oldest or given[: len(newest)] > newest:
        log.warning(
            "%s %s is outside the tested range, %s to %s. Going on regardless.", product, version, *TESTED[product]
        )
