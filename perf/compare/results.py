"""Runs `tensorferry bench` and `scenarios` from the PATH, and reads their results."""

import json
import subprocess
from collections.abc import Callable
from functools import partial

from .target import Baseline, Measure, Target

Figures = dict[str, float]


def result_of(command: list[str], timeout: int, env: dict[str, str] | None = None) -> Figures:
    """Every benchmark program prints {"results": [row, ...]}. This is the first row."""
    output = subprocess.check_output(command, env=env, timeout=timeout)
    return dict(json.loads(output)["results"][0])


def bench_command(transport: str, op: str, size: int, *more: str) -> list[str]:
    flags = f"--transport={transport}", f"--op={op}", f"--sizes={size}"
    return ["tensorferry", "bench", "--json", *flags, *more]


def bench_figure(figure: str, transport: str, op: str, size: int, *more: str) -> Measure:
    return lambda: result_of(bench_command(transport, op, size, *more), 300)[figure]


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
