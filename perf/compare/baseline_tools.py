"""The baselines that are not libraries: memcpy, plain sockets, iperf3 and ucx_perftest."""

import json
import os
import resource
import time
from collections.abc import Sequence

import numpy as np

from .errors import Unavailable
from .processes import await_listener, output_of_baseline, require, running
from .results import Figures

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


def socket_stream(method: str, size: int) -> Figures:
    """One connection on loopback, by "send", "zerocopy", "splice" or "tls"."""
    output = output_of_baseline([require("baselines"), "stream", method, str(size)])
    return dict(json.loads(output)["results"][0])


def socket_round_trips(host: str, server_prefix: Sequence[str], seconds: int) -> Figures:
    program, address = require("baselines"), [host, str(PORT + 1)]
    with running([*server_prefix, program, "echo", *address]) as server:
        await_listener(server, PORT + 1)
        output = output_of_baseline([program, "ping", *address, str(seconds)])
    return dict(json.loads(output)["results"][0])


def cpu_seconds_of_children() -> float:
    """Of all the threads of those that have ended and been waited for."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def iperf3(
    *options: str,
    host: str = "127.0.0.1",
    server_prefix: Sequence[str] = (),
    seconds: int = 1,
    warm_up: int = 0,
) -> Figures:
    """Writes of 1 MiB, by default in one stream."""
    common = [require("iperf3"), "--version4", f"--port={PORT}"]
    timing = f"--time={seconds}", f"--omit={warm_up}"
    # Its own percentages are of a time that includes setting up, so they are too low.
    cpu_before = cpu_seconds_of_children()
    with running([*server_prefix, *common, "--server", "--one-off"]) as server:
        await_listener(server, PORT)
        client = [*common, f"--client={host}", "--length=1M", *timing, "--json", *options]
        report = json.loads(output_of_baseline(client))
    cpu_seconds = cpu_seconds_of_children() - cpu_before
    if "error" in report:
        raise Unavailable(report["error"])
    gib_with_warm_up = sum(part["sum"]["bytes"] for part in report["intervals"]) / GIB
    return {
        "gib_per_s": report["end"]["sum_received"]["bits_per_second"] / 8 / GIB,
        "cpu_s_per_gib": cpu_seconds / gib_with_warm_up,
    }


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
