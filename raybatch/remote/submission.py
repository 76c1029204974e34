"""Packs a job, a script or a server for a cluster: one archive of files, and a record of how to run it."""

import glob
import io
import json
import logging
import os
import re
import uuid
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pathspec import GitIgnoreSpec

import raybatch
from raybatch import models
from raybatch.column_types import declared_schema, schema_to_text
from raybatch.datatypes import Fields
from raybatch.errors import NoRows, Refused, refusing
from raybatch.inputs.file_discovery import find
from raybatch.inputs.listing import ReadOptions
from raybatch.job.fields import FREE_FORM_FIELDS, HOOK_FIELDS, Job, load_job, pop_fields, validate_fields
from raybatch.job.files import CLUSTER_KEYS, is_job_file
from raybatch.remote import hook_source
from raybatch.remote.launch import INSTRUCTIONS, PRIVATE_FOLDER
from raybatch.remote.options import SubmitOptions
from raybatch.request.template import Template
from raybatch.runtime.credentials import credentials_in, is_secret, scrub_urls
from raybatch.server.options import ServeOptions
from raybatch.sizing.options import bytes_in, lacks_a_unit
from raybatch.steps.definition import WHOLE_JOB_FIELDS, in_step, steps_of
from raybatch.user_code.pydantic_schema import ModelSchema

log = logging.getLogger(__name__)

MAX_INPUT_BYTES = 50 << 20
MAX_ARCHIVE_BYTES = 95 << 20  # Ray's dashboard takes 100 MiB


@dataclass
class Submission:
    """The record of a submission that its cluster keeps. It holds no secret: `env` has only names."""

    id: str
    name: str
    output: str
    is_script: bool
    requirements: list[str]
    env: list[str]
    resources: Fields
    max_resubmissions: int


@dataclass
class Package:
    """Everything that is submitted: the record, the zipped files, and the jobs that size the cluster."""

    submission: Submission
    archive: bytes = field(repr=False)
    steps: list[Job]  # or the job or the server alone. A script has none


def pack(source: str | None, fields: Fields, is_server: bool = False) -> Package:
    """Check a submission, and return its package.

    `source` is a job file, an input or a script. `fields` holds those of a job or a server, and the Options.
    """
    options = validate_fields(SubmitOptions, pop_fields(SubmitOptions, fields))
    is_script = bool(source and source.lower().endswith(".py"))
    home = Path(source).expanduser().parent if source and (is_script or is_job_file(source)) else Path()
    root = (options.working_dir or home).expanduser().resolve()
    job_id = _new_id()
    environment_values(options.env)

    own: dict[str, Path | bytes] = {}
    if source and is_script:
        job = None
        steps = []
        output = str(fields.pop("output", f"/tmp/{job_id}"))
        instructions = _script_instructions(Path(source).expanduser().resolve(), root, options, fields, own)
    else:
        if unusable := options.model_fields_set & {"args", "cpus", "gpus", "memory"}:
            raise Refused(f"{min(unusable)} is for a script. A job asks through concurrency and tensor_parallel_size.")
        if is_server:
            server = validate_fields(ServeOptions, {"host": "0.0.0.0"} | fields, also_known=SubmitOptions.model_fields)
            if not os.path.isabs(server.data_dir):
                raise Refused("data_dir must be an absolute path on the cluster, best on a volume.")
            job = Job.without_files(server)
            output = server.data_dir
            steps = [job]
            instructions = {"server": server.model_dump(exclude_unset=True)}
        else:
            job = load_job(
                fields | ({"input": source} if source else {}), also_known=[*SubmitOptions.model_fields, *CLUSTER_KEYS]
            )
            steps = steps_of(job) if job.steps else [job]
            output = job.output
            instructions = _job_instructions(job, steps, root, own)
        for step in (job, *steps):
            _refuse_secrets(step)
    output = output if "://" in output else os.path.abspath(output)
    own[INSTRUCTIONS] = json.dumps(instructions | {"id": job_id, "output": output}).encode()

    written = [output, *(os.path.abspath(step.cache) for step in steps if step.cache)]
    results = [f"/{Path(each).relative_to(root)}" for each in written if Path(each).is_relative_to(root)]
    user_files = files_to_send(root, options.include, [*options.exclude, *results, "/raybatch/"])
    package = Path(raybatch.__file__).parent
    sources = sorted(path for path in package.rglob("*") if path.suffix in (".py", ".html", ".js", ".css"))
    own |= {f"raybatch/{path.relative_to(package).as_posix()}": path for path in sources}
    name = "server" if is_server else os.path.basename(scrub_urls(source or str(fields["input"])).rstrip("/"))
    return Package(_submission(job_id, name, output, is_script or is_server, options), _zipped(user_files | own), steps)


