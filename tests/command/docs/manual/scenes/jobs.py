import math
import signal
import threading
from pathlib import Path

import numpy as np
from manual import stage
from safetensors.numpy import load_file

import tensorferry as ferry

master = stage.master().address
client = ferry.Client(master)
labels = []


def train():
    try:
        trainer = stage.worker("trainer/0")
        stage.python("run-1", client=client, trainer=trainer, step=lambda _, y: labels.extend(y))
    finally:
        stage.eventually(lambda: callable(signal.getsignal(signal.SIGTERM)))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)


def load(first, size):
    return np.arange(first, first + size)


training = stage.meanwhile(train)
stage.python("def batches", master=master, signal=signal, load_images=load, load_labels=load)
training.result()
assert np.array_equal(np.bincount(labels), np.full(128_000, 3))

Path("raw").mkdir()
np.save("raw/0.npy", np.arange(300))
stage.worker("data/1", run_tasks=True)
stage.shell("dataset create")
(batched,) = Path("batched").iterdir()
assert {name: len(rows) for name, rows in load_file(batched).items()} == {"0": 256, "1": 44}

stage.python("ferry.Output", client=client, math=math)
assert [Path(task.name).exists() for task in client.read_dataset("tokens").tasks] == [True]
