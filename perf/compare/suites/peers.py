"""Tensorferry beside NIXL, Mooncake, Gloo and gRPC, all from Python and over TCP."""

from functools import partial

from ..baseline_tools import KIB, MIB, iperf3
from ..libraries import measure
from ..results import bench_figure
from ..target import Baseline, Target

NAMES = {
    "nixl": "NIXL",
    "mooncake": "Mooncake",
    "gloo": "Gloo",
    "grpc_unary": "gRPC, a call each",
    "grpc": "gRPC, streamed in pieces",
}


def stream(
    name: str,
    size: int,
    window: int,
    bounds: dict[str, float | None],
    over_iperf3: float | None = None,
) -> Target:
    links = [
        Baseline("iperf3", lambda: iperf3()["gib_per_s"], over_iperf3),
        # We choose reno within a host too, whatever its default.
        Baseline("iperf3 -C reno", lambda: iperf3("--congestion=reno")["gib_per_s"]),
        Baseline("iperf3 --zerocopy", lambda: iperf3("--zerocopy")["gib_per_s"]),
    ]
    peers = [
        Baseline(NAMES[library], partial(measure, library, "stream", size, window), least)
        for library, least in bounds.items()
    ]
    ours = partial(measure, "tensorferry", "stream", size, window)
    return Target(f"From Python, {name}", "GiB/s", ours, [*links, *peers])


def targets() -> list[Target]:
    bounds: dict[str, float | None] = {
        "nixl": 1.3,
        "mooncake": 1.1,
        "gloo": None,
        "grpc_unary": 10,
        "grpc": 10,
    }
    large = stream(
        "64 MiB", 64 * MIB, 1, bounds | {"nixl": 1.4, "mooncake": 2, "gloo": 1.5}, over_iperf3=1.25
    )
    in_cpp = bench_figure("gib_per_s", "tcp", "send", 64 * MIB)
    large.baselines.insert(0, Baseline("Tensorferry from C++", in_cpp, 0.95))
    return [
        stream("1 MiB", MIB, 4, bounds),
        large,
        Target(
            "From Python, 20,000 scattered blocks",
            "GiB/s",
            partial(measure, "tensorferry", "scatter", 4 * KIB),
            [
                Baseline(NAMES[library], partial(measure, library, "scatter", 4 * KIB), 2)
                for library in ("nixl", "mooncake")
            ],
        ),
        Target(
            "From Python, 8 B one way",
            "us",
            partial(measure, "tensorferry", "pingpong", 8),
            [Baseline("Gloo", partial(measure, "gloo", "pingpong", 8), most=0.25)],
        ),
    ]