def _refuse_secrets(job: Job) -> None:
    """Refuse a job whose fields hold a secret.

    A job's fields reach the cluster in a file, and some in its manifest, which others may read.
    """
    advice = "Send a secret as an environment variable, or in a Secret."
    for name, value in job.engine_kwargs.items():
        if is_secret(name) and not isinstance(value, bool):
            raise Refused(f"engine_kwargs holds '{name}'. {advice}")
    for group in FREE_FORM_FIELDS:
        for name, _ in credentials_in(getattr(job, group)):
            raise Refused(f"{group} holds '{name}'. {advice}")
    if scrub_urls(job.output) != job.output:
        raise Refused(f"The output's URL holds a password or a query. {advice}")


def placeholder_package(fields: Fields) -> Package:
    """Return a package without files, to check a project before there is a job. Its output may be empty."""
    options = validate_fields(SubmitOptions, pop_fields(SubmitOptions, fields))
    output = str(fields.pop("output", ""))
    job = load_job({"input": "input", "output": "output", "model": "model"} | fields)
    if "model" not in fields:  # so there is no size to look up
        job = job.model_copy(update={"model": ""})
    return Package(_submission(_new_id(), "check", output, False, options), b"", [job])


def _new_id() -> str:
    return f"raybatch-{uuid.uuid4().hex[:10]}"


def _submission(job_id: str, name: str, output: str, is_script: bool, options: SubmitOptions) -> Submission:
    resources = {"num_cpus": options.cpus, "num_gpus": options.gpus, "memory": _bytes(options.memory)}
    requirements = _requirements(options.requirements)
    return Submission(job_id, name, output, is_script, requirements, options.env, resources, options.max_resubmissions)


def environment_values(names: list[str], earlier: dict[str, str] | None = None) -> dict[str, str]:
    """Return the values of these variables, from this process or else from an `earlier` attempt."""
    known = (earlier or {}) | dict(os.environ)
    for name in names:
        if name not in known:
            raise Refused(f"The environment variable '{name.partition('=')[0]}' is not set here. Give only its name.")
    return {name: known[name] for name in names}


def _script_instructions(
    script: Path, root: Path, options: SubmitOptions, fields: Fields, files: dict[str, Path | bytes]
) -> Fields:
    """Add a script to `files`, and return the instructions that run it."""
    if fields:
        raise Refused(f"A script takes no '{min(fields)}'. Its own arguments go in args, or after '--'.")
    if not (script.is_file() and script.is_relative_to(root)):
        raise Refused(f"There is no script {script} in the working folder {root}.")
    name = script.relative_to(root).as_posix()
    files[name] = script
    return {"script": name, "args": options.args}


def _job_instructions(job: Job, steps: list[Job], root: Path, files: dict[str, Path | bytes]) -> Fields:
    """Add a job's files to `files`, and return its instructions, with paths as the cluster will see them.

    Each step is given all of its own fields.
    """
    if job.steps:
        fields = job.model_dump(exclude_unset=True, include={*WHOLE_JOB_FIELDS, "where"} - {"steps", "output"})
        fields["steps"] = []
        homes = [(step.model, step.lora, step.predictor) for step in steps]
        for step, home in zip(steps, homes, strict=True):
            with in_step(step.name):  # steps that share a model must find it at one path
                own = _step_fields(
                    step, root, files, f"{PRIVATE_FOLDER}/{homes.index(home)}", f"{PRIVATE_FOLDER}/step-{step.name}"
                )
            fields["steps"].append({name: value for name, value in own.items() if name not in WHOLE_JOB_FIELDS})
    else:
        fields = _step_fields(job, root, files, PRIVATE_FOLDER, PRIVATE_FOLDER)
    fields["input"] = job.input if "://" in job.input else _add_input(job, files)
    schemas = [step.output_schema and schema_to_text(declared_schema(step.output_schema)) for step in steps]
    return {"job": fields, "schemas": schemas}


