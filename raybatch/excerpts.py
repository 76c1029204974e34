"""Shortens long texts for display, and marks every cut."""

import bisect
import re

CUT = re.compile(r"\[… [\d,]+ characters cut …]")
_NOT_WORTH_A_MARK = 30


def shorten(text: str, most: int, tail: float = 0.3) -> str:
    """Return about `most` characters of a text, of which the share `tail` is from its end."""
    if len(text) <= most + _NOT_WORTH_A_MARK:
        return text
    end = round(most * tail)
    return f"{text[: most - end]}[… {len(text) - most:,} characters cut …]{text[len(text) - end :]}"


def _shared_start(a: str, b: str) -> int:
    return bisect.bisect(range(1, min(len(a), len(b)) + 1), False, key=lambda end: a[:end] != b[:end])


def _shared_ends(a: str, b: str) -> tuple[int, int]:
    """Return for how many characters two texts begin alike, and then end alike."""
    start = _shared_start(a, b)
    return start, _shared_start(a[start:][::-1], b[start:][::-1])


def shorten_around_difference(a: str, b: str, most: int) -> tuple[str, str]:
    """Shorten two texts to about `most` characters, keeping their first and last differences."""
    if max(len(a), len(b)) <= most:
        return a, b
    start, end = _shared_ends(a, b)
    before, after = shorten(a[:start], most // 6, tail=0.5), shorten(a[len(a) - end :], most // 6, tail=0.5)
    first, second = (before + shorten(each[start : len(each) - end], most * 2 // 3) + after for each in (a, b))
    return first, second
