"""Futures with callbacks, with asyncio's functions, and waiting for the first."""

import asyncio
import dataclasses
import queue
import threading
import weakref

import numpy as np
import pytest
from conftest import eventually

import tensorferry as ferry

ONE = np.ones(1)


def receives(pair, names="xy", **options):
    return [pair.b.irecv(name, source="a/0", **options) for name in names]


def test_callback_keeps_its_future_and_runs_once(pair):
    called = queue.SimpleQueue()
    pair.b.irecv("x", source="a/0").add_done_callback(called.put)
    pair.a.send("x", ONE, to="b/0")
    future = called.get(timeout=60)
    assert (future.result(), future.exception(), future.cancelled()) == (1, None, False)
    future.add_done_callback(lambda _: called.put(threading.current_thread()))
    assert called.get_nowait() is threading.current_thread()
    assert called.empty()
    with pytest.raises(TypeError, match="must be a function"):
        future.add_done_callback(None)


def test_removed_callback_lets_go_of_a_receive(pair):
    future, called = pair.b.irecv("x", source="a/0"), []
    for _ in range(2):
        future.add_done_callback(called.append)
    assert [future.remove_done_callback(called.append) for _ in range(2)] == [2, 0]
    del future
    assert pair.cross(ONE) == 1
    assert called == []


def test_slow_or_raising_callback_delays_no_await(pair, caplog):
    began, go_on, last = threading.Event(), threading.Event(), threading.Event()
    slow, other = receives(pair)
    slow.add_done_callback(lambda _: 1 / 0)
    slow.add_done_callback(lambda _: began.set() or go_on.wait())
    slow.add_done_callback(lambda _: last.set())
    pair.a.send("x", ONE, to="b/0")

    async def main():
        asyncio.get_running_loop().call_soon(pair.a.send, "y", ONE, "b/0")
        return await other

    try:
        assert began.wait(60)
        assert asyncio.run(main()) == 1
    finally:
        go_on.set()
    assert last.wait(60)
    assert "ZeroDivisionError" in caplog.text


def test_callback_from_a_loop_runs_in_it(pair):
    async def main():
        loops = asyncio.Queue()
        future = pair.b.irecv("x", source="a/0")
        for _ in "pending", "done":
            future.add_done_callback(lambda _: loops.put_nowait(asyncio.get_running_loop()))
            assert loops.empty()
            pair.a.send("x", ONE, to="b/0")
            assert await loops.get() is asyncio.get_running_loop()

    asyncio.run(main())


@pytest.mark.parametrize("container", [set, list])
def test_asyncio_wait_returns_the_futures_themselves(pair, container):
    async def main():
        x, y = receives(pair)
        barrier = pair.b.ibarrier("both", count=2)
        done, pending = await asyncio.wait(container([x, y, barrier]), timeout=0.01)
        assert (done, pending) == (set(), {x, y, barrier})
        pair.a.send("y", ONE, to="b/0")
        done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
        assert (done, y.result()) == ({y}, 1)
        pair.a.end("x", to="b/0")
        done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_EXCEPTION)
        assert done == {x}
        assert isinstance(x.exception(), ferry.EndOfStream)
        with pytest.raises(ferry.StillPending):
            barrier.exception(0)
        barrier.cancel()
        await asyncio.wait(pending)
        assert barrier.cancelled()

    asyncio.run(main())


def test_asyncio_wait_takes_no_message(pair):
    async def main():
        pair.a.send("x", ONE, to="b/0")
        await asyncio.wait(receives(pair), timeout=0.01, return_when=asyncio.FIRST_EXCEPTION)

    asyncio.run(main())
    pair.a.send("y", ONE, to="b/0")
    assert ferry.wait(receives(pair), timeout=60) == [1, 1]


def test_the_other_functions_of_asyncio_take_futures_before_and_after_wait(pair):
    async def main():
        for name in "xyz":
            pair.a.send(name, ONE, to="b/0")
        x, y, z = receives(pair, "xyz")
        assert await asyncio.create_task(x) == 1
        futures = {x, y, z}
        for _ in range(2):
            assert await asyncio.gather(*futures) == [1, 1, 1]
            assert [await each for each in asyncio.as_completed(futures)] == [1, 1, 1]
            assert await asyncio.wait_for(asyncio.shield(y), 60) == 1
            assert await asyncio.wait(futures) == (futures, set())

    asyncio.run(main())


