"""What a job does to each row, and the fingerprint of everything in that which changes an answer."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa

from raybatch import models
from raybatch.column_types import declared_schema, is_json
from raybatch.engines.contract import Settings
from raybatch.errors import Refused
from raybatch.job import HOOK_FIELDS, Work
from raybatch.job.fingerprint import Fingerprint
from raybatch.pipeline.batch_lines import finish_line
from raybatch.pipeline.columns import Names, parsed_field
from raybatch.pipeline.finish import Finisher
from raybatch.pipeline.guard import Guard
from raybatch.pipeline.prepare import Preparer
from raybatch.records import Item, without_nulls
from raybatch.request import sampling, tool_calls
from raybatch.request.template import Template
from raybatch.user_code import hooks
from raybatch.user_code.shipping import Shipped

_TO_GENERATE = ("system", "max_tokens", "temperature", "seed", "sampling_params", "chat_template_kwargs")
_TASKS_OF_A_FIELD = {
    **dict.fromkeys((*_TO_GENERATE, "json_schema", "choices", "tools"), ("generate",)),
    **dict.fromkeys(("pooling", "input_type"), ("embed",)),
    "truncate": ("embed", "classify"),
    "image_column": ("generate", "classify"),
}


@dataclass(frozen=True)
class Recipe:
    work: Work
    preparer: Preparer
    postprocess: hooks.Hook | None
    predictor: Callable[..., Any] | None
    declared: pa.Schema | None
    parsed: pa.Field | None
    revision: str | None
    engine_kwargs: dict[str, Any]
    identity: Fingerprint
    before: Guard  # runs the preparer
    after: Guard  # runs the finisher
    is_batch_file: bool = False

    @cached_property
    def fingerprint(self) -> dict[str, Any]:
        return self.identity.current()

    @property
    def asks_once(self) -> bool:
        return self.work.ask_once and not self.predictor  # whose answers may be random

    def for_workers(self) -> "Recipe":
        """Without the user's code as it was given, which a worker may be unable to unpickle."""
        work = self.work.model_copy(update=dict.fromkeys(self.identity.code))
        return dataclasses.replace(self, work=work, identity=dataclasses.replace(self.identity, code={}))

    def resolve_model(self, revision: str | None = None) -> models.Model:
        if self.work.endpoint:
            return models.Model(self.work.model)
        return models.resolve(self.work.model, revision or self.revision, is_own=bool(self.predictor))

    def settings(self, model: models.Model) -> Settings:
        work = self.work
        names = ("task", "pooling", "gpus_per_replica", "image_column", "row_timeout")
        shared = {name: getattr(work, name) for name in names}
        shared["is_persistent"] = self.before.is_persistent
        sizes = (work.concurrency, work.batch_size)
        return Settings(model, *sizes, self.engine_kwargs, self.preparer.sampling, predictor=self.predictor, **shared)

    def finisher(self, names: Names, with_ray_columns: bool = False) -> Callable[[Item], Item]:
        if self.is_batch_file:
            return finish_line
        return Finisher(names, self.work.task, self.postprocess, self.parsed, with_ray_columns)


