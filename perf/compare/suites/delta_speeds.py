"""The time of the suite `deltas`' sync against the link's speed."""

import statistics
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from ..deltas.cache import RATES
from ..deltas.cluster import UNLIMITED, Link
from ..deltas.measurements import lap_by_lap, syncs
from ..deltas.plot import draw
from ..results import Run
from ..target import Baseline, Target

LINKS = [*(Link("tcp", speed) for speed in (0.1, 0.3, 1, 3, 10)), UNLIMITED]
LABELS = {rate: f"Delta, learning rate {rate}" for rate in reversed(RATES)}


def milliseconds(run: Run, policy: str) -> float:
    return 1e3 * run.figure(f"{policy} sync_s")()


def target_on(link: Link) -> Target:
    run = lap_by_lap(partial(syncs, link, RATES))
    deltas = [Baseline(label, partial(milliseconds, run, rate)) for rate, label in LABELS.items()]
    return Target(f"A whole sync on {link}", "ms", partial(milliseconds, run, "whole"), deltas)


def targets() -> list[Target]:
    return [target_on(link) for link in LINKS]


def plot(measured: Sequence[Target], path: Path) -> None:
    lines = {"Whole": [statistics.median(target.samples) for target in measured]}
    for target in measured:
        for delta in target.baselines:
            lines.setdefault(delta.name, []).append(statistics.median(delta.samples))
    draw(LINKS, lines, path)
