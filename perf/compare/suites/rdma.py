"""What a card would charge for a read of scattered blocks, beside NIXL, counted on Soft-RoCE."""

from collections.abc import Callable
from functools import partial

from ..baseline_tools import KIB
from ..rdma.guest import measure
from ..rdma.profile import instructions_per_block
from ..results import Figures, Run
from ..target import Baseline, Target


class Pair:
    """One guest for each library, whose runs give all the figures under one name."""

    def __init__(self, name: str, run: Callable[..., Figures], *arguments: object) -> None:
        self._name = name
        self._ours = Run(partial(run, "tensorferry", *arguments))
        self._nixl = Run(partial(run, "nixl", *arguments))

    def ours(self, figure: str, unit: str, most: float | None = None) -> Target:
        limits = [] if most is None else [Baseline(most=most)]
        return Target(self._name, unit, self._ours.figure(figure), limits)

    def both(
        self, figure: str, unit: str, most: float | None = None, over_nixl: float | None = None
    ) -> Target:
        target = self.ours(figure, unit, most)
        target.baselines.append(Baseline("NIXL", self._nixl.figure(figure), most=over_nixl))
        return target


def read(count: int, size: int) -> list[Target]:
    pair = Pair(f"A read of {count:,} x {size // KIB} KiB", measure, "counts", count, size)
    return [
        pair.both("messages", "two-sided messages", 16 if count == 256 else None),
        pair.both("message_bytes", "bytes in them"),
        pair.both("gets", "gets"),
        pair.both("keys", "keys unpacked", 0),
        pair.both("registrations", "registrations", 0),
        pair.both("copied_bytes", "payload bytes copied", 0),
        pair.both("ms", "ms, emulated: not a card's time"),
    ]


def leased_read(count: int, most: float | None) -> list[Target]:
    pair = Pair(f"Leased, {count} x 32 KiB", measure, "round_trips", count, 32 * KIB)
    return [
        pair.both("round_trips", "round trips, with the release", most),
        pair.both("unrounded_round_trips", "before rounding"),
        pair.both("messages", "two-sided messages", 16),
    ]


def next_version() -> list[Target]:
    pair = Pair("The next version of a snapshot", measure, "versions", 32, 256 * KIB)
    return [
        pair.ours("keys", "keys unpacked", 0),
        pair.ours("registrations", "registrations", 0),
        pair.ours("messages", "two-sided messages"),
    ]


def block(size: int) -> list[Target]:
    pair = Pair(f"Each block of {size // KIB} KiB", instructions_per_block, 256, 1024, size)
    return [
        pair.both("instructions", "instructions, both ends", over_nixl=1),
        pair.both("empty_polls", "empty polls among them"),
    ]


def targets() -> list[Target]:
    return [
        *read(256, 32 * KIB),
        *read(256, 4 * KIB),
        *read(4096, 4 * KIB),
        *leased_read(16, most=3),
        *leased_read(256, most=None),
        *next_version(),
        *block(32 * KIB),
        *block(4 * KIB),
    ]
