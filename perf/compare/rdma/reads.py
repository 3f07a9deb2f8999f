"""Checked reads of scattered blocks, and what each costs both ends together."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from ..libraries.buffers import check
from ..results import Figures
from . import probe
from .end import Driver, End

SETTLE_SECONDS = 0.05


@contextmanager
def counting(end: End, settle: float = SETTLE_SECONDS) -> Iterator[Figures]:
    """Afterwards it holds both ends' counts, with whatever they send in the `settle` after."""
    figures: Figures = {}
    before = probe.counts()
    end.exchange()
    # At both marks the owner is waiting in an exchange, so no race decides what is counted.
    if not end.owns:
        time.sleep(SETTLE_SECONDS)
        probe.count_instructions(True)
    yield figures
    end.exchange()
    if not end.owns:
        time.sleep(settle)
        probe.count_instructions(False)
    end.exchange()
    ours = {name: count - before[name] for name, count in probe.counts().items()}
    figures |= {name: count + ours[name] for name, count in end.exchange(ours).items()}


class Reads:
    """Each has a fresh list of at most `most` blocks, of which no two adjoin at either end."""

    def __init__(self, end: End, driver: Driver, most: int, size: int) -> None:
        self._end, self._driver, self._most, self._size = end, driver, most, size
        self._random = np.random.default_rng(0)
        self._contents = np.arange(2 * most * size // 8).reshape(2 * most, -1)
        self._blocks = self._contents if end.owns else np.full_like(self._contents, -1)
        address = self._blocks.ctypes.data
        probe.watch(end.exchange(address), address, self._blocks.nbytes)
        driver.share(self._blocks)
        for _ in range(2):
            self.run(most, connecting=True)
        # A probe that the library passed by would report a perfect score.
        for name in "messages", "registrations":
            assert end.owns or probe.counts()[name] > 0, f"the probe saw no {name}"

    def run(
        self, count: int, leased: bool = False, delay: float = 0, connecting: bool = False
    ) -> Figures:
        end = self._end
        sources, targets = (
            2 * self._random.permutation(self._most)[:count].astype(np.int32) for _ in range(2)
        )
        ticket, await_end = self._driver.offer(sources, leased) if end.owns else (None, None)
        ticket = end.exchange(ticket)
        probe.delay_each_way(delay)
        with counting(end, SETTLE_SECONDS + 3 * delay) as figures:
            if not end.owns:
                start = time.perf_counter()
                self._driver.read(ticket, sources, targets)
                figures["ms"] = (time.perf_counter() - start) * 1e3
            # Once connected, the owner does not poll for news that cannot have come yet.
            if not connecting:
                end.exchange()
            if await_end:
                await_end()
        if not end.owns:
            check(self._blocks[targets], self._contents[sources])
            self._blocks[targets] = -1
            check(self._blocks, -1)
        figures["copied_bytes"] = count * self._size - figures["direct_bytes"]
        return figures
