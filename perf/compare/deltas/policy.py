"""Takes one published name from version to version, and checks every bit of each."""

from dataclasses import dataclass

from ..results import Figures
from .cluster import Cluster, ask, total

WARM_UP = 4  # Versions, after which each snapshot reuses memory and deltas have been asked for.


@dataclass
class Policy:
    cluster: Cluster
    change: str
    delta: bool = True
    serve: bool = False
    version: int = 0

    @property
    def name(self) -> str:
        return f"{'delta' if self.delta else 'whole'}-{self.change}"

    def step(self) -> None:
        self.version += 1
        ask(self.cluster.trainers, "load", self.change, self.version)

    def publish(self) -> list[Figures]:
        return ask(self.cluster.trainers, "publish", self.name, self.version, self.delta)

    def fetch(self) -> list[Figures]:
        return ask(self.cluster.readers, "fetch", self.name, self.version, self.delta, self.serve)

    def check(self) -> None:
        ask(self.cluster.readers, "check", self.name, self.change, self.version)

    def sync(self) -> Figures:
        """The fetches begin as soon as both trainers' `publish` has returned."""
        self.step()
        before = self.cluster.wire_bytes()
        published, fetched = self.publish(), self.fetch()
        on_the_wire = self.cluster.wire_bytes() - before
        self.check()
        start, end = min(each["start"] for each in published), max(each["end"] for each in fetched)
        return {
            "sync_s": end - start,
            "publish_s": max(each["end"] for each in published) - start,
            "fetch_s": end - min(each["start"] for each in fetched),
            "received_bytes": total(fetched, "bytes"),
            "wire_bytes": on_the_wire,
        }

    def warm_up(self, fetches: bool = True) -> None:
        for _ in range(WARM_UP):
            if fetches:
                self.sync()
            else:
                self.step()
                self.publish()
