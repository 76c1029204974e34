"""`scores`: each choice's probability as the whole answer, which is that of its tokens and then of the answer's end.

An engine finds the log probabilities. All else is here, so that the engines cannot differ in it.
"""

import math
from collections.abc import Sequence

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
