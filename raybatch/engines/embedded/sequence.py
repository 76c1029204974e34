"""One answer in the making: how its next token is picked, and when it ends."""

from collections.abc import Callable
from typing import Any

import torch

from raybatch.engines import stops
from raybatch.engines.batcher import Ticket
from raybatch.engines.prompts import Prompts
from raybatch.errors import RowError, describe
from raybatch.records import Answer, Row
from raybatch.request.reasoning import TAIL_TOKENS

_GREEDY_BELOW = 1e-5


class Sequence(Ticket):
    """One answer in the making: it picks each next token, and ends. Its settings mean what they mean in vLLM."""

    def __init__(
        self, prompt: list[int], params: Row, index: int, prompts: Prompts, ends: set[int], is_legacy: bool = False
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
        self._stop_strings = stops.of(params)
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
        if may_stop and (text := stops.cut(self.generated, self._params, self._decode)) is not None:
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
