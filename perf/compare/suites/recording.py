"""What metrics, and a trace as well, add to a message."""

from dataclasses import replace
from functools import partial

from ..results import Scenario
from ..target import Baseline, Target
from .cost import Exchange, instructions, per_unit

# Calls to the profiler come by the clock, and so far too often under Valgrind.
RECORDING = "--toggle-collect=*Operation::Record*", "--toggle-collect=*Profiler::Record*"
FORMS = "metered", "traced"


def in_instructions(form: str) -> Target:
    plain = [Exchange("shm", "eager", 8, n) for n in (2_000, 12_000)]
    recorded = [replace(exchange, form=form) for exchange in plain]
    whole = Baseline("the whole message", partial(per_unit, instructions, *plain), most=0.02)
    ours = partial(per_unit, partial(instructions, options=RECORDING), *recorded)
    return Target(f"8 B, {form}", "instructions", ours, [whole])


def in_time(transport: str, size: int) -> list[Target]:
    run = Scenario("recording", transport, str(size))
    return [
        Target(
            f"{size:,} B over {transport}, {form}",
            "us",
            run.figure(f"{form}_us"),
            [Baseline("without", run.figure(f"un{form}_us"), most=1.02)],
        )
        for form in FORMS
    ]


def targets() -> list[Target]:
    cases = [(transport, size) for transport in ("shm", "tcp") for size in (8, 1 << 20)]
    return [*map(in_instructions, FORMS), *(each for case in cases for each in in_time(*case))]
