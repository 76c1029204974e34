"""Whether one answer is right, and what a count of right answers shows."""

import json
import math
import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from raybatch.column_types import to_json
from raybatch.errors import Refused, suggest

Metric = Callable[[Any, Any], Any]

_NUMBER = re.compile(r"(?:(?<![\w)])-)?\$?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")
_Z = 1.959964  # for 95%


def as_text(value: Any) -> str:
    """So that 3, 3.0 and "3" are one answer, whichever type a file gave them."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    text = to_json(_canonical(value)).decode()
    return as_text(json.loads(text)) if text.startswith('"') else text  # such as a date


def _canonical(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _canonical(value[key]) for key in sorted(value)}
    if isinstance(value, list):
        return [_canonical(each) for each in value]
    is_whole = isinstance(value, float | Decimal) and math.isfinite(value) and value == int(value)
    return int(value) if is_whole else value


def normalised(value: Any) -> str:
    """Without letter case, extra space or punctuation. A mark before a digit stays, so that -1.5 is not 15."""
    text = unicodedata.normalize("NFKC", as_text(value)).casefold()
    kept = (
        " " if unicodedata.category(mark)[0] == "P" and not (mark in "-.,/" and after.isdigit()) else mark
        for mark, after in zip(text, text[1:] + " ", strict=False)
    )
    return " ".join("".join(kept).split()) or text


def last_number(value: Any) -> Decimal | None:
    if isinstance(value, float):
        return Decimal(str(value))
    found = _NUMBER.findall(as_text(value).replace("\N{MINUS SIGN}", "-"))
    return Decimal(re.sub("[$,]", "", found[-1])) if found else None


def _equal_as(key: Callable[[Any], Any]) -> Metric:
    return lambda answer, reference: key(answer) == (wanted := key(reference)) and wanted is not None


_NAMED = {"exact": as_text, "normalised": normalised, "normalized": normalised, "number": last_number}


def choose(metric: str | Metric) -> Metric:
    if callable(metric):
        return metric
    if metric in _NAMED:
        return _equal_as(_NAMED[metric])
    if not metric.lower().endswith(".py"):
        raise Refused(f"The metric must be exact, normalised, number or a .py file.{suggest(metric, _NAMED)}")
    from raybatch.processor.hooks import load_named

    return load_named(metric, "score")


def wilson_interval(correct: int, rows: int) -> tuple[float, float]:
    middle, spread = correct + _Z**2 / 2, _Z * math.sqrt(correct * (rows - correct) / rows + _Z**2 / 4)
    return max(0.0, (middle - spread) / (rows + _Z**2)), min(1.0, (middle + spread) / (rows + _Z**2))


def mcnemar(fixed: int, broken: int) -> float:
    """The exact two-sided p-value: the chance of so uneven a split if neither run were better."""
    count = fixed + broken
    whole = math.lgamma(count + 1) - count * math.log(2)
    chances = (math.exp(whole - math.lgamma(k + 1) - math.lgamma(count - k + 1)) for k in range(min(fixed, broken) + 1))
    return min(1.0, 2 * sum(chances))
