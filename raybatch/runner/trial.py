"""Until postprocess has worked once, a replica asks for only a few answers. A broken hook would waste them all."""

import asyncio
import random
from collections.abc import Callable, Coroutine, Iterable

from raybatch.errors import JobFailed
from raybatch.output.finished import Finished
from raybatch.records import Item
from raybatch.runner.inbox import Address

TRIAL_ROWS = 20
_FROM_EACH_PACKET = 5
_OF_THE_HOOK = ("postprocess ", "In what postprocess")


class Trial:
    def __init__(self, inbox: Address) -> None:
        self._inbox = inbox
        self._passed, self._turn = asyncio.Event(), asyncio.Lock()
        self._failures: list[str] = []
        self._chance, self._at_once = random.Random(0), _FROM_EACH_PACKET

    def witness(self, finished: Finished) -> None:
        if self._passed.is_set():
            return
        if not finished.is_failed.all():
            self._pass()
        errors = finished.errors[finished.is_failed & ~finished.is_merged]
        self._failures += [error for error in errors if error.startswith(_OF_THE_HOOK)]

    def _pass(self) -> None:
        self._passed.set()
        self._inbox.pass_trial.remote(True)

    async def answer(self, items: Iterable[Item], ask: Callable[[Iterable[Item]], Coroutine[None, None, None]]) -> None:
        """`ask` returns once its rows have been witnessed."""
        pending: list[asyncio.Task[None]] = []
        while True:
            async with self._turn:  # the packets take turns, because rows that lie together often fail together
                if not self._passed.is_set() and len(self._failures) >= TRIAL_ROWS:
                    await self._stop_unless_it_works_elsewhere()
                if not self._passed.is_set() and (items := list(items)):
                    chosen = self._chosen(len(items))
                    pending.append(asyncio.create_task(ask([items[index] for index in sorted(chosen)])))
                    items = [item for index, item in enumerate(items) if index not in chosen]
                    await self._await_a_verdict(pending[-1])
                if self._passed.is_set() or not items:
                    break
        await asyncio.gather(ask(items), *pending)

    def _chosen(self, count: int) -> set[int]:
        """From all over the packet. One that the trial could use up keeps its order."""
        if count <= max(TRIAL_ROWS, self._at_once):
            return set(range(min(count, self._at_once)))
        return set(self._chance.sample(range(count), self._at_once))

    async def _await_a_verdict(self, asking: asyncio.Task[None]) -> None:
        known, passing = len(self._failures), asyncio.create_task(self._passed.wait())
        await asyncio.wait([asking, passing], return_when=asyncio.FIRST_COMPLETED)
        passing.cancel()
        if asking.done():
            asking.result()
        # Rows that fail before the hook say nothing of it.
        self._at_once = _FROM_EACH_PACKET if len(self._failures) > known else 2 * self._at_once

    async def _stop_unless_it_works_elsewhere(self) -> None:
        if not await self._inbox.pass_trial.remote(False):
            raise JobFailed(
                f"postprocess failed on each of the first {len(self._failures)} answers, so no more are asked for; "
                f"--max-error-rate 1 goes on regardless. {' '.join(self._failures[0][:3000].split())}"
            )
        self._pass()
