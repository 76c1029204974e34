"""The entry point of a submitted job, script or server on its cluster.

Until it has checked the cluster, it needs only the standard library of any Python 3.9.
"""

import hashlib
import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import Any

PRIVATE_FOLDER = "_raybatch"
INSTRUCTIONS = f"{PRIVATE_FOLDER}/instructions.json"
ENTRYPOINT = "python -m raybatch.remote.launch"
PYTHON_VERSIONS = ("3.11", "3.12")
_PACKAGES = (
    "aiohttp",
    "filelock",
    "fsspec",
    "jinja2",
    "jsonschema",
    "numpy",
    "pandas",
    "psutil",
    "pyarrow",
    "pydantic",
    "tenacity",
    "tqdm",
)


def python_mismatch(python: str) -> str:
    """Return why a job cannot run under this Python, or "". An untested Ray only gets a warning, later on."""
    if python in PYTHON_VERSIONS:
        return ""
    return (
        f"The cluster runs Python {python}, and a raybatch job needs {' or '.join(PYTHON_VERSIONS)}. "
        "Use an image built from deploy/Containerfile."
    )


def _missing(job: dict[str, Any]) -> str:
    """Return a message that names the packages which the job needs and the cluster lacks, or ""."""
    is_own_engine = job.get("endpoint") or job.get("predictor") or job.get("model") == "(none)"
    needed = [*_PACKAGES, *([] if is_own_engine else ["huggingface_hub", "transformers", "torch"])]
    if job.get("cache") or job.get("where") or job.get("when"):
        needed.append("duckdb")
    for step in (each for each in job.get("steps") or [job] if each.get("agreement")):
        needed += ["sklearn", *([] if step.get("proxy_column") else ["sentence_transformers"])]
    if "data_dir" in job:
        needed += ["fastapi", "uvicorn", "python_multipart"]
    if any(
        str(job.get(name)).startswith("s3://") for name in ("input", "output", "model", "lora", "proxy_model", "cache")
    ):
        needed.append("s3fs")
    absent = [name for name in dict.fromkeys(needed) if importlib.util.find_spec(name) is None]
    absent = ["scikit-learn" if name == "sklearn" else name for name in absent]
    if not absent:
        return ""
    flags = " ".join(f"--requirements {name}" for name in absent)
    return f"The cluster lacks {', '.join(absent)}. Use an image that has them, or submit with {flags}."


def _run_job(instructions: dict[str, Any]) -> int:
    from raybatch.column_types import schema_from_text
    from raybatch.entry_point import run_any
    from raybatch.job.fields import load_job
    from raybatch.runtime.console import exit_status
    from raybatch.runtime.progress import ProgressReporter, write_to_log

    job = instructions["job"] | {"output": instructions["output"]}
    for step, schema in zip(job.get("steps") or [job], instructions["schemas"]):  # noqa: B905  # for Python 3.9
        if schema:
            step["output_schema"] = schema_from_text(schema)

    def run() -> None:
        run_any(load_job(job), overwrite_token=instructions["id"], watch=ProgressReporter(write_to_log))

    return exit_status(run)


def _serve(fields: dict[str, Any]) -> int:
    from raybatch.runtime.console import exit_status
    from raybatch.server.app import serve

    return exit_status(lambda: serve(**fields))


def _has_started_before(instructions: dict[str, Any]) -> bool:
    """Record this start in the output folder, and return whether an earlier attempt had done so."""
    from raybatch import storage

    fs, path = storage.locate(instructions["output"])
    marker = f"{path}/.started-{hashlib.sha256(instructions['id'].encode()).hexdigest()[:12]}"
    with storage.job_retries():
        if storage.stat(fs, marker):
            return True
        storage.replace(fs, marker, b"")
    return False


def main() -> int:
    """Run what the submitted instructions describe, and return the exit status."""
    instructions = json.loads(Path(INSTRUCTIONS).read_bytes())
    if fields := instructions.get("job") or instructions.get("server"):
        python = f"{sys.version_info[0]}.{sys.version_info[1]}"
        lacks = (_missing(fields | step | instructions) for step in fields.get("steps") or [{}])
        if problem := python_mismatch(python) or next(filter(None, lacks), ""):
            print(problem, file=sys.stderr)
            return 2
        return _run_job(instructions) if "job" in instructions else _serve(fields)
    output = instructions["output"]
    arguments = instructions["args"]
    if "://" not in output:
        os.makedirs(output, exist_ok=True)
    if "--overwrite" in arguments and _has_started_before(instructions):
        arguments.remove("--overwrite")
    command = [sys.executable, os.path.join(".", instructions["script"]), *arguments]
    os.execve(sys.executable, command, {**os.environ, "RAYBATCH_OUTPUT": output})


if __name__ == "__main__":
    sys.exit(main())
