"""The embedded engine's token loop: sampling a sequence, stepping a batch, and scoring choices."""

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn.functional import pad
from transformers import DynamicLayer

from raybatch.datatypes import Answer, Row
from raybatch.engines.embedded.loading import MultiLoraModel
from raybatch.engines.micro_batching import QueuedRequest
from raybatch.engines.tokenization import ChoiceTokens, PromptTokenizer
from raybatch.errors import RowError, describe
from raybatch.request import sampling, scores
from raybatch.request.reasoning import TAIL_TOKENS

_GREEDY_BELOW = 1e-5


class Sequence(QueuedRequest):
    """One answer in the making: it picks each next token, and ends. Its settings mean what they mean in vLLM."""

    def __init__(
        self,
        prompt: list[int],
        params: Row,
        index: int,
        prompts: PromptTokenizer,
        ends: set[int],
        is_legacy: bool = False,
    ) -> None:
        super().__init__(len(prompt))
        self.prompt = prompt
        self.image_inputs: Row = {}
        self.matcher: Any = None  # llguidance's, for a constrained answer
        self._waiting_matcher: tuple[str, Any] | None = None  # with the text that ends the reasoning
        self.adapter = ""
        self.vocabulary: Any = None  # llguidance's, which knows the bytes of a token that splits a character
        self.on_text: Callable[[str, bool], object] | None = None
        self._streamed_characters = 0  # characters that on_text has had
        self.generated: list[int] = []
        self._params = params
        self._decode = prompts.make_decoder(prompt, params, is_legacy)
        if "logprobs" in params:
            self._decode_with_special_tokens = prompts.make_decoder(prompt, {"skip_special_tokens": False}, is_legacy)
        self._max_tokens = min(params["max_tokens"], prompts.context - len(prompt))
        self._end_tokens = set(params.get("stop_token_ids", ())) | (set() if params.get("ignore_eos") else ends)
        self._stop_strings = sampling.stop_strings(params)
        self._logprobs: list[Row] | None = [] if "logprobs" in params else None
        self._random = torch.Generator()
        if "seed" in params:
            self._random.manual_seed((params["seed"] + index) % 2**64)
        else:
            self._random.seed()

    def constrain(self, matcher: Any, after: str | None) -> None:
        """Constrain the answer with a matcher, at once or from where the text `after` has been generated."""
        self.matcher, self._waiting_matcher = (None, (after, matcher)) if after else (matcher, None)

    def step(self, logits: torch.Tensor) -> int | None:
        """Pick the next token. None once the answer is complete."""
        try:
            return None if self.outcome.cancelled() else self._step(logits)
        except Exception as error:  # the model has done its part, so the cause is in this row's settings
            self.resolve(RowError(f"No token can follow under this row's settings: {describe(error)}"))
            return None

    def _step(self, logits: torch.Tensor) -> int | None:
        """Sample the next token and return it, or resolve the answer and return None if it has ended."""
        if self.matcher:  # first, so that logprobs are among the tokens that the constraint allows
            kept = torch.frombuffer(bytearray(self.matcher.compute_logit_bias()), dtype=torch.uint8)
            logits = logits.masked_fill(kept[: len(logits)] == 0, -torch.inf)
        allowed = self._process_logits(logits)
        if allowed.max() == -torch.inf or (self.matcher and self.matcher.is_error()):
            raise RowError("its constraint allows none.")
        token = self._sample(allowed)
        self.generated.append(token)
        if self.matcher:
            self.matcher.consume_token(token)
        elif self._waiting_matcher and self._waiting_matcher[0] in self._decode(self.generated[-TAIL_TOKENS:]):
            self.matcher = self._waiting_matcher[1]
        if self._logprobs is not None:
            self._logprobs.append(self._logprob_entry(logits, token))
        text, reason = self._check_stop(token)
        if self.on_text:
            self._stream(self.on_text, text if reason else self._settled_text())
        if reason is None:
            return token
        self.resolve(Answer(text, reason, self.generated, self._logprobs))
        return None

    def _settled_text(self) -> str:
        """Return the text so far, without half a character or what may become a stop string."""
        text = self._decode(self.generated).rstrip("\ufffd")
        return text[: max(0, len(text) - max(map(len, self._stop_strings), default=0))]

    def _stream(self, on_text: Callable[[str, bool], object], text: str) -> None:
        if len(text) > self._streamed_characters:
            on_text(text[self._streamed_characters :], False)
            self._streamed_characters = len(text)

    def _check_stop(self, token: int) -> tuple[str, str | None]:
        keep_stop = self._params.get("include_stop_str_in_output")
        if token in self._end_tokens:
            return self._decode(self.generated if keep_stop else self.generated[:-1]), "stop"
        may_stop = self._stop_strings and len(self.generated) > self._params.get("min_tokens", 0)
        if may_stop and (text := sampling.cut_at_stop_string(self.generated, self._params, self._decode)) is not None:
            return text, "stop"
        if len(self.generated) >= self._max_tokens:
            return self._decode(self.generated), "length"
        return "", None

    def _process_logits(self, raw: torch.Tensor) -> torch.Tensor:
        """Return the logits with the penalties, min_tokens and logit_bias applied."""
        params = self._params
        logits = raw.clone()
        if (penalty := params.get("repetition_penalty", 1)) != 1:
            seen = torch.tensor(self.prompt + self.generated).unique()
            logits[seen] = torch.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
        if self.generated and (params.get("presence_penalty") or params.get("frequency_penalty")):
            seen, counts = torch.tensor(self.generated).unique(return_counts=True)
            logits[seen] -= params.get("presence_penalty", 0) + params.get("frequency_penalty", 0) * counts
        if len(self.generated) < params.get("min_tokens", 0):
            logits[[token for token in self._end_tokens if 0 <= token < len(logits)]] = -torch.inf
        for token, bias in params.get("logit_bias", {}).items():
            logits[token] += bias
        return logits

    def _sample(self, logits: torch.Tensor) -> int:
        """Sample a token under temperature, min_p, top_k and top_p."""
        params = self._params
        if params.get("temperature", 1) < _GREEDY_BELOW:
            return int(logits.argmax())
        probabilities = (logits / params.get("temperature", 1)).softmax(-1)
        if params.get("min_p"):
            probabilities[probabilities < params["min_p"] * probabilities.max()] = 0
        if 0 < params.get("top_k", 0) < len(probabilities):
            probabilities[probabilities < probabilities.topk(params["top_k"]).values[-1]] = 0
        if params.get("top_p", 1) < 1:
            ordered, order = (probabilities / probabilities.sum()).sort(descending=True)
            probabilities[order[ordered.cumsum(-1) - ordered >= params["top_p"]]] = 0
        return int(torch.multinomial(probabilities, 1, generator=self._random))

    def _logprob_entry(self, logits: torch.Tensor, token: int) -> Row:
        logprobs = logits.log_softmax(-1)

        def entry(token: int) -> Row:
            made = {"token": self._decode_with_special_tokens([token]), "logprob": float(logprobs[token])}
            if made["token"] and not self._decode([token]):  # and so no part of the answer
                return made | {"bytes": []}
            return made | {"bytes": list(self.vocabulary.decode_bytes([token]))} if self.vocabulary else made

        top = logprobs.topk(self._params["logprobs"]).indices.tolist()
        return entry(token) | {"top_logprobs": [entry(each) for each in top if logprobs[each] > -torch.inf]}