def test_gather_that_is_cancelled_before_it_begins_takes_nothing(pair):
    async def main():
        pair.a.send("x", ONE, to="b/0")
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(asyncio.gather(*receives(pair, "x", out=np.zeros(1))), 0)

    asyncio.run(main())
    assert pair.b.recv("x", source="a/0") == 1


def test_update_works_as_a_future(pair):
    async def main():
        out, called = {"w": np.zeros(1)}, asyncio.Queue()
        update = pair.b.prefetch("policy", out=out)
        update.add_done_callback(called.put_nowait)
        assert await asyncio.wait({update}, timeout=0.01) == (set(), {update})
        await pair.a.ipublish("policy", {"w": ONE})
        assert await asyncio.wait({update}) == ({update}, set())
        assert await asyncio.gather(update, called.get()) == [update, update]
        assert ferry.wait([update], first=True) == ([update], [])
        update.result().apply()
        assert out["w"] == 1

    asyncio.run(main())


def test_wait_returns_on_the_first(pair):
    x, y, z = futures = receives(pair, "xyz")
    with pytest.raises(ferry.StillPending, match="3 of 3"):
        ferry.wait(futures, 0.01, first=True)
    sender = threading.Timer(0.02, pair.a.send, ["y", ONE, "b/0"])
    sender.start()
    assert ferry.wait(futures, first=True) == ([y], [x, z])
    sender.join()
    z.cancel()
    assert ferry.wait([x, z], first=True) == ([z], [x])
    assert ferry.wait([], first=True) == ([], [])
    with pytest.raises(TypeError, match=r"not a tensorferry\.Future"):
        ferry.wait([x, 1], first=True)


def test_waiting_again_and_again_keeps_nothing(pair):
    future = pair.b.irecv("x", source="a/0")
    registered = len(ferry._common.events._waiting)
    for _ in range(100):

        def callback(_):
            pass

        future.add_done_callback(callback)
        future.remove_done_callback(callback)
    gone = weakref.ref(callback)
    del callback
    eventually(lambda: gone() is None)
    assert len(ferry._common.events._waiting) <= registered + 1


def test_plain_values_are_set_once_the_future_is_seen_done(pair):
    out = {"x": np.zeros(1), "reward": 0.0}
    received = pair.b.irecv("x", "a/0", out=out)
    pair.a.send("x", {"x": ONE, "reward": 0.5}, to="b/0")
    ferry.wait([received], first=True)
    assert out["reward"] == 0.5
    out["reward"] = 1.0
    assert received.wait()["reward"] == 1.0


@dataclasses.dataclass
class Batch:
    x: np.ndarray
    reward: float = 0.0


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_misfit_is_given_back_once_and_before_its_tensors_are_used_again(
    pair, caplog, is_cancelled
):
    out = Batch(np.zeros(1))
    refused = pair.b.irecv("x", "a/0", out=out)
    pair.a.send("x", {"x": ONE, "reward": 1, "extra": 2}, to="b/0")
    eventually(refused.done)
    out.x.fill(7)
    if is_cancelled:
        with pytest.raises(asyncio.TimeoutError):
            asyncio.run(asyncio.wait_for(refused, 0))
    else:
        with pytest.raises(ferry.InvalidArgument, match="can still be received"):
            refused.wait()
    assert pair.b.recv("x", "a/0") == {"x": 1, "reward": 1, "extra": 2}
    assert pair.cross(np.zeros(1)) == 0
    assert "may be lost" not in caplog.text


def test_what_a_dropped_future_lets_go_of_delays_no_await(pair):
    entered, proceed = threading.Event(), threading.Event()

    class Slow(bytearray):
        def __del__(self):
            entered.set()
            proceed.wait(120)

    async def main():
        pair.a.isend("dropped", Slow(1 << 20), to="b/0")
        await pair.b.irecv("dropped", "a/0")
        assert entered.wait(120)
        later = pair.b.irecv("later", "a/0")
        asyncio.get_running_loop().call_soon(pair.a.isend, "later", 7, "b/0")
        return await asyncio.wait_for(later, 60)

    try:
        assert asyncio.run(main()) == 7
    finally:
        proceed.set()
