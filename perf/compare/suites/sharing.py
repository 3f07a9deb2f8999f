"""Paged reads and weight sync, beside a contiguous transfer on the same link."""

from ..baseline_tools import GIB, MIB, TCP, perftest_us
from ..results import Scenario, bench_figure
from ..target import Baseline, Target

BLOCK = 4096


def gets_gib_per_s() -> float:
    # With its default of one at a time, each takes a millisecond.
    return BLOCK / GIB / (perftest_us("ucp_get -O 32", BLOCK, 20_000, TCP) * 1e-6)


def targets_over(transport: str) -> list[Target]:
    scatter, sync, reshard, fan_out = (
        Scenario(name, transport) for name in ("scatter", "sync", "reshard", "fan-out")
    )
    return [
        scatter.limit(f"Submitting scattered blocks over {transport}", "submit_ms", "ms", 2),
        sync.share(f"Sync over {transport}", 0.8),
        sync.limit(f"Sync's extra memory over {transport}", "extra_mib", "MiB", 128),
        reshard.share(f"Resharding over {transport}", 0.6),
        reshard.limit(f"Resharding's extra memory over {transport}", "extra_mib", "MiB", 128),
        fan_out.limit(f"Trainer's load, 8 readers over {transport}", "copies", "copies", 2.5),
        Target(
            f"A write of 64 MiB over {transport}",
            "GiB/s",
            bench_figure("gib_per_s", transport, "write", 64 * MIB),
            [Baseline("a read", bench_figure("gib_per_s", transport, "read", 64 * MIB), 0.5)],
        ),
    ]


def targets() -> list[Target]:
    snapshot = Scenario("snapshot")
    return [
        *targets_over("shm"),
        *targets_over("tcp"),
        Target(
            "Scattered blocks over tcp",
            "GiB/s",
            Scenario("scatter", "tcp").figure("gib_per_s"),
            [Baseline("ucp_get", gets_gib_per_s, 5)],
        ),
        Target(
            "A snapshot of 1 GiB",
            "GiB/s",
            snapshot.figure("gib_per_s"),
            [Baseline("memcpy", snapshot.figure("contiguous_gib_per_s"), 1 / 1.2)],
        ),
        Scenario("planning").limit("Planning 100,000 tensors", "seconds", "s", 1),
    ]
