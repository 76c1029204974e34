"""Secrets: how they reach workers, and how they stay out of everything that is written down."""

import ipaddress
import os
import re
from contextlib import suppress
from typing import Any

_SECRET_VARIABLES = (
    *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "HF_TOKEN"),
    *("OPENAI_API_KEY", "AZURE_OPENAI_API_KEY", "AZURE_OPENAI_AD_TOKEN"),
)
_OTHER_VARIABLES = (
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
    "AWS_S3_ENDPOINT",
    "FSSPEC_S3_ENDPOINT_URL",
    "AWS_DEFAULT_REGION",
    "AWS_REGION",
    "AWS_REQUEST_CHECKSUM_CALCULATION",
    "HF_ENDPOINT",
    "RAYBATCH_STORE_PATIENCE",
)
_SECRET_NAME = re.compile(r"(^|[_-])(token|key|secret|password|credentials?|authorization|headers)$", re.IGNORECASE)
_CREDENTIAL_NAME = re.compile(
    r"^token$|(^|[_-])((api|access|secret|private)[_-]?key|(hf|hub|api|auth|access|session|bearer|refresh)[_-]token"
    r"|secret|password|credentials?|authorization|headers)$",
    re.IGNORECASE,
)
HIDDEN = "[hidden]"

_workers_own: dict[str, str | None] = {}  # of the variables that a job has replaced


class Credentials:
    """The driver's access to storage and models.

    It travels as a task argument, because Ray shows a runtime environment to anyone with the dashboard.
    """

    def __init__(self) -> None:
        self._values = {name: os.environ[name] for name in _SECRET_VARIABLES + _OTHER_VARIABLES if name in os.environ}

    def apply(self) -> None:
        """Ray reuses a worker, which must not keep an earlier job's endpoint or token."""
        for name, value in self._values.items():
            if os.environ.get(name) != value:
                _workers_own.setdefault(name, os.environ.get(name))
        for name, wanted in (_workers_own | self._values).items():
            if wanted is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = wanted


def scrub(text: str) -> str:
    """Hide this process's secrets in a message, which a server may have echoed."""
    for name in _SECRET_VARIABLES:
        if len(secret := os.environ.get(name, "")) >= 6:
            text = text.replace(secret, HIDDEN)
    return text


def is_secret(name: object) -> bool:
    """Whether it may be one."""
    return bool(_SECRET_NAME.search(str(name)))


def is_credential(name: object) -> bool:
    """Whether it surely is one."""
    return bool(_CREDENTIAL_NAME.search(str(name)))


def redact(value: object) -> Any:
    """A copy of nested settings in which those named like secrets are hidden."""
    if isinstance(value, dict):
        return {name: HIDDEN if is_secret(name) else redact(inner) for name, inner in value.items()}
    return scrub(value) if isinstance(value, str) else value


def is_loopback(host: str | None) -> bool:
    """Whether what is sent there stays on this machine."""
    with suppress(ValueError):
        return ipaddress.ip_address(host or "").is_loopback
    return host == "localhost"
