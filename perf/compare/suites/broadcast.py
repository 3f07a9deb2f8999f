"""256 MiB from a root to 7 receivers, each in a namespace of its own on a 1 Gbit/s link."""

from functools import partial

from ..baseline_tools import MIB
from ..broadcast.measurements import broadcasts
from ..deltas.measurements import lap_by_lap
from ..target import Baseline, Measure, Target

SIZE = 256 * MIB
RECEIVERS = 7


def targets() -> list[Target]:
    run = lap_by_lap(partial(broadcasts, SIZE, RECEIVERS))

    def copies(how: str) -> Measure:
        return lambda: run.figure(f"{how} root_bytes")() / SIZE

    name = f"{SIZE // MIB} MiB to {RECEIVERS} receivers on 1 Gbit/s"
    return [
        Target(
            f"{name}, until all hold it",
            "s",
            run.figure("all seconds"),
            [
                Baseline("a send to one", run.figure("one seconds"), most=1.3),
                Baseline("Gloo's broadcast", run.figure("gloo seconds"), most=1),
            ],
        ),
        Target(
            f"{name}, the root's bytes on the wire",
            "copies",
            copies("all"),
            [Baseline("Gloo's broadcast", copies("gloo"))],
        ),
    ]
