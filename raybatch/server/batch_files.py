"""Checks a batch's input that is given as a path or URL below one of the operator's input roots."""

import os

from raybatch import storage
from raybatch.errors import describe
from raybatch.server.exchange import ApiError


def is_elsewhere(input_file_id: str) -> bool:
    """Return whether a batch's input is a path or a URL, and not the id of an upload."""
    return "/" in input_file_id


def check_input(given: str, roots: list[str]) -> str:
    """Return the real location of an input, which must be a file below one of the roots.

    Nothing outside the roots is opened, so a refusal does not tell what is there.
    """
    # fsspec reads "::" as a chain of file systems, and some stores resolve "..".
    is_plain = given.isprintable() and "::" not in given and ".." not in given.split("/")
    url = _real(given) if is_plain and ("://" in given or os.path.isabs(given)) else ""
    if not url.startswith(tuple(f"{_real(root).rstrip('/')}/" for root in roots)):
        raise ApiError(403, "That input is not below a root that the operator has listed.", param="input_file_id")
    try:
        fs, path = storage.locate(url)
        is_file = storage.info(fs, path)["type"] == "file"
    except FileNotFoundError:
        is_file = False
    except Exception as error:
        raise ApiError(503, f"Cannot read {given}: {describe(error)}", param="input_file_id") from None
    if not is_file:
        raise ApiError(404, f"There is no file {given}.", "not_found", "input_file_id")
    return url


def _real(place: str) -> str:
    return place if "://" in place else os.path.realpath(os.path.expanduser(place))
