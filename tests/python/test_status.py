"""What `describe` and `status` say of versions, pools, leases and unreceived messages."""

import asyncio
import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import numpy as np
import pytest
from conftest import ODD_NAME, eventually, stop

import tensorferry as ferry

A, B, C = (f"/job:{job}/replica:0/task:0" for job in "abc")


@pytest.fixture
def client(master):
    with ferry.Client(master.address, timeout=60) as connected:
        yield connected


def describe(client):
    """Asks again if a worker was too slow to answer, as `status` below does."""

    def whole():
        cluster = client.describe()
        return not any(worker.error for worker in cluster.workers) and cluster

    return eventually(whole)


def status(master, *flags):
    command = [sys.executable, "-m", "tensorferry", "status", "--master", master.address, *flags]

    def whole():
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        if "--json" in flags:
            return not any(worker["error"] for worker in json.loads(text)["workers"]) and text
        return "not answering" not in text and text

    return eventually(whole)


def test_version_shows_who_publishes_serves_and_has_fetched_it(join, client):
    a, b, c = join("a/0"), join("b/0"), join("c/0")
    a.publish("w", {"w": np.ones(100)}, version=3, publishers=2)
    (version,) = describe(client).versions
    assert (version.session, version.name, version.version) == ("test", "w", 3)
    assert (version.publishers, version.missing_publishers, version.bytes) == ([A], 1, 800)

    b.publish("w", {"w": np.ones(100)}, version=3, publishers=2)
    served = c.fetch("w", serve=True)
    eventually(lambda: client.describe().versions[0].readers)
    (version,) = describe(client).versions
    assert (version.publishers, version.missing_publishers, version.bytes) == ([A, B], 0, 800)
    assert (version.servers, version.readers, version.bytes_sent) == ([C], [C], 800)

    a.leave()
    b.leave()
    eventually(lambda: not client.describe().versions[0].publishers)
    (version,) = describe(client).versions
    assert (version.publishers, version.servers, version.bytes) == ([], [C], 800)
    served.retire()
    eventually(lambda: not client.describe().versions)


def test_command_shows_the_same_as_text_and_gives_no_ticket_away(pair, client):
    pair.a.publish(ODD_NAME, {"w": np.ones(2)}, version=3)
    lease = pair.a.expose(ODD_NAME, np.ones((4, 2))).lease([1])
    remote = pair.b.open(ODD_NAME, "a/0")
    remote.claim(lease.ticket)
    pair.a.send(ODD_NAME, np.ones(1), to="b/0", step=7)

    cluster = asdict(describe(client))
    text, as_json = status(pair.master), status(pair.master, "--json")
    for kind in "versions", "pools", "leases", "unreceived":
        (described,), (printed,) = cluster[kind], json.loads(as_json)[kind]
        assert printed.pop("seconds", 1) > described.pop("seconds", 0)
        assert printed == described
    assert text.count(r"\x0a\x1b[2J </script> 模型") == 4
    assert "\x1b" not in text
    assert f"ticket ...{lease.ticket[-6:]}  blocks 1  claimed by {B}" in text
    assert f"step 7 from {A}  8 B" in text
    assert lease.ticket[-7:] not in text + as_json

    remote.release(lease.ticket)
    pair.b.recv(ODD_NAME, source="a/0", step=7)
    cluster = describe(client)
    assert (cluster.leases, cluster.unreceived, cluster.pools[0].leases) == ([], [], 0)


def test_long_lists_have_their_oldest_and_their_totals(pair, client):
    one = np.ones(1)
    pair.a.send("x", one, to="b/0", step=0)
    for sent in [pair.a.isend("x", one, to="b/0", step=step) for step in range(1, 5000)]:
        sent.wait()
    pools = [pair.a.expose(f"pool {n}", np.ones((2, 2))) for n in range(101)]
    leases = [pool.lease([0]) for pool in pools]

    cluster = describe(client)
    assert (cluster.unreceived_count, cluster.unreceived_bytes) == (5000, 40_000)
    assert (len(cluster.unreceived), cluster.unreceived[0].step) == (100, 0)
    assert (len(cluster.pools), cluster.pool_count, cluster.lease_count) == (100, 101, 101)
    assert [shown.id for shown in cluster.leases] == [lease.ticket[-6:] for lease in leases[:100]]
    assert "and 4980 more" in status(pair.master)


def test_wait_for_readers_ends_when_one_leaves_and_counts_one_that_had_fetched(join, client):
    trainer, first, second = join("a/0"), join("b/0"), join("b/1")
    published = trainer.publish("w", {"w": np.ones(2)}, version=1)
    first.fetch("w")
    first.leave()
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(published.wait_fetched, 2)
        eventually(lambda: client.describe().waits)
        second.leave()
        with pytest.raises(ferry.Unavailable, match=r"1 of 2 readers .*task:1 left the session"):
            waiting.result()
    published.wait_fetched(1)


def test_calls_to_a_frozen_master_leave_the_loop_free_and_can_be_cancelled(programs):
    server = programs.start("""
        with ferry.Master("127.0.0.1:0") as master, ferry.Worker("a/0", master.address):
            print(master.address)
            input()
    """)

    async def manage(client):
        session = await client.icreate_session("s")
        stop(server)
        try:
            abandoned, described = client.ilist_ops(), client.idescribe()
            abandoned.cancel()
            with pytest.raises(ferry.Cancelled):
                await abandoned
            assert not described.done()
        finally:
            server.send_signal(signal.SIGCONT)
        assert [each.name for each in (await described).sessions] == [session.name]
        await client.iclose_session("s")
        assert await client.ilist_devices() == [f"{A}/device:CPU:0"]

    with ferry.Client(server.stdout.readline().strip(), timeout=60) as client:
        asyncio.run(manage(client))
