"""Carries a thread's current GPU and CUDA streams to another that makes a call for it."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from .._errors import InvalidArgument
from .streams import PER_THREAD_STREAM, Streams


def callers_gpu_state(stream: object) -> contextlib.AbstractContextManager[None]:
    """Reads them now. The other thread enters the result. `stream` is the call's argument."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    handle = Streams(stream).handle
    scopes: list[Any] = []
    if cupy and cupy.cuda.is_available():
        scopes += [cupy.cuda.Device(), current := cupy.cuda.get_current_stream()]
        handle = handle or current.ptr
    if torch and torch.cuda.is_initialized():
        streams = map(torch.cuda.current_stream, range(torch.cuda.device_count()))
        # Naming a GPU's default stream would make a context on a GPU that may have none.
        chosen = [each for each in streams if each.cuda_stream] + [torch.cuda.current_stream()]
    else:
        chosen = []
    if handle == PER_THREAD_STREAM:
        raise InvalidArgument(
            "this call runs on another thread, which cannot wait for this one's per-thread default "
            "stream; give another stream=, or use the blocking form"
        )
    return _applied(scopes, chosen)


@contextlib.contextmanager
def _applied(cupy_scopes: list[Any], torch_streams: list[Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for scope in cupy_scopes:
            stack.enter_context(scope)
        for stream in torch_streams:  # The thread ends with the call, so nothing is restored.
            sys.modules["torch"].cuda.set_device(stream.device)
            sys.modules["torch"].cuda.set_stream(stream)
        yield
