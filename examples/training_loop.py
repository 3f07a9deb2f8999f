"""A trainer that publishes each step, is killed and resumes from a checkpoint, and its rollout.

    pip install torch
    python examples/training_loop.py

The rollout needs no code for the restart: `wait_version` tells it of the new run, although that
goes back to lower numbers.
"""

import multiprocessing
import os
import signal
import sys
import tempfile
import threading
from pathlib import Path

import torch

import tensorferry as ferry

STEPS, CHECKPOINT_EVERY, KILLED_AT = 12, 4, 7


def make_model() -> torch.nn.Module:
    return torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))


def train(master: str, checkpoint: Path, killed_at: int | None) -> None:
    model = make_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    done = 0
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        done = saved["step"]

    with ferry.Worker("trainer/0", master) as worker, worker.join("train") as session:
        for step in range(done + 1, STEPS + 1):
            inputs = torch.randn(32, 16)
            loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step % CHECKPOINT_EVERY == 0:
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                torch.save(state | {"step": step}, checkpoint)

            # This takes a snapshot, so the next step may begin at once.
            published = session.publish("policy", model, version=step, dtype=torch.bfloat16)
            if step in (killed_at, STEPS):
                published.wait_fetched()
            if step == killed_at:
                os.kill(os.getpid(), signal.SIGKILL)


def supervise(master: str, checkpoint: Path) -> None:
    """Stands in for a launcher, which starts the trainer again when it dies."""
    for killed_at in KILLED_AT, None:
        trainer = multiprocessing.get_context("spawn").Process(
            target=train, args=(master, checkpoint, killed_at)
        )
        trainer.start()
        trainer.join()
        if trainer.exitcode == -signal.SIGKILL:
            print("the trainer was killed", flush=True)


def roll_out(session: ferry.Session, model: torch.nn.Module) -> set[int]:
    runs = set()
    version = None
    while version != STEPS:
        session.wait_version("policy", after=version)
        try:
            fetched = session.fetch("policy", out=model)
        except (ferry.Aborted, ferry.Unavailable):
            continue  # The trainer has moved on or died. The next fetch fills the model anew.
        version = fetched.version
        runs.add(fetched.run)
        print(f"run {fetched.run}, version {version}", flush=True)
    return runs


def main() -> int:
    model = make_model().bfloat16()
    with (
        tempfile.TemporaryDirectory() as folder,
        ferry.Master("127.0.0.1:0") as master,
        ferry.Worker("rollout/0", master.address, timeout=120) as worker,
    ):
        checkpoint = Path(folder, "checkpoint.pt")
        launcher = threading.Thread(target=supervise, args=(master.address, checkpoint))
        launcher.start()
        runs = roll_out(worker.join("train"), model)
        launcher.join()
        last = torch.load(checkpoint)["model"]

    same = all(
        torch.equal(value, last[name].bfloat16()) for name, value in model.state_dict().items()
    )
    weights = "the trainer's last" if same else "WRONG"
    print(f"the rollout saw {len(runs)} runs, and ended with {weights} weights")
    return 0 if same else 1


if __name__ == "__main__":
    sys.exit(main())
