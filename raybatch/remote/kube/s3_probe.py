"""Tries a job's S3 URLs with only the keys and CAs that its pods will have. Run as a program, it is that probe."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from raybatch import storage
from raybatch.errors import Refused, refusing
from raybatch.remote.kube import pods
from raybatch.remote.kube.api import Forbidden, KubeApi
from raybatch.runtime.ca_bundle import BUNDLES_VARIABLE, LIBRARY_VARIABLES
from raybatch.runtime.console import exit_status

_WITHOUT_THE_USERS_OWN = {
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_EC2_METADATA_DISABLED": "true",
}


def failure_with(api: KubeApi, variables: dict[str, str], urls: list[tuple[str, str]]) -> str | None:
    """Probe S3 with the pods' variables, and return the error or None.

    The probe has a process of its own, since the notebook's keys and CAs would hide what the pods lack.
    """
    environment = {name: value for name, value in os.environ.items() if not _is_store_variable(name)}
    environment |= {name: value for name, value in variables.items() if _is_store_variable(name)}
    environment |= _WITHOUT_THE_USERS_OWN
    has_own_cas = variables.keys() & LIBRARY_VARIABLES or variables.get(BUNDLES_VARIABLE) != pods.CA_FOLDERS
    with tempfile.TemporaryDirectory() as folder:
        with suppress(Forbidden):  # then, as for a pod's own files, those of the notebook must stand in
            if not has_own_cas:
                for name in pods.CA_CONFIG_MAPS:
                    bundles = (api.get("configmaps", name) or {}).get("data", {})
                    Path(folder, name).write_text("\n".join(bundles.values()))
                environment = {name: value for name, value in environment.items() if name not in LIBRARY_VARIABLES}
                environment[BUNDLES_VARIABLE] = folder
        command = [sys.executable, "-m", __name__, json.dumps(urls)]
        probe = subprocess.run(command, env=environment, capture_output=True, text=True)
    return (probe.stderr.strip().splitlines() or ["It failed."])[-1] if probe.returncode else None


def _is_store_variable(variable: str) -> bool:
    return variable.startswith(("AWS_", "FSSPEC_")) and variable not in LIBRARY_VARIABLES


def _probe(field: str, url: str) -> None:
    from raybatch.inputs.listing import Listing
    from raybatch.output.folder import OutputFolder

    if field == "output":
        with (folder := OutputFolder(url)).errors_as(Refused):
            folder.probe()
    elif field.startswith("input"):
        with refusing(f"Cannot read the input {url}"):
            if not Listing.at(url).entries and field == "input":
                raise Refused(f"The input {url} does not exist, or holds no files.")
    else:
        with refusing(f"Cannot list the {field} {url}"):
            fs, path = storage.locate(url)
            if not (storage.list_files(fs, path, recursive=False) or field == "cache" or storage.stat(fs, path)):
                raise Refused(f"There is no {field} at {url}.")


def _probe_all() -> None:
    for field, url in json.loads(sys.argv[1]):
        _probe(field, url)


if __name__ == "__main__":
    sys.exit(exit_status(_probe_all))
