"""GPU memory and streams, straight from the driver."""

import ctypes

import numpy as np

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

    def __init__(self, source, target, stream=None):
        self.flag = made_by("cuMemHostAlloc", Size(4), 0)
        stream = made_by("cuStreamCreate", 1) if stream is None else stream
        self.cuda_stream = stream.value or 0
        call("cuStreamWaitValue32_v2", stream, self.flag, 1, 0)
        call("cuMemcpyAsync", target.data, source.data, Size(source.values.nbytes), stream)

    def release(self):
        ctypes.c_uint32.from_address(self.flag.value).value = 1