class ModelRunner:
    """A model's forward passes over rows that are padded on the left."""

    def __init__(self, model: Any, adapters: MultiLoraModel | None, has_images: bool) -> None:
        self._model = model
        self._adapters = adapters
        self._has_images = has_images
        # transformers is renaming this argument, and a model with its own code may have either name.
        self._cache_name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"

    def run(
        self, ids: torch.Tensor, mask: torch.Tensor, cache: Any, adapters: list[str], images: Row, kept: int = 1
    ) -> tuple[torch.Tensor, Any]:
        """Return the logits of the last `kept` tokens, and the cache."""
        inputs = {name: value.to(ids.device) for name, value in images.items()}
        inputs |= {"input_ids": ids, "attention_mask": mask, self._cache_name: cache}
        if not self._has_images:  # for which some models count positions in a way of their own
            inputs["position_ids"] = (mask.cumsum(-1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        forward = partial(self._adapters.forward, adapters) if self._adapters else self._model
        output = forward(**inputs, use_cache=True, logits_to_keep=kept)
        return output.logits[:, -kept:], getattr(output, self._cache_name)


def padded_prompts(prompts: list[list[int]], device: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the prompts' tokens, padded on the left, and their attention mask."""
    longest = max(map(len, prompts))
    ids = [[0] * (longest - len(each)) + each for each in prompts]
    mask = [[0] * (longest - len(each)) + [1] * len(each) for each in prompts]
    return torch.tensor(ids, device=device), torch.tensor(mask, device=device)


def is_plain(cache: Any) -> bool:
    """True if a KV cache holds just each token's keys and values, and so can be padded, cut and joined."""
    return all(type(layer) is DynamicLayer for layer in getattr(cache, "layers", [None]))


class RunningBatch:
    """Sequences that share each step of the model. Unlike in generate(), they join and leave one by one.

    Making one prefills the prompts, and picks each first token.
    """

    def __init__(self, model: Any, sequences: list[Sequence], adapters: MultiLoraModel | None = None) -> None:
        self._passes = ModelRunner(model, adapters, bool(sequences[0].image_inputs))
        self.sequences = sequences
        self._cache: Any = None
        self._ids, self._mask = padded_prompts([each.prompt for each in sequences], model.device)
        self.step(sequences[0].image_inputs)

    def _tensor(self, values: list[Any]) -> torch.Tensor:
        return torch.tensor(values, device=self._mask.device)

    @property
    def is_plain(self) -> bool:
        return is_plain(self._cache)

    def step(self, images: Row | None = None) -> None:
        """Run one forward pass, pick each sequence's next token, and drop the sequences that have ended."""
        names = [each.adapter for each in self.sequences]
        logits, self._cache = self._passes.run(self._ids, self._mask, self._cache, names, images or {})
        logits = logits[:, -1].float().cpu()
        tokens = [each.step(row) for each, row in zip(self.sequences, logits, strict=True)]
        unfinished = [index for index, token in enumerate(tokens) if token is not None]
        self.sequences = [self.sequences[index] for index in unfinished]
        if not unfinished:
            return
        if len(unfinished) < len(tokens):
            self._keep_rows(self._tensor(unfinished))
        self._ids = self._tensor([[tokens[index]] for index in unfinished])
        self._mask = pad(self._mask, (0, 1), value=1)

    def _keep_rows(self, rows: torch.Tensor) -> None:
        self._mask = self._mask[rows]
        if self.is_plain and (unused := int(self._mask.any(0).int().argmax())):
            self._mask = self._mask[:, unused:]
            for layer in self._cache.layers:
                layer.keys, layer.values = layer.keys[:, :, unused:], layer.values[:, :, unused:]
        self._cache.reorder_cache(rows)

    def merge(self, others: "list[RunningBatch]") -> None:
        """Take over the sequences and the KV caches of other batches."""
        batches = [self, *others]
        self.sequences = [each for batch in batches for each in batch.sequences]
        self._ids = torch.cat([batch._ids for batch in batches])
        self._mask = _concatenate_padded([batch._mask for batch in batches], axis=1)
        for layers in zip(*(batch._cache.layers for batch in batches), strict=True):
            layers[0].keys = _concatenate_padded([layer.keys for layer in layers], axis=2)
            layers[0].values = _concatenate_padded([layer.values for layer in layers], axis=2)


def _concatenate_padded(tensors: list[torch.Tensor], axis: int) -> torch.Tensor:
    """Return the rows of all, with zeros before those that are shorter along the axis of tokens."""
    shape = list(max(tensors, key=lambda each: each.shape[axis]).shape)
    whole = tensors[0].new_zeros([sum(map(len, tensors)), *shape[1:]])
    for rows, each in zip(whole.split(list(map(len, tensors))), tensors, strict=True):
        rows.narrow(axis, shape[axis] - each.shape[axis], each.shape[axis]).copy_(each)
    return whole


MAX_PROMPT_TOKENS = 8192  # in one pass
_MAX_COPIED_TOKENS = 6 * MAX_PROMPT_TOKENS  # bounds the copies of the KV cache
_MAX_SCORED_TOKENS = 1024  # bounds the logits


@dataclass(eq=False)
class ScoreRequest(QueuedRequest):
    """A queued request to score choices. Its outcome is a log probability for each."""

    prompt: list[int]
    choices: ChoiceTokens
    image_inputs: Row
    adapter: str


def score_choices(model: Any, adapters: MultiLoraModel | None, rows: list[ScoreRequest], ends: list[int]) -> None:
    """Score rows that have the same choices: one pass over the prompts, then the choices on copies of its cache.

    The choices with the likeliest first tokens come first. A row with images comes alone.
    """
    passes = ModelRunner(model, adapters, bool(rows[0].image_inputs))
    choices = rows[0].choices
    names = [each.adapter for each in rows]
    ids, mask = padded_prompts([each.prompt for each in rows], model.device)
    logits, cache = passes.run(ids, mask, None, names, rows[0].image_inputs)
    first_tokens = sorted({each[0] for each in choices})
    firsts = logits[:, -1].float().log_softmax(-1)[:, first_tokens].tolist()
    unexplored = [dict(zip(first_tokens, each, strict=True)) for each in firsts]
    scored: list[dict[tuple[int, ...], float]] = [{} for _ in rows]
    at_once = max(len(rows), min(_MAX_COPIED_TOKENS // mask.shape[1], _MAX_SCORED_TOKENS // max(map(len, choices))))
    while True:
        pending = []
        for row, (known, bounds) in enumerate(zip(scored, unexplored, strict=True)):
            for token in scores.branches_to_explore(choices, list(known.values()), bounds):
                first = bounds.pop(token)
                pending += [(row, choice, first) for choice in choices if choice[0] == token]
        if not pending:
            break
        pending.sort(key=lambda each: len(each[1]))  # for less padding
        for start in range(0, len(pending), at_once):
            indices, some, so_far = zip(*pending[start : start + at_once], strict=True)
            rests = _score_remaining_tokens(passes, copy.deepcopy(cache), mask, names, indices, some, ends)
            for row, choice, first, rest in zip(indices, some, so_far, rests, strict=True):
                scored[row][choice] = first + rest
    for request, known in zip(rows, scored, strict=True):
        request.resolve([known.get(choice, -torch.inf) for choice in choices])


def _score_remaining_tokens(
    passes: ModelRunner,
    cache: Any,
    mask: torch.Tensor,
    names: list[str],
    rows: tuple[int, ...],
    choices: ChoiceTokens,
    ends: list[int],
) -> list[float]:
    """Return, for each pair of a row and a choice, the log probability of the choice's other tokens and of the end."""
    longest = max(map(len, choices))
    device = mask.device
    copies = torch.tensor(rows, device=device)
    cache.reorder_cache(copies)
    mask = mask[copies]
    names = [names[row] for row in rows]
    # What pads a choice comes after it, and so changes none of its logits.
    ids = torch.tensor([[*each, *[0] * (longest - len(each))] for each in choices], device=device)
    steps = []
    for some in ids.split(longest if is_plain(cache) else 1, dim=1):  # a recurrent state takes one token at a time
        mask = pad(mask, (0, some.shape[1]), value=1)
        logits, cache = passes.run(some, mask, cache, names, {}, kept=some.shape[1])
        steps.append(logits.float().log_softmax(-1))
    logprobs = torch.cat(steps, dim=1)
    following = logprobs.gather(-1, ids.roll(-1, dims=1).unsqueeze(-1)).squeeze(-1)
    last = torch.tensor([len(each) - 1 for each in choices], device=device).unsqueeze(1)
    within = following.where(torch.arange(longest, device=device) < last, 0).sum(1)
    ending = logprobs[:, :, ends].logsumexp(-1).gather(1, last).squeeze(1)
    return list((within + ending).tolist())
