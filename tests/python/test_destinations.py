"""No byte is written twice, in any call that has destinations."""

import numpy as np
import pytest

import tensorferry as ferry

SIZES = [4, 50_000]  # Eager and announced.


def by_recv(pair, sources, out):
    sent = pair.a.isend("x", sources, to="b/0")
    try:
        pair.b.recv("x", source="a/0", out=out)
    except ferry.InvalidArgument:
        kept = pair.b.recv("x", source="a/0")
        assert all(np.array_equal(kept[name], sources[name]) for name in sources)
        raise
    finally:
        sent.wait()


def by_fetch(pair, sources, out):
    with pair.a.publish("p", sources):
        pair.b.fetch("p", out=out)


def by_borrowed_fetch(pair, sources, out):
    with pair.a.publish("p", sources, copy=False):
        pair.b.fetch("p", out=out)


def by_read(pair, sources, out):
    with pair.a.expose("kv", sources):
        pair.b.open("kv", owner="a/0").read(out, index=range(2))


def by_write(pair, sources, out):
    with pair.b.expose("kv", out, writable=True):
        pair.a.open("kv", owner="b/0").write(sources, index=range(2))


every_call = pytest.mark.parametrize(
    "move", [by_recv, by_fetch, by_borrowed_fetch, by_read, by_write]
)


def values(size, seed):
    return np.random.default_rng(seed).random((2, size))


@every_call
def test_destinations_that_partly_overlap_are_refused(pair, move):
    memory = np.zeros((2, 6))
    with pytest.raises(ferry.InvalidArgument, match='"q" and "k" overlap'):
        move(pair, {"q": values(4, 0), "k": values(4, 0)}, {"q": memory[:, :4], "k": memory[:, 2:]})
    assert not memory.any()


@every_call
def test_destination_that_overlaps_itself_is_refused(pair, move):
    windows = np.lib.stride_tricks.as_strided(np.zeros(8), (2, 4), (16, 8))
    with pytest.raises(ferry.InvalidArgument, match="elements overlap"):
        move(pair, {"q": values(4, 0)}, {"q": windows})


@every_call
def test_interleaved_destinations_are_filled(pair, move):
    memory, sources = np.zeros((2, 8)), {"q": values(4, 0), "k": values(4, 1)}
    move(pair, sources, {"q": memory[:, ::2], "k": memory[:, 1::2]})
    assert np.array_equal(memory[:, ::2], sources["q"])
    assert np.array_equal(memory[:, 1::2], sources["k"])


@every_call
@pytest.mark.parametrize("size", SIZES)
def test_tied_destinations_take_one_tensor_or_equal_ones_and_no_others(pair, move, size):
    embedding = values(size, 0)
    for head in embedding, np.asfortranarray(embedding):
        tied = np.zeros((2, size))
        move(pair, {"embed": embedding, "head": head}, {"embed": tied, "head": tied[:]})
        assert np.array_equal(tied, embedding)
    head, tied = embedding.copy(), np.zeros((2, size))
    head[1, size // 3] += 1  # No sample has it.
    with pytest.raises(ferry.InvalidArgument, match=r'"embed" and "head" .* sources differ'):
        move(pair, {"embed": embedding, "head": head}, {"embed": tied, "head": tied})
    assert not tied.any()


def test_equal_tensors_are_compared_across_different_shardings_and_served_under_both_names(join):
    table, tied = np.random.default_rng(0).random((6, 6)), np.zeros((6, 6))
    published = [
        join(f"trainer/{rank}").publish(
            "p",
            {
                "embed": ferry.Shard(table[3 * rank : 3 * rank + 3], (3 * rank, 0), (6, 6)),
                "head": ferry.Shard(table[:, 3 * rank : 3 * rank + 3], (0, 3 * rank), (6, 6)),
            },
            publishers=2,
        )
        for rank in range(2)
    ]
    served = join("relay/0").fetch("p", out={"embed": tied, "head": tied}, serve=True)
    assert [each.retire() for each in published] == [0, 0]
    assert sum(each.bytes_sent for each in published) == table.nbytes
    late = join("late/0").fetch("p", version=served.version)
    assert np.array_equal(late["embed"], table)
    assert np.array_equal(late["head"], table)


def test_step_refuses_fetches_that_share_memory(pair):
    graph = ferry.Graph()
    one, two = graph.constant([1.0, 1.0]), graph.constant([2.0, 2.0])
    pair.a.extend(graph)
    memory = np.zeros(4)
    for out in [memory[:2], memory[:2]], [memory[:2], memory[1:3]]:
        with pytest.raises(ferry.InvalidArgument, match="overlap"):
            pair.a.run([one, two], out=out)
    assert not memory.any()
    pair.a.run([one, two, one], out=[memory[::2], memory[1::2], memory[::2]])
    assert memory.tolist() == [1, 2, 1, 2]
