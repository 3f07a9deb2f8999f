"""Tickets that are made before their leases, and the futures of pools."""

import asyncio
import gc
import re
import threading
import time

import numpy as np
import pytest
from conftest import eventually, keeps_frozen_workers, stop

import tensorferry as ferry

LONG = 600
KEPT = 100_000


class Rig:
    def __init__(self, owner, reader, name="kv"):
        self.reader, self.name = reader, name
        self.cache = np.arange(32).reshape(8, 4)
        self.pool = owner.expose(name, self.cache, writable=True)
        self.remote = reader.open(name, "a/0")

    def iread(self, ticket, **options):
        return self.remote.iread(np.zeros((1, 4), int), ticket=ticket, **options)

    def settle(self):
        """The owner serves calls in order, so after this it has all the earlier ones."""
        self.reader.open(self.name, "a/0")

    def use_up(self, ticket):
        self.pool.lease([0], ticket=ticket).revoke()


@pytest.fixture
def rig(pair):
    return Rig(pair.a, pair.b)


def made_by_a_clock_ahead(seconds, ttl):
    made, rest = ferry.make_ticket(ttl).split("-", 1)
    return f"{int(made, 16) + seconds * 10**6:016x}-{rest}"


def test_ticket_from_a_bare_process_serves_in_each_owners_pool(programs, join):
    ticket = programs.run("""
        import os
        threads = len(os.listdir("/proc/self/task"))
        print(ferry.make_ticket(ttl=600), end="")
        assert len(os.listdir("/proc/self/task")) == threads
    """)
    assert re.fullmatch("[0-9a-f-]+", ticket)
    reader = join("decode/0")
    pools = [join(f"prefill/{n}").expose("kv", np.full((2, 4), n + 1)) for n in range(2)]
    remotes = [reader.open("kv", f"prefill/{n}") for n in range(2)]
    reads = [remote.iread(np.zeros((1, 4), int), ticket=ticket) for remote in remotes]
    for n, (pool, read) in enumerate(zip(pools, reads, strict=True)):
        assert not read.done()
        lease = pool.lease([1], ticket=ticket)
        assert (read.wait() == n + 1).all()
        assert (lease.ticket, lease.returned.wait()) == (ticket, "released")


def test_early_call_ends_at_its_timeout_the_expiry_or_the_close(rig):
    ticket, block = ferry.make_ticket(LONG), np.full((1, 4), -1)
    calls = [
        rig.iread,
        rig.remote.iclaim,
        lambda ticket, **options: rig.remote.iwrite(block, ticket=ticket, **options),
    ]
    for call in calls:
        with pytest.raises(ferry.DeadlineExceeded, match=r"no lease under that ticket yet[^(]*$"):
            call(ticket, timeout=0.02).wait()
        with pytest.raises(ferry.Aborted, match="the ticket expired"):
            call(ferry.make_ticket(0.1)).wait()
    rig.pool.lease([3], ticket=ticket)
    assert (rig.iread(ticket).wait() == [12, 13, 14, 15]).all()
    waiting = [call(ferry.make_ticket(LONG)) for call in calls]
    rig.settle()
    rig.pool.close()
    for future in waiting:
        with pytest.raises(ferry.Aborted, match="closed the pool"):
            future.wait()


def test_draining_owner_refuses_calls_that_wait(master, join):
    with ferry.Worker("a/0", master.address) as worker:
        rig = Rig(worker.join("test"), join("b/0"))
        held = rig.pool.lease([0], ttl=LONG)  # So that it goes on draining.
        early = rig.iread(ferry.make_ticket(LONG))
        rig.settle()
        worker.shutdown()
        with pytest.raises(ferry.Unavailable, match="shutting down"):
            early.wait()
        with pytest.raises(ferry.Unavailable, match="shutting down"):
            rig.iread(ferry.make_ticket(LONG)).wait()
        rig.remote.release(held.ticket)


