"""JSON Schema's string formats. jsonschema skips several of the usual ones unless further packages are installed."""

import datetime
import functools
import re

import jsonschema

_TIME = r"([01]\d|2[0-3]):[0-5]\d:([0-5]\d|60)(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"  # RFC 3339
_LABEL = r"[a-z\d]([a-z\d-]{0,61}[a-z\d])?"
_HOSTNAME = rf"(?=.{{1,253}}\Z){_LABEL}(\.{_LABEL})*"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"
_SCHEME = r"[a-z][a-z\d+.-]*:"
_URI_TEXT = r"([\w.~:/?#\[\]@!$&'()*+,;=-]|%[\da-f]{2})*"
_IRI_TEXT = r'[^\s<>"\\^`{|}]*'
_FORMAT_PATTERNS = {
    "time": _TIME,
    "duration": r"P(\d+W|(?=.)(\d+Y)?(\d+M)?(\d+D)?(T(?=.)(\d+H)?(\d+M)?(\d+(\.\d+)?S)?)?)",
    "hostname": _HOSTNAME,
    "email": rf'({_ATOM}(\.{_ATOM})*|"[^\n]*")@({_HOSTNAME}|\[[\w:.]+])',
    "uri": _SCHEME + _URI_TEXT,
    "uri-reference": _URI_TEXT,
    "iri": _SCHEME + _IRI_TEXT,
    "iri-reference": _IRI_TEXT,
    "json-pointer": r"(/([^/~]|~[01])*)*",
}


def _matches_format(pattern: str, value: object) -> bool:
    """True if a value matches a format's pattern. A format says nothing of a value that is no string."""
    return not isinstance(value, str) or bool(re.fullmatch(pattern, value, re.IGNORECASE | re.ASCII))


def _is_date_time(value: object) -> bool:
    if not isinstance(value, str):
        return True
    return _matches_format(rf"\d{{4}}-\d\d-\d\dT{_TIME}", value) and bool(datetime.date.fromisoformat(value[:10]))


# jsonschema skips several of the usual string formats unless further packages are installed.
FORMAT_CHECKER = jsonschema.FormatChecker()
FORMAT_CHECKER.checks("date-time", raises=ValueError)(_is_date_time)
for _name, _pattern in _FORMAT_PATTERNS.items():
    FORMAT_CHECKER.checks(_name)(functools.partial(_matches_format, _pattern))
