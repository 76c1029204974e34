"""The Secrets that a RayJob owns: its files, and the variables of --env."""

import base64
import copy
import io
import zipfile

from raybatch.errors import Refused
from raybatch.records import Row
from raybatch.remote.submission import Package, environment

MAX_SECRET_BYTES = 1 << 20
FILES, MORE_FILES, ENV = "files", "more-files", "env"


def names_for(job_id: str) -> list[str]:
    """Return the names of all Secrets that a job may own."""
    return [f"{job_id}-{kind}" for kind in (FILES, MORE_FILES, ENV)]


def of(package: Package, namespace: str) -> list[Row]:
    """Return the Secrets that hold a job's files and the variables of --env."""
    submission = package.submission
    archives = zip((FILES, MORE_FILES), _archives(package.archive), strict=False)
    values = {kind: {"working_dir.zip": text} for kind, text in archives}
    values |= {ENV: environment(submission.env)} if submission.env else {}
    named = {kind: {"name": f"{submission.id}-{kind}", "namespace": namespace} for kind in values}
    return [
        {"apiVersion": "v1", "kind": "Secret", "metadata": named[kind], "stringData": values[kind]} for kind in values
    ]


def unpack_all(rayjob: Row, package: Package) -> None:
    """Add an init container for a second Secret of files, if there is one. CodeFlare's submitter unpacks one."""
    if _fits_one_secret(package.archive):
        return
    pod = rayjob["spec"]["submitterPodTemplate"]["spec"]
    volume = copy.deepcopy(next(each for each in pod["volumes"] if "secret" in each))
    container = copy.deepcopy(pod["initContainers"][0]) | {"name": f"unzip-{MORE_FILES}"}
    next(each for each in container["volumeMounts"] if each["name"] == volume["name"])["name"] = MORE_FILES
    volume["name"] = MORE_FILES
    volume["secret"]["secretName"] = f"{package.submission.id}-{MORE_FILES}"
    pod["volumes"].append(volume)
    pod["initContainers"].append(container)


def _fits_one_secret(archive: bytes) -> bool:
    return len(archive) <= MAX_SECRET_BYTES * 3 // 4  # as base64


def _archives(archive: bytes) -> list[str]:
    """Return the archive in base64, split in two if it does not fit into one Secret.

    raybatch's own source fills most of a Secret, so the user's files may need one to themselves.
    """
    if _fits_one_secret(archive):
        return [base64.b64encode(archive).decode()]
    own, theirs = (base64.b64encode(_sub_archive(archive, is_own)).decode() for is_own in (True, False))
    if len(theirs) > MAX_SECRET_BYTES:
        raise Refused(
            f"A RayJob carries its files in a Secret of at most 1 MiB, and these take {len(theirs) / 2**20:.2f}. "
            "Put the input on S3, and use --exclude or a smaller --working-dir."
        )
    return [own, theirs]


def _sub_archive(archive: bytes, is_own: bool) -> bytes:
    """Return an archive of either raybatch's own source or all the other files."""
    with zipfile.ZipFile(io.BytesIO(archive)) as whole, zipfile.ZipFile(buffer := io.BytesIO(), "w") as part:
        for entry in whole.infolist():
            if entry.filename.startswith("raybatch/") == is_own:
                part.writestr(entry, whole.read(entry))
    return buffer.getvalue()
