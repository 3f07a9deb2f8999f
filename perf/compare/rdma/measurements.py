"""What the guest can measure. Both ends call the same function, and the reader's result counts."""

import statistics
from pathlib import Path
from typing import Any

import numpy as np

from ..libraries.buffers import check
from ..results import Figures
from . import probe
from .end import Driver, End
from .reads import Reads, counting

REPEATS = 3
# Long beside the guest's own work, so that the same chain is the longest at both.
DELAYS = 0.2, 0.4
IDLE_SLEEP = 0.002
PYTHON_WARM_UP = 8  # It rewrites a function after so many calls.


def _worst(runs: list[Figures]) -> Figures:
    return {name: max(run[name] for run in runs) for name in runs[0]}


def counts(end: End, driver: Driver, count: int, size: int) -> Figures:
    reads = Reads(end, driver, count, size)
    runs = [reads.run(count) for _ in range(REPEATS)]
    return _worst(runs) | {"ms": statistics.median(run.get("ms", 0) for run in runs)}


def round_trips(end: End, driver: Driver, count: int, size: int) -> Figures:
    """By how many round trips a leased read grows when the network does."""
    reads = Reads(end, driver, count, size)
    figures = _worst([reads.run(count, leased=True) for _ in range(REPEATS)])
    near, far = (
        min(reads.run(count, leased=True, delay=delay).get("ms", 0) for _ in range(2))
        for delay in DELAYS
    )
    ways = (far - near) / 1e3 / (DELAYS[1] - DELAYS[0])
    return figures | {"round_trips": round(ways) / 2, "unrounded_round_trips": ways / 2}


def instructions(end: End, driver: Driver, few: int, many: int, size: int) -> dict[str, Any]:
    """The counts go to the host, for which these are the last reads, and the ends' memory maps."""
    reads = Reads(end, driver, many, size)
    probe.sleep_when_idle(IDLE_SLEEP)
    for _ in range(PYTHON_WARM_UP):
        reads.run(few)
    runs = [{"blocks": count} | reads.run(count) for count in (few, many) * REPEATS]
    maps = Path("/proc/self/maps").read_text()
    return {"runs": runs, "maps": {"reader": maps, "owner": end.exchange(maps)}}


def versions(end: End, driver: Any, count: int, size: int) -> Figures:
    """Publishing and fetching the next version, once each snapshot's memory has had its turn."""
    keep = 2
    tensors = {f"w{i}": np.zeros(size // 8, np.int64) for i in range(count)}
    runs = []
    for version in range(1, 2 * (keep + 1) + 1):
        contents = np.arange(count * size // 8).reshape(count, -1) * version
        with counting(end) as figures:
            if end.owns:
                published = dict(zip(tensors, contents, strict=True))
                driver.session.publish("model", published, version=version, keep=keep)
            end.exchange()
            if not end.owns:
                driver.session.fetch("model", version=version, out=tensors, delta=False)
                check(np.stack(list(tensors.values())), contents)
        runs.append(figures)
    return _worst(runs[keep + 1 :])
