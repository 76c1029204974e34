"""Marks the differences between two texts, and makes visible those that the eye would miss."""

import re
import unicodedata
from difflib import SequenceMatcher

from raybatch.excerpts import CUT

Spans = list[tuple[str, bool]]  # the pieces of a text, each with whether it differs from the other text

# White space, punctuation, and scripts that are written without spaces.
_SINGLE_CHARACTER_WORDS = r"\s!-/:-@\[-`{-~\u3000-\u9fff"
_WORD = re.compile(rf"{CUT.pattern}|[^{_SINGLE_CHARACTER_WORDS}]+|.", re.DOTALL)
_UNUSUAL_WHITESPACE = re.compile(r"^\s+|\s+\Z|\s{2,}|[^\S ]|[\u200b\u2060\ufeff]")
_WHITESPACE_SYMBOLS = {" ": "·", "\t": "→", "\n": "↵\n"}


def mark_differences(a: str, b: str) -> tuple[Spans, Spans]:
    """Split two texts into the spans that they share and those that differ. Invisible differences get symbols."""
    first, second = _WORD.findall(a), _WORD.findall(b)
    sides: tuple[Spans, Spans] = [], []
    look_alike = _visible_text(a) == _visible_text(b)
    for kind, *ends in SequenceMatcher(None, first, second).get_opcodes():
        texts = "".join(first[ends[0] : ends[1]]), "".join(second[ends[2] : ends[3]])
        is_invisible = kind != "equal" and (look_alike or _visible_text(texts[0]) == _visible_text(texts[1]))
        for side, text in zip(sides, texts, strict=True):
            if text:
                side.append(("".join(map(_make_visible, text)) if is_invisible else text, kind != "equal"))
    return sides


def visible_label(text: str) -> str:
    """Return a label with its unusual white space as symbols, so that "yes" and "yes " look different."""
    return _UNUSUAL_WHITESPACE.sub(lambda found: "".join(map(_make_visible, found[0])), text) or "(empty)"


def code_point(character: str) -> str:
    return f"⟨U+{ord(character):04X}⟩"


def _is_blank(character: str) -> bool:
    return unicodedata.category(character)[0] in "CZ" or "\ufe00" <= character <= "\ufe0f"  # variation selectors


def _visible_text(text: str) -> str:
    """Return a text without what a reader cannot see or tell apart."""
    return "".join(each for each in unicodedata.normalize("NFKC", text) if not _is_blank(each))


def _make_visible(character: str) -> str:
    is_invisible = _is_blank(character) or unicodedata.combining(character)
    return _WHITESPACE_SYMBOLS.get(character) or (code_point(character) if is_invisible else character)
