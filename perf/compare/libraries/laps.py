"""The clock of every measurement."""

import statistics
import time

WARM_UP_SHARE = 6  # The first sixth of the laps is not counted.
MIN_LAPS = 6


class Laps:
    """The durations of a loop's rounds, which add up to about `seconds` after the warm-up."""

    def __init__(self, seconds: float) -> None:
        self._left = seconds * WARM_UP_SHARE / (WARM_UP_SHARE - 1)
        self._durations: list[float] = []
        self.start()

    def start(self) -> None:
        """Leaves out the time since the last lap ended."""
        self._started = time.perf_counter()

    def end(self) -> None:
        """Ends a lap, and starts the next."""
        now = time.perf_counter()
        if self._durations:  # The first lap may have had to connect.
            self._left -= now - self._started
        self._durations.append(now - self._started)
        self._started = now

    @property
    def enough(self) -> bool:
        return self._left <= 0 and len(self._durations) >= MIN_LAPS

    def gib_per_s(self, bytes_per_lap: int) -> float:
        return bytes_per_lap / (1 << 30) / statistics.fmean(self._warm())

    def median_microseconds(self) -> float:
        return statistics.median(self._warm()) * 1e6

    def __len__(self) -> int:
        return len(self._durations)

    def _warm(self) -> list[float]:
        return self._durations[len(self._durations) // WARM_UP_SHARE :]
