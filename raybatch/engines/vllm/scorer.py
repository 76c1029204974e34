"""Scores choices on vLLM, which cannot be made to write given tokens and report their own probabilities.

The choices form a tree of tokens, and a request gives the probabilities of what follows one of its nodes. The root's
computes the prompt, and the others find it in the prefix cache. The likeliest nodes are asked first.
"""

import asyncio
import math
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import lru_cache
from typing import Any

import numpy as np

from raybatch.datatypes import Row
from raybatch.engines.tokenization import ChoiceTokens
from raybatch.errors import EngineFailed
from raybatch.request import scores
from raybatch.runtime.console import notice

_MAX_LOGPROB_TOKEN_IDS = 128  # vLLM's limit for logprob_token_ids
_USUAL_NODES = 16  # that one row has in the engine at once

Node = tuple[int, ...]  # the tokens with which some choices begin


@lru_cache(64)
def _tree_of(choices: ChoiceTokens, ends: tuple[int, ...]) -> dict[Node, set[int]]:
    """Return the tokens that may follow each node."""
    following: dict[Node, set[int]] = {}
    for tokens in choices:
        for length, token in enumerate(tokens):
            following.setdefault(tokens[:length], set()).add(token)
        following.setdefault(tokens, set()).update(ends)
    return following


class _Search:
    """What is known of one row's tree."""

    def __init__(self, choices: ChoiceTokens, ends: tuple[int, ...]) -> None:
        self._choices = choices
        self._ends = ends
        self.following = _tree_of(choices, ends)
        self.unexplored: dict[Node, float] = {(): 0}  # each with the log probability of its tokens
        self.scored: dict[Node, float] = {}

    def next_nodes(self) -> list[Node]:
        return scores.branches_to_explore(self._choices, list(self.scored.values()), self.unexplored)

    def add(self, node: Node, logprobs: dict[int, float]) -> None:
        """Take in the log probabilities of the tokens that may follow a node."""
        before = self.unexplored.pop(node)
        for token in self.following[node]:
            if (*node, token) in self.following:
                self.unexplored[*node, token] = before + logprobs[token]
        if node in self._choices:
            self.scored[node] = before + float(np.logaddexp.reduce([logprobs[end] for end in self._ends]))

    def below(self, node: Node) -> tuple[list[int], int]:
        """Return all the tokens that the choices have after a node, and the most that one has."""
        rests = [tokens[len(node) :] for tokens in self._choices if tokens[: len(node)] == node]
        return sorted(set().union(*rests)), max(map(len, rests))


class ChoiceScorer:
    """Finds the log probability of each choice as a whole answer."""

    def __init__(self, engine: Any, tokenizer: Any) -> None:
        from vllm import SamplingParams

        self._engine = engine
        config = engine.vllm_config
        ends = config.model_config.try_get_generation_config().get("eos_token_id")
        self._ends = tuple(sorted({*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id} - {None}))
        self._asks_for_several = "logprob_token_ids" in SamplingParams.__struct_fields__
        self._tokens_at_once = _MAX_LOGPROB_TOKEN_IDS if self._asks_for_several else 1
        # A node waits behind other rows' prompts, which must not push its own out of the cache meanwhile.
        self._token_budget = (config.cache_config.num_gpu_blocks or 0) * config.cache_config.block_size // 2
        self._reserved_tokens = 0
        self._admission = asyncio.Lock()
        self._freed = asyncio.Event()
        if not config.cache_config.enable_prefix_caching:
            notice.warning("Without prefix caching, scores computes each prompt once for every token of the choices.")

    async def logprobs(self, prompt: Row, choices: ChoiceTokens, adapter: Any) -> tuple[list[float], int]:
        """Return each choice's log probability, and how many of the prompt's tokens were cached before."""
        search = _Search(choices, self._ends)
        block = self._engine.vllm_config.cache_config.block_size
        nodes_at_once = min(_USUAL_NODES, len(search.following) - 1)
        async with self._reserving(len(prompt["prompt_token_ids"]) + 2 * block * nodes_at_once):
            cached = await self._explore(prompt, search, (), adapter)
            while nodes := search.next_nodes():
                await asyncio.gather(*(self._explore(prompt, search, node, adapter) for node in nodes))
        return [search.scored.get(tokens, -math.inf) for tokens in choices], cached

    async def _explore(self, prompt: Row, search: _Search, node: Node, adapter: Any) -> int:
        """Add a node to the search, and those below it that the model writes by itself. Return the cached tokens."""
        below, depth = search.below(node)
        at_once = self._tokens_at_once
        if node and below and len(wanted := sorted({*below, *self._ends})) <= at_once:
            # Held to the tokens of these choices, the model mostly writes one. Each step then saves a request.
            final = await self._ask(prompt, node, wanted, adapter, max_tokens=depth + 1, allowed_token_ids=below)
        else:
            wanted = sorted(search.following[node])
            final = await self._ask(prompt, node, wanted[:at_once], adapter)  # alone, since it may compute the prompt
            others = (wanted[start : start + at_once] for start in range(at_once, len(wanted), at_once))
            for more in await asyncio.gather(*(self._ask(prompt, node, each, adapter) for each in others)):
                final.outputs[0].logprobs[0] |= more.outputs[0].logprobs[0]
        for token, step in zip(final.outputs[0].token_ids, final.outputs[0].logprobs, strict=True):
            if node not in search.unexplored:
                break
            search.add(node, {each: step[each].logprob for each in search.following[node]})
            node = (*node, token)
        return final.num_cached_tokens or 0

    async def _ask(self, prompt: Row, node: Node, wanted: list[int], adapter: Any, **settings: object) -> Any:
        """Generate greedily after a node, with the log probabilities of the `wanted` tokens at each step."""
        from vllm import SamplingParams

        # Either way the logprobs are the model's own, from before any token is ruled out.
        how = {"logprob_token_ids": wanted} if self._asks_for_several else {"allowed_token_ids": wanted, "logprobs": 0}
        params = SamplingParams(temperature=0, detokenize=False, **{"max_tokens": 1, **how, **settings})
        longer = prompt | {"prompt_token_ids": [*prompt["prompt_token_ids"], *node]}
        [*_, final] = [
            each async for each in self._engine.generate(longer, params, uuid.uuid4().hex, lora_request=adapter)
        ]
        if not final.outputs[0].logprobs:
            raise EngineFailed("vLLM gave up a request.")
        return final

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
