"""Finds the CUDA stream that a call must wait for."""

import sys
from typing import Any

from .. import _core
from .._errors import InvalidArgument

LEGACY_STREAM = 1
PER_THREAD_STREAM = 2

_added_gpus: set[int] = set()


class Streams:
    """What one call's `stream` argument and its tensors say. Its `Viewer` makes it if need be."""

    def __init__(self, stream: object) -> None:
        self.given = stream is not None
        # The library takes 0 for "no stream", and would then read pinned memory without waiting.
        self.handle = 0 if stream is None else _handle_of(stream) or LEGACY_STREAM
        self._unordered: list[_core.View] = []
        self._of_torch: dict[int, int] = {}  # Handles, by GPU.

    def follow(self, handle: int) -> None:
        if self.handle not in (0, handle):
            raise InvalidArgument("the tensors are on different streams; choose one with stream=")
        self.handle = handle

    def add_torch_gpu(self, gpu: int) -> None:
        """For a PyTorch tensor on that GPU."""
        torch, handles = sys.modules["torch"], self._of_torch
        if gpu in handles:
            return
        add_torch_streams(torch, gpu)
        if self.given:
            return
        handles[gpu] = _current_stream_handle(torch, gpu)
        if not any(handles.values()):
            return  # Each GPU's default stream is waited for anyway.
        leader = next(each for each, handle in handles.items() if handle)
        for other in handles.keys() - {leader}:
            torch.cuda.current_stream(leader).wait_stream(torch.cuda.current_stream(other))
        self.follow(handles[leader])

    def add_other(self, view: _core.View) -> _core.View:
        """For another library's tensor."""
        if not self.given:
            self._unordered.append(view)
        return view

    def await_copies(self) -> None:
        """Waits for our copies on the stream, since other libraries' later work may not wait."""
        for view in self._unordered:
            view.await_stream(self.handle)


def _handle_of(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not isinstance(handle, int) or handle < 0:
        raise TypeError(f"stream must be a CUDA stream or its handle, not {stream!r}")
    return handle


def _current_stream_handle(torch: Any, gpu: int) -> int:
    """The public way makes a `Stream`, which takes longer than all the rest of viewing a tensor."""
    try:
        return int(torch._C._cuda_getCurrentRawStream(gpu))
    except AttributeError:
        return int(torch.cuda.current_stream(gpu).cuda_stream)


def add_torch_streams(torch: Any, gpu: int) -> None:
    """Names PyTorch's streams to the library, which waits for them before it gives memory back.

    PyTorch hands out a fixed set of streams in turn, and never destroys them.
    """
    if gpu in _added_gpus:
        return
    lowest, highest = torch.cuda.Stream.priority_range()
    handles: set[int] = set()
    for priority in range(highest, lowest + 1):
        seen: set[int] = set()
        while (handle := torch.cuda.Stream(gpu, priority).cuda_stream) not in seen:
            seen.add(handle)
        handles |= seen
    _core.add_torch_streams(gpu, list(handles))
    _added_gpus.add(gpu)
