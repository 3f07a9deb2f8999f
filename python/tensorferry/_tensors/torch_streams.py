"""Names PyTorch's streams to the library, which waits for them before it gives memory back."""

from typing import Any

from .. import _core

_added_gpus: set[int] = set()


def current_stream_handle(torch: Any, gpu: int) -> int:
    """The public way makes a `Stream`, which takes longer than all the rest of viewing a tensor."""
    try:
        return int(torch._C._cuda_getCurrentRawStream(gpu))
    except AttributeError:
        return int(torch.cuda.current_stream(gpu).cuda_stream)


def add_torch_streams(torch: Any, gpu: int) -> None:
    """PyTorch hands out a fixed set of streams in turn, and never destroys them."""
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
