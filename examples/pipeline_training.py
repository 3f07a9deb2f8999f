"""Trains a model that is split over two processes, and checks it against one process.

The first stage runs one micro-batch ahead, and from then on each stage alternates one forward and
one backward pass. Sequence lengths vary, so every activation has a shape of its own.

With no arguments it starts its own master and both stages. To place the stages yourself:

    python pipeline_training.py --master HOST:PORT --stage 0    # and --stage 1
"""

import argparse
import subprocess
import sys
from collections import deque

import torch
from torch import nn

import tensorferry as ferry

STEPS, MICRO_BATCHES, VOCABULARY, WIDTH = 8, 4, 50, 64
FIRST, LAST = "stage/0", "stage/1"


def make_stages() -> tuple[nn.Module, nn.Module]:
    torch.manual_seed(0)
    return (
        nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU()),
        nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, VOCABULARY)),
    )


def micro_batch(step: int, index: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Tokens, and for each the token that follows it in the vocabulary."""
    random = torch.Generator().manual_seed(step * MICRO_BATCHES + index)
    length = int(torch.randint(3, 90, (), generator=random))
    tokens = torch.randint(VOCABULARY, (4, length), generator=random)
    return tokens, (tokens + 1) % VOCABULARY


def loss_of(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()) / MICRO_BATCHES


def optimizer_for(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.Adam(model.parameters(), lr=0.01)


def run_first_stage(session: ferry.Session, model: nn.Module) -> None:
    optimizer = optimizer_for(model)
    for step in range(STEPS):
        in_flight: deque[tuple[torch.Tensor, ferry.Future[None]]] = deque()
        for index in range(MICRO_BATCHES + 1):
            if index < MICRO_BATCHES:
                tokens, labels = micro_batch(step, index)
                hidden = model(tokens)
                message = {"hidden": hidden, "labels": labels}
                in_flight.append((hidden, session.isend("forward", message, to=LAST, step=step)))
            if index > 0:
                hidden, sent = in_flight.popleft()
                gradient = session.recv("backward", source=LAST, step=step)
                sent.wait()
                torch.autograd.backward(hidden, gradient)
        optimizer.step()
        optimizer.zero_grad()


def run_last_stage(session: ferry.Session, model: nn.Module) -> list[float]:
    optimizer = optimizer_for(model)
    losses = []
    for step in range(STEPS):
        sends = []
        for _ in range(MICRO_BATCHES):
            message = session.recv("forward", source=FIRST, step=step)
            hidden = message["hidden"].requires_grad_()
            loss = loss_of(model(hidden), message["labels"])
            torch.autograd.backward(loss)
            sends.append(session.isend("backward", hidden.grad, to=FIRST, step=step))
            losses.append(loss.item())
        optimizer.step()
        optimizer.zero_grad()
        ferry.wait(sends)
    return losses


def run_in_one_process() -> list[float]:
    model = nn.Sequential(*make_stages())
    optimizer = optimizer_for(model)
    losses = []
    for step in range(STEPS):
        for index in range(MICRO_BATCHES):
            tokens, labels = micro_batch(step, index)
            loss = loss_of(model(tokens), labels)
            torch.autograd.backward(loss)
            losses.append(loss.item())
        optimizer.step()
        optimizer.zero_grad()
    return losses


def run_stage(master: str, stage: int, insecure: bool = False) -> int:
    torch.set_num_threads(1)  # So that sums are added up in one order.
    model = make_stages()[stage]
    with ferry.Worker(f"stage/{stage}", master, timeout=120, insecure=insecure) as worker:
        session = worker.join("pipeline", wait_for={"stage": 2})
        if stage == 0:
            run_first_stage(session, model)
            return 0
        losses = run_last_stage(session, model)
    same = losses == run_in_one_process()
    first, last = sum(losses[:MICRO_BATCHES]), sum(losses[-MICRO_BATCHES:])
    verdict = "the same as" if same else "NOT the same as"
    print(f"loss {first:.4f} -> {last:.4f}; all {len(losses)} are {verdict} in one process")
    return 0 if same else 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--master", help="HOST:PORT")
    parser.add_argument("--stage", type=int, choices=(0, 1))
    parser.add_argument("--insecure", action="store_true", help="for a trusted network")
    arguments = parser.parse_args()
    if (arguments.master is None) != (arguments.stage is None):
        parser.error("--master and --stage go together")
    if arguments.master:
        return run_stage(arguments.master, arguments.stage, arguments.insecure)

    with ferry.Master("127.0.0.1:0") as master:
        command = [sys.executable, __file__, "--master", master.address, "--stage", "0"]
        with subprocess.Popen(command) as first:
            return run_stage(master.address, 1) or first.wait()


if __name__ == "__main__":
    sys.exit(main())
