"""One tensor in thousands of shards."""

import itertools

import numpy as np
import pytest
from sparse_changes import change, noise, same_bytes

import tensorferry as ferry

SHAPE = 1200, 900


def tiles(tensor, height, width):
    corners = itertools.product(range(0, SHAPE[0], height), range(0, SHAPE[1], width))
    return [ferry.Shard(tensor[y : y + height, x : x + width], (y, x), SHAPE) for y, x in corners]


@pytest.mark.parametrize(
    ("published", "first", "second"),
    [
        pytest.param((1, 900), (1, 900), (7, 900), id="rows"),
        pytest.param((1200, 1), (1200, 3), (1200, 2), id="columns"),
        pytest.param((20, 900), (1200, 15), (31, 900), id="rows to columns"),
        pytest.param((30, 25), (37, 41), (19, 100), id="grids"),
    ],
)
def test_interleaved_shards_of_two_publishers_reach_readers_that_serve(
    join, monkeypatch, published, first, second
):
    monkeypatch.setenv("TENSORFERRY_TRANSPORT", "tcp")
    trainers = [join(f"trainer/{rank}") for rank in range(2)]
    relay, reader = join("reader/0"), join("reader/1")
    random = np.random.default_rng(0)
    whole = noise(random, SHAPE, np.int32)
    relayed, read = np.zeros_like(whole), np.zeros_like(whole)
    for version in range(2):
        change(random, whole)
        shards = tiles(whole, *published)
        publications = [
            trainer.publish("policy", {"w": shards[rank::2]}, version=version, publishers=2)
            for rank, trainer in enumerate(trainers)
        ]
        served = relay.fetch("policy", out={"w": tiles(relayed, *first)}, serve=True)
        assert same_bytes(relayed, whole)
        # The reader must now get at least that publisher's shards from the relay.
        publications[0].retire()
        got = reader.fetch("policy", out={"w": tiles(read, *second)}, serve=True)
        assert same_bytes(read, whole)
    assert max(served.bytes_received, got.bytes_received) < whole.nbytes / 4


def test_one_missing_shard_among_many_is_named(pair):
    shards = tiles(np.ones(SHAPE, np.uint8), 1, 900)
    del shards[777]
    pair.a.publish("policy", {"w": shards})
    with pytest.raises(ferry.NotFound, match=r'cover "w"\[777:778, 0:900\]'):
        pair.b.fetch("policy", out={"w": tiles(np.zeros(SHAPE, np.uint8), 2, 900)})
