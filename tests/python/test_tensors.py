"""What goes in, and what comes back."""

import array
import collections
import ctypes
import gc
import subprocess
import sys
import tracemalloc
import types

import ml_dtypes
import numpy as np
import pytest
import torch

import tensorferry as ferry

TORCH_DTYPES = [getattr(torch, name) for name in ferry._core.dtype_names() if hasattr(torch, name)]
NUMPY_DTYPES = [*"?bhiqBHIQefdgFDG", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]


class OnlyDlpack:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


class OldDlpack(OnlyDlpack):
    def __init__(self, tensor):
        super().__init__(tensor)
        self.__dlpack__ = lambda stream=None: tensor.__dlpack__()


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_torch_dtype(pair):
    raw = torch.arange(96, dtype=torch.uint8) % 2
    sent = {str(dtype): raw.view(dtype).reshape(2, -1) for dtype in TORCH_DTYPES}
    received = pair.cross(sent)
    assert list(received) == list(sent)
    for name, tensor in received.items():
        assert (tensor.dtype, tensor.shape) == (sent[name].dtype, sent[name].shape)
        assert torch.equal(tensor.flatten().view(torch.uint8), raw)


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3), (2, 3)])
def test_every_numpy_dtype(pair, shape):
    for dtype in NUMPY_DTYPES:
        sent = np.arange(1, 1 + np.prod(shape, dtype=int)).reshape(shape).astype(dtype)
        np.testing.assert_array_equal(pair.cross(sent), sent, strict=True)
    assert pair.cross(torch.ones(shape)).shape == shape


def test_each_tensor_of_a_dict_comes_back_as_its_own_kind(pair):
    received = pair.cross({"t": torch.ones(2), "n": np.ones(2), "s": np.float32(3), "é\n": b"ab"})
    assert [type(value) for value in received.values()] == [
        torch.Tensor,
        np.ndarray,
        np.ndarray,
        ferry.Tensor,
    ]
    assert (received["s"].shape, received["s"]) == ((), 3)
    assert bytes(received["é\n"].memoryview()) == b"ab"
    assert pair.cross({}) == {}


@pytest.mark.parametrize("wrap", [lambda x: x, OnlyDlpack, OldDlpack, np.asarray])
def test_views_are_read_and_written_in_place(pair, wrap):
    source = torch.arange(600_000.0).reshape(600, 1000)
    target = torch.zeros(1000, 600)
    out = wrap(target.t()[::2, 1::3])
    assert pair.cross(wrap(source[::2, 1::3]), out=out) is out
    expected = torch.zeros(600, 1000)
    expected[::2, 1::3] = source[::2, 1::3]
    assert torch.equal(target.t(), expected)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_blocking_calls_take_the_same_torch_tensors(pair):
    raw = torch.arange(96, dtype=torch.uint8) % 2
    sources = [raw.view(dtype)[::2] for dtype in TORCH_DTYPES]
    sources += [torch.ones(2, requires_grad=True) * 2, torch.tensor(1j).conj(), torch.ones(0, 2)]
    for source in sources:
        pair.a.send("x", source, to="b/0")
        out = pair.b.recv("x", source="a/0", out=torch.empty(source.shape, dtype=source.dtype))
        assert out.untyped_storage().tolist() == pair.cross(source).untyped_storage().tolist()


def test_nothing_is_copied_on_the_way_in_or_out(pair):
    source = np.zeros((1000, 2000))[::-1, ::2]
    pair.cross(np.zeros(1))
    tracemalloc.start()
    sent = pair.a.isend("x", source, to="b/0")
    source[:] = 7  # A large send reads only once its receive is posted.
    received = pair.b.recv("x", source="a/0")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    sent.wait()
    assert peak < source.nbytes / 10
    assert (received == 7).all()
    assert received.flags.writeable
    received.setflags(write=False)
    received.setflags(write=True)
    assert (received.flags.c_contiguous, received.flags.aligned) == (True, True)


def test_sources_that_need_care(pair):
    weight = torch.nn.Parameter(torch.ones(3))
    assert pair.cross(weight * 2).requires_grad_().is_leaf
    pair.cross(torch.zeros(3), out=weight)
    assert weight.tolist() == [0, 0, 0]
    assert pair.cross(torch.tensor([1 + 2j]).conj()).item() == 1 - 2j
    assert pair.cross(torch.tensor([1 + 2j]).conj().imag).item() == -2
    assert pair.cross(torch.ones(1).expand(3)).tolist() == [1, 1, 1]
    assert pair.cross(np.arange(3, dtype=">i4")).tolist() == [0, 1, 2]
    assert pair.cross(ml_dtypes.bfloat16(1.5)).dtype == ml_dtypes.bfloat16
    read_only = np.broadcast_to(np.arange(2), (2, 2))
    for source in read_only, OnlyDlpack(read_only):
        assert np.asarray(pair.cross(source)).tolist() == [[0, 1], [0, 1]]


