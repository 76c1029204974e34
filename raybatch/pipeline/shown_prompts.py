"""Makes the records of the few prompts that a run keeps for its report."""

from contextlib import suppress

from raybatch.datatypes import Item
from raybatch.excerpts import shorten
from raybatch.output.metadata import PromptRecord
from raybatch.output.request_log import KEPT_CHARACTERS
from raybatch.request.messages import format_request
from raybatch.runtime.credentials import scrub


def prompt_of(item: Item, position: int, step: str = "") -> PromptRecord | None:
    """Return the prompt of an answered item, as the model read it."""
    assert item.request
    with suppress(Exception):  # a row may hold anything, and no result depends on this
        text = (item.result and item.result.prompt) or format_request(item.request)
        text = shorten(scrub(text), KEPT_CHARACTERS).encode(errors="backslashreplace").decode()
        return PromptRecord(position=position, text=text, step=step)
    return None
