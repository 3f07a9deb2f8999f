"""What the adapters share. tests/frameworks has the adapters themselves."""

import pytest
from conftest import eventually, stop

import tensorferry as ferry
from tensorferry.integrations._membership import Membership
from tensorferry.integrations._settings import Settings


def test_importing_loads_no_framework(programs):
    loaded = programs.run("""
        import sys, tensorferry.integrations.vllm
        print(*{name.partition(".")[0] for name in sys.modules})
    """).split()
    assert "tensorferry" in loaded
    assert not {"ray", "torch", "torchft", "verl", "vllm"} & set(loaded)


def test_settings(monkeypatch):
    monkeypatch.setenv("TENSORFERRY_MASTER", " there:1 ")
    assert Settings.read({}) == Settings("there:1", {})
    given = {"master": "here:2", "mine": 1, "transport": "tcp", "tls": {"ca": "ca.pem"}}
    options = {"transport": "tcp", "tls": ferry.Tls("ca.pem")}
    assert Settings.read(given, ["mine"]) == Settings("here:2", options)
    with pytest.raises(ferry.InvalidArgument, match="no setting 'mine'"):
        Settings.read(given)


def test_a_member_joins_again_after_its_master_restarts(master):
    joined = []
    member = Membership(ferry.Worker("a/0", master.address), "test", joined.append)
    assert joined == [member.wait(0)]
    master.close()
    with ferry.Master(master.address), ferry.Worker("b/0", master.address) as other:
        eventually(lambda: len(joined) == 2 and member.current is joined[1])
        sent = other.join("test").isend("x", 7, to="a/0")
        assert member.wait(60).recv("x", source="b/0") == 7
        sent.wait()
        member.close()
    with pytest.raises(ferry.Cancelled):
        member.wait(60)


def test_a_member_closes_while_its_master_is_gone(master):
    member = Membership(ferry.Worker("a/0", master.address), "test")
    master.close()
    member.close()
    assert member.current is None


def test_a_first_open_fails_if_the_owner_is_frozen_with_its_master(programs, free_port):
    """The KV connector gives such a call no timeout of its own."""
    owner = programs.start(
        """
        import sys
        master = ferry.Master(sys.argv[1], heartbeat_misses=3)
        session = ferry.Worker("a/0", master.address).join("test")
        print("joined")
        sys.stdin.read()
        """,
        address := f"127.0.0.1:{free_port}",
    )
    owner.stdout.readline()
    with ferry.Worker("b/0", address) as worker:
        session = worker.join("test")
        stop(owner)
        try:
            with pytest.raises(ferry.Unavailable):
                session.open("kv", "a/0", timeout=120)
        finally:
            owner.kill()


def test_a_child_forked_after_the_import_can_start_a_worker(programs):
    """On GPUs, vLLM loads its plug-ins and then forks its workers."""
    said = programs.run("""
        import os, tensorferry.integrations.vllm
        ferry.make_ticket()
        if os.fork():
            raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
        with ferry.Master("127.0.0.1:0") as master, ferry.Worker("a/0", master.address) as a:
            with ferry.Worker("b/0", master.address) as b:
                sender, receiver = a.join("test"), b.join("test")
                sent = sender.isend("x", bytes(1 << 20), to="b/0")
                print(*receiver.recv("x", source="a/0").shape)
                sent.wait()
    """)
    assert int(said) == 1 << 20
