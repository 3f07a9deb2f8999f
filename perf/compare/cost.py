"""What a message costs both ends together: instructions, allocations and system calls.

Each count is the difference between a longer run and a shorter, so that starting up drops out.
"""

import re
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial

from .processes import require
from .target import Baseline, Target

FEW, MANY = 2_000, 12_000


def diagnostics(tool: list[str], form: str, transport: str, messages: int) -> str:
    command = [require(tool[0]), *tool[1:], "scenarios", "exchange", transport, form, str(messages)]
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            command, cwd=folder, capture_output=True, text=True, timeout=600, check=True
        )
    return done.stderr


def number_in(pattern: str, text: str) -> float:
    return float(re.findall(pattern, text)[-1].replace(",", ""))


def instructions(form: str, messages: int) -> float:
    tool = ["valgrind", "--tool=callgrind", "--fair-sched=yes"]
    return number_in(r"I +refs: +([\d,]+)", diagnostics(tool, form, "shm", messages))


def allocations(form: str, messages: int) -> float:
    tool = ["valgrind", "--tool=dhat", "--fair-sched=yes"]
    return number_in(r"Total: .* in ([\d,]+) blocks", diagnostics(tool, form, "shm", messages))


def socket_calls(form: str, messages: int) -> float:
    """Polling is left out: how often it happens is a matter of time."""
    calls = "sendto,sendmsg,recvfrom,recvmsg"
    tool = ["strace", "-f", "--summary-only", "--summary-columns=calls", f"--trace={calls}"]
    return number_in(r"(\d+) total", diagnostics(tool, form, "tcp", messages))


def per_message(count: Callable[[str, int], float], form: str) -> float:
    return (count(form, MANY) - count(form, FEW)) / (MANY - FEW)


def targets() -> list[Target]:
    counts = {
        "instructions on shared memory": instructions,
        "allocations on shared memory": allocations,
        "socket calls on TCP": socket_calls,
    }
    return [
        Target(f"An {form} message", unit, partial(per_message, count, form), [Baseline()])
        for form in ("eager", "announced")
        for unit, count in counts.items()
    ]
