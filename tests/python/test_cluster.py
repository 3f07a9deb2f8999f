"""Barriers, watches, shutdowns, restarts and credentials."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from conftest import assert_times_out

import tensorferry as ferry

A, B, C = (f"/job:{job}/replica:0/task:0" for job in "abc")

MEMBER = """
    import sys
    worker = ferry.Worker("c/0", sys.argv[1])
    session = worker.join("test")
    print("joined")
    sys.stdin.read()
"""


def test_barrier_meets_and_names_who_is_missing(pair):
    assert_times_out(partial(pair.a.barrier, "start"), f'"start".*missing: {B}')
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda session: session.barrier("start"), [pair.a, pair.b]))
    pair.a.barrier("alone", job="a")


def test_a_killed_member_is_noticed_without_waiting_for_heartbeats(programs):
    with (
        ferry.Master("127.0.0.1:0", heartbeat_interval=600) as master,
        ferry.Worker("a/0", master.address, timeout=60) as worker,
    ):
        session = worker.join("test")
        changes = session.watch()
        for _ in range(2):  # The second takes the name of the first.
            member = programs.start(MEMBER, master.address)
            assert next(changes) == ferry.MemberChange("joined", C, "")
            with pytest.raises(TimeoutError):  # By now the master has tried its port.
                session.barrier("never", timeout=0.3)
            member.kill()
            change = next(changes)
            assert (change.kind, change.name) == ("died", C)
        session.leave()
        assert list(changes) == []


def test_a_watch_outlasts_its_timeout_but_not_the_session(pair):
    changes = pair.a.watch(timeout=0.05)
    with pytest.raises(TimeoutError):
        next(changes)
    pair.b.close()
    pair.b.close()
    with pytest.raises(ferry.Aborted, match="closed"):
        next(pair.a.watch())


def test_cluster_definition_and_reset(master):
    with (
        ferry.Worker("pool/0", master.address) as first,
        ferry.Worker("pool/1", master.address) as second,
        ferry.Client(master.address) as client,
    ):
        with pytest.raises(ValueError, match="to both"):
            client.create_session("s", cluster={"ps": [first.address, first.address]})
        client.create_session("s", cluster={"ps": [second.address, "pool/0"]})
        sessions = first.join("s"), second.join("s")
        assert sessions[0].worker_name == "/job:ps/replica:0/task:1"
        sessions[0].send("x", np.arange(3), to="ps/0")
        assert sessions[1].recv("x", source="ps/1").tolist() == [0, 1, 2]
        client.reset("weights", "/job:pool")
        with pytest.raises(ferry.Aborted, match="reset"):
            sessions[0].recv("x", source=ferry.ANY)


def test_a_hook_that_raises_leaves_the_lame_duck_for_the_next(master):
    with (
        ferry.Worker("a/0", master.address, wait_for_coordinator=True) as worker,
        ferry.Client(master.address) as client,
    ):
        assert_times_out(partial(client.coordinate, print), "lame duck")
        worker.shutdown()
        with pytest.raises(ZeroDivisionError):
            client.coordinate(lambda names: 1 / 0)
        assert client.describe().workers[0].lame_duck
        assert not worker.wait(0)
        assert client.coordinate(lambda names: None) == [A]
        assert worker.wait(60)
        client.shutdown_master()
        assert master.wait(60)


def test_a_hook_may_fork(programs):
    program = programs.start(
        """
        import os, sys
        master = ferry.Master("127.0.0.1:0")
        worker = ferry.Worker("a/0", master.address, wait_for_coordinator=True)
        worker.shutdown()

        def hook(names):
            if os.fork() == 0:
                sys.exit(7)
            print(os.waitstatus_to_exitcode(os.wait()[1]))

        ferry.Client(master.address).coordinate(hook)
        """
    )
    assert programs.finish(program).split() == ["7"]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda address: ferry.Client(address, token=""), "token is empty"),
        (lambda address: ferry.Client(address, tls=ferry.Tls()), "empty Tls"),
        (lambda address: ferry.Client(address).create_session(3), "must be a str"),
        (lambda address: ferry.Client(address).create_session("s", cluster={"a": []}), "no work"),
        (lambda address: ferry.Client(address).create_session("s", cluster={"a": 3}), "addresses"),
        (lambda address: ferry.Client(address).extend_session("s", [], version=-1), "version"),
    ],
)
def test_bad_arguments_are_named(master, call, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        call(master.address)


def test_ctrl_c_ends_waits_for_the_cluster(programs):
    program = programs.start(
        """
        import signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        master = ferry.Master("127.0.0.1:0")
        a, b = (ferry.Worker(name, master.address) for name in ("a/0", "b/0"))
        session, absent = a.join("s"), b.join("s")
        client = ferry.Client(master.address)
        for wait in (lambda: session.barrier("b"), lambda: next(session.watch()), a.wait,
                     master.wait, lambda: client.coordinate(print)):
            try:
                threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
                wait()
            except KeyboardInterrupt:
                print("interrupted")
        """
    )
    assert programs.finish(program).split() == ["interrupted"] * 5


def test_watchdog_raises_from_wait(master):
    with ferry.Worker("a/0", master.address, watchdog=0.5) as worker:
        master.close()
        with pytest.raises(TimeoutError, match="watchdog"):
            worker.wait(60)


@pytest.mark.parametrize("keeps_state", [True, False])
def test_master_killed_under_two_workers(tmp_path, programs, free_port, keeps_state):
    address = f"127.0.0.1:{free_port}"

    def start_master():
        state = ["--state-dir", tmp_path / "state"] if keeps_state else []
        process = programs.launch(
            sys.executable, "-m", "tensorferry", "master", "--listen", address, *state
        )
        assert process.stdout.readline().startswith("listening")
        return process

    def cross(source, destination, to):
        sent = source.isend("x", np.arange(1 << 18), to=to)
        assert np.array_equal(destination.recv("x", source=ferry.ANY), np.arange(1 << 18))
        sent.wait()

    master = start_master()
    with ferry.Worker("a/0", address, timeout=60) as a, ferry.Worker("b/0", address) as b:
        first, second = a.join("old"), b.join("old")
        cross(first, second, B)
        master.send_signal(signal.SIGKILL)
        master.wait()
        cross(second, first, A)
        start_master()
        if not keeps_state:
            with pytest.raises(ferry.Aborted, match=r'"old".*master restarted'):
                first.recv("x", source=ferry.ANY)
            first = a.join("old")
        with ferry.Worker("c/0", address) as c:
            cross(c.join("old", {"a": 1}), first, A)
        assert (B in first.members()) == keeps_state


def test_token_from_an_argument_or_the_environment(monkeypatch, tmp_path):
    with ferry.Master("127.0.0.1:0", token="s3cret") as master:
        for token in None, "wr0ng":
            with pytest.raises(ferry.Error, match="token") as refusal:
                ferry.Worker("a/0", master.address, token=token)
            assert refusal.value.code == "UNAUTHENTICATED"
        with pytest.raises(ValueError, match="must be text") as refusal:
            ferry.Client(master.address, token=["s3cret"])
        assert "s3cret" not in str(refusal.value)
        monkeypatch.setenv("TENSORFERRY_TOKEN_FILE", str(tmp_path / "token"))
        assert ferry.Client(master.address, token="s3cret").list_devices() == []
        (tmp_path / "token").write_text("s3cret\n")
        with ferry.Worker("a/0", master.address):
            assert ferry.Client(master.address).describe().workers[0].error == ""


def test_mutual_tls(tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=ferry"
    subprocess.run(
        [*request.split(), "-out", cert, "-keyout", key], check=True, capture_output=True
    )
    tls = ferry.Tls(cert, cert, key, server_name="ferry", mutual=True)
    with (
        ferry.Master("127.0.0.1:0", tls=tls) as master,
        ferry.Worker("a/0", master.address, tls=tls) as a,
        ferry.Worker("b/0", master.address, tls=tls) as b,
    ):
        first, second = a.join("s"), b.join("s")
        first.send("x", np.arange(2), to=B)
        assert second.recv("x", source=A).tolist() == [0, 1]
        with pytest.raises(ferry.Error, match="wants a TLS certificate"):
            ferry.Client(master.address, tls=ferry.Tls(cert, server_name="ferry")).list_devices()


def test_limits_are_options():
    with (
        ferry.Master("127.0.0.1:0", max_sessions=1) as master,
        ferry.Worker("a/0", master.address, allocation_limit=10) as worker,
    ):
        session = worker.join("one")
        with pytest.raises(ferry.ResourceExhausted, match="limit of 1"):
            worker.join("two")
        session.send("x", np.ones(2), to=A)
        with pytest.raises(ferry.ResourceExhausted, match="allocation_limit"):
            session.recv("x", source=A)


def test_checkpoint_example(programs):
    example = Path(__file__).parents[2] / "examples/checkpoint_on_sigterm.py"
    output = programs.finish(programs.launch(sys.executable, example))
    assert "the weights are the same as" in output
