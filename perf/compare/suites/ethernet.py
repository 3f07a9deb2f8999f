"""TCP between two network namespaces, on a veth pair limited to 10 Gbit/s with an MTU of 1500."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from ..across import bench_across, iperf3_across
from ..baseline_tools import MIB
from ..network import Wire, network
from ..results import Figures, Run
from ..target import Baseline, Target


@contextmanager
def ten_gigabits(offloads: str) -> Iterator[Wire]:
    with network() as hosts:
        wire = hosts.wire("wire")
        wire.set_offloads(offloads)
        wire.limit("10gbit", burst="1m")
        yield wire


def ours(offloads: str) -> Figures:
    with ten_gigabits(offloads) as wire:
        return bench_across(wire, "send", 64 * MIB)[0]


def theirs(offloads: str) -> Figures:
    with ten_gigabits(offloads) as wire:
        return iperf3_across(wire)


def targets() -> list[Target]:
    found = []
    for offloads in "on", "off":
        our_run, their_run = Run(partial(ours, offloads)), Run(partial(theirs, offloads))
        for figure, unit, least, most in (
            ("gib_per_s", "GiB/s", 0.95, None),
            ("cpu_s_per_gib", "CPU s/GiB", None, 1),
        ):
            baseline = Baseline("iperf3", their_run.figure(figure), least, most)
            name = f"10 Gbit/s, offloads {offloads}"
            found.append(Target(name, unit, our_run.figure(figure), [baseline]))
    return found
