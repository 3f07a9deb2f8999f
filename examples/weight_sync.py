"""Moves a language model from 2 trainers that hold rows to 3 readers that hold columns.

The readers' parts are then put together, and must give the same logits as the original.

    pip install torch transformers
    python examples/weight_sync.py [MODEL]

MODEL is a Hugging Face name or folder (distilbert/distilgpt2), or `tiny` for a small random one.
"""

import multiprocessing
import sys
from typing import Any

import torch

import tensorferry as ferry

TRAINERS, READERS, VERSION = 2, 3, 7
TOKENS = torch.tensor([[15, 49, 6, 11, 25, 7]])


def load_model(name: str) -> Any:
    import transformers

    models: Any = transformers.AutoModelForCausalLM
    if name != "tiny":
        return models.from_pretrained(name).eval()
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        "gpt2", vocab_size=101, n_embd=20, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    return models.from_config(config).eval()


def part_of(whole: torch.Tensor, dim: int, rank: int, ranks: int) -> ferry.Shard:
    """The parts need not be equal."""
    start, stop = (whole.shape[dim] * each // ranks for each in (rank, rank + 1))
    offset = [0] * whole.dim()
    offset[dim] = start
    return ferry.Shard(whole.narrow(dim, start, stop - start), offset, whole.shape)


def train(master: str, rank: int, weights: dict[str, torch.Tensor]) -> None:
    rows = {name: part_of(tensor, 0, rank, TRAINERS) for name, tensor in weights.items()}
    with ferry.Worker(f"trainer/{rank}", master) as worker, worker.join("sync") as session:
        published = session.publish("policy", rows, version=VERSION, publishers=TRAINERS)
        published.wait_fetched(readers=READERS)
        published.retire()
        print(f"trainer {rank} sent {published.bytes_sent / 2**20:.1f} MiB", flush=True)


def read(master: str, rank: int, shapes: dict[str, tuple[torch.Size, torch.dtype]]) -> None:
    columns = {}
    for name, (shape, dtype) in shapes.items():
        place = part_of(torch.empty(shape, device="meta"), -1, rank, READERS)
        columns[name] = ferry.Shard(
            torch.empty(place.tensor.shape, dtype=dtype), place.offset, shape
        )
    with ferry.Worker(f"rollout/{rank}", master) as worker, worker.join("sync") as session:
        version = session.wait_version("policy", after=VERSION - 1)
        session.fetch("policy", version=version, out=columns)
        session.send("parts", {name: shard.tensor for name, shard in columns.items()}, to="judge/0")


def main(model_name: str) -> int:
    model = load_model(model_name)
    with torch.no_grad():
        expected = model(TOKENS).logits
    weights = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    shapes = {name: (tensor.shape, tensor.dtype) for name, tensor in weights.items()}

    spawn = multiprocessing.get_context("spawn")
    with ferry.Master("127.0.0.1:0") as master, ferry.Worker("judge/0", master.address) as judge:
        session = judge.join("sync")
        processes = [
            spawn.Process(target=role, args=(master.address, rank, given), daemon=True)
            for role, ranks, given in ((train, TRAINERS, weights), (read, READERS, shapes))
            for rank in range(ranks)
        ]
        for process in processes:
            process.start()
        parts = [session.recv("parts", source=f"rollout/{rank}") for rank in range(READERS)]
        for process in processes:
            process.join()

    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.copy_(torch.cat([part[name] for part in parts], dim=-1))
        identical = torch.equal(model(TOKENS).logits, expected)
    print(
        f"{len(weights)} tensors resharded; the logits are", "identical" if identical else "WRONG"
    )
    return 0 if identical else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1] if len(sys.argv) > 1 else "distilbert/distilgpt2"))
