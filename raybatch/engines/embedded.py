"""The embedded engine: transformers in the replica's own process, with nothing to set up."""

import asyncio
import threading
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any

from raybatch import cluster
from raybatch.engines import options, sampling
from raybatch.engines.contract import EngineSpec, Settings, cores_for_one_of
from raybatch.engines.prompts import Prompts
from raybatch.errors import Refused, RowError
from raybatch.extras import require
from raybatch.records import Request, Result, Row

if TYPE_CHECKING:
    from raybatch.engines.decoding import Sequence

_DTYPES = {"auto": "auto", "half": "float16", "float": "float32"} | {
    name: name for name in ("float16", "bfloat16", "float32")
}
_ENGINE_KWARGS = ("dtype", "max_model_len", "trust_remote_code", "device", "attn_implementation")
_SAMPLING = (
    *("max_tokens", "min_tokens", "n", "seed", "logprobs", "stop", "stop_token_ids", "ignore_eos"),
    *("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("skip_special_tokens", "include_stop_str_in_output"),
)
_MAX_PADDED_PROMPT_TOKENS = 16_384  # of one batch, which bounds the memory of its first step


def specify(settings: Settings) -> EngineSpec:
    require("embedded", "torch", "transformers")
    chosen = options.take("transformers", settings.engine_kwargs, _ENGINE_KWARGS)
    sampling.for_the_job(_check_sampling, settings.sampling)
    if str(chosen.get("dtype", "auto")) not in _DTYPES:
        raise Refused(f"The transformers engine cannot honour dtype '{chosen['dtype']}'. Use one of {list(_DTYPES)}.")
    if chosen.get("device", "cpu") not in ("cpu", "cuda", "mps"):
        raise Refused("The transformers engine's device must be cpu, cuda or mps.")
    config = settings.model.config
    if config.get("is_encoder_decoder"):
        raise Refused(f"{settings.model.source} is an encoder-decoder model; only decoder models can generate here.")
    limit, asked = settings.model.context, chosen.get("max_model_len")
    if asked is not None and not (isinstance(asked, int) and 1 < asked <= (limit or asked)):
        raise Refused(f"max_model_len must be a whole number, at most the model's own {limit}; it is {asked!r}.")
    gpus = int(chosen["device"] == "cuda" if "device" in chosen else cluster.gpu_count() > 0)
    placement = {name: settings.ray_config.get(name) for name in ("runtime_env", "accelerator_type")}
    actor_options = {"num_cpus": 0, "num_gpus": gpus, "runtime_env": placement["runtime_env"]}
    if gpus:
        actor_options["accelerator_type"] = placement["accelerator_type"]
    start = partial(EmbeddedEngine, settings, chosen)
    return EngineSpec("transformers", start, cluster.Demand(settings.replicas, gpus), actor_options)


def _check_sampling(params: Row) -> None:
    sampling.check_names("transformers", params, _SAMPLING)
    tokens = params.get("stop_token_ids", [])
    if not (isinstance(tokens, list) and all(isinstance(token, int) for token in tokens)):
        raise RowError(f"stop_token_ids must be a list of whole numbers, not {tokens!r}.")
    if params.get("n", 1) > 1 and params.get("temperature") == 0:
        raise RowError("n must be 1 when temperature is 0: greedy answers would all be the same.")


class EmbeddedEngine:
    """Requests wait in a list, from which one thread takes batches of similar length."""

    def __init__(self, settings: Settings, chosen: dict[str, Any]) -> None:
        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer

        device = chosen.get("device") or ("cuda" if torch.cuda.is_available() else "cpu")
        dtype = _DTYPES[chosen.get("dtype", "auto")]
        if device == "cpu":
            dtype = "float32" if dtype == "auto" else dtype
            torch.set_num_threads(cores_for_one_of(settings.replicas))
        source = settings.model.local_source()
        common = {"revision": settings.model.commit, "trust_remote_code": bool(chosen.get("trust_remote_code"))}
        tokenizer = AutoTokenizer.from_pretrained(source, **common)
        model: Any = AutoModelForCausalLM.from_pretrained(
            source, dtype=dtype, attn_implementation=chosen.get("attn_implementation"), **common
        )
        self._model = model.to(device).eval()
        context = chosen.get("max_model_len") or settings.model.context or 2048
        self._prompts = Prompts(tokenizer, context, settings.chat_template)
        ends = model.generation_config.eos_token_id
        self._end_tokens = {*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id} - {None}
        self._batch_size = settings.batch_size
        self.capacity = 8 * settings.batch_size
        self._waiting: list[Sequence] = []
        self._changed = threading.Condition()
        self._closed = False
        threading.Thread(target=self._serve, daemon=True).start()

    async def generate(self, request: Request) -> Result:
        from raybatch.engines.decoding import Sequence

        params = request.sampling
        _check_sampling(params)
        ids = self._prompts.encode(request)
        sequences = [
            Sequence(ids, params, index, self._prompts, self._end_tokens, Future())
            for index in range(params.get("n", 1))
        ]
        with self._changed:
            self._waiting += sequences
            self._changed.notify()
        answers = await asyncio.gather(*(asyncio.wrap_future(each.answer) for each in sequences))
        return Result(answers, len(ids), sum(len(each.generated) for each in sequences))

    async def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()

    def _serve(self) -> None:
        from raybatch.engines.decoding import decode

        while batch := self._next_batch():
            try:
                decode(self._model, batch)
            except Exception as error:
                for sequence in batch:
                    if not sequence.answer.done():
                        sequence.answer.set_exception(error)

    def _next_batch(self) -> "list[Sequence]":
        """The oldest request, so that none starves, and those nearest to it in length."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._closed)
            while len(self._waiting) < self.capacity and self._changed.wait(0.02):
                pass  # more requests are still arriving
            if self._closed:
                return []
            length = len(self._waiting[0].prompt)
            batch: list[Sequence] = []
            longest = 0
            for sequence in sorted(self._waiting, key=lambda each: abs(len(each.prompt) - length)):
                longest = max(longest, len(sequence.prompt))
                if batch and (len(batch) == self._batch_size or longest * (len(batch) + 1) > _MAX_PADDED_PROMPT_TOKENS):
                    break
                batch.append(sequence)
            self._waiting = [sequence for sequence in self._waiting if sequence not in batch]
        for sequence in batch:
            sequence.answer.set_running_or_notify_cancel()
        return batch
