"""The `i` forms of blocking calls, `async for` and `async with`."""

import asyncio
import contextlib
import inspect
import signal
import sys
import threading
import types
import typing

import numpy as np
import pytest
from conftest import eventually, stop

import tensorferry as ferry
from tensorferry._cluster.worker_options import WorkerOptions
from tensorferry._sessions.background import nonblocking


def no_calls_run():
    return not any(
        each.name.startswith(("tensorferry-i", "tensorferry-_")) for each in threading.enumerate()
    )


async def cancel(task):
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


def numbers(task):
    for number in range(task.start, task.stop):
        yield np.array(number)


def test_every_method_with_a_timeout_has_an_i_form():
    # What these return can be awaited, or used with `async for`.
    exempt = {"Session.watch", "Session.prefetch"}
    exempt |= {f"{kind}.{name}" for kind in ("Future", "Update") for name in dir(ferry.Future)}
    checked, missing = set(), set()
    for kind in filter(inspect.isclass, (getattr(ferry, name) for name in ferry.__all__)):
        for name, method in inspect.getmembers(kind, inspect.isfunction):
            is_i_form = name.startswith("i") and hasattr(kind, name[1:])
            if (
                name[0] != "_"
                and not is_i_form
                and "timeout" in inspect.signature(method).parameters
            ):
                checked.add(full := f"{kind.__name__}.{name}")
                missing |= set() if hasattr(kind, f"i{name}") else {full}
    assert {"Session.inspect", "Client.wait_job", "RemotePool.claim"} <= checked
    assert missing - exempt == set()


def test_typed_options_are_the_constructors():
    hints = typing.get_type_hints(ferry.Worker.__init__)
    assert typing.get_type_hints(WorkerOptions) == {
        name: hints[name]
        for name, parameter in inspect.signature(ferry.Worker).parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY
    }


def test_unknown_world_size_is_explained(master):
    with (
        ferry.Worker("a/0", master.address) as worker,
        pytest.raises(TypeError, match="WORLD_SIZE"),
    ):
        worker.join("test", {"a": worker.world_size})


def test_wrong_argument_raises_at_the_call_and_a_failure_from_the_future(pair):
    with pytest.raises(TypeError, match="jbo"):
        pair.a.ibarrier("x", jbo="a")
    with pytest.raises(TypeError, match="name must"):
        pair.a.ibarrier(7)
    future = pair.a.ibarrier("x", count=2, timeout=0.01)
    for _ in range(2):
        with pytest.raises(ferry.DeadlineExceeded) as raised:
            future.wait()
        assert raised.type is ferry.DeadlineExceeded


def test_dropped_call_goes_on_and_its_failure_is_logged(pair, caplog):
    pair.a.ibarrier("met", count=2)
    pair.b.barrier("met", count=2)
    pair.a.ibarrier("missed", count=2, timeout=0.01)
    eventually(lambda: "ibarrier failed, and its future was dropped" in caplog.text)


def test_graph_calls(pair):
    async def main():
        graph = ferry.Graph()
        x = graph.placeholder("float32")
        y = graph.add(x, x, device="b/0")
        await pair.a.iextend(graph)
        feeds = {x: np.ones(1, "f4")}
        running = pair.a.irun(y, feeds)
        feeds.clear()  # The call has read its arguments.
        assert await running == 2
        with await pair.a.imake_callable(y, x) as step:
            assert await step.irun(np.ones(1, "f4")) == 2
        with await pair.a.ipartial_run(y, x) as partial:
            assert await partial.irun(y, {x: np.ones(1, "f4")}) == 2

    eventually(lambda: len(pair.a.members()) == 2)
    asyncio.run(main())


def test_call_sees_its_callers_cuda_streams(monkeypatch, pair):
    streams = [types.SimpleNamespace(device=gpu, cuda_stream=64 * gpu) for gpu in range(3)]
    calls = []
    cuda = types.SimpleNamespace(
        is_initialized=lambda: True,
        device_count=lambda: 3,
        current_stream=lambda gpu=1: streams[gpu],
        set_device=lambda gpu: None,
        set_stream=lambda stream: calls.append((threading.get_ident(), stream.device)),
    )
    monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace(cuda=cuda))
    thread = nonblocking(lambda: threading.get_ident())().wait()
    assert calls == [(thread, 1), (thread, 2), (thread, 1)]
    with pytest.raises(ferry.InvalidArgument, match="per-thread default stream"):
        pair.a.irun(stream=2)


@pytest.mark.parametrize("has_joined", [False, True])
def test_cancelled_join_leaves(master, pair, join, has_joined):
    async def main(worker):
        joining = worker.ijoin("test", {"d": 1})
        task = asyncio.ensure_future(joining)
        await asyncio.sleep(0)
        if has_joined:
            join("d/0")
        eventually(lambda: pair.a.members("c") and joining.done() == has_joined)
        await cancel(task)
        assert joining.cancelled()
        eventually(lambda: not pair.a.members("c"))

    with ferry.Worker("c/0", master.address, timeout=60) as worker:
        asyncio.run(main(worker))


