"""Splits a text into chunks of a number of tokens, at paragraphs and sentences where it can."""

from collections.abc import Callable, Iterator

from raybatch.runtime.packages import require

Span = tuple[int, int]  # a chunk's first character in its text, and the one after its last
_WINDOW_CHARACTERS_PER_TOKEN = 32


def require_a_splitter() -> None:
    require("documents", "semantic_text_splitter")


def split(text: str, count_tokens: Callable[[str], int], tokens: int, overlap: int = 0) -> Iterator[Span]:
    """Yield spans that cover the text, each of at most so many tokens. Neighbours share up to `overlap` tokens.

    The splitter gets a window at a time, since its time grows with the square of a text that has no punctuation.
    """
    require_a_splitter()
    from semantic_text_splitter import TextSplitter

    splitter = TextSplitter.from_callback(count_tokens, tokens, overlap, trim=False)
    window = _WINDOW_CHARACTERS_PER_TOKEN * tokens
    start = covered = 0
    while covered < len(text):
        chunks = splitter.chunk_indices(text[start : start + window])
        spans = [(start + offset, start + offset + len(chunk)) for offset, chunk in chunks]
        if start + window < len(text):  # then the last chunk ends with the window, and begins the next one
            following, _ = spans.pop()
            window *= 2 if following == start else 1
            start = following
        for span in spans:
            if span[1] > covered:
                covered = span[1]
                yield span
