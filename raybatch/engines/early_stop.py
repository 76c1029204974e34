"""Ends a greedy `choices` answer at the token that decides it. The rest of the choice need not be generated."""

import dataclasses
import os
from collections.abc import Callable, Sequence

from raybatch.datatypes import Answer, Row

_MAX_CHOICES = 500  # each of which is compared with all the others
_CHANGE_THE_END = ("stop", "stop_token_ids", "min_tokens", "ignore_eos", "tool_choice")


def choices_to_decide(params: Row) -> tuple[str, ...]:
    """Return a request's choices if its answer may end early, and otherwise none."""
    choices = tuple((params.get("structured_outputs") or {}).get("choice") or ())
    is_plain = params.get("temperature") == 0 and "logprobs" not in params and not any(map(params.get, _CHANGE_THE_END))
    return choices if is_plain and len(choices) <= _MAX_CHOICES else ()


def _without_spaces(text: str) -> str:
    return "".join(text.split())  # which tokenizers add and drop as they decode


class EarlyStop:
    """Finds the tokens after which only one choice is left, wherever in whichever choice the model writes them.

    vLLM's core ends a request at such a token at once. To stop it from outside would take it several more steps.
    """

    def __init__(
        self, choices: Sequence[str], encode: Callable[[str], list[int]], text_of: Callable[[list[int]], str]
    ) -> None:
        self._choices = list(dict.fromkeys(choices))
        self._texts = list(map(_without_spaces, self._choices))
        self._decided_at = [self._characters_that_decide(index) for index in range(len(self._texts))]
        self._text_of = text_of
        usual_tokens = {token for choice in self._choices for token in encode(choice)}
        self._tokens = {token for token in usual_tokens if self._always_decides(_without_spaces(text_of([token])))}
        self.settings: Row = {"stop_token_ids": sorted(self._tokens)} if self._tokens else {}

    def _characters_that_decide(self, index: int) -> int:
        """Return how many of a choice's first characters no other has. That may be more than its length."""
        own = self._texts[index]
        others = self._texts[:index] + self._texts[index + 1 :]
        shared = (os.path.commonprefix([own, other]) for other in others)  # noqa: RUF071  # these are no paths
        return 1 + max(map(len, shared), default=0)

    def _always_decides(self, token_text: str) -> bool:
        if not token_text or "\ufffd" in token_text:  # a blank, or a part of a character
            return False
        starts = (text.find(token_text) for text in self._texts)
        return all(
            start < 0 or start + len(token_text) >= at for start, at in zip(starts, self._decided_at, strict=True)
        )

    def completed(self, answer: Answer) -> Answer:
        """Return the answer with the whole choice, if it has ended at a deciding token."""
        if not (answer.token_ids and answer.token_ids[-1] in self._tokens):
            return answer
        begun = _without_spaces(self._text_of(answer.token_ids))
        found = [choice for choice, text in zip(self._choices, self._texts, strict=True) if text.startswith(begun)]
        return dataclasses.replace(answer, text=found[0], finish_reason="stop") if len(found) == 1 else answer
