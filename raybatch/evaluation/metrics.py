"""Defines the metrics that score one answer, and the statistics over many scores."""

import inspect
import json
import math
import numbers
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal

from raybatch import column_types
from raybatch.column_types import to_json
from raybatch.errors import Refused, suggest

Metric = Callable[[object, object], object]

_NUMBER = re.compile(
    r"(?:(?<![\w)}])-)?[$€£¥]?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d{1,3}\b)?"
    r"(?:/\d{1,15}(?![\d/]|\.\d))?"
)
_MINUS = "[\N{MINUS SIGN}\N{EN DASH}\N{FULLWIDTH HYPHEN-MINUS}]"
_NUMBER_SPELLINGS = {
    r"(?<=\d)(?:\{,\}|,\\!|\\[,; ]|[\u00a0\u2009\u202f])(?=\d{3}(?!\d))": ",",  # between thousands
    r"\\[dt]?frac\{(-?[\d,]+)\}\{(\d+)\}": r"\1/\2",
    r"\{\.\}": ".",
    r"\\\$": "$",
    _MINUS: "-",
}
# Marks that are part of a value, as in -1.5, -$5, C# and the grade A-.
_MEANINGFUL_MARK = re.compile(r"[-.,/](?=\d)|-(?=[.$€£¥]\d)|(?<=\b[a-z])[-#](?!\w)")
_EXPONENT = re.compile("(?<=\\d)(?=[⁰¹²³⁴-⁹])")
_Z = 1.959964  # for 95%
_T_QUANTILES = (12.7062, 4.30265, 3.18245, 2.77645)  # for 95%, at 1 to 4 degrees of freedom


def as_text(value: object) -> str:
    """Return a value as canonical text, so that 3, 3.0 and "3" are one answer, whichever type a file gave them."""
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
    """Return the text without letter case, extra space or punctuation. Marks that change its meaning stay."""
    text = _EXPONENT.sub("^", re.sub(_MINUS, "-", as_text(value)))  # or NFKC would make 102 of 10²
    text = unicodedata.normalize("NFKC", text).casefold()
    meaningful = {found.start() for found in _MEANINGFUL_MARK.finditer(text)}
    kept = (
        " " if unicodedata.category(mark)[0] == "P" and index not in meaningful else mark
        for index, mark in enumerate(text)
    )
    return " ".join("".join(kept).split()) or text


def last_number(value: object) -> Decimal | None:
    """Return the last number in a text, or None. It may be a fraction, an amount of money, or in LaTeX."""
    if isinstance(value, float):
        return Decimal(str(value))
    text = as_text(value)
    for spelling, usual in _NUMBER_SPELLINGS.items():
        text = re.sub(spelling, usual, text)
    if not (found := list(_NUMBER.finditer(text))):
        return None
    numerator, _, denominator = re.sub("[$€£¥,]", "", found[-1][0]).partition("/")
    if not denominator:
        return Decimal(numerator)
    is_a_fraction = int(denominator) and not text[: found[-1].start()].endswith("/")  # and not the end of a date
    return Decimal(numerator) / int(denominator) if is_a_fraction else Decimal(denominator)


def as_score(returned: object) -> float:
    """Turn what a metric returned into a score: a number as it is, and a match, a set or the like by its truth."""
    returned = returned.item() if hasattr(returned, "item") else returned
    if inspect.iscoroutine(returned):
        returned.close()
        raise ValueError("it is an async function")
    if isinstance(returned, str | tuple | dict) and returned:  # "no" and (False, "why") are true
        raise ValueError(f"it returned {returned!r:.80}, which is neither a number nor True or False")
    if isinstance(returned, bool) or not isinstance(returned, numbers.Real | Decimal):
        return int(bool(returned))
    if not math.isfinite(returned):
        raise ValueError(f"it returned {returned}")
    return returned if isinstance(returned, int) else float(returned)


def as_number(value: object) -> float | None:
    """Return a value as a number, or None if it is missing. Text is parsed, as choices and a CSV's cells are text."""
    value = column_types.as_text(value)
    if isinstance(value, str):
        value = value.strip() or None
    try:
        number = math.nan if value is None else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.inf
    if math.isinf(number):
        raise ValueError(f"{value!r:.80} is no number")
    return None if math.isnan(number) else number


def is_compound(value: object) -> bool:
    return isinstance(value, list | tuple | dict)


