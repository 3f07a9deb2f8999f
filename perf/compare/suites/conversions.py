"""Casts and transposes between two processes, beside one PyTorch thread."""

import sys
from functools import partial

from ..conversions.cases import CASES
from ..results import Run, result_of
from ..target import Baseline, Target


def targets() -> list[Target]:
    run = Run(partial(result_of, [sys.executable, "-m", "compare.conversions.ranks"], 300))
    return [
        Target(
            case.name,
            "GiB/s",
            run.figure(case.name),
            [Baseline("copy_ on one PyTorch thread", run.figure(f"{case.name} in PyTorch"), 0.9)],
        )
        for case in CASES
    ]
