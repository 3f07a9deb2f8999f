"""Keeps the bytes of PyTorch's host storage alive, which holding a tensor does not."""

import sys
import threading
from dataclasses import dataclass
from typing import Any

from .. import _core


@dataclass
class _Swapped:
    """A storage whose bytes now belong to `owner[0]`, and which only points to them."""

    storage: Any
    owner: list[Any]
    holds: int = 0


_swapped: dict[tuple[int, int], _Swapped] = {}  # By storage and address.
_lock = threading.RLock()  # The garbage collector may release a hold while another is taken.


def can_hold(tensor: Any, storage: Any) -> bool:
    """Other processes know shared memory by its owner, and so does CUDA pinned memory."""
    return (
        hasattr(storage, "_swap_data_ptr_")
        and tensor.is_cpu
        and not storage.is_shared()
        and not (sys.modules["torch"].cuda.is_initialized() and tensor.is_pinned())
    )


class Hold:
    """Until it is released or dropped, `resize_` raises and `share_memory_` frees nothing."""

    __slots__ = ("_key",)

    def __init__(self, storage: Any) -> None:
        self._key: tuple[int, int] | None = None
        key = storage._cdata, storage.data_ptr()
        with _lock:
            while self._key is None:
                swapped = _swapped.get(key) or _swapped.setdefault(key, _swap(storage))
                swapped.holds += 1
                if _swapped.get(key) is swapped:
                    self._key = key

    def release(self) -> None:
        with _lock:
            key, self._key = self._key, None
            if key is None:
                return
            swapped = _swapped[key]
            swapped.holds -= 1
            if swapped.holds == 0 and _swapped.pop(key).storage.data_ptr() == key[1]:
                swapped.storage._swap_data_ptr_(swapped.owner.pop())

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self.release()


def _swap(storage: Any) -> _Swapped:
    torch = sys.modules["torch"]
    owner: list[Any] = []
    buffer = _core.alias_bytes(storage.data_ptr(), storage.nbytes(), owner)
    owner.append(torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage())
    storage._swap_data_ptr_(owner[0])
    return _Swapped(storage, owner)
