"""Readers that serve pass on deltas, and what they have cast."""

import contextlib

import numpy as np
import pytest
from conftest import stop
from sparse_changes import Trainer, noise, same_bytes

import tensorferry as ferry


@pytest.fixture(autouse=True)
def over_tcp(monkeypatch):
    monkeypatch.setenv("TENSORFERRY_TRANSPORT", "tcp")


@pytest.fixture
def trainer(join):
    return Trainer(join("trainer/0"))


class Reader:
    def __init__(self, session, out):
        self.session, self.out = session, out

    def fetch(self, **options):
        return self.session.fetch("policy", out=self.out, serve=True, **options)


@pytest.fixture
def reader(join, trainer):
    return Reader(join("reader/0"), trainer.zeros())


@pytest.fixture
def relay(join, trainer):
    return Reader(join("relay/0"), trainer.zeros())


def test_trainer_sends_about_one_delta_however_many_readers_serve(join, trainer):
    readers = [Reader(join(f"reader/{rank}"), trainer.zeros()) for rank in range(4)]
    for _ in range(3):
        published = trainer.step()
        served = ferry.wait(
            [each.session.ifetch("policy", out=each.out, serve=True) for each in readers]
        )
        assert all(trainer.matches(each.out) for each in readers)
    assert all(map(trainer.sent_delta, served))
    published.wait_fetched(len(readers))
    published.retire()
    assert 0 < published.bytes_sent < 2.5 * served[0].bytes_received


def test_relay_gives_a_delta_to_another_layout_once_the_trainer_has_retired(join, trainer, relay):
    reader, columns = join("reader/0"), np.zeros((300, 512), np.float32).T
    out = {"down": ferry.Shard(columns, (0, 100), (512, 1024))}
    for _ in range(3):
        with trainer.step():
            served = relay.fetch()
        got = reader.fetch("policy", out=out)
        assert same_bytes(columns, trainer.model["down"][:, 100:400])
    assert 0 < got.bytes_received < columns.nbytes / 10
    served.retire()
    assert 0 < served.bytes_sent < columns.nbytes / 10


@pytest.mark.parametrize("relay_has", ["no base", "a later base"])
def test_reader_whose_relay_lacks_its_base_gets_the_delta_elsewhere(
    trainer, relay, reader, relay_has
):
    trainer.step()
    reader.fetch()
    trainer.step()
    if relay_has == "a later base":
        relay.fetch()
    trainer.step()
    relay.fetch()
    assert trainer.sent_delta(reader.fetch())
    assert trainer.matches(reader.out)


def test_relay_without_the_base_still_serves_when_nobody_else_does(trainer, relay, reader):
    trainer.step()
    reader.fetch()
    with trainer.step():
        relay.fetch()
    assert reader.fetch().version == 2
    assert trainer.matches(reader.out)


def test_reader_whose_relay_dies_gets_the_delta_elsewhere(master, programs, trainer, reader):
    relay = programs.start(
        """
        import sys
        session = ferry.Worker("relay/0", sys.argv[1], timeout=60).join("test")
        first = session.fetch("policy", version=1, serve=True)
        print(flush=True)
        session.fetch("policy", version=2, out=first.tensors, serve=True)
        print(flush=True)
        sys.stdin.read()
        """,
        master.address,
    )
    trainer.step()
    assert relay.stdout.readline()
    reader.fetch()
    trainer.step()
    assert relay.stdout.readline()
    stop(relay)
    try:
        fetching = reader.session.ifetch("policy", out=reader.out, serve=True)
        with contextlib.suppress(ferry.StillPending):  # It has time to ask the relay.
            fetching.wait(0.2)
    finally:
        relay.kill()
    assert trainer.sent_delta(fetching.wait())
    assert trainer.matches(reader.out)


@pytest.mark.parametrize("reader_too", [False, True])
def test_relay_whose_memory_was_changed_never_makes_a_delta_wrong(
    trainer, relay, reader, reader_too
):
    trainer.step()
    relay.fetch()
    reader.fetch()
    trainer.step()
    relay.fetch()
    # Too little for the relay's samples to notice.
    relay.out["up"][200, 501] += 1
    if reader_too:  # It then needs the very block that is wrong in the relay.
        reader.out["up"][200, 502] += 1
    reader.fetch()
    assert trainer.matches(reader.out)


def test_readers_that_cast_serve_that_dtype_and_its_deltas(join, trainer):
    relay, reader = (Reader(join(f"reader/{rank}"), trainer.zeros(np.float16)) for rank in range(2))
    received = []
    for _ in range(3):
        with trainer.step():
            relay.fetch(cast=True)
        received.append(reader.fetch(cast=True, version=trainer.version).bytes_received)
        assert trainer.matches(reader.out)
    assert received[0] == trainer.size / 2
    assert 0 < max(received[1:]) < trainer.size / 10


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_reader_that_casts_never_serves_another_dtype(join, trainer, dtype):
    relay = Reader(join("relay/0"), trainer.zeros(np.float16))
    reader = Reader(join("reader/0"), trainer.zeros(dtype))
    with trainer.step():
        served = relay.fetch(cast=True)
        reader.fetch(cast=True).retire()
    assert trainer.matches(reader.out)
    with pytest.raises(ferry.Aborted):
        reader.fetch(cast=True, version=1, delta=False)
    with pytest.raises(ferry.Aborted):
        reader.session.fetch("policy", version=1)
    served.retire()
    assert served.bytes_sent == 0


def test_reader_that_casts_to_a_wider_dtype_serves_a_large_tensor_whole(join):
    trainer, relay, reader = (join(name) for name in ("trainer/0", "relay/0", "reader/0"))
    weights = noise(np.random.default_rng(0), 5 << 20, np.float16)
    with trainer.publish("policy", {"w": weights}):
        relay.fetch("policy", out={"w": np.zeros(weights.shape)}, cast=True, serve=True)
    fetched = reader.fetch("policy", out={"w": np.zeros(weights.shape)}, cast=True)
    assert same_bytes(fetched["w"], weights.astype(np.float64))
    assert fetched.bytes_received == 4 * weights.nbytes