def test_subclasses_and_other_mappings(pair):
    class Tagged(torch.Tensor):
        pass

    source = torch.arange(12.0).reshape(3, 4)[1:, ::2]
    ordered = collections.OrderedDict(
        t=source.as_subclass(Tagged), n=source.numpy().view(np.recarray)
    )
    ordered.move_to_end("t")
    for mapping in ordered, types.MappingProxyType(ordered):
        received = pair.cross(mapping)
        assert list(received) == ["n", "t"]
        assert received["t"].tolist() == received["n"].tolist() == source.tolist()


def test_buffers_and_dlpack_results(pair):
    result = pair.cross(array.array("h", [1, -2]))
    assert (result.dtype, result.shape, result.device) == ("int16", (2,), "cpu")
    np.from_dlpack(result)[0] = 5
    assert torch.from_dlpack(result).tolist() == [5, -2]
    assert np.asarray(pair.cross(result)).tolist() == [5, -2]
    assert np.asarray(pair.cross((ctypes.c_double * 2)(1, 2))).tolist() == [1, 2]
    assert pair.cross(b"abc", out=bytearray(3)) == b"abc"
    for dtype in torch.bfloat16, torch.float8_e5m2:
        tensor = torch.from_dlpack(pair.cross(OnlyDlpack(torch.ones(2).to(dtype))))
        assert (tensor.dtype, tensor.float().tolist()) == (dtype, [1, 1])


def test_result_outlives_everything_else(master):
    with ferry.Worker("a/0", master.address) as worker:
        session = worker.join("s")
        session.isend("x", {"t": torch.ones(50_000), "n": np.ones(50_000)}, to="a/0")
        kept = [value[::2] for value in session.recv("x", source="a/0").values()]
        session.isend("x", {"t": torch.zeros(50_000), "n": np.zeros(50_000)}, to="a/0")
        gc.collect()
        session.recv("x", source="a/0")
    assert [float(value.sum()) for value in kept] == [25_000, 25_000]


def view_of_freed_storage():
    """As FSDP leaves them. Its address is not null, but its offset."""
    view = torch.ones(8)[4:]
    view.untyped_storage().resize_(0)
    return view


@pytest.mark.parametrize(
    ("value", "kind", "words"),
    [
        ({1, 2}, TypeError, "set is not a tensor"),
        ({"f": print}, TypeError, "'f': builtin_function_or_method is not a tensor"),
        (np.array(["a"]), TypeError, "<U1"),
        (np.array([None]), TypeError, "object"),
        (np.zeros(2, "i4,i1")["f0"], ValueError, "stride of 5 bytes"),
        (np.ma.ones(2), TypeError, "mask"),
        (view_of_freed_storage(), TypeError, "no memory of its own"),
        (torch.ones(2).to_sparse(), TypeError, "sparse"),
        (torch.ones(2, device="meta"), ValueError, "meta"),
    ],
)
def test_what_is_no_tensor_is_named(pair, value, kind, words):
    with pytest.raises(kind, match=words):
        pair.a.send("x", value, to="b/0")


def test_bad_destinations_lose_nothing(pair):
    frozen = np.zeros(2, "f4")
    frozen.flags.writeable = False
    sent = pair.a.isend("x", np.ones(2, "f4"), to="b/0")
    for out, words in [
        (frozen, "read-only"),
        (OnlyDlpack(frozen), "read-only"),
        (np.zeros(2, ">f4"), "byte order"),
        (torch.zeros(1).expand(2), "overlap"),
        (torch.zeros(2, dtype=torch.int32), r"float32\[2\].*int32\[2\]"),
    ]:
        with pytest.raises(ValueError, match=words):
            pair.b.recv("x", source="a/0", out=out)
    assert pair.b.recv("x", source="a/0").tolist() == [1, 1]
    sent.wait()


def test_without_torch_or_numpy_a_result_is_a_dlpack_object(pair, programs):
    receiver = programs.start(
        """
        import tensorferry as ferry
        session = ferry.Worker("c/0", sys.argv[1]).join("test")
        for value in session.recv("x", source="a/0").values():
            print(value, hasattr(value, "__dlpack__"), list(value.memoryview()))
        """,
        pair.master.address,
        preamble="import sys; sys.modules.update(torch=None, numpy=None)\n",
    )
    pair.a.send("x", {"t": torch.ones(1, dtype=torch.bfloat16), "n": np.int8([3])}, to="c/0")
    assert programs.finish(receiver).splitlines() == [
        "<tensorferry.Tensor bfloat16[1] on cpu> True [128, 63]",
        "<tensorferry.Tensor int8[1] on cpu> True [3]",
    ]


def test_the_command_and_python_share_a_cluster(pair):
    command = [sys.executable, "-m", "tensorferry", "status", "--master", pair.master.address]
    assert "/job:b/replica:0/task:0" in subprocess.check_output(command, text=True)
