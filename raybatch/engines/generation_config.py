"""The sampling settings in a model's generation_config.json, which hold where a request sets none.

As in vLLM, the engine setting `generation_config: vllm` ignores the file, and `override_generation_config` amends it.
"""

from raybatch.datatypes import Request, Row, without_nulls
from raybatch.engines.contract import EngineSettings
from raybatch.errors import Refused, RowError
from raybatch.models.weights import optional_json
from raybatch.request import sampling, scores, tool_calls

ENGINE_SETTINGS = ("generation_config", "override_generation_config")
# transformers' name for each, and vLLM's.
_APPLIED = {name: name for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")}
_APPLIED |= {"min_new_tokens": "min_tokens", "stop_strings": "stop"}
_OFF_AT_ONE = ("num_beams", "typical_p", "guidance_scale")
_OFF_WHEN_EMPTY = (
    *("no_repeat_ngram_size", "min_length", "epsilon_cutoff", "eta_cutoff", "top_h", "penalty_alpha"),
    *("begin_suppress_tokens", "sequence_bias", "forced_bos_token_id", "exponential_decay_length_penalty"),
    "watermarking_config",
)
_READ = (*_APPLIED, *_OFF_AT_ONE, *_OFF_WHEN_EMPTY, "do_sample", "suppress_tokens", "bad_words_ids")


def _config(settings: EngineSettings) -> Row:
    """Return the model's generation config, with the job's overrides applied."""
    given = settings.job.engine_settings
    model = settings.model
    if settings.task.is_legacy:
        return {}
    if (source := given.get("generation_config", "auto")) not in ("auto", "vllm"):
        raise Refused("generation_config must be auto, for the model's own, or vllm, for none.")
    if not isinstance(overrides := given.get("override_generation_config") or {}, dict):
        raise Refused("override_generation_config must be a mapping.")
    for name in without_nulls(overrides).keys() - _READ:
        raise Refused(f"'{name}' in override_generation_config cannot be honoured. Give it in --sampling-params.")
    own = optional_json(model, "generation_config.json") if source == "auto" else {}
    return without_nulls(own | overrides)


def check_supported(settings: EngineSettings) -> None:
    """Refuse a model whose file asks for a way of decoding that the engines do not have."""
    config = {} if settings.job.scores else _config(settings)
    unknown = [name for name in _OFF_AT_ONE if config.get(name, 1) != 1]
    unknown += [name for name in _OFF_WHEN_EMPTY if config.get(name)]
    unknown += ["bad_words_ids"] if any(len(word) > 1 for word in config.get("bad_words_ids", ())) else []
    if unknown:
        raise Refused(
            f"{unknown[0]} in the generation_config.json of {settings.model.source} cannot be honoured. "
            f"""To go without it, give --engine-kwargs '{{"override_generation_config": {{"{unknown[0]}": null}}}}'."""
        )
    GenerationDefaults(settings)


class GenerationDefaults:
    """The sampling defaults from a model's generation_config.json. It is false if there are none."""

    def __init__(self, settings: EngineSettings) -> None:
        config = _config(settings)
        self._is_greedy = config.get("do_sample") is False
        try:
            self._params = sampling.normalise({own: config[name] for name, own in _APPLIED.items() if name in config})
        except RowError as error:
            raise Refused(f"In the generation_config.json of {settings.model.source}, {error}") from None
        words = config.get("bad_words_ids", ())
        banned = [*config.get("suppress_tokens", ()), *(word[0] for word in words if len(word) == 1)]
        self._bias = dict.fromkeys(banned, -100.0)

    def __bool__(self) -> bool:
        return bool(self._params or self._is_greedy or self._bias)

    def applied_to(self, request: Request) -> Row:
        """Return the settings for the sampler: a request's, and the model's where it has none."""
        params = tool_calls.sampling_for(request)
        if not self or request.is_legacy or scores.SETTING in params:
            return params
        made = self._params | (sampling.greedy_unless_sampled(params) if self._is_greedy else params)
        if "min_tokens" in made and "min_tokens" not in params:
            made["min_tokens"] = min(made["min_tokens"], made["max_tokens"])
        if self._bias:
            made["logit_bias"] = self._bias | params.get("logit_bias", {})
        return made
