"""Time and memory at ten times the tensors, keys or sessions."""

from ..results import Scenario
from ..target import Baseline, Target

COUNTS = {"tensors": 100_000, "keys": 200_000, "sessions": 2_000}


def targets() -> list[Target]:
    found = []
    for what, count in COUNTS.items():
        many, few = (Scenario("many", what, str(n)) for n in (count, count // 10))
        for figure, unit in ("seconds", "s"), ("extra_mib", "MiB"):
            tenth = Baseline("a tenth as many", few.figure(figure), most=12)
            found.append(Target(f"{count:,} {what}", unit, many.figure(figure), [tenth]))
    return found
