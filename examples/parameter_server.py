"""Trains a linear classifier with a parameter server and two workers.

The chief describes one training step as a graph. Each step, the weights go from the server to both
workers, each worker computes a gradient on its half of the batch, and the server applies the sum.

    python examples/parameter_server.py
"""

import multiprocessing
import sys
from typing import Any

import numpy as np

import tensorferry as ferry

FEATURES, CLASSES, BATCH, STEPS, RATE = 256, 10, 128, 60, 0.5
TRUTH = np.random.default_rng(0).standard_normal((FEATURES, CLASSES), np.float32)


def batch(step: int) -> tuple[Any, Any]:
    inputs = np.random.default_rng([1, step]).standard_normal((BATCH, FEATURES), np.float32)
    return inputs, (inputs @ TRUTH).argmax(axis=1)


@ferry.op(inputs=["float32", "float32", "int64"], outputs=["float32", "float32"])
def descend(weights: Any, inputs: Any, labels: Any, *, rate: float) -> tuple[Any, Any]:
    """These rows' share of the change of the weights, and of the loss."""
    chances = np.exp(inputs @ weights)
    chances /= chances.sum(axis=1, keepdims=True)
    rows = np.arange(len(labels))
    loss = -np.log(chances[rows, labels]).sum() / BATCH
    chances[rows, labels] -= 1
    return inputs.T @ chances * (-rate / BATCH), np.float32(loss)


def serve(name: str, master: str) -> None:
    ops = [descend] if name.startswith("worker") else []
    with ferry.Worker(name, master, ops=ops) as worker, worker.join("training"):
        worker.wait()


def describe() -> ferry.Graph:
    graph = ferry.Graph()
    weights = graph.variable("weights", "float32", (FEATURES, CLASSES), device="ps/0")
    graph.assign(weights, graph.constant(np.zeros_like(TRUTH)), name="start")
    inputs = graph.placeholder("float32", (BATCH, FEATURES), name="inputs")
    labels = graph.placeholder("int64", BATCH, name="labels")
    shares = []
    for task in range(2):
        with graph.device(f"worker/{task}"):
            rows = task * BATCH // 2, (task + 1) * BATCH // 2
            halves = graph.slice(inputs, *rows), graph.slice(labels, *rows)
            shares.append(graph.node(descend, weights, *halves, attrs={"rate": RATE}))
    with graph.device("ps/0"):
        graph.assign_add(weights, graph.add(*shares), name="train")
        graph.add(*(f"{share}:1" for share in shares), name="loss")
    return graph


def train_together() -> tuple[Any, list[float]]:
    names = "ps/0", "worker/0", "worker/1"
    with ferry.Master("127.0.0.1:0") as master, ferry.Worker("chief/0", master.address) as chief:
        spawn = multiprocessing.get_context("spawn")
        processes = [
            spawn.Process(target=serve, args=(name, master.address), daemon=True) for name in names
        ]
        for process in processes:
            process.start()
        session = chief.join("training", wait_for={"ps": 1, "worker": 2}, timeout=120)
        session.extend(describe())
        session.run(targets="start")
        train = session.make_callable("loss", feeds=["inputs", "labels"], targets="train")
        losses = [float(train(*batch(step))) for step in range(STEPS)]
        weights = session.run("weights")
        with ferry.Client(master.address) as client:
            for name, process in zip(names, processes, strict=True):
                client.shutdown_worker(name)
                process.join()
    return weights, losses


def train_alone() -> tuple[Any, list[float]]:
    weights, losses = np.zeros_like(TRUTH), []
    for step in range(STEPS):
        change, loss = descend(weights, *batch(step), rate=RATE)
        weights += change
        losses.append(float(loss))
    return weights, losses


def main() -> None:
    weights, losses = train_together()
    expected_weights, expected_losses = train_alone()
    print(f"the loss fell from {losses[0]:.3f} to {losses[-1]:.3f} in {STEPS} steps")
    # Two halves are summed in another order than the whole.
    if not (
        np.allclose(weights, expected_weights, atol=1e-5)
        and np.allclose(losses, expected_losses, atol=1e-5)
    ):
        sys.exit("that differs from training in one process")
    print("weights and losses are the same as in one process")


if __name__ == "__main__":
    main()
