"""TCP between two network namespaces, on a veth pair limited to 10 Gbit/s with an MTU of 1500."""

import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from ..baseline_tools import MIB, iperf3
from ..processes import first_line, running
from ..results import Figures, Run, bench_command, result_of
from ..target import Baseline, Target

NEAR, FAR = "10.90.0.1", "10.90.0.2"


def await_carrier(prefix: list[str]) -> None:
    deadline = time.monotonic() + 10
    while b"state UP" not in subprocess.check_output([*prefix, "ip", "link", "show", "wire"]):
        if time.monotonic() > deadline:
            raise TimeoutError("the veth pair did not come up")
        time.sleep(0.01)


@contextmanager
def far_host(offloads: str) -> Iterator[list[str]]:
    """What to put before a command that is to run there."""
    hold = "mount -t sysfs none /sys && echo && exec cat"  # UCX finds interfaces there.
    with running(["unshare", "--net", "--mount", "sh", "-c", hold]) as holder:
        first_line(holder)
        there = ["nsenter", "--net", "--mount", f"--target={holder.pid}"]
        subprocess.check_call(f"ip link add wire type veth peer wire netns {holder.pid}".split())
        features = " ".join(
            f"{name} {offloads}" for name in ("tx", "rx", "sg", "tso", "gso", "gro")
        )
        try:
            for prefix, address in ([], NEAR), (there, FAR):
                for line in (
                    f"ip address add {address}/24 dev wire",
                    "ip link set wire mtu 1500 up",
                    "ip link set lo up",
                    f"ethtool --features wire {features}",
                    "tc qdisc add dev wire root tbf rate 10gbit burst 1m latency 10ms",
                ):
                    subprocess.check_output([*prefix, *line.split()])
            await_carrier([])
            await_carrier(there)
            yield there
        finally:
            subprocess.check_call(["ip", "link", "delete", "wire"])


def ours(offloads: str) -> Figures:
    env = os.environ | {"WORLD_SIZE": "2", "MASTER_ADDR": NEAR}
    command = bench_command("tcp", "send", 64 * MIB, "--insecure")
    with far_host(offloads) as there, running([*there, *command], env | {"RANK": "1"}):
        return result_of(command, 300, env | {"RANK": "0"})


def theirs(offloads: str) -> Figures:
    with far_host(offloads) as there:
        return iperf3(FAR, there)


def targets() -> list[Target]:
    found = []
    for offloads in "on", "off":
        our_run, their_run = Run(partial(ours, offloads)), Run(partial(theirs, offloads))
        for figure, unit, least in (
            ("gib_per_s", "GiB/s", 0.95),
            ("cpu_s_per_gib", "CPU s/GiB", None),
        ):
            baseline = Baseline("iperf3", their_run.figure(figure), least)
            name = f"10 Gbit/s, offloads {offloads}"
            found.append(Target(name, unit, our_run.figure(figure), [baseline]))
    return found
