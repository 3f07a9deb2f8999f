"""Times several ways of doing some work, in turns."""

import statistics
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

Wait = Callable[[], object]
Start = Callable[[int], Wait]
"""Begins a transfer into the buffer with that number, and returns what waits for its end."""
Trial = Callable[[], float]
"""Does the work a few times, and returns the seconds that it took each time."""

_FEWEST_TURNS, _MOST_TURNS = 3, 25


@dataclass(frozen=True)
class Speed:
    size: int
    seconds: float

    @property
    def rate(self) -> float:
        return self.size / self.seconds


@dataclass(frozen=True)
class Comparison:
    ours: Speed
    baseline_name: str
    baseline: Speed
    target: float


def time_in_flight(start: Start, count: int, depth: int) -> float:
    """Keeps `depth` transfers under way until `count` have ended. Returns the seconds for each."""
    waits: deque[Wait] = deque()
    began = time.perf_counter()
    for number in range(count):
        if len(waits) == depth:
            waits.popleft()()
        waits.append(start(number % depth))
    for wait in waits:
        wait()
    return (time.perf_counter() - began) / count


def medians(*trials: Trial, seconds: float = 1.5) -> list[float]:
    """The trials take turns for about that long, after a turn that warms them up."""
    for trial in trials:
        trial()
    turns: list[list[float]] = []
    deadline = time.monotonic() + seconds
    while len(turns) < _FEWEST_TURNS or (len(turns) < _MOST_TURNS and time.monotonic() < deadline):
        turns.append([trial() for trial in trials])
    return [statistics.median(times) for times in zip(*turns, strict=True)]
