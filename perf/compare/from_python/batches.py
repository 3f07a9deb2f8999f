"""Batches per second from a loader to its consumer: by a session, and by PyTorch's queue.

The loader fills new tensors for each batch, and the consumer reads every byte. Both ways hand over
in the background, with at most DEPTH batches waiting.
"""

import collections
import functools
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.multiprocessing

import tensorferry as ferry

from ..results import Figures
from .pair import FOLLOWER, LEADER, TIMEOUT, measure

Batch = dict[str, torch.Tensor]
DEPTH, WARM_UP = 2, 4


def _images(dtype: torch.dtype, fill: int) -> Batch:
    images = torch.full((64, 3, 224, 224), fill, dtype=dtype)
    return {"images": images, "labels": torch.full((64,), fill)}


def _features(fill: int) -> Batch:
    return {f"feature{i}": torch.full((64, 16), fill, dtype=torch.float32) for i in range(100)}


# What makes a batch, and how many are timed.
KINDS: dict[str, tuple[Callable[[int], Batch], int]] = {
    "float32": (functools.partial(_images, torch.float32), 25),
    "uint8": (functools.partial(_images, torch.uint8), 200),
    "small": (_features, 30),
}


def _consume(take: Callable[[], Batch], count: int) -> float:
    for number in range(WARM_UP + count):
        if number == WARM_UP:
            start = time.perf_counter()
        assert all(tensor.max().item() == number for tensor in take().values())
    return count / (time.perf_counter() - start)


def _make_alone(make: Callable[[int], Batch], count: int) -> float:
    """No way of handing batches over can beat this."""
    start = time.perf_counter()
    for number in range(count):
        make(number)
    return count / (time.perf_counter() - start)


def lead(session: ferry.Session, kind: str, queue: Any) -> Figures:
    torch.set_num_threads(1)
    make, count = KINDS[kind]
    return {
        "session": _consume(lambda: session.recv("batch", FOLLOWER), count),
        "queue": _consume(lambda: queue.get(timeout=TIMEOUT), count),
        "alone": _make_alone(make, count),
    }


def follow(session: ferry.Session, kind: str, queue: Any) -> None:
    torch.set_num_threads(1)  # As in a DataLoader's worker.
    make, count = KINDS[kind]
    sends: collections.deque[ferry.Future[None]] = collections.deque()
    for number in range(WARM_UP + count):
        batch = make(number)
        if len(sends) == DEPTH:
            sends.popleft().wait()
        sends.append(session.isend("batch", batch, LEADER))
    ferry.wait(sends)
    for number in range(WARM_UP + count):
        queue.put(make(number), timeout=TIMEOUT)


if __name__ == "__main__":
    measure(lead, follow, sys.argv[1], torch.multiprocessing.get_context("spawn").Queue(DEPTH))
