"""Messages, futures, errors and the control plane."""

import asyncio
import gc
import logging
import math
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial

import numpy as np
import pytest
from conftest import assert_times_out, eventually

import tensorferry as ferry

A, B = "/job:a/replica:0/task:0", "/job:b/replica:0/task:0"
LARGE = 1 << 18


@pytest.mark.parametrize(
    "meta", [None, b"", b"\xff", b"\0ferry:json:1", "", "é", 0, {"k": [1, None]}]
)
def test_message_has_its_source_and_meta(pair, meta):
    pair.a.send("x", np.ones(1), to="b/0", step=3, meta=meta)
    message = pair.b.recv_message("x", source=ferry.ANY, step=3)
    assert (message.source, message.meta, message.value.tolist()) == (A, meta, [1])


def test_members_paths_and_ends(pair):
    assert pair.a.path_to("b/0").transport == "shm"
    assert (pair.a.members(), pair.a.members(job="b")) == ([A, B], [B])
    pair.a.end("x", to="b/0")
    with pytest.raises(ferry.EndOfStream) as end:
        pair.b.irecv_message("x", source=ferry.ANY).wait()
    assert end.value.source == A


def test_errors_fit_pythons_own(pair, master):
    with pytest.raises(TimeoutError, match=r"b/replica:0/task:0.*not delivered") as late:
        pair.a.send("x", np.ones(LARGE), to="b/0", timeout=timedelta(milliseconds=20))
    copy = pickle.loads(pickle.dumps(late.value))
    assert (type(copy), copy.code, copy.may_have_arrived) == (
        ferry.DeadlineExceeded,
        "DEADLINE_EXCEEDED",
        False,
    )
    with pytest.raises(LookupError, match="GPU:9"):
        pair.a.recv("x", source="b/0", device="cuda:9")
    for timeout in -1, math.nan:
        with pytest.raises(ValueError, match="0 or more seconds"):
            pair.a.recv("x", source="b/0", timeout=timeout)
    with pytest.raises(TypeError, match="to must be a str, not 1"):
        pair.a.send("x", np.ones(1), to=1)
    with pytest.raises(TypeError, match="step must be a whole number, not None"):
        pair.a.recv("x", source="b/0", step=None)
    with pytest.raises(TypeError, match="meta must be"):
        pair.a.send("x", np.ones(1), to="b/0", meta=object())
    with pytest.raises(ValueError, match="carrier pigeon"):
        ferry.Worker("c/0", master.address, transport="carrier pigeon")
    with pytest.raises(TypeError, match="eager_limit cannot be -1"):
        ferry.Worker("c/0", master.address, eager_limit=-1)
    pair.a.abort_step(4, "bad batch")
    with pytest.raises(ferry.Aborted, match="bad batch"):
        pair.a.recv("x", source="b/0", step=4)


def test_killed_peer_is_a_connection_error(pair, programs):
    peer = programs.start(
        """
        import sys
        session = ferry.Worker("c/0", sys.argv[1]).join("test")
        input()
        """,
        pair.master.address,
    )
    pair.a.path_to("c/0")
    waiting = pair.a.irecv("x", source="c/0", timeout=math.inf)
    peer.kill()
    with pytest.raises(ConnectionError, match="job:c"):
        waiting.wait(60)


def test_waiting_ends_only_the_wait(pair):
    futures = [pair.b.irecv("x", source="a/0") for _ in range(3)]
    with pytest.raises(ferry.StillPending, match="goes on"):
        futures[0].wait(0.01)
    with pytest.raises(ferry.StillPending, match="3 of 3"):
        ferry.wait(futures, timeout=0)
    futures[1].cancel()
    ferry.wait(pair.a.isend("x", np.int8(i), to="b/0") for i in range(2))
    with pytest.raises(ferry.Cancelled):
        ferry.wait(futures)
    assert all(future.done() for future in futures)
    assert ferry.wait(futures[::2]) == [0, 1]
    assert futures[0].wait() is futures[0].wait()


def test_a_waits_timeout_is_told_from_the_transfers(pair):
    out = np.zeros(1)
    pending = pair.b.irecv("x", source="a/0", out=out)
    with pytest.raises(ferry.DeadlineExceeded) as waited:
        pending.wait(0)
    assert (waited.type, waited.value.code) == (ferry.StillPending, "DEADLINE_EXCEEDED")
    assert not pending.done()
    pair.a.send("x", np.ones(1), to="b/0")
    assert pending.wait() == 1

    expiring = pair.b.irecv("x", source="a/0", out=out, timeout=0.01)
    for wait in expiring.wait, lambda timeout: ferry.wait([expiring], timeout):
        with pytest.raises(ferry.DeadlineExceeded) as expired:
            wait(60)
        assert expired.type is ferry.DeadlineExceeded
        assert expiring.done()


