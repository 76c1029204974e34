"""The embedded engine: transformers in the replica's own process, with nothing to set up."""

import dataclasses
from functools import partial
from pkgutil import resolve_name

from raybatch.engines import model_defaults
from raybatch.engines.contract import Engine, EngineSpec, Settings
from raybatch.engines.prompts import NOT_FOR_THE_SAMPLER
from raybatch.errors import Refused, RowError
from raybatch.job import resources
from raybatch.job.resources import demand_of
from raybatch.models import parsers, scoring
from raybatch.models.embedding import embedding_config
from raybatch.records import Row
from raybatch.request import constraints, sampling, tool_calls
from raybatch.runtime import cluster
from raybatch.runtime.extras import require

_DTYPES = ("auto", "float16", "bfloat16", "float32")
_ENGINE_KWARGS = (
    *("dtype", "max_model_len", "trust_remote_code", "device", "attn_implementation"),
    *model_defaults.ENGINE_SETTINGS,
)
_SAMPLING = (
    *("max_tokens", "min_tokens", "n", "seed", "logprobs", "stop", "stop_token_ids", "ignore_eos", "logit_bias"),
    *("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("skip_special_tokens", "include_stop_str_in_output", "structured_outputs", *NOT_FOR_THE_SAMPLER),
)


def suits(settings: Settings) -> bool:
    """True for any job, since --engine auto falls back to this engine."""
    return True


def _generator(settings: Settings) -> EngineSpec:
    """Check that the model can generate under these settings, and return the replica's spec."""
    spec = _engine_spec(settings, "generator:Generator")
    model = settings.model
    sampling.for_the_job(check_sampling, settings.task.sampling)
    if model.config.get("is_encoder_decoder"):
        raise Refused(f"{model.source} is an encoder-decoder model; only decoder models can generate here.")
    if model.is_a(scoring.TEXT_CLASSIFIER, scoring.IMAGE_CLASSIFIER):
        raise Refused(f"{model.source} cannot generate text. Give --task classify.")
    if model.is_a("BertModel", "MPNetModel", "RobertaModel", "ForMaskedLM"):
        raise Refused(f"{model.source} cannot generate text. Give --task embed.")
    job = settings.job
    known = {"reasoning_parser": parsers.WITH_KNOWN_MARKS, "tool_parser": tool_calls.PLAIN_PARSERS}
    for name, choices in known.items():
        if (given := getattr(job, name)) not in (None, parsers.OFF, *choices):
            raise Refused(f"The transformers engine cannot honour the {name} '{given}'. It has {', '.join(choices)}.")
    if job.lora or job.lora_column:
        require("embedded", "peft")
    return spec


def _embedder(settings: Settings) -> EngineSpec:
    require("embedded", "torch", "transformers", "sentence_transformers")
    config = embedding_config(settings.model, settings.job.pooling)
    size = config.as_read(settings.task.is_legacy).size
    return dataclasses.replace(_engine_spec(settings, "encoders:Embedder", config), embedding_size=size)


def _classifier(settings: Settings) -> EngineSpec:
    scoring.check_classifier(settings.model)
    return _engine_spec(settings, "encoders:Classifier")


def _reranker(settings: Settings) -> EngineSpec:
    require("embedded", "torch", "transformers", "sentence_transformers")
    scoring.check_reranker(settings.model)
    return _engine_spec(settings, "encoders:Reranker")


MODELS = {"generator": _generator, "embedder": _embedder, "classifier": _classifier, "reranker": _reranker}


def _engine_spec(settings: Settings, target: str, *arguments: object) -> EngineSpec:
    """Check the job's settings, and return the spec of a replica that runs the class at `target`."""
    job = settings.job
    for name in ("tensor_parallel_size", "pipeline_parallel_size"):
        # Under auto, a job written for a cluster also runs on a laptop.
        if job.engine != "auto" and job.engine_settings.get(name, 1) != 1:
            raise Refused(f"The transformers engine cannot honour {name}: it keeps a replica on one device.")
    require("embedded", "torch", "transformers")
    chosen = resources.take("transformers", job.engine_settings, _ENGINE_KWARGS)
    if resources.dtype_in(chosen) not in _DTYPES:
        raise Refused(f"The transformers engine cannot honour dtype '{chosen['dtype']}'. Use one of {list(_DTYPES)}.")
    if chosen.get("device", "cpu") not in ("cpu", "cuda", "mps"):
        raise Refused("The transformers engine's device must be cpu, cuda or mps.")
    limit = settings.model.context
    asked = chosen.get("max_model_len")
    if asked is not None and not (isinstance(asked, int) and 1 < asked <= (limit or asked)):
        raise Refused(f"max_model_len must be a whole number, at most the model's own {limit}; it is {asked!r}.")
    if "device" in chosen or job.gpus_per_replica is not None:
        has_gpus = chosen.get("device") == "cuda"
    else:
        has_gpus = cluster.expects_gpus(is_meant_for_them=resources.parallel_sizes(job.engine_settings) != (1, 1, 1))
    demand = demand_of(job, chosen, has_gpus)
    if demand.gpus_each > 1:
        raise Refused(
            "The transformers engine cannot honour gpus_per_replica above 1: it keeps a replica on one device."
        )
    options = {"runtime_env": settings.ray_config.get("runtime_env")}
    if demand.gpus_each:
        options["accelerator_type"] = settings.ray_config.get("accelerator_type")
    return EngineSpec("transformers", partial(_start, target, settings, *arguments), demand, options)


def check_sampling(params: Row) -> None:
    """Raise RowError for a sampling setting that this engine does not take."""
    sampling.check_names("transformers", params, _SAMPLING)
    tokens = params.get("stop_token_ids", [])
    if not (isinstance(tokens, list) and all(isinstance(token, int) for token in tokens)):
        raise RowError(f"stop_token_ids must be a list of whole numbers, not {tokens!r}.")
    if params.get("n", 1) > 1 and params.get("temperature") == 0:
        raise RowError("n must be 1 when temperature is 0: greedy answers would all be the same.")
    if "structured_outputs" in params:
        constraints.grammar(params["structured_outputs"])


def _start(target: str, *arguments: object) -> Engine:
    """Import an engine's class, and start it. Only a replica imports these modules, and with them torch."""
    engine: Engine = resolve_name(f"{__name__}.{target}")(*arguments)
    return engine
