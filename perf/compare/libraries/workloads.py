"""The timed loops, which are the same for every library.

A stream costs one stamping and one check for each transfer. Its lap is one turn of the window, and
the turn that drains the window is not timed.
"""

from pathlib import Path

import numpy as np

from ..errors import Unavailable
from .buffers import Buffers, check
from .interfaces import Blocking, OneSided, Paged, TwoSided
from .laps import Laps
from .rank import Rank

POOL_BLOCKS = 40_000
BLOCKS_PER_BATCH = 20_000
LAST = 0  # The stamp that ends a loop. The others count from 1.


def run(rank: Rank, driver: object, buffers: Buffers) -> float | None:
    """Returns the figure in the rank that kept the time."""
    plan = rank.plan
    before = _loopback_bytes()
    rank.exchange()
    if plan.work == "pingpong" and isinstance(driver, Blocking):
        laps = (_ping if rank.sends else _pong)(rank, driver, buffers)
    elif plan.work == "scatter" and isinstance(driver, Paged):
        laps = _scatter(rank, driver, buffers)
    elif isinstance(driver, TwoSided):
        laps = (_send if rank.sends else _receive)(rank, driver, buffers)
    else:
        assert isinstance(driver, OneSided)
        laps = (_write if driver.writes else _read)(rank, driver, buffers)
    if laps is None:
        return None

    bytes_per_lap = plan.size * (BLOCKS_PER_BATCH if plan.work == "scatter" else plan.window)
    # Catches a short cut through shared memory, and writes that were reported but never made.
    if _loopback_bytes() - before < len(laps) * bytes_per_lap:
        raise Unavailable("the bytes did not all go through the loopback interface")
    if plan.work == "pingpong":
        return laps.median_microseconds() / 2
    return laps.gib_per_s(bytes_per_lap)


def _loopback_bytes() -> int:
    lines = (line.partition(":") for line in Path("/proc/net/dev").read_text().splitlines())
    return next(int(counters.split()[0]) for name, _, counters in lines if name.strip() == "lo")


def _send(rank: Rank, driver: TwoSided, buffers: Buffers) -> None:
    stamps, laps = list(buffers.stamps), Laps(rank.plan.seconds)
    waits = [_nothing] * len(stamps)
    number, last = 0, False
    while not last:
        last = laps.enough
        for slot, stamp in enumerate(stamps):
            waits[slot]()
            number += 1
            stamp.fill(LAST if last else number)
            waits[slot] = driver.start_send(slot)
        laps.end()
    for wait in waits:
        wait()


def _receive(rank: Rank, driver: TwoSided, buffers: Buffers) -> Laps:
    """The receiver keeps the time, because a send may complete before its bytes arrive."""
    stamps, laps = list(buffers.stamps), Laps(rank.plan.seconds)
    waits = [driver.start_receive(slot) for slot in range(len(stamps))]
    number, last = 0, False
    while not last:
        for slot, stamp in enumerate(stamps):
            waits[slot]()
            number += 1
            if slot == 0:
                last = stamp[0] == LAST
            check(stamp, LAST if last else number)
            if not last:
                waits[slot] = driver.start_receive(slot)
        if not last:
            laps.end()
    return laps


def _write(rank: Rank, driver: OneSided, buffers: Buffers) -> Laps | None:
    """The receiver cannot tell when a write lands, so it checks only each slot's last."""
    if not rank.sends:
        for stamp, number in zip(buffers.stamps, rank.exchange(), strict=True):
            check(stamp, number)
        return None
    stamps, laps = list(buffers.stamps), Laps(rank.plan.seconds)
    _number_rows(buffers)
    waits = [driver.start_transfer(slot) for slot in range(len(stamps))]
    number = len(stamps)
    while not laps.enough:
        for slot, stamp in enumerate(stamps):
            waits[slot]()
            number += 1
            stamp.fill(number)
            waits[slot] = driver.start_transfer(slot)
        laps.end()
    for wait in waits:
        wait()
    rank.exchange(buffers.stamps[:, 0].tolist())
    return laps


def _read(rank: Rank, driver: OneSided, buffers: Buffers) -> Laps | None:
    """The sender cannot tell when it is read, so the receiver erases the stamps before each."""
    if rank.sends:
        _number_rows(buffers)
        rank.exchange()
        return None
    rank.exchange()
    stamps, laps = list(buffers.stamps), Laps(rank.plan.seconds)
    waits = [driver.start_transfer(slot) for slot in range(len(stamps))]
    while not laps.enough:
        for slot, stamp in enumerate(stamps):
            waits[slot]()
            check(stamp, slot + 1)
            stamp.fill(0)
            waits[slot] = driver.start_transfer(slot)
        laps.end()
    for wait in waits:
        wait()
    return laps


def _scatter(rank: Rank, driver: Paged, buffers: Buffers) -> Laps | None:
    """Each lap has new indices, so that nothing that depends on them can be prepared."""
    initiates = rank.sends == driver.writes_blocks
    if rank.sends:
        _number_rows(buffers)
    random, laps = np.random.default_rng(seed=0), Laps(rank.plan.seconds)
    last = False
    while not last:
        sources, targets = (random.permutation(POOL_BLOCKS)[:BLOCKS_PER_BATCH] for _ in range(2))
        if not rank.sends:
            buffers.stamps[targets] = 0
        rank.exchange()
        if initiates:
            laps.start()
            driver.move_blocks(sources, targets)
            laps.end()
        last = rank.exchange(laps.enough) or laps.enough
        if not rank.sends:
            check(buffers.stamps[targets], sources[:, np.newaxis] + 1)
    return laps if initiates else None


def _ping(rank: Rank, driver: Blocking, buffers: Buffers) -> Laps:
    stamp, laps = buffers.stamps[0], Laps(rank.plan.seconds)
    while not laps.enough:
        number = len(laps) + 1
        stamp.fill(number)
        laps.start()
        driver.send()
        driver.receive()
        laps.end()
        check(stamp[:1], -number)
        check(stamp[1:], number)
    stamp.fill(LAST)
    driver.send()
    return laps


def _pong(rank: Rank, driver: Blocking, buffers: Buffers) -> None:
    """It negates the first stamp, so that an answer that never came cannot pass for one."""
    stamp = buffers.stamps[0]
    driver.receive()
    while (number := stamp[0]) != LAST:
        stamp[0] = -number
        driver.send()
        driver.receive()


def _number_rows(buffers: Buffers) -> None:
    buffers.stamps[:] = np.arange(1, len(buffers.stamps) + 1)[:, np.newaxis]


def _nothing() -> object:
    return None
