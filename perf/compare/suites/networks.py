"""TCP between two network namespaces, on the networks that one plain connection serves badly."""

import socket
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import partial

from ..across import SECONDS, WARM_UP, bench_across, iperf3_across
from ..baseline_tools import MIB, socket_round_trips
from ..failover import Cut, stall_seconds
from ..network import Wire, network
from ..processes import await_condition
from ..results import Figures, Run
from ..target import Baseline, Target

Lay = Callable[[], AbstractContextManager[Wire]]

SIZE = 64 * MIB
SLOW_BITS_PER_S = 100_000_000


@contextmanager
def capped_flows() -> Iterator[Wire]:
    with network() as hosts:
        wire = hosts.wire("wire")
        wire.limit_each_flow("1gbit", burst="512k")
        yield wire


@contextmanager
def long_path() -> Iterator[Wire]:
    with network() as hosts:
        yield hosts.long_wire("wire", round_trip_ms=20)


@contextmanager
def slow_path() -> Iterator[Wire]:
    with network() as hosts:
        wire = hosts.wire("wire")
        # A deep queue, so that what a sender puts in it shows as delay, not as loss.
        wire.limit(f"{SLOW_BITS_PER_S}bit", burst="16k", queue="100ms")
        yield wire


@contextmanager
def two_nics() -> Iterator[tuple[Wire, list[Wire]]]:
    """The wire to the master, and those for tensors."""
    with network() as hosts:
        to_master, nics = hosts.wire("control"), [hosts.wire("nic0"), hosts.wire("nic1")]
        for nic in nics:
            nic.limit("2gbit", burst="1m")
        yield to_master, nics


def ours_on(lay: Lay, window: int = 1) -> float:
    with lay() as wire:
        return bench_across(wire, "send", SIZE, f"--window={window}")[0]["gib_per_s"]


def iperf3_on(lay: Lay, *options: str) -> float:
    with lay() as wire:
        return iperf3_across(wire, *options)["gib_per_s"]


def largest_socket_buffer() -> int:
    """That a program may ask for."""
    options = socket.SO_SNDBUF, socket.SO_RCVBUF
    with socket.socket() as probe:
        for option in options:
            probe.setsockopt(socket.SOL_SOCKET, option, SIZE)
        return min(probe.getsockopt(socket.SOL_SOCKET, option) for option in options) // 2


def four_long_flows() -> Figures:
    """The host's limits decide whether fixed buffers beat those that the kernel tunes."""
    tuned = iperf3_on(long_path, "--parallel=4")
    fixed = iperf3_on(long_path, "--parallel=4", f"--window={largest_socket_buffer()}")
    return {"default": tuned, "best": max(tuned, fixed)}


def ours_on_nics(count: int) -> float:
    with two_nics() as (to_master, nics):
        flag = "--data-interface=" + ",".join(nic.name for nic in nics[:count])
        return bench_across(to_master, "send", SIZE, flag)[0]["gib_per_s"]


def stall(victim: int, cut: Cut) -> float:
    with two_nics() as (to_master, nics):
        return stall_seconds(to_master, nics, nics[victim], cut)


def beside_bulk(pings: Figures, bulk: Figures) -> Figures:
    """Both report half a round trip."""
    return {
        "median_us": 2 * pings["p50_us"],
        "mean_us": 2e6 / pings["messages_per_s"],
        "gib_per_s": bulk["gib_per_s"],
    }


def our_pings() -> Figures:
    with slow_path() as wire:
        return beside_bulk(*bench_across(wire, "pingpong", 8, "--background=1M"))


def plain_pings() -> Figures:
    with slow_path() as wire, ThreadPoolExecutor(1) as thread:
        bulk = thread.submit(iperf3_across, wire, seconds=SECONDS + 1)  # It outlasts the pings.
        warm = WARM_UP * SLOW_BITS_PER_S // 8
        await_condition(lambda: bulk.done() or wire.bytes_sent() >= warm, "iperf3 sends nothing")
        pings = socket_round_trips(wire.far_address, wire.far.prefix, SECONDS)
        return beside_bulk(pings, bulk.result())


def bandwidths() -> list[Target]:
    four_flows = Run(four_long_flows)
    return [
        Target(
            "Each flow capped at 1 Gbit/s",
            "GiB/s",
            partial(ours_on, capped_flows),
            [Baseline("iperf3, one flow", partial(iperf3_on, capped_flows), 3.5)],
        ),
        Target(
            "A round trip of 20 ms, four in flight",
            "GiB/s",
            partial(ours_on, long_path, window=4),  # iperf3 never waits for an answer either.
            [
                Baseline("iperf3 -P 4, with its best buffers", four_flows.figure("best"), 0.9),
                Baseline("iperf3 -P 4", four_flows.figure("default")),
                Baseline("Tensorferry, one in flight", partial(ours_on, long_path)),
            ],
        ),
        Target(
            "Two NICs of 2 Gbit/s",
            "GiB/s",
            partial(ours_on_nics, 2),
            [Baseline("Tensorferry on one", partial(ours_on_nics, 1), 1.8)],
        ),
    ]


def stalls() -> list[Target]:
    cuts = {"drops every packet": Wire.dropping_all, "goes down": Wire.unplugged}
    return [
        Target(
            f"The stall when the {place} NIC {how}",
            "s",
            partial(stall, victim, cut),
            [Baseline(most=1)],
        )
        for how, cut in cuts.items()
        for victim, place in enumerate(("first", "second"))
    ]


def round_trips() -> list[Target]:
    ours, theirs = Run(our_pings), Run(plain_pings)
    return [
        Target(
            f"Beside bulk at 100 Mbit/s, {name}",
            unit,
            ours.figure(figure),
            [Baseline("a plain socket beside iperf3", theirs.figure(figure), most=most)],
        )
        for name, figure, unit, most in (
            ("the median round trip", "median_us", "us", 1.5),
            # Quick ones crowd into any gap in the bulk, and can make the median look good.
            ("the mean round trip", "mean_us", "us", None),
            ("the bulk", "gib_per_s", "GiB/s", None),
        )
    ]


def targets() -> list[Target]:
    return [*bandwidths(), *stalls(), *round_trips()]
