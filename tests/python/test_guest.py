"""The package leaves its host program in good order."""

import signal
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CLUSTER = """
import tensorferry as ferry
master = ferry.Master("127.0.0.1:0")
a, b = (ferry.Worker(name, master.address).join("s") for name in ("a/0", "b/0"))
a.path_to("b/0")
"""


def test_importing_changes_no_signal_handler_and_loads_no_array_library(programs):
    programs.run(
        """
        import ctypes, faulthandler, signal, sys, threading

        def handlers():
            action = (ctypes.c_size_t * 32)()
            return [ctypes.CDLL(None).sigaction(n, None, action) or action[0] for n in range(1, 32)]

        signal.signal(signal.SIGHUP, lambda *_: None)
        faulthandler.enable()
        before = handlers()
        import tensorferry as ferry
        assert handlers() == before
        assert not {"numpy", "torch"} & sys.modules.keys()
        with ferry.Master("127.0.0.1:0") as master, ferry.Worker("a/0", master.address):
            assert handlers() == before
        """,
        preamble="",
    )


@pytest.mark.parametrize(
    "order", ["tensorferry, torch, grpc", "grpc, tensorferry, torch", "torch, grpc, tensorferry"]
)
def test_any_import_order(programs, order):
    programs.run(
        """
        with grpc.insecure_channel(master.address) as channel:
            grpc.channel_ready_future(channel).result(60)
        a.send("x", torch.ones(2), to="b/0")
        assert b.recv("x", source="a/0").tolist() == [1, 1]
        """,
        preamble=f"import {order}\n{CLUSTER}",
    )


def test_signals_that_reach_the_events_thread_do_not_end_it(programs):
    programs.run(
        """
        import asyncio, signal, threading

        async def main():
            signal.signal(signal.SIGUSR1, lambda *_: None)
            (events,) = (each for each in threading.enumerate() if each.name == "tensorferry")
            for _ in range(50):
                received = b.irecv("x", source="a/0")
                signal.pthread_kill(events.ident, signal.SIGUSR1)
                asyncio.get_running_loop().call_later(0.001, lambda: a.send("x", b"y", to="b/0"))
                await asyncio.wait_for(received, 30)

        asyncio.run(main())
        """,
        preamble=CLUSTER,
    )


def test_ctrl_c_ends_every_blocking_call_and_loses_nothing(programs):
    program = programs.start(
        """
        import signal, sys, threading, time
        signal.signal(signal.SIGINT, signal.default_int_handler)
        pending = b.irecv("late", source="a/0")
        client = ferry.Client("127.0.0.1:1")
        calls = [
            lambda: b.recv("x", source="a/0"),
            lambda: a.send("y", bytes(1 << 20), to="b/0"),
            pending.wait,
            lambda: ferry.wait([pending]),
            lambda: a.path_to("absent/0"),
            lambda: ferry.Worker("c/0", master.address).join("s", wait_for={"absent": 1}),
            lambda: ferry.Worker("d/0", "127.0.0.1:1"),
            client.describe,
        ]
        for call in calls:
            try:
                # The timer runs only if the call has released the GIL.
                threading.Timer(0.3, print, ["blocked"]).start()
                call()
                sys.exit("it returned")
            except KeyboardInterrupt:
                pass
        for name in "x", "late":
            a.send(name, b"1", to="b/0")
        assert b.recv("x", source="a/0").shape == pending.wait().shape == (1,)
        """,
        preamble=CLUSTER,
    )
    interrupts = 0
    while program.stdout.readline() == "blocked\n":
        program.send_signal(signal.SIGINT)
        interrupts += 1
    programs.finish(program, quiet=False)
    assert interrupts == 8


def test_forked_children_neither_use_nor_harm_the_parent(programs):
    programs.run(
        """
        import os, sys, warnings, torch
        warnings.simplefilter("ignore")
        a.send("first", torch.arange(8), to="b/0")
        data = b.recv("first", source="a/0")
        pending = b.irecv("x", source="a/0")
        loader = torch.utils.data.DataLoader(data, 4, num_workers=2, multiprocessing_context="fork")
        for _ in range(2):
            assert torch.equal(torch.cat(list(loader)), torch.arange(8))

        if os.fork() == 0:
            send = lambda: a.send("x", data, to="b/0")
            start = lambda: ferry.Worker("c/0", master.address)
            for call in pending.wait, send, start:
                try:
                    call()
                    os._exit(1)
                except ferry.Error as error:
                    assert "fork" in str(error), error
            sys.exit()
        assert os.wait()[1] == 0
        a.send("x", torch.ones(100_000), to="b/0")
        assert pending.wait().sum() == 100_000
        """,
        preamble=CLUSTER,
    )


@pytest.mark.parametrize("ending", ["", "master.close()", "raise SystemExit"])
def test_exit_with_transfers_pending(programs, ending):
    programs.run(
        f"""
        import contextlib, threading
        kept = [b.irecv("never", source="a/0"), a.isend("unwanted", bytes(1 << 20), to="b/0")]
        b.irecv("dropped", source=ferry.ANY)
        started = threading.Barrier(3)

        def keep_calling(call):
            started.wait()
            while True:
                with contextlib.suppress(ferry.Error):
                    call()

        for call in lambda: b.recv("never", source="a/0"), lambda: a.path_to("absent/0"):
            threading.Thread(target=keep_calling, args=[call], daemon=True).start()
        started.wait()
        {ending}
        """,
        preamble=CLUSTER,
        quiet=False,
    )


def test_exit_while_a_call_asks_a_tensor(programs):
    programs.run(
        """
        import threading, time
        asking = threading.Event()

        class Slow:
            def __dlpack_device__(self):
                asking.set()
                while True:
                    time.sleep(0)

            __dlpack__ = None

        threading.Thread(target=a.send, args=["x", {"w": Slow()}, "b/0"], daemon=True).start()
        asking.wait()
        """,
        preamble=CLUSTER,
    )


def test_pipeline_example(programs):
    example = programs.launch(sys.executable, ROOT / "examples/pipeline_training.py")
    assert "all 32 are the same as in one process" in programs.finish(example)
