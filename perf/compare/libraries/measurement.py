"""Runs one measurement in two fresh processes."""

import json
import math
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

from ..credentials import new_token
from ..errors import Unavailable, WrongBytes
from ..processes import running
from .catalog import find
from .plan import RECEIVER, SENDER, WRONG_BYTES_STATUS, Plan

PEER_SETTINGS = ("UCX_", "NIXL_", "MC_", "GLOO_", "GRPC_")


def measure(
    library: str,
    work: str,
    size: int,
    window: int = 1,
    seconds: float = 1.5,
    encrypted: bool = False,
) -> float:
    """GiB/s for "stream" and "scatter", and the median one-way microseconds for "pingpong".

    Call it in a network namespace with only loopback: some peers listen on every interface.
    Raises `Unavailable` if the library cannot run, and `RuntimeError` if wrong bytes arrive.
    """
    if work not in find(library).works:
        raise ValueError(f"{library} has no driver for {work!r}")
    if encrypted and not find(library).encrypts:
        raise ValueError(f"{library} has no driver that encrypts")
    if size <= 0 or size % 8:
        raise ValueError(f"size must be a positive multiple of 8, not {size}")
    if window < 1 or (window > 1 and work != "stream"):
        raise ValueError(f"{work} cannot have a window of {window}")

    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        plan = Plan(library, work, size, window, seconds, folder, encrypted)
        env = environment_for(library) | (new_token() if encrypted else {})
        processes = []
        for rank, line in zip((SENDER, RECEIVER), socket.socketpair(), strict=True):
            stack.enter_context(line)  # Held open, so that one's failure is not also the other's.
            arguments = json.dumps(asdict(plan)), str(rank), str(line.fileno())
            command = [sys.executable, "-m", f"{__package__}.rank_main", *arguments]
            log = stack.enter_context(plan.log_file(rank).open("wb"))
            files = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            process = running(command, env, pass_fds=[line.fileno()], **files)
            processes.append(stack.enter_context(process))
        _wait(plan, processes)
        return float(plan.figure_file.read_text())


def environment_for(library: str) -> dict[str, str]:
    env = dict(os.environ)
    if library != "tensorferry":
        # A peer gets only its driver's settings, and NIXL only the UCX that it carries.
        env = {name: value for name, value in env.items() if not name.startswith(PEER_SETTINGS)}
        folders = env.pop("LD_LIBRARY_PATH", "").split(os.pathsep)
        if kept := [f for f in folders if f and not any(Path(f).glob("libucp.so*"))]:
            env["LD_LIBRARY_PATH"] = os.pathsep.join(kept)
    return env | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "UCX_NET_DEVICES": "lo",
        # Idle arithmetic threads would spin on the cores that move the bytes.
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
    }


def _wait(plan: Plan, processes: list[subprocess.Popen[str]]) -> None:
    deadline = time.monotonic() + plan.time_limit
    while time.monotonic() < deadline:
        statuses = [process.poll() for process in processes]
        if WRONG_BYTES_STATUS in statuses:
            reason = _last_line(plan, statuses.index(WRONG_BYTES_STATUS))
            raise WrongBytes(f"{plan.library}, {plan.work}: {reason}")
        # A process that was killed explains the other's error, so it comes first.
        if failures := [(status, rank) for rank, status in enumerate(statuses) if status]:
            status, rank = min(failures)
            cause = f"killed by signal {-status}; last output: " if status < 0 else ""
            raise Unavailable(cause + _last_line(plan, rank))
        if None not in statuses:
            return
        time.sleep(0.1)
    raise Unavailable(f"did not finish within {math.ceil(plan.time_limit)} s")


def _last_line(plan: Plan, rank: int) -> str:
    lines = plan.log_file(rank).read_text(errors="replace").strip().splitlines()
    return lines[-1] if lines else "none"
