"""The embedded engine's token loop. Unlike generate(), each row has its own settings and leaves when it is done."""

import inspect
from concurrent.futures import Future
from typing import Any

import torch

from raybatch.engines.prompts import Prompts
from raybatch.records import Answer, Row

_GREEDY_BELOW = 1e-5


class Sequence:
    """One answer in the making. Its settings mean what they mean in vLLM."""

    def __init__(
        self, prompt: list[int], params: Row, index: int, prompts: Prompts, ends: set[int], answer: "Future[Answer]"
    ) -> None:
        self.prompt, self.answer = prompt, answer
        self.generated: list[int] = []
        self._params, self._tokenizer = params, prompts.tokenizer
        self._max_tokens = min(params["max_tokens"], prompts.context - len(prompt))
        self._end_tokens = set(params.get("stop_token_ids", ())) | (set() if params.get("ignore_eos") else ends)
        stop = params.get("stop", [])
        self._stop_strings: list[str] = [stop] if isinstance(stop, str) else stop
        self._logprobs: list[Row] | None = [] if "logprobs" in params else None
        self._random = torch.Generator()
        if "seed" in params:
            self._random.manual_seed((params["seed"] + index) % 2**64)
        else:
            self._random.seed()

    def step(self, logits: torch.Tensor) -> int | None:
        """Pick the next token. None once the answer is complete."""
        token = self._pick(self._penalised(logits))
        self.generated.append(token)
        if self._logprobs is not None:
            self._logprobs.append(self._logprob_entry(logits, token))
        text, reason = self._ending(token)
        if reason is None:
            return token
        if not self.answer.done():
            self.answer.set_result(Answer(text, reason, self.generated, self._logprobs))
        return None

    def _ending(self, token: int) -> tuple[str, str | None]:
        keep_stop = self._params.get("include_stop_str_in_output")
        if token in self._end_tokens:
            return self._text(self.generated if keep_stop else self.generated[:-1]), "stop"
        if self._stop_strings and len(self.generated) > self._params.get("min_tokens", 0):
            text = self._text(self.generated)
            # A stop string that ended within min_tokens does not count.
            settled = len(self._text(self.generated[: self._params.get("min_tokens", 0)]))
            found = [(text.find(stop, max(0, settled - len(stop) + 1)), stop) for stop in self._stop_strings]
            if hits := [hit for hit in found if hit[0] >= 0]:
                start, stop = min(hits)
                return text[: start + (len(stop) if keep_stop else 0)], "stop"
        if len(self.generated) >= self._max_tokens:
            return self._text(self.generated), "length"
        return "", None

    def _text(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=self._params.get("skip_special_tokens", True)))

    def _penalised(self, raw: torch.Tensor) -> torch.Tensor:
        params, logits = self._params, raw.clone()
        if (penalty := params.get("repetition_penalty", 1)) != 1:
            seen = torch.tensor(self.prompt + self.generated).unique()
            logits[seen] = torch.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
        if self.generated and (params.get("presence_penalty") or params.get("frequency_penalty")):
            seen, counts = torch.tensor(self.generated).unique(return_counts=True)
            logits[seen] -= params.get("presence_penalty", 0) + params.get("frequency_penalty", 0) * counts
        if len(self.generated) < params.get("min_tokens", 0):
            logits[[token for token in self._end_tokens if 0 <= token < len(logits)]] = -torch.inf
        return logits

    def _pick(self, logits: torch.Tensor) -> int:
        params = self._params
        if params.get("temperature", 1) < _GREEDY_BELOW:
            return int(logits.argmax())
        chances = (logits / params.get("temperature", 1)).softmax(-1)
        if params.get("min_p"):
            chances[chances < params["min_p"] * chances.max()] = 0
        if 0 < params.get("top_k", 0) < len(chances):
            chances[chances < chances.topk(params["top_k"]).values[-1]] = 0
        if params.get("top_p", 1) < 1:
            ordered, order = (chances / chances.sum()).sort(descending=True)
            chances[order[ordered.cumsum(-1) - ordered >= params["top_p"]]] = 0
        return int(torch.multinomial(chances, 1, generator=self._random))

    def _logprob_entry(self, logits: torch.Tensor, token: int) -> Row:
        logprobs = logits.log_softmax(-1)

        def entry(token: int) -> Row:
            return {"token": self._tokenizer.decode([token]), "logprob": float(logprobs[token])}

        top = logprobs.topk(self._params["logprobs"]).indices.tolist()
        return entry(token) | {"top_logprobs": [entry(each) for each in top]}


@torch.inference_mode()
def decode(model: Any, batch: list[Sequence]) -> None:
    """Complete every sequence, padded on the left."""
    longest = max(len(sequence.prompt) for sequence in batch)
    padding = [longest - len(sequence.prompt) for sequence in batch]
    ids = torch.tensor([[0] * pad + each.prompt for pad, each in zip(padding, batch, strict=True)], device=model.device)
    mask = torch.tensor([[0] * pad + [1] * (longest - pad) for pad in padding], device=model.device)
    positions = (mask.cumsum(-1) - 1).clamp(min=0)
    # transformers is renaming this argument, and a model with its own code may have either name.
    cache_name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    cache = None
    while True:
        inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": positions, cache_name: cache}
        output = model(**inputs, use_cache=True, logits_to_keep=1)
        cache = getattr(output, cache_name)
        tokens = [each.step(logits) for each, logits in zip(batch, output.logits[:, -1].float().cpu(), strict=True)]
        going = [index for index, token in enumerate(tokens) if token is not None]
        if not going:
            return
        if len(going) < len(batch):
            kept = torch.tensor(going, device=model.device)
            cache.reorder_cache(kept)
            batch, mask, positions = [batch[index] for index in going], mask[kept], positions[kept]
        ids = torch.tensor([[tokens[index]] for index in going], device=model.device)
        mask = torch.nn.functional.pad(mask, (0, 1), value=1)
        positions = positions[:, -1:] + 1
