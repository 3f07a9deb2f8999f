"""What a message costs both ends together: instructions, allocations and system calls.

Each count is the difference between a longer run and a shorter, so that starting up drops out.
"""

import os
import re
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from ..processes import require
from ..target import Target

SMALLEST_SEGMENT = 4096  # So that a chunk's copies are little beside its handling.
CHUNK = SMALLEST_SEGMENT - 512


@dataclass(frozen=True)
class Exchange:
    transport: str
    form: str
    size: int
    messages: int

    def diagnostics(self, *tool: str) -> str:
        arguments = self.transport, self.form, str(self.size), str(self.messages)
        command = [require(tool[0]), *tool[1:], "scenarios", "exchange", *arguments]
        env = os.environ | ({"UCX_TCP_TX_SEG_SIZE": str(SMALLEST_SEGMENT)} if self.size > 8 else {})
        if self.transport == "tcp":
            env["TENSORFERRY_BACKEND"] = "ucx-tcp"  # Whose chunks are as large as its segments.
        with tempfile.TemporaryDirectory() as folder:
            done = subprocess.run(
                command, cwd=folder, env=env, capture_output=True, timeout=600, check=True
            )
        return done.stderr.decode()


def number_in(pattern: str, text: str) -> float:
    return float(re.findall(pattern, text)[-1].replace(",", ""))


def instructions(exchange: Exchange, options: tuple[str, ...] = ()) -> float:
    report = exchange.diagnostics("valgrind", "--tool=callgrind", "--fair-sched=yes", *options)
    return number_in(r"I +refs: +([\d,]+)", report)


def allocations(exchange: Exchange) -> float:
    report = exchange.diagnostics("valgrind", "--tool=dhat", "--fair-sched=yes")
    return number_in(r"Total: .* in ([\d,]+) blocks", report)


def socket_calls(exchange: Exchange) -> float:
    """Polling is left out: how often it happens is a matter of time."""
    only = "--summary-only", "--summary-columns=calls", "--trace=sendto,sendmsg,recvfrom,recvmsg"
    report = replace(exchange, transport="tcp").diagnostics("strace", "-f", *only)
    return number_in(r"(\d+) total", report)


def per_unit(count: Callable[[Exchange], float], few: Exchange, many: Exchange) -> float:
    """Between the two lie 10,000 messages or chunks."""
    return (count(many) - count(few)) / 10_000


def targets() -> list[Target]:
    runs = {
        f"An {form} message": [Exchange("shm", form, 8, n) for n in (2_000, 12_000)]
        for form in ("eager", "announced")
    }
    runs["A further chunk"] = [Exchange("tcp", "announced", n * CHUNK, 500) for n in (2, 22)]
    counts = {
        "instructions": instructions,
        "allocations": allocations,
        "socket calls": socket_calls,
    }
    return [
        Target(name, unit, partial(per_unit, count, *pair), [])
        for name, pair in runs.items()
        for unit, count in counts.items()
    ]
