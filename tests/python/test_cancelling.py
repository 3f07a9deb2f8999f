"""A cancelled receive leaves its message for the next one."""

import asyncio
import contextlib
import random
import threading

import numpy as np
import pytest
import torch
from conftest import eventually

import tensorferry as ferry


async def cancel_once_done(future, send):
    """The message comes while the loop is busy, and the task is cancelled before it wakes."""
    task = asyncio.ensure_future(future)
    await asyncio.sleep(0)
    send()
    eventually(future.done)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


@pytest.mark.parametrize("size", [4, 100_000])
@pytest.mark.parametrize("first_has_out", [False, True])
@pytest.mark.parametrize("next_out", ["none", "the same", "another"])
def test_next_receive_gets_the_message_whatever_its_buffer(pair, size, first_has_out, next_out):
    buffer = torch.zeros(size)
    first = pair.b.irecv("x", source="a/0", out=buffer if first_has_out else None)
    asyncio.run(
        cancel_once_done(first, lambda: pair.a.send("x", torch.ones(size), to="b/0", meta="one"))
    )
    with pytest.raises(ferry.Cancelled):
        first.wait()
    later = pair.a.isend("x", torch.full((size,), 2.0), to="b/0")
    buffer.fill_(-1)
    out = {"none": None, "the same": buffer, "another": torch.zeros(size, 2)[:, 0]}[next_out]
    message = pair.b.recv_message("x", source=ferry.ANY, out=out)
    assert (message.meta, message.source) == ("one", pair.a.worker_name)
    assert torch.equal(message.value, torch.ones(size))
    assert pair.b.recv("x", source="a/0")[0] == 2
    later.wait()


@pytest.mark.parametrize("woken", [False, True])
def test_buffer_may_be_used_again_as_soon_as_the_task_is_cancelled(pair, woken):
    async def main():
        buffer = np.zeros(2)
        first = pair.b.irecv("x", source="a/0", out=buffer)
        task = asyncio.ensure_future(first)
        await asyncio.sleep(0)
        for value in 1.0, 2.0:
            pair.a.send("x", np.full(2, value), to="b/0")
        while woken and not task._fut_waiter.done():
            await asyncio.sleep(0)
        task.cancel()
        got = [pair.b.recv("x", source="a/0", out=buffer)[0] for _ in range(2)]
        with pytest.raises(asyncio.CancelledError):
            await task
        return got

    assert asyncio.run(main()) == [1, 2]


def test_polling_gets_a_message_that_takes_longer_than_each_poll(pair):
    source, out = np.arange(1 << 24), np.zeros(1 << 24, int)

    async def poll():
        for polls in range(20_000):
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(pair.b.irecv("x", source="a/0", out=out), 0.001)
                return polls
        return 0

    sending = pair.a.isend("x", source, to="b/0")
    assert asyncio.run(poll()) > 0
    assert np.array_equal(out, source)
    sending.wait()


def test_receive_that_already_waits_gets_it(pair):
    first, second = (pair.b.irecv("x", source="a/0") for _ in range(2))
    asyncio.run(cancel_once_done(first, lambda: pair.a.send("x", {"w": np.ones(2)}, to="b/0")))
    assert second.wait()["w"].tolist() == [1, 1]


def test_end_of_a_stream_is_not_lost_either(pair):
    first = pair.b.irecv("x", source=ferry.ANY)
    asyncio.run(cancel_once_done(first, lambda: pair.a.end("x", to="b/0")))
    with pytest.raises(ferry.EndOfStream):
        pair.b.recv("x", source=ferry.ANY)


def test_task_that_is_cancelled_before_it_begins_takes_nothing(pair):
    async def main():
        pair.a.send("x", np.ones(2), to="b/0")
        for _ in range(2):
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(pair.b.irecv("x", source="a/0", out=np.zeros(2)), 0)

    asyncio.run(main())
    assert pair.b.recv("x", source="a/0").tolist() == [1, 1]


def test_dropped_receive_that_allocates_leaves_its_message(pair):
    pair.a.send("x", np.ones(2), to="b/0")
    assert pair.b.irecv("x", source="a/0").done()
    assert pair.b.recv("x", source="a/0", out=np.zeros(2)).tolist() == [1, 1]


@pytest.mark.parametrize(("size", "count"), [(4, 600), (1 << 19, 150)])
def test_every_message_comes_once_and_in_order_under_wait_for(pair, size, count):
    choose, sent = random.Random(size), []
    due = threading.Semaphore(0)

    def send_all():
        for number in range(count):
            due.acquire()
            pair.a.send("x", np.full(size, number), to="b/0")
            sent.append(number)

    async def receive_all():
        timeouts = 0
        for number in range(count):
            due.release()
            limit = choose.uniform(1e-5, 1e-4)
            while True:
                out = choose.choice([None, np.empty(size, int)])
                try:
                    got = await asyncio.wait_for(pair.b.irecv("x", source="a/0", out=out), limit)
                    break
                except asyncio.TimeoutError:
                    timeouts, limit = timeouts + 1, 2 * limit
                    assert limit < 60
            assert (got == number).all()
        return timeouts

    sender = threading.Thread(target=send_all, daemon=True)
    sender.start()
    assert asyncio.run(receive_all()) > 0
    sender.join()
    assert sent == list(range(count))
