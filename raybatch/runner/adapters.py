"""A run's adapters: which it has at its start, and whether they are still the same at a resume."""

import logging
from contextlib import suppress

from raybatch.errors import Refused, RowError, refusing
from raybatch.inputs import source as inputs
from raybatch.job.fields import Job
from raybatch.models import Model
from raybatch.models.adapters import Finder
from raybatch.output.records import AdapterRecord, RunRecord
from raybatch.pipeline.recipe import Recipe

log = logging.getLogger(__name__)

MAX_ADAPTERS = 1000
_JOB_ADAPTER_KEY = ""  # a job's own adapter is not stored under its path, which may change


def of_the_rows(recipe: Recipe, model: Model, source: inputs.Source) -> dict[str, Model]:
    """Return the adapters that the rows name, by reading the whole input. A bad one is left out, to fail its rows."""
    if not recipe.job.lora_column or recipe.job.endpoint:
        return {}
    names: dict[str | None, None] = {}
    for item in inputs.rows_of(source):
        with suppress(RowError):
            names[recipe.task.adapter_of(item.row) or None] = None
        if len(names) - (None in names) > MAX_ADAPTERS:
            raise Refused(
                f"The column {recipe.job.lora_column} names more than the limit of {MAX_ADAPTERS:,} adapters."
            )
    finder = Finder(model, recipe.task.input_folder)
    found = {}
    problems = []
    for name in filter(None, names):
        with refusing(f"Cannot read the adapter {name:.300}"):
            try:
                found[name] = finder.find(name)
            except Refused as error:
                problems.append(error)
    if problems:
        log.warning("The rows of %d adapter(s) will fail. %s", len(problems), problems[0])
    return found


def records_of(adapters: dict[str, Model], job: Job) -> dict[str, AdapterRecord]:
    """Return the adapters as a run's record stores them."""
    return {
        _JOB_ADAPTER_KEY if job.lora else name: AdapterRecord(commit=each.commit, digest=each.digest)
        for name, each in adapters.items()
    }


def as_recorded(run: RunRecord, recipe: Recipe, model: Model) -> dict[str, Model]:
    """Return a stored run's adapters. One from the hub stays at the commit at which the run began."""
    if recipe.job.lora:
        return recipe.adapter_of_the_job(model, run.adapters[_JOB_ADAPTER_KEY].commit)
    finder = Finder(model, recipe.task.input_folder)
    with refusing("Cannot read an adapter"):
        return {name: finder.find(name, each.commit) for name, each in run.adapters.items()}


def changes(run: RunRecord, recipe: Recipe) -> list[str]:
    """Return how the job's adapters differ from the run's."""
    lora = recipe.job.lora
    was = run.job.get("lora")
    own = run.adapters.get(_JOB_ADAPTER_KEY)
    if bool(own) != bool(lora) or (own and own.commit and lora != was):
        return [f"the lora was {was or 'not set'} and is now {lora or 'not set'}"]
    if not run.adapters:
        return []
    now = records_of(as_recorded(run, recipe, recipe.resolve_model(run.model.commit)), recipe.job)
    return [f"the adapter {name or lora} changed" for name, each in run.adapters.items() if now[name] != each][:3]
