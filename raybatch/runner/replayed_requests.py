"""Shows a change to what a program, or a later step's preprocess, reads by itself.

The journal keeps all the answers of a few rows, with a hash of their requests. A resume runs those rows again on
their stored answers, and compares.
"""

import asyncio
import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor

from raybatch.datatypes import Item, OnText, Request, Result
from raybatch.errors import JobFailed, RowError
from raybatch.output.journal import NO_POSITION, Journal
from raybatch.pipeline.programs.calls import CallTarget
from raybatch.pipeline.programs.runner import SAMPLE_ROWS, ProgramRunner, ProgramSpec
from raybatch.pipeline.replica import Replica
from raybatch.runner.changes import Change
from raybatch.runner.consistency import rows_at
from raybatch.runner.plan import Plan

_MAX_SECONDS = 20  # for one replay, after which nothing is compared
_PROCESSES = 3  # in which the code must give the same new requests, or it is random by design


def changes_in(plan: Plan, spec: ProgramSpec, journal: Journal) -> list[Change]:
    """Return the change that the journal's sample shows, if any."""
    if not spec.sample_key:
        return []
    entries = (value for _, key, value in journal.entries(NO_POSITION, NO_POSITION + 1) if key == spec.sample_key)
    stored = dict(list(dict(map(json.loads, entries)).items())[:SAMPLE_ROWS])
    if not stored:
        return []
    items = rows_at(plan, stored)
    for item in items:
        item.journal = {key: value for _, key, value in journal.entries(item.position, item.position + 1)}
    now = _hashes(spec, items)
    changed = [position for position, found in sorted(now.items()) if found != stored[position]]
    if not changed or any(_hashes(spec, items) != now for _ in range(_PROCESSES - 1)):
        return []
    description = f"row {changed[0] + 1:,} now makes other requests, so what your code reads or an image has changed"
    return [Change(description, "requests")]


class _NoAnswers:
    """An engine that fails every request, since the journal has all that an unchanged row asks."""

    capacity = SAMPLE_ROWS

    async def answer(self, request: Request, on_text: OnText | None = None) -> Result:
        raise RowError("This request is new.")

    async def close(self) -> None:
        """Do nothing."""


def _hashes(spec: ProgramSpec, items: list[Item]) -> dict[int, str]:
    """Return the hash of each row's requests, as the code makes them in new processes."""
    targets = [CallTarget(each.name) for each in spec.targets]

    async def replay() -> dict[int, str]:
        runner = ProgramRunner(ProgramSpec(spec.start, targets, is_replay=True), Replica(_NoAnswers))
        try:
            async with asyncio.timeout(_MAX_SECONDS):
                await runner.answer(map(dataclasses.replace, items))
        except (TimeoutError, ValueError, JobFailed):  # the code has hung or crashed, which the run itself will show
            return {}
        finally:
            await runner.close()
        return runner.request_hashes

    with ThreadPoolExecutor(1) as thread:  # a notebook's own thread has an event loop already
        return thread.submit(asyncio.run, replay()).result()