def test_waiting_calls_hold_up_no_others(pair):
    cache, block = np.zeros((2, 4096), np.uint8), np.ones((1, 4096), np.uint8)
    pool = pair.a.expose("kv", cache, writable=True)
    remote = pair.b.open("kv", "a/0")
    ticket = ferry.make_ticket(LONG)
    writes = [remote.iwrite(block, ticket=ticket, release=False) for _ in range(20_000)]
    remote.write(block * 2, index=[1])
    assert not cache[0].any()
    assert not any(write.done() for write in writes)
    pool.lease([0], ticket=ticket, ttl=LONG)
    ferry.wait(writes)
    assert (cache == [[1], [2]]).all()


def test_early_release_counts_once_for_each_worker(join):
    rig, other = Rig(join("a/0"), join("b/0")), join("c/0").open("kv", "a/0")
    alone, shared = ferry.make_ticket(LONG), ferry.make_ticket(LONG)
    for ticket in alone, shared, shared:
        rig.remote.release(ticket)
    with pytest.raises(ferry.Aborted, match="this worker has released"):
        rig.iread(alone).wait()
    assert rig.pool.lease([0], ticket=alone, ttl=LONG).returned.wait(0) == "released"
    returned = rig.pool.lease([0], ticket=shared, ttl=LONG, readers=2).returned
    assert not returned.done()
    other.release(shared)
    assert returned.wait() == "released"


def test_ticket_serves_once_and_an_expired_one_gives_the_blocks_back(rig):
    ticket = ferry.make_ticket(LONG)
    first = rig.pool.lease([1], ticket=ticket)
    with pytest.raises(ferry.Error, match="already been made"):
        rig.pool.lease([2], ticket=ticket)
    assert (rig.iread(ticket).wait() == rig.cache[1]).all()
    first.returned.wait()
    with pytest.raises(ferry.Error, match="already been made"):
        rig.pool.lease([2], ticket=ticket)

    expired = made_by_a_clock_ahead(-100, ttl=30)
    assert rig.pool.lease([2], ticket=expired).returned.wait(0) == "expired"
    with pytest.raises(ferry.Aborted, match=r"expired 1m[1-5]\d.* ago by the owner's clock"):
        rig.iread(expired).wait()


def test_wrong_arguments_are_refused(rig, pair):
    for ttl in 0, -1, float("nan"):
        with pytest.raises(ValueError, match="must be"):
            ferry.make_ticket(ttl)
    for ticket in "", "request-7", ferry.make_ticket()[:-1], rig.pool.lease([0]).ticket:
        with pytest.raises(ferry.InvalidArgument, match="ticket"):
            rig.pool.lease([0], ticket=ticket)
    with pytest.raises(ferry.InvalidArgument, match="not a lease's ticket"):
        rig.remote.iclaim("request-7")
    pair.a.expose("fixed", rig.cache)
    with pytest.raises(ferry.Error, match="read-only"):
        pair.b.open("fixed", "a/0").write(rig.cache, ticket=ferry.make_ticket(LONG))


