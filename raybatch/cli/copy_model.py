"""Copies a hub model at one commit to a bucket or a folder, for `raybatch copy-model`."""

import logging
import tempfile

from raybatch import models, storage
from raybatch.errors import JobFailed, Refused, reported_as

log = logging.getLogger(__name__)

_ORIGIN_FILE = "_origin"  # holds NAME@COMMIT


def copy_model(name: str, target: str, revision: str | None = None) -> str:
    """Copy a model, and return its commit. Running it again goes on with the files that are missing."""
    if models.is_folder(name):
        raise Refused(f"{name} is not a hub id, such as Qwen/Qwen2.5-7B-Instruct.")
    with reported_as(JobFailed, f"Cannot copy {name} to {target}"), storage.job_retries():
        return _copy(name, target, revision)


def _copy(name: str, target: str, revision: str | None) -> str:
    """Copy the model's files that the target lacks, and return their commit."""
    from huggingface_hub import hf_hub_download, list_repo_files

    fs, root = storage.locate(target)
    present = storage.list_files(fs, root)
    origin = storage.read(fs, f"{root}/{_ORIGIN_FILE}").decode() if _ORIGIN_FILE in present else ""
    copied_name, _, commit = origin.partition("@")
    if copied_name != name or revision:
        wanted = str(models.resolve(name, revision).commit)
        if present and (copied_name, commit) != (name, wanted):
            raise Refused(f"{target} already holds {f'{copied_name} at {commit}' if copied_name else 'other files'}.")
        commit = wanted
    storage.replace(fs, f"{root}/{_ORIGIN_FILE}", f"{name}@{commit}".encode())

    # The config goes last, so that half a copy is never taken for a model.
    for file in sorted(models.files_to_load(list_repo_files(name, revision=commit)), key=models.CONFIGS.__contains__):
        if file not in present:
            log.info("Copying %s", file)
            with tempfile.TemporaryDirectory() as folder:  # so that the disk holds one file at a time
                local = hf_hub_download(name, file, revision=commit, local_dir=folder)
                storage.upload(fs, local, f"{root}/{file}")
    return commit
