"""Runs batches through three stages, each a Python function in a process of its own.

The driver names no worker and writes no send or receive: each node goes where its op is. It keeps
several steps in flight, so all stages are busy at once.

    python examples/graph_pipeline.py
"""

import multiprocessing
import sys
from typing import Any

import numpy as np

import tensorferry as ferry

WIDTH, BATCHES = 256, 24
MATRIX = np.random.default_rng(0).standard_normal((WIDTH, WIDTH), np.float32) / 16


def normalise(pixels: Any) -> Any:
    rows = pixels.astype(np.float32)
    return (rows - rows.mean(axis=1, keepdims=True)) / rows.std(axis=1, keepdims=True)


def embed(rows: Any) -> Any:
    return np.tanh(rows @ MATRIX)


def best_three(scores: Any) -> Any:
    return np.argsort(-scores, axis=1)[:, :3]


STAGES = normalise, embed, best_three


def serve(task: int, master: str) -> None:
    with ferry.Worker(f"stage/{task}", master, ops=[STAGES[task]]) as worker, worker.join("line"):
        worker.wait()


def main() -> None:
    random = np.random.default_rng(1)
    batches = [
        random.integers(0, 256, (random.integers(1, 500), WIDTH), np.uint8) for _ in range(BATCHES)
    ]
    graph = ferry.Graph()
    last = pixels = graph.placeholder("uint8", (None, WIDTH))
    for stage in STAGES:
        last = graph.node(stage.__name__, last)

    with ferry.Master("127.0.0.1:0") as master, ferry.Worker("driver/0", master.address) as driver:
        spawn = multiprocessing.get_context("spawn")
        processes = [
            spawn.Process(target=serve, args=(task, master.address), daemon=True)
            for task in range(len(STAGES))
        ]
        for process in processes:
            process.start()
        session = driver.join("line", wait_for={"stage": len(STAGES)}, timeout=120)
        session.extend(graph)
        with session.make_callable(last, feeds=pixels, max_in_flight=6) as pipeline:
            results = ferry.wait([pipeline.irun(batch) for batch in batches])
        with ferry.Client(master.address) as client:
            for task, process in enumerate(processes):
                client.shutdown_worker(f"stage/{task}")
                process.join()

    expected = [best_three(embed(normalise(batch))) for batch in batches]
    if not all(map(np.array_equal, results, expected)):
        sys.exit("the results differ from those of one process")
    print(f"{BATCHES} batches came out the same as in one process")


if __name__ == "__main__":
    main()
