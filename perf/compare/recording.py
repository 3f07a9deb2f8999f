"""What metrics and a trace together add to a message."""

from dataclasses import replace
from functools import partial

from .cost import Exchange, instructions, per_unit
from .ours import Scenario
from .target import Baseline, Target

# Calls to the profiler come by the clock, and so far too often under Valgrind.
RECORDING = "--toggle-collect=*Operation::Record*", "--toggle-collect=*Profiler::Record*"


def in_instructions() -> Target:
    plain = [Exchange("shm", "eager", 8, n) for n in (2_000, 12_000)]
    recorded = [replace(exchange, form="recorded") for exchange in plain]
    whole = Baseline("the whole message", partial(per_unit, instructions, *plain), most=0.02)
    ours = partial(per_unit, partial(instructions, options=RECORDING), *recorded)
    return Target("Recording 8 B", "instructions", ours, [whole])


def in_time(transport: str, size: int) -> Target:
    run = Scenario("recording", transport, str(size))
    off = Baseline("without", run.figure("off_us"), most=1.02)
    return Target(f"Recorded, {size:,} B over {transport}", "us", run.figure("on_us"), [off])


def targets() -> list[Target]:
    timed = [in_time(transport, size) for transport in ("shm", "tcp") for size in (8, 1 << 20)]
    return [in_instructions(), *timed]
