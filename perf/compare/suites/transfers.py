"""Sends from C++, beside memcpy, plain sockets, iperf3 and ucx_perftest."""

import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..baseline_tools import (
    GIB,
    KIB,
    MIB,
    TCP,
    TUNED_TCP,
    iperf3,
    memcpy_gib_per_s,
    perftest_gib_per_s,
    perftest_us,
    socket_stream,
)
from ..processes import first_line, running
from ..results import Run, Scenario, bench, bench_figure
from ..target import Baseline, Measure, Target

STREAM = "ucp_am_bw -e"
SOCKETS = {"send": "send", "zerocopy": "MSG_ZEROCOPY", "splice": "vmsplice and splice"}


def cpu_seconds(pid: int) -> float:
    tasks = Path(f"/proc/{pid}/task").iterdir()
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) * 1e-9


def idle_percent() -> float:
    """Of one core, for a registered worker with nothing to do."""
    seconds = 3
    with running(["tensorferry", "master", "--listen", "127.0.0.1:0"]) as master:
        address = first_line(master).split()[-1]
        with running(["tensorferry", "worker", "--master", address, "--name", "idle/0"]) as worker:
            first_line(worker)
            before = cpu_seconds(worker.pid)
            time.sleep(seconds)
            return 100 * (cpu_seconds(worker.pid) - before) / seconds


def one_way_us() -> float:
    return perftest_us("ucp_am_lat -e", 8, 100_000, TCP)


def over_tcp(name: str, size: int, least: float) -> Target:
    baselines = [
        Baseline(
            "ucx_perftest, tuned", partial(perftest_gib_per_s, STREAM, size, TUNED_TCP), least
        ),
        Baseline("ucx_perftest", partial(perftest_gib_per_s, STREAM, size, TCP)),
        Baseline("iperf3", lambda: iperf3()["gib_per_s"]),
    ]
    return Target(
        f"TCP, {name}", "GiB/s", bench_figure("gib_per_s", "tcp", "send", size), baselines
    )


def large_over_tcp() -> list[Target]:
    """Beside each way to send on one socket, too."""
    size = 64 * MIB
    ours = Run(partial(bench, "tcp", "send", size))
    speed = replace(over_tcp("64 MiB", size, 0.95), ours=ours.figure("gib_per_s"))
    cost = Target(speed.name, "CPU s/GiB", ours.figure("cpu_s_per_gib"), [])
    for method, words in SOCKETS.items():
        run = Run(partial(socket_stream, method, size))
        for target, figure in (speed, "gib_per_s"), (cost, "cpu_s_per_gib"):
            target.baselines.append(Baseline(f"one socket, {words}", run.figure(figure)))
    return [speed, cost]


def bandwidths() -> list[Target]:
    return [
        over_tcp("64 KiB", 64 * KIB, 1.5),
        over_tcp("1 MiB", MIB, 0.95),
        *large_over_tcp(),
        Target(
            "Shared memory, 64 MiB",
            "GiB/s",
            bench_figure("gib_per_s", "shm", "send", 64 * MIB),
            [
                Baseline("ucx_perftest", partial(perftest_gib_per_s, "tag_bw", 64 * MIB, {}), 1.3),
                Baseline("memcpy", partial(memcpy_gib_per_s, 64 * MIB), 1.0),
            ],
        ),
        Scenario("scatter", "shm").share("Scattered blocks over shm", 0.7),
        Scenario("scatter", "tcp").share("Scattered blocks over tcp", 0.75),
    ]


def small_messages() -> list[Target]:
    def pingpong(transport: str) -> Measure:
        return bench_figure("p50_us", transport, "pingpong", 8)

    def under_load(transport: str) -> Target:
        ours = bench_figure("p99_us", transport, "send", 8, "--window=1", "--background=1G")
        return Target(
            f"8 B while 1 GiB streams, {transport}, p99", "us", ours, [Baseline(most=5000)]
        )

    return [
        Target(
            "TCP, 8 B one way",
            "us",
            pingpong("tcp"),
            [Baseline("ucp_am_lat", one_way_us, most=1.1)],
        ),
        Target(
            "Shared memory, 8 B one way",
            "us",
            pingpong("shm"),
            [
                Baseline("Tensorferry over TCP", pingpong("tcp"), most=0.2),
                Baseline("ucp_am_lat over TCP", one_way_us),
            ],
        ),
        Target(
            "TCP, a lone blocking send of 8 B",
            "us",
            bench_figure("p50_us", "tcp", "send", 8, "--window=1"),
            [Baseline("ucp_am_lat's round trip", lambda: 2 * one_way_us(), most=1.5)],
        ),
        Target(
            "TCP, 8 B messages",
            "a second",
            bench_figure("messages_per_s", "tcp", "send", 8),
            [Baseline("ucx_perftest", lambda: 1e6 / perftest_us(STREAM, 8, 200_000, TCP), 5)],
        ),
        under_load("shm"),
        under_load("tcp"),
    ]


def overheads() -> list[Target]:
    def memory(transport: str) -> Target:
        ours = bench_figure("receiver_extra_mib", transport, "send", GIB, "--repeats=1")
        name = f"The receiver's extra memory for 1 GiB, {transport}"
        return Target(name, "MiB", ours, [Baseline(most=64)])

    idle = Target("An idle worker", "% of a core", idle_percent, [Baseline(most=1)])
    return [idle, memory("shm"), memory("tcp")]


def targets() -> list[Target]:
    return [*bandwidths(), *small_messages(), *overheads()]
