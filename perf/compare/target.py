"""A figure of ours, the baselines that it is held against, and the verdicts."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, field

from .errors import Unavailable

Measure = Callable[[], float]


def rounded(figure: float) -> str:
    return f"{figure:,.0f}" if figure >= 100 else f"{figure:.3g}"


@dataclass
class Baseline:
    """Our figure over this one's must be within the bounds. Without `measure`, our own must."""

    name: str = ""
    measure: Measure | None = None
    least: float | None = None
    most: float | None = None
    samples: list[float] = field(default_factory=list)
    unavailable: str = ""

    def take_sample(self) -> None:
        if self.unavailable:
            return
        try:
            self.samples.append(self.measure() if self.measure else 1.0)
        except Unavailable as reason:
            self.unavailable = str(reason)

    def ratios(self, ours: list[float]) -> list[float]:
        return sorted(a / b for a, b in zip(ours, self.samples, strict=True))

    def verdict(self, ours: list[float]) -> tuple[bool, str]:
        """Whether the bound holds, and the words for it."""
        if self.most is None and self.least is None:
            return True, ""
        ratio = statistics.median(self.ratios(ours))
        if self.most is not None:
            met = ratio <= self.most
            return met, f"<= {self.most:g} {'met' if met else 'MISSED'}"
        assert self.least is not None
        met = ratio >= self.least
        return met, f">= {self.least:g} {'met' if met else 'MISSED'}"

    def describe(self, ours: list[float]) -> str:
        if self.unavailable:
            return f"  {self.name:40} cannot run: {self.unavailable}"
        own = rounded(statistics.median(self.samples)) if self.measure else ""
        if 0 in self.samples:  # A count of none gives no ratio.
            return f"  {self.name:40} {own:>9}"
        ratios = self.ratios(ours)
        ratio = rounded(statistics.median(ratios)) + ("x" if self.measure else "")
        spread = f"({rounded(ratios[0])} to {rounded(ratios[-1])})"
        return f"  {self.name:40} {own:>9} {ratio:>9} {spread:22} {self.verdict(ours)[1]}".rstrip()


@dataclass
class Target:
    name: str
    unit: str
    ours: Measure
    baselines: list[Baseline]
    samples: list[float] = field(default_factory=list)

    def take_samples(self) -> None:
        self.samples.append(self.ours())
        for baseline in self.baselines:
            baseline.take_sample()

    def report(self) -> bool:
        """Prints it, and says whether nothing was missed."""
        heading = f"{self.name}: {rounded(statistics.median(self.samples))} {self.unit}"
        lines = [baseline.describe(self.samples) for baseline in self.baselines]
        print(heading, *lines, sep="\n", flush=True)
        return all(each.unavailable or each.verdict(self.samples)[0] for each in self.baselines)
