"""Casts among the floats give the bits that PyTorch gives."""

import numpy as np
import pytest
import torch

import tensorferry as ferry

FLOAT8 = ["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
FLOATS += [getattr(torch, f"float8_{name}") for name in FLOAT8]
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# On other processors, and at the end of a tensor, PyTorch has other bits for some NaNs.
NANS_ARE_EXACT = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def telling_values(dtype):
    """Every value of a narrow dtype. Of a wide one, noise and each side of every tie."""
    if dtype.itemsize <= 2:
        return torch.arange(1 << 8 * dtype.itemsize).to(INTEGERS[dtype.itemsize]).view(dtype)
    ties = np.arange(1 << 20, dtype=np.uint32) << 12
    noise = np.random.default_rng(0).integers(0, 1 << 32, 1 << 18, np.uint32)
    bits = np.concatenate([ties - 1, ties, ties + 1, noise])
    floats = torch.from_numpy(bits.view(np.float32))
    return floats if dtype == torch.float32 else floats[::8].double() * (1 + 2**-30)


def assert_same_bits(got, expected, exact_nans=NANS_ARE_EXACT):
    differ = got.view(INTEGERS[got.itemsize]) != expected.view(INTEGERS[got.itemsize])
    if not exact_nans:
        differ &= ~(got.float().isnan() & expected.float().isnan())
    assert not differ.any(), f"{got.dtype} at {differ.nonzero()[:5].tolist()}"


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_fetch_casts_as_pytorch_does(pair, dtype):
    source = telling_values(dtype)
    with pair.a.publish("policy", {"w": source}):
        for wanted in FLOATS:
            out = torch.empty(source.shape, dtype=wanted)
            pair.b.fetch("policy", out={"w": out}, cast=True)
            # PyTorch rounds float64 only once.
            rounded = source.float() if dtype == torch.float64 != wanted else source
            wide = torch.float64 in (dtype, wanted)
            assert_same_bits(out, rounded.to(wanted), NANS_ARE_EXACT and not wide)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_fetch_casts_into_any_layout_on_each_transport(master, transport):
    source = torch.randn(1501, 2003, generator=torch.Generator().manual_seed(0))
    out = {
        "plain": torch.empty(1501, 2003, dtype=torch.bfloat16),
        "transposed": torch.empty(2003, 1501, dtype=torch.float16).T,
        "padded": torch.empty(1501, 2100, dtype=torch.float8_e4m3fn)[:, 5:2008],
        "spaced": torch.empty(1501, 4006, dtype=torch.float64)[:, ::2],
        "uncast": torch.empty(2003, 1501).T,
    }
    # Three bytes come first, so that chunks end within elements.
    odd = torch.ones(3, dtype=torch.uint8)
    with (
        ferry.Worker("a/0", master.address, transport=transport, timeout=60) as a,
        ferry.Worker("b/0", master.address, transport=transport, timeout=60) as b,
    ):
        tensors = {name: source.clone() for name in out}
        odds = {f"{name} before": odd.clone() for name in ["a", *out]}
        with a.join("test").publish("policy", tensors | odds):
            b.join("test").fetch("policy", out=out | odds, cast=True)
    for tensor in out.values():
        assert_same_bits(tensor, source.to(tensor.dtype))


def test_float8_is_cast_only_on_request_and_not_to_integers(pair):
    with pair.a.publish("policy", {"w": torch.ones(4).to(torch.float8_e4m3fn)}):
        with pytest.raises(ferry.InvalidArgument, match="without `cast`"):
            pair.b.fetch("policy", out={"w": torch.empty(4)})
        with pytest.raises(ferry.InvalidArgument, match="there is no cast"):
            pair.b.fetch("policy", out={"w": torch.empty(4, dtype=torch.uint8)}, cast=True)


@pytest.mark.parametrize("dtype", FLOATS[:-1], ids=str)
def test_a_snapshot_casts_as_pytorch_does_and_leaves_float8_alone(pair, dtype):
    floats = telling_values(torch.float32)
    tensors = {
        "plain": floats,
        "transposed": floats.clone().nan_to_num().view(-1, 1024).T,
        "halves": telling_values(torch.float16),
    }
    quantized = telling_values(torch.float8_e5m2)
    with pair.a.publish("policy", tensors | {"quantized": quantized}, dtype=dtype):
        got = pair.b.fetch("policy")
    for name, tensor in tensors.items():
        assert_same_bits(got[name], tensor.to(dtype), NANS_ARE_EXACT and dtype != torch.float64)
    assert got["quantized"].dtype == quantized.dtype
    assert_same_bits(got["quantized"], quantized, exact_nans=True)


def test_a_snapshot_is_never_cast_to_the_unsigned_float8(pair):
    with pytest.raises(ferry.InvalidArgument, match="signed float8, not float8_e8m0fnu"):
        pair.a.publish("policy", {"w": torch.ones(4)}, dtype=torch.float8_e8m0fnu)
