"""The `i` forms of publishing and fetching, and what a worker keeps of ended names."""

import asyncio
import contextlib
import gc
import signal
import weakref

import numpy as np
import pytest
import torch
from conftest import eventually, keeps_frozen_workers, stop
from sparse_changes import noise

import tensorferry as ferry


def weights(value):
    return {"w": np.full(4, value)}


@contextlib.contextmanager
def held_version(trainer, reader):
    """Yields a displaced version that a stream holds, so that the next `publish` waits."""
    first = trainer.publish("v", weights(0), version=0, keep=1)
    with reader.stream("v") as stream:
        trainer.publish("v", weights(1), version=1, keep=1)
        yield first, stream


def test_a_whole_round_is_awaited(pair):
    async def main():
        waiting = pair.b.iwait_version("v")
        async with await pair.a.ipublish("v", weights(1) | {"step": 7}, version=7) as published:
            assert await waiting == 7
            assert (await pair.b.iinspect("v")).value["step"] == 7
            fetched = published.iwait_fetched()
            async with await pair.b.istream("v") as stream:
                assert [name async for name, _ in stream] == ["w"]
            await fetched
            out = weights(0) | {"step": 0}
            async with pair.b.prefetch("v", out=out) as update:
                assert await asyncio.wait([update]) == ({update}, set())
                update.apply()
            assert out["step"] == 7
        assert published.retired
        assert await published.iretire() == 0

    asyncio.run(main())


def test_publishes_of_a_name_take_effect_in_the_order_of_their_calls(pair):
    # Without an order, the small ones would overtake the large, and then be displaced by it.
    futures = [
        pair.a.ipublish("v", {"w": np.zeros(1 if version else 8 << 20)}, version=version, keep=1)
        for version in range(8)
    ]
    last = pair.a.publish("v", weights(8), version=8, keep=1)
    assert all(published.retired for published in ferry.wait(futures))
    assert not last.retired


def test_a_waiting_publish_has_its_plain_values_and_can_time_out_or_be_cancelled(pair):
    with held_version(pair.a, pair.b):
        value = weights(2) | {"log": [2]}
        first = pair.a.ipublish("v", value, version=2, keep=None)
        value["log"].append(3)
        cancelled = pair.a.ipublish("v", weights(3), version=3)
        last = pair.a.ipublish("v", weights(4), version=4, keep=None)
        cancelled.cancel()
        assert isinstance(cancelled.exception(), ferry.Cancelled)
        with pytest.raises(ferry.DeadlineExceeded, match="an earlier publish of that name"):
            pair.a.publish("v", weights(5), version=5, timeout=0.05)
        pair.a.publish("another name", weights(0))
        assert (first.done(), last.done()) == (False, False)
    ferry.wait([first, last])
    assert pair.b.fetch("v", version=2)["log"] == [2]
    assert pair.b.fetch("v").version == 4


def test_wrong_arguments_are_raised_by_the_call_and_hold_up_no_later_one(pair):
    with pytest.raises(TypeError):
        pair.a.ipublish("v", {"w": object()})
    with pytest.raises(ferry.InvalidArgument, match="publishers"):
        pair.a.ipublish("v", weights(0), publishers=0).wait()
    assert pair.a.ipublish("v", weights(0)).wait().version == 0


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
@keeps_frozen_workers
def test_the_loop_runs_while_retiring_waits_for_a_lost_reader(master, join, programs, fate):
    published = join("trainer/0").publish("v", weights(1))
    source = """
        import sys
        stream = ferry.Worker("reader/0", sys.argv[1]).join("test").stream("v")
        print()
        input()
    """
    reader = programs.start(source, master.address)
    reader.stdout.readline()
    stop(reader)

    async def main():
        retiring = published.iretire()
        while not published.retired:
            await asyncio.sleep(0.001)
        assert not retiring.done()
        if fate == signal.SIGKILL:
            reader.kill()
        else:
            retiring.cancel()  # Which ends the readers' time.
        assert await retiring == (fate == signal.SIGSTOP)

    try:
        asyncio.run(main())
    finally:
        reader.kill()


