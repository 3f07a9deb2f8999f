"""Graph steps, beside a plain send and a gRPC call."""

from ..results import Scenario
from ..target import Baseline, Target


def targets_over(transport: str) -> list[Target]:
    trivial = Scenario("graph-step", transport)
    call = Baseline("a gRPC call", trivial.figure("grpc_us"), most=0.5)
    return [
        Scenario("graph-move", transport).share(f"A 64 MiB step over {transport}", 0.9),
        Target(f"A trivial step over {transport}", "us", trivial.figure("step_us"), [call]),
    ]


def targets() -> list[Target]:
    return [
        *targets_over("shm"),
        *targets_over("tcp"),
        Scenario("graph-large").limit("Placing and registering 10,000 nodes", "seconds", "s", 2),
    ]
