"""Groups rows' errors by cause, in bounded memory."""

import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Generic, TypeVar

from raybatch.errors import ANSWER_FOLLOWS
from raybatch.excerpts import shorten

_Example = TypeVar("_Example")
_MAX_KINDS = 200
_MAX_CAUSES_PER_KIND = 50
_LISTED_CAUSES_PER_KIND = 8
_COMPARED_CHARACTERS = 300
# What differs from row to row: numbers other than a status, ids, paths, and quoted values other than a column's name.
_VARIABLE_PARTS = re.compile(
    r"""^Step \S+: |(?:HTTP |answered |uses |KeyError: )(?:\d{3}\b|'[^']*')"""
    r"""|((?<!\w)(?:'[^']*(?:'|$)|"[^"]*(?:"|$))|(?<!\S)[^\s/]*/\S*/[^\s:]*|\b[^\W\d]*\d(?:[\w-]|[.,]\d)*)"""
)
_QUOTED_REPLY = re.compile(r"""\{.*?['"]message['"]: ?(['"])(.*?)(?:\1[,}].*|$)""")  # of a server behind a gateway
_KIND = re.compile(r"^(?:Step \S+: )?[^:]{0,80}")
OTHERS = "Other causes"


@lru_cache(1024)
def _kind_and_pattern(message: str) -> tuple[str, str]:
    """Return the text before a message's colon, and the whole message, both without their variable parts."""
    pattern = _VARIABLE_PARTS.sub(lambda found: "…" if found[1] else found[0], _QUOTED_REPLY.sub(r"\2", message))
    return _KIND.findall(pattern)[0], pattern


@dataclass
class ErrorCause(Generic[_Example]):
    """The errors that have one cause: how many rows have it, and the first of them."""

    title: str
    rows: int
    error: str  # of the first such row
    example: _Example


@dataclass
class ErrorCauses(Generic[_Example]):
    """Counts errors by cause.

    Causes are grouped by kind, which is what a message says before its colon. A kind whose messages quote each row's
    own words stays a single cause.
    """

    _kinds: dict[str, dict[str, ErrorCause[_Example]]] = field(default_factory=dict)

    def add(self, error: str, example: _Example) -> None:
        """Count one row's error. `example` is kept only for the first row of a cause."""
        message = shorten(error.partition(ANSWER_FOLLOWS)[0], _COMPARED_CHARACTERS, tail=0)
        kind, pattern = _kind_and_pattern(message)
        if kind not in self._kinds and len(self._kinds) >= _MAX_KINDS:
            kind = pattern = message = OTHERS
        causes = self._kinds.setdefault(kind, {})
        if pattern not in causes and len(causes) >= _MAX_CAUSES_PER_KIND:
            pattern = message = f"{kind}: …"
        if cause := causes.get(pattern):
            cause.rows += 1
            cause.title = cause.title if cause.title == message else pattern
        else:
            causes[pattern] = ErrorCause(message, 1, shorten(error, 3000), example)

    def commonest_first(self) -> list[ErrorCause[_Example]]:
        """Return the causes by falling count. The rare ones of a kind that has many are merged into one."""
        found: list[ErrorCause[_Example]] = []
        for kind, of_a_kind in self._kinds.items():
            causes = sorted(of_a_kind.values(), key=lambda each: -each.rows)
            if len(causes) > _LISTED_CAUSES_PER_KIND:
                repeated = [each for each in causes if each.rows > 1 and each.title != f"{kind}: …"]
                common = repeated[:_LISTED_CAUSES_PER_KIND]
                rest = [each for each in causes if each not in common]
                causes = [
                    *common,
                    ErrorCause(f"{kind}: …", sum(each.rows for each in rest), rest[0].error, rest[0].example),
                ]
            found += causes
        return sorted(found, key=lambda each: -each.rows)
