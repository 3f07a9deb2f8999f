"""Starts the ranks around one switch, and times each way of sending in turn."""

import os
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import tensorferry as ferry

from ..deltas.cluster import Rank, ask
from ..network import SWITCH_ADDRESS, Wire, switch
from ..processes import running
from ..results import IN_THE_CLEAR, Figures

LAPS = 5
WAYS = "one", "all", "gloo"


def _move(ranks: list[Rank], roots_wire: Wire, how: str, seed: int) -> Figures:
    root = ranks[0]
    receivers = ranks[1:2] if how == "one" else ranks[1:]
    ask([root], "fill", seed)
    before = roots_wire.bytes_received()
    *received, sent = ask([*receivers, root], "move", how)
    on_wire = roots_wire.bytes_received() - before
    ask(receivers, "check", seed)
    seconds = max(each["end"] for each in received) - sent["start"]
    return {f"{how} seconds": seconds, f"{how} root_bytes": on_wire}


def broadcasts(size: int, receivers: int) -> list[Figures]:
    """A figure's name is one of `WAYS`, and then "seconds" or "root_bytes"."""
    with ExitStack() as stack:
        wires = stack.enter_context(switch(1 + receivers))
        master = stack.enter_context(ferry.Master(f"{SWITCH_ADDRESS}:0", insecure=True))
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        env = os.environ | IN_THE_CLEAR | {"OMP_NUM_THREADS": "1"}
        ranks = []
        for number, wire in enumerate(wires):
            wire.limit("1gbit", burst="256k")
            program = sys.executable, "-m", f"{__package__}.rank_main"
            command = [*wire.far.prefix, *program, str(number), str(size), master.address]
            ranks.append(stack.enter_context(running(command, env)))
        ask(ranks, "join_gloo", str(Path(folder, "store")), len(ranks))
        laps = []
        for lap in range(1 + LAPS):
            figures: Figures = {}
            for place, how in enumerate(WAYS):
                figures |= _move(ranks, wires[0], how, seed=1 + lap * len(WAYS) + place)
            laps.append(figures)
        for rank in ranks:  # If they were killed, the master would warn.
            rank.communicate(timeout=30)
        return laps[1:]  # The first opens the links.
