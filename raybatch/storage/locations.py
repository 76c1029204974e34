"""Opens the file system behind a path or a URL."""

import os
from collections.abc import Mapping
from typing import TypeAlias

import fsspec
from fsspec.implementations.local import LocalFileSystem

from raybatch.errors import refusing
from raybatch.records import Fields

FileSystem: TypeAlias = fsspec.AbstractFileSystem

_S3_KEYS = {"key": "AWS_ACCESS_KEY_ID", "secret": "AWS_SECRET_ACCESS_KEY", "token": "AWS_SESSION_TOKEN"}
# Google's and Azure's file systems keep a listing for ever, and so would miss what another process writes.
_CACHING_LISTINGS = ("gs://", "gcs://", "az://", "abfs://", "abfss://")
_CHECKSUM_SETTINGS = ("request_checksum_calculation", "response_checksum_validation")


def locate(url: str) -> tuple[FileSystem, str]:
    """Return the file system of a path or URL, and the absolute path within it."""
    if "://" not in url:
        return LocalFileSystem(), os.path.abspath(url)
    with refusing(f"Cannot open {url}", ImportError, ValueError):
        fs, path = fsspec.url_to_fs(url, **_options(url))
    if is_s3(fs):
        fs.retries = 1  # s3fs's own tries, like botocore's, would multiply with ours and hide an outage for minutes
    return fs, path.rstrip("/")


def _options(url: str) -> Fields:
    if url.startswith("hf://"):  # its library reads the variable only as it is imported
        return {"endpoint": os.environ.get("HF_ENDPOINT", "").rstrip("/") or None}
    if url.startswith(_CACHING_LISTINGS):
        return {"use_listings_cache": False}
    return _s3_options() if url.startswith(("s3://", "s3a://")) else {}


def _s3_options() -> Fields:
    # Older Ceph, NooBaa and MinIO reject the checksums that botocore adds unasked.
    config: Fields = {
        name: os.environ.get(f"AWS_{name.upper()}", "when_required").lower() for name in _CHECKSUM_SETTINGS
    }
    config["retries"] = {"total_max_attempts": 1}
    config |= fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
    # Another driver may write at any time, so a listing is never reused.
    options = {"use_listings_cache": False, "default_block_size": 8 << 20, "config_kwargs": config}
    # fsspec reuses a client whose options are the same, and it would keep keys that have since changed.
    options |= {name: os.environ[variable] for name, variable in _S3_KEYS.items() if os.environ.get(variable)}
    return options | ({"endpoint_url": endpoint} if (endpoint := s3_endpoint(os.environ)) else {})


def s3_endpoint(variables: Mapping[str, str]) -> str | None:
    """Return the S3 endpoint that these environment variables name, if any."""
    # The last name is the one that OpenShift AI's connections set, at times without a scheme.
    for name in ("FSSPEC_S3_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_S3_ENDPOINT"):
        if value := variables.get(name, "").strip().rstrip("/"):
            return value if "://" in value else f"https://{value}"
    return None


def is_local(fs: FileSystem) -> bool:
    return isinstance(fs, LocalFileSystem)


def is_s3(fs: FileSystem) -> bool:
    return bool(fs.protocol == ("s3", "s3a"))


def url_of(fs: FileSystem, path: str) -> str:
    return path if is_local(fs) else str(fs.unstrip_protocol(path))
