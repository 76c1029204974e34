"""Two texts with their differences marked, and spelt out where the eye would miss them."""

import re
import unicodedata
from difflib import SequenceMatcher

from raybatch.excerpts import CUT

Stretches = list[tuple[str, bool]]  # each with whether it differs

_OWN_WORDS = r"\s!-/:-@\[-`{-~\u3000-\u9fff"  # white space, punctuation, and scripts that are written without spaces
_WORD = re.compile(rf"{CUT.pattern}|[^{_OWN_WORDS}]+|.", re.DOTALL)
_ODD_BLANKS = re.compile(r"^\s+|\s+\Z|\s{2,}|[^\S ]|[\u200b\u2060\ufeff]")
_SIGNS = {" ": "·", "\t": "→", "\n": "↵\n"}


def marked(a: str, b: str) -> tuple[Stretches, Stretches]:
    first, second = _WORD.findall(a), _WORD.findall(b)
    sides: tuple[Stretches, Stretches] = [], []
    differ_unseen = _as_seen(a) == _as_seen(b)
    for kind, *ends in SequenceMatcher(None, first, second).get_opcodes():
        texts = "".join(first[ends[0] : ends[1]]), "".join(second[ends[2] : ends[3]])
        is_unseen = kind != "equal" and (differ_unseen or _as_seen(texts[0]) == _as_seen(texts[1]))
        for side, text in zip(sides, texts, strict=True):
            side += [("".join(map(_spelt, text)) if is_unseen else text, kind != "equal")] * bool(text)
    return sides


def as_a_label(text: str) -> str:
    """So that "yes" and "yes " do not look like one label that is listed twice."""
    return _ODD_BLANKS.sub(lambda found: "".join(map(_spelt, found[0])), text) or "(empty)"


def code_of(character: str) -> str:
    return f"⟨U+{ord(character):04X}⟩"


def _is_blank(character: str) -> bool:
    return unicodedata.category(character)[0] in "CZ" or "\ufe00" <= character <= "\ufe0f"  # variation selectors


def _as_seen(text: str) -> str:
    return "".join(each for each in unicodedata.normalize("NFKC", text) if not _is_blank(each))


def _spelt(character: str) -> str:
    is_unseen = _is_blank(character) or unicodedata.combining(character)
    return _SIGNS.get(character) or (code_of(character) if is_unseen else character)
