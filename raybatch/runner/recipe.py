"""What a job does to each row, and the fingerprint of everything in that which changes an answer."""

import json
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import ray.cloudpickle

from raybatch.column_types import declared_schema, is_json, to_json
from raybatch.credentials import is_secret
from raybatch.engines import sampling
from raybatch.engines.options import FREE_AT_RESUME
from raybatch.errors import Refused, describe
from raybatch.job import HOOK_FIELDS, Job
from raybatch.processor import hooks
from raybatch.processor.prepare import Preparer
from raybatch.processor.template import Template


@dataclass(frozen=True)
class Recipe:
    preparer: Preparer
    postprocess: hooks.Hook | None
    declared: pa.Schema | None
    revision: str | None
    engine_kwargs: dict[str, Any]
    fingerprint: dict[str, Any]


def make_recipe(job: Job) -> Recipe:
    given = hooks.load_file(job.hooks) if job.hooks else {}
    for name in HOOK_FIELDS:
        if hook := getattr(job, name):
            if name in given:
                raise Refused(f"{name} is given twice: as a function, and in {job.hooks}.")
            _check_travels(name, hook)
            given[name] = hook
    schema = job.output_schema or given.get("output_schema")
    if schema and "postprocess" not in given:
        raise Refused("output_schema describes the rows of postprocess, and the job has no postprocess.")
    declared = declared_schema(schema) if schema else None

    engine_kwargs = dict(job.engine_kwargs)
    revision = _one_of(job.revision, engine_kwargs.pop("revision", None), "revision")
    if size := _one_of(job.tensor_parallel_size, engine_kwargs.get("tensor_parallel_size"), "tensor_parallel_size"):
        engine_kwargs["tensor_parallel_size"] = size
    defaults = sampling.for_the_job(sampling.normalise, job.sampling)
    template = None if job.prompt is None else Template(job.prompt)
    preparer = Preparer(given.get("preprocess"), template, job.system, defaults, job.chat_template_kwargs, job.seed)

    fingerprint = {
        "task": job.task,
        "prompt": job.prompt,
        "system": job.system,
        "seed": job.seed,
        "chat_template_kwargs": job.chat_template_kwargs,
        "output_schema": declared and [f"{each.name}: {'json' if is_json(each) else each.type}" for each in declared],
        **{f"hooks ({name})": hooks.digest(given.get(name)) for name in HOOK_FIELDS},
        **{
            f"sampling {name}": value
            for name, value in ({"max_tokens": sampling.DEFAULT_MAX_TOKENS} | defaults).items()
        },
        **{
            f"engine setting {name}": value
            for name, value in engine_kwargs.items()
            if name not in FREE_AT_RESUME and not is_secret(name)
        },
    }
    return Recipe(
        preparer, given.get("postprocess"), declared, revision, engine_kwargs, json.loads(to_json(fingerprint))
    )


def _one_of(field: Any, in_engine_kwargs: Any, name: str) -> Any:
    if None not in (field, in_engine_kwargs) and field != in_engine_kwargs:
        raise Refused(f"{name} is {field}, but {in_engine_kwargs} in engine_kwargs. Give it once.")
    return in_engine_kwargs if field is None else field


def _check_travels(name: str, hook: hooks.Hook) -> None:
    try:
        ray.cloudpickle.dumps(hook)
    except Exception as error:
        raise Refused(f"{name} cannot be sent to the workers: {describe(error)}") from None
