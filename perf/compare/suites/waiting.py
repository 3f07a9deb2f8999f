"""Round trips and large sends where cores are scarce, beside plain sockets."""

import os
import sys
from collections.abc import Callable, Sequence
from functools import partial

from ..baseline_tools import MIB, socket_round_trips, socket_stream
from ..busy import busy_loops, cpu_quota
from ..errors import Unavailable
from ..results import LOOPBACK, Figures, Run, bench, result_of
from ..target import Baseline, Target

TRANSPORTS = "shm", "tcp"
SOCKETS = {"unix": "a Unix socket", "tcp": "a TCP socket"}
LIKE = {"shm": "unix", "tcp": "tcp"}
STATISTICS = {"p50": "median", "mean": "mean", "p99": "p99"}
QUOTA = 0.5  # Cores.
LATE_ANSWER_US = 300


def beside_busy_loops(measure: Callable[[], Figures]) -> Run:
    def run() -> Figures:
        with busy_loops():
            return measure()

    return Run(run)


def python_trips(transport: str, pause_us: int = 0, prefix: Sequence[str] = ()) -> Figures:
    program = [sys.executable, "-m", "compare.busy.round_trips_main", transport, str(pause_us)]
    # NumPy's own threads would spin for a while after it is imported.
    return result_of([*prefix, *program], 120, os.environ | {"OPENBLAS_NUM_THREADS": "1"})


def whole_trips(halves: Callable[[], Figures]) -> Figures:
    row = halves()
    return {"p50": 2 * row["p50_us"], "mean": 2e6 / row["messages_per_s"], "p99": 2 * row["p99_us"]}


def from_cpp(transport: str) -> list[Target]:
    ours = beside_busy_loops(partial(whole_trips, partial(bench, transport, "pingpong", 8)))
    plain = beside_busy_loops(partial(whole_trips, partial(socket_round_trips, LOOPBACK, [], 1)))
    return [
        Target(
            f"A round trip beside busy loops, C++, {transport}, {words}",
            "us",
            ours.figure(key),
            [Baseline(SOCKETS["tcp"], plain.figure(key), most=3 if key == "p50" else None)],
        )
        for key, words in STATISTICS.items()
    ]


def of_python(run: Run, name: str, key: str, transport: str, most: float | None = None) -> Target:
    """The bound is for the socket that is most like the transport."""
    baselines = [
        Baseline(
            words, run.figure(f"{kind}_{key}_us"), most=most if kind == LIKE[transport] else None
        )
        for kind, words in SOCKETS.items()
    ]
    return Target(name, "us", run.figure(f"ours_{key}_us"), baselines)


def from_python(transport: str) -> list[Target]:
    run = beside_busy_loops(partial(python_trips, transport))
    name = f"A round trip beside busy loops, Python, {transport}"
    return [
        of_python(run, f"{name}, {words}", key, transport, 3 if key == "p50" else None)
        for key, words in STATISTICS.items()
    ]


def large_send(transport: str) -> list[Target]:
    ours = beside_busy_loops(partial(bench, transport, "send", 64 * MIB))
    plain = beside_busy_loops(partial(socket_stream, "send", 64 * MIB))
    baselines = [Baseline(SOCKETS["tcp"], plain.figure("gib_per_s"))]
    name = f"64 MiB beside busy loops, {transport}"
    return [Target(name, "GiB/s", ours.figure("gib_per_s"), baselines)]


def under_quota(transport: str) -> list[Target]:
    """The answer comes too late for a spin, which could only use up the quota."""

    def trips() -> Figures:
        with cpu_quota(QUOTA) as prefix:
            return python_trips(transport, LATE_ANSWER_US, prefix)

    run = Run(trips)
    name = f"An answer after {LATE_ANSWER_US} us under a quota of {QUOTA} cores, {transport}"
    return [
        of_python(run, f"{name}, mean", "mean", transport),
        of_python(run, f"{name}, the waiter's CPU time", "cpu", transport),
    ]


def targets() -> list[Target]:
    makers = [from_cpp, from_python, large_send]
    try:
        with cpu_quota(QUOTA):
            makers.append(under_quota)
    except Unavailable as reason:
        print(f"The round trips under a CPU quota cannot run: {reason}")
    return [target for make in makers for transport in TRANSPORTS for target in make(transport)]