def test_forgotten_tickets_stay_refused_and_new_ones_work(rig):
    first, awaited = ferry.make_ticket(float("inf")), ferry.make_ticket(LONG)
    rig.use_up(first)
    rig.use_up(made_by_a_clock_ahead(3600, LONG))
    early = rig.iread(awaited)
    rig.settle()
    for _ in range(KEPT * 5 // 4):
        rig.use_up(last := ferry.make_ticket(10 * LONG))
    assert rig.pool.lease([5], ticket=first).returned.wait(0) == "expired"
    with pytest.raises(ferry.Aborted, match="100000 newer ones"):
        rig.iread(first).wait()
    with pytest.raises(ferry.Aborted, match="revoked"):
        rig.iread(last).wait()
    fresh = ferry.make_ticket(LONG)
    for ticket, read in (awaited, early), (fresh, rig.iread(fresh)):
        rig.pool.lease([6], ticket=ticket)
        assert (read.wait() == rig.cache[6]).all()


def test_releases_that_no_lease_follows_are_bounded(rig):
    first = ferry.make_ticket(LONG)
    early = rig.iread(first)
    for _ in range(KEPT // 1000):
        ferry.wait([rig.remote.irelease(ferry.make_ticket(LONG)) for _ in range(1000)])
    with pytest.raises(ferry.Aborted, match="100000 newer ones"):
        early.wait()
    assert rig.pool.lease([0], ticket=first).returned.wait(0) == "expired"


def test_claims_are_renewed_for_each_pool_until_released_with_no_future_kept(pair):
    rigs = [Rig(pair.a, pair.b, name) for name in "xyz"]
    ticket = ferry.make_ticket(LONG)
    for rig in rigs:
        rig.remote.iclaim(ticket)
    rigs[0].remote.irelease(ticket)
    rigs[0].settle()
    gc.collect()
    # The second reader never comes, so only a renewal can keep a lease.
    released, *kept = (rig.pool.lease([0], ticket=ticket, ttl=8, readers=2) for rig in rigs)
    assert released.returned.wait() == "expired"
    assert rigs[0].pool.lease([0], ttl=0.5).returned.wait() == "expired"
    assert not any(lease.returned.done() for lease in kept)


def test_lease_outlasts_its_ticket(rig):
    def lease_in_time():
        lease = rig.pool.lease([1], ticket=ferry.make_ticket(0.05), ttl=LONG)
        return not lease.returned.done() and lease

    lease = eventually(lease_in_time)
    time.sleep(0.05)
    assert (rig.iread(lease.ticket).wait() == rig.cache[1]).all()


def test_returned_works_with_callbacks_and_asyncio(rig):
    async def serve():
        leases = [rig.pool.lease([n], ttl=LONG) for n in range(2)]
        called = threading.Event()
        leases[0].returned.add_done_callback(lambda future: future.wait() and called.set())
        gc.collect()
        returns = [lease.returned for lease in leases]
        await rig.remote.irelease(leases[0].ticket)
        done, pending = await asyncio.wait(returns, return_when=asyncio.FIRST_COMPLETED)
        assert (done, pending) == ({returns[0]}, {returns[1]})
        assert await asyncio.to_thread(called.wait, 60)
        await rig.pool.iclose()
        assert await asyncio.gather(*returns) == ["released", "revoked"]

    asyncio.run(serve())


def test_iclose_frees_the_name_at_once(rig, pair):
    closing = rig.pool.iclose()
    pair.a.expose("kv", np.ones((1, 4)))
    closing.wait()
    assert pair.b.iopen("kv", "a/0").wait().layers[""].shape == (1, 4)


def test_async_with_closes_the_pool(rig):
    async def serve():
        async with rig.pool as pool:
            lease = pool.lease([0])
        return await lease.returned

    assert asyncio.run(serve()) == "revoked"


@keeps_frozen_workers
def test_event_loop_runs_on_while_an_owner_is_frozen_and_then_killed(master, join, programs):
    owner = programs.start(
        """
        import sys, numpy as np
        worker = ferry.Worker("prefill/0", sys.argv[1])
        session = worker.join("test")
        session.expose("kv", np.zeros((2, 4)))
        input()
        """,
        master.address,
    )
    session = join("decode/0")

    async def serve():
        remote = await session.iopen("kv", "prefill/0")
        stop(owner)
        threads = threading.active_count()
        calls = [session.iopen("kv", "prefill/0")]
        for _ in range(20):
            ticket = ferry.make_ticket(LONG)
            calls += remote.iclaim(ticket), remote.irelease(ticket)
        assert threading.active_count() <= threads + 1
        assert not any(call.done() for call in calls)
        owner.kill()
        for error in await asyncio.gather(*calls, return_exceptions=True):
            assert isinstance(error, ferry.Unavailable)

    try:
        asyncio.run(serve())
    finally:
        owner.kill()
