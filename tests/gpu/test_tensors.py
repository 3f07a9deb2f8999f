"""CUDA tensors of every size, layout and dtype arrive with their bytes."""

import numpy as np
import pytest
import torch
from checks import assert_on_this_gpu, assert_path, assert_same
from offers import WAYS, offer, take
from peer_process import meet
from peers import run
from samples import MIB, cast, on_gpu, random_bits, weights

SIZES = 1, 4099, 32 << 10, 2 * MIB + 1, 37 * MIB + 5
BASE = 96, 64, 160
LAYOUTS = {
    "contiguous": lambda base: base,
    "permuted": lambda base: base.permute(2, 0, 1),
    "long runs": lambda base: base[::2],
    "short runs": lambda base: base[:, 3:, 1:-2],
    "single elements": lambda base: base[1:, :, ::3],
    "unaligned": lambda base: base.view(-1)[1:-2],
    "scalar": lambda base: base[5, 6, 7],
    "empty": lambda base: base[:0],
}
_DTYPE_NAMES = """
    bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64
    complex32 complex64 complex128 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz
    float8_e8m0fnu float4_e2m1fn_x2
"""
DTYPES = {name: getattr(torch, name) for name in _DTYPE_NAMES.split() if hasattr(torch, name)}


def placed(tensor, place):
    return tensor.pin_memory() if place == "pinned" else tensor.to(place)


def of_each_dtype(seed, device):
    return {name: random_bits((67, 131), seed, dtype, device) for name, dtype in DTYPES.items()}


def transposed(tensors):
    return {name: tensor.T for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    ("source", "target"),
    [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda"), ("cuda", "pinned"), ("pinned", "cuda")],
)
def test_each_size_crosses_between_gpu_and_host(pair, transport, source, target):
    def sender(session):
        for size in SIZES:
            session.send("x", placed(random_bits(size, 1), source), to="receiver/0")

    def receiver(session):
        for size in SIZES:
            out = placed(random_bits(size, 0), target)
            assert_same(session.recv("x", source="sender/0", out=out), random_bits(size, 1))
        if source == target:
            assert_path(session, "sender/0", transport)

    run(pair, sender, receiver, transport=transport)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32], ids=str)
def test_a_strided_source_arrives_in_order(pair, transport, dtype):
    def sender(session):
        base = on_gpu(BASE, 1, dtype)
        for name, layout in LAYOUTS.items():
            session.send(name, layout(base), to="receiver/0")
        session.send("broadcast", base[:1].expand(BASE), to="receiver/0")

    def receiver(session):
        base = random_bits(BASE, 1, dtype)
        expected = {name: layout(base) for name, layout in LAYOUTS.items()}
        for name, tensor in (expected | {"broadcast": base[:1].expand(BASE)}).items():
            result = session.recv(name, source="sender/0", device="cuda")
            assert_on_this_gpu(result)
            assert_same(result, tensor, name)

    run(pair, sender, receiver, transport=transport)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32], ids=str)
@pytest.mark.parametrize("source", ["contiguous", "strided"])
def test_a_strided_destination_keeps_the_bytes_around_it(pair, transport, dtype, source):
    def sender(session):
        base = on_gpu(BASE, 1, dtype)
        for name, layout in LAYOUTS.items():
            view = layout(base)
            session.send(name, view if source == "strided" else view.contiguous(), to="receiver/0")

    def receiver(session):
        for name, layout in LAYOUTS.items():
            base, expected = on_gpu(BASE, 0, dtype), random_bits(BASE, 0, dtype)
            session.recv(name, source="sender/0", out=layout(base))
            layout(expected).copy_(layout(random_bits(BASE, 1, dtype)))
            assert_same(base, expected, name)

    run(pair, sender, receiver, transport=transport)


def test_every_dtype_keeps_its_bits(pair, transport):
    def sender(session):
        tensors = of_each_dtype(1, "cuda")
        session.send("allocated", tensors, to="receiver/0")
        session.send("strided", transposed(tensors), to="receiver/0")

    def receiver(session):
        expected = of_each_dtype(1, "cpu")
        results = session.recv("allocated", source="sender/0", device="cuda")
        assert_on_this_gpu(*results.values())
        assert_same(results, expected)
        out = of_each_dtype(0, "cuda")
        session.recv("strided", source="sender/0", out=transposed(out))
        assert_same(out, expected)

    run(pair, sender, receiver, transport=transport)


@pytest.mark.parametrize("way", WAYS)
def test_each_way_of_sharing_gives_the_bytes(pair, transport, way):
    def owner(session):
        end = offer(session, way, weights(1, "cuda"))
        meet()
        end()

    def reader(session):
        assert_same(take(session, way, weights(0, "cuda")), weights(1))
        assert_path(session, "owner/0", transport)
        meet()

    run(pair, owner, reader, transport=transport)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_casts_round_as_pytorch_does(pair, dtype):
    def owner(session):
        tensors = weights(1, "cuda")
        session.publish("pinned", tensors, dtype=dtype)
        session.publish("gpu", tensors, dtype=dtype, device="cuda")
        session.publish("uncast", tensors, copy=False)

    def reader(session):
        expected = cast(weights(1), dtype)
        for name in "pinned", "gpu", "uncast":
            out = weights(0, "cuda", dtype)
            session.fetch(name, out=out, cast=name == "uncast")
            assert_same(out, expected)

    run(pair, owner, reader)


@pytest.mark.parametrize("block", [100, 4 << 10, 32 << 10])
def test_scattered_blocks_are_read_and_written(pair, transport, block):
    shape = 4, 300, block  # Layers, blocks and bytes.
    theirs, ours = (np.random.default_rng(seed).permutation(300)[:200].tolist() for seed in (1, 2))

    def owner(session):
        cache, expected = on_gpu(shape, 1), random_bits(shape, 1)
        with session.expose("kv", list(cache), writable=True):
            meet()
        expected[:, theirs] = random_bits(shape, 2)[:, ours]
        assert_same(cache, expected)

    def reader(session):
        pool = session.open("kv", owner="owner/0")
        cache, expected = on_gpu(shape, 0), random_bits(shape, 0)
        pool.read(list(cache), index=theirs, out_index=ours)
        expected[:, ours] = random_bits(shape, 1)[:, theirs]
        assert_same(cache, expected)
        pool.write(list(on_gpu(shape, 2)), index=theirs, value_index=ours)
        meet()

    run(pair, owner, reader, transport=transport)
