"""Adds a project's private CAs to those that each library trusts. Each library has its own variable for them."""

import hashlib
import logging
import os
from pathlib import Path

from raybatch.runtime.cache_folders import cache_folder

log = logging.getLogger(__name__)

BUNDLES_VARIABLE = "RAYBATCH_CA_BUNDLE"
LIBRARY_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "AWS_CA_BUNDLE")
# Where OpenShift AI mounts them in a workbench, and CodeFlare in a cluster's pods. It sets no variable in those.
_DEFAULT_BUNDLE_PATHS = (
    "/etc/pki/tls/custom-certs/ca-bundle.crt",
    "/etc/pki/tls/certs/odh-trusted-ca-bundle.crt",
    "/etc/pki/tls/certs/odh-ca-bundle.crt",
)


def add_ca_bundles() -> None:
    """Point each library's CA variable at a file with its present CAs and the project's bundles.

    A bundle may be absent or empty, or lack the public CAs, so no variable can point straight at it.
    """
    paths = [*_DEFAULT_BUNDLE_PATHS, *filter(None, os.environ.get(BUNDLES_VARIABLE, "").split(os.pathsep))]
    try:
        if bundles := [bundle for path in paths for bundle in _bundles_at(path)]:
            os.environ.update({name: _extended_ca_file(bundles, _current_ca_file(name)) for name in LIBRARY_VARIABLES})
    except OSError as error:
        log.warning("The project's CA bundle is not used: %s", error)


def _bundles_at(path: str) -> list[bytes]:
    files = sorted(Path(path).glob("[!.]*")) if os.path.isdir(path) else [Path(path)]
    contents = (file.read_bytes().strip() for file in files if os.path.isfile(file))
    return [content for content in contents if b"BEGIN CERTIFICATE" in content]


def _current_ca_file(variable: str) -> str:
    """Return the CA file that a library with this variable uses now."""
    import ssl

    import certifi

    names = (variable, "REQUESTS_CA_BUNDLE") if variable == "AWS_CA_BUNDLE" else (variable,)  # as botocore has it
    named = next(filter(os.path.isfile, (os.environ.get(name, "") for name in names)), None)
    return named or ssl.get_default_verify_paths().cafile or certifi.where()


def _extended_ca_file(bundles: list[bytes], file: str) -> str:
    """Return the path of a file with all that this one holds, and the bundles too."""
    trusted = Path(file).read_bytes()
    lacking = [bundle for bundle in dict.fromkeys(bundles) if bundle not in trusted]
    if not lacking:
        return file
    content = b"\n".join([trusted, *lacking, b""])
    joined = cache_folder() / f"ca-{hashlib.sha256(content).hexdigest()[:16]}.pem"
    if not joined.exists():
        from raybatch import storage

        storage.replace(*storage.locate(str(joined)), content)  # whole, as a node's workers all come here at once
    return str(joined)
