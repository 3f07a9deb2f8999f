"""Results from a stand-in for PyTorch's allocator. test_gpu_arrays.py starts it with its path."""

import ctypes
import itertools
import sys
import time
import types

import numpy as np
import pytest
from gpu_driver import BusyStream, CudaArray, Pointer, call, made_by

import tensorferry as ferry

allocated = ctypes.c_int64.in_dll(ctypes.CDLL(sys.argv[1]), "simulated_torch_allocated")
call("cuInit", 0)
call("cuCtxPushCurrent_v2", made_by("cuDevicePrimaryCtxRetain", 0))
streams = [made_by("cuStreamCreate", 1) for _ in range(3)]
turns = itertools.cycle(streams)


class Stream:
    priority_range = staticmethod(lambda: (0, -1))

    def __init__(self, _gpu, _priority):
        self.cuda_stream = next(turns).value


class Tensor:
    def __init__(self, capsule):
        self.capsule = capsule
        get_pointer = ctypes.pythonapi.PyCapsule_GetPointer
        get_pointer.restype, get_pointer.argtypes = Pointer, [ctypes.py_object, ctypes.c_char_p]
        self.data = Pointer(Pointer.from_address(get_pointer(capsule, b"dltensor")).value)
        self.values = np.zeros(2, "f4")

    def view(self, *_):
        return self

    detach = view


sys.modules["torch"] = types.SimpleNamespace(
    float32="float32",
    Tensor=Tensor,
    nn=types.SimpleNamespace(Module=type("Module", (), {})),
    from_dlpack=Tensor,
    cuda=types.SimpleNamespace(is_available=lambda: True, Stream=Stream),
)
master = ferry.Master("127.0.0.1:0")
worker = ferry.Worker("a/0", master.address, timeout=60)
session = worker.join("s")


def receive(*values):
    session.isend("x", np.array(values, "f4"), to="a/0")
    return session.recv("x", source="a/0", device="cuda:0")


def eventually_allocated(size):
    deadline = time.monotonic() + 30
    while allocated.value != size and time.monotonic() < deadline:
        time.sleep(0.001)
    return allocated.value == size


# A dropped result goes back only after the work on PyTorch's streams, and holds up no receive.
first, saved = receive(1, 2), CudaArray([0, 0])
assert allocated.value == 8
reader = BusyStream(first, saved, streams[1])
del first
later = [receive(3, 4) for _ in range(20)]
assert allocated.value == 21 * 8
reader.release()
assert eventually_allocated(20 * 8)
assert saved.read() == [1, 2]

# Dropping and receiving leave a capture valid, on a stream of PyTorch's or any other.
for stream in streams[2], made_by("cuStreamCreate", 1):
    call("cuStreamBeginCapture_v2", stream, 0)
    later = [receive(5, 6) for _ in range(20)]
    del later
    receive(7, 8)
    call("cuStreamEndCapture", stream, ctypes.byref(Pointer()))
    assert eventually_allocated(0)

# What does not fit is refused.
huge = np.broadcast_to(np.float32(0), 5 << 30)
session.isend("huge", huge, to="a/0")
with pytest.raises(ferry.ResourceExhausted, match="PyTorch cannot allocate"):
    session.recv("huge", source="a/0", device="cuda:0")
