"""A run's adapters as its record stores them, and whether they are still the same at a resume."""

from raybatch.errors import refusing
from raybatch.job.fields import Job
from raybatch.models import Model
from raybatch.models.adapters import Finder
from raybatch.output.records import AdapterRecord, RunRecord
from raybatch.pipeline.recipe import Recipe

_JOB_ADAPTER_KEY = ""  # a job's own adapter is not stored under its path, which may change


def adapter_records(adapters: dict[str, Model], job: Job) -> dict[str, AdapterRecord]:
    """Return the adapters as a run's record stores them."""
    return {
        _JOB_ADAPTER_KEY if job.lora else name: AdapterRecord(commit=each.commit, digest=each.digest)
        for name, each in adapters.items()
    }


def recorded_adapters(run: RunRecord, recipe: Recipe, model: Model) -> dict[str, Model]:
    """Return a stored run's adapters. One from the hub stays at the commit at which the run began."""
    if recipe.job.lora:
        return recipe.adapter_of_the_job(model, run.adapters[_JOB_ADAPTER_KEY].commit)
    finder = Finder(model, recipe.task.input_folder)
    with refusing("Cannot read an adapter"):
        return {name: finder.find(name, each.commit) for name, each in run.adapters.items()}


def adapter_differences(run: RunRecord, recipe: Recipe) -> list[str]:
    """Return how the job's adapters differ from the run's."""
    lora = recipe.job.lora
    was = run.job.get("lora")
    own = run.adapters.get(_JOB_ADAPTER_KEY)
    if bool(own) != bool(lora) or (own and own.commit and lora != was):
        return [f"the lora was {was or 'not set'} and is now {lora or 'not set'}"]
    if not run.adapters:
        return []
    now = adapter_records(recorded_adapters(run, recipe, recipe.resolve_model(run.model.commit)), recipe.job)
    return [f"the adapter {name or lora} changed" for name, each in run.adapters.items() if now[name] != each][:3]
