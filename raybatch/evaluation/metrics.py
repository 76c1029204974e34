"""Whether one answer is right, and what a count of right answers shows."""

import json
import math
import numbers
import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal

from raybatch import column_types
from raybatch.column_types import to_json
from raybatch.errors import Refused, suggest

Metric = Callable[[object, object], object]

_NUMBER = re.compile(
    r"(?:(?<![\w)}])-)?\$?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d{1,3}\b)?"
    r"(?:/\d{1,15}(?![\d/]|\.\d))?"
)
_SPELLINGS = {
    r"(?<=\d)(?:\{,\}|,\\!|\\[,; ]|[\u00a0\u2009\u202f])(?=\d{3}(?!\d))": ",",  # between thousands
    r"\\[dt]?frac\{(-?[\d,]+)\}\{(\d+)\}": r"\1/\2",
    r"\{\.\}": ".",
    r"\\\$": "$",
    "\N{MINUS SIGN}": "-",
}
_Z = 1.959964  # for 95%


def as_text(value: object) -> str:
    """So that 3, 3.0 and "3" are one answer, whichever type a file gave them."""
    if isinstance(value := column_types.as_text(value), str):
        return value.encode(errors="backslashreplace").decode()
    text = to_json(_canonical(value)).decode()
    return as_text(json.loads(text)) if text.startswith('"') else text  # such as a date


def _canonical(value: object) -> object:
    if isinstance(value, dict):
        return {key: _canonical(value[key]) for key in sorted(value)}
    if isinstance(value, list):
        return [_canonical(each) for each in value]
    if isinstance(value, float | Decimal) and math.isfinite(value) and value == int(value):
        return int(value)
    return value


def normalised(value: object) -> str:
    """Without letter case, extra space or punctuation. A mark before a digit stays, so that -1.5 is not 15."""
    text = unicodedata.normalize("NFKC", as_text(value)).casefold()
    kept = (
        " " if unicodedata.category(mark)[0] == "P" and not (mark in "-.,/" and after.isdigit()) else mark
        for mark, after in zip(text, text[1:] + " ", strict=False)
    )
    return " ".join("".join(kept).split()) or text


def last_number(value: object) -> Decimal | None:
    if isinstance(value, float):
        return Decimal(str(value))
    text = as_text(value)
    for spelling, usual in _SPELLINGS.items():
        text = re.sub(spelling, usual, text)
    if not (found := list(_NUMBER.finditer(text))):
        return None
    above, _, below = re.sub("[$,]", "", found[-1][0]).partition("/")
    if not below:
        return Decimal(above)
    is_a_fraction = int(below) and not text[: found[-1].start()].endswith("/")  # and not the end of a date
    return Decimal(above) / int(below) if is_a_fraction else Decimal(below)


def as_score(returned: object) -> float:
    """A number counts as it is, and anything else by its truth."""
    returned = returned.item() if hasattr(returned, "item") else returned
    if isinstance(returned, bool) or not isinstance(returned, numbers.Real | Decimal):
        return int(bool(returned))
    if not math.isfinite(returned):
        raise ValueError(f"it returned {returned}")
    return returned if isinstance(returned, int) else float(returned)


def _equal_as(key: Callable[[object], object]) -> Metric:
    return lambda answer, reference: key(answer) == (wanted := key(reference)) and wanted is not None


_NAMED = {"exact": as_text, "normalised": normalised, "normalized": normalised, "number": last_number}


def choose(metric: str | Metric) -> Metric:
    if callable(metric):
        return metric
    if metric in _NAMED:
        return _equal_as(_NAMED[metric])
    if not metric.lower().endswith(".py"):
        raise Refused(f"The metric must be exact, normalised, number or a .py file.{suggest(metric, _NAMED)}")
    from raybatch.user_code.hooks import load_named

    return load_named(metric, "score")


def wilson_interval(correct: int, rows: int) -> tuple[float, float]:
    middle, spread = correct + _Z**2 / 2, _Z * math.sqrt(correct * (rows - correct) / rows + _Z**2 / 4)
    return max(0.0, (middle - spread) / (rows + _Z**2)), min(1.0, (middle + spread) / (rows + _Z**2))


def mean_interval(total: float, of_squares: float, rows: int) -> tuple[float, float]:
    """At 95%, by the normal approximation."""
    mean = total / rows
    spread = _Z * math.sqrt(max(0.0, of_squares - total * mean) / max(1, rows - 1) / rows)
    return mean - spread, mean + spread


def mcnemar(fixed: int, broken: int) -> float:
    """The exact two-sided p-value: the chance of so uneven a split if neither run were better."""
    count = fixed + broken
    whole = math.lgamma(count + 1) - count * math.log(2)
    chances = (math.exp(whole - math.lgamma(k + 1) - math.lgamma(count - k + 1)) for k in range(min(fixed, broken) + 1))
    return min(1.0, 2 * sum(chances))
