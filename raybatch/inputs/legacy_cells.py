"""Reading a workbook's cell as its format shows it, for a stored run that began with such values.

No new run uses this. It belongs with migrations.py, which lies in a layer that the readers cannot import.
"""

import datetime
import operator
import re
from decimal import ROUND_HALF_UP, Context, Decimal
from functools import lru_cache
from typing import Any

from raybatch.inputs import excel_cells

_TOKEN = re.compile(r'"([^"]*)"|\\(.)|\[\$([^-\]]*)[^\]]*\]|[_*].|\[[A-Za-z ]+\d*\]|(.)', re.DOTALL)
_PLAIN_NUMBER = re.compile(r"([#0,?]*)(?:\.([#0?]*))?")
_CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=)(-?\d+(?:\.\d+)?)\]")
_TESTS = {"<=": operator.le, ">=": operator.ge, "<>": operator.ne, "<": operator.lt, ">": operator.gt, "=": operator.eq}
_LITERAL = "\x01"  # stands for a piece of text in a format
_DIGITS = Context(prec=400, rounding=ROUND_HALF_UP)


def value_of(cell: Any) -> object:
    """Return a date, a number that its format leaves bare, or else the cell's text."""
    value = cell.value
    number_format = cell.number_format or "General"
    if isinstance(value, str):
        return excel_cells.value_of(cell)
    if isinstance(value, datetime.datetime):
        shows_time = re.search("[hs]", _parsed(number_format.partition(";")[0])[0], re.IGNORECASE)
        return value if shows_time else value.date()
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
        return f"{'-' * (value.days < 0)}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    if isinstance(value, bool) or not isinstance(value, int | float):
        return value
    number = Decimal(value) if isinstance(value, int) else Decimal(f"{value:.15g}")  # all that a spreadsheet shows
    number_format = _matching_section(number, number_format) if "[" in number_format else number_format
    if number_format not in ("General", "@") and (formatted := _formatted(number, number_format)) is not None:
        return int(formatted) if number_format == "0" else formatted
    return int(number) if number == number.to_integral_value() and abs(number) < 2**63 else float(number)


def _matching_section(number: Decimal, number_format: str) -> str:
    """Return the section of a format whose condition holds for this number.

    Excel's own formats for postal codes and telephone numbers have one section for short ones, and one for long.
    """
    if not _CONDITION.match(number_format):
        return number_format
    for section in number_format.split(";"):
        condition = _CONDITION.search(section)
        if not condition or _TESTS[condition[1]](number, Decimal(condition[2])):
            return _CONDITION.sub("", section)
    return "General"


@lru_cache(1024)
def _parsed(section: str) -> tuple[str, list[str]]:
    """Return a section's codes with a mark for each literal text, and those texts. Colours and padding are left out."""
    codes = ""
    texts = []
    for quoted, escaped, currency, code in _TOKEN.findall(section):
        if code and (code.isalnum() or code in "#?,.%/@[") and code not in "123456789":
            codes += code
        elif text := quoted or escaped or currency or code:
            codes += _LITERAL
            texts.append(text)
    return codes, texts


def _formatted(number: Decimal, number_format: str) -> str | None:
    """Return a number as its format shows it, or None for another kind of format, such as a fraction."""
    sections = number_format.split(";")
    index = 1 if number < 0 and len(sections) > 1 else 2 if number == 0 and len(sections) > 2 else 0
    codes, texts = _parsed(sections[index])
    sign = "-" * (number < 0 and not index)
    number = abs(number) * 100 ** codes.count("%")
    before, body, after = (
        re.split(r"([#0?.].*[#0?]|[#0?])", codes, maxsplit=1) if re.search("[#0?]", codes) else (codes, "", "")
    )
    if (before + after).strip(f"{_LITERAL}%"):
        return None
    if body and (plain := _PLAIN_NUMBER.fullmatch(body)):
        body = _with_decimals(number, plain[1], plain[2] or "")
    elif body and not body.strip(f"#0{_LITERAL}" + "." * (body.count(".") > 1)):
        body = _in_a_mask(number, body)
    elif body:
        return None
    literals = iter(texts)
    return sign + re.sub(_LITERAL, lambda _: next(literals), before + body + after).strip()


def _with_decimals(number: Decimal, whole: str, decimals: str) -> str:
    integer, _, fraction = f"{number.quantize(Decimal(10) ** -len(decimals), context=_DIGITS):f}".partition(".")
    integer = f"{int(integer):,}" if "," in whole and int(integer) else integer.lstrip("0")
    fraction = fraction.rstrip("0").ljust(decimals.count("0"), "0")
    return integer.zfill(whole.count("0")) + (f".{fraction}" if fraction else "")


def _in_a_mask(number: Decimal, mask: str) -> str:
    """Return a number's digits in a mask, as for a telephone number. The first place takes any extra digits."""
    digits = list(_with_decimals(number, "", ""))
    made = ""
    for code in reversed(mask):
        made = (code if code in (_LITERAL, ".") else digits.pop() if digits else code.strip("#")) + made
    return "".join(digits) + made
