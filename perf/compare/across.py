"""Runs Tensorferry and iperf3 from the near host to the far one."""

from .baseline_tools import iperf3
from .network import LISTENING_PORTS, Wire
from .results import IN_THE_CLEAR, Figures, bench_command, rows_of_ranks

# Bench's untimed pass and warm-up take about as long as iperf3 omits.
SECONDS, WARM_UP = 4, 1
SETTINGS = IN_THE_CLEAR | {"TENSORFERRY_PORTS": LISTENING_PORTS}


def bench_across(to_master: Wire, op: str, size: int, *more: str) -> list[Figures]:
    # In one part, because the wire runs empty at the end of each.
    command = bench_command("tcp", op, size, f"--seconds={SECONDS}", "--repeats=1", *more)
    return rows_of_ranks(command, SETTINGS, to_master.near_address, to_master.far.prefix)


def iperf3_across(wire: Wire, *options: str, seconds: int = SECONDS) -> Figures:
    return iperf3(
        *options,
        host=wire.far_address,
        server_prefix=wire.far.prefix,
        seconds=seconds,
        warm_up=WARM_UP,
    )
