"""A trainer that is sent SIGTERM is checkpointed, and its replacement carries on from there.

With no arguments this is the coordinator: it runs a master, starts the trainer and preempts it.
"""

import argparse
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import tensorferry as ferry

STEPS = 20
PREEMPTED_AT = 7
COORDINATOR, TRAINER = "coordinator/0", "trainer/0"
Weights = NDArray[np.float64]


def batch(step: int) -> Weights:
    return np.random.default_rng(step).normal(size=1000)


def train(weights: Weights, data: Weights) -> Weights:
    return 0.9 * weights + 0.1 * data


def run_trainer(master: str, checkpoint: Path) -> None:
    weights = np.load(checkpoint) if checkpoint.exists() else np.zeros(1000)
    with ferry.Worker(TRAINER, master, timeout=120, wait_for_coordinator=True) as worker:
        # As a lame duck it goes on working until the coordinator tells it to go.
        signal.signal(signal.SIGTERM, lambda *_: worker.shutdown())
        session = worker.join("training")
        while (order := session.recv_message("order", COORDINATOR)).meta == "train":
            weights = train(weights, order.value)
        session.send("weights", weights, COORDINATOR)
        worker.wait(120)


def run_coordinator(checkpoint: Path) -> int:
    with (
        ferry.Master("127.0.0.1:0") as master,
        ferry.Worker(COORDINATOR, master.address, timeout=120) as worker,
        ferry.Client(master.address, timeout=120) as client,
    ):
        session = worker.join("training")
        changes = session.watch()

        def save(lame_ducks: list[str]) -> None:
            session.send("order", {}, TRAINER, meta="save")
            np.save(checkpoint, session.recv("weights", TRAINER))
            print(f"saved the weights of {lame_ducks[0]}")

        command = [sys.executable, __file__, "--trainer", master.address, str(checkpoint)]
        for steps in range(PREEMPTED_AT), range(PREEMPTED_AT, STEPS):
            with subprocess.Popen(command) as trainer:
                print(next(changes))
                for step in steps:
                    session.send("order", batch(step), TRAINER, meta="train")
                trainer.terminate()  # As a scheduler would.
                client.coordinate(save)
                print(next(changes))
            if trainer.returncode:
                return 1

    expected = np.zeros(1000)
    for step in range(STEPS):
        expected = train(expected, batch(step))
    same = np.array_equal(np.load(checkpoint), expected)
    print(f"the weights are {'the same as' if same else 'NOT the same as'} without preemption")
    return 0 if same else 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trainer", nargs=2, metavar=("MASTER", "CHECKPOINT"))
    if trainer := parser.parse_args().trainer:
        run_trainer(trainer[0], Path(trainer[1]))
        return 0
    with tempfile.TemporaryDirectory() as folder:
        return run_coordinator(Path(folder) / "weights.npy")


if __name__ == "__main__":
    sys.exit(main())
