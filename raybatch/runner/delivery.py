"""The runner's replica, which finishes its rows and leaves them in the inbox as they come."""

import asyncio
import pickle
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa
import ray.cloudpickle

from raybatch.errors import JobFailed, describe
from raybatch.output.positions import Positions
from raybatch.processor.replica import Launch, Replica, unpack
from raybatch.records import Item, restore
from raybatch.runner.layout import Layout

DELIVERY_SECONDS = 0.25


class DeliveringReplica(Replica):
    def __init__(self, launch: Launch, finisher: Callable[[Item], Item], layout: Layout, inbox: Any) -> None:
        super().__init__(launch)
        self._finisher, self._layout, self._inbox = finisher, layout, inbox
        # A hook may wait for something, which must not stop the engine, and it need not be thread-safe.
        self._hook_thread = ThreadPoolExecutor(1) if layout.has_postprocess else None
        self._answered: list[Item] = []  # of all packets, so that the inbox gets few and large deliveries
        self._deliveries: set[asyncio.Task[None]] = set()
        self._clock: asyncio.Task[None] | None = None
        inbox.announce_replica.remote()

    async def __call__(self, packets: pa.Table) -> pa.Table:
        self._clock = self._clock or asyncio.create_task(self._deliver_regularly())
        items: Iterable[Item] = _items_of(packets)
        if self.is_successor:  # Ray sends it the whole of each packet that the lost replica had begun
            items = await self._undelivered(list(items))
        try:
            await self.answer(items, self._answered.append)
        finally:
            self._begin_delivery()
            await asyncio.gather(*self._deliveries)
        return pa.table({"packets": [1]})

    async def _undelivered(self, items: list[Item]) -> list[Item]:
        delivered = await self._inbox.delivered.remote(np.array([item.position for item in items]))
        return [item for item, is_delivered in zip(items, delivered, strict=True) if not is_delivered]

    async def _deliver_regularly(self) -> None:
        while True:
            await asyncio.sleep(DELIVERY_SECONDS)
            if not self._deliveries:  # so that there is at most one more of them than of packets
                self._begin_delivery()

    def _begin_delivery(self) -> None:
        if self._answered:
            self._deliveries.add(delivery := asyncio.create_task(self._deliver(self._answered.copy())))
            delivery.add_done_callback(self._end_delivery)
            self._answered.clear()

    def _end_delivery(self, delivery: asyncio.Task[None]) -> None:
        if error := delivery.exception():
            # It stays in the set, so that every packet raises it. No more rows are asked meanwhile.
            self.fatal = self.fatal or JobFailed(describe(error))
        else:
            self._deliveries.remove(delivery)

    async def _deliver(self, items: list[Item]) -> None:
        thread = self._hook_thread
        finished = await asyncio.wrap_future(thread.submit(self._finish, items)) if thread else self._finish(items)
        del items  # far larger than their bytes
        await self._inbox.put.remote(*finished)

    def _finish(self, items: list[Item]) -> tuple[Positions, bytes, bool]:
        try:
            finished = self._layout.finished(list(map(self._finisher, items)))
            # Ray's own way with a table knows fewer of Arrow's types.
            data = (pickle if finished.is_laid_out else ray.cloudpickle).dumps(finished)
            return finished.positions, data, finished.is_laid_out
        except Exception as error:
            raise JobFailed(f"Cannot write the results: {describe(error)}") from None


def _items_of(packets: pa.Table) -> Iterator[Item]:
    """Lazily, because a packet that waits takes far less memory as bytes."""
    yield from restore(*unpack(packets))
