"""Choices scored on the embedded engine: one pass over the prompts, and then the choices on copies of its cache."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import pad

from raybatch.engines.batcher import Ticket
from raybatch.engines.embedded.adapters import MixedAdapters
from raybatch.engines.embedded.batch import Passes, is_plain, padded_prompts
from raybatch.engines.prompts import Choices
from raybatch.records import Row

MAX_PROMPT_TOKENS = 8192  # in one pass
_MAX_COPIED_TOKENS = 6 * MAX_PROMPT_TOKENS  # bounds the copies of the KV cache
_MAX_SCORED_TOKENS = 1024  # bounds the logits


@dataclass(eq=False)
class Scoring(Ticket):
    """A queued request to score choices. Its outcome is a log probability for each."""

    prompt: list[int]
    choices: Choices
    image_inputs: Row
    adapter: str


def score(model: Any, adapters: MixedAdapters | None, rows: list[Scoring], ends: list[int]) -> None:
    """Score rows that have the same choices: one pass over the prompts, then the choices on copies of its cache.

    A row with images comes alone.
    """
    passes = Passes(model, adapters, bool(rows[0].image_inputs))
    choices = rows[0].choices
    names = [each.adapter for each in rows]
    ids, mask = padded_prompts([each.prompt for each in rows], model.device)
    logits, cache = passes.run(ids, mask, None, names, rows[0].image_inputs)
    totals = logits[:, -1].float().log_softmax(-1)[:, [each[0] for each in choices]]
    longest = max(map(len, choices))
    at_once = max(1, min(_MAX_COPIED_TOKENS // mask.numel(), _MAX_SCORED_TOKENS // (len(rows) * longest)))
    for start in range(0, len(choices), at_once):
        some = choices[start : start + at_once]
        rest = _score_remaining_tokens(passes, copy.deepcopy(cache), mask, names, some, ends)
        totals[:, start : start + len(some)] += rest
    for row, logprobs in zip(rows, totals.tolist(), strict=True):
        row.resolve(logprobs)


def _score_remaining_tokens(
    passes: Passes, cache: Any, mask: torch.Tensor, names: list[str], choices: Choices, ends: list[int]
) -> torch.Tensor:
    """Return, for each row and choice, the log probability of its other tokens and of the end."""
    rows = len(mask)
    longest = max(map(len, choices))
    device = mask.device
    copies = torch.arange(rows, device=device).repeat_interleave(len(choices))
    cache.reorder_cache(copies)
    mask = mask[copies]
    names = [name for name in names for _ in choices]
    # What pads a choice comes after it, and so changes none of its logits.
    ids = torch.tensor([[*each, *[0] * (longest - len(each))] for each in choices], device=device).repeat(rows, 1)
    steps = []
    for some in ids.split(longest if is_plain(cache) else 1, dim=1):  # a recurrent state takes one token at a time
        mask = pad(mask, (0, some.shape[1]), value=1)
        logits, cache = passes.run(some, mask, cache, names, {}, kept=some.shape[1])
        steps.append(logits.float().log_softmax(-1))
    logprobs = torch.cat(steps, dim=1)
    following = logprobs.gather(-1, ids.roll(-1, dims=1).unsqueeze(-1)).squeeze(-1)
    last = torch.tensor([len(each) - 1 for each in choices], device=device).repeat(rows).unsqueeze(1)
    within = following.where(torch.arange(longest, device=device) < last, 0).sum(1)
    ending = logprobs[:, :, ends].logsumexp(-1).gather(1, last).squeeze(1)
    return (within + ending).view(rows, len(choices))
