"""Reads the value of an Excel cell, with the dates and the padded ids that its number format stands for."""

import datetime
import re
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

_ESCAPED = re.compile(r"_x(00[01][0-9A-Fa-f]|005F)_")  # a control character, or an underscore that looks like one
_LITERAL_OR_STYLE = re.compile(r'"[^"]*"|\\.|\[[^\]]*\]')
_COLOUR_OR_LOCALE = re.compile(r"\[(?:[A-Za-z ]+\d*|\$-[^\]]*)\]")
_DIGIT_PLACE = re.compile(r"#|(?<![.,0])0")  # other than in the fraction of a second
_SHORT_AND_LONG = re.compile(r"\[<=(\d+)\]([^;]*);([^;]*)")  # as Excel's formats for postal codes and phone numbers are
_MASK_TOKEN = re.compile(r'"([^"]*)"|\\(.)|_.|(.)', re.DOTALL)
# Built-in dates and times of East Asian and Thai versions of Excel, which openpyxl takes for plain numbers.
_LOCAL_DATE_FORMATS = frozenset((*range(27, 37), *range(50, 59), *range(71, 82)))

_Mask = list[tuple[str, str]]  # each part is a digit's place ("0" or "#"), or else a text

# With the empty ones before the last of each row.


def value_of(cell: Any) -> object:
    """Return an openpyxl cell's stored value, except that an id keeps the zeros and marks of its format.

    A date has no time only where it is midnight and its format shows none.
    """
    value = cell.value
    if isinstance(value, str):
        text = _ESCAPED.sub(lambda found: chr(int(found[1], 16)), value)
        return text.replace("\r\n", "\n")
    if type(value) in (int, float) and (convert := _date_converter(cell.number_format, cell.style_array.numFmtId)):
        with suppress(OverflowError, ValueError):  # a number such as 20240301 is past the last date, and stays
            value = convert(value, cell.parent.parent.epoch)
    if isinstance(value, datetime.datetime):
        is_a_day = value.time() == datetime.time() and not _shows_time(_format_of(cell))
        return value.date() if is_a_day else value
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**63:
        value = int(value)
    if type(value) is int and value >= 0:
        return _as_an_id(value, _format_of(cell)) or value
    return value


def _format_of(cell: Any) -> str:
    return str(cell.number_format or "General")


def _codes_of(number_format: str) -> str:
    return _LITERAL_OR_STYLE.sub("", number_format.partition(";")[0])


@lru_cache(1024)
def _shows_time(number_format: str) -> bool:
    return bool(re.search("[hsHS]", _codes_of(number_format)))


@lru_cache(1024)
def _date_converter(number_format: str, format_id: int) -> Callable[[float, datetime.datetime], object] | None:
    """Return what makes a date, a time or a duration of a number with this format, or None if it is a number's."""
    from openpyxl.styles.numbers import is_date_format, is_timedelta_format
    from openpyxl.utils.datetime import from_excel

    # openpyxl alone takes the letters in 0.00 USD for seconds and days.
    is_a_date = is_date_format(number_format) and not _DIGIT_PLACE.search(_codes_of(number_format))
    if is_a_date or format_id in _LOCAL_DATE_FORMATS:
        return partial(from_excel, timedelta=is_timedelta_format(number_format))
    return None


def _as_an_id(number: int, number_format: str) -> str | None:
    """Return the number's digits in the places of its format, or None if that is no format for an id."""
    if sections := _SHORT_AND_LONG.fullmatch(number_format):
        number_format = sections[2] if number <= int(sections[1]) else sections[3]
    if not (mask := _mask_of(number_format)):
        return None
    digits = list(str(number).lstrip("0"))
    first_place = next(index for index, (place, _) in enumerate(mask) if place)
    parts = []
    for index, (place, text) in reversed(list(enumerate(mask))):
        if place:
            text = digits.pop() if digits else place.strip("#")
        # The first place also takes the digits for which there is no other.
        parts.append("".join(digits) + text if index == first_place else text)
    return "".join(reversed(parts)).strip()


@lru_cache(1024)
def _mask_of(number_format: str) -> _Mask | None:
    """Parse a format that pads or groups digits, such as 00000 or (###) ###-####. Any other gives None."""
    section = _COLOUR_OR_LOCALE.sub("", number_format.partition(";")[0])
    tokens = _MASK_TOKEN.findall(section)
    codes = "".join(code for _, _, code in tokens)
    if re.search(r"[A-Za-z,%?@*\[]", codes) or codes.count(".") == 1:  # a single point is a decimal point
        return None
    mask = [(code, "") if code in ("0", "#") else ("", quoted + escaped + code) for quoted, escaped, code in tokens]
    places = "".join(place or " " for place, text in mask if place or text).strip()
    is_of_thousands = re.fullmatch("(#+ )+##0", places)
    return mask if (places.count("0") > 1 or " " in places) and not is_of_thousands else None
