"""The embedded engine: transformers in the replica's own process, with nothing to set up."""

import dataclasses
import importlib
from functools import partial

from raybatch.engines import embedding
from raybatch.engines.contract import Engine, EngineSpec, Settings
from raybatch.errors import Refused, RowError
from raybatch.job import engine_options
from raybatch.records import Row
from raybatch.request import constraints, sampling, tool_calls
from raybatch.runtime import cluster
from raybatch.runtime.extras import require

_DTYPES = ("auto", "float16", "bfloat16", "float32")
_ENGINE_KWARGS = ("dtype", "max_model_len", "trust_remote_code", "device", "attn_implementation")
_SAMPLING = (
    *("max_tokens", "min_tokens", "n", "seed", "logprobs", "stop", "stop_token_ids", "ignore_eos", "logit_bias"),
    *("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("skip_special_tokens", "include_stop_str_in_output", "structured_outputs", *tool_calls.SETTINGS),
)
_CLASSES = {"generate": "generator.Generator", "embed": "encoders.Embedder", "classify": "encoders.Classifier"}


def specify(settings: Settings) -> EngineSpec:
    require("embedded", "torch", "transformers", *["sentence_transformers"] * (settings.task == "embed"))
    chosen = engine_options.take("transformers", settings.engine_kwargs, _ENGINE_KWARGS)
    _check_task(settings)
    if engine_options.dtype_in(chosen) not in _DTYPES:
        raise Refused(f"The transformers engine cannot honour dtype '{chosen['dtype']}'. Use one of {list(_DTYPES)}.")
    if chosen.get("device", "cpu") not in ("cpu", "cuda", "mps"):
        raise Refused("The transformers engine's device must be cpu, cuda or mps.")
    limit, asked = settings.model.context, chosen.get("max_model_len")
    if asked is not None and not (isinstance(asked, int) and 1 < asked <= (limit or asked)):
        raise Refused(f"max_model_len must be a whole number, at most the model's own {limit}; it is {asked!r}.")
    gpus = settings.gpus_per_replica
    if gpus is None:
        gpus = int(chosen["device"] == "cuda" if "device" in chosen else cluster.gpu_count() > 0)
    if gpus > 1:
        raise Refused(
            "The transformers engine cannot honour gpus_per_replica above 1: it keeps a replica on one device."
        )
    actor_options = {"num_cpus": 0, "num_gpus": gpus, "runtime_env": settings.ray_config.get("runtime_env")}
    if gpus:
        actor_options["accelerator_type"] = settings.ray_config.get("accelerator_type")
    usage = embedding.usage_of(settings.model, settings.pooling) if settings.task == "embed" else embedding.Usage()
    start = partial(_start, dataclasses.replace(settings, engine_kwargs=chosen), usage)
    return EngineSpec("transformers", start, cluster.Demand(settings.replicas, gpus), actor_options, usage.size)


def _check_task(settings: Settings) -> None:
    model = settings.model
    is_classifier = model.is_a("ForSequenceClassification", "ForImageClassification")
    if settings.task == "classify" and not is_classifier:
        raise Refused(f"{model.source} is not a text or image classifier. For a chat model, use --choices instead.")
    if settings.task == "generate":
        sampling.for_the_job(check_sampling, settings.sampling)
        if model.config.get("is_encoder_decoder"):
            raise Refused(f"{model.source} is an encoder-decoder model; only decoder models can generate here.")
        if is_classifier or model.is_a("BertModel", "MPNetModel", "RobertaModel", "ForMaskedLM"):
            raise Refused(
                f"{model.source} cannot generate text. Give --task {'classify' if is_classifier else 'embed'}."
            )


def check_sampling(params: Row) -> None:
    sampling.check_names("transformers", params, _SAMPLING)
    tokens = params.get("stop_token_ids", [])
    if not (isinstance(tokens, list) and all(isinstance(token, int) for token in tokens)):
        raise RowError(f"stop_token_ids must be a list of whole numbers, not {tokens!r}.")
    if params.get("n", 1) > 1 and params.get("temperature") == 0:
        raise RowError("n must be 1 when temperature is 0: greedy answers would all be the same.")
    if "structured_outputs" in params:
        constraints.grammar(params["structured_outputs"])


def _start(settings: Settings, usage: embedding.Usage) -> Engine:
    """Only a replica imports these modules, and with them torch."""
    module, _, name = _CLASSES[settings.task].partition(".")
    kind = getattr(importlib.import_module(f"{__name__}.{module}"), name)
    engine: Engine = kind(settings, usage) if settings.task == "embed" else kind(settings)
    return engine