def parse_json(value: object) -> object:
    """Return the list or the mapping that a text holds as JSON, and any other value as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _equal_as(key: Callable[[object], object]) -> Metric:
    """Return a metric that is true where the answer and the reference have the same `key`, element by element."""

    def apply_key(value: object) -> object:
        if isinstance(value, dict):
            return {name: apply_key(each) for name, each in value.items()}
        if isinstance(value, list | tuple):
            return list(map(apply_key, value))
        return None if value is None else key(value)

    def is_equal(answer: object, reference: object) -> bool:
        if is_compound(answer) or is_compound(reference):
            return apply_key(parse_json(answer)) == apply_key(parse_json(reference))
        return key(answer) == (wanted := key(reference)) and wanted is not None

    return is_equal


BUILTIN_KEYS = {"exact": as_text, "normalised": normalised, "normalized": normalised, "number": last_number}


def is_builtin(metric: str | Metric) -> bool:
    """True for the built-in metrics that say right or wrong: exact, normalised and number."""
    return isinstance(metric, str) and metric in BUILTIN_KEYS


def choose(metric: str | Metric) -> Metric:
    """Return the metric for a built-in name, a .py file or a function."""
    if callable(metric):
        return metric
    if metric in BUILTIN_KEYS:
        return _equal_as(BUILTIN_KEYS[metric])
    if not metric.lower().endswith(".py"):
        hint = suggest(metric, [*BUILTIN_KEYS, "mean"])
        raise Refused(f"The metric must be exact, normalised, number, mean or a .py file.{hint}")
    from raybatch.user_code.loading import load_named

    return load_named(metric, "score")


def answers_in(value: object) -> list[object] | None:
    """Return the answers in a list, which a CSV holds as JSON, or None for any other value.

    Those of the column `responses` are their texts.
    """
    if not isinstance(found := parse_json(value), list | tuple):
        return None
    return [each["text"] if isinstance(each, dict) and "finish_reason" in each else each for each in found]


def commonest(answers: Sequence[object], key: Callable[[object], object]) -> object:
    """Return the first answer of those whose key is the commonest. An answer without a key has no vote."""
    keyed = [(as_text(own), each) for each in answers if each is not None and (own := key(each)) is not None]
    votes = Counter(own for own, _ in keyed)
    return max(keyed, key=lambda pair: votes[pair[0]])[1] if keyed else None


def wilson_interval(correct: int, rows: int) -> tuple[float, float]:
    """Return Wilson's 95% confidence interval for a share of correct rows."""
    middle = correct + _Z**2 / 2
    spread = _Z * math.sqrt(correct * (rows - correct) / rows + _Z**2 / 4)
    return max(0.0, (middle - spread) / (rows + _Z**2)), min(1.0, (middle + spread) / (rows + _Z**2))


@dataclass
class RunningMean:
    """Computes a mean and its variance one value at a time, by Welford's method."""

    count: int = 0
    total: float = 0
    squares: float = 0  # of the distances from the mean

    def add(self, value: float) -> None:
        before = self.value or 0
        self.count += 1
        self.total += value
        self.squares += (value - before) * (value - self.total / self.count)

    @property
    def value(self) -> float | None:
        return self.total / self.count if self.count else None

    @property
    def interval(self) -> tuple[float, float] | None:
        """Student's 95% confidence interval, or None for fewer than two values."""
        if self.count < 2:
            return None
        spread = _t_quantile(self.count - 1) * math.sqrt(max(0.0, self.squares) / (self.count - 1) / self.count)
        return self.total / self.count - spread, self.total / self.count + spread


def _t_quantile(freedom: int) -> float:
    """Return Student's t for 95%. Beyond the first few degrees, a series in 1 / freedom is right to four digits."""
    if freedom <= len(_T_QUANTILES):
        return _T_QUANTILES[freedom - 1]
    return _Z + sum(term / freedom**power for power, term in enumerate((2.37227, 2.8225, 2.55585, 1.58953), 1))


def mcnemar(fixed: int, broken: int) -> float:
    """Return McNemar's exact two-sided p-value: the chance of so uneven a split if neither run were better."""
    count = fixed + broken
    whole = math.lgamma(count + 1) - count * math.log(2)
    chances = (math.exp(whole - math.lgamma(k + 1) - math.lgamma(count - k + 1)) for k in range(min(fixed, broken) + 1))
    return min(1.0, 2 * sum(chances))