def test_dropped_future_keeps_its_tensor_and_its_worker_until_it_is_done(pair):
    source = np.arange(LARGE)
    alive = weakref.ref(source)
    cycle = [ferry.Worker("c/0", pair.master.address).join("test")]
    cycle += [cycle, cycle[0].isend("x", source, to="b/0")]
    del source, cycle
    gc.collect()
    assert alive() is not None
    np.testing.assert_array_equal(pair.b.recv("x", source="c/0"), np.arange(LARGE))
    eventually(lambda: alive() is None and pair.b.members("c") == [])


def test_logs_go_to_logging(pair, caplog):
    caplog.set_level(logging.INFO, "tensorferry")
    pair.a.isend("100%s", np.ones(LARGE), to="b/0", timeout=0.2)
    pair.a.abort_step(5, "no step five")
    pair.a.isend("x", np.ones(1), to="b/0", step=5)
    assert "no step five" in caplog.text
    eventually(lambda: "was dropped failed" in caplog.text and "100%s" in caplog.text)
    eventually(
        lambda: any("is linked to" in r.message and r.levelname == "INFO" for r in caplog.records)
    )


def test_futures_are_awaitable(pair):
    async def main():
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(pair.b.irecv("x", source="a/0"), 0.01)
        receives = asyncio.gather(*(pair.b.irecv("x", source="a/0") for _ in range(20)))
        for i in range(20):
            await pair.a.isend("x", np.full(i * 1000 + 1, i), to="b/0")
        assert [value[-1] for value in await receives] == list(range(20))
        with pytest.raises(ferry.DeadlineExceeded):
            await pair.b.irecv("x", source="a/0", timeout=0.01)

    asyncio.run(main())


def test_message_that_comes_as_its_receive_is_given_up_is_left_for_the_next(pair):
    async def give_up(out):
        future = pair.b.irecv("x", source="a/0", out=out)
        task = asyncio.ensure_future(future)
        await asyncio.sleep(0)
        pair.a.send("x", np.int8([1]), to="b/0")
        task.cancel()
        await asyncio.wait([task])
        with pytest.raises(ferry.Cancelled):
            future.wait()

    for out in None, np.int8([0]):
        asyncio.run(give_up(out))
        assert pair.b.recv("x", source="a/0", out=out).tolist() == [1]

    dropped_after = pair.b.irecv("x", source="a/0")
    pair.b.irecv("x", source="a/0")
    for i in 2, 3:
        pair.a.send("x", np.int8(i), to="b/0")
    del dropped_after
    assert [pair.b.recv("x", source="a/0") for _ in range(2)] == [2, 3]


def test_threads_block_side_by_side(pair):
    def echo(name):
        for _ in range(30):
            pair.b.send(name, pair.b.recv(name, source="a/0") + 1, to="a/0")

    def ask(name):
        value = np.zeros(int(name) * 5000 + 1)
        for _ in range(30):
            pair.a.send(name, value, to="b/0")
            value = pair.a.recv(name, source="b/0")
        return value[-1]

    with ThreadPoolExecutor(8) as threads:
        echoes = threads.map(echo, "0123")
        assert list(threads.map(ask, "0123")) == [30] * 4
        assert len(list(echoes)) == 4


def test_leaving_and_closing(master):
    with ferry.Worker("a/0", master.address) as a, ferry.Worker("b/0", master.address) as b:
        with a.register(np.ones(10)), a.join("s") as left:
            stays = b.join("s", wait_for={"a": 1})
        with pytest.raises(ferry.Cancelled):
            left.recv("x", source="b/0")
        waiting = stays.irecv("x", source=ferry.ANY)
        a.join("s").close()
        with pytest.raises(ferry.Aborted, match="closed"):
            waiting.wait()
        assert_times_out(partial(a.join, "t", wait_for={"c": 1}), "job:c")
    a.close()
    with pytest.raises(ferry.Cancelled, match="stopped"):
        a.join("s")


def test_client(pair):
    pair.cross(np.ones(1))
    with ferry.Client(pair.master.address) as client:
        made = client.create_session("made", "/job:a")
        assert made.members == [A]
        assert client.extend_session("made", ["/job:b"], version=made.version).members == [A, B]
        with pytest.raises(ferry.Aborted):
            client.extend_session("made", "/job:b", version=made.version)
        assert f"{B}/device:CPU:0" in client.list_devices("made")
        client.close_session("made")
        cluster = client.describe()
        assert [session.name for session in cluster.sessions] == ["test"]
        assert cluster.workers[0].links[B].transport == "shm"
    with pytest.raises(ferry.Cancelled):
        client.describe()
