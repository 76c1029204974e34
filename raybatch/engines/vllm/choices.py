"""Scoring choices on vLLM."""

import asyncio
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import numpy as np

from raybatch.engines.prompts import Choices
from raybatch.errors import EngineFailed
from raybatch.records import Row
from raybatch.runtime.console import notice

_MAX_LOGPROB_TOKEN_IDS = 128  # vLLM's limit for logprob_token_ids


class ChoiceScorer:
    """Scores choices on vLLM, which cannot be made to write given tokens and report their own probabilities.

    The choices form a tree of tokens, and each node is a request for one token. The root computes the prompt, and the
    others find it in the prefix cache.
    """

    def __init__(self, engine: Any, tokenizer: Any) -> None:
        from vllm import SamplingParams

        self._engine = engine
        config = engine.vllm_config
        ends = config.model_config.try_get_generation_config().get("eos_token_id")
        self._ends = sorted({*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id} - {None})
        self._asks_for_several = "logprob_token_ids" in SamplingParams.__struct_fields__
        # A node waits behind other rows' prompts, which must not push its own out of the cache meanwhile.
        self._token_budget = (config.cache_config.num_gpu_blocks or 0) * config.cache_config.block_size // 2
        self._reserved_tokens = 0
        self._admission = asyncio.Lock()
        self._freed = asyncio.Event()
        if not config.cache_config.enable_prefix_caching:
            notice.warning("Without prefix caching, scores computes each prompt once for every token of the choices.")

    async def logprobs(self, prompt: Row, choices: Choices, adapter: Any) -> tuple[list[float], int]:
        """Return each choice's log probability, and how many of the prompt's tokens were cached before."""
        following: dict[tuple[int, ...], set[int]] = {}
        for tokens in choices:
            for length, token in enumerate(tokens):
                following.setdefault(tokens[:length], set()).add(token)
            following.setdefault(tokens, set()).update(self._ends)
        most = _MAX_LOGPROB_TOKEN_IDS if self._asks_for_several else 1
        asked = [(node, sorted(wanted)) for node, wanted in following.items()]
        root, *others = [(node, each[at : at + most]) for node, each in asked for at in range(0, len(each), most)]
        found: dict[tuple[int, ...], float] = {}
        block = self._engine.vllm_config.cache_config.block_size
        async with self._reserving(len(prompt["prompt_token_ids"]) + 2 * block * len(others)):
            cached = await self._ask(prompt, *root, adapter, found)
            await asyncio.gather(*(self._ask(prompt, *each, adapter, found) for each in others))

        def whole(tokens: tuple[int, ...]) -> float:
            ending = np.logaddexp.reduce([found[*tokens, end] for end in self._ends])
            return sum(found[tokens[:length]] for length in range(1, len(tokens) + 1)) + float(ending)

        return list(map(whole, choices)), cached

    async def _ask(
        self, prompt: Row, node: tuple[int, ...], wanted: list[int], adapter: Any, found: dict[tuple[int, ...], float]
    ) -> int:
        """Add to `found` the log probabilities of the `wanted` tokens after a node. Return the cached tokens."""
        from vllm import SamplingParams

        # Either way the logprobs are the model's own, from before any token is ruled out.
        how = {"logprob_token_ids": wanted} if self._asks_for_several else {"allowed_token_ids": wanted, "logprobs": 0}
        params = SamplingParams(max_tokens=1, temperature=0, detokenize=False, **how)
        longer = prompt | {"prompt_token_ids": [*prompt["prompt_token_ids"], *node]}
        [*_, final] = [
            each async for each in self._engine.generate(longer, params, uuid.uuid4().hex, lora_request=adapter)
        ]
        if not final.outputs[0].logprobs:
            raise EngineFailed("vLLM gave up a request.")
        found |= {(*node, token): final.outputs[0].logprobs[0][token].logprob for token in wanted}
        return final.num_cached_tokens or 0

    @asynccontextmanager
    async def _reserving(self, tokens: int) -> AsyncIterator[None]:
        """Wait until so many tokens fit the prefix cache beside those of the other rows, and reserve them."""
        async with self._admission:
            while self._reserved_tokens and self._reserved_tokens + tokens > self._token_budget:
                self._freed.clear()
                await self._freed.wait()
            self._reserved_tokens += tokens
        try:
            yield
        finally:
            self._reserved_tokens -= tokens
            self._freed.set()
