"""GiB/s into memory that has never been touched: by a receive that allocates, and by NumPy."""

import statistics
import time
from typing import Any

import numpy as np

import tensorferry as ferry

from ..baseline_tools import GIB, MIB
from ..results import Figures
from .pair import FOLLOWER, LEADER, measure

SIZE, COUNT = 64 * MIB, 7


def lead(session: ferry.Session) -> Figures:
    source = session.recv("x", FOLLOWER, out=np.zeros(SIZE, np.uint8))
    kept: list[Any] = []  # So that neither the pool nor malloc has a block to use again.
    ways = {"receive": lambda: session.recv("x", FOLLOWER), "copy": source.copy}
    seconds: dict[str, list[float]] = {way: [] for way in ways}
    for _ in range(COUNT):
        for way, fill in ways.items():
            start = time.perf_counter()
            kept.append(fill())
            seconds[way].append(time.perf_counter() - start)
    assert all(np.array_equal(each, source) for each in kept)
    return {way: SIZE / GIB / statistics.median(each) for way, each in seconds.items()}


def follow(session: ferry.Session) -> None:
    source = np.arange(SIZE // 8).view(np.uint8)
    for _ in range(1 + COUNT):
        session.send("x", source, LEADER)


if __name__ == "__main__":
    measure(lead, follow)
