"""The versions of Ray and vLLM that raybatch has run with. Others get a warning, and are tried."""

import importlib.metadata
import logging
import re

log = logging.getLogger(__name__)

TESTED = {"Ray": ("2.55.1", "2.61"), "vLLM": ("0.19", "0.29")}


def installed(*names: str) -> dict[str, str]:
    """Found without importing them."""
    found = ((name, each.version) for name in names for each in importlib.metadata.distributions(name=name))
    return dict(found)


def warn(product: str, version: str) -> None:
    oldest, newest, given = ([int(n) for n in re.findall(r"\d+", each)] for each in (*TESTED[product], version))
    if given < oldest or given[: len(newest)] > newest:
        log.warning(
            "%s %s is outside the tested range, %s to %s. Going on regardless.", product, version, *TESTED[product]
        )
