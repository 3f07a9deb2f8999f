"""Tensorferry's figures, from the built programs on the PATH."""

import json
import subprocess
from collections.abc import Callable
from functools import partial

from .target import Baseline, Measure, Target

Figures = dict[str, float]


def bench(
    transport: str, op: str, size: int, *more: str, env: dict[str, str] | None = None
) -> Figures:
    command = bench_command(transport, op, size, *more)
    row: Figures = json.loads(subprocess.check_output(command, env=env, timeout=300))["results"][0]
    return row


def bench_command(transport: str, op: str, size: int, *more: str) -> list[str]:
    flags = f"--transport={transport}", f"--op={op}", f"--sizes={size}"
    return ["tensorferry", "bench", "--json", *flags, *more]


def bench_figure(figure: str, transport: str, op: str, size: int, *more: str) -> Measure:
    return lambda: bench(transport, op, size, *more)[figure]


class Run:
    """Gives several figures, which then belong together. Asking for one again runs it again."""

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
        command = ["scenarios", *arguments]
        super().__init__(lambda: json.loads(subprocess.check_output(command, timeout=600)))

    def share(self, name: str, least: float) -> Target:
        contiguous = Baseline("a contiguous send", self.figure("contiguous_gib_per_s"), least)
        return Target(name, "GiB/s", self.figure("gib_per_s"), [contiguous])

    def limit(self, name: str, figure: str, unit: str, most: float) -> Target:
        return Target(name, unit, self.figure(figure), [Baseline(most=most)])