def test_watch_loses_no_change_when_its_task_is_cancelled(pair, join):
    async def main():
        watch = pair.a.watch()
        for name, arrives_first in ("c", True), ("d", False):
            task = asyncio.ensure_future(anext(watch))
            await asyncio.sleep(0)
            if arrives_first:
                join(f"{name}/0")
                eventually(no_calls_run)
            await cancel(task)
            if not arrives_first:
                join(f"{name}/0")
            assert (await anext(watch)).name == f"/job:{name}/replica:0/task:0"
        with pytest.raises(ferry.DeadlineExceeded):
            await anext(pair.a.watch(timeout=0.01))
        await pair.a.ileave()
        assert [change async for change in watch if change.name != pair.a.worker_name] == []

    eventually(lambda: len(pair.a.members()) == 2)
    asyncio.run(main())


def test_consumer_that_is_cancelled_and_closed_gives_every_element_back(master):
    may_yield = threading.Event()

    def gated(task):
        may_yield.wait(60)
        yield from numbers(task)

    async def main(client):
        await client.icreate_dataset("numbers", ferry.ranges(6, 3), gated)
        job = await client.isubmit_job("numbers")
        async with await ferry.Worker.istart("trainer/0", master.address, timeout=60) as trainer:
            async with await trainer.iconsume(job) as first:
                task = asyncio.ensure_future(anext(first))
                while no_calls_run():
                    await asyncio.sleep(0)
                may_yield.set()
                eventually(no_calls_run)  # An element has come, but the task has not woken.
                await cancel(task)
            async with await trainer.iconsume(job) as second:
                got = [(await anext(second.elements())).value]
                got += [value async for value in second]
        assert sorted(got) == list(range(6))
        assert (await client.iwait_job(job)).state == "succeeded"

    with (
        ferry.Worker("data/0", master.address, ops=[gated]),
        ferry.Client(master.address) as client,
    ):
        asyncio.run(main(client))


@contextlib.contextmanager
def struck(process, fault):
    stop(process, fault)
    try:
        yield
    finally:
        process.kill()


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_loop_turns_while_calls_wait_for_a_lost_master(programs, free_port, fault):
    process = programs.start(
        """
        import sys
        with ferry.Master(sys.argv[1]) as master:
            print(master.address)
            master.wait()
        """,
        f"127.0.0.1:{free_port}",
    )
    address = process.stdout.readline().strip()

    async def main(client):
        async with (
            await ferry.Worker.istart("a/0", address) as a,
            await ferry.Worker.istart("b/0", address) as b,
        ):
            sender, receiver = await asyncio.gather(a.ijoin("s", {"b": 1}), b.ijoin("s", {"a": 1}))
            await sender.ipath_to("b/0")
            with struck(process, fault):
                stuck = [client.ilist_jobs() for _ in range(40)]  # More than a pool would hold.
                stuck += [a.ijoin("other"), a.iconsume("job"), a.iwait(), sender.ibarrier("x")]
                stuck += [ferry.Worker.istart("c/0", address), sender.iwait_version("policy")]
                stuck += [anext(sender.watch())]
                tasks = [asyncio.ensure_future(each) for each in stuck]
                await sender.isend("x", np.ones(1), to="b/0")
                assert await receiver.irecv("x", source="a/0") == 1
                with pytest.raises((ferry.DeadlineExceeded, ferry.Unavailable)):
                    await client.idescribe(timeout=0.05)
                assert not any(task.done() for task in tasks)
                await asyncio.gather(*map(cancel, tasks))
                eventually(no_calls_run)
                await asyncio.gather(a.iclose(), b.iclose())

    with ferry.Client(address) as client:
        asyncio.run(main(client))


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_loop_turns_while_a_step_waits_for_a_lost_peer(master, pair, programs, fault):
    process = programs.start(
        """
        import sys
        session = ferry.Worker("c/0", sys.argv[1]).join("test")
        sys.stdin.read()
        """,
        master.address,
    )

    async def main():
        graph = ferry.Graph()
        x = graph.placeholder("float32")
        y = graph.add(x, x, device="c/0")
        await pair.a.iextend(graph)
        assert await pair.a.irun(y, {x: np.ones(1, "f4")}) == 2
        with struck(process, fault):
            step = pair.a.irun(y, {x: np.ones(1, "f4")})
            await pair.a.isend("x", np.ones(1), to="b/0")
            assert await pair.b.irecv("x", source="a/0") == 1
            with pytest.raises((asyncio.TimeoutError, ferry.Unavailable, ferry.Aborted)):
                await asyncio.wait_for(step, 0.05)
            assert step.done()

    eventually(lambda: pair.a.members("c"))
    asyncio.run(main())


def test_program_exits_with_calls_pending(programs, free_port):
    source = """
        import sys
        master = ferry.Master("127.0.0.1:0")
        worker = ferry.Worker("a/0", master.address)
        session = worker.join("test")
        absent = f"127.0.0.1:{sys.argv[1]}"
        kept = [master.iwait(), worker.ijoin("more", {"b": 1}), ferry.Worker.istart("b/0", absent)]
        kept[0].add_done_callback(lambda _: None)
        session.ibarrier("never", count=2)
        ferry.Client(absent).ilist_jobs()
        """
    programs.run(source, free_port, env={"TENSORFERRY_LOG_LEVEL": "error"})


def test_worker_starts_from_the_environment(master, monkeypatch):
    monkeypatch.setenv("RANK", "3")
    with ferry.Worker.ifrom_env("job", master=master.address, gpus=[]).wait() as worker:
        assert worker.task == 3
        assert worker.iwait(0).wait() is False