def _step_fields(job: Job, root: Path, files: dict[str, Path | bytes], for_models: str, for_hooks: str) -> Fields:
    """Check one step or plain job, add its hooks, model and adapter to `files`, and return its fields."""
    if job.prompt is not None:
        Template(job.prompt)
    if job.query is not None:
        Template(job.query, "query")
    if job.system is not None:
        Template(job.system, "system")
    if isinstance(job.json_schema, ModelSchema) and job.json_schema.needs_the_class:
        raise Refused(
            "json_schema is a class with validators or defaults, and a class cannot travel as source. "
            "Submit a script that runs the job, or give its model_json_schema() to go without them."
        )
    if job.where and not job.name:  # which in a step may name others
        from raybatch.inputs.sql_condition import parse_expression

        parse_expression(job.where)
    fields = job.model_dump(exclude_unset=True, exclude={*HOOK_FIELDS, "output", "output_schema", "predictor"})
    if functions := {name: getattr(job, name) for name in HOOK_FIELDS if getattr(job, name)}:
        if job.hooks:
            raise Refused("Give the hooks either as functions or as a file, not as both.")
        fields["hooks"] = f"{for_hooks}/hooks.py"
        files[fields["hooks"]] = hook_source.as_file(functions).encode()
    elif job.hooks:
        fields["hooks"] = _add_hooks_file(Path(job.hooks).resolve(), root, files, for_hooks)
    if isinstance(job.predictor, type):
        raise Refused("A class cannot travel as source. Put it in a file, as Predictor, and give that as predictor.")
    if job.predictor:
        fields["predictor"] = _add_hooks_file(Path(job.predictor).resolve(), root, files, for_models)
    if job.predictor and os.path.isfile(job.model) and os.path.getsize(job.model) <= MAX_INPUT_BYTES:
        fields["model"] = f"{for_models}/model/{os.path.basename(job.model)}"
        files[fields["model"]] = Path(job.model)
    elif not job.endpoint and os.path.exists(job.model):
        fields["model"] = os.path.abspath(job.model)
        log.warning("The model does not travel: every node must have it at %s.", fields["model"])
    if job.lora and os.path.exists(job.lora):
        fields["lora"] = _add_adapter(job.lora, files, for_models)
    if os.path.exists(job.proxy_model):
        fields["proxy_model"] = os.path.abspath(job.proxy_model)
        log.warning("The proxy's model does not travel: every node must have it at %s.", fields["proxy_model"])
    if job.cache and "://" not in job.cache:
        fields["cache"] = os.path.abspath(job.cache)
        log.warning("The cache does not travel: the job uses %s on the cluster's head.", fields["cache"])
    return fields


def _add_adapter(folder: str, files: dict[str, Path | bytes], home: str) -> str:
    """Add a LoRA adapter to `files` unless it is too large, and return its path on the cluster."""
    with refusing(f"Cannot read the adapter {folder}"):
        paths = [Path(folder, name) for name in models.files_to_load(os.listdir(folder))]
    if sum(path.stat().st_size for path in paths) > MAX_INPUT_BYTES:
        log.warning(
            "The adapter is over 50 MiB, so it does not travel: every node must have it at %s.", os.path.abspath(folder)
        )
        return os.path.abspath(folder)
    files |= {f"{home}/lora/{path.name}": path for path in paths}
    return f"{home}/lora"


def _add_hooks_file(path: Path, root: Path, files: dict[str, Path | bytes], home: str) -> str:
    """Add a Python file to `files`, with its neighbours if it is outside `root`, and return its name there."""
    with refusing(f"Cannot load {path}", OSError, SyntaxError, ValueError):
        compile(path.read_bytes(), path, "exec")  # not run, since its imports may exist only on the cluster
    if path.is_relative_to(root):
        name = path.relative_to(root).as_posix()
    else:
        name = f"{home}/hooks/{path.name}"
        files |= {f"{home}/hooks/{each.name}": each for each in path.parent.glob("*.py")}
    files[name] = path
    return name


def _add_input(job: Job, files: dict[str, Path | bytes]) -> str:
    """Add a local input to `files` unless it is too large, and return its path on the cluster."""
    source = job.input
    home = f"{PRIVATE_FOLDER}/input"
    try:
        listing, found = find(source, ReadOptions.of(job))
    except Refused as error:
        if os.path.isabs(source) and not (os.path.exists(source) or glob.glob(source, recursive=True)):
            log.warning("The input %s is not here, so it is taken for a path on the cluster.", source)
            return source
        if not (isinstance(error, NoRows) and job.allow_empty):
            raise
        files[f"{home}/empty.jsonl"] = b""
        return home
    root = Path(listing.root)
    companions = (each for name in listing.companions for each in (root / name, *(root / name).rglob("*")))
    paths = {file.name: Path(file.url) for file in found}
    paths |= {path.relative_to(root).as_posix(): path for path in companions if path.is_file()}
    if sum(path.stat().st_size for path in paths.values()) > MAX_INPUT_BYTES:
        source = os.path.abspath(source)
        log.warning("The input is over 50 MiB, so it does not travel: the cluster must have it at %s.", source)
        return source
    files |= {f"{home}/{name}": b"" for name in listing.of_other_splits}
    files |= {f"{home}/{name}": path for name, path in paths.items()}
    return os.path.normpath(f"{home}/{os.path.relpath(listing.path, root)}") if found[0].format == "delta" else home


