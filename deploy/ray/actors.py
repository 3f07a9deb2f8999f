"""A trainer actor publishes weights, and rollout actors fetch them.

Each actor holds a Worker, and the driver holds the master. Ray places the actors and carries their
calls; the tensors go from actor to actor, and never through its object store.

It uses the Ray cluster that RAY_ADDRESS names or that runs on this host, and otherwise starts one.
"""

import argparse
import secrets
import sys

import numpy as np
import ray

import tensorferry as ferry

SESSION, MODEL, TRAINER = "training", "policy", "trainer/0"
SHAPE = (1024, 1024)


class Member:
    """An actor's place in the session. Ray gives each actor a process, and so a worker."""

    def __init__(self, name: str, master: str, token: str) -> None:
        self.worker = ferry.Worker(name, master, token=token)
        self.session = self.worker.join(SESSION)

    @ray.method
    def close(self) -> None:
        """Ray kills an actor that is dropped, which its peers would see as a failure."""
        self.worker.close()


class Trainer(Member):
    @ray.method
    def train(self, version: int) -> None:
        weights = {"w": np.full(SHAPE, version, np.float32)}
        self.session.publish(MODEL, weights, version=version)


class Rollout(Member):
    def __init__(self, name: str, master: str, token: str) -> None:
        super().__init__(name, master, token)
        self.weights = {"w": np.zeros(SHAPE, np.float32)}

    @ray.method
    def update(self, version: int) -> tuple[float, str]:
        """Returns the mean of the new weights, and the transport that brought them."""
        self.session.fetch(MODEL, version=version, out=self.weights)
        return float(self.weights["w"].mean()), self.session.path_to(TRAINER).transport


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rollouts", type=int, default=2)
    parser.add_argument("--versions", type=int, default=3)
    arguments = parser.parse_args()

    ray.init(include_dashboard=False)
    token = secrets.token_hex(32)
    # Workers use the network that the master is on, which here is Ray's.
    host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call, unused-ignore]
    with ferry.Master(f"{host}:0", token=token) as master:
        trainer = ray.remote(Trainer).remote(TRAINER, master.address, token)
        spread_rollout = ray.remote(Rollout).options(scheduling_strategy="SPREAD")
        rollouts = [
            spread_rollout.remote(f"rollout/{task}", master.address, token)
            for task in range(arguments.rollouts)
        ]
        for version in range(1, arguments.versions + 1):
            ray.get(trainer.train.remote(version))
            updates = ray.get([rollout.update.remote(version) for rollout in rollouts])
            for task, (mean, transport) in enumerate(updates):
                print(f"rollout/{task} fetched version {version} by {transport}: mean {mean:g}")
        ray.get([actor.close.remote() for actor in (*rollouts, trainer)])
    return 0


if __name__ == "__main__":
    sys.exit(main())
