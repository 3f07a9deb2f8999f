"""Assertions about bytes, paths and time."""

import contextlib
import time

import pytest
import torch

import tensorferry as ferry

# Seconds that something which must not happen is given to happen. No condition can show that.
PAUSE = 0.3
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def eventually(condition, what):
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline, f"waited in vain until {what}"
        time.sleep(0.002)


def assert_stays_pending(future):
    with pytest.raises(ferry.StillPending):
        future.wait(PAUSE)


def give_time(future, seconds=PAUSE):
    """For a transfer that may either end now or wait."""
    with contextlib.suppress(ferry.StillPending):
        future.wait(seconds)


def _bits_on_host(tensor):
    """Integers can be copied and compared whatever the dtype, and so can the bits of a NaN."""
    if tensor.dtype == torch.complex128:
        tensor = torch.view_as_real(tensor)
    return tensor.view(_INTEGERS[tensor.element_size()]).cpu()


def assert_same(actual, expected, name="the tensor"):
    """Compares the bytes of two tensors, or of two dicts of them."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), f"{list(actual)} are not {list(expected)}"
        for key, tensor in expected.items():
            assert_same(actual[key], tensor, key)
        return
    kinds = [(each.dtype, each.shape) for each in (actual, expected)]
    assert kinds[0] == kinds[1], f"{name} is {kinds[0]}, not {kinds[1]}"
    ours, theirs = _bits_on_host(actual).flatten(), _bits_on_host(expected).flatten()
    if not torch.equal(ours, theirs):
        wrong = (ours != theirs).nonzero().flatten()
        first, last = int(wrong[0]), int(wrong[-1])
        raise AssertionError(
            f"{name} has {len(wrong)} wrong elements of {len(ours)}, from {first} to {last}; "
            f"the first is {int(ours[first])}, not {int(theirs[first])}"
        )


def assert_on_this_gpu(*tensors):
    devices = {tensor.device for tensor in tensors}
    assert devices == {torch.device("cuda", torch.cuda.current_device())}, devices


def assert_path(session, peer, transport="shm"):
    """The link is on its transport's usual GPU path. On shm, nothing has needed a further copy."""
    path = session.path_to(peer)
    if transport == "shm":
        assert (path.transport, path.gpu, path.fallback_reason) == ("shm", "cuda_ipc", ""), path
    else:
        assert (path.transport, path.gpu) == ("tcp", "staged"), path
