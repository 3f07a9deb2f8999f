"""Measures graph steps beside a plain send and a gRPC call.

Run it through `scripts/compare --graphs`, which gives it a network of its own.
"""

import sys

from compare_sharing import Scenario
from compare_ucx import Target, run_targets


def targets_over(tensorferry: str, transport: str) -> list[Target]:
    trivial = Scenario(tensorferry, "graph-step", transport)
    return [
        Scenario(tensorferry, "graph-move", transport).share(
            f"A 64 MiB step over {transport}", 0.9
        ),
        Target(
            f"A trivial step over {transport} / gRPC call",
            "us",
            lambda: trivial.figure("step_us"),
            lambda: trivial.figure("grpc_us"),
            0.5,
            at_least=False,
        ),
    ]


def targets(tensorferry: str) -> list[Target]:
    large = Scenario(tensorferry, "graph-large")
    return [
        *targets_over(tensorferry, "shm"),
        *targets_over(tensorferry, "tcp"),
        large.limit("Placing and registering 10,000 nodes", "seconds", "s", 2),
    ]


if __name__ == "__main__":
    sys.exit(run_targets(targets))
