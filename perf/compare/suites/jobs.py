"""The data service: elements beside a plain send, and the dispatcher's rate and memory."""

from ..results import Scenario
from ..target import Baseline, Target


def targets() -> list[Target]:
    def rate(name: str, scenario: str) -> Target:
        ours = Scenario(scenario).figure("tasks_per_s")
        return Target(name, "tasks/s", ours, [Baseline(least=2000)])

    return [
        *(Scenario("elements", t).share(f"4 MiB elements over {t}", 0.7) for t in ("shm", "tcp")),
        rate("Dispatch to consumers", "dispatch"),
        rate("Dispatch in a batch job", "dispatch-batch"),
        Scenario("job-large").limit("A million tasks", "master_mib", "MiB", 200),
    ]