def _requirements(given: list[str]) -> list[str]:
    lines = []
    for each in given:
        with refusing(f"Cannot read the requirements in {each}", OSError, ValueError):
            lines += Path(each).read_text("utf-8-sig").splitlines() if each.endswith(".txt") else [each]
    return [bare for line in lines if (bare := re.sub(r"(^|\s)#.*", "", line).strip())]


def _bytes(quantity: str | None) -> int | None:
    if quantity is None:
        return None
    if lacks_a_unit(quantity):
        raise Refused(f"The memory '{quantity}' needs a unit, as in {quantity}Gi.")
    return bytes_in(quantity)


def _zipped(files: dict[str, Path | bytes]) -> bytes:
    sizes = {name: each.stat().st_size if isinstance(each, Path) else len(each) for name, each in files.items()}
    if sum(sizes.values()) > MAX_ARCHIVE_BYTES:
        largest = ", ".join(sorted(sizes, key=lambda name: -sizes[name])[:3])
        raise Refused(
            f"The files to send take {sum(sizes.values()) >> 20:,} MiB, and the limit is {MAX_ARCHIVE_BYTES >> 20}. "
            f"The largest are {largest}. Use --exclude, or put them on S3."
        )
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for name, content in files.items():
            archive.write(content, name) if isinstance(content, Path) else archive.writestr(name, content)
    return buffer.getvalue()


LARGE_FILE_BYTES = 10 << 20
_MAX_FILES = 100_000
_NEVER = (".git", "__pycache__", "node_modules", ".ipynb_checkpoints")
_SIGNS_OF_AN_ENVIRONMENT = ("pyvenv.cfg", "conda-meta")
_WEIGHTS = (".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".onnx", ".gguf")


def files_to_send(root: Path, include: Sequence[str], exclude: Sequence[str]) -> dict[str, Path]:
    """Return the files to send, by their names within `root`.

    Both lists hold .gitignore patterns, and `include` wins.
    """
    if not root.is_dir():
        raise Refused(f"The working folder {root} does not exist.")
    included, excluded = GitIgnoreSpec.from_lines(include), GitIgnoreSpec.from_lines(exclude)
    ignore_files: list[tuple[Path, GitIgnoreSpec]] = []
    files = {}
    left_out = []
    seen = 0
    for current, folders, names in os.walk(root, onerror=_warn_unlisted):
        folder = Path(current)
        folders[:] = sorted(name for name in folders if _should_enter(folder / name, root, include, excluded))
        if ".gitignore" in names:
            lines = (folder / ".gitignore").read_text("utf-8-sig", errors="replace").splitlines()
            ignore_files.append((folder, GitIgnoreSpec.from_lines(lines)))
        if (seen := seen + len(names)) > _MAX_FILES:
            raise Refused(f"{root} holds more than {_MAX_FILES:,} files. Choose another --working-dir, or --exclude.")
        for path in (folder / name for name in sorted(names) if (folder / name).is_file()):
            name = path.relative_to(root).as_posix()
            if included.match_file(name):
                files[name] = path
            elif excluded.match_file(name) or "/." in f"/{name}" or path.suffix == ".ipynb":
                continue  # hidden files hold secrets, and notebooks hold outputs
            elif path.suffix == ".py" or not (_is_large_or_weights(path) or _is_ignored(path, ignore_files)):
                files[name] = path
            else:
                left_out.append(name)
    for pattern in include:
        if not any(GitIgnoreSpec.from_lines([pattern]).match_files(files)):
            raise Refused(f"--include '{pattern}' matches no file in {root}.")
    if left_out:
        more = f" and {len(left_out) - 5:,} more" if left_out[5:] else ""
        log.warning(
            "Large or git-ignored, and left behind unless you --include them: %s%s.", ", ".join(left_out[:5]), more
        )
    return files


def _warn_unlisted(error: OSError) -> None:
    log.warning("%s cannot be listed (%s), so its files do not travel.", error.filename, error.strerror)


def _should_enter(folder: Path, root: Path, include: Sequence[str], excluded: GitIgnoreSpec) -> bool:
    if folder.name in _NEVER or any(os.path.exists(folder / sign) for sign in _SIGNS_OF_AN_ENVIRONMENT):
        return False
    if folder.name.startswith("."):
        return any(folder.name in pattern for pattern in include)
    return bool(include) or not excluded.match_file(f"{folder.relative_to(root).as_posix()}/")


def _is_large_or_weights(path: Path) -> bool:
    return path.suffix.lower() in _WEIGHTS or path.stat().st_size > LARGE_FILE_BYTES


def _is_ignored(path: Path, ignore_files: list[tuple[Path, GitIgnoreSpec]]) -> bool:
    return any(path.is_relative_to(base) and spec.match_file(path.relative_to(base)) for base, spec in ignore_files)
