"""Each measurement starts its own processes. As that is slow, most then take several laps."""

import math
import tempfile
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

from ..results import Figures, Run
from .cache import RATES, model_bytes
from .cluster import GIGABIT, UNLIMITED, Cluster, Link, ask, cluster, total
from .policy import WARM_UP, Policy

LAPS = 5
MEMORY_VERSIONS = 24  # So that the history grows.


def lap_by_lap(measure: Callable[[], list[Figures]]) -> Run:
    """Gives each round one lap, and measures again when none is left."""
    laps: list[Figures] = []

    def next_lap() -> Figures:
        if not laps:
            laps.extend(measure())
        return laps.pop(0)

    return Run(next_lap)


def _named(prefix: str, figures: Figures) -> Figures:
    return {f"{prefix} {name}": figure for name, figure in figures.items()}


def _broadcast_seconds(ranks: Cluster, version: int, relayed: bool) -> float:
    ask(ranks.trainers, "load", RATES[0], version)
    answers = ask(ranks.ranks, "broadcast", relayed)
    ask(ranks.readers, "check", "gloo", RATES[0], version)
    start = min(each["start"] for each in answers if "start" in each)
    return max(each["end"] for each in answers) - start


def syncs(
    link: Link, changes: Sequence[str], whole: bool = True, gloo: bool = False
) -> list[Figures]:
    """A figure's name is a change, "whole" or "gloo", and then one of `Policy.sync`'s."""
    with cluster(link) as ranks, tempfile.TemporaryDirectory() as folder:
        policies = {change: Policy(ranks, change) for change in changes}
        for policy in policies.values():
            policy.warm_up()
        if whole:
            policies["whole"] = Policy(ranks, changes[0], delta=False)
            # On a slow link the first fetches are no slower than the rest, and take long.
            policies["whole"].warm_up(fetches=not link.gbit_per_s or link.gbit_per_s > 1)
        if gloo:
            assert ranks.wire is not None
            ask(ranks.ranks, "join_gloo", str(Path(folder, "store")), ranks.wire.name)
        laps = []
        for lap in range(LAPS):
            figures: Figures = {}
            for name, policy in policies.items():
                figures |= _named(name, policy.sync())
            if gloo:
                figures["gloo sync_s"] = _broadcast_seconds(ranks, 2 * lap, relayed=False)
                figures["relayed gloo sync_s"] = _broadcast_seconds(ranks, 2 * lap + 1, True)
            laps.append(figures)
        return laps


def fan_out(readers: int, columns: int) -> list[Figures]:
    """In deltas. One is the least that any reader received, added up over the columns."""
    with cluster(GIGABIT, readers, columns) as ranks:
        policy = Policy(ranks, RATES[0], serve=True)
        policy.warm_up()
        laps = []
        for _ in range(LAPS):
            policy.step()
            policy.publish()
            received = [each["bytes"] for each in policy.fetch()]
            policy.check()
            delta = sum(min(received[column::columns]) for column in range(columns))
            sent = total(ask(ranks.trainers, "sent"), "bytes")
            # One whole copy must not pass for one delta.
            scale = 1 / delta if delta < model_bytes() / 2 else math.inf
            laps.append({"sent": sent * scale, "received": sum(received) * scale})
        return laps


def applies(rate: str) -> list[Figures]:
    """In milliseconds for the whole model. The readers take turns, so each has the machine."""
    with cluster(UNLIMITED) as ranks:
        policy = Policy(ranks, rate)
        policy.warm_up()
        laps = []
        for _ in range(LAPS):
            policy.step()
            policy.publish()
            ask(ranks.readers, "prefetch", policy.name, policy.version)
            applied = [ask([reader], "apply", policy.name)[0] for reader in ranks.readers]
            copied = [ask([reader], "memcpy")[0] for reader in ranks.readers]
            policy.check()
            figures = {}
            for part in "check", "writes":
                figures[part] = 1e3 * total(applied, part)
                figures[f"memcpy beside {part}"] = 1e3 * total(copied, "seconds")
            laps.append(figures)
        return laps


@cache
def _peak_bytes(rate: str, delta: bool) -> Figures:
    """Of resident memory, between a `publish` and the end of its fetches.

    It is counted from just before the first, since processes start up with a few MiB more or less.
    """
    peaks = {"trainers": 0.0, "readers": 0.0}
    starts: Figures = {}
    with cluster(GIGABIT) as ranks:
        policy = Policy(ranks, rate, delta)

        def resident() -> Figures:
            sides = {"trainers": ranks.trainers, "readers": ranks.readers}
            return {side: total(ask(members, "peak"), "bytes") for side, members in sides.items()}

        for _ in range(MEMORY_VERSIONS if delta else WARM_UP + 1):
            policy.step()
            ask(ranks.ranks, "reset_peak")  # Loading and checking map the stored versions.
            starts = starts or resident()
            policy.publish()
            policy.fetch()
            peaks = {side: max(peaks[side], now - starts[side]) for side, now in resident().items()}
            policy.check()
    return peaks


def extra_memory(rate: str, side: str) -> float:
    """As a percentage of the model, for both ranks of that side. All rounds share one run."""
    extra = _peak_bytes(rate, True)[side] - _peak_bytes(RATES[0], False)[side]
    return 100 * extra / model_bytes()
