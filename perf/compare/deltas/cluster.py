"""Starts a master, two trainers and some readers, with a link between the trainers and readers."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import tensorferry as ferry

from ..network import Wire, network
from ..processes import first_line, running
from ..results import IN_THE_CLEAR, LOOPBACK, Figures

TRAINERS = 2
Rank = subprocess.Popen[str]


@dataclass(frozen=True)
class Link:
    """Over TCP, all the trainers and readers share one wire."""

    transport: str
    gbit_per_s: float | None = None

    def __str__(self) -> str:
        if self.transport == "shm":
            return "shared memory"
        return f"{self.gbit_per_s:g} Gbit/s" if self.gbit_per_s else "unlimited TCP"


GIGABIT, UNLIMITED, SHARED_MEMORY = Link("tcp", 1), Link("tcp"), Link("shm")


@dataclass(frozen=True)
class Cluster:
    trainers: list[Rank]
    readers: list[Rank]
    wire: Wire | None

    @property
    def ranks(self) -> list[Rank]:
        return self.trainers + self.readers

    def wire_bytes(self) -> int:
        """Towards the readers so far, with headers and the master's messages."""
        return self.wire.bytes_sent() if self.wire else 0


def ask(ranks: Sequence[Rank], method: str, *arguments: object) -> list[Figures]:
    """They all call that method of their role at once."""
    for rank in ranks:
        print(json.dumps([method, *arguments]), file=rank.stdin, flush=True)
    answers = [first_line(rank) for rank in ranks]
    if not all(answers):
        raise RuntimeError(f"{method} failed; the ranks say why above")
    return [json.loads(answer) for answer in answers]


def total(answers: Sequence[Figures], figure: str) -> float:
    return sum(answer[figure] for answer in answers)


@contextmanager
def wire_of(link: Link) -> Iterator[Wire | None]:
    if link.transport == "shm":
        yield None
        return
    with network() as hosts:
        wire = hosts.wire("wire")
        if link.gbit_per_s:
            # A burst passes at no cost, so it must be small beside a delta: 0.8 ms of the link.
            burst = max(16_000, round(link.gbit_per_s * 100_000))
            wire.limit(f"{round(link.gbit_per_s * 1000)}mbit", burst=str(burst))
        yield wire


@contextmanager
def cluster(link: Link, readers: int = 2, columns: int = 2) -> Iterator[Cluster]:
    """The readers cut each tensor into that many `columns`, and take them in turn."""
    with ExitStack() as stack:
        wire = stack.enter_context(wire_of(link))
        host = wire.near_address if wire else LOOPBACK
        master = stack.enter_context(ferry.Master(f"{host}:0", insecure=True))
        env = os.environ | IN_THE_CLEAR | {"OMP_NUM_THREADS": "1"}

        def start(role: str, number: int, parts: int, prefix: Sequence[str] = ()) -> Rank:
            arguments = role, str(number), str(parts), master.address, link.transport
            command = [*prefix, sys.executable, "-m", f"{__package__}.rank_main", *arguments]
            return stack.enter_context(running(command, env))

        far = wire.far.prefix if wire else ()
        started = Cluster(
            [start("trainer", number, TRAINERS) for number in range(TRAINERS)],
            [start("reader", number, columns, far) for number in range(readers)],
            wire,
        )
        yield started
        for rank in reversed(started.ranks):  # If they were killed, the master would warn.
            rank.communicate(timeout=30)
