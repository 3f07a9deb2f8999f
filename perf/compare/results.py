"""Runs `tensorferry bench` and `scenarios` from the PATH, and reads their results."""

import json
import os
import subprocess
from collections.abc import Callable, Sequence
from functools import partial

from .processes import running
from .target import Baseline, Measure, Target

Figures = dict[str, float]
LOOPBACK = "127.0.0.1"
IN_THE_CLEAR = {"TENSORFERRY_INSECURE": "1"}


def rows_of(command: list[str], timeout: int, env: dict[str, str] | None = None) -> list[Figures]:
    """Every benchmark program prints {"results": [row, ...]}."""
    output = subprocess.check_output(command, env=env, timeout=timeout)
    return list(json.loads(output)["results"])


def result_of(command: list[str], timeout: int, env: dict[str, str] | None = None) -> Figures:
    return rows_of(command, timeout, env)[0]


def bench_command(transport: str, op: str, size: int, *more: str) -> list[str]:
    flags = f"--transport={transport}", f"--op={op}", f"--sizes={size}"
    return ["tensorferry", "bench", "--json", *flags, *more]


def rank_environment(rank: int, master: str, settings: dict[str, str]) -> dict[str, str]:
    launch = {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": master}
    if master == LOOPBACK:
        launch |= {"LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": "2"}
    return os.environ | launch | settings


def rows_of_ranks(
    command: list[str],
    settings: dict[str, str],
    master: str = LOOPBACK,
    second_prefix: Sequence[str] = (),
) -> list[Figures]:
    with running([*second_prefix, *command], rank_environment(1, master, settings)):
        return rows_of(command, 300, rank_environment(0, master, settings))


def bench(transport: str, op: str, size: int, *more: str) -> Figures:
    command = bench_command(transport, op, size, *more)
    if transport == "tcp":  # By itself, bench makes up a token, and so would encrypt.
        return rows_of_ranks(command, IN_THE_CLEAR)[0]
    return result_of(command, 300)


def bench_figure(figure: str, transport: str, op: str, size: int, *more: str) -> Measure:
    return lambda: bench(transport, op, size, *more)[figure]


class Run:
    """Shares one run among several figures. Asking for the same figure again starts a new run."""

    def __init__(self, run: Callable[[], Figures]) -> None:
        self._run = run
        self._unread: Figures = {}

    def figure(self, name: str) -> Measure:
        return partial(self._take, name)

    def _take(self, name: str) -> float:
        if name not in self._unread:
            self._unread = self._run()
        return self._unread.pop(name)


class Scenario(Run):
    def __init__(self, *arguments: str) -> None:
        super().__init__(partial(result_of, ["scenarios", *arguments], 600))

    def share(self, name: str, least: float) -> Target:
        contiguous = Baseline("a contiguous send", self.figure("contiguous_gib_per_s"), least)
        return Target(name, "GiB/s", self.figure("gib_per_s"), [contiguous])

    def limit(self, name: str, figure: str, unit: str, most: float) -> Target:
        return Target(name, unit, self.figure(figure), [Baseline(most=most)])
