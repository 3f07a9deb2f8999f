"""Measures Tensorferry beside ucx_perftest, interleaved, and checks the project's targets.

Run it through scripts/compare, which gives it a network of its own: ucx_perftest listens on
every interface.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

MIB = 1 << 20
PERFTEST_PORT = 13337
TUNED_TCP = {"UCX_TLS": "tcp", "UCX_TCP_TX_SEG_SIZE": "1M", "UCX_TCP_RX_SEG_SIZE": "1M"}


@dataclass
class Target:
    """Our figure, divided by a baseline's if there is one, must be within a bound."""

    name: str
    unit: str
    ours: Callable[[], float]
    baseline: Callable[[], float] | None
    bound: float
    at_least: bool
    samples: list[tuple[float, float]] = field(default_factory=list)

    def measure(self) -> None:
        self.samples.append((self.ours(), self.baseline() if self.baseline else 1.0))

    def report(self) -> bool:
        ours, baseline = (statistics.median(column) for column in zip(*self.samples, strict=True))
        ratios = sorted(a / b for a, b in self.samples)
        figure = statistics.median(ratios)
        met = figure >= self.bound if self.at_least else figure <= self.bound
        against = f"{baseline:8.2f}" if self.baseline else " " * 8
        print(
            f"{self.name:44} {self.unit:6} {ours:8.2f} {against} {figure:7.2f}"
            f" ({ratios[0]:.2f} to {ratios[-1]:.2f})"
            f"  {'>=' if self.at_least else '<='} {self.bound:<4} {'met' if met else 'MISSED'}"
        )
        return met


@contextmanager
def running(
    command: list[str], env: dict[str, str] | None = None
) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def first_line(process: subprocess.Popen[str]) -> str:
    assert process.stdout is not None
    return process.stdout.readline().strip()


def await_listener(port: int) -> None:
    deadline = time.monotonic() + 10
    while f":{port:04X} 00000000:0000 0A" not in Path("/proc/net/tcp").read_text():
        if time.monotonic() > deadline:
            raise TimeoutError("ucx_perftest did not start listening")
        time.sleep(0.01)


def perftest_us(test: list[str], size: int, iterations: int, settings: dict[str, str]) -> float:
    """Microseconds per message: the median of a latency test, the mean of a bandwidth test."""
    env = os.environ | {"UCX_NET_DEVICES": "lo"} | settings
    command = ["ucx_perftest", "-p", str(PERFTEST_PORT)]
    counts = ["-s", str(size), "-n", str(iterations), "-w", str(iterations // 10)]
    with running(command, env):
        await_listener(PERFTEST_PORT)
        output = subprocess.check_output(
            [*command, "127.0.0.1", "-f", "-t", *test, *counts], env=env, text=True, timeout=120
        )
    figures = [
        line.split() for line in output.splitlines() if line.split()[:1] == [str(iterations)]
    ]
    return float(figures[-1][1 if test[0].endswith("_lat") else 3])


def perftest_gib_per_s(test: list[str], size: int, settings: dict[str, str]) -> float:
    return size / (1 << 30) / (perftest_us(test, size, (5 << 30) // size, settings) * 1e-6)


def bench(tensorferry: str, figure: str, transport: str, op: str, size: int, *more: str) -> float:
    command = [tensorferry, "bench", "--json", "--transport", transport, "--op", op]
    output = subprocess.check_output([*command, "--sizes", str(size), *more], timeout=300)
    (row,) = json.loads(output)["results"]
    if not row["verified"] or row["transport"] != transport:
        raise RuntimeError(f"not a verified {transport} transfer: {row}")
    return float(row[figure])


def cpu_seconds(pid: int) -> float:
    tasks = Path(f"/proc/{pid}/task").iterdir()
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) * 1e-9


def idle_percent(tensorferry: str) -> float:
    """Of one core, for a registered worker with nothing to do."""
    seconds = 3
    with running([tensorferry, "master", "--listen", "127.0.0.1:0"]) as master:
        address = first_line(master).split()[-1]
        with running([tensorferry, "worker", "--master", address, "--name", "idle/0"]) as worker:
            first_line(worker)
            before = cpu_seconds(worker.pid)
            time.sleep(seconds)
            return 100 * (cpu_seconds(worker.pid) - before) / seconds


def targets(tensorferry: str) -> list[Target]:
    def bandwidth(name: str, transport: str, size: int, bound: float) -> Target:
        test, settings = (
            (["ucp_am_bw", "-e"], TUNED_TCP) if transport == "tcp" else (["tag_bw"], {})
        )
        return Target(
            f"{name} / {test[0]}",
            "GiB/s",
            lambda: bench(tensorferry, "gib_per_s", transport, "send", size),
            lambda: perftest_gib_per_s(test, size, settings),
            bound,
            at_least=True,
        )

    def latency(name: str, trips: int, bound: float, op: str, *more: str) -> Target:
        return Target(
            name,
            "us",
            lambda: bench(tensorferry, "p50_us", "tcp", op, 8, *more),
            lambda: trips * perftest_us(["ucp_am_lat", "-e"], 8, 100_000, {"UCX_TLS": "tcp"}),
            bound,
            at_least=False,
        )

    def memory(transport: str) -> Target:
        return Target(
            f"Receiver's extra memory, 1 GiB over {transport}",
            "MiB",
            lambda: bench(
                tensorferry, "receiver_extra_mib", transport, "send", 1 << 30, "--window=1"
            ),
            None,
            64,
            at_least=False,
        )

    return [
        bandwidth("TCP, 1 MiB", "tcp", MIB, 0.8),
        bandwidth("TCP, 64 MiB", "tcp", 64 * MIB, 0.8),
        bandwidth("Shared memory, 64 MiB", "shm", 64 * MIB, 1.0),
        latency("TCP, 8 B one way / ucp_am_lat", 1, 2.0, "pingpong"),
        latency("TCP, lone blocking send / its round trip", 2, 1.5, "send", "--window=1"),
        Target("Idle worker", "% core", lambda: idle_percent(tensorferry), None, 1, at_least=False),
        memory("tcp"),
        memory("shm"),
    ]


def run_targets(make_targets: Callable[[str], list[Target]]) -> int:
    parser = argparse.ArgumentParser(prog="scripts/compare", description=__doc__.splitlines()[0])
    parser.add_argument("tensorferry", help=argparse.SUPPRESS)
    parser.add_argument("--rounds", type=int, default=5, help="measurements of each (5)")
    parser.add_argument("--only", default="", help="only the rows whose name contains this")
    arguments = parser.parse_args()
    chosen = [
        t for t in make_targets(arguments.tensorferry) if arguments.only.lower() in t.name.lower()
    ]
    if not chosen or arguments.rounds < 1:
        parser.error("that leaves nothing to measure")

    print(
        subprocess.check_output(["ucx_info", "-v"], text=True).splitlines()[0].strip("# "), "of UCX"
    )
    for _ in range(arguments.rounds):
        for target in chosen:
            target.measure()
    print(f"{'':44} {'':6} {'ours':>8} {'baseline':>8} {'figure':>7} (range), target")
    missed = [target for target in chosen if not target.report()]
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(run_targets(targets))
