"""`stream` yields a version's tensors through a bounded buffer."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from conftest import eventually
from sparse_changes import assert_not_fetched, noise, same_bytes

import tensorferry as ferry

SIZE = 256 << 10


@pytest.fixture(autouse=True)
def transport(request, monkeypatch):
    monkeypatch.setenv("TENSORFERRY_TRANSPORT", getattr(request, "param", "tcp"))


on_each_transport = pytest.mark.parametrize("transport", ["tcp", "shm"], indirect=True)


def layers(seed=0):
    """Their names are not in the alphabet's order."""
    random = np.random.default_rng(seed)
    return {f"layer {i}": noise(random, SIZE, np.uint8) for i in range(12)}


def are_same(pairs, model):
    return [name for name, _ in pairs] == list(model) and all(
        same_bytes(tensor, model[name]) for name, tensor in pairs
    )


@on_each_transport
@pytest.mark.parametrize("options", [{}, {"buffer_size": 1}, {"buffer_size": 3 * SIZE}], ids=str)
def test_tensors_come_in_the_publishers_order_and_stay_valid(pair, options):
    model = layers() | {"scalar": np.array(1.5), "none": np.ones((0, 3))}
    model["tied"] = model["layer 0"]
    published = pair.a.publish("policy", model, version=3, meta={"step": 9})
    with pair.b.stream("policy", **options) as stream:
        assert isinstance(stream, ferry.TensorStream)
        assert (stream.version, stream.run, stream.meta) == (3, published.run, {"step": 9})
        assert are_same(list(stream), model)
        assert list(stream) == []
    published.wait_fetched()


def test_shards_of_several_publishers_come_as_whole_tensors(join):
    whole = torch.randn(64, 48, generator=torch.Generator().manual_seed(0)).bfloat16()
    for rank in range(2):
        tensors = {
            "rows": ferry.Shard(whole[32 * rank : 32 * rank + 32], (32 * rank, 0), whole.shape),
            "columns": ferry.Shard(whole.chunk(2, 1)[rank], (0, 24 * rank), whole.shape),
        }
        join(f"trainer/{rank}").publish("policy", tensors, publishers=2)
    got = dict(join("reader/0").stream("policy"))
    assert list(got) == ["rows", "columns"]
    assert all(torch.equal(tensor, whole) for tensor in got.values())


def test_version_may_be_chosen(pair):
    for version in 1, 2:
        pair.a.publish("policy", layers(version), version=version)
    assert are_same(list(pair.b.stream("policy", 1)), layers(1))
    with pytest.raises(ferry.NotFound):
        list(pair.b.stream("policy", 0))


@pytest.mark.parametrize("buffer_size", [SIZE // 2, 3 * SIZE])
def test_it_reads_ahead_within_its_buffer_and_counts_only_at_its_end(pair, buffer_size):
    model = layers()
    published = pair.a.publish("policy", model)
    stream = pair.b.stream("policy", buffer_size=buffer_size)
    for taken in range(1, len(model)):
        next(stream)
        if taken in (1, 6, len(model) - 1):
            eventually(lambda taken=taken: published.bytes_sent > taken * SIZE)
            assert_not_fetched(published)
        assert published.bytes_sent <= taken * SIZE + max(buffer_size, SIZE)
    next(stream)
    published.wait_fetched()


@on_each_transport
def test_retire_waits_for_it(pair):
    model = layers()
    published = pair.a.publish("policy", model)
    with ThreadPoolExecutor() as threads, pair.b.stream("policy", buffer_size=SIZE) as stream:
        first = next(stream)
        retiring = threads.submit(published.retire)
        eventually(lambda: published.retired)
        with pytest.raises(ferry.Aborted):
            pair.b.fetch("policy", version=0)
        assert not retiring.done()
        assert are_same([first, *stream], model)
        assert retiring.result() == 0


def test_retire_that_will_not_wait_fails_it(pair):
    published = pair.a.publish("policy", layers())
    stream = pair.b.stream("policy", buffer_size=SIZE)
    next(stream)
    assert published.retire(timeout=0) == 1
    with pytest.raises(ferry.Aborted):
        list(stream)


@on_each_transport
def test_newer_version_that_displaces_its_own_does_not_break_it(pair):
    published = pair.a.publish("policy", layers(1), version=1, keep=1)
    stream = pair.b.stream("policy", buffer_size=SIZE)
    first = next(stream)
    pair.a.publish("policy", layers(2), version=2, keep=1)
    assert published.retired
    assert are_same([first, *stream], layers(1))


@pytest.mark.parametrize("buffer_size", [SIZE, 100 * SIZE])
@pytest.mark.parametrize("taken", [0, 2])
def test_one_that_is_closed_early_lets_go_and_never_counts(pair, taken, buffer_size):
    published = pair.a.publish("policy", layers())
    with pair.b.stream("policy", buffer_size=buffer_size) as stream:
        for _ in range(taken):
            next(stream)
    stream.close()
    assert_not_fetched(published)
    assert published.retire(timeout=30) == 0


def test_death_of_the_publisher_is_an_error(master, join, programs):
    publisher = programs.start(
        """
        import sys, numpy as np
        session = ferry.Worker("trainer/0", sys.argv[1]).join("test")
        session.publish("policy", {str(i): np.full(1 << 15, i) for i in range(12)})
        sys.stdin.read()
        """,
        master.address,
    )
    stream = join("reader/0").stream("policy", buffer_size=SIZE)
    assert next(stream)[0] == "0"
    publisher.kill()
    publisher.wait()
    with pytest.raises((ferry.Unavailable, ferry.Aborted)):
        list(stream)
