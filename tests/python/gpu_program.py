"""GPU arrays from Python. test_gpu_arrays.py and tests/cuda/run start it as local rank 3."""

import ctypes
import sys
import threading
import types

import numpy as np
import pytest
from gpu_driver import BusyStream, CudaArray, Pointer, Size, call, made_by

import tensorferry as ferry
from tensorferry._tensors import streams as torch_streams
from tensorferry._tensors.views import Viewer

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

# The default stream's handle is 0, and a download on it may still be filling pinned memory.
pinned = np.ctypeslib.as_array(
    (ctypes.c_float * 2).from_address(made_by("cuMemHostAlloc", Size(8), 0).value)
)
default = BusyStream(
    CudaArray([7, 8]), types.SimpleNamespace(data=Pointer(pinned.ctypes.data)), Pointer()
)
session.isend("x", pinned, to="a/3", stream=default)
received = session.irecv("x", source="a/3")
with pytest.raises(TimeoutError):
    received.wait(0.1)
default.release()
assert received.wait().tolist() == [7, 8]

# An update is applied after the work on its array's stream, which here changes the array.
model = CudaArray([1, 2])
session.publish("policy", {"w": CudaArray([3, 4])})
update = session.prefetch("policy", out={"w": model}).wait()
stream = BusyStream(CudaArray([5, 6]), model)
model.__cuda_array_interface__["stream"] = stream.cuda_stream
releasing = threading.Timer(0.1, stream.release)
releasing.start()
with pytest.raises(ferry.FailedPrecondition, match='"w" has changed'):
    update.apply()
releasing.join()
assert session.prefetch("policy", out={"w": model}).apply()["w"].read() == [3, 4]
assert [tensor.device for _, tensor in session.stream("policy", device="cuda")] == [worker.device]

# PyTorch needs the real driver, so a stand-in shows which of its streams a call takes.
waits = []
streams = [
    types.SimpleNamespace(cuda_stream=handle, wait_stream=waits.append) for handle in (0, 77)
]


class TorchTensor:
    layout, is_nested, is_cpu, is_cuda, dtype, shape = None, False, False, True, "torch.int8", (0,)
    is_neg, data_ptr, storage_offset, stride = bool, int, int, tuple

    def __init__(self, gpu):
        self.device = types.SimpleNamespace(index=gpu)

    def untyped_storage(self):
        return types.SimpleNamespace(_cdata=0, data_ptr=int, nbytes=int)


sys.modules["torch"] = types.SimpleNamespace(
    strided=None,
    Tensor=TorchTensor,
    nn=types.SimpleNamespace(Parameter=None),
    _C=types.SimpleNamespace(_from_dlpack=None),
    cuda=types.SimpleNamespace(current_stream=streams.__getitem__),
)
torch_streams.add_torch_streams = lambda *_: None
viewer = Viewer(None, writes=False)
viewer.view(TorchTensor(0))
assert viewer.stream == 0
viewer.view(TorchTensor(1))
assert (viewer.stream, waits) == (77, [streams[0]])
