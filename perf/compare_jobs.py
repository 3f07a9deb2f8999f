"""Measures the data service: elements beside a plain send, and the dispatcher's rate and memory.

Run it through `scripts/compare --jobs`, which gives it a network of its own.
"""

import sys

from compare_sharing import Scenario
from compare_ucx import Target, run_targets


def targets(tensorferry: str) -> list[Target]:
    def rate(name: str, scenario: str) -> Target:
        run = Scenario(tensorferry, scenario)
        return Target(name, "tasks/s", lambda: run.figure("tasks_per_s"), None, 2000, at_least=True)

    return [
        *(
            Scenario(tensorferry, "elements", link).share(f"4 MiB elements over {link}", 0.7)
            for link in ("shm", "tcp")
        ),
        rate("Dispatch to consumers", "dispatch"),
        rate("Dispatch in a batch job", "dispatch-batch"),
        Scenario(tensorferry, "job-large").limit("A million tasks", "master_mib", "MiB", 200),
    ]


if __name__ == "__main__":
    sys.exit(run_targets(targets))