def make_recipe(work: Work, seed: int | None = None) -> Recipe:
    _refuse_what_does_not_apply(work)
    given = hooks.load_file(work.hooks) if work.hooks else {}
    for name in HOOK_FIELDS:
        if hook := getattr(work, name):
            if name in given:
                raise Refused(f"{name} is given twice: as a function, and in {work.hooks}.")
            given[name] = hook
    own = work.predictor
    code = {name: given.get(name) for name in HOOK_FIELDS}
    code["predictor"] = hooks.load_named(own, "Predictor") if isinstance(own, str) else own
    preprocess, postprocess, predictor = (None if each is None else Shipped(name, each) for name, each in code.items())
    schema = work.output_schema or given.get("output_schema")
    if schema and not ("postprocess" in given or predictor):
        raise Refused("output_schema describes the rows of postprocess, and the job has no postprocess.")
    declared = declared_schema(schema) if schema else None

    engine_kwargs = dict(work.engine_kwargs)
    revision = _one_of(work.revision, engine_kwargs.pop("revision", None), "revision")
    if size := _one_of(work.tensor_parallel_size, engine_kwargs.get("tensor_parallel_size"), "tensor_parallel_size"):
        engine_kwargs["tensor_parallel_size"] = size
    defaults = sampling.for_the_job(sampling.normalise, _defaults(work))
    switches = dict(work.chat_template_kwargs)
    if tools := work.tools or switches.pop("tools", None):
        switches["tools"] = sampling.for_the_job(tool_calls.checked, tools)
    preparer = Preparer(
        preprocess,
        None if work.prompt is None else Template(work.prompt),
        work.system,
        defaults,
        switches,
        seed,
        work.task,
        work.image_column,
        gives_rows=bool(predictor),
    )

    limit = {"max_tokens": sampling.DEFAULT_MAX_TOKENS} if work.task == "generate" else {}
    settings = {
        **{name: getattr(work, name) for name in ("task", "prompt", "system", "pooling", "image_column")},
        "seed": seed,
        "chat_template_kwargs": switches,
        "output_schema": declared and [f"{each.name}: {'json' if is_json(each) else each.type}" for each in declared],
        **{f"sampling {name}": value for name, value in (limit | defaults).items()},
    } | without_nulls({"quoting": getattr(work, "quoting", None)})
    json_schema = defaults.get("structured_outputs", {}).get("json")
    parsed = parsed_field(json_schema) if json_schema else None
    identity = Fingerprint(settings, code, engine_kwargs)
    # Rows that are tried again have all failed before, so their failing says nothing of the code.
    limits = (work.row_timeout, getattr(work, "max_error_rate", None) == 1 or getattr(work, "retry_failed", False))
    guards = Guard("preprocess", preprocess, *limits), Guard("postprocess", postprocess, *limits)
    return Recipe(work, preparer, postprocess, predictor, declared, parsed, revision, engine_kwargs, identity, *guards)


def with_preparer(recipe: Recipe, **changes: Any) -> Recipe:
    return dataclasses.replace(recipe, preparer=dataclasses.replace(recipe.preparer, **changes))


def _defaults(work: Work) -> Any:
    constraint = (
        {"json": work.json_schema} if work.json_schema is not None else work.choices and {"choice": work.choices}
    )
    named = {name: getattr(work, name) for name in ("max_tokens", "temperature", "input_type")}
    named |= {"structured_outputs": constraint, "truncate": work.truncate or None}
    general = sampling.for_the_job(sampling.normalise, work.sampling_params)
    return general | without_nulls(named)


def _refuse_what_does_not_apply(work: Work) -> None:
    given = [name for name, value in work if value != type(work).model_fields[name].default]
    if work.json_schema is not None and work.choices:
        raise Refused("An answer follows either json_schema or choices. Give only one of them.")
    for name in given:
        if work.predictor and name in (*_TASKS_OF_A_FIELD, "prompt", "engine", "endpoint", "tensor_parallel_size"):
            if name != "image_column":
                raise Refused(f"{name} cannot be honoured with a predictor, which gets whole rows.")
        elif work.task not in _TASKS_OF_A_FIELD.get(name, (work.task,)):
            raise Refused(f"{name} cannot be honoured with the task {work.task}.")
        if work.endpoint and name in ("engine", "revision", "pooling", "gpus_per_replica"):
            raise Refused(f"--{name.replace('_', '-')} cannot be honoured with --endpoint: the server decides that.")
    if work.endpoint and work.task == "classify":
        raise Refused("The task classify cannot be honoured with --endpoint. For a chat model, use --choices.")


def _one_of(field: Any, in_engine_kwargs: Any, name: str) -> Any:
    if None not in (field, in_engine_kwargs) and field != in_engine_kwargs:
        raise Refused(f"{name} is {field}, but {in_engine_kwargs} in engine_kwargs. Give it once.")
    return in_engine_kwargs if field is None else field
