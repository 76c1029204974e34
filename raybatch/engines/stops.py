"""Stop strings, which end an answer where the first of them begins."""

from collections.abc import Callable

from raybatch.records import Row


def of(params: Row) -> list[str]:
    """Return the stop strings among sampling settings."""
    stop = params.get("stop", [])
    return [stop] if isinstance(stop, str) else list(stop)


def cut(tokens: list[int], params: Row, decode: Callable[[list[int]], str]) -> str | None:
    """Return the answer's text up to its earliest stop string, or None if it has none."""
    text = decode(tokens)
    # A stop string that ended within min_tokens does not count.
    settled = len(decode(tokens[: params["min_tokens"]])) if params.get("min_tokens") else 0
    found = [(text.find(stop, max(0, settled - len(stop) + 1)), stop) for stop in of(params)]
    if not (hits := [hit for hit in found if hit[0] >= 0]):
        return None
    start, stop = min(hits)
    return text[: start + (len(stop) if params.get("include_stop_str_in_output") else 0)]
