"""A stage that calls a hook, run where the hook can neither crash nor hang the worker."""

import dataclasses
import itertools
import math
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from raybatch.errors import describe
from raybatch.records import Item
from raybatch.user_code.isolation import Isolated, Lost, place_for

Stage = Callable[[Item], Item]

_ROWS_AT_ONCE, _BYTES_AT_ONCE = 256, 4 << 20
_MOST_LOSSES = 10

_processes: dict[str, tuple[str, Isolated]] = {}  # by the hook's name. One outlasts a task, with what its hook loaded


@dataclass(frozen=True)
class Guard:
    name: str
    hook: Any  # a Shipped; without one, a stage runs in the worker
    timeout: float | None = None
    is_persistent: bool = False
    _job: str = field(default_factory=lambda: uuid.uuid4().hex)

    def map(self, stage: Stage, items: Iterable[Item]) -> Iterator[Item]:
        return self._isolated(stage, iter(items)) if self.hook else map(stage, items)

    def _isolated(self, stage: Stage, items: Iterator[Item]) -> Iterator[Item]:
        if _processes.get(self.name, ("", None))[0] != self._job:
            most_losses = math.inf if self.is_persistent else _MOST_LOSSES
            _processes[self.name] = self._job, place_for(self.hook, self.name, self.timeout, most_losses)
        process, start = _processes[self.name][1], partial(_loaded, self.hook, stage)
        for some in in_lots(items, _ROWS_AT_ONCE, _BYTES_AT_ONCE):
            for item, made in zip(some, process.map(start, some, _label), strict=True):
                # A stage calls no hook for a row that has failed.
                yield stage(dataclasses.replace(item, error=describe(made, 2000))) if isinstance(made, Lost) else made


def _loaded(hook: Any, stage: Stage) -> Stage:
    hook.load()  # so that its imports do not count as the first row's time
    return stage


def _label(item: Item) -> str:
    return f"row {item.position + 1:,} ({item.row!r:.120})"


def in_lots(items: Iterator[Item], most_rows: int, most_bytes: int) -> Iterator[list[Item]]:
    while True:
        lot, size = [], 0
        for item in itertools.islice(items, most_rows):
            lot.append(item)
            if (size := size + item.size) >= most_bytes:
                break
        if not lot:
            return
        yield lot
