"""How many of the engines' slots the server's batches take."""

import asyncio
from types import SimpleNamespace

from raybatch.datatypes import Request, Result
from raybatch.server import request_dispatch
from raybatch.server.options import ServeOptions


def test_batches_take_nearly_all_slots_and_leave_a_quarter_for_a_minute_after_a_live_request(monkeypatch):
    async def settled():
        for _ in range(2000):
            await asyncio.sleep(0)
        return model.batch

    async def answer(*routing, request):
        if not request.prompt:
            await answers.acquire()
        return Result([], 1, 1)

    async def let_end(count):
        for _ in range(count):
            answers.release()
        return await settled()

    async def scenario():
        waiting = [asyncio.create_task(model.answer([Request()], is_batch=True)) for _ in range(400)]
        assert await settled() == 124
        await model.answer([Request(prompt="live")])
        assert await let_end(50) == 96
        monkeypatch.setattr(request_dispatch, "_LIVE_SECONDS", 0)
        assert await let_end(1) == 124
        assert await let_end(349) == 0 and all(each.done() for each in waiting)

    answers, handle = asyncio.Semaphore(0), SimpleNamespace(answer=SimpleNamespace(remote=answer))
    model = request_dispatch.RequestDispatcher(
        handle, ServeOptions(model="any", data_dir="unused"), 128, classifies_images=False
    )
    asyncio.run(scenario())