def test_a_nested_fetch_that_ends_without_a_version_lets_go_of_its_out(pair):
    out = weights(0) | {"step": 0}
    alive = weakref.ref(out["w"])

    async def main(out):
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(pair.b.ifetch("v", out=out), 0.01)

    asyncio.run(main(out))
    del out
    eventually(lambda: gc.collect() >= 0 and alive() is None)


def test_a_serving_fetch_that_ends_as_its_task_is_cancelled_is_retired(pair):
    pair.a.publish("v", weights(1))

    def servers():
        with ferry.Client(pair.master.address) as client:
            return client.describe().versions[0].servers

    async def main():
        fetch = pair.b.ifetch("v", out=weights(0), serve=True)
        eventually(fetch.done)
        assert eventually(servers)
        task = asyncio.ensure_future(fetch)
        task.cancel()
        await asyncio.wait([task])
        assert (task.cancelled(), servers()) == (True, [])

    asyncio.run(main())


def test_a_cancelled_wait_for_a_tensor_loses_none(pair):
    model = {f"w{i}": np.full(1 << 16, i) for i in range(20)}
    pair.a.publish("v", model)

    async def main():
        stream, names = await pair.b.istream("v", buffer_size=1), []
        while len(names) < len(model):
            task = asyncio.ensure_future(anext(stream))
            await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
            names.append((await anext(stream) if task.cancelled() else task.result())[0])
        return names

    assert asyncio.run(main()) == list(model)


def test_an_awaited_fetch_does_not_wait_for_readers_of_what_its_module_served(join, monkeypatch):
    monkeypatch.setattr("tensorferry._sessions.weights._DRAIN", 600)

    class Copying(torch.nn.Linear):
        def state_dict(self):
            return {name: each.clone() for name, each in super().state_dict().items()}

    trainer, relay, reader = join("trainer/0"), join("reader/0"), join("reader/1")
    source, model = torch.nn.Linear(2, 2), Copying(2, 2)
    first = trainer.publish("v", source, version=0)
    earlier = relay.fetch("v", out=model, serve=True)
    first.retire()

    async def main():
        await relay.ifetch("v", out=model, serve=True)

    with reader.stream("v") as stream:
        trainer.publish("v", source, version=1)
        asyncio.run(main())
        eventually(lambda: earlier.retired)
        assert not earlier._native.drained
        assert len(list(stream)) == 2
    eventually(lambda: earlier._native.drained)


def test_a_displaced_version_of_an_ended_name_lets_go_of_its_tensors(pair):
    borrowed = np.ones(4)
    alive = weakref.ref(borrowed)
    pair.a.publish("ended", {"w": borrowed}, copy=False)
    pair.a.publish("ended", weights(1), version=1, keep=1).retire()
    del borrowed
    pair.a.publish("next", weights(0)).retire()
    gc.collect()
    assert alive() is None
    assert not pair.a._publications


def test_a_name_in_use_keeps_its_deltas_while_ended_names_are_forgotten(monkeypatch, request):
    monkeypatch.setenv("TENSORFERRY_TRANSPORT", "tcp")
    pair = request.getfixturevalue("pair")
    model = {"w": noise(np.random.default_rng(0), 1 << 20, np.uint8)}
    out, once = {"w": np.zeros_like(model["w"])}, {"w": np.zeros_like(model["w"])}
    for name, into in ("ended", once), ("policy", out):
        pair.a.publish(name, model)
        pair.b.fetch(name, out=into)
    for i in range(1000):
        with pair.a.publish(f"request {i}", weights(i)):
            pair.b.fetch(f"request {i}")
        if i % 500 == 499:
            assert pair.b.fetch("policy", out=out).bytes_received < 1 << 16
    assert pair.b.fetch("ended", out=once).bytes_received == 1 << 20
