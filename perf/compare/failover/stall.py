"""Runs the two ranks, and cuts a NIC under them."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager

from ..across import SETTINGS
from ..baseline_tools import MIB
from ..network import Wire
from ..processes import await_condition, first_line, running
from ..results import rank_environment

Cut = Callable[[Wire], AbstractContextManager[None]]

SIZE = 64 * MIB
WARM_UP, AFTER_CUT = 2, 5  # Transfers.
# Early in the transfer, since what the NIC has carried by then is taken off the stall.
CUT_AFTER_BYTES = 2 * MIB
ATTEMPTS = 5


def next_time(sender: subprocess.Popen[str]) -> float:
    if line := first_line(sender):
        return float(line)
    raise RuntimeError("a transfer failed, or wrong bytes arrived; the ranks say which above")


def next_duration(sender: subprocess.Popen[str]) -> float:
    start = next_time(sender)
    return next_time(sender) - start


@contextmanager
def warm_sender(
    to_master: Wire, nics: Sequence[Wire], transfers: int
) -> Iterator[subprocess.Popen[str]]:
    """The block is to read the times of that many transfers."""
    arguments = str(SIZE), str(WARM_UP + transfers), ",".join(nic.name for nic in nics)
    command = [sys.executable, "-m", f"{__package__}.rank_main", *arguments]
    near, far = (rank_environment(rank, to_master.near_address, SETTINGS) for rank in (0, 1))
    with (
        running([*to_master.far.prefix, *command], far),
        running(command, near) as sender,
    ):
        for _ in range(WARM_UP):
            next_duration(sender)
        yield sender
        next_time(sender)


def longest_transfer(to_master: Wire, nics: Sequence[Wire], victim: Wire, cut: Cut) -> float | None:
    """None if the transfer was over before the cut."""
    with ExitStack() as mend, warm_sender(to_master, nics, 1 + AFTER_CUT) as sender:
        start, enough = next_time(sender), victim.bytes_sent() + CUT_AFTER_BYTES
        await_condition(lambda: victim.bytes_sent() >= enough, f"{victim.name} carries no tensors")
        mend.enter_context(cut(victim))
        cut_by = time.monotonic()
        end = next_time(sender)
        longest = max(end - start, *(next_duration(sender) for _ in range(AFTER_CUT)))
    return longest if cut_by < end else None


def stall_seconds(to_master: Wire, nics: Sequence[Wire], victim: Wire, cut: Cut) -> float:
    """The longest transfer's time, less that of one over the other NICs alone."""
    # In a run of its own, lest a stall in every transfer after the cut pass for their speed.
    with warm_sender(to_master, [nic for nic in nics if nic != victim], 3) as sender:
        usual = statistics.median(next_duration(sender) for _ in range(3))
    for _ in range(ATTEMPTS):
        if longest := longest_transfer(to_master, nics, victim, cut):
            return max(longest - usual, 0)
    raise RuntimeError("every cut came too late for its transfer; is the machine busy?")
