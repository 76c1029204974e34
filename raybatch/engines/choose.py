"""Chooses a job's engine, and checks that its replicas fit the cluster."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

import ray

from raybatch import registry
from raybatch.engines import generation_config, no_model
from raybatch.engines.contract import EngineSettings, EngineSpec
from raybatch.errors import Refused
from raybatch.job.fields import NO_MODEL
from raybatch.job.resources import GpuDemand
from raybatch.models import ResolvedModel, chat_templates
from raybatch.models.chat_templates import shows_every_message
from raybatch.models.weights import optional_file
from raybatch.runtime import cluster, packages

log = logging.getLogger(__name__)

_held: list[tuple[str, float]] = []  # by this process's sessions: a model, and its GPUs


def choose(settings: EngineSettings, checks_room: bool = True) -> EngineSpec:
    """Return the spec of the job's engine, after checking the settings against it and the cluster."""
    job = settings.job
    if job.model == NO_MODEL:
        return no_model.engine_spec(settings)
    kind = settings.task.model_kind
    engines = {name: import_module(module) for name, module in (registry.ENGINES | registry.ENGINES_OF_FIELDS).items()}
    capable = [name for name in registry.ENGINES if kind in engines[name].MODELS]
    name = next((field for field in registry.ENGINES_OF_FIELDS if getattr(job, field)), job.engine)
    if name == "auto":
        name = next((each for each in capable if engines[each].suits(settings)), next(iter(registry.ENGINES)))
    try:
        specify = engines[name].MODELS[kind]
    except KeyError:
        advice = f" Use --engine {capable[0]}." if capable else ""
        raise Refused(f"The {name} engine cannot honour the task {job.task}.{advice}") from None
    packages.warn_if_untested("Ray", ray.__version__)
    spec: EngineSpec = specify(settings)
    if kind == "generator" and name in registry.ENGINES and not settings.task.is_legacy:
        _refuse_a_dropped_system(settings)
        generation_config.check_supported(settings)
    if not checks_room:
        return spec
    check_room(spec.demand)
    where = f"{spec.demand.gpus_each:g} GPU(s) each" if spec.demand.gpus_each else "no GPU"
    count = f"{job.concurrency} to {job.max_replicas}" if job.max_replicas > job.concurrency else job.concurrency
    log.info("Engine: %s, %s replica(s), %s.", spec.name, count, where)
    return spec


def _refuse_a_dropped_system(settings: EngineSettings) -> None:
    """Refuse a system prompt that the chat template would drop, before a model loads.

    The engine checks each row's messages too.
    """
    job = settings.job
    model = settings.model
    may_be_raw = job.preprocess or job.hooks or not settings.task.as_chat
    if not job.system or may_be_raw or model.reads_images or "tokenizer" in job.engine_settings:
        return
    if model.may_be_mistral and any(optional_file(model, name) for name in ("params.json", "tekken.json")):
        return  # Mistral's own tokenizer takes the place of the template
    template = settings.chat_template or chat_templates.template_of(model)
    switches = settings.task.template_kwargs
    without, with_it = (shows_every_message(template, roles, switches) for roles in (["user"], ["system", "user"]))
    if without and with_it is False:
        raise Refused(
            f"system cannot be honoured: the chat template of {model.source} has no place for a system message. "
            "Put that text into the prompt."
        )


@contextmanager
def holding_gpus(model: ResolvedModel, demand: GpuDemand) -> Iterator[None]:
    """Record that a session holds these GPUs, so that a job that would wait for them for ever is refused."""
    _held.append(entry := (model.source, demand.replicas * demand.gpus_each))
    try:
        yield
    finally:
        _held.remove(entry)


def check_room(demand: GpuDemand) -> None:
    """Refuse replicas that a fixed cluster can never hold, and say what a growing one must add."""
    if not demand.gpus_each:
        return
    per_node = cluster.gpus_per_node()
    held = sum(gpus for _, gpus in _held)
    if held and sum(per_node) - held < demand.gpus_each and not cluster.can_grow():
        raise Refused(f"The cluster's GPUs are held by your session on {_held[0][0]}. Use it, or close it first.")
    if demand.replicas_on(per_node) >= demand.replicas:
        return
    needed = demand.replicas * demand.gpus_each
    shortage = (
        f"The job needs {needed:g} GPU(s), {demand.replicas} replica(s) x {demand.gpus_each:g} each, "
        f"and the cluster has {sum(per_node):g}"
    )
    if needed <= sum(per_node):
        shortage += f", at most {max(per_node):g} on a node, while a replica's GPUs must share a node"
    if not cluster.can_grow():
        raise Refused(f"{shortage}. Lower concurrency or tensor_parallel_size, or add GPUs.")
    on_cpus = "" if any(per_node) else " To run on CPUs instead, give --gpus-per-replica 0."
    log.warning("%s. Waiting for the autoscaler, or for pods that are starting, to add them.%s", shortage, on_cpus)
