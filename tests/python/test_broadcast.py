"""Messages to many, receives from a filter, and what a timeout says of a near miss."""

import asyncio
import contextlib
import re
import urllib.request

import numpy as np
import pytest
from conftest import eventually

import tensorferry as ferry

LARGE = np.random.default_rng(0).integers(0, 256, (16 << 20) + 3, np.uint8)


def sent_by(worker):
    page = urllib.request.urlopen(f"http://{worker.metrics_address}/metrics").read().decode()
    counts = re.findall(r'transferred_bytes_total\{[^}]*direction="sent"[^}]*} (\S+)', page)
    return sum(map(float, counts))


def join_all(join, *names):
    sessions = [join(name) for name in names]
    eventually(lambda: all(len(each.members()) == len(names) for each in sessions))
    return sessions


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_the_root_sends_about_one_copy(master, transport):
    with contextlib.ExitStack() as stack:
        options = {"transport": transport, "timeout": 60, "metrics": "127.0.0.1"}
        workers = [
            stack.enter_context(ferry.Worker(f"w/{i}", master.address, **options)) for i in range(5)
        ]
        root, *others = [worker.join("test") for worker in workers]
        eventually(lambda: len(root.members()) == 5)

        def copies_sent():
            before = sent_by(workers[0])
            receives = [each.irecv("x", "w/0") for each in others]
            root.broadcast("x", LARGE)
            assert all(np.array_equal(got, LARGE) for got in ferry.wait(receives))
            return (sent_by(workers[0]) - before) / LARGE.nbytes

        # On a busy host, a relay may be slow enough to be bypassed.
        assert any(1 <= copies_sent() < 1.3 for _ in range(10))


def test_a_list_may_name_the_sender_a_later_member_and_one_worker_twice(join):
    root, other = join_all(join, "a/0", "b/0")
    sent = root.isend("x", LARGE, to=["a/0", "b/0", "/job:b/task:0", "b/0/cpu", "c/0"], step=3)
    for session in root, other, join("c/0"):
        assert np.array_equal(session.recv("x", "a/0", step=3), LARGE)
    sent.wait()
    with pytest.raises(ferry.DeadlineExceeded):
        other.recv("x", "a/0", step=3, timeout=0)


def test_bad_receivers_are_refused_before_anything_is_sent(join):
    root, other = join_all(join, "a/0", "b/0")
    for to, error, words in [
        (["b/0", "no name"], ferry.InvalidArgument, "no name"),
        (["b/0", ferry.ANY], ferry.InvalidArgument, "only a receive"),
        (["b/0", "c/*"], ferry.NotFound, "no other member matches"),
        ("b/*/gpu:0", ferry.InvalidArgument, "not devices"),
    ]:
        with pytest.raises(error, match=words) as raised:
            root.broadcast("x", np.ones(1), to)
        assert not raised.value.may_have_arrived
    root.send("x", np.ones(1), to=[])
    root.broadcast("x", np.zeros(1), "*/*")
    assert other.recv("x", "a/0")[0] == 0


def test_a_timeout_names_the_receivers_that_lack_the_message(join):
    root, prompt, _ = join_all(join, "a/0", "b/0", "b/1")
    received = prompt.irecv("x", "a/0")
    sent = root.ibroadcast("x", LARGE)
    assert np.array_equal(received.wait(), LARGE)
    sent.cancel()
    with pytest.raises(ferry.Cancelled, match=r"receivers \(.*task:1\)") as raised:
        sent.wait()
    assert raised.value.may_have_arrived
    with pytest.raises(ferry.DeadlineExceeded, match="failed for 2 of 2") as raised:
        root.broadcast("y", LARGE, timeout=0.01)
    assert not raised.value.may_have_arrived


def test_tied_and_misfit_destinations_behave_as_for_a_send(join):
    root, tied, wrong = join_all(join, "a/0", "b/0", "b/1")
    out = np.zeros_like(LARGE)
    sent = root.ibroadcast("x", {"p": LARGE, "q": LARGE})
    with pytest.raises(ferry.InvalidArgument, match="can still be received"):
        wrong.recv("x", "a/0", out={"p": out[:5], "q": out[5:10]})
    tied.recv("x", "a/0", out={"p": out, "q": out})
    assert np.array_equal(out, LARGE)
    assert np.array_equal(wrong.recv("x", "a/0")["q"], LARGE)
    sent.wait()


def test_relays_that_are_cancelled_again_and_again_lose_nothing(join):
    root, *others = join_all(join, "a/0", "b/0", "b/1", "b/2")

    async def impatiently(session, seed):
        random = np.random.default_rng(seed)
        for expected in range(6):
            while True:
                with contextlib.suppress(asyncio.TimeoutError):
                    receive = session.irecv("x", "a/0")
                    got = await asyncio.wait_for(receive, random.exponential(0.01))
                    break
            assert np.array_equal(got, LARGE[expected:])

    async def main():
        sent = [root.ibroadcast("x", LARGE[i:]) for i in range(6)]
        await asyncio.gather(*sent, *map(impatiently, others, range(3)))

    asyncio.run(main())


@pytest.mark.parametrize(
    ("name", "step", "source", "hint"),
    [
        ("batch", 4, "a/0", r'"batch" \(step 3\) from /job:a\S+ is waiting'),
        ("batch", 0, ferry.ANY, r'"batch" \(step 3\)'),
        ("batch", 90, "c/0", r'has not joined the session, but "batch" \(step 90\) from /job:a'),
        ("Batch", 90, "a/0", r'"batch" \(step 90\)'),
        ("bacth", 3, "a/*", r'"batch" \(step 3\)'),
        ("labels", 3, "a/0", "no such message has been sent$"),
    ],
)
def test_a_receive_that_times_out_mentions_a_near_miss(pair, name, step, source, hint):
    for each in 3, 90:
        pair.a.send("batch", np.ones(1), to="b/0", step=each)
    pair.b.path_to("a/0")
    with pytest.raises(ferry.DeadlineExceeded, match=hint):
        pair.b.recv(name, source, step=step, timeout=0.01)


def test_a_near_miss_is_found_among_thousands_of_waiting_receives(pair):
    waiting = [pair.b.irecv("other", "a/0", step=step) for step in range(20_000)]
    pair.a.send("batch", np.ones(1), to="b/0", step=3)
    with pytest.raises(ferry.DeadlineExceeded, match=r'"batch" \(step 3\)'):
        pair.b.recv("batch", "a/0", timeout=0)
    assert not waiting[0].done()
