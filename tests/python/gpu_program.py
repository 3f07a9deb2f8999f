"""GPU arrays from Python. test_gpu_arrays.py and tests/cuda/run start it as local rank 3."""

import ctypes
import sys
import types

import numpy as np
import pytest

import tensorferry as ferry
from tensorferry._tensors.views import Viewer

cuda = ctypes.CDLL("libcuda.so.1")
Pointer, Size = ctypes.c_void_p, ctypes.c_size_t


def call(function, *arguments):
    assert getattr(cuda, function)(*arguments) == 0


def made_by(function, *arguments):
    result = Pointer()
    call(function, ctypes.byref(result), *arguments)
    return result


class CudaArray:
    def __init__(self, values, **more):
        self.values = np.array(values, "f4")
        self.data = made_by("cuMemAlloc_v2", Size(self.values.nbytes))
        call(
            "cuMemcpyHtoD_v2", self.data, Pointer(self.values.ctypes.data), Size(self.values.nbytes)
        )
        call("cuStreamSynchronize", None)  # The copy returns once it has read the values.
        self.__cuda_array_interface__ = {
            "version": 3,
            "typestr": "<f4",
            "shape": self.values.shape,
            "data": (self.data.value, False),
        } | more

    def read(self):
        call(
            "cuMemcpyDtoH_v2", Pointer(self.values.ctypes.data), self.data, Size(self.values.nbytes)
        )
        return self.values.tolist()


class BusyStream:
    """Copies `source` to `target` once it is released."""

    def __init__(self, source, target):
        self.flag = made_by("cuMemHostAlloc", Size(4), 0)
        stream = made_by("cuStreamCreate", 1)
        self.cuda_stream = stream.value
        call("cuStreamWaitValue32_v2", stream, self.flag, 1, 0)
        call("cuMemcpyAsync", target.data, source.data, Size(source.values.nbytes), stream)

    def release(self):
        ctypes.c_uint32.from_address(self.flag.value).value = 1


call("cuInit", 0)
gpu = 3 % made_by("cuDeviceGetCount").value
call("cuCtxPushCurrent_v2", made_by("cuDevicePrimaryCtxRetain", gpu))
master = ferry.Master("127.0.0.1:0")
worker = ferry.Worker.from_env(job="a", master=master.address, timeout=60)
assert worker.device == f"cuda:{gpu}"
session = worker.join("s")
assert session.path_to("a/3").gpu == "cuda_ipc"

# A strided array goes in, a DLPack object comes back, and that goes in again.
session.isend("x", CudaArray([[1, 2], [3, 4]], strides=(4, 8)), to="a/3")
result = session.recv("x", source="a/3", device="cuda")
assert (result.device, result.__dlpack_device__()) == (f"cuda:{gpu}", (2, gpu))
out = CudaArray([[0, 0], [0, 0]])
session.isend("x", result, to="a/3")
assert session.recv("x", source="a/3", out=out).read() == [[1, 3], [2, 4]]

# The array's own stream, and one that the call names.
for named in False, True:
    tensor = CudaArray([0, 0])
    stream = BusyStream(CudaArray([5, 6]), tensor)
    if not named:
        tensor.__cuda_array_interface__["stream"] = stream.cuda_stream
    session.isend("x", tensor, to="a/3", stream=stream if named else None)
    received = session.irecv("x", source="a/3", out=np.zeros(2, "f4"))
    with pytest.raises(TimeoutError):
        received.wait(0.1)
    stream.release()
    assert received.wait().tolist() == [5, 6]

# PyTorch needs the real driver, so a stand-in shows which of its streams a call takes.
waits = []
streams = [
    types.SimpleNamespace(cuda_stream=handle, wait_stream=waits.append) for handle in (0, 77)
]
sys.modules["torch"] = types.SimpleNamespace(
    strided=None, Tensor=None, cuda=types.SimpleNamespace(current_stream=streams.__getitem__)
)


def torch_tensor(gpu):
    return types.SimpleNamespace(
        layout=None,
        is_nested=False,
        is_conj=bool,
        is_neg=bool,
        is_cpu=False,
        is_cuda=True,
        data_ptr=lambda: 8,
        storage_offset=int,
        element_size=int,
        device=types.SimpleNamespace(index=gpu),
        dtype="torch.int8",
        shape=(),
        stride=tuple,
        detach=object,
    )


viewer = Viewer(None, writes=False)
viewer._of_torch(torch_tensor(0))
assert viewer.stream == 0
viewer._of_torch(torch_tensor(1))
assert (viewer.stream, waits) == (77, [streams[0]])
