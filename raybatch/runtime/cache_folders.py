"""Finds a folder for caches, also in a pod that has an arbitrary user id and a read-only home."""

import getpass
import os
import tempfile
from pathlib import Path


def cache_folder() -> Path:
    """Return the folder of raybatch's own downloads and records on this machine."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "raybatch")


def move_unwritable_caches() -> None:
    """Point the libraries' caches at a temporary folder if the usual one cannot be written.

    This must come before the imports of the hub's client, torch and vLLM, which read these variables once.
    """
    try:
        getpass.getuser()
    except (KeyError, OSError):  # torch names a cache after the user, and this id has no name
        os.environ["USER"] = f"user-{os.getuid()}"
    usual = cache_folder().parent
    existing = next((folder for folder in (usual, *usual.parents) if os.path.exists(folder)), usual)
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError:
        spare = Path(tempfile.gettempdir(), f"raybatch-{os.getuid()}")
        if os.path.isdir(usual / "huggingface"):  # models that came with the image
            os.environ.setdefault("HF_HOME", str(usual / "huggingface"))
        os.environ["XDG_CACHE_HOME"] = str(spare)
        for name in ("XDG_CONFIG_HOME", "TRITON_CACHE_DIR", "FLASHINFER_WORKSPACE_BASE"):
            os.environ.setdefault(name, str(spare / name.lower()))
