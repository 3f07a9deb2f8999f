"""A kernel that holds up its stream until the host lets it end."""

import ctypes
import functools

import torch
from checks import eventually

LIMIT = 8  # Seconds after which the kernel ends by itself.
_OPEN, _STATE = range(2)
_QUEUED, _SPINNING, _OPENED, _EXPIRED = range(4)

# As PTX it needs only the driver, and no compiler or headers.
_PTX = b"""
.version 6.3
.target sm_70
.address_size 64

.visible .entry spin(.param .u64 words_address, .param .u64 nanoseconds)
{
    .reg .pred %stop;
    .reg .u32 %word;
    .reg .u64 %words, %now, %deadline;

    ld.param.u64 %words, [words_address];
    ld.param.u64 %deadline, [nanoseconds];
    mov.u64 %now, %globaltimer;
    add.u64 %deadline, %deadline, %now;
    mov.u32 %word, 1;
    st.volatile.u32 [%words+4], %word;
    membar.sys;
again:
    nanosleep.u32 10000;
    ld.volatile.u32 %word, [%words];
    setp.ne.u32 %stop, %word, 0;
    mov.u32 %word, 2;
    @%stop bra finish;
    mov.u64 %now, %globaltimer;
    setp.ge.u64 %stop, %now, %deadline;
    mov.u32 %word, 3;
    @!%stop bra again;
finish:
    st.volatile.u32 [%words+4], %word;
    membar.sys;
    ret;
}
"""


def _call(function, *arguments):
    code = getattr(ctypes.CDLL("libcuda.so.1"), function)(*arguments)
    assert code == 0, f"{function} gave the CUDA error {code}"


@functools.cache
def _kernel():
    module, kernel = ctypes.c_void_p(), ctypes.c_void_p()
    _call("cuModuleLoadData", ctypes.byref(module), _PTX)
    _call("cuModuleGetFunction", ctypes.byref(kernel), module, b"spin")
    return kernel


def _launch(words, stream):
    values = ctypes.c_uint64(words.data_ptr()), ctypes.c_uint64(LIMIT * 10**9)
    parameters = (ctypes.c_void_p * 2)(*map(ctypes.addressof, values))
    one_thread = [1] * 6
    _call("cuLaunchKernel", _kernel(), *one_thread, 0, ctypes.c_void_p(stream), parameters, None)


class Gate:
    """Spins on the stream with that handle, or the current one, until `open` or a `with` ends.

    Meanwhile this process must neither run one of PyTorch's kernels for the first time nor free
    GPU memory, since both can wait for the gate.
    """

    def __init__(self, stream=None):
        words = torch.zeros(2, dtype=torch.int32, pin_memory=True)
        self._words = words.numpy()
        _launch(words, torch.cuda.current_stream().cuda_stream if stream is None else stream)
        eventually(lambda: self._words[_STATE] != _QUEUED, "the kernel starts")

    def __enter__(self):
        return self

    def __exit__(self, kind, *exception):
        self._end() if kind else self.open()

    def open(self):
        """Fails if it comes too late, as when something has waited for the kernel."""
        assert self._end() == _OPENED, f"something waited for the kernel, which spun for {LIMIT} s"

    def _end(self):
        self._words[_OPEN] = 1
        eventually(lambda: self._words[_STATE] != _SPINNING, "the kernel ends")
        return self._words[_STATE]
