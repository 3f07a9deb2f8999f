"""The baselines that are not libraries: memcpy, iperf3 and ucx_perftest."""

import json
import os
import time
from collections.abc import Sequence

import numpy as np

from .processes import await_listener, output_of_baseline, require, running

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
PORT = 13337
TCP = {"UCX_TLS": "tcp"}
TUNED_TCP = TCP | {"UCX_TCP_TX_SEG_SIZE": "1M", "UCX_TCP_RX_SEG_SIZE": "1M"}


def memcpy_gib_per_s(size: int) -> float:
    source, destination = np.ones(size, np.uint8), np.ones(size, np.uint8)
    copies, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < 0.5:
        np.copyto(destination, source)
        copies += 1
    return copies * size / GIB / elapsed


def iperf3(host: str = "127.0.0.1", server_prefix: Sequence[str] = ()) -> dict[str, float]:
    """One stream of 1 MiB writes."""
    common = [require("iperf3"), "--version4", f"--port={PORT}"]
    with running([*server_prefix, *common, "--server", "--one-off"]) as server:
        await_listener(server, PORT)
        client = [*common, f"--client={host}", "--length=1M", "--time=1", "--json"]
        end = json.loads(output_of_baseline(client))["end"]
    gib_per_s = end["sum_received"]["bits_per_second"] / 8 / GIB
    cpu = end["cpu_utilization_percent"]
    cores = (cpu["host_total"] + cpu["remote_total"]) / 100
    return {"gib_per_s": gib_per_s, "cpu_s_per_gib": cores / gib_per_s}


def perftest_us(test: str, size: int, iterations: int, settings: dict[str, str]) -> float:
    """Microseconds per message: the median of a latency test, the mean of a bandwidth test."""
    env = os.environ | {"UCX_NET_DEVICES": "lo"} | settings
    command = [require("ucx_perftest"), "-p", str(PORT)]
    counts = ["-s", str(size), "-n", str(iterations), "-w", str(iterations // 10)]
    with running(command, env) as server:
        await_listener(server, PORT)
        output = output_of_baseline(
            [*command, "127.0.0.1", "-f", "-t", *test.split(), *counts], env
        )
    figures = [
        line.split() for line in output.splitlines() if line.split()[:1] == [str(iterations)]
    ]
    return float(figures[-1][1 if "_lat" in test else 3])


def perftest_gib_per_s(test: str, size: int, settings: dict[str, str]) -> float:
    return size / GIB / (perftest_us(test, size, 3 * GIB // size, settings) * 1e-6)
