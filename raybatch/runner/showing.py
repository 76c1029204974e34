"""A worker's part in keeping a few prompts, for the run's report."""

from collections.abc import Iterable
from contextlib import suppress

from raybatch.excerpts import clipped
from raybatch.output.prompts import KEPT_CHARACTERS
from raybatch.output.records import PromptRecord
from raybatch.records import Item
from raybatch.request.showing import as_sent
from raybatch.runner.inbox import Address
from raybatch.runtime.credentials import scrub


def show_prompts(inbox: Address, items: Iterable[Item]) -> None:
    """Before the last stage, which drops the requests."""
    prompts = []
    for item in items:
        if item.request:
            with suppress(Exception):  # a row may hold anything, and no result depends on this
                text = (item.result and item.result.prompt) or as_sent(item.request)
                text = clipped(scrub(text), KEPT_CHARACTERS).encode(errors="backslashreplace").decode()
                prompts.append(PromptRecord(position=item.position, text=text))
    if prompts:
        inbox.show.remote(prompts)
