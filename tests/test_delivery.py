"""A driver that falls behind holds the replicas back, and can always catch up."""

import asyncio
import math
import pickle
from functools import partial
from unittest import mock

import pyarrow as pa
import pytest
import ray

from raybatch.output.finished import Finished
from raybatch.pipeline.packets import BlockRows
from raybatch.pipeline.replica import Launch
from raybatch.records import Item, Request
from raybatch.runner.delivery import DeliveringReplica, put
from raybatch.runner.inbox import Inbox, calls_at_once
from tests.support.helpers import HANG_SECONDS, numbered
from tests.support.stand_in import StandIn
from tests.test_commit_protocol import Session


def laid_out(items, text=""):
    return Finished.of(items, pa.table({"text": [text] * len(items)}))


def test_a_replica_gathers_its_rows_while_the_inbox_is_full(monkeypatch):
    monkeypatch.setattr("raybatch.runner.delivery.DELIVERY_SECONDS", 0.001)
    monkeypatch.setattr("raybatch.pipeline.replica.collect_garbage_less_often", lambda: None)
    monkeypatch.setattr(ray, "get_runtime_context", lambda: mock.Mock(was_current_actor_reconstructed=False))
    items = [Item(index, {}, request=Request([{"content": "q"}])) for index in range(50)]
    sent = []

    async def deliver():
        has_room = asyncio.Event()

        async def take(positions, *_):
            sent.append(positions.tolist())
            if sum(map(len, sent)) == len(items):
                has_room.set()
            await has_room.wait()

        launch = Launch(partial(StandIn, capacity=1, seconds=0.002))
        layout = mock.Mock(finished=laid_out, **{"columns.has_postprocess": False})
        replica = DeliveringReplica(launch, list, layout, mock.Mock(**{"put.remote": take}), is_on_trial=False)
        await replica(BlockRows(items, 0).packet(items))

    asyncio.run(deliver())
    assert len(sent) == 2 and sent[0] + sent[1] == list(range(50))


@pytest.mark.slow
@pytest.mark.usefixtures("local_ray")
def test_the_driver_reaches_an_inbox_at_which_all_deliveries_of_64_replicas_wait():
    count = 64 * 17
    inbox = ray.remote(num_cpus=0, max_concurrency=calls_at_once(64 * 16))(Inbox).remote(count)
    for position in range(count):
        finished = laid_out([Item(position, {})], "" if position else "x" * (5 << 20))
        inbox.put.remote(finished.positions, pickle.dumps(finished), True)
    taken = []
    while len(taken) < count:
        deliveries = ray.get(inbox.news.remote(1), timeout=HANG_SECONDS).deliveries
        assert len(deliveries) <= 1
        taken += [position for each in deliveries for position in pickle.loads(each).positions]
    assert sorted(taken) == list(range(count))
    ray.kill(inbox)


def test_rows_that_share_a_value_count_in_full_while_their_columns_are_unknown(tmp_path):
    text = "x" * (1 << 20)
    finished = Finished.of([Item(position, {"text": text}, size=len(text)) for position in range(40)])
    data = pickle.dumps(finished)
    ledger = Session(numbered(tmp_path / "in.jsonl", 50), tmp_path / "out").ledger
    with mock.patch("raybatch.runner.ledger.COMMIT_SECONDS", math.inf):
        ledger.admit([finished], len(data))
        assert len(data) < 2 << 20 and ledger.is_time_to_commit

    async def deliver_twice():
        inbox = Inbox(50)
        address = mock.Mock(**{"put.remote": inbox.put})
        await put(address, finished, data)
        second = asyncio.create_task(put(address, finished, data))
        await asyncio.sleep(0)
        assert len((await inbox.news(0)).deliveries) == 1
        await second

    asyncio.run(deliver_twice())
