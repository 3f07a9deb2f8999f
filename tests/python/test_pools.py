"""Paged reads and writes."""

import asyncio
import gc
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import tensorferry as ferry

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_random_blocks_and_slices_match_numpy_indexing(pair):
    for seed in range(100):
        random = np.random.default_rng(seed)
        rank = random.integers(1, 5)
        dim = random.integers(rank)
        shape = random.integers(1, 7, rank)
        shape[dim] = 12
        layers = [random.integers(1, 999, shape, np.int16) for _ in range(random.integers(1, 4))]
        if seed % 3 == 0:
            layers = [np.asfortranarray(np.flip(layer))[::-1] for layer in layers]
        slices = {
            axis: slice(*sorted(random.integers(0, shape[axis] + 1, 2)))
            for axis in range(rank)
            if axis != dim and random.integers(2)
        }
        count = random.integers(0, 9)
        theirs = random.permutation(12)[:count] if seed % 2 else np.arange(count) + 2
        ours = random.permutation(9)[:count]
        remote_part = tuple(
            theirs if axis == dim else slices.get(axis, slice(None)) for axis in range(rank)
        )
        local_part = (slice(None),) * dim + (ours,)
        local_shape = list(layers[0][remote_part].shape)
        local_shape[dim] = 9

        with pair.a.expose("kv", layers, block_dim=dim - rank * (seed % 2), writable=True) as pool:
            remote = pair.b.open("kv", owner="a/0")
            lease = pool.lease(theirs)
            out = [np.zeros(local_shape, np.int16) for _ in layers]
            remote.read(ticket=lease.ticket, out=out, out_index=ours, slices=slices)
            assert lease.returned.wait() == "released"
            expected = [layer.copy() for layer in layers]
            for layer, local, after in zip(layers, out, expected, strict=True):
                assert np.array_equal(local[local_part], layer[remote_part]), seed
                assert np.count_nonzero(local) == local[local_part].size, seed
                local *= -1
                after[remote_part] *= -1
            remote.write(out, index=theirs, value_index=ours, slices=slices)
            assert all(map(np.array_equal, layers, expected)), seed


def test_prepared_read_of_some_layers_runs_again_with_a_notice(pair):
    cache = {name: torch.zeros(4, 6, dtype=torch.bfloat16) for name in ("k", "v")}
    pair.a.expose("kv", cache)
    gc.collect()
    remote = pair.b.open("kv", "a/0")
    assert remote.layers["v"] == ferry.Layer("bfloat16", (4, 6))
    out = torch.zeros(1, 2, dtype=torch.bfloat16)
    prepared = remote.prepare_read(
        {"v": out}, index=torch.tensor([3]), slices={-1: slice(-2, None)}
    )
    for step in (1, 2):
        cache["v"][3, 4:] = step
        prepared.irun(notice="read", meta={"step": step}).wait()
        assert out.tolist() == [[step, step]]
        assert pair.a.recv_message("read", source=ferry.ANY).meta == {"step": step}


def test_prepared_write_sends_what_its_tensor_holds_at_each_run(pair):
    cache = np.zeros((3, 2), np.int32)
    with pair.a.expose("kv", cache, writable=True):
        remote = pair.b.open("kv", "a/0")
        remote.iwrite(np.array([[1, 2]], np.int32), index=[0]).wait()
        block = np.zeros((1, 2), np.int32)
        prepared = remote.prepare_write(block, index=[2])
        for step in (5, 6):
            block[:] = step
            prepared.run()
            assert cache.tolist() == [[1, 2], [0, 0], [step, step]]


def test_return_of_a_lease_can_be_awaited_after_a_wait_was_given_up(pair):
    pool = pair.a.expose("kv", np.ones((2, 3)))
    lease = pool.lease([1])

    async def hand_over():
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(lease.returned, 0.01)
        out = await pair.b.open("kv", "a/0").iread(np.zeros((1, 3)), ticket=lease.ticket)
        return out.sum(), await lease.returned

    assert asyncio.run(hand_over()) == (3, "released")
    late = pool.lease([0])
    pair.a.leave()
    assert late.returned.wait(0) == "revoked"


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"index": [0.0]}, TypeError, "index must be a sequence of block numbers"),
        ({"index": 1}, TypeError, "index must be a sequence"),
        ({"index": np.array([True, False])}, TypeError, "mask"),
        ({"index": [True, False]}, TypeError, "mask"),
        ({"index": [2]}, ValueError, "no block 2"),
        ({"index": [1 << 32]}, ValueError, "no block 4294967296"),
        ({"ticket": ""}, ValueError, "ticket is empty"),
        ({"index": [0], "slices": {1: slice(0, 3, 2)}}, TypeError, "without a step"),
        ({"index": [0], "out": [np.zeros((1, 3))]}, ValueError, "has 2 layers, not 1"),
        ({"index": [0], "meta": 1}, ValueError, "meta needs a notice"),
    ],
)
def test_bad_reads_name_their_cause(pair, arguments, error, words):
    pair.a.expose("kv", [np.ones((2, 3)), np.ones((2, 3))])
    with pytest.raises(error, match=words):
        pair.b.open("kv", "a/0").read(**{"out": [np.zeros((1, 3)), np.zeros((1, 3))]} | arguments)


def test_example_survives_an_abort_and_a_replaced_peer(programs):
    lines = programs.finish(programs.launch(sys.executable, EXAMPLES / "kv_handoff.py"), False)
    first, second, third, again = lines.splitlines()
    assert first == "request 1: decoding - blocks released"
    assert second.startswith("request 2: blocks revoked - dropped")
    assert third == "request 3: blocks reader_died"
    assert again == "request 3 again: decoding - blocks released"


def test_tensors_that_would_have_to_be_copied_are_not_shared(pair):
    for tensor in np.ones((2, 3), ">f4"), torch.ones(2, 3, dtype=torch.complex64).conj():
        with pytest.raises(ValueError, match="it first"):
            pair.a.expose("kv", tensor)
        with pytest.raises(ValueError, match="it first"):
            pair.a.publish("policy", {"w": tensor}, copy=False)
        with pair.a.publish("policy", {"w": tensor}):
            assert (pair.b.fetch("policy")["w"] == 1).all()
