"""Trains a small model from three data workers, while the cluster changes around it.

On the way one worker is killed in the middle of a task, a fourth is added, and the master is killed
and started again. The training loop knows nothing of that, and sees each sample once in each epoch.

    python examples/data_service.py [FILE]    # FILE gets the samples' numbers, a row for each epoch
"""

import contextlib
import multiprocessing
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from typing import Any

import numpy as np

import tensorferry as ferry

SAMPLES, SAMPLES_IN_TASK, BATCH, WIDTH, EPOCHS = 12_288, 512, 32, 512, 2
TRUTH = np.random.default_rng(0).standard_normal(WIDTH, np.float32) / WIDTH**0.5


def batches(task: ferry.Task, batch: int) -> Iterator[dict[str, Any]]:
    """The source. It gives the same for a task each time, so another worker can take over."""
    assert task.stop is not None
    random = np.random.default_rng(task.start)
    for first in range(task.start, task.stop, batch):
        numbers = np.arange(first, min(first + batch, task.stop))
        x = random.standard_normal((len(numbers), WIDTH), np.float32)
        time.sleep(0.02)  # As if it decoded images.
        yield {"number": numbers, "x": x, "y": x @ TRUTH}


def serve(task: int, master: str) -> None:
    with ferry.Worker(f"data/{task}", master, ops=[batches]) as worker:
        worker.wait()


class Cluster:
    def __init__(self, state: str) -> None:
        self.state = state
        self.address = "127.0.0.1:0"
        self.workers: list[BaseProcess] = []
        self.start_master()

    def start_master(self) -> None:
        command = ["master", "--listen", self.address, "--state-dir", self.state]
        self.master = subprocess.Popen(
            [sys.executable, "-m", "tensorferry", *command], stdout=subprocess.PIPE, text=True
        )
        assert self.master.stdout is not None
        with self.master.stdout:
            self.address = self.master.stdout.readline().split()[-1]

    def restart_master(self) -> None:
        print("killing the master, and starting it again")
        self.master.kill()
        self.master.wait()
        self.start_master()

    def add_worker(self) -> None:
        name = f"data/{len(self.workers)}"
        print(f"starting {name}")
        process = multiprocessing.get_context("spawn").Process(
            target=serve, args=(len(self.workers), self.address), daemon=True
        )
        process.start()
        self.workers.append(process)
        with ferry.Client(self.address) as client:  # Creating a session waits for its workers.
            client.create_session("started", cluster={name: name}, timeout=120)
            client.close_session("started")

    def kill_worker(self) -> None:
        print("killing data/0")
        self.workers[0].kill()

    def close(self) -> None:
        for process in self.workers:
            process.kill()
        self.master.kill()
        self.master.wait()


def train(
    trainer: ferry.Worker, events: dict[int, Callable[[], None]]
) -> tuple[list[list[int]], float]:
    import torch  # Here, so that the data workers need not load it.

    from tensorferry.torch import JobDataset

    torch.set_num_threads(1)
    model = torch.nn.Linear(WIDTH, 1)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.02)
    loader = torch.utils.data.DataLoader(JobDataset(trainer, "train"), batch_size=None)
    seen: list[list[int]] = []
    step = 0
    for epoch in range(EPOCHS):
        seen.append([])
        for batch in loader:
            loss = (model(batch["x"]).squeeze(1) - batch["y"]).square().mean()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            seen[epoch] += batch["number"].tolist()
            if (step := step + 1) in events:
                events[step]()
        print(f"epoch {epoch}: loss {loss.item():.2g}")
    return seen, loss.item()


def main() -> None:
    with tempfile.TemporaryDirectory() as state, contextlib.closing(Cluster(state)) as cluster:
        for _ in range(3):
            cluster.add_worker()
        events = {70: cluster.kill_worker, 150: cluster.add_worker, 250: cluster.restart_master}
        with (
            ferry.Client(cluster.address) as client,
            ferry.Worker("trainer/0", cluster.address, timeout=120) as trainer,
        ):
            tasks = ferry.ranges(SAMPLES, SAMPLES_IN_TASK)
            client.create_dataset("samples", tasks, batches, {"batch": BATCH})
            client.submit_job("samples", name="train", epochs=EPOCHS, shuffle_seed=7)
            seen, loss = train(trainer, events)
            for worker in client.wait_job("train").workers:
                print(f"{worker.name} finished {worker.finished} of its {worker.assigned} tasks")

    if len(sys.argv) > 1:
        np.savetxt(sys.argv[1], seen, "%d")
    if any(sorted(numbers) != list(range(SAMPLES)) for numbers in seen):
        sys.exit("some samples were lost or repeated")
    if loss > 0.01:
        sys.exit("the model has not learnt")
    print(f"each of {SAMPLES} samples was seen exactly once in each of {EPOCHS} epochs")


if __name__ == "__main__":
    main()
