"""Trains distilgpt2 for a few steps, and stores the float32 weights after each."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

from .cache import DENSE, FOLDER, MODEL, RATES, SHAPES, STEPS, step_file

# Adam's first steps move nearly every weight by the whole learning rate, and later ones far less.
WARM_UP = 20
BATCH, LENGTH = 2, 128


def batches() -> Iterator[torch.Tensor]:
    """From Python's language reference, which is real text that needs no download."""
    tokenizers: Any = transformers.AutoTokenizer
    text = " ".join(" ".join(topics.values()).split())
    tokens = tokenizers.from_pretrained(MODEL)(text, return_tensors="pt", verbose=False).input_ids
    passages = tokens[0].unfold(0, LENGTH, LENGTH)
    yield from passages[torch.randperm(len(passages))].split(BATCH)


def store(model: torch.nn.Module, path: Path) -> None:
    with path.open("wb") as file:
        for parameter in model.parameters():
            parameter.detach().numpy().tofile(file)


def store_dense(elements: int) -> None:
    """Random weights. Their last bit in bfloat16 is the step's, so that every one changes."""
    for number in range(STEPS[DENSE]):
        bits = torch.empty(elements).normal_(std=0.1).view(torch.int32)
        (bits & ~0x1FFFF | number % 2 << 16).numpy().tofile(step_file(DENSE, number))


def main() -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir(parents=True)
    torch.manual_seed(0)
    models: Any = transformers.AutoModelForCausalLM
    model = models.from_pretrained(MODEL, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    text = batches()

    def step(rate: str) -> None:
        optimizer.param_groups[0]["lr"] = float(rate)
        tokens = next(text)
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    # Adam's moments hardly depend on such small rates, so one warm-up serves all.
    for _ in range(WARM_UP):
        step(RATES[0])
    for rate in RATES:
        for number in range(STEPS[rate]):
            step(rate)
            store(model, step_file(rate, number))
    store_dense(model.num_parameters())
    # This leaves out `lm_head`, which is the embedding's memory.
    SHAPES.write_text(json.dumps({name: each.shape for name, each in model.named_parameters()}))


if __name__ == "__main__":
    main()
