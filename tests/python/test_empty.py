"""`worker.empty`: memory that peers on this host map."""

import gc

import ml_dtypes
import numpy as np
import pytest
import torch

import tensorferry as ferry

LARGE = 1 << 20


@pytest.fixture
def worker(master):
    with ferry.Worker("c/0", master.address, timeout=60) as running:
        yield running


def mapping_of(address):
    """Its line of /proc/self/maps, or None."""
    with open("/proc/self/maps") as lines:
        for line in lines:
            start, stop = (int(bound, 16) for bound in line.split()[0].split("-"))
            if start <= address < stop:
                return line
    return None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool, torch.float8_e5m2])
def test_pytorch_dtype_gives_a_tensor(worker, dtype):
    tensor = worker.empty(torch.Size([2, 3]), dtype)
    assert (type(tensor), tensor.dtype, tensor.shape) == (torch.Tensor, dtype, (2, 3))
    assert tensor.is_contiguous()
    assert tensor.fill_(1).float().sum() == 6


@pytest.mark.parametrize(
    "dtype", [np.float32, np.dtype("i2"), "uint8", "f8", float, bool, ml_dtypes.bfloat16]
)
def test_any_other_dtype_gives_an_array(worker, dtype):
    array = worker.empty([2, 3], dtype)
    assert (type(array), array.dtype, array.shape) == (np.ndarray, np.dtype(dtype), (2, 3))
    array[...] = 1
    assert array.astype(int).sum() == 6


@pytest.mark.parametrize("dtype", [np.int32, torch.int32])
@pytest.mark.parametrize(
    ("shape", "expected"),
    [(5, (5,)), (np.int64(5), (5,)), (np.array([2, 1]), (2, 1)), ((), ()), ((2, 0), (2, 0))],
)
def test_shapes(worker, dtype, shape, expected):
    assert worker.empty(shape, dtype).shape == expected


@pytest.mark.parametrize(
    ("shape", "dtype", "kind", "words"),
    [
        ((2, -1), "int8", ferry.InvalidArgument, "negative extent"),
        (2.5, "int8", TypeError, "each of shape must be a whole number, not 2.5"),
        ("12", "int8", TypeError, "not '12'"),
        (None, "int8", TypeError, "not None"),
        (1 << 70, "int8", ferry.InvalidArgument, "64 bits"),
        ((1 << 40, 1 << 40), "int8", ferry.InvalidArgument, None),
        (1 << 46, "int8", ferry.ResourceExhausted, "does not fit"),
        (2, None, ferry.InvalidArgument, "None is not a dtype"),
        (2, "real", ferry.InvalidArgument, "'real' is not a dtype"),
        (2, object, ferry.InvalidArgument, "is not a dtype"),
        (2, ">f4", ferry.InvalidArgument, "is not a dtype"),
        (2, torch.qint8, ferry.InvalidArgument, "is not a dtype"),
    ],
)
def test_bad_arguments_are_named(worker, shape, dtype, kind, words):
    with pytest.raises(kind, match=words):
        worker.empty(shape, dtype)


@pytest.mark.parametrize("dtype", [np.int32, torch.int32])
def test_memory_lasts_as_long_as_any_view(worker, dtype):
    whole = worker.empty(LARGE, dtype)
    whole[:] = 7
    part = whole[1::2]
    address = np.from_dlpack(whole).ctypes.data
    mapping = mapping_of(address)
    del whole
    worker.close()
    gc.collect()
    assert (part == 7).all()
    del part
    assert mapping_of(address) != mapping


@pytest.mark.parametrize("dtype", [np.int32, torch.int32])
def test_another_process_copies_from_its_own_read_only_mapping(worker, master, programs, dtype):
    source = worker.empty(LARGE, dtype)
    array = np.from_dlpack(source)
    array[:] = np.arange(LARGE)
    inode = mapping_of(array.ctypes.data).split()[4]
    receiver = programs.start(
        f"""
        import numpy as np
        session = ferry.Worker("d/0", "{master.address}").join("test")
        got = session.recv("x", source="c/0", out=np.zeros({LARGE - 1}, np.int32))
        print(np.array_equal(got, np.arange(1, {LARGE})))
        for fields in map(str.split, open("/proc/self/maps")):
            if fields[4] == "{inode}" and "memfd" in fields[5]:
                print(fields[1])
        """
    )
    with worker.join("test") as session:
        session.send("x", source[1:], to="d/0")
        assert programs.finish(receiver).split() == ["True", "r--s"]
