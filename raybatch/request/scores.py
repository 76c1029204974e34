"""`scores`: each choice's probability as the whole answer, which is that of its tokens and then of the answer's end.

An engine finds the log probabilities. All else is here, so that the engines cannot differ in it.
"""

import math
from collections.abc import Mapping, Sequence
from typing import TypeVar

from raybatch.datatypes import Answer, Result, Row
from raybatch.errors import RowError

SETTING = "scores"  # among a request's sampling settings, it holds the choices
MAX_CHOICES = 256
MAX_CHOICE_CHARACTERS = 1000
WHILE_REASONING = (
    "scores cannot be honoured while the model reasons before it answers. "
    'Turn that off, as with chat_template_kwargs {"enable_thinking": false}, or use choices alone.'
)
_PROMPT_SETTINGS = ("truncate", "reasoning_effort")
_GENERATION_SETTINGS = ("logprobs", "logit_bias", "structured_outputs", "tool_choice")
# The share of the probability that may stay unexplored. It leaves room for rounding within the promised 0.01.
_MAX_UNEXPLORED = 0.009
_FEW_TOKENS = 32  # in all the choices together. So few are all explored

_Branch = TypeVar("_Branch")


def sampling_settings(params: Row, choices: list[str]) -> Row:
    """Return the sampling settings of a request for scores.

    Nothing is drawn, so those that shape a draw are dropped.
    """
    for name in (*_GENERATION_SETTINGS, *(["n"] if params.get("n", 1) > 1 else [])):
        if name in params:
            raise RowError(f"{name} cannot be honoured with scores, for which no answer is drawn.")
    if len(choices) > MAX_CHOICES or max(map(len, choices)) > MAX_CHOICE_CHARACTERS:
        raise RowError(f"The limit for scores is {MAX_CHOICES} choices of {MAX_CHOICE_CHARACTERS:,} characters each.")
    room = 2 + max(len(each.encode(errors="replace")) for each in choices)  # which truncate leaves for the answer
    kept = {name: params[name] for name in _PROMPT_SETTINGS if name in params}
    return kept | {"max_tokens": room, "temperature": 0, SETTING: choices}


def branches_to_explore(
    choices: Sequence[Sequence[int]], scored: Sequence[float], unexplored: Mapping[_Branch, float]
) -> list[_Branch]:
    """Return the branches of the choices' tree that must be explored next, or none if the scores are close enough.

    `scored` has the log probabilities of whole choices. `unexplored` has that of each branch's tokens so far, which is
    the most that its choices can have together. The choices of a branch that is never explored score 0.
    """
    if sum(map(len, choices)) <= _FEW_TOKENS or not unexplored:
        return list(unexplored)
    largest = max((*scored, *unexplored.values()))
    weights = {branch: math.exp(logprob - largest) for branch, logprob in unexplored.items()}
    room = _MAX_UNEXPLORED * (sum(weights.values()) + sum(math.exp(each - largest) for each in scored))
    needed = []
    for branch in sorted(weights, key=weights.__getitem__):
        room -= weights[branch]
        if room < 0:
            needed.append(branch)
    best = max(scored, default=-math.inf)
    return needed or [branch for branch, logprob in unexplored.items() if logprob > best]  # which may hold the answer


def result_of(
    choices: list[str], tokens: Sequence[Sequence[int]], logprobs: Sequence[float], prompt_tokens: int
) -> Result:
    """Return the result with each choice's probability. The likeliest choice is the answer."""
    best = max(range(len(choices)), key=logprobs.__getitem__)
    weights = [math.exp(each - logprobs[best]) for each in logprobs]
    if not math.isfinite(total := sum(weights)):
        raise RowError("The model's scores are not finite numbers.")
    scores = {choice: weight / total for choice, weight in zip(choices, weights, strict=True)}
    answer = Answer(choices[best], "stop", list(tokens[best]))
    return Result([answer], prompt_tokens, len(tokens[best]) + 1, prediction={SETTING: scores})
