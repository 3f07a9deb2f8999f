"""Measures paged reads and weight sync beside a contiguous transfer on the same link.

Run it through `scripts/compare --sharing`, which gives it a network of its own.
"""

import json
import subprocess
import sys
from pathlib import Path

from compare_ucx import MIB, Target, bench, perftest_us, run_targets

BLOCK = 4096


class Scenario:
    """One run gives several figures, which then belong together."""

    def __init__(self, tensorferry: str, *arguments: str) -> None:
        self._command = [str(Path(tensorferry).with_name("scenarios")), *arguments]
        self._unread: dict[str, float] = {}

    def figure(self, name: str) -> float:
        if name not in self._unread:
            self._unread = json.loads(subprocess.check_output(self._command, timeout=600))
        return self._unread.pop(name)

    def share(self, name: str, least: float) -> Target:
        return Target(
            f"{name} / contiguous",
            "GiB/s",
            lambda: self.figure("gib_per_s"),
            lambda: self.figure("contiguous_gib_per_s"),
            least,
            at_least=True,
        )

    def limit(self, name: str, figure: str, unit: str, most: float) -> Target:
        return Target(name, unit, lambda: self.figure(figure), None, most, at_least=False)


def gets_gib_per_s() -> float:
    # With its default of one at a time, each takes a millisecond.
    test = ["ucp_get", "-O", "32"]
    return BLOCK / (1 << 30) / (perftest_us(test, BLOCK, 20_000, {"UCX_TLS": "tcp"}) * 1e-6)


def targets_over(tensorferry: str, transport: str) -> list[Target]:
    scatter, sync, reshard, fan_out = (
        Scenario(tensorferry, name, transport) for name in ("scatter", "sync", "reshard", "fan-out")
    )

    def rate(op: str) -> float:
        return bench(tensorferry, "gib_per_s", transport, op, 64 * MIB)

    return [
        scatter.share(f"Scattered blocks over {transport}", 0.5),
        scatter.limit(f"Submitting them over {transport}", "submit_ms", "ms", 2),
        sync.share(f"Sync over {transport}", 0.8),
        sync.limit(f"Sync's extra memory over {transport}", "extra_mib", "MiB", 128),
        reshard.share(f"Resharding over {transport}", 0.6),
        reshard.limit(f"Resharding's extra memory over {transport}", "extra_mib", "MiB", 128),
        fan_out.limit(f"Trainer's load, 8 readers over {transport}", "copies", "copies", 2.5),
        Target(
            f"Write / read of 64 MiB over {transport}",
            "GiB/s",
            lambda: rate("write"),
            lambda: rate("read"),
            0.5,
            at_least=True,
        ),
    ]


def targets(tensorferry: str) -> list[Target]:
    scatter = Scenario(tensorferry, "scatter", "tcp")
    return [
        *targets_over(tensorferry, "shm"),
        *targets_over(tensorferry, "tcp"),
        Target(
            "Scattered blocks over tcp / ucp_get",
            "GiB/s",
            lambda: scatter.figure("gib_per_s"),
            gets_gib_per_s,
            5,
            at_least=True,
        ),
        Scenario(tensorferry, "planning").limit("Planning 100,000 tensors", "seconds", "s", 1),
    ]


if __name__ == "__main__":
    sys.exit(run_targets(targets))
